"""The forward and backward kernels of a layer that has no mask and is not spread over shards.

`weights` is a weight, or for a centred layer a weight and a bias. They are wide, have one shape,
and broadcast against `x`, whose rank they have.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.rescale_kernels import dot_at_three_scales, fits_one_gpu_kernel
from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import Axes, is_static, kept_shape, reduced_type, slice_length
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.origins import Origin
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._layers import channel_kernels, channels
from jaxnorms._layers.statistics import Moments, average, inverse_length, statistics
from jaxnorms._native import calls

# With fewer rows than this, the weights are a large share of the bytes that a layer moves.
CPU_FEW_ROWS = 8


def _forward(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    """The result, with the moments if they are `saved`. Without those, a GPU reads `x` once."""
    moments, _ = statistics(eps, x, axes=axes, centred=len(weights) == 2)
    out = channel_kernels.normalize(x, moments, *weights)
    return (out, moments) if saved else out


def _backward(
    x: Array,
    dout: Array,
    moments: Moments,
    weight: Array,
    *,
    axes: Axes,
    shared: Axes,
    dot: Any = None,
) -> list[Array]:
    """The gradient of `x`, each slice's mean of `normalized * dout * weight`, and the weights'.

    `shared` are the axes that the weights are broadcast along.
    """
    if pixels := channels.pixels_of(x, weight, axes, channels.XLA_SHORTEST_CHANNEL):
        return _image_backward(x, dout, moments, weight, axes, shared, pixels)
    dout = floats.widen(dout)
    out, scaled = floats.masked(moments.normalize(x), dout), floats.masked(weight, dout) * dout
    dot = average(out * scaled, axes) if dot is None else dot
    across = scaled - out * dot - (0 if moments.mean is None else average(scaled, axes))
    dx = floats.masked(floats.times(across, *moments.reciprocal()), dout, dot)
    terms = [dout * out] if moments.mean is None else [dout * out, dout]
    return [dx.astype(x.dtype), dot, *(sum_axis_by_axis(v, shared, keepdims=True) for v in terms)]


def _image_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, axes: Axes, shared: Axes, pixels: Axes
) -> list[Array]:
    """Two sums over each channel give both the slices' means and the weights' gradients."""
    parts = channel_kernels.gradient_sums(x, dout, moments, axes=pixels)
    along, common = (
        _total(floats.masked(weight, part) * part, axes) * inverse_length(x, axes) for part in parts
    )
    if moments.mean is None:
        parts, common = parts[:1], jnp.zeros_like(common)
    dx = channel_kernels.gradient(x, dout, moments, channel_kernels.Gradient(weight, along, common))
    return [dx, along, *(_total(part, shared) for part in parts)]


def _total(x: Array, axes: Axes) -> Array:
    return lax.expand_dims(sums.total(x, axes), axes)


def _batch_backward(bind: Bind, args: Any, dims: BatchAxes, *, shared: Axes, **params: Any) -> Any:
    """Each member of the batch gets its own gradients for the weights, even for shared ones."""
    bind = functools.partial(bind, shared=tuple(axis + 1 for axis in shared))
    return vmaps.as_more_slices(bind, args, dims, full=len(args) - 1, **params)


def _weight_groups(x: Any, shape: Sequence[int], axes: Axes) -> int:
    """How many runs of the rows of `x` have a row each in weights of `shape`, or 0 if not so."""
    leading = x.ndim - len(axes)
    own = max((i + 1 for i in range(leading) if shape[i] != 1), default=0)
    fits = tuple(shape[:own]) == x.shape[:own] and tuple(shape[leading:]) == x.shape[leading:]
    return math.prod(shape[:own]) if fits else 0


def _has_native_rows(call: Call, x: Any, axes: Axes) -> bool:
    """The pieces of a long row are joined in float64, so that must be wider than `x`."""
    usable = cpu_costs.has_native_rows(call, x, axes)
    return usable and (floats.below_float64(x) or not cpu_costs.has_long_rows(x, axes))


def _is_native_image(call: Call, x: Any, weight: Any, axes: Axes, centred: bool) -> bool:
    pixels = channels.pixels_of(x, weight, axes)
    usable = centred and pixels and channels.has_native_channels(call, x, pixels)
    return bool(usable and channels.whole_slices(x.shape, axes, pixels))


def _has_native_groups(call: Call, x: Any, weight: Any, axes: Axes) -> bool:
    """Groups of channels with next to no pixels are gathered into rows, a group at a time."""
    grouped = x.ndim - 1 in axes and x.ndim > 2 and x.ndim - 2 not in axes and weight.shape[-2] > 1
    if not grouped or not is_static(x) or channels.pixels_of(x, weight, axes):
        return False
    usable = cpu_costs.has_native_rows(call, x, tuple(range(x.ndim)))
    return usable and not cpu_costs.has_long_rows(x, axes)


def _has_few_long_rows(x: Any, axes: Axes) -> bool:
    return cpu_costs.has_long_rows(x, axes) and x.size < CPU_FEW_ROWS * slice_length(x, axes)


def _forward_cpu_route(call: Call, eps: Any, x: Any, *weights: Any, axes: Axes, saved: bool) -> str:
    if _is_native_image(call, x, weights[0], axes, centred=len(weights) == 2):
        return "native"
    if _has_native_rows(call, x, axes):
        # Weights that the program makes, if only by a cast, would be written out for a native call.
        costly = _has_few_long_rows(x, axes) and Origin.COMPUTED in call.origins[2:]
        if _weight_groups(x, weights[0].shape, axes) and not costly:
            return "native"
    return "native" if _has_native_groups(call, x, weights[0], axes) else "reference"


def _forward_accelerator_route(
    call: Call, eps: Any, x: Any, *_: Any, axes: Axes, saved: bool
) -> str:
    return "one_kernel" if not saved and fits_one_gpu_kernel(x, axes) else "reference"


def _backward_cpu_route(
    call: Call, x: Any, dout: Any, moments: Any, weight: Any, *, axes: Axes, shared: Axes
) -> str:
    """A native call finds the weights' gradients even if nothing uses them, which XLA does not."""
    if _is_native_image(call, x, weight, axes, centred=moments.mean is not None):
        return "native"
    if _has_native_rows(call, x, axes) and not _has_few_long_rows(x, axes):
        shapes = weight.shape, kept_shape(x.shape, shared, keepdims=True)
        if all(_weight_groups(x, shape, axes) for shape in shapes):
            return "native"
    alike = weight.shape == kept_shape(x.shape, shared, keepdims=True)
    return "native" if alike and _has_native_groups(call, x, weight, axes) else "reference"


