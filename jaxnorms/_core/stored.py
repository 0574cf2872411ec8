"""Writes arrays to memory, so that all their readers see the same bits.

XLA may otherwise compute an array once for each reader, and round it differently each time: it
skips the rounding to 16 bits, or joins a product to the addition that follows it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Call, Kernel

T = TypeVar("T")


def stored(tree: T) -> T:
    """The same arrays, each computed once."""
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, kernel.bind(*arrays) if arrays else ())


@jax.custom_jvp
def unfused(tree: T) -> T:
    """Keeps XLA from computing small arrays again for each element of a loop that reads them.

    Their tangents go round the barrier, since JAX 0.12.1 cannot transpose it.
    """
    return lax.optimization_barrier(tree)


unfused.defjvp(lambda trees, tangents: (unfused(*trees), *tangents))


def _behind_barriers(*arrays: Array) -> list[Array]:
    # One barrier for them all would make every array vary over the mesh as any other does.
    return [lax.optimization_barrier(x) for x in arrays]


def _batch(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], BatchAxes]:
    return kernel.bind(*args), dims


def _jvp(operands: Any, results: Any, tangents: Sequence[Array]) -> Sequence[Array]:
    return tangents


def _cpu_route(call: Call, *arrays: Any) -> str:
    """Before jaxlib 0.11.2, the CPU backend removes barriers and then fuses across them."""
    return "branch" if jax.__version_info__ < (0, 11, 2) else "reference"


kernel = Kernel("stored", _behind_barriers, lambda *xs: xs, _batch, _jvp, cpu=_cpu_route)


@kernel.route("branch")
def _through_a_branch(*arrays: Array) -> Sequence[Array]:
    """XLA writes out the operands of a branch, and the barriers keep it from removing this one."""
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, _behind_barriers, _behind_barriers, *arrays)
