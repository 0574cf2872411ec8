"""The forward and backward kernels of RMS and layer normalisation.

`weights` is a scale, or for a centred layer a scale and a bias. They are wide, have one shape, and
broadcast against `x`, whose rank they have.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.backward_kernels import dot_at_three_scales
from jaxnorms._clipping.rescale_kernel import fits_one_gpu_kernel
from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import (
    Axes,
    BatchAxes,
    is_static,
    kept_shape,
    reduced_type,
    slice_length,
)
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.origins import Origin
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.batching import batch_slices, fold_forward
from jaxnorms._layers.channel_view import SHORTEST_CHANNEL
from jaxnorms._layers.measuring import from_largest
from jaxnorms._layers.moments import Moments, average, inverse_length
from jaxnorms._layers.statistics_kernel import statistics
from jaxnorms._native import calls

# With fewer rows than this, the weights are a large share of the bytes that a layer moves.
CPU_FEW_ROWS = 8


def forward(x: Array, eps: Array, weights: Sequence[Array], axes: Axes) -> tuple[Array, Moments]:
    out, *moments = forward_kernel.bind(eps, x, *weights, axes=axes, saved=True)
    return out, Moments(*moments)


def forward_only(x: Array, eps: Array, weights: Sequence[Array], axes: Axes) -> Array:
    """Without the moments, a GPU reads `x` once."""
    return forward_kernel.bind(eps, x, *weights, axes=axes, saved=False)[0]


def backward(
    x: Array, dout: Array, scale: Array, moments: Moments, axes: Axes
) -> tuple[Array, Array, list[Array]]:
    """The gradient of `x`, each slice's mean of `normalized * dout * scale`, and the weights'."""
    shared = tuple(i for i in range(x.ndim) if scale.shape[i] != x.shape[i])
    dx, dot, *dweights = backward_kernel.bind(
        x, dout, scale, *moments.parts(), axes=axes, shared=shared
    )
    return dx, dot, dweights


def _forward(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    moments, _ = from_largest(x, eps, axes, centred=len(weights) == 2)
    out = channel_kernels.affine(moments.normalize(x), x, *weights)
    return [out, *moments.parts()] if saved else [out]


def _backward(
    x: Array, dout: Array, scale: Array, *parts: Array, axes: Axes, shared: Axes, dot: Any = None
) -> list[Array]:
    """`shared` are the axes that the weights are broadcast along."""
    moments, dout = Moments(*parts), floats.widen(dout)
    out, scaled = floats.masked(moments.normalize(x), dout), floats.masked(scale, dout) * dout
    dot = average(out * scaled, axes) if dot is None else dot
    across = scaled - out * dot - (0 if moments.mean is None else average(scaled, axes))
    dx = floats.unless_masked(floats.times(across, *moments.reciprocal()), dout, dot)
    terms = [dout * out] if moments.mean is None else [dout * out, dout]
    dweights = [sums.sum_axis_by_axis(term, shared, keepdims=True) for term in terms]
    return [dx.astype(x.dtype), dot, *dweights]


def _batch_forward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, saved: bool) -> Any:
    return fold_forward(functools.partial(forward_kernel.bind, saved=saved), args, dims, axes)


def _batch_backward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, shared: Axes) -> Any:
    """Each member of the batch gets its own gradients for the weights, even for shared ones."""
    scale_last = lambda xs: [*xs[:2], *xs[3:], xs[2]]
    moved, axes = batch_slices(scale_last(args), scale_last(dims), axes, len(args) - 1)
    x, dout, *moments, scale = moved
    shared = tuple(axis + 1 for axis in shared)
    results = backward_kernel.bind(x, dout, scale, *moments, axes=axes, shared=shared)
    return results, [0] * len(results)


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


def _has_few_long_rows(x: Any, axes: Axes) -> bool:
    return cpu_costs.has_long_rows(x, axes) and x.size < CPU_FEW_ROWS * slice_length(x, axes)


def _has_channels(x: Any, axes: Axes, shared: Axes) -> bool:
    """Whether many of a slice's elements share each weight, as the pixels of an image do."""
    channel_axes = tuple(axis for axis in axes if axis in shared)
    return is_static(x) and slice_length(x, channel_axes) >= SHORTEST_CHANNEL


def _forward_cpu_route(call: Call, eps: Any, x: Any, *weights: Any, axes: Axes, saved: bool) -> str:
    if _has_native_rows(call, x, axes):
        # Weights that the program makes, if only by a cast, would be written out for a native call.
        costly = _has_few_long_rows(x, axes) and Origin.COMPUTED in call.origins[2:]
        if _weight_groups(x, weights[0].shape, axes) and not costly:
            return "native"
    return "in_steps"


def _forward_accelerator_route(
    call: Call, eps: Any, x: Any, *_: Any, axes: Axes, saved: bool
) -> str:
    return "one_kernel" if not saved and fits_one_gpu_kernel(x, axes) else "in_steps"


