"""The mean with weights of any size, over shards too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, sums, vmaps
from jaxnorms._core.axes import Axes, float_length, reduced_type
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import choose_scale, in_range, power_of_two
from jaxnorms._core.older_jax import inline_jit, sum_axis_by_axis, unfused
from jaxnorms._core.origins import Origin
from jaxnorms._core.retry import retry_unless
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    is_local,
    on_one_accelerator,
)
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.transposes import untransposed
from jaxnorms._native import calls
from jaxnorms._reductions.arguments import Reduction
from jaxnorms._reductions.mean_kernel import mean


@functools.partial(inline_jit, static_argnums=(0, 1))
def weighted_mean(
    reduction: Reduction, names: Names, x: Array, weights: Array, empty: Array | None
) -> Array:
    """`weights` has the rank of `x`, and may be a mask. `empty` has the rank of the result."""
    return meshes.around_reduced(functools.partial(_mean, reduction, names), x, weights, empty)


def _mean(
    reduction: Reduction, names: Names, x: Array, weights: Array, empty: Array | None
) -> Array:
    """The collectives stay outside the rule, so that JAX transposes them as their axes need."""
    axes, dtype = reduction.axes, floats.wide_dtype(x.dtype)
    weights = weights.astype(dtype) if weights.dtype == bool else weights
    if names:  # All shards take the same unit, in which their sums cannot overflow.
        top = lax.pmax(sums.largest(lax.stop_gradient(weights), axes), names)
        weights, _ = relative_weights(weights, top, axes)
    result, total = call(_weighted_mean, axes, x, weights)
    if names:
        own, total = jnp.where(total == 0, 1, total), lax.psum(total, names)
        share, finite = own / jnp.where(total == 0, 1, total), jnp.isfinite(result)
        # A mean that is not finite must stay out of the share's gradient, since it may be masked.
        rest = floats.times(jnp.where(finite, 0, result), lax.stop_gradient(share))
        result = lax.psum(floats.times(jnp.where(finite, result, 0), share) + rest, names)
    nothing = lax.expand_dims(total == 0, axes) if reduction.keepdims else total == 0
    if empty is None:
        empty = (0 / (~nothing).astype(dtype)).astype(reduction.dtype)
    return jnp.where(nothing, empty, reduction.finish(result))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_mean(axes: Axes, x: Array, weights: Array) -> tuple[Array, Array]:
    """The wide weighted mean, and the sum of the weights."""
    return _forward(axes, x, weights)[0]


def _forward(axes: Axes, x: Array, weights: Array) -> tuple[tuple[Array, Array], Any]:
    result, count, unit = _mean_and_weight(x, weights, axes=axes)
    return (result, floats.times(count, unit)), (x, weights, result, count, unit)


def _as_divided(axes: Axes, *per_slice: Array) -> list[Array]:
    """The mean, count and unit. Where the weights cancel, the result was the weighted sum."""
    mean, count, unit = (lax.expand_dims(v, axes) for v in per_slice)
    return [jnp.where(count == 0, *pair) for pair in [(0, mean), (1, count), (1, unit)]]


def _weight_slopes(x: Array, weights: Array, *per_slice: Array) -> tuple[Array, Any, Any]:
    """`(x - mean) / (count * unit)`, as offsets and two pairs of factors.

    The factors below 1 come before a cotangent or a tangent, and the others after it, so that
    nothing overflows unless the result does.
    """
    mean, count, unit = per_slice
    half = jnp.where(abs(mean) > power_of_two(100, count.dtype), 0.5, jnp.ones_like(count))
    offsets = floats.times(floats.masked(x, weights), half) - floats.times(mean, half)
    root = floats.times(lax.rsqrt(abs(count)), lax.rsqrt(unit)).astype(count.dtype)
    down, up = jnp.minimum(root, 1), jnp.maximum(root, 1)
    return offsets, (down, down), (up, up * jnp.sign(count) / half)


def _backward(axes: Axes, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, weights, mean, count, unit = saved
    mean, count, unit = _as_divided(axes, mean, floats.masked(count, cotangents[0]), unit)
    dout, dtotal = (lax.expand_dims(v, axes) for v in cotangents)
    inverse, count, dout = unfused((1 / unit, count, dout), x.size)
    shares = floats.divide(floats.times(weights, inverse), count)
    dx = floats.times(floats.masked(dout, shares), floats.masked(shares, dout))
    offsets, before, after = _weight_slopes(x, weights, mean, count, unit)
    dweights = floats.real_product(floats.times(floats.masked(offsets, dout), *before), dout)
    dweights = floats.times(dweights, *after) + dtotal.astype(dweights.dtype)
    return cotangent(dx + jnp.zeros_like(x, dx.dtype), x), cotangent(dweights, weights)


def _tangents(axes: Axes, saved: Any, dx: Array | None, dweights: Array | None) -> list[Array]:
    """The mean is linear in `x`, and the sum of the weights does not move with it."""
    x, weights, mean, count, unit = saved
    dmean, dtotal = jnp.zeros_like(mean), jnp.zeros_like(count)
    if dx is not None:
        dmean = _mean_and_weight(dx, weights, axes=axes)[0]
    if dweights is not None:
        offsets, before, after = _weight_slopes(x, weights, *_as_divided(axes, mean, count, unit))
        terms = floats.times(offsets, *before, dweights)
        moved = floats.times(sum_axis_by_axis(terms, axes, keepdims=True), *after)
        dmean += lax.squeeze(moved, axes).astype(mean.dtype)
        dweights = jnp.broadcast_to(floats.widen(dweights, count.dtype), terms.shape)
        dtotal += sum_axis_by_axis(dweights, axes).astype(count.dtype)
    return [dmean, dtotal]


defvjp(_weighted_mean, _forward, _backward, Shortcut((0, 1), _tangents))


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
    """The wide weighted mean, and the sum of the weights as a count of a unit.

    The unit is a power of two whose inverse fits. Where the weights sum to zero, the weighted sum
    stands in for the mean.
    """
    dtype = floats.wide_dtype(x.dtype)
    weights, unit = relative_weights(weights, sums.largest(lax.stop_gradient(weights), axes), axes)
    weights = weights.astype(dtype)
    count = _weight_sum(x, weights, axes)
    divisor = lax.stop_gradient(jnp.where(count == 0, 1, count))
    # The largest weight is now below 4, so a quarter of each keeps every product finite.
    terms = floats.times(floats.masked(x, weights), weights / 4)
    result = mean(terms, lax.expand_dims(divisor / 4, axes), axes=axes, dtype=terms.dtype)
    # The factor is 1 unless the weights cancel. It carries the derivative of their sum.
    factor = jnp.where(count == 0, unit.astype(dtype), divisor / jnp.where(count == 0, 1, count))
    return list(jnp.broadcast_arrays(floats.times(result, factor), count, unit))


def _in_float64(x: Array, weights: Array, *, axes: Axes) -> list[Array]:
    x, weights = (v.astype(np.float64) for v in jnp.broadcast_arrays(x, weights))
    total, count = sums.sum_together([jnp.where(weights == 0, 0, x * weights), weights], axes)
    unit = jnp.where(count == 0, 1, 1 / choose_scale(count * count, np.float32))
    results = total / jnp.where(count == 0, 1, count), count / unit, unit
    return [result.astype(np.float32) for result in results]


def _checked(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    wide = floats.widen(weights)
    total = sum_axis_by_axis(floats.widen(x) * wide, axes)
    count = jnp.broadcast_to(_weight_sum(x, wide, axes), total.shape)
    return _from_plain_sums(total, count, x, weights, axes)


def _native(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    part, view = reduced_type(x, axes), calls.reduction_view([x, weights], axes, paired=True)
    total, count = calls.call("weighted_sums", [part, part], x, weights, **view)
    return _from_plain_sums(total, count, x, weights, axes)


def _from_plain_sums(
    total: Array, count: Array, x: Array, weights: Array, axes: Axes
) -> list[Array]:
    """Sums again in float64, but only for the slices that left the range or hold a NaN."""
    fits = (in_range(abs(total)) & in_range(abs(count))) | ((total == 0) & (count == 0))
    plain = [total / jnp.where(count == 0, 1, count), count, jnp.ones_like(count)]
    return retry_unless(fits, plain, functools.partial(_in_float64, axes=axes), x, weights)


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
    half = floats.quotient(whole, jnp.where(total == 0, 2, 2 * fraction))
    result = jnp.ldexp(half, exponent - total_exponent + 1)
    unit_exponent = jnp.clip(total_exponent, -126, 126)
    count = jnp.ldexp(fraction, total_exponent - unit_exponent)
    return [result, count, jnp.ldexp(jnp.ones_like(count), unit_exponent)]


def _is_real_float32(call: Call, x: Any, weights: Any, *, axes: Axes) -> bool:
    """Every route needs that. None is taken on a mesh, where XLA would gather its partial sums."""
    return floats.below_float64(x, weights) and not floats.is_complex(x.dtype)


def _float64_pays(call: Call, x: Any, weights: Any, *, axes: Axes) -> bool:
    # The other routes write out computed weights, which two sums share, and an unknown `x`.
    written = [x] if call.origins[0] == Origin.UNKNOWN else []
    written += [] if call.origins[1] == Origin.STORED else [weights]
    # A reduction of a pair is slow across rows, so it pays only along them.
    spares_memory = x.ndim - 1 in axes and cpu_costs.total_bytes(written) >= cpu_costs.FRESH_BYTES
    is_short = cpu_costs.is_tiny([x]) or cpu_costs.has_short_sums([x], axes)
    return call.local and (is_short or spares_memory)


def _fits_native(call: Call, x: Any, weights: Any, *, axes: Axes) -> bool:
    alike = x.dtype == weights.dtype and floats.below_float64(x)
    return alike and cpu_costs.can_reduce_natively([x, weights], axes, paired=True)


def _native_pays(call: Call, x: Any, weights: Any, *, axes: Axes) -> bool:
    # What the branch cannot make again is kept in any case. So are computed weights, which XLA
    # would write out for its two sums.
    return call.origins[0] != Origin.COMPUTED or cpu_costs.native_sum_pays(call)


_mean_and_weight: Kernel = Kernel(
    "weighted_mean",
    _reference,
    batch=vmaps.as_kept_axis,
    is_saved=True,
    routes=[
        untransposed(lambda *xs, axes: _mean_and_weight(*xs, axes=axes)),
        Route("float64", _in_float64, Backend.CPU, _is_real_float32, _float64_pays),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("checked", _checked, Backend.CPU, _is_real_float32, is_local),
        Route("one_read", _in_one_read, can=_is_real_float32, should=on_one_accelerator),
    ],
)
