"""Has a CPU take a `vmap` in steps, where all its members at once would hold too much."""

from typing import Any

import jax
from jax import Array, lax

from jaxnorms._core.kernel import Kernel
from jaxnorms._core.routes import Backend, Call, Form, Route
from jaxnorms._core.vmaps import BatchAxes, as_mapped

# The temporaries of this many values stay in a CPU's cache.
CACHED_VALUES = 1 << 20


def few_at_a_time(fun: Form, values: int, *arrays: Array) -> Any:
    """`fun(*arrays)`, which holds about `values` temporaries."""
    # A power of two mostly divides a batch, and a remainder would be compiled apart.
    size = 1 << max(1, CACHED_VALUES // values).bit_length() - 1
    return mapped_in_steps(*arrays, fun=fun, size=size, mapped=())


def _all_at_once(*arrays: Array, fun: Form, size: int, mapped: BatchAxes) -> Any:
    return (jax.vmap(fun, mapped) if mapped else fun)(*arrays)


def _in_steps(*arrays: Array, fun: Form, size: int, mapped: BatchAxes) -> Any:
    def one(members: list[Array | None]) -> Any:
        return fun(*(x if own is None else own for x, own in zip(arrays, members, strict=True)))

    batches = [None if dim is None else x for x, dim in zip(arrays, mapped, strict=True)]
    return lax.map(one, batches, batch_size=size if size > 1 else None)


def _is_mapped(call: Call, *_: Any, mapped: BatchAxes, **__: Any) -> bool:
    return call.local and bool(mapped)


def _has_two_steps(call: Call, *arrays: Any, fun: Form, size: int, mapped: BatchAxes) -> bool:
    return arrays[mapped.index(0)].shape[0] >= 2 * size


mapped_in_steps = Kernel(
    "few_at_a_time",
    _all_at_once,
    batch=as_mapped,
    routes=[Route("in_steps", _in_steps, Backend.CPU, _is_mapped, _has_two_steps)],
)
