"""What normalises each slice of a layer."""

from typing import NamedTuple

from jax import Array

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes, float_length
from jaxnorms._core.norm import scale_power, scaled_difference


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

    def over_variance(self, dout: Array) -> Array:
        """A cotangent over the variance plus `eps`."""
        return floats.unless_masked(floats.times(dout, *self.reciprocal() * 2), dout)

    def normalize(self, x: Array) -> Array:
        return floats.times(self.deviations(x), self.inverse)


# The moments, and the variance of the deviations, which are scaled.
Statistics = tuple[Moments, Array]


def mean_and_variance(statistics: Statistics) -> tuple[Array, Array]:
    """Those of a centred slice, in the units of `x`."""
    (scale, _, pivot, mean), variance = statistics
    assert pivot is not None and mean is not None, "the slice is centred"
    unscale = scale_power(scale, -1)
    return pivot + floats.times(mean, unscale), floats.times(variance, unscale, unscale)


def average(x: Array, axes: Axes) -> Array:
    return sums.sum_axis_by_axis(x, axes, keepdims=True) * inverse_length(x, axes)


def inverse_length(x: Array, axes: Axes) -> Array:
    return floats.inverse_or_zero(float_length(x, axes, floats.wide_dtype(x.dtype)))
