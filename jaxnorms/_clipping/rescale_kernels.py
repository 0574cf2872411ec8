"""Rescales arrays by their norm, and splits a cotangent into its parts along them and across."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import Axes, is_static, reduced_type, slice_length
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm, at_scale, scale_power, sum_at_three_scales
from jaxnorms._core.older_jax import inline_jit, sum_axis_by_axis, unfused
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import from_float64, joint_norm, norm_of, squares_in_float64

# For a leaf of up to this many bytes, a kernel of XLA's would cost more than its fusion saves.
CPU_LEAF_BYTES = 1 << 12

# On a slice of up to this many values, the native loops spend more than XLA does in float64.
CPU_SHORT_SLICE = 4

# A longer row does not fit the registers of one GPU kernel, and taking its maximum costs a read.
GPU_LONGEST_ROW = 1 << 14


def valid_bound(max_norm: Array) -> Array:
    """Turns a negative bound into NaN, so that it cannot flip signs."""
    if max_norm.ndim:
        return max_norm + lax.stop_gradient(jnp.sqrt(jnp.minimum(max_norm, 0)))
    return floats.nan_unless(max_norm >= 0, max_norm)


# This is jitted so that the leaves of a tree that share a shape are traced once.
@inline_jit
def times_factors(x: Array, first: Array, second: Array) -> Array:
    return floats.times(x, first, second).astype(x.dtype)


def apply_factors(x: Array, axes: Axes | None, first: Array, second: Array) -> Array:
    if axes is None:
        return times_factors(x, first, second)
    # Even a factor of 1 flushes subnormals. Trees do without this care, to compile faster.
    first, second = lax.expand_dims(first, axes), lax.expand_dims(second, axes)
    return jnp.where((first == 1) & (second == 1), x, times_factors(x, first, second))


def fits_one_gpu_kernel(x: Any, axes: Axes) -> bool:
    if axes != (x.ndim - 1,) or floats.is_complex(x.dtype):
        return False
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= GPU_LONGEST_ROW


def _norm(xs: Sequence[Array], axes: Axes | None) -> Norm:
    return joint_norm(xs) if axes is None else norm_of(xs[0], None, axes)


def _reduced_axes(x: Any, axes: Axes | None) -> Axes:
    return tuple(range(x.ndim)) if axes is None else axes


def _to_unit(x: Array, norm: Norm, eps: Array, axes: Axes) -> Array:
    inverse = unfused(norm.at_least(eps).expand(axes).inverse(), x.size)
    return floats.times(x, *inverse).astype(x.dtype)


def _reference(threshold: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> Any:
    """Brings norms down to `threshold`, or with `unit` computes `x / max(norm, threshold)`.

    `axes` are those of one array's slices, or None for all the arrays together. It gives the list
    of results, and their norm if that is `saved`. Without the norm, a GPU reads a row only once.
    """
    norm = _norm(xs, axes)
    if unit:
        results = [_to_unit(xs[0], norm, threshold, axes)]
    else:
        factors = norm.clip_factors(threshold)
        results = [apply_factors(x, axes, *factors) for x in xs]
    return results, norm if saved else None


def _types(threshold: Array, *xs: Array, axes: Axes | None, unit: bool, saved: bool) -> Any:
    distinct = {jax.typeof(x): x for x in xs}
    return list(xs), _norm(list(distinct.values()), axes) if saved else None


def _batch(bind: Bind, args: Any, dims: BatchAxes, *, axes: Axes | None, **_: Any) -> Any:
    """A batch that shares one threshold is only more slices."""
    if axes is None or dims[0] is not None:
        return None
    results, dim = vmaps.as_kept_axis(
        functools.partial(bind, args[0]), args[1:], dims[1:], axes=axes
    )
    return results, [dims[1], dim, dim][: len(results)]


def _suits_float64(call: Call, threshold: Any, xs: Sequence[Any], axes: Axes) -> bool:
    """Whether the arrays are small or their slices short, and float64 has range to spare."""
    real = all(x.dtype in calls.DTYPES for x in xs)
    if not (real and is_static(*xs) and floats.below_float64(threshold, *xs)):
        return False
    native = call.native and not cpu_costs.is_tiny(xs)
    longest = CPU_SHORT_SLICE if native else cpu_costs.UNROLLED_TERMS
    short = len(xs) == 1 and slice_length(xs[0], axes) <= longest
    return short or cpu_costs.is_tiny(xs, cpu_costs.SCALING_OPERATIONS)


def _cpu_route(call: Call, threshold: Any, *xs: Any, axes: Any, unit: bool, saved: bool) -> str:
    """An operand is read twice, and so is written out whatever the route."""
    axes = _reduced_axes(xs[0], axes)
    if _suits_float64(call, threshold, xs, axes):
        return "float64"
    large = not cpu_costs.is_tiny(xs, cpu_costs.SCALING_OPERATIONS)
    fits = large and cpu_costs.can_reduce_natively(call, xs, axes)
    if not (fits and cpu_costs.native_in_precision_of(threshold, xs)):
        return "reference"
    if len(xs) == 1 and cpu_costs.native_scaling_pays(call, 1, axes):
        return "native_rows"
    return "reference" if unit else "native_norm"


def _accelerator_route(call: Call, _: Any, *xs: Any, axes: Any, unit: bool, saved: bool) -> str:
    return "one_kernel" if not saved and fits_one_gpu_kernel(xs[0], axes) else "reference"


rescaled = Kernel(
    "rescale", _reference, _types, _batch, cpu=_cpu_route, accelerator=_accelerator_route
)


def _inverse_in_float64(squares: Array, threshold: Array, unit: bool) -> Array:
    """One over the norm. With `unit` that is at least the threshold, and one over zero is zero."""
    if unit:
        floor = jnp.square(threshold)
        squares = jnp.where(squares <= floor, jnp.where(floor == 0, jnp.inf, floor), squares)
    return lax.rsqrt(squares)


def _is_within(inverse: Array, threshold: Array) -> Array:
    """Up to half a unit above the threshold, a norm would round to it in float32."""
    return inverse >= (1 - 2.0**-24) / abs(threshold)


def _narrowed(x: Array, dtype: np.dtype) -> Array:
    return x.astype(np.float32).astype(dtype)


@rescaled.route("float64")
def _in_float64(threshold: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> Any:
    """Here one factor has the range of two. XLA gives its one `rsqrt` the kernel of the sum."""
    reduced = tuple(_reduced_axes(x, axes) for x in xs)
    squares = squares_in_float64(*([x] for x in xs), axes=reduced)
    threshold = threshold.astype(np.float64)
    inverse = _inverse_in_float64(squares, threshold, unit)

    def scaled(x: Array, axes: Axes) -> Array:
        wide, factor = x.astype(np.float64), lax.expand_dims(inverse, axes)
        if unit:
            return _narrowed(wide * factor, x.dtype)
        # Without these zeros, the test would become a branch for each row, and stop the vectors.
        unclipped = _is_within(factor + jnp.minimum(abs(wide), 0), threshold)
        return jnp.where(unclipped, x, _narrowed(wide * (factor * threshold), x.dtype))

    return list(map(scaled, xs, reduced)), from_float64(squares) if saved else None


@rescaled.route("native_rows")
def _native_rows(threshold: Array, x: Array, *, axes: Any, unit: bool, saved: bool) -> list[Array]:
    axes = _reduced_axes(x, axes)
    part, view = reduced_type(x, axes), calls.reduction_view([x], axes)
    *norm, out = calls.call("scale_rows", [part, part, x], threshold, x, unit=unit, **view)
    return [out, *norm] if saved else [out]


@rescaled.route("native_norm")
def _native_norm(bound: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> list[Array]:
    """One call gives the norm and the factors, which in XLA would be a dozen scalar steps.

    It also scales the leaves that are still in cache. XLA fuses the scaling of the others with what
    follows, such as an optimizer's update.
    """
    reduced = _reduced_axes(xs[0], axes)
    part, view = reduced_type(xs[0], reduced), calls.reduction_view(xs, reduced)
    all_cached = cpu_costs.total_bytes(xs) <= cpu_costs.ROW_BYTES
    small = [
        i for i, x in enumerate(xs) if part.size == 1 and (all_cached or x.nbytes <= CPU_LEAF_BYTES)
    ]
    # Where the program computes a 16-bit array, XLA would also keep a float32 copy to scale.
    arrays = [lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x for x in xs]
    types = [part] * 4 + [xs[i] for i in small]
    root, scale, first, second, *scaled = calls.call(
        "clip_factors", types, bound, *arrays, scaled=np.array(small, np.int64), **view
    )
    done = dict(zip(small, scaled, strict=True))
    scale_in_xla = lambda x: apply_factors(x, axes, first, second)
    results = [done[i] if i in done else scale_in_xla(x) for i, x in enumerate(arrays)]
    return [*results, root, scale] if saved else results


@rescaled.route("one_kernel")
def _one_kernel(threshold: Array, x: Array, *, axes: Axes, unit: bool, saved: bool) -> Array:
    """Each reduction's result is broadcast straight back, as in a softmax, so XLA fuses them all.

    A row is first divided by the threshold or by a quarter of its maximum, whichever is larger. So
    its sum of squares fits, and is above 1 exactly if its norm is above the threshold.
    """
    wide, info = floats.pin(floats.widen(x)), jnp.finfo(threshold.dtype)
    quarter = jnp.minimum(abs(wide).max(axes, keepdims=True) / 4, 1 / info.tiny)
    # The limit is finite for a row of zeros, and still takes the least subnormal above 1.
    limit = 2.0 ** ((info.nmant - info.minexp + 4) // 2)
    half = jnp.minimum(lax.rsqrt(jnp.maximum(quarter, threshold)), limit)
    scaled = floats.times(wide, half, half)

    def shortened(v: Array) -> Array:
        return v * lax.rsqrt(jnp.maximum(jnp.square(v).sum(axes, keepdims=True), 1))

    if unit:
        return shortened(scaled).astype(x.dtype)
    # Recover the factor as after / before. Using it again makes XLA emit two kernels.
    before = jnp.maximum(abs(scaled), 2.0**-40)
    after = shortened(before)
    half = floats.pin(jnp.broadcast_to(half, x.shape)) * jnp.sqrt(threshold)
    clipped = floats.times(wide, half, half, after / before).astype(x.dtype)
    return jnp.where((after == before) | (threshold == jnp.inf), x, clipped)


def across_direction(
    x: Array, dout: Array, inverse: Sequence[Array], dot: Array, linear: Array
) -> Array:
    """`dout` less its part along `x`, except where the result was `linear` in `x`."""
    dout = floats.widen(dout, dot.dtype)
    return jnp.where(linear, dout, dout - floats.times(x.conj(), *inverse, dot))


def _dot(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    """The sum over `axes` of `dout * x / norm`, with those axes kept, as `norm` has them."""
    terms = floats.real_product(floats.masked(norm.direction(x), dout), dout)
    return sum_axis_by_axis(terms, axes, keepdims=True)


def _derivative(norm: Norm, threshold: Array, unit: bool) -> tuple[Norm, Array, Sequence[Array]]:
    """The length of a slice's direction, where its result was linear, and its two factors."""
    if not unit:
        return norm, norm.at_most(threshold), norm.clip_factors(threshold)
    divisor = norm.at_least(threshold)
    return divisor, norm.at_most(threshold), divisor.reciprocal()