def _backward_cpu_route(call: Call, x: Any, *others: Any, axes: Axes, shared: Axes) -> str:
    """A native call finds the weights' gradients even if nothing uses them, which XLA does not."""
    if _has_native_rows(call, x, axes) and not _has_few_long_rows(x, axes):
        shapes = others[1].shape, kept_shape(x.shape, shared, keepdims=True)
        if all(_weight_groups(x, shape, axes) for shape in shapes):
            return "native"
    return "in_steps" if _has_channels(x, axes, shared) else "reference"


def _backward_accelerator_route(
    call: Call, x: Any, dout: Any, scale: Any, *parts: Any, axes: Axes, shared: Axes
) -> str:
    if _has_channels(x, axes, shared):
        return "in_steps"
    return "three_scales" if Moments(*parts).mean is None else "reference"


forward_kernel = Kernel(
    "layer",
    _forward,
    batch=_batch_forward,
    cpu=_forward_cpu_route,
    accelerator=_forward_accelerator_route,
)
backward_kernel = Kernel(
    "layer_backward",
    _backward,
    batch=_batch_backward,
    linear=True,
    cpu=_backward_cpu_route,
    accelerator=_backward_accelerator_route,
)


@forward_kernel.route("native")
def _native_forward(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    # The threads that share a long row pass its moments from one step to the next.
    count = 2 * len(weights) if saved or cpu_costs.has_long_rows(x, axes) else 0
    types, columns = [reduced_type(x, axes, keepdims=True)] * count, np.int64(slice_length(x, axes))
    out, *moments = calls.call("layer", [x, *types], eps, x, *weights, columns=columns)
    return [out, *moments] if saved else [out]


@forward_kernel.route("in_steps")
def _forward_in_steps(
    eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool
) -> list[Array]:
    moments, _ = statistics(x, eps, axes, centred=len(weights) == 2)
    out = channel_kernels.normalize(x, moments, *weights)
    return [out, *moments.parts()] if saved else [out]


@backward_kernel.route("in_steps")
def _backward_in_steps(
    x: Array, dout: Array, scale: Array, *parts: Array, axes: Axes, shared: Axes
) -> list[Array]:
    """Two sums over each channel give both the slices' means and the weights' gradients."""
    moments, channel_axes = Moments(*parts), tuple(axis for axis in axes if axis in shared)
    both = channel_kernels.gradient_sums(x, dout, moments, channel_axes)
    total = lambda terms, axes: sums.sum_axis_by_axis(terms, axes, keepdims=True)
    along, common = (
        total(floats.masked(scale, part) * part, axes) * inverse_length(x, axes) for part in both
    )
    if moments.mean is None:
        both, common = both[:1], jnp.zeros_like(common)
    dx = channel_kernels.gradient(x, dout, moments, scale, along, common)
    return [dx, along, *(total(part, shared) for part in both)]


@backward_kernel.route("native")
def _native_backward(
    x: Array, dout: Array, scale: Array, *moments: Array, axes: Axes, shared: Axes
) -> list[Array]:
    """Each task sums the weights' gradients over its own rows, and those sums are added here."""
    columns, shape = slice_length(x, axes), kept_shape(x.shape, shared, keepdims=True)
    groups = _weight_groups(x, shape, axes)
    # A task has enough rows for its sums to be small beside them, and few enough to keep digits.
    rows = min(max(32, cpu_costs.ROW_BYTES // (columns * x.dtype.itemsize)), 512)
    tasks = -(-x.size // (groups * columns * rows))
    partial = jax.ShapeDtypeStruct((groups, tasks, columns), scale.dtype)
    types = [x, reduced_type(x, axes, keepdims=True), *[partial] * (len(moments) // 2)]
    dx, dot, *parts = calls.call(
        "layer_backward", types, x, dout, scale, *moments, columns=np.int64(columns)
    )
    return [dx, dot, *(sums.total(part, (1,)).reshape(shape) for part in parts)]


@forward_kernel.route("one_kernel")
def _one_kernel(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    """As in rescale_kernel.py. `eps` is scaled with the row, and added to each of its squares."""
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
    return [channel_kernels.affine(v * (after / before), x, *weights)]


@backward_kernel.route("three_scales")
def _rms_backward(
    x: Array, dout: Array, weights: Array, scale: Array, inverse: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """For a layer that is not centred, the row's sum need not wait for its moments."""
    scaled = floats.masked(weights, dout) * floats.widen(dout)
    (dot,) = dot_at_three_scales(x, scaled, jnp.ones_like(scale), scale, axes=axes)
    dot *= floats.masked(inverse, dot) * inverse_length(x, axes)
    return _backward(x, dout, weights, scale, inverse, axes=axes, shared=shared, dot=dot)
