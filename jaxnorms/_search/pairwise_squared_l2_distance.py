"""Squared distances between all pairs of points."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Checks
from jaxnorms._search.pairwise_rule import pairwise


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
    return pairwise(Checks("pairwise_squared_l2_distance"), x, y, "squared_l2", method, dtype)
