"""The forward and backward kernels of RMS and layer normalisation.

`weights` is a scale, or for a centred layer a scale and a bias. They are wide, have one shape, and
broadcast against `x`, whose rank they have.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.backward_kernels import dot_at_three_scales
from jaxnorms._clipping.rescale_kernel import fits_one_gpu_kernel
from jaxnorms._core import cpu_costs, floats, meshes, sums
from jaxnorms._core.axes import (
    Axes,
    BatchAxes,
    batch_in_place,
    is_static,
    kept_shape,
    reduced_type,
    slice_length,
)
from jaxnorms._core.kernel import Call, Form, Kernel
from jaxnorms._core.origins import Origin
from jaxnorms._layers.moments import (
    Moments,
    at_three_scales,
    average,
    from_largest,
    in_float64,
    inverse_length,
)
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


def _affine(normalized: Array, x: Array, scale: Array, bias: Array | None = None) -> Array:
    out = floats.times(normalized, scale)
    return (out if bias is None else out + bias).astype(x.dtype)


def _forward_from(find: Callable[[Array, Array, Axes, bool], Moments]) -> Form:
    """Makes a route of a way to find the moments."""

    def route(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
        moments = find(x, eps, axes, len(weights) == 2)
        out = _affine(moments.normalize(x), x, *weights)
        return [out, *moments.parts()] if saved else [out]

    return route


def _backward(
    x: Array, dout: Array, scale: Array, *parts: Array, axes: Axes, shared: Axes, dot: Any = None
) -> list[Array]:
    """`shared` are the axes that the weights are broadcast along."""
    moments, dout = Moments(*parts), floats.widen(dout)
    out, scaled = moments.normalize(x), dout * scale
    dot = average(out * scaled, axes) if dot is None else dot
    across = scaled - out * dot - (0 if moments.mean is None else average(scaled, axes))
    terms = [dout * out] if moments.mean is None else [dout * out, dout]
    dweights = [lax.expand_dims(sums.sum_axis_by_axis(term, shared), shared) for term in terms]
    return [floats.times(across, *moments.reciprocal()).astype(x.dtype), dot, *dweights]


def _batch_slices(
    args: Sequence[Array], dims: BatchAxes, axes: Axes, full: int
) -> tuple[list[Array], Axes]:
    """Gives every argument a leading axis. Only the first `full` are broadcast along it."""
    front = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    args, axes, _ = batch_in_place(front, [None if d is None else 0 for d in dims], axes)
    lead = next(x for x, d in zip(args, dims, strict=True) if d is not None)
    return [meshes.spread_like(x, lead) if i < full else x for i, x in enumerate(args)], axes


def fold_forward(
    bind: Callable[..., list[Array]], args: Sequence[Array], dims: BatchAxes, axes: Axes
) -> tuple[list[Array], list[int]] | None:
    """Takes the batch for more slices, unless each member has its own `eps`."""
    if dims[0] is not None:
        return None
    full = 1 if all(d is None for d in dims[2:]) else len(args)
    arrays, axes = _batch_slices(args[1:], dims[1:], axes, full)
    results = bind(args[0], *arrays, axes=axes)
    return results, [0] * len(results)


def _batch_forward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, saved: bool) -> Any:
    return fold_forward(functools.partial(forward_kernel.bind, saved=saved), args, dims, axes)


def _batch_backward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, shared: Axes) -> Any:
    """Each member of the batch gets its own gradients for the weights, even for shared ones."""
    scale_last = lambda xs: [*xs[:2], *xs[3:], xs[2]]
    moved, axes = _batch_slices(scale_last(args), scale_last(dims), axes, len(args) - 1)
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


def _forward_cpu_route(call: Call, eps: Any, x: Any, *weights: Any, axes: Axes, saved: bool) -> str:
    if _has_native_rows(call, x, axes):
        # Weights that the program makes, if only by a cast, would be written out for a native call.
        costly = _has_few_long_rows(x, axes) and Origin.COMPUTED in call.origins[2:]
        if _weight_groups(x, weights[0].shape, axes) and not costly:
            return "native"
        if cpu_costs.has_long_rows(x, axes):
            return "native_moments"
    return "float64" if floats.below_float64(x) and is_static(x) else "reference"


def _forward_accelerator_route(
    call: Call, eps: Any, x: Any, *_: Any, axes: Axes, saved: bool
) -> str:
    return "one_kernel" if not saved and fits_one_gpu_kernel(x, axes) else "three_scales"


def _backward_cpu_route(call: Call, x: Any, *others: Any, axes: Axes, shared: Axes) -> str:
    """A native call finds the weights' gradients even if nothing uses them, which XLA does not."""
    if not _has_native_rows(call, x, axes) or _has_few_long_rows(x, axes):
        return "reference"
    shapes = others[1].shape, kept_shape(x.shape, shared, keepdims=True)
    return "native" if all(_weight_groups(x, shape, axes) for shape in shapes) else "reference"


def _backward_accelerator_route(
    call: Call, x: Any, dout: Any, scale: Any, *parts: Any, **_: Any
) -> str:
    return "three_scales" if Moments(*parts).mean is None else "reference"


forward_kernel = Kernel(
    "layer",
    _forward_from(from_largest),
    batch=_batch_forward,
    cpu=_forward_cpu_route,
    accelerator=_forward_accelerator_route,
    routes={"float64": _forward_from(in_float64), "three_scales": _forward_from(at_three_scales)},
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


@forward_kernel.route("native_moments")
@_forward_from
def _native_moments(x: Array, eps: Array, axes: Axes, centred: bool) -> Moments:
    types = [reduced_type(x, axes, keepdims=True)] * (4 if centred else 2)
    columns = np.int64(slice_length(x, axes))
    return Moments(*calls.call("long_moments", types, eps, x, columns=columns))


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
    return [_affine(v * (after / before), x, *weights)]


@backward_kernel.route("three_scales")
def _rms_backward(
    x: Array, dout: Array, weights: Array, scale: Array, inverse: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """For a layer that is not centred, the row's sum need not wait for its moments."""
    scaled = floats.widen(dout) * weights
    (dot,) = dot_at_three_scales(x, scaled, jnp.ones_like(scale), scale, axes=axes)
    dot *= inverse * inverse_length(x, axes)
    return _backward(x, dout, weights, scale, inverse, axes=axes, shared=shared, dot=dot)
