"""Rescales arrays by their norm, for a clip or a unit vector."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, partitioning, sums, vmaps
from jaxnorms._core.axes import Axes, are_last, is_static, reduced_type, slice_length
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.older_jax import inline_jit, unfused
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
)
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import (
    from_float64,
    joint_norm,
    norm_of,
    squares_in_float64,
)
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import rows as triton_rows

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


def inverse_in_float64(squares: Array, threshold: Array, unit: bool) -> Array:
    """One over the norm. With `unit` that is at least the threshold, and one over zero is zero."""
    if unit:
        floor = jnp.square(threshold)
        squares = jnp.where(squares <= floor, jnp.where(floor == 0, jnp.inf, floor), squares)
    return lax.rsqrt(squares)


def is_within(inverse: Array, threshold: Array) -> Array:
    """Up to half a unit above the threshold, a norm would round to it in float32."""
    return inverse >= (1 - 2.0**-24) / abs(threshold)


def narrowed(x: Array, dtype: np.dtype) -> Array:
    return x.astype(np.float32).astype(dtype)


def _in_float64(threshold: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> Any:
    """Float64 holds the whole factor in one number, and XLA fuses its `rsqrt` with the sum."""
    reduced = tuple(_reduced_axes(x, axes) for x in xs)
    squares = squares_in_float64(*([x] for x in xs), axes=reduced)
    threshold = threshold.astype(np.float64)
    inverse = inverse_in_float64(squares, threshold, unit)

    def scaled(x: Array, axes: Axes) -> Array:
        wide, factor = x.astype(np.float64), lax.expand_dims(inverse, axes)
        if unit:
            return narrowed(wide * factor, x.dtype)
        # `minimum(abs(x), 0)` is a zero that XLA cannot fold. It makes the comparison elementwise,
        # so the loop vectorises.
        unclipped = is_within(factor + jnp.minimum(abs(wide), 0), threshold)
        return jnp.where(unclipped, x, narrowed(wide * (factor * threshold), x.dtype))

    return list(map(scaled, xs, reduced)), from_float64(squares) if saved else None


def _native_rows(threshold: Array, x: Array, *, axes: Any, unit: bool, saved: bool) -> list[Array]:
    axes = _reduced_axes(x, axes)
    part, view = reduced_type(x, axes), calls.reduction_view([x], axes)
    *norm, out = calls.call("scale_rows", [part, part, x], threshold, x, unit=unit, **view)
    return [out, *norm] if saved else [out]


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


def _scaled_in_one_kernel(threshold: Array, x: Array, axes: Axes, unit: bool) -> Array:
    """Each reduction's result is broadcast straight back, as in a softmax, so XLA fuses them all.

    A row is first divided by the threshold or by a quarter of its maximum, whichever is larger. So
    its sum of squares fits, and is above 1 exactly if its norm is above the threshold.
    """
    wide, info = floats.pin(floats.widen(x)), jnp.finfo(threshold.dtype)
    quarter = jnp.minimum(abs(wide).max(axes, keepdims=True) / 4, 1 / info.tiny)
    # The limit is finite for a row of zeros, and still takes the least subnormal above 1.
    limit = 2.0 ** ((info.nmant - info.minexp + 4) // 2)
    half = jnp.minimum(lax.rsqrt(jnp.maximum(quarter, abs(threshold))), limit)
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


def _one_kernel(threshold: Array, x: Array, *, axes: Axes, unit: bool, saved: bool) -> Any:
    return _scaled_in_one_kernel(threshold, x, axes, unit), _norm([x], axes) if saved else None


def _triton(threshold: Array, x: Array, *, axes: Axes, unit: bool, saved: bool) -> list[Array]:
    norm = [reduced_type(x, axes)] * 2 * saved
    return triton_rows.rescale(threshold, x, norm, slice_length(x, axes), unit)


def fits_float64(call: Call, *_: Any, **__: Any) -> bool:
    """Whether the operands are real, and float64 has range to spare for them."""
    real = all(x.dtype in calls.DTYPES for x in call.operands)
    return real and is_static(*call.operands) and floats.below_float64(*call.operands)


def is_small_or_short(call: Call, xs: Sequence[Any], axes: Axes) -> bool:
    native = call.native and not cpu_costs.is_tiny(xs)
    longest = CPU_SHORT_SLICE if native else cpu_costs.UNROLLED_TERMS
    short = len(xs) == 1 and slice_length(xs[0], axes) <= longest
    return short or not cpu_costs.is_worth_scaling(xs)


def _float64_pays(call: Call, threshold: Any, *xs: Any, axes: Any, **_: Any) -> bool:
    return is_small_or_short(call, xs, _reduced_axes(xs[0], axes))


def _fits_native_rows(call: Call, threshold: Any, *xs: Any, axes: Any, **_: Any) -> bool:
    has_rows = len(xs) == 1 and cpu_costs.has_native_rows(xs[0], _reduced_axes(xs[0], axes))
    return has_rows and cpu_costs.native_in_precision_of(threshold, xs)


def _native_rows_pay(call: Call, threshold: Any, x: Any, *, axes: Any, **_: Any) -> bool:
    return cpu_costs.native_scaling_pays(call, 1, _reduced_axes(x, axes))


def _fits_native_norm(
    call: Call, threshold: Any, *xs: Any, axes: Any, unit: bool, saved: bool
) -> bool:
    reducible = cpu_costs.can_reduce_natively(xs, _reduced_axes(xs[0], axes))
    return not unit and reducible and cpu_costs.native_in_precision_of(threshold, xs)


def _native_norm_pays(call: Call, threshold: Any, *xs: Any, **_: Any) -> bool:
    """An operand is read twice, and so is written out whatever the route."""
    return cpu_costs.is_worth_scaling(xs)


def has_triton_rows(call: Call, x: Any, axes: Axes | None) -> bool:
    if axes is None or not triton_calls.takes(call.operands):
        return False
    return are_last(x, axes) and slice_length(x, axes) <= triton_rows.LONGEST_ROW


def _fits_triton(call: Call, threshold: Any, x: Any, *_: Any, axes: Any, **__: Any) -> bool:
    return has_triton_rows(call, x, axes)


def _triton_pays(call: Call, threshold: Any, x: Any, *, axes: Axes, **_: Any) -> bool:
    return slice_length(x, axes) >= triton_rows.SHORTEST_ROW


def _fits_one_kernel(call: Call, threshold: Any, x: Any, *_: Any, axes: Any, **__: Any) -> bool:
    return fits_one_gpu_kernel(x, axes)


def _one_kernel_pays(
    call: Call, threshold: Any, x: Any, *, axes: Axes, unit: bool, saved: bool
) -> bool:
    """The backward rule of short rows takes their norms again, so the saved ones are dead code."""
    return not call.on_cpu and (not saved or (call.local and sums.can_spell_out(x, axes)))


rescaled = Kernel(
    "rescale",
    _reference,
    _types,
    _batch,
    layout=partitioning.keeping_slices_whole,
    routes=[
        Route("float64", _in_float64, Backend.CPU, fits_float64, _float64_pays),
        Route("native_rows", _native_rows, Backend.NATIVE, _fits_native_rows, _native_rows_pay),
        Route("native_norm", _native_norm, Backend.NATIVE, _fits_native_norm, _native_norm_pays),
        Route("triton", _triton, Backend.TRITON, _fits_triton, _triton_pays),
        Route("one_kernel", _one_kernel, can=_fits_one_kernel, should=_one_kernel_pays),
    ],
)
