"""A sum of squares that neither overflows nor underflows, in one form for each platform.

- A GPU or TPU sums at three scales in one read and then picks one, since a branch would have to
  wait for the host.
- XLA's CPU backend sums in float64, whose range holds the square of any float32.
- The native loops sum once, and again with a scale where that left the range (range.h).
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.norm import Norm, choose_scale, scale_ratio, scaled_difference


def squares(xs: Sequence[Array], scale: Array | None = None) -> Array:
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


# This is jitted so that the leaves of a tree that share a shape are traced once.
@functools.partial(inline_jit, static_argnums=(1, 2))
def sum_in(xs: Sequence[Array], axes: Axes, dtype: type) -> Array:
    """The plain sum of `squares(xs)`, in `dtype` or wider."""
    return sums.sum_axis_by_axis(squares([floats.widen(x, dtype) for x in xs]), axes)


def norm_from_float64(total: Array) -> Norm:
    """A float32 norm, from its sum of squares in float64."""
    scale = choose_scale(total, np.float32)
    return Norm((jnp.sqrt(total) * scale).astype(np.float32), scale.astype(np.float32))
