"""The moments and the variance of each slice, over any axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, is_static, reduced_type
from jaxnorms._core.kernel import Call, Form, Kernel
from jaxnorms._layers import channel_view
from jaxnorms._layers.batching import fold_forward
from jaxnorms._layers.measuring import at_three_scales, from_largest, in_float64, in_one_read
from jaxnorms._layers.moments import Moments, Statistics
from jaxnorms._native import calls


def statistics(x: Array, eps: Array, axes: Axes, centred: bool) -> Statistics:
    variance, *parts = kernel.bind(eps, x, axes=axes, centred=centred)
    return Moments(*parts), variance


def _route_from(find: Callable[..., Statistics]) -> Form:
    def route(eps: Array, x: Array, *, axes: Axes, centred: bool, **options: int) -> list[Array]:
        moments, variance = find(x, eps, axes, centred, **options)
        return [variance, *moments.parts()]

    return route


def _batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, centred: bool) -> Any:
    return fold_forward(functools.partial(kernel.bind, centred=centred), args, dims, axes)


def _cpu_route(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> str:
    if channel_view.has_native_channels(call, x, axes):
        return "native"
    return "float64" if floats.below_float64(x) and is_static(x) else "reference"


def _accelerator_route(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> str:
    has_rows = axes in ((), (x.ndim - 1,))
    return "one_read" if is_static(x) and x.size and not has_rows else "three_scales"


kernel = Kernel(
    "statistics",
    _route_from(from_largest),
    batch=_batch,
    cpu=_cpu_route,
    accelerator=_accelerator_route,
    routes={
        "float64": _route_from(in_float64),
        "three_scales": _route_from(at_three_scales),
        "one_read": _route_from(in_one_read),
    },
    counting_devices=["one_read"],
)


@kernel.route("native")
def _native(eps: Array, x: Array, *, axes: Axes, centred: bool) -> list[Array]:
    view = channel_view.describe(x.shape, axes, [])[0]
    types = [view.block_sums(), *[reduced_type(x, axes, keepdims=True)] * (5 if centred else 3)]
    return calls.call("statistics", types, eps, x, view=np.array(view, np.int64))[1:]
