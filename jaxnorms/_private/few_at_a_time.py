"""Runs a function of one example on only a few examples at once, if its temporaries are large."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Call, Kernel, batch_in_front

# The temporaries of this many values stay in a CPU's cache.
CACHED_VALUES = 1 << 20


def few_at_a_time(fun: Callable[..., Array], values: int, *arrays: Array) -> Array:
    """`fun(*arrays)`, which holds about `values` temporaries. A CPU takes a `vmap` in steps."""
    return kernel.bind(*arrays, fun=fun, values=values, mapped=0)[0]


def _all_at_once(*arrays: Array, fun: Any, values: int, mapped: int) -> list[Array]:
    """The arrays have `mapped` leading axes of examples."""
    for _ in range(mapped):
        fun = jax.vmap(fun)
    return [fun(*arrays)]


def _batch(args: Sequence[Array], dims: BatchAxes, *, mapped: int, **params: Any) -> Any:
    return kernel.bind(*batch_in_front(args, dims), mapped=mapped + 1, **params), [0]


def _cpu_route(call: Call, x: Any, *_: Any, fun: Any, values: int, mapped: int) -> str:
    large = call.local and mapped == 1 and x.shape[0] * values > 2 * CACHED_VALUES
    return "in_steps" if large else "reference"


kernel = Kernel("few_at_a_time", _all_at_once, batch=_batch, cpu=_cpu_route)


@kernel.route("in_steps")
def _in_steps(*arrays: Array, values: int, **params: Any) -> list[Array]:
    count = len(arrays[0])
    size = min(count, max(1, CACHED_VALUES // values))
    some = functools.partial(_all_at_once, values=values, **params)

    def step(i: Array, results: Array) -> Array:
        first = jnp.minimum(i * size, count - size)  # The last step overlaps the one before.
        (found,) = some(*(lax.dynamic_slice_in_dim(x, first, size) for x in arrays))
        return lax.dynamic_update_slice_in_dim(results, found, first, 0)

    (like,) = jax.eval_shape(some, *arrays)
    return [lax.fori_loop(0, -(-count // size), step, jnp.zeros(like.shape, like.dtype))]