def _backward_accelerator_route(
    call: Call, x: Any, dout: Any, moments: Any, weight: Any, *, axes: Axes, shared: Axes
) -> str:
    is_image = channels.pixels_of(x, weight, axes, channels.XLA_SHORTEST_CHANNEL)
    return "three_scales" if moments.mean is None and not is_image else "reference"


forward = Kernel(
    "layer",
    _forward,
    batch=vmaps.as_more_slices_after_eps,
    cpu=_forward_cpu_route,
    accelerator=_forward_accelerator_route,
)
backward = Kernel(
    "layer_backward",
    _backward,
    batch=_batch_backward,
    linear=True,
    cpu=_backward_cpu_route,
    accelerator=_backward_accelerator_route,
)


def _is_in_rows(x: Array, shape: Sequence[int], axes: Axes) -> bool:
    return axes == tuple(range(x.ndim - len(axes), x.ndim)) and bool(_weight_groups(x, shape, axes))


def _as_rows(weight: Array, axes: Axes) -> tuple[list[int], Axes]:
    """An order of the axes that makes rows of the slices, and runs of those that share weights.

    It also gives the places that `axes` then have.
    """
    kept = (axis for axis in range(weight.ndim) if axis not in axes)
    leading = sorted(kept, key=lambda axis: weight.shape[axis] == 1)
    return [*leading, *sorted(axes)], tuple(range(len(leading), weight.ndim))


def _for_each_element(weight: Array, x: Array, axes: Axes) -> Array:
    shape = [x.shape[axis] if axis in axes else size for axis, size in enumerate(weight.shape)]
    return jnp.broadcast_to(weight, shape)


def _described(x: Array, axes: Axes, pixels: Axes, parts: Sequence[Any]) -> Any:
    _, numbers, attributes = channels.describe(x.shape, pixels, parts)
    attributes |= channels.whole_slices(x.shape, axes, pixels) or {}
    return attributes["view"], numbers, attributes


