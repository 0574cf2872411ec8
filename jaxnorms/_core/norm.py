"""An L2 norm held together with a scale, so that it neither overflows nor underflows.

A GPU or TPU, for which a branch would have to wait for the host, sums the squares at all three
scales in one read and then picks one. A CPU takes a sum again if it left the range, or sums in
float64, which holds the square of any float32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes
from jaxnorms._core.derivatives import still_unless_finite
from jaxnorms._core.older_jax import inline_jit


def power_of_two(exponent: int, dtype: DTypeLike) -> float:
    """`2**exponent` for float32, and the like share of the exponent range for float64."""
    return 2.0 ** (exponent * jnp.finfo(dtype).maxexp // 128)


def scale_ratio(dtype: DTypeLike) -> float:
    """The ratio between neighbouring scales. It brings any norm outside the range inside it."""
    return power_of_two(84, dtype)


def in_range(squares: Array) -> Array:
    """Where a sum of squares needs no scale. It is False for NaN."""
    high, low = (power_of_two(exponent, squares.dtype) for exponent in (100, -68))
    return (low <= squares) & (squares <= high)


def scale_power(scale: Array, power: float) -> Array:
    """A power of a scale, by selection: XLA gives each division or root a kernel of its own."""
    up = scale_ratio(scale.dtype) ** power
    return jnp.where(scale < 1, 1 / up, jnp.where(scale > 1, up, jnp.ones_like(scale)))


def choose_scale(squares: Array, dtype: DTypeLike | None = None) -> Array:
    """The scale for terms with this plain sum of squares: `scale_ratio` to the -1, 0 or 1.

    Above the range there is no room to add more sums. Below it, squares that were flushed to zero
    could have mattered. range.h has the same constants.
    """
    dtype = dtype or squares.dtype
    high, low = squares > power_of_two(100, dtype), squares < power_of_two(-68, dtype)
    one = jnp.ones_like(squares)
    return jnp.where(high, 1 / scale_ratio(dtype), jnp.where(low, scale_ratio(dtype), one))


def safe_sqrt(squares: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


class Norm(NamedTuple):
    """Stands for `root / scale`, where `scale` is a value of `choose_scale`."""

    root: Array
    scale: Array

    @staticmethod
    def of(value: Array) -> "Norm":
        """A number of 0 or more, as a norm."""
        scale = choose_scale(lax.stop_gradient(value * value))
        return Norm(floats.times(value, scale), scale)

    def expand(self, axes: Axes) -> "Norm":
        """Puts the reduced axes back, so that the norm broadcasts against its array."""
        return Norm(*(lax.expand_dims(part, axes) for part in self))

    def astype(self, dtype: DTypeLike) -> "Norm":
        if self.root.dtype == dtype:
            return self
        root, scale = (part.astype(dtype) for part in self)  # float64 needs no scale here.
        return Norm(root / scale, jnp.ones_like(scale))

    def masked(self, dout: Array) -> "Norm":
        """Zero in place of a norm that is not finite, where its cotangent is zero.

        That keeps a NaN out of second derivatives.
        """
        return Norm(floats.masked(self.root, dout), self.scale)

    def finite_part(self) -> "Norm":
        """Zero in place of a norm that is not finite, which makes its direction zero too."""
        return Norm(floats.finite_part(self.root), self.scale)

    def value(self) -> Array:
        return self.root * scale_power(self.scale, -1)

    def at_most(self, bound: Array) -> Array:
        """Whether the norm is at most `bound`, even if it does not fit its dtype. False for NaN."""
        return self.root <= floats.times(bound, self.scale)

    def at_least(self, floor: Array) -> "Norm":
        below = self.at_most(jnp.maximum(floor, 0))
        return Norm(*(jnp.where(below, *pair) for pair in zip(Norm.of(floor), self, strict=True)))

    def direction(self, x: Array) -> Array:
        """`x / norm` for an `x` that is no larger than the norm. It is zero where the norm is."""
        return floats.times(x, *self.inverse())

    def direction_between(self, x: Array, y: Array) -> Array:
        """`(x - y) / norm`, even where the difference overflows."""
        first, second = self.inverse()
        return floats.times(scaled_difference(x, y, first), second)

    @inline_jit
    def inverse(self) -> tuple[Array, Array]:
        """Two factors of `1 / norm`. For a large norm both are below 1, or one would flush."""
        shift = jnp.minimum(scale_power(self.scale, 0.5), 1)
        return jnp.maximum(self.scale, shift), floats.inverse_or_zero(self.root) * shift

    def reciprocal(self) -> tuple[Array, Array]:
        """Two factors of `1 / norm`. Unlike `inverse`, they can multiply a value of any size."""
        # With half of the scale in each, both factors move it the same way, so neither overshoots.
        half = scale_power(self.scale, 0.5)
        return floats.inverse_or_zero(self.root) * half, half

    @inline_jit
    def clip_factors(self, bound: Array, unless: Array | bool = False) -> tuple[Array, Array]:
        """Two factors to apply in turn, which bring the norm down to `bound`.

        Both are 1 if it is no larger, or where `unless`. Neither is above 1, so nothing overflows.
        One factor would not do: `1 / 3e38` is flushed to zero, though `3e38` times it is 1.
        """
        keep = self.at_most(bound) | unless
        parts = bound, floats.inverse_or_zero(self.root), self.scale
        bound, inverse, scale = (jnp.where(keep, 1, part) for part in parts)
        bound, scale = floats.times(bound, jnp.maximum(scale, 1)), jnp.minimum(scale, 1)
        smallest, one = jnp.finfo(scale.dtype).tiny, jnp.ones_like(scale)
        tiny = floats.times(bound, inverse, scale) < smallest
        shift = jnp.where(tiny, smallest**-0.5, one)
        return floats.times(bound, shift, inverse, scale * shift), jnp.where(tiny, smallest, one)


def scaled_difference(x: Array, y: Array, scale: Array) -> Array:
    """`(x - y) * scale`. Large values are scaled before they are subtracted, small ones after."""
    down, up = jnp.minimum(scale, 1), jnp.maximum(scale, 1)
    return floats.times(floats.times(x, down) - floats.times(y, down), up)


def join(parts: Sequence[Norm], add: Callable[[list[Array]], Array] | None = None) -> Norm:
    """The norm of several norms. `add` sums a list of arrays, and may do so across devices."""
    if len(parts) == 1 and add is None:
        return parts[0]
    dtype = floats.wide_dtype(*(part.root.dtype for part in parts))
    square = lambda root: jnp.square(still_unless_finite(root))
    binned = [
        jnp.stack([jnp.where(at, square(root), 0) for at in (scale < 1, scale == 1, scale > 1)])
        for root, scale in (part.astype(dtype) for part in parts)
    ]
    large, middle, small = add(binned) if add else sum(binned[1:], binned[0])
    # The largest bin in use sets the scale, and only the next one can still matter.
    has_large, has_middle = large != 0, middle != 0
    one, down = jnp.ones_like(large), 1 / scale_ratio(dtype)
    ratio = jnp.where(has_large | has_middle, down, one)
    lower = jnp.where(has_large, middle, small) * ratio * ratio
    scale = jnp.where(has_large, down, jnp.where(has_middle, one, scale_ratio(dtype)))
    return Norm(safe_sqrt(still_unless_finite(jnp.where(has_large, large, middle) + lower)), scale)


def squares_of(xs: Sequence[Array], scale: Array | None = None) -> Array:
    """The squares of one array, or of the difference of two, after multiplying it by `scale`."""
    if scale is None:
        return floats.squared_abs(sums.difference(*xs))
    scaled = floats.times(xs[0], scale) if len(xs) == 1 else scaled_difference(xs[0], xs[1], scale)
    return floats.squared_abs(floats.pin(scaled))


def three_scales(dtype: np.dtype) -> list[Array]:
    """The scales for large, middling and small values, which are those of `choose_scale`."""
    dtype = floats.wide_dtype(dtype)
    return [jnp.asarray(x, dtype) for x in (1 / scale_ratio(dtype), 1, scale_ratio(dtype))]


def sum_at_three_scales(
    terms: Callable[[Array], Array], dtype: np.dtype, axes: Axes
) -> Sequence[Array]:
    """The sum of `terms(scale)` for each of the `three_scales`, in one read."""
    return sums.sum_together([terms(scale) for scale in three_scales(dtype)], axes)


def at_scale(scale: Array, large: Array, middle: Array, small: Array) -> Array:
    """Picks the one of three sums that was taken at `scale`."""
    return jnp.where(scale < 1, large, jnp.where(scale > 1, small, middle))


def norm_from_three(large: Array, middle: Array, small: Array) -> Norm:
    scale = choose_scale(middle)
    return Norm(jnp.sqrt(at_scale(scale, large, middle, small)), scale)
