"""Distances between all pairs of points, and their rule."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks
from jaxnorms._core.rules import cotangent, defvjp, foldable
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._search.arguments import is_exact, point_arguments
from jaxnorms._search.matmul_forms import matmul, matmul_distances
from jaxnorms._search.pairwise_gradients import pulls, scale_of
from jaxnorms._search.pairwise_kernels import as_more_points, exact_distances, l2_tangent


def pairwise_distance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    metric: Literal["l2", "squared_l2", "l1", "cosine"] = "l2",
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes the distance from each `x[i]` to each `y[j]`, without an `(N, M, D)` array.

    The gradient is 0 where points coincide, so a loss can be trained through self-distances.

    Args:
        x: Points of shape `(N, D)`.
        y: Points of shape `(M, D)`. None means `x`.
        metric: `"l2"` is right even where the squares overflow or underflow. `"cosine"` is one less
            the cosine of the angle, and 1 if either point is zero.
        method: As for `pairwise_squared_l2_distance`. `"matmul"` does not apply to `"l1"`.
        dtype: The result's dtype. By default that of `x - y`, made real.

    Returns:
        An `(N, M)` array that is never negative.

    Examples:
        >>> jaxnorms.pairwise_distance(jnp.array([[0.0, 0.0], [3.0, 4.0]]))
        Array([[0., 5.],
               [5., 0.]], dtype=float32)
    """
    check = Checks("pairwise_distance")
    check.choice("metric", metric, ("l2", "squared_l2", "l1", "cosine"))
    return _pairwise(check, x, y, metric, method, dtype)


def pairwise_squared_l2_distance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `out[i, j] = sum(abs(x[i] - y[j])**2)`, without an `(N, M, D)` array.

    Args:
        x: Points of shape `(N, D)`.
        y: Points of shape `(M, D)`. None means `x`.
        method: `"exact"` subtracts first, and so is right for close points far from the origin.
            `"matmul"` uses a matrix product. Its error is at most
            `(D + 2) * eps * (|x[i]|**2 + |y[j]|**2)`, with the `eps` of float32 or float64.
        dtype: The result's dtype. By default that of `x - y`, made real.

    Returns:
        An `(N, M)` array that is never negative.

    Examples:
        >>> jaxnorms.pairwise_squared_l2_distance(jnp.array([[512695.0], [512804.0]]))
        Array([[    0., 11881.],
               [11881.,     0.]], dtype=float32)
    """
    return _pairwise(Checks("pairwise_squared_l2_distance"), x, y, "squared_l2", method, dtype)


class _Distance(NamedTuple):
    metric: str
    exact: bool


def _pairwise(
    check: Checks, x: Any, y: Any, metric: str, method: Any, dtype: DTypeLike | None
) -> Array:
    exact = is_exact(check, method, metric)
    dtype, x, others = point_arguments(check, x, x if y is None else y, dtype, metric, "y", True)
    # Every point meets every other, so on an Explicit mesh only one of the sets can stay split.
    others = meshes.unshard(others, 0) if any(meshes.spec_of(x)) else others
    if metric != "cosine":
        distances = _held(x, others, rule=_rule, distance=_Distance(metric, exact))
    else:
        # Unlike one less their product, this keeps its digits for directions that are close.
        x, others = l2_normalize(x), l2_normalize(others.astype(x.dtype))
        distances = _held(x, others, rule=_rule, distance=_Distance("squared_l2", exact))
        distances = meshes.around_reduced(_cosine_distances, distances, x, others)
    if y is None and metric == "l2" and not exact:  # A root would magnify the rounding.
        distances = jnp.where(jnp.eye(distances.shape[0], dtype=bool), 0 * distances, distances)
    return distances.astype(dtype)


def _cosine_distances(squares: Array, x: Array, y: Array) -> Array:
    zero = (x == 0).all(1)[:, None] | (y == 0).all(1)[None]
    return jnp.where(zero & ~jnp.isnan(squares), 1, jnp.minimum(squares / 2, 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rule(distance: _Distance, x: Array, y: Array) -> Array:
    return (exact_distances if distance.exact else matmul_distances)(x, y, metric=distance.metric)


def _forward(distance: _Distance, x: Array, y: Array) -> tuple[Array, Any]:
    distances = _rule.fun(distance, x, y)
    return distances, (x, y, distances if distance.metric == "l2" else None)


def _backward(distance: _Distance, saved: Any, dout: Array) -> tuple[Array, Array]:
    x, narrow, distances = saved
    y = floats.rounded(narrow).astype(x.dtype)
    weights, scaled_by = dout, [distances] if distance.exact and distances is not None else []
    if distances is not None:
        # An infinite distance would give a weight of zero, as if the pair were masked.
        divisor = distances * scale_of(distances) if scaled_by else distances
        inverse = floats.inverse_or_zero(divisor) + floats.nan_if_infinite(distances)
        weights = dout * floats.masked(inverse, dout)
    if distance.exact:
        dx, dy = pulls(weights, x, y, *scaled_by, metric=distance.metric, sides=(0, 1))
    else:
        dx, dy = _matmul_gradients(weights, x, y)
        dx, dy = (2 * dx, 2 * dy) if distance.metric == "squared_l2" else (dx, dy)
    return cotangent(dx, x), cotangent(dy, narrow)


def _matmul_gradients(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """A product cannot leave out pairs, so a point's NaN moves to the weights that are not zero."""
    x_nans, y_nans = (floats.nan_if_infinite(points).sum(1) for points in (x, y))
    weights += floats.masked(x_nans[:, None] + y_nans[None], weights)
    x, y = floats.finite_part(x), floats.finite_part(y)
    return (
        x * weights.sum(1)[:, None] - meshes.auto_sharded(matmul, x)(weights, y),
        y * weights.sum(0)[:, None] - meshes.auto_sharded(matmul, y)(weights.T, x),
    )


def _tangent(distance: _Distance, saved: Any, dx: Array | None, dy: Array | None) -> Array | None:
    """The transposed rule would multiply a difference by its tangent before it divides."""
    x, y, distances = saved
    if distances is None or not distance.exact:
        return None
    y = floats.rounded(y).astype(x.dtype)
    moved = (jnp.zeros_like(v) if t is None else t for v, t in ((x, dx), (y, dy)))
    return l2_tangent(x, y, distances, *moved) + floats.nan_if_infinite(distances)


defvjp(_rule, _forward, _backward, Shortcut((0, 1), _tangent))
_held = foldable("pairwise_rule", as_more_points)
