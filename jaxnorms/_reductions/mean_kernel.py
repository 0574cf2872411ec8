"""The mean of floats over some axes, even where their sum overflows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, partitioning, sums, vmaps
from jaxnorms._core.axes import Axes, float_length, is_static, reduced_type, slice_length
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import scale_ratio
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.retry import retry_unless
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    has_static_shapes,
    is_below_float64,
    on_one_accelerator,
)
from jaxnorms._core.transposes import untransposed
from jaxnorms._native import calls


def count_picked(x: Any, mask: Array | None, axes: Axes, dtype: Any) -> Array:
    """How many elements each mean is of, with the rank of `x`. A float `dtype` cannot wrap."""
    repeated = tuple(axis for axis in axes if mask is None or mask.shape[axis] == 1)
    count = jnp.full((1,) * x.ndim, float_length(x, repeated, dtype))
    if mask is None:
        return count
    fits = is_static(mask) and slice_length(mask, axes) <= np.iinfo(np.int32).max
    return count * mask.sum(axes, np.int32 if fits else dtype, keepdims=True).astype(dtype)


def _divisor(x: Array, count: Array | None = None, *, axes: Axes) -> Array:
    dtype = floats.wide_dtype(x.dtype)
    return float_length(x, axes, dtype) if count is None else lax.squeeze(count, axes).astype(dtype)


def _plain(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    """The mean as a formula has it, which overflows where the sum does."""
    total = sum_axis_by_axis(floats.widen(x), axes)
    return floats.divide(total, _divisor(x, *count, axes=axes)).astype(dtype)


def _ratio(x: Array) -> Array:
    """What to divide the terms by if their sum overflows."""
    dtype = floats.wide_dtype(x.dtype)
    return jnp.asarray(scale_ratio(dtype), dtype)


def _reference(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    """Divides by a `count` that has the rank of `x`, or else by the number of terms."""
    total, shrunk = sums.sum_together([floats.widen(x), _shrunk(x)], axes)
    return _from_both_sums(total, shrunk, _divisor(x, *count, axes=axes)).astype(dtype)


def _shrunk(x: Array) -> Array:
    return floats.times(x, 1 / _ratio(x))


def _from_both_sums(total: Array, shrunk: Array, count: Array) -> Array:
    """The sum of the shrunk terms is used only where the plain one overflowed."""
    fits = jnp.isfinite(total)
    result = floats.quotient(jnp.where(fits, total, shrunk), count)
    return floats.times(result, jnp.where(fits, 1, _ratio(total)))


def _jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
    return [_plain(tangents[0], *operands[1:], **params)]


def _native(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    length, view = float(slice_length(x, axes)), calls.reduction_view([x], axes)
    if not count:
        return calls.call("mean", reduced_type(x, axes, dtype), x, divisor=length, **view)
    # The count is not known until the program runs. A power of two keeps a float64 sum in range.
    power = 2.0 ** math.frexp(length)[1]
    part = calls.call("mean", reduced_type(x, axes, np.float64), x, divisor=power, **view)
    return (part * (power / lax.squeeze(count[0], axes).astype(np.float64))).astype(dtype)


def _in_float64(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    # For a symbolic shape `Kernel` leaves x64 as it was, and the size must be read that way.
    divisor = _divisor(x, *count, axes=axes)
    with jax.enable_x64(True):
        total = sums.sum_on_cpu(lambda v: floats.widen(v, np.float64), [x], axes)
        return floats.divide(total, divisor).astype(dtype)


def _checked(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    """Sums plainly, and again with smaller terms only for the slices that overflowed."""
    wide = floats.widen(x).dtype

    def retry(x: Array, *count: Array) -> list[Array]:
        # This needs no pin. What overflows is so large that no constant in it can underflow here.
        shrunk = floats.widen(x) * (1 / _ratio(x)).astype(wide)
        return [floats.times(_plain(shrunk, *count, axes=axes, dtype=wide), _ratio(x))]

    # A CPU divides exactly, unless XLA sees a constant and multiplies by its reciprocal.
    divisor = lax.optimization_barrier(_divisor(x, *count, axes=axes))
    result = floats.divide(sums.sum_on_cpu(floats.widen, [x], axes), divisor)
    if x.dtype != np.float16:  # No sum of float16 overflows float32.
        (result,) = retry_unless(jnp.isfinite(result), [result], retry, x, *count)
    return result.astype(dtype)


def _of_short_rows(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    columns = sums.columns_of(x)
    total = functools.reduce(lax.add, map(floats.widen, columns))
    # Without the pins, XLA would add the terms first and then shrink their sum.
    shrunk = functools.reduce(lax.add, (floats.pin(_shrunk(column)) for column in columns))
    divisor = lax.broadcast_to_rank(_divisor(x, *count, axes=axes)[..., None], x.ndim)
    return _from_both_sums(total, shrunk, divisor).astype(dtype)[..., 0]


def _fits_native(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> bool:
    return dtype in calls.DTYPES and cpu_costs.can_reduce_natively([x], axes)


def _native_pays(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> bool:
    return not cpu_costs.has_short_sums([x], axes) and cpu_costs.native_safe_sum_pays(call)


def _float64_pays(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> bool:
    return cpu_costs.has_short_sums([x], axes) or cpu_costs.prefers_float64(call)


def _can_spell_out(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> bool:
    return sums.can_spell_out(x, axes)


mean: Kernel = Kernel(
    "mean",
    _reference,
    _plain,
    jvp=_jvp,
    batch=vmaps.as_kept_axis,
    linear=True,
    layout=partitioning.keeping_slices_whole,
    routes=[
        untransposed(lambda *xs, **params: mean(*xs, **params)),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("float64", _in_float64, Backend.CPU, is_below_float64, _float64_pays),
        Route("checked", _checked, Backend.CPU, has_static_shapes),
        Route("short_rows", _of_short_rows, can=_can_spell_out, should=on_one_accelerator),
    ],
)
