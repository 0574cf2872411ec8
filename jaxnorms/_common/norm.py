"""An L2 norm held together with a scale, so that it neither overflows nor underflows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes


def power_of_two(exponent: int, dtype: DTypeLike) -> float:
    """`2**exponent` for float32, and the like share of the exponent range for float64."""
    return 2.0 ** (exponent * jnp.finfo(dtype).maxexp // 128)


def step(dtype: DTypeLike) -> float:
    """The ratio between neighbouring scales. It brings any norm outside the range inside it."""
    return power_of_two(84, dtype)


def choose_scale(squares: Array) -> Array:
    """What to multiply terms by, given the plain sum of their squares: 1, `step` or its inverse.

    Above the range there is no room to add more sums. Below it, squares that were flushed to zero
    could have mattered. cpu/range.h has the same constants.
    """
    dtype = squares.dtype
    high, low = squares > power_of_two(100, dtype), squares < power_of_two(-68, dtype)
    one = jnp.ones_like(squares)
    return jnp.where(high, 1 / step(dtype), jnp.where(low, step(dtype), one))


def safe_sqrt(squares: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


class Norm(NamedTuple):
    """Stands for `root / scale`, where `scale` is a value of `choose_scale`."""

    root: Array
    scale: Array

    def expand(self, axes: Axes) -> "Norm":
        """Puts the reduced axes back, so that the norm broadcasts against its array."""
        return Norm(*(lax.expand_dims(part, axes) for part in self))

    def astype(self, dtype: DTypeLike) -> "Norm":
        if self.root.dtype == dtype:
            return self
        root, scale = (part.astype(dtype) for part in self)  # float64 needs no scaling for this
        return Norm(root / scale, jnp.ones_like(scale))

    def value(self) -> Array:
        return self.root / self.scale

    def at_most(self, bound: Array) -> Array:
        """Whether the norm is at most `bound`, even if it does not fit its dtype. False for NaN."""
        return self.root <= bound * self.scale

    def direction(self, x: Array) -> Array:
        """`x / norm`, and zero where the norm is."""
        return floats.times(x, self.scale, floats.inverse_or_zero(self.root))

    def ratio(self, numerator: Array, *, unless: Array) -> tuple[Array, Array]:
        """Two factors to apply in turn, whose product is `numerator / norm`, or 1 where `unless`.

        One factor would not do: `1 / 3e38` is flushed to zero, though `3e38` times it is 1.
        """
        numerator, root, scale = (jnp.where(unless, 1, part) for part in (numerator, *self))
        numerator, scale = numerator * jnp.maximum(scale, 1), jnp.minimum(scale, 1)
        tiny = numerator / root * scale < power_of_two(-100, root.dtype)
        shift = jnp.where(tiny, power_of_two(63, root.dtype), jnp.ones_like(root))
        return numerator * shift / root * (scale * shift), 1 / (shift * shift)

    def clip_factors(self, bound: Array) -> tuple[Array, Array]:
        """Two factors that bring the norm down to `bound`. Both are 1 if it is no larger."""
        return self.ratio(bound, unless=self.at_most(bound))


def join(parts: Sequence[Norm], add: Callable[[list[Array]], Array] | None = None) -> Norm:
    """The norm of several norms. `add` sums a list of arrays, and may do so across devices."""
    if len(parts) == 1 and add is None:
        return parts[0]
    dtype = floats.wide_dtype(*(part.root.dtype for part in parts))
    binned = [
        jnp.stack([jnp.where(at, root * root, 0) for at in (scale < 1, scale == 1, scale > 1)])
        for root, scale in (part.astype(dtype) for part in parts)
    ]
    large, middle, small = add(binned) if add else sum(binned[1:], binned[0])
    # The largest bin in use sets the scale, and only the next one can still matter.
    has_large, has_middle = large != 0, middle != 0
    one, down = jnp.ones_like(large), 1 / step(dtype)
    ratio = jnp.where(has_large | has_middle, down, one)
    lower = jnp.where(has_large, middle, small) * ratio * ratio
    scale = jnp.where(has_large, down, jnp.where(has_middle, one, step(dtype)))
    return Norm(safe_sqrt(jnp.where(has_large, large, middle) + lower), scale)
