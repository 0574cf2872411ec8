"""The nearest few points of each query."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.axes import is_static
from jaxnorms._core.checks import Checks
from jaxnorms._search.arguments import is_exact, point_arguments, with_labels
from jaxnorms._search.neighbours_rule import neighbours
from jaxnorms._search.request import Filter, Search

# A `k` above both this and the number of points is taken for a mistake.
MOST_PLACES = 2**16


def k_nearest(
    x: ArrayLike,
    points: ArrayLike,
    k: int,
    *,
    metric: Literal["squared_l2", "l2", "l1", "cosine", "inner_product"] = "squared_l2",
    where: ArrayLike | None = None,
    exclude: tuple[ArrayLike, ArrayLike] | None = None,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Finds the `k` nearest `points` of each query exactly, without holding all the distances.

    The lower index comes first on a tie. A point that is masked or holds NaN is never chosen. Where
    fewer than `k` are left, the other places have index -1, a distance of `inf` (a product of
    `-inf`) and no gradient. A query that holds NaN gets NaN distances, and adds nothing to the
    gradient if its cotangents are zero. Points that are split over a mesh stay where they are.

    Args:
        x: Queries of shape `(..., D)`.
        points: An array of shape `(M, D)`. An 8-bit or 16-bit one is widened a tile at a time.
        k: A static int of 1 or more. It may be above `M`, up to 65,536.
        metric: As for `pairwise_distance`, or `"inner_product"` for the products, largest first.
        where: Booleans that broadcast to `(..., M)`. False leaves a point out for that query.
        exclude: Integer labels of the queries and of the points, of shapes `(...)` and `(M,)`. A
            point is left out for a query with the same label. No `(..., M)` array is made.
        method: How to search, as for `pairwise_squared_l2_distance`. The distances to the points
            that are found are always exact.
        dtype: The distances' dtype. By default that of `x - points`, made real.

    Returns:
        The int32 indices and the distances, both of shape `(..., k)` and nearest first. The
        distances are differentiable in both arguments.

    Examples:
        >>> jaxnorms.k_nearest(jnp.array([2.0]), jnp.array([[9.0], [1.0]]), 3, metric="l2")
        (Array([ 1,  0, -1], dtype=int32), Array([ 1.,  7., inf], dtype=float32))
    """
    check = Checks("k_nearest")
    check.choice("metric", metric, ("squared_l2", "l2", "l1", "cosine", "inner_product"))
    search = Search(check.count("k", k), metric, is_exact(check, method, metric))
    dtype, x, points = point_arguments(check, x, points, dtype, metric, "points", False)
    if is_static(points) and search.k > max(points.shape[0], MOST_PLACES):
        raise check.value_error(
            f"`k` is {k}, but there are {points.shape[0]} points, and each query would be padded "
            "to `k` places. Pass `min(k, len(points))`."
        )
    pairs = Filter.none(x.ndim)
    if exclude is not None:
        pairs = with_labels(check, pairs, exclude, x, points)
    mask = None
    if where is not None:
        every_pair = (*x.shape[:-1], points.shape[0])
        mask = check.broadcast("where", check.mask("where", where), every_pair, "the pairs")
        if mask.shape[-1] == points.shape[0]:
            pairs, mask = pairs._replace(where=mask), None
    indices, distances = neighbours(search, x, points, pairs)
    if mask is not None:  # It gives each query all of the points or none.
        empty = -np.inf if metric == "inner_product" else np.inf
        indices, distances = jnp.where(mask, indices, -1), jnp.where(mask, distances, empty)
    return indices, distances.astype(dtype)
