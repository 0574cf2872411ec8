"""The sum of powers in a norm of any order, and the gradient of that norm.

The sum is `sum((abs(x) / unit)**order)`, so the norm is `unit * sum**(1 / order)`. Each slice has a
positive unit that keeps its sum near 1, or at most its length. For an order above
`HIGHEST_PLAIN_ORDER` that unit is the largest `abs(x)`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place, is_static, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm, in_range
from jaxnorms._core.origins import Origin
from jaxnorms._core.retry import retry_unless
from jaxnorms._native import calls

# Up to this order, float64 holds the power of any float32, and the sum of many.
HIGHEST_PLAIN_ORDER = 7


def power_sum(x: Array, order: float, axes: Axes) -> list[Array]:
    """Each slice's unit and sum, both wide."""
    return sum_kernel.bind(x, order=order, axes=axes)


def signed_powers(x: Array, unit: Array, factor: Array, exponent: float, axes: Axes) -> Array:
    """`sign(x) * (abs(x) / unit)**exponent * factor`. Those two have size 1 along `axes`."""
    return backward_kernel.bind(x, unit, factor, exponent=exponent, axes=axes)[0]


def power(x: Array, exponent: float) -> Array:
    """It is 0 at 0, and so are its derivatives."""
    return x ** int(exponent) if _takes_only_products(exponent) else _real_power(x, exponent)


def _takes_only_products(exponent: float) -> bool:
    return exponent.is_integer() and 1 <= exponent <= 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _real_power(x: Array, exponent: float) -> Array:
    # XLA's CPU backend vectorises a power only inside a sum, with no `where` between them.
    return x**exponent if exponent > 0 else jnp.where(x == 0, 0, x**exponent)


@_real_power.defjvp
def _real_power_jvp(exponent: float, xs: tuple[Array], dxs: tuple[Array]) -> tuple[Array, Array]:
    slope = floats.finite_part(exponent * power(xs[0], exponent - 1))
    return _real_power(xs[0], exponent), slope * dxs[0]


def _powers(x: Array, unit: Array, exponent: float) -> Array:
    """`(abs(x) / unit)**exponent`."""
    x = floats.widen(x)
    magnitude = (
        floats.real_product(floats.sign(x).conj(), x) if floats.is_complex(x.dtype) else abs(x)
    )
    if exponent < 1:  # The ratio may underflow where its power does not.
        return power(floats.times(power(magnitude, 0.5), lax.rsqrt(unit)), 2 * exponent)
    ratio = floats.pin(Norm.of(unit).direction(magnitude))
    if exponent > 16:  # The power would magnify the rounding of the largest element's ratio.
        ratio += lax.stop_gradient(jnp.where((magnitude >= unit) & (ratio < 2), 1 - ratio, 0))
    return power(ratio, exponent)


def _can_be_unit(largest: Array) -> Array:
    return (largest > 0) & (largest < np.inf)


def _sum(x: Array, *, order: float, axes: Axes) -> list[Array]:
    # A second derivative transposes this, perhaps for a masked slice.
    x = jnp.where(jnp.isfinite(x), x, lax.stop_gradient(x))
    largest = sums.largest(lax.stop_gradient(x), axes)
    unit = jnp.where(_can_be_unit(largest), largest, 1)
    return [unit, sums.total(_powers(x, lax.expand_dims(unit, axes), order), axes)]


def _backward(x: Array, unit: Array, factor: Array, *, exponent: float, axes: Axes) -> list[Array]:
    x = floats.masked(x, factor)
    slope = floats.chain(_powers(x, unit, exponent), factor)
    return [floats.times(floats.sign(floats.widen(x)).conj(), slope).astype(x.dtype)]


def _batch_backward(args: Sequence[Array], dims: BatchAxes, *, exponent: float, axes: Axes) -> Any:
    args, axes, _ = batch_in_place(args, dims, axes)
    at = next(dim for dim in dims if dim is not None)
    return backward_kernel.bind(*args, exponent=exponent, axes=axes), [at]


def _has_faster_routes(x: Any) -> bool:
    return floats.below_float64(x) and not floats.is_complex(x.dtype) and is_static(x)


