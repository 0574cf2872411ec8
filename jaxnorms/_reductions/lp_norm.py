"""The vector norm of any order."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import Axes, is_static, reduced_type
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm, in_range
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.origins import Origin
from jaxnorms._core.retry import retry_unless
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    on_one_accelerator,
)
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._core.transposes import untransposed
from jaxnorms._native import calls
from jaxnorms._reductions.arguments import Reduction, norm_arguments
from jaxnorms._reductions.l1_norm import l1_norm
from jaxnorms._reductions.l2_norm import l2_rule

# Up to this order, float64 holds the power of any float32, and the sum of many.
HIGHEST_PLAIN_ORDER = 7


def lp_norm(
    x: ArrayLike,
    ord: float,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `sum(abs(x)**ord)**(1 / ord)`, even where the powers overflow or underflow.

    The gradient is `dout * sign(x) * (abs(x) / norm)**(ord - 1)`, and 0 at zero.

    Args:
        x: An array. Integers and booleans are promoted to float.
        ord: A static number of 1 or more. `math.inf` gives the largest `abs(x)`, whose gradient is
            shared equally by the elements that tie.
        axis: The axes to sum over. None means all. Several axes count as one vector.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x`, made real.

    Returns:
        The norm of each slice.

    Examples:
        >>> jaxnorms.lp_norm(jnp.array([-7.0, 2.0]), jnp.inf)
        Array(7., dtype=float32)
        >>> print(f"{jaxnorms.lp_norm(jnp.array([3e30, 4e30, 5e30]), 3):.1e}")
        6.0e+30
    """
    order = Checks("lp_norm").order(ord)
    reduction, x = norm_arguments("lp_norm", x, axis, keepdims, dtype)
    if order == 1:
        return l1_norm(x, reduction.axes, keepdims=reduction.keepdims, dtype=reduction.dtype)
    if order == 2:
        return call(l2_rule, reduction, x, None)
    # No array is long enough to tell a higher order from the maximum.
    return call(_max_norm, reduction, x) if order > 1e18 else call(_lp_norm, reduction, order, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_norm(reduction: Reduction, x: Array) -> Array:
    return reduction.finish(sums.largest(x, reduction.axes))


def _max_forward(reduction: Reduction, x: Array) -> tuple[Array, tuple[Array, Array]]:
    x = stored(x)  # Computed twice, it might not equal its own maximum.
    top = sums.largest(x, reduction.axes)
    return reduction.finish(top), (x, lax.expand_dims(top, reduction.axes))


def _max_backward(reduction: Reduction, saved: tuple[Array, Array], dout: Array) -> tuple[Array]:
    (x, top), dout = saved, reduction.expand(dout)
    tied = sums.ties(x, top)
    count = lax.expand_dims(sums.total(tied, reduction.axes), reduction.axes)
    return (cotangent(sums.largest_gradient(x, tied, count, dout), x),)


defvjp(_max_norm, _max_forward, _max_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _lp_norm(reduction: Reduction, order: float, x: Array) -> Array:
    return _forward(reduction, order, x)[0]


def _forward(reduction: Reduction, order: float, x: Array) -> tuple[Array, Any]:
    """Each slice is divided by a unit near its largest element, so its sum stays in range."""
    unit, total = _power_sum(x, order=order, axes=reduction.axes)
    return reduction.finish(floats.times(_power(total, 1 / order), unit)), (x, unit, total)


def _backward(reduction: Reduction, order: float, saved: Any, dout: Array) -> tuple[Array]:
    x, unit, total = saved
    unit, total = (lax.expand_dims(part, reduction.axes) for part in (unit, total))
    # An infinite sum would give a factor of zero, as if the slice were masked.
    slope = _power(total, 1 / order - 1) + floats.nan_if_infinite(total)
    factor = floats.chain(slope, reduction.expand(dout))
    finite = floats.masked(x, factor)
    slopes = floats.chain(_powers(finite, unit, order - 1), factor)
    return (cotangent(floats.times(floats.sign(floats.widen(finite)).conj(), slopes), x),)


defvjp(_lp_norm, _forward, _backward)


def _power(x: Array, exponent: float) -> Array:
    """`x**exponent`, whose value and derivatives are all 0 at 0."""
    takes_only_products = exponent.is_integer() and 1 <= exponent <= 16
    return x ** int(exponent) if takes_only_products else _real_power(x, exponent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _real_power(x: Array, exponent: float) -> Array:
    # XLA's CPU backend vectorises a power only inside a sum, with no `where` between them.
    return x**exponent if exponent > 0 else jnp.where(x == 0, 0, x**exponent)


@_real_power.defjvp
def _real_power_jvp(exponent: float, xs: tuple[Array], dxs: tuple[Array]) -> tuple[Array, Array]:
    """Both parts are plain JAX, whose own derivatives are 0 at 0 too."""
    plain = lambda power: jnp.where(xs[0] == 0, 0, jnp.where(xs[0] == 0, 1, xs[0]) ** power)
    return plain(exponent), floats.finite_part(exponent * plain(exponent - 1)) * dxs[0]


def _powers(x: Array, unit: Array, exponent: float) -> Array:
    """`(abs(x) / unit)**exponent`."""
    x = floats.widen(x)
    magnitude = (
        floats.real_product(floats.sign(x).conj(), x) if floats.is_complex(x.dtype) else abs(x)
    )
    if exponent < 1:  # The ratio may underflow where its power does not.
        return _power(floats.times(_power(magnitude, 0.5), lax.rsqrt(unit)), 2 * exponent)
    ratio = floats.pin(Norm.of(unit).direction(magnitude))
    if exponent > 16:  # The power would magnify the rounding of the largest element's ratio.
        ratio += lax.stop_gradient(jnp.where((magnitude >= unit) & (ratio < 2), 1 - ratio, 0))
    return _power(ratio, exponent)


def _can_be_unit(largest: Array) -> Array:
    return (largest > 0) & (largest < np.inf)


def _sum(x: Array, *, order: float, axes: Axes) -> list[Array]:
    """Each slice's unit, and its `sum((abs(x) / unit)**order)`. Both are wide.

    A unit is positive, and keeps the sum near 1, or at most the slice's length. For an order above
    `HIGHEST_PLAIN_ORDER` it is the largest `abs(x)`.
    """
    largest = sums.largest(lax.stop_gradient(x), axes)
    unit = jnp.where(_can_be_unit(largest), largest, 1)
    return [unit, sums.total(_powers(x, lax.expand_dims(unit, axes), order), axes)]


def _native(x: Array, *, order: float, axes: Axes) -> list[Array]:
    part, view = reduced_type(x, axes), calls.reduction_view([x], axes)
    return calls.call("power_sum", [part, part], x, order=order, **view)


def _in_float64(x: Array, *, order: float, axes: Axes) -> list[Array]:
    total = sums.sum_on_cpu(lambda v: _power(abs(v.astype(np.float64)), order), [x], axes)
    return [part.astype(np.float32) for part in _with_unit(total, order)]


def _checked(x: Array, *, order: float, axes: Axes) -> list[Array]:
    """Sums plainly, and in float64 only for the slices that left the range."""
    total = sum_axis_by_axis(_power(abs(floats.widen(x)), order), axes)
    retry = functools.partial(_in_float64, order=order, axes=axes)
    return retry_unless(in_range(total), _with_unit(total, order), retry, x)


def _with_unit(total: Array, order: float) -> list[Array]:
    """A power of two near the root of a plain sum, and the sum in that unit.

    The root of a sum that is far from 1 would magnify the rounding of `1 / order`.
    """
    info, word = jnp.finfo(total.dtype), np.dtype(f"i{total.dtype.itemsize}")
    bias = info.maxexp - 1
    two_to = lambda k: lax.bitcast_convert_type((k.astype(word) + bias) << info.nmant, total.dtype)
    exponent = (lax.bitcast_convert_type(total, word) >> info.nmant) - bias
    exponent = jnp.clip(exponent, 16 - bias, bias - 16).astype(total.dtype)
    shift = jnp.clip(jnp.round(exponent / order), -126, 126)
    # The order, as the sum had it, is cut into a part that multiplies `shift` exactly and the rest.
    high = float(np.float16(order))
    low, whole = float(total.dtype.type(order)) - high, jnp.round(shift * high)
    total *= two_to(-whole)
    if not order.is_integer():
        total *= jnp.exp2(floats.pin(whole - shift * high) - shift * low)
    return [two_to(shift), total]


def _in_one_read(x: Array, *, order: float, axes: Axes) -> list[Array]:
    """Carries the largest element so far, and the sum in that unit, as an online softmax does."""

    def join(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        large, large_sum, small, small_sum = (
            lax.select(a[0] > b[0], *pair) for pair in zip((*a, *b), (*b, *a), strict=True)
        )
        # A division may go by way of the reciprocal, which would be flushed near overflow.
        shrink = jnp.where(large > 2.0**64, np.float32(2.0**-32), np.float32(1))
        ratio = jnp.where(small == large, 1, (small * shrink) / (large * shrink))
        return large, large_sum + small_sum * _power(ratio, order)

    sizes, zero = abs(floats.widen(x)), np.float32(0)
    largest, total = lax.reduce((sizes, jnp.ones_like(sizes)), (zero, zero), join, axes)
    usable = _can_be_unit(largest)
    # A slice of zeros, or one with an infinity, has that as its sum. A NaN stays one.
    return [jnp.where(usable, largest, 1), jnp.where(usable, total, total * largest)]


def _is_real_float32(call: Call, x: Any, **_: Any) -> bool:
    return floats.below_float64(x) and not floats.is_complex(x.dtype) and is_static(x)


def _fits_native(call: Call, x: Any, *, order: float, axes: Axes) -> bool:
    return _is_real_float32(call, x) and cpu_costs.can_reduce_natively([x], axes)


def _native_pays(call: Call, x: Any, *, order: float, axes: Axes) -> bool:
    if cpu_costs.is_tiny([x]) or cpu_costs.has_short_sums([x], axes):
        return False
    # The reference reads `x` twice, and so writes it out. It is the other choice for a high order,
    # and for an unknown operand whose powers would be slow in float64.
    is_unknown = call.origins[0] == Origin.UNKNOWN
    written_out_anyway = order > HIGHEST_PLAIN_ORDER or (is_unknown and not order.is_integer())
    return written_out_anyway or cpu_costs.native_safe_sum_pays(call)


def _powers_fit_float64(call: Call, x: Any, *, order: float, axes: Axes) -> bool:
    return _is_real_float32(call, x) and order <= HIGHEST_PLAIN_ORDER


def _has_whole_order(call: Call, x: Any, *, order: float, axes: Axes) -> bool:
    """A whole power takes only products, which are cheap in float64 too."""
    return order.is_integer()


def _branch_pays(call: Call, x: Any, *, order: float, axes: Axes) -> bool:
    return not (cpu_costs.has_short_sums([x], axes) or cpu_costs.prefers_float64(call))


_power_sum: Kernel = Kernel(
    "power_sum",
    _sum,
    batch=vmaps.as_kept_axis,
    is_saved=True,
    routes=[
        untransposed(lambda x, **params: _power_sum(x, **params)),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("checked", _checked, Backend.CPU, _powers_fit_float64, _branch_pays),
        Route("float64", _in_float64, Backend.CPU, _powers_fit_float64, _has_whole_order),
        Route("one_read", _in_one_read, can=_is_real_float32, should=on_one_accelerator),
    ],
)
