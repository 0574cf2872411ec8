"""Writes arrays to memory, so that all their readers see the same bits.

XLA may otherwise compute an array once for each reader, and round it differently each time: it
skips the rounding to 16 bits, or joins a product to the addition that follows it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorms._core import older_jax
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.routes import Backend, Call, Route


def _behind_barriers(tree: Any) -> Any:
    # One barrier for them all would make every array vary over the mesh as any other does.
    return jax.tree.map(lax.optimization_barrier, tree)


def _through_a_branch(tree: Any) -> Any:
    """XLA writes out the operands of a branch, and the barriers keep it from removing this one."""
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, _behind_barriers, _behind_barriers, tree)


def _barrier_is_not_enough(call: Call, tree: Any) -> bool:
    return older_jax.FUSES_ACROSS_BARRIERS


stored = Kernel(
    "stored",
    _behind_barriers,
    types=lambda tree: tree,
    batch=lambda bind, args, dims, **_: (bind(*args), dims),
    jvp=lambda operands, results, tangents: jax.tree.leaves(tangents),
    routes=[Route("branch", _through_a_branch, Backend.CPU, should=_barrier_is_not_enough)],
)