def _to_threshold(dot: Array, linear: Array, factors: Sequence[Array], unit: bool) -> Array:
    """The part of `dout` along the result goes to the threshold, wherever that set its length."""
    if unit:
        return jnp.where(linear, -floats.times(dot, *factors), 0)
    return jnp.where(linear, 0, dot)


def _backward(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    """The gradient of `x`, and each slice's for the threshold. All have the rank of `x`."""
    norm, linear, factors = _derivative(norm, threshold, unit)
    dot = dot_with_direction(x, dout, norm, axes=axes)
    dthreshold = _to_threshold(dot, linear, factors, unit)
    # Of a slice that is not finite, `dot` is zero only if it is masked. It then does not read `x`.
    gone = (dot == 0) & ~jnp.isfinite(norm.root)
    linear, factors = linear | gone, [jnp.where(gone, 0, factor) for factor in factors]
    inverse, linear, factors = unfused((norm.inverse(), linear, factors), x.size)
    dx = floats.times(across_direction(x, dout, inverse, dot, linear), *factors)
    return dx.astype(x.dtype), dthreshold


def _broadcast_to(x: Any, parts: Sequence[Any]) -> bool:
    """Whether `parts` broadcast to `x`. Under `vmap` it may be the other way round."""
    shapes = (part.shape for part in jax.tree.leaves(parts))
    return all(a in (1, b) for shape in shapes for a, b in zip(shape, x.shape, strict=True))


def _dot_cpu_route(call: Call, x: Any, dout: Any, norm: Any, *, axes: Axes) -> str:
    fits = x.dtype == dout.dtype and cpu_costs.can_reduce_natively(call, [x, dout], axes, True)
    pays = not cpu_costs.is_tiny([x])
    return "native" if fits and pays and _broadcast_to(x, norm) else "reference"


def _backward_cpu_route(
    call: Call, x: Any, dout: Any, norm: Any, threshold: Any, *, axes: Axes, unit: bool
) -> str:
    if (x.shape, x.dtype) != (dout.shape, dout.dtype) or not _broadcast_to(x, [norm, threshold]):
        return "reference"
    if _suits_float64(call, threshold, [x], axes):
        return "float64"
    fits = cpu_costs.native_in_precision_of(norm.root, [x])
    return "native" if fits and cpu_costs.native_scaling_pays(call, 0, axes) else "reference"


dot_with_direction = Kernel(
    "dot_with_direction",
    _dot,
    batch=vmaps.as_broadcast_axis,
    linear=True,
    cpu=_dot_cpu_route,
    accelerator=lambda *_, axes: "three_scales",
)
rescale_backward = Kernel(
    "rescale_backward",
    _backward,
    batch=vmaps.as_broadcast_axis,
    linear=True,
    cpu=_backward_cpu_route,
)


@dot_with_direction.route("native")
def _native_dot(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    result, view = reduced_type(x, axes), calls.reduction_view([x, dout], axes, paired=True)
    # The loop multiplies twice by the root of `1 / norm`, which is far from the ends of the range.
    factor = jnp.sqrt(floats.inverse_or_zero(norm.root)) * scale_power(norm.scale, 0.5)
    factor = jnp.broadcast_to(lax.squeeze(factor, axes), result.shape)
    dot = calls.call("dot_with_direction", result, factor.astype(np.float64), x, dout, **view)
    return lax.expand_dims(dot, axes).astype(norm.root.dtype)


@dot_with_direction.route("three_scales")
def dot_at_three_scales(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    """These sums do not wait for the norm, so XLA can take them in the norm's own read."""
    root, scale = norm
    # A scale may make an infinity of a finite element.
    scaled = lambda scale: jnp.where(dout == 0, 0, floats.pin(floats.times(x, scale)))
    terms = lambda scale: floats.real_product(scaled(scale), dout)
    three = sum_at_three_scales(terms, root.dtype, axes)
    dot = at_scale(scale, *(lax.expand_dims(part, axes) for part in three))
    return floats.chain(floats.inverse_or_zero(root), dot)


@rescale_backward.route("native")
def _native_backward(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    norm, linear, factors = _derivative(norm, threshold, unit)
    dot, columns = reduced_type(x, axes, keepdims=True), slice_length(x, axes)
    numbers = *norm.inverse(), (~linear).astype(dot.dtype), *factors
    rows = [jnp.broadcast_to(v, dot.shape) for v in numbers]
    dx, dot = calls.call("rescale_backward", [x, dot], x, dout, rows, columns=columns)
    return dx, _to_threshold(dot, linear, factors, unit)


@rescale_backward.route("float64")
def _backward_in_float64(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    """Takes each norm again, which costs less than saving it and working out its factors."""
    wide = lambda v: v.astype(np.float64)
    total = lambda term, *xs: lax.expand_dims(sums.sum_on_cpu(term, xs, axes), axes)
    squares, threshold = total(lambda v: jnp.square(wide(v)), x), wide(threshold)
    inverse = _inverse_in_float64(squares, threshold, unit)
    dot = floats.chain(inverse, total(lambda v, g: floats.chain(wide(v), wide(g)), x, dout))
    linear = _is_within(inverse, threshold)
    factor = inverse if unit else jnp.where(linear, 1, inverse * threshold)
    along = jnp.where(linear, 0, floats.chain(factor * inverse, dot))
    dx = floats.chain(factor, wide(dout)) - floats.chain(wide(x), along)
    return _narrowed(dx, x.dtype), _to_threshold(dot, linear, [factor], unit).astype(np.float32)
