"""Distances between all pairs of points by a matrix product, which is fast and cancels."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.norm import choose_scale, safe_sqrt, scale_power

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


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
