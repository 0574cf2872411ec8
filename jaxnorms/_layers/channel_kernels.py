"""The passes over `x` that follow its statistics, where no one kernel takes the whole layer.

A channel is a set of elements that share their moments and their weights. Apart from `x` and
`dout`, every operand is wide, has the rank of `x`, and holds one number for each channel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import cpu_costs, floats, partitioning, vmaps
from jaxnorms._core.axes import Axes, is_static, reduced_type
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.routes import Backend, Call, Route, on_accelerator
from jaxnorms._layers import channels
from jaxnorms._layers.statistics import Moments


def affine(normalized: Array, x: Array, weight: Array, bias: Array | None = None) -> Array:
    out = floats.times(normalized, weight)
    return (out if bias is None else out + bias).astype(x.dtype)


def _normalize(x: Array, moments: Moments, weight: Array, bias: Array | None = None) -> Array:
    return affine(moments.normalize(x), x, weight, bias)


def _terms(x: Array, dout: Array, *moments: Any) -> list[Array]:
    dout = floats.widen(dout)
    return [floats.chain(Moments(*moments).normalize(x), dout), dout]


def _sums(x: Array, dout: Array, moments: Moments, *, axes: Axes) -> list[Array]:
    """The sums of `normalized * dout` and of `dout` over `axes`, which keep size 1."""
    return [sum_axis_by_axis(v, axes, keepdims=True) for v in _terms(x, dout, *moments)]


class Gradient(NamedTuple):
    """Stands for `(dout * weight - normalized * along - common) / deviation`.

    The gradients of the mean and the variance add `moments.deviations(x) * slope + shift` to that.
    """

    weight: Array
    along: Array
    common: Array
    slope: Array | None = None
    shift: Array | None = None


def _gradient(x: Array, dout: Array, moments: Moments, terms: Gradient) -> Array:
    # An element that a mask left out may overflow here, and a second derivative must not meet that.
    normalized = floats.finite_part(moments.normalize(x))
    across = floats.widen(dout) * terms.weight - normalized * terms.along - terms.common
    dx = floats.times(across, *moments.reciprocal())
    if terms.slope is not None and terms.shift is not None:
        dx += floats.times(moments.deviations(x), terms.slope) + terms.shift
    return floats.masked(dx, dout, *jax.tree.leaves(terms[1:])).astype(x.dtype)


def _channel_axes(*numbers: Any) -> Axes:
    """The axes along which none of the `numbers` changes."""
    sizes = zip(*(part.shape for part in jax.tree.leaves(numbers)), strict=True)
    return tuple(axis for axis, each in enumerate(sizes) if all(size == 1 for size in each))


def _described(x: Array, axes: Axes, *numbers: Array | None) -> Any:
    """The native loops take a zero for each number that a layer does not have."""
    zero = jnp.zeros((1,) * x.ndim, floats.wide_dtype(x.dtype))
    return channels.describe(x.shape, axes, [zero if v is None else v for v in numbers])


def _native_normalize(
    x: Array, moments: Moments, weight: Array, bias: Array | None = None
) -> Array:
    axes = _channel_axes(moments, weight, bias)
    _, numbers, attributes = _described(x, axes, *moments, weight, bias)
    return channels.call("normalize", x, x, numbers, **attributes)


def _native_sums(x: Array, dout: Array, moments: Moments, *, axes: Axes) -> list[Array]:
    view, numbers, attributes = _described(x, axes, *moments)
    types = [view.block_sums(), *[reduced_type(x, axes, keepdims=True)] * 2]
    return channels.call("gradient_sums", types, x, dout, numbers, **attributes)[1:]


def _sums_in_one_read(x: Array, dout: Array, moments: Moments, *, axes: Axes) -> list[Array]:
    return channels.column_sums(_terms, [x, dout], jax.tree.leaves(moments), axes)


def _native_gradient(x: Array, dout: Array, moments: Moments, terms: Gradient) -> Array:
    _, numbers, attributes = _described(x, _channel_axes(moments, terms), *moments, *terms)
    return channels.call("gradient", x, x, dout, numbers, **attributes)


def _by_element(arrays: Any, **_: Any) -> partitioning.Layout:
    return partitioning.by_axis(arrays)


def _has_native_channels(call: Call, x: Any, *numbers: Any) -> bool:
    return channels.has_native_channels(x, _channel_axes(numbers))


def _native_pays(call: Call, x: Any, *_: Any, **__: Any) -> bool:
    return cpu_costs.is_worth_scaling([x])


def _native_normalize_pays(call: Call, x: Any, moments: Moments, *weights: Any) -> bool:
    """XLA fuses this with the activation, but is slow on 16-bit floats and on groups."""
    own_moments = x.ndim > 0 and moments.inverse.shape[-1] == x.shape[-1]
    if x.dtype == np.float32 and own_moments and not cpu_costs.needs_fresh_memory(call, 0):
        return False
    return _native_pays(call, x)


def _fits_native_sums(call: Call, x: Any, *_: Any, axes: Axes) -> bool:
    return channels.has_native_channels(x, axes)


def _has_terms(call: Call, x: Any, *_: Any, axes: Axes) -> bool:
    return is_static(x) and x.size > 0 and bool(axes)


def _fits_native_gradient(call: Call, x: Any, dout: Any, *numbers: Any) -> bool:
    return _has_native_channels(call, x, *numbers)


normalize = Kernel(
    "normalize",
    _normalize,
    batch=functools.partial(vmaps.as_more_slices, full=1),
    layout=_by_element,
    routes=[
        Route(
            "native",
            _native_normalize,
            Backend.NATIVE,
            _has_native_channels,
            _native_normalize_pays,
        )
    ],
)
gradient_sums = Kernel(
    "gradient_sums",
    _sums,
    batch=functools.partial(vmaps.as_more_slices, full=2),
    layout=partitioning.summing_along,
    linear=True,
    routes=[
        Route("native", _native_sums, Backend.NATIVE, _fits_native_sums, _native_pays),
        Route("one_read", _sums_in_one_read, can=_has_terms, should=on_accelerator),
    ],
)
gradient = Kernel(
    "gradient",
    _gradient,
    batch=functools.partial(vmaps.as_more_slices, full=2),
    layout=_by_element,
    linear=True,
    routes=[Route("native", _native_gradient, Backend.NATIVE, _fits_native_gradient, _native_pays)],
)
