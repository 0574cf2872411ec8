"""Distances from a matrix product, which is fast and cancels, and the lower bounds that it gives.

docs/search.md proves the bounds.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.norm import choose_scale, safe_sqrt, scale_power

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


# The centre is the median of about this many queries.
SAMPLE = 15


def matmul_distances(x: Array, y: Array, metric: str) -> Array:
    """Each point is scaled so that its squares fit, and each pair is taken at the lesser scale."""

    def fitted(points: Array) -> tuple[Array, Array, Array]:
        points = floats.widen(points, floats.wide_dtype(x.dtype, y.dtype))
        scale = choose_scale(lax.stop_gradient(jnp.square(points).sum(-1, keepdims=True)))
        scale = scale if metric == "l2" else jnp.minimum(scale, 1)
        points = floats.pin(floats.times(points, scale))
        return points, jnp.square(points).sum(-1, keepdims=True), scale

    (x, x_squares, x_scale), (y, y_squares, y_scale) = fitted(x), fitted(y)
    scale = jnp.minimum(x_scale, y_scale.mT)
    a, b = (scale * scale_power(own, -1) for own in (x_scale, y_scale.mT))
    scaled = x_squares * a * a + y_squares.mT * b * b - matmul(x, y.mT) * (2 * a * b)
    # Only the value is raised to zero. The derivative of the formula is right on either side.
    scaled -= lax.stop_gradient(jnp.minimum(scaled, 0))
    back = jnp.maximum(scale_power(x_scale, -1), scale_power(y_scale.mT, -1))
    if metric == "l2":
        return floats.times(safe_sqrt(scaled), back)
    return floats.times(scaled, back, back)


def centre_of(x: Array) -> Array:
    """A point among the queries. Any would do, but a bound is looser the further off it is."""
    sample = jnp.sort(x[:: max(1, len(x) // SAMPLE)], axis=0)
    middle = sample[len(sample) // 2][None]
    return jnp.where(jnp.isfinite(middle), middle, 0)


def lower_bounds(x: Array, centre: Array, narrow_products: bool) -> Callable[[Array], Array]:
    """Maps points to no more than each squared distance from `x` as the plain search rounds it.

    That is NaN for a point that holds NaN. What depends on `x` alone is done once for all blocks.
    """
    info, features = jnp.finfo(x.dtype), x.shape[1]
    x = x - centre
    narrow = narrow_products and x.dtype == np.float32
    products_with, error = _narrow_products(x) if narrow else _products(x)
    # The squares and the centring round too, and so does the plain search's own sum.
    kept = 1 - error - (features / 2 + 8) * float(info.eps)
    plain = 1 - (features / 2 + 4) * float(info.eps)
    flushed = 8 * features * float(info.tiny)
    far, x_squares = float(info.max) / 256, jnp.square(x).sum(1)[:, None]

    def bounds_for(y: Array) -> Array:
        y = y - centre
        y_squares = jnp.square(y).sum(1)[None]
        bounds = (kept * x_squares - flushed + kept * y_squares - 2 * products_with(y)) * plain
        # Near the end of the range the formula could overflow. Such a point is far from a query
        # that is well within the range, and of any other query nothing is known.
        bounds = jnp.where(y_squares > far, far / 4, bounds)
        return jnp.where((x_squares < far / 16) | jnp.isnan(y_squares), bounds, 0)

    return bounds_for


def _products(x: Array) -> tuple[Callable[[Array], Array], float]:
    """What maps `y` to `x @ y.T`, and a bound on its error as a share of `|x| * |y|`."""
    return lambda y: matmul(x, y.T), (x.shape[1] / 2 + 1) * float(jnp.finfo(x.dtype).eps)


def _narrow_products(x: Array) -> tuple[Callable[[Array], Array], float]:
    """As `_products`, from a high and a low bfloat16 part of each value.

    Their products are exact in float32, and in TF32 or any other format that the platform may
    choose. A tensor core may truncate where it adds.
    """
    x_high, x_low = floats.bfloat16_parts(x)
    left = jnp.concatenate([x_high, x_high, x_low], 1)

    def products_with(y: Array) -> Array:
        y_high, y_low = floats.bfloat16_parts(y)
        right = jnp.concatenate([y_high, y_low, y_high], 1)
        return jnp.matmul(
            left, right.T, precision=lax.Precision.DEFAULT, preferred_element_type=np.float32
        )

    return products_with, 2.0**-14 + 1.02 * floats.TENSOR_CORE_ROUNDINGS * left.shape[1] * 2.0**-24
