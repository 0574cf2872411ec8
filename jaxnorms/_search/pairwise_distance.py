"""Distances between all pairs of points."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Checks
from jaxnorms._search.pairwise_rule import pairwise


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
    return pairwise(check, x, y, metric, method, dtype)