@forward.route("native")
def _native_forward(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    if pixels := channels.pixels_of(x, weights[0], axes):
        view, numbers, attributes = _described(x, axes, pixels, weights)
        results = x, view.block_sums(), [reduced_type(x, axes, keepdims=True)] * 4
        out, _, moments = channels.call("image_layer", results, eps, x, numbers, **attributes)
        return (out, moments) if saved else out
    if not _is_in_rows(x, weights[0].shape, axes):
        order, last = _as_rows(weights[0], axes)
        moved = (v.transpose(order) for v in (x, *(_for_each_element(w, x, axes) for w in weights)))
        found = _native_forward(eps, *moved, axes=last, saved=saved)
        return jax.tree.map(lambda v: v.transpose(np.argsort(order)), found)
    # The threads that share a long row pass its moments from one step to the next.
    count = 2 * len(weights) if saved or cpu_costs.has_long_rows(x, axes) else 0
    types = x, [reduced_type(x, axes, keepdims=True)] * count
    out, moments = calls.call("layer", types, eps, x, weights, columns=slice_length(x, axes))
    return (out, moments) if saved else out


@backward.route("native")
def _native_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """Each task sums the weights' gradients over its own rows, and those sums are added here."""
    if pixels := channels.pixels_of(x, weight, axes):
        view, numbers, attributes = _described(x, axes, pixels, [*moments, weight])
        small = (reduced_type(x, over, keepdims=True) for over in (axes, axes, pixels, pixels))
        dx, _, dot, _, *parts = channels.call(
            "image_layer_backward", [x, view.block_sums(), *small], x, dout, numbers, **attributes
        )
        return [dx, dot, *(_total(part, shared) for part in parts)]
    if not _is_in_rows(x, weight.shape, axes):
        order, last = _as_rows(weight, axes)
        operands = x, dout, moments, _for_each_element(weight, x, axes)
        others = tuple(i for i, axis in enumerate(order) if axis in shared and axis not in axes)
        moved = jax.tree.map(lambda v: v.transpose(order), operands)
        found = _native_backward(*moved, axes=last, shared=others)
        dx, dot, *parts = (v.transpose(np.argsort(order)) for v in found)
        return [dx, dot, *(_total(part, shared) for part in parts)]
    columns, shape = slice_length(x, axes), kept_shape(x.shape, shared, keepdims=True)
    groups = _weight_groups(x, shape, axes)
    # A task has enough rows for its sums to be small beside them, and few enough to keep digits.
    rows = min(max(32, cpu_costs.ROW_BYTES // (columns * x.dtype.itemsize)), 512)
    tasks = -(-x.size // (groups * columns * rows))
    partial = jax.ShapeDtypeStruct((groups, tasks, columns), weight.dtype)
    types = [
        x,
        reduced_type(x, axes, keepdims=True),
        *[partial] * (1 if moments.mean is None else 2),
    ]
    dx, dot, *parts = calls.call("layer_backward", types, x, dout, weight, moments, columns=columns)
    return [dx, dot, *(sums.total(part, (1,)).reshape(shape) for part in parts)]


@forward.route("one_kernel")
def _one_kernel(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Array:
    """As in rescale_kernels.py. `eps` is scaled with the row, and added to each of its squares."""
    v, info, root = floats.pin(floats.widen(x)), jnp.finfo(eps.dtype), jnp.sqrt(eps)
    mean = lambda terms: terms.sum(axes, keepdims=True) * inverse_length(x, axes)
    centred = len(weights) == 2
    if centred:
        # A row of one sign is moved up to zero. No element grows by that, so none loses digits.
        v -= jnp.maximum(v.min(axes, keepdims=True), 0)
        v -= jnp.minimum(v.max(axes, keepdims=True), 0)
    half = lax.rsqrt(jnp.maximum(abs(v).max(axes, keepdims=True), jnp.maximum(root, info.tiny)))
    half = floats.pin(jnp.broadcast_to(floats.power_of_two_below(half), x.shape))
    v, root = floats.times(v, half, half), floats.times(half, root, half)
    if centred:
        v -= mean(v)
        v -= mean(v)  # This removes the first mean's error, which matters beside an outlier.
    before = jnp.maximum(jnp.sqrt(v * v + root * root), 2.0**-40)
    after = before * lax.rsqrt(mean(before * before))
    return channel_kernels.affine(v * (after / before), x, *weights)


@backward.route("three_scales")
def _rms_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """For a layer that is not centred, the row's sum need not wait for its moments."""
    scaled = floats.masked(weight, dout) * floats.widen(dout)
    dot = dot_at_three_scales(
        x, scaled, Norm(jnp.ones_like(moments.scale), moments.scale), axes=axes
    )
    dot *= floats.masked(moments.inverse, dot) * inverse_length(x, axes)
    return _backward(x, dout, moments, weight, axes=axes, shared=shared, dot=dot)
