"""The mean of floats over some axes, even where their sum overflows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import Axes, float_length, is_static, reduced_type, slice_length
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import scale_ratio
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.retry import retry_unless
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
    """Divides by a `count` that has the rank of `x`, or else by the number of terms.

    The sum of the shrunk terms is used only where the plain one overflowed.
    """
    total, shrunk = sums.sum_together([floats.widen(x), floats.times(x, 1 / _ratio(x))], axes)
    fits = jnp.isfinite(total)
    result = floats.divide(jnp.where(fits, total, shrunk), _divisor(x, *count, axes=axes))
    return floats.times(result, jnp.where(fits, 1, _ratio(x))).astype(dtype)


def _jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
    return [_plain(tangents[0], *operands[1:], **params)]


def _cpu_route(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> str:
    if cpu_costs.has_short_sums([x], axes):
        return "float64" if floats.below_float64(x) else "checked"
    native = dtype in calls.DTYPES and cpu_costs.sums_natively(call, [x], axes)
    return "native" if native else cpu_costs.range_route(call)


mean = Kernel(
    "mean", _reference, _plain, jvp=_jvp, batch=vmaps.as_kept_axis, linear=True, cpu=_cpu_route
)


@mean.route("native")
def _native(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    length, view = float(slice_length(x, axes)), calls.reduction_view([x], axes)
    if not count:
        return calls.call("mean", reduced_type(x, axes, dtype), x, divisor=length, **view)
    # The count is not known until the program runs. A power of two keeps a float64 sum in range.
    power = 2.0 ** math.frexp(length)[1]
    part = calls.call("mean", reduced_type(x, axes, np.float64), x, divisor=power, **view)
    return (part * (power / lax.squeeze(count[0], axes).astype(np.float64))).astype(dtype)


@mean.route("float64")
def _in_float64(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    # For a symbolic shape `Kernel` leaves x64 as it was, and the size must be read that way.
    divisor = _divisor(x, *count, axes=axes)
    with jax.enable_x64(True):
        total = sums.sum_on_cpu(lambda v: floats.widen(v, np.float64), [x], axes)
        return floats.divide(total, divisor).astype(dtype)


@mean.route("checked")
def _checked(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Array:
    """Sums plainly, and again with smaller terms only for the slices that overflowed."""
    wide = floats.widen(x).dtype

    def retry(x: Array, *count: Array) -> list[Array]:
        # This needs no pin. What overflows is so large that no constant in it can underflow here.
        shrunk = floats.widen(x) * (1 / _ratio(x)).astype(wide)
        return [floats.times(_plain(shrunk, *count, axes=axes, dtype=wide), _ratio(x))]

    result = floats.divide(sums.sum_on_cpu(floats.widen, [x], axes), _divisor(x, *count, axes=axes))
    if x.dtype != np.float16:  # No sum of float16 overflows float32.
        (result,) = retry_unless(jnp.isfinite(result), [result], retry, x, *count)
    return result.astype(dtype)
