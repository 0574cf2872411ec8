"""Writes arrays to memory, so that all their readers see the same bits.

XLA may otherwise compute an array once for each reader, and round it differently each time: it
skips the rounding to 16 bits, or joins a product to the addition that follows it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Kernel

T = TypeVar("T")


def stored(tree: T) -> T:
    """The same arrays, each computed once."""
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, kernel.bind(*arrays) if arrays else ())


def _behind_barriers(*arrays: Array) -> list[Array]:
    # One barrier for them all would make every array vary over the mesh as any other does.
    return [lax.optimization_barrier(x) for x in arrays]


def _batch(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], BatchAxes]:
    return kernel.bind(*args), dims


def _jvp(operands: Any, results: Any, tangents: Sequence[Array]) -> Sequence[Array]:
    return tangents


kernel = Kernel("stored", _behind_barriers, types=lambda *xs: xs, batch=_batch, jvp=_jvp)