def _sum_cpu_route(call: Call, x: Any, *, order: float, axes: Axes) -> str:
    if not _has_faster_routes(x) or cpu_costs.has_short_sums([x], axes):
        return "reference"
    fits = cpu_costs.can_reduce_natively(call, [x], axes) and not cpu_costs.is_tiny([x])
    if order > HIGHEST_PLAIN_ORDER:  # The reference reads `x` twice.
        return "native" if fits else "reference"
    # XLA would take the powers of an unknown operand in float64, which costs more than writing it.
    if fits and (cpu_costs.native_sum_pays(call) or call.origins[0] == Origin.UNKNOWN):
        return "native"
    return cpu_costs.range_route(call)


def _sum_accelerator_route(call: Call, x: Any, **_: Any) -> str:
    """On a mesh, XLA would gather the partial results of a reduction of a pair."""
    return "one_read" if call.local and _has_faster_routes(x) else "reference"


def _backward_cpu_route(call: Call, x: Any, *parts: Any, exponent: float, axes: Axes) -> str:
    """XLA fuses a few products with what follows, but takes any other power one value at a time."""
    if _takes_only_products(exponent) or not _has_faster_routes(x) or cpu_costs.is_tiny([x]):
        return "reference"
    slices = reduced_type(x, axes, keepdims=True).shape
    within = all(np.broadcast_shapes(part.shape, slices) == slices for part in parts)
    return "native" if within and cpu_costs.can_reduce_natively(call, [x], axes) else "reference"


sum_kernel = Kernel(
    "power_sum", _sum, reduces=True, cpu=_sum_cpu_route, accelerator=_sum_accelerator_route
)
backward_kernel = Kernel(
    "power_backward", _backward, batch=_batch_backward, linear=True, cpu=_backward_cpu_route
)


@sum_kernel.route("native")
def _native_sum(x: Array, *, order: float, axes: Axes) -> list[Array]:
    part, view = reduced_type(x, axes), calls.reduction_view([x], axes)
    return calls.call("power_sum", [part, part], x, order=np.float64(order), **view)


@backward_kernel.route("native")
def _native_backward(x: Array, *parts: Array, exponent: float, axes: Axes) -> list[Array]:
    slices, view = reduced_type(x, axes, keepdims=True), calls.reduction_view([x], axes)
    for_each_slice = (jnp.broadcast_to(part, slices.shape) for part in parts)
    return calls.call(
        "power_backward", [x], x, *for_each_slice, exponent=np.float64(exponent), **view
    )


@sum_kernel.route("float64")
def _in_float64(x: Array, *, order: float, axes: Axes) -> list[Array]:
    total = sums.sum_axis_by_axis(power(abs(x.astype(np.float64)), order), axes)
    return [part.astype(np.float32) for part in _with_unit(total, order)]


@sum_kernel.route("checked")
def _checked(x: Array, *, order: float, axes: Axes) -> list[Array]:
    """Sums plainly, and in float64 only for the slices that left the range."""
    total = sums.sum_axis_by_axis(power(abs(floats.widen(x)), order), axes)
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


@sum_kernel.route("one_read")
def _in_one_read(x: Array, *, order: float, axes: Axes) -> list[Array]:
    """Carries the largest element so far, and the sum in that unit, as an online softmax does."""

    def join(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        large, large_sum, small, small_sum = (
            lax.select(a[0] > b[0], *pair) for pair in zip((*a, *b), (*b, *a), strict=True)
        )
        # A division may go by way of the reciprocal, which would be flushed near overflow.
        shrink = jnp.where(large > 2.0**64, np.float32(2.0**-32), np.float32(1))
        ratio = jnp.where(small == large, 1, (small * shrink) / (large * shrink))
        return large, large_sum + small_sum * power(ratio, order)

    sizes, zero = abs(floats.widen(x)), np.float32(0)
    largest, total = lax.reduce((sizes, jnp.ones_like(sizes)), (zero, zero), join, axes)
    usable = _can_be_unit(largest)
    # A slice of zeros, or one with an infinity, has that as its sum. A NaN stays one.
    return [jnp.where(usable, largest, 1), jnp.where(usable, total, total * largest)]
