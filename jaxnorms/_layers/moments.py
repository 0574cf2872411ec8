"""What normalises each slice of a layer, and the ways to find it at any magnitude."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes, float_length
from jaxnorms._core.norm import choose_scale, scale_power, scaled_difference
from jaxnorms._reductions import safe_squares


class Moments(NamedTuple):
    """Arrays with the rank of `x`, which normalise it as `((x - pivot) * scale - mean) * inverse`.

    The pivot is near the slice's mean, and `mean` is what is left of that. So neither a large mean
    nor an outlier costs digits, and a constant slice gives exact zeros. The scale is a value of
    `choose_scale`. A layer that is not centred has no pivot and no mean.
    """

    scale: Array
    inverse: Array
    pivot: Array | None = None
    mean: Array | None = None

    def parts(self) -> list[Array]:
        return [part for part in self if part is not None]

    def deviations(self, x: Array) -> Array:
        if self.pivot is None or self.mean is None:
            return floats.times(x, self.scale)
        return floats.pin(scaled_difference(x, self.pivot, self.scale)) - self.mean

    def reciprocal(self) -> tuple[Array, Array]:
        """Two factors of one over the deviation, which move what they multiply the same way."""
        half = scale_power(self.scale, 0.5)
        return self.inverse * half, half

    def normalize(self, x: Array) -> Array:
        return floats.times(self.deviations(x), self.inverse)


def average(x: Array, axes: Axes) -> Array:
    return lax.expand_dims(sums.sum_axis_by_axis(x, axes), axes) * inverse_length(x, axes)


def inverse_length(x: Array, axes: Axes) -> Array:
    return floats.inverse_or_zero(float_length(x, axes, floats.wide_dtype(x.dtype)))


def from_largest(x: Array, eps: Array, axes: Axes, centred: bool) -> Moments:
    """Chooses the scale before it sums, and so can be differentiated."""
    x = floats.widen(x)
    largest = lambda v: lax.stop_gradient(v).max(axes, keepdims=True, initial=-jnp.inf)
    pivot = largest(x) if centred else None
    # An estimate of the variance will do. It may be too large by the length of a slice.
    scale = _scale_for(largest(jnp.square(x if pivot is None else x - pivot)), eps)
    mean = None
    if pivot is not None:
        pivot = _moved_pivot(pivot, average(scaled_difference(x, pivot, scale), axes), scale)
        mean = average(scaled_difference(x, pivot, scale), axes)
    moments = Moments(scale, scale, pivot, mean)
    variance = average(jnp.square(floats.pin(moments.deviations(x))), axes)
    return moments._replace(inverse=_inverse_root(variance + floats.times(eps, scale, scale)))


def in_float64(x: Array, eps: Array, axes: Axes, centred: bool) -> Moments:
    """The form for XLA's CPU backend."""
    wide, eps, pivot, mean = x.astype(np.float64), eps.astype(np.float64), None, None
    if centred:
        first = _first_element(x, axes).astype(np.float64)
        from_first = average(wide - first, axes)
        wide = wide - first - from_first
        # The pin keeps XLA from cancelling the two conversions.
        pivot = floats.pin((first + _unless_tiny(from_first, np.float32)).astype(np.float32))
        mean = first - pivot.astype(np.float64) + from_first
    variance = average(jnp.square(wide), axes)
    scale = _scale_for(variance, eps, np.float32)
    inverse = _inverse_root((variance + eps) * scale * scale)
    mean = None if mean is None else (mean * scale).astype(np.float32)
    moments = Moments(scale.astype(np.float32), inverse.astype(np.float32), pivot, mean)
    return lax.optimization_barrier(moments)


def at_three_scales(x: Array, eps: Array, axes: Axes, centred: bool) -> Moments:
    """The form for a GPU or TPU, which takes each sum at all three scales in one read."""
    scales, pivot = safe_squares.three_scales(x.dtype), None

    def averages(terms: list[Array]) -> list[Array]:
        totals = sums.sum_together(terms, axes)
        return [lax.expand_dims(total, axes) * inverse_length(x, axes) for total in totals]

    if centred:
        # The first read moves the pivot to the mean, and the second finds what that left over.
        first = _first_element(x, axes)
        large, middle = averages([floats.pin(scaled_difference(x, first, s)) for s in scales[:2]])
        fits = jnp.isfinite(middle)
        scale = jnp.where(fits, scales[1], scales[0])
        pivot = _moved_pivot(first, jnp.where(fits, middle, large), scale)
        deviations = [floats.pin(scaled_difference(x, pivot, scale)) for scale in scales]
        found = averages(deviations + [d * d for d in deviations])
        means = found[:3]
        variances = [jnp.maximum(v - m * m, 0) for v, m in zip(found[3:], means, strict=True)]
    else:
        variances = averages([safe_squares.squares([x], scale) for scale in scales])
    scale = _scale_for(variances[1], eps)
    squares = safe_squares.at_scale(scale, *variances) + floats.times(eps, scale, scale)
    mean = safe_squares.at_scale(scale, *means) if centred else None
    return Moments(scale, _inverse_root(squares), pivot, mean)


def _scale_for(variance: Array, eps: Array, dtype: Any = None) -> Array:
    """A large `eps` alone needs no scale, which would flush small elements."""
    down = choose_scale(jnp.where(jnp.isnan(variance), jnp.inf, variance), dtype)
    return jnp.where(down < 1, down, jnp.maximum(choose_scale(variance + eps, dtype), 1))


def _first_element(x: Array, axes: Axes) -> Array:
    """A first pivot, which takes no pass over `x`. It is zero for an empty slice."""
    first = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
    return floats.widen(first).sum(axes, keepdims=True)


def _moved_pivot(pivot: Array, mean: Array, scale: Array) -> Array:
    """`pivot + mean / scale`, even where that step alone would overflow."""
    down, up = jnp.minimum(scale, 1), jnp.maximum(scale, 1)
    step = _unless_tiny(floats.times(mean, scale_power(up, -1)), pivot.dtype)
    return lax.stop_gradient(floats.times(floats.times(pivot, down) + step, scale_power(down, -1)))


def _unless_tiny(step: Array, dtype: Any) -> Array:
    """A pivot stays where it is if the differences from its new place could be subnormal."""
    info = jnp.finfo(dtype)
    return jnp.where(abs(step) < float(info.tiny) / float(info.eps), 0, step)


def _inverse_root(squares: Array) -> Array:
    return jnp.where(squares == 0, 0, lax.rsqrt(jnp.where(squares == 0, 1, squares)))
