"""The steps that follow the statistics, for a normalisation that is taken in steps.

A channel is a set of elements that share their moments and their weights. Apart from `x` and
`dout`, every operand is wide, has the rank of `x`, and holds one number for each channel. The
moments come last, since a layer that is not centred has fewer.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import Axes, BatchAxes, is_static, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._layers import channel_view
from jaxnorms._layers.batching import batch_slices
from jaxnorms._layers.column_sums import column_sums
from jaxnorms._layers.moments import Moments
from jaxnorms._native import calls


def normalize(x: Array, moments: Moments, *weights: Array) -> Array:
    """`normalized * scale`, and `+ bias` for a centred layer, in the dtype of `x`."""
    return normalize_kernel.bind(x, *weights, *moments.parts())[0]


def gradient_sums(x: Array, dout: Array, moments: Moments, axes: Axes) -> list[Array]:
    """The sums of `normalized * dout` and of `dout` over `axes`, which keep size 1."""
    return sums_kernel.bind(x, dout, *moments.parts(), axes=axes)


def gradient(
    x: Array,
    dout: Array,
    moments: Moments,
    scale: Array,
    along: Array,
    common: Array,
    line: Sequence[Array] = (),
) -> Array:
    """`(dout * scale - normalized * along - common) / deviation`, in the dtype of `x`.

    A `line` is a slope and a shift, and adds `moments.deviations(x) * slope + shift` to that. The
    gradients of the mean and the variance have this form.
    """
    numbers = scale, along, common, *line
    return gradient_kernel.bind(x, dout, *numbers, *moments.parts(), count=len(numbers))[0]


def tangent(
    x: Array, dx: Array, moments: Moments, scale: Array, totals: Sequence[Array], share: Array
) -> Array:
    """That of `normalize`, from the `gradient_sums` of `dx` over each slice, and one over its size.

    The derivative of what comes before the scale is symmetric, so this is a `gradient` too.
    """
    along, common = (total * share * scale for total in totals)
    common = jnp.zeros_like(common) if moments.mean is None else common
    return gradient(x, dx, moments, scale, along, common)


def affine(normalized: Array, x: Array, scale: Array, bias: Array | None = None) -> Array:
    out = floats.times(normalized, scale)
    return (out if bias is None else out + bias).astype(x.dtype)


def _weights_and_moments(parts: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
    """There are two moments for each weight."""
    return parts[: len(parts) // 3], parts[len(parts) // 3 :]


def _normalize(x: Array, *parts: Array) -> list[Array]:
    weights, moments = _weights_and_moments(parts)
    return [affine(Moments(*moments).normalize(x), x, *weights)]


def _terms(x: Array, dout: Array, *moments: Array) -> list[Array]:
    dout = floats.widen(dout)
    return [floats.chain(Moments(*moments).normalize(x), dout), dout]


def _sums(*operands: Array, axes: Axes) -> list[Array]:
    return [sums.sum_axis_by_axis(v, axes, keepdims=True) for v in _terms(*operands)]


def _gradient(x: Array, dout: Array, *parts: Array, count: int) -> list[Array]:
    (scale, along, common, *line), moments = parts[:count], Moments(*parts[count:])
    across = floats.widen(dout) * scale - moments.normalize(x) * along - common
    dx = floats.times(across, *moments.reciprocal())
    if line:
        slope, shift = line
        dx += floats.times(moments.deviations(x), slope) + shift
    return [floats.unless_masked(dx, dout, along, common, *line).astype(x.dtype)]


def _batch_normalize(args: Sequence[Array], dims: BatchAxes) -> Any:
    return normalize_kernel.bind(*batch_slices(args, dims, (), full=1)[0]), [0]


def _batch_sums(args: Sequence[Array], dims: BatchAxes, *, axes: Axes) -> Any:
    args, axes = batch_slices(args, dims, axes, full=2)
    return sums_kernel.bind(*args, axes=axes), [0, 0]


def _batch_gradient(args: Sequence[Array], dims: BatchAxes, *, count: int) -> Any:
    return gradient_kernel.bind(*batch_slices(args, dims, (), full=2)[0], count=count), [0]


def _channel_axes(parts: Sequence[Any]) -> Axes:
    """The axes along which none of the `parts` changes."""
    return tuple(i for i in range(parts[0].ndim) if all(part.shape[i] == 1 for part in parts))


def _cpu_route(call: Call, x: Any, axes: Axes) -> str:
    return "native" if channel_view.has_native_channels(call, x, axes) else "reference"


def _normalize_cpu_route(call: Call, x: Any, *parts: Any) -> str:
    """XLA fuses this with the activation, but is slow on 16-bit floats and on groups."""
    own_moments = x.ndim > 0 and parts[-1].shape[-1] == x.shape[-1]
    if x.dtype == np.float32 and own_moments and not cpu_costs.needs_fresh_memory(call, 0):
        return "reference"
    return _cpu_route(call, x, _channel_axes(parts))


normalize_kernel = Kernel("normalize", _normalize, batch=_batch_normalize, cpu=_normalize_cpu_route)
sums_kernel = Kernel(
    "gradient_sums",
    _sums,
    batch=_batch_sums,
    linear=True,
    cpu=lambda call, x, *_, axes: _cpu_route(call, x, axes),
    accelerator=lambda _, x, *__, axes: "one_read" if is_static(x) and x.size else "reference",
)
gradient_kernel = Kernel(
    "gradient",
    _gradient,
    batch=_batch_gradient,
    linear=True,
    cpu=lambda call, x, dout, *parts, count: _cpu_route(call, x, _channel_axes(parts)),
)


def _padded(parts: Sequence[Array], count: int) -> list[Array]:
    """The native loops take a zero for each number that a layer does not have."""
    return [*parts, *[jnp.zeros((1,) * parts[0].ndim, parts[0].dtype)] * (count - len(parts))]


@normalize_kernel.route("native")
def _native_normalize(x: Array, *parts: Array) -> list[Array]:
    weights, moments = _weights_and_moments(parts)
    numbers = _padded(moments, 4) + _padded(weights, 2)
    _, numbers, attributes = channel_view.describe(x.shape, _channel_axes(parts), numbers)
    return calls.call("normalize", [x], x, *numbers, **attributes)


@sums_kernel.route("native")
def _native_sums(x: Array, dout: Array, *moments: Array, axes: Axes) -> list[Array]:
    view, numbers, attributes = channel_view.describe(x.shape, axes, _padded(moments, 4))
    types = [view.block_sums(), *[reduced_type(x, axes, keepdims=True)] * 2]
    return calls.call("gradient_sums", types, x, dout, *numbers, **attributes)[1:]


@sums_kernel.route("one_read")
def _sums_in_one_read(x: Array, dout: Array, *moments: Array, axes: Axes) -> list[Array]:
    return column_sums(_terms, [x, dout], moments, axes)


@gradient_kernel.route("native")
def _native_gradient(x: Array, dout: Array, *parts: Array, count: int) -> list[Array]:
    numbers = _padded(parts[count:], 4) + _padded(parts[:count], 5)
    _, numbers, attributes = channel_view.describe(x.shape, _channel_axes(parts), numbers)
    return calls.call("gradient", [x], x, dout, *numbers, **attributes)
