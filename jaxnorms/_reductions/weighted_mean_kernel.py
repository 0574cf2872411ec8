"""The weighted mean of floats, for elements and weights of any size."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import Axes, float_length, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import choose_scale, in_range
from jaxnorms._core.origins import Origin
from jaxnorms._core.retry import retry_unless
from jaxnorms._native import calls
from jaxnorms._reductions.mean_kernel import mean


def mean_and_weight(x: Array, weights: Array, axes: Axes) -> list[Array]:
    """The wide weighted mean, and the sum of the weights as a count of a positive unit.

    Where that sum is zero, the weighted sum stands in for the mean.
    """
    return kernel.bind(x, weights, axes=axes)


def relative_weights(weights: Array, top: Array, axes: Axes) -> tuple[Array, Array]:
    """The weights in a unit that brings `top`, the size of the largest, to about 1, and that unit.

    No sum of them then overflows. The unit is a power of two, so weights that cancel still do.
    """
    info = jnp.finfo(top.dtype)
    unit = floats.power_of_two_below(jnp.clip(top, info.tiny, 1 / info.tiny))
    unit = jnp.where(top > 0, unit, 1)
    return floats.times(weights, lax.expand_dims(1 / unit, axes)), unit


def _weight_sum(x: Array, weights: Array, axes: Axes) -> Array:
    """Each weight counts as often as it is broadcast against `x`."""
    repeated = tuple(axis for axis in axes if weights.shape[axis] == 1)
    return sums.total(weights, axes) * float_length(x, repeated, weights.dtype)


def _reference(x: Array, weights: Array, *, axes: Axes) -> list[Array]:
    dtype = floats.wide_dtype(x.dtype)
    weights, unit = relative_weights(weights, sums.largest(lax.stop_gradient(weights), axes), axes)
    weights = weights.astype(dtype)
    count = _weight_sum(x, weights, axes)
    divisor = lax.stop_gradient(jnp.where(count == 0, 1, count))
    # The largest weight is now below 4, so a quarter of each keeps every product finite.
    terms = floats.times(floats.masked(x, weights), weights / 4)
    result = mean(terms, lax.expand_dims(divisor / 4, axes), axes, terms.dtype)
    # The factor is 1 unless the weights cancel. It carries the derivative of their sum.
    factor = jnp.where(count == 0, unit.astype(dtype), divisor / jnp.where(count == 0, 1, count))
    return list(jnp.broadcast_arrays(floats.times(result, factor), count, unit))


def _takes_one_read(call: Call, x: Any, weights: Any) -> bool:
    """Only real float32 has the faster routes. On a mesh, XLA would gather their partial sums."""
    return call.local and floats.below_float64(x, weights) and not floats.is_complex(x.dtype)


def _cpu_route(call: Call, x: Any, weights: Any, *, axes: Axes) -> str:
    if not _takes_one_read(call, x, weights):
        return "reference"
    if cpu_costs.is_tiny([x]):
        return "float64"
    if cpu_costs.has_short_sums([x], axes):
        return "unrolled"
    fits = cpu_costs.can_reduce_natively(call, [x, weights], axes, subtract=True)
    if not fits or x.dtype != weights.dtype:
        return "checked"
    # What the branch cannot make again is kept in any case. So are computed 16-bit weights, which
    # XLA would write out in float32 for its two sums.
    x_fuses, weights_fuse = (origin == Origin.COMPUTED for origin in call.origins)
    fuses = x_fuses or (weights_fuse and weights.dtype == np.float32)
    return "native" if not fuses or cpu_costs.native_sum_pays(call) else "checked"


def _accelerator_route(call: Call, x: Any, weights: Any, *, axes: Axes) -> str:
    return "one_read" if _takes_one_read(call, x, weights) else "reference"


kernel = Kernel(
    "weighted_mean", _reference, reduces=True, cpu=_cpu_route, accelerator=_accelerator_route
)


@kernel.route("float64")
def _in_float64(
    x: Array, weights: Array, *, axes: Axes, add: Any = sums.sum_together
) -> list[Array]:
    x, weights = (v.astype(np.float64) for v in jnp.broadcast_arrays(x, weights))
    total, count = add([jnp.where(weights == 0, 0, x * weights), weights], axes)
    unit = jnp.where(count == 0, 1, 1 / choose_scale(count * count, np.float32))
    results = total / jnp.where(count == 0, 1, count), count / unit, unit
    return [result.astype(np.float32) for result in results]


@kernel.route("unrolled")
def _unrolled(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    add = lambda terms, axes: [sums.sum_unrolled(jnp.asarray, [v], axes) for v in terms]
    return _in_float64(x, weights, axes=axes, add=add)


@kernel.route("checked")
def _checked(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    wide = floats.widen(weights)
    total = sums.sum_axis_by_axis(floats.widen(x) * wide, axes)
    count = jnp.broadcast_to(_weight_sum(x, wide, axes), total.shape)
    return _from_plain_sums(total, count, x, weights, axes)


@kernel.route("native")
def _native(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    part, view = reduced_type(x, axes), calls.reduction_view([x, weights], axes, subtract=True)
    total, count = calls.call("weighted_sums", [part, part], x, weights, **view)
    return _from_plain_sums(total, count, x, weights, axes)


def _from_plain_sums(
    total: Array, count: Array, x: Array, weights: Array, axes: Axes
) -> list[Array]:
    """Sums again in float64, but only for the slices that left the range or hold a NaN."""
    fits = (in_range(abs(total)) & in_range(abs(count))) | ((total == 0) & (count == 0))
    plain = [total / jnp.where(count == 0, 1, count), count, jnp.ones_like(count)]
    return retry_unless(fits, plain, functools.partial(_in_float64, axes=axes), x, weights)


@kernel.route("one_read")
def _in_one_read(x: Array, weights: Array, *, axes: Axes) -> list[Array]:
    """Sums the products at three scales and the weights at two, and then picks one of each.

    The exponents are for float32. Each factor takes half of a product's scale.
    """
    x, weights = map(floats.widen, jnp.broadcast_arrays(x, weights))
    x = jnp.where(weights == 0, 0, x)
    scaled = lambda v, exponent: floats.pin(floats.times(v, jnp.float32(2.0**exponent)))
    products = [scaled(x, exponent) * scaled(weights, exponent) for exponent in (-80, 0, 63)]
    large, plain, small, large_total, total = sums.sum_together(
        [*products, scaled(weights, -80), weights], axes
    )
    # A sum that is small because large terms cancel overflows at the highest scale.
    too_large, too_small = ~jnp.isfinite(plain), (abs(plain) < 2.0**-68) & jnp.isfinite(small)
    whole = jnp.where(too_large, large, jnp.where(too_small, small, plain))
    exponent = jnp.where(too_large, 160, jnp.where(too_small, -126, 0))

    fits = jnp.isfinite(total)
    fraction, total_exponent = jnp.frexp(jnp.where(fits, total, large_total))
    total_exponent += jnp.where(fits, 0, 80)
    # The quotient is halved, since `fraction` can be as small as a half.
    result = jnp.ldexp(
        whole / jnp.where(total == 0, 2, 2 * fraction), exponent - total_exponent + 1
    )
    unit_exponent = jnp.minimum(total_exponent, 126)
    count = jnp.ldexp(fraction, total_exponent - unit_exponent)
    return [result, count, jnp.ldexp(jnp.ones_like(count), unit_exponent)]
