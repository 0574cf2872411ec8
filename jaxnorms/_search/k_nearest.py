"""The nearest few points of each query."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Checks
from jaxnorms._search.arguments import is_exact, point_arguments
from jaxnorms._search.blocks import Search
from jaxnorms._search.neighbours_rule import neighbours


def k_nearest(
    x: ArrayLike,
    points: ArrayLike,
    k: int,
    *,
    metric: Literal["squared_l2", "l2", "l1", "cosine", "inner_product"] = "squared_l2",
    where: ArrayLike | None = None,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Finds the `k` nearest `points` of each query exactly, without holding all the distances.

    The lower index comes first on a tie. A point that is masked or holds NaN is never chosen. Where
    fewer than `k` are left, the other places have index -1, a distance of `inf` (a product of
    `-inf`) and no gradient. A query that holds NaN gets NaN distances, and adds nothing to the
    gradient if its cotangents are zero. Points that are split over a mesh stay where they are.

    For `jax.jvp`, which refuses a `jax.custom_vjp`, use `jaxnorms.forward.k_nearest`.

    Args:
        x: Queries of shape `(..., D)`.
        points: An array of shape `(M, D)`. A 16-bit one is widened a tile at a time.
        k: A static int of 1 or more.
        metric: As for `pairwise_distance`, or `"inner_product"` for the products, largest first.
        where: One boolean for each of `points`. False leaves the point out.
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
    mask = None if where is None else check.mask("where", where)
    if mask is not None and mask.shape != points.shape[:1]:
        raise check.value_error(
            f"`where` has shape {mask.shape}. Pass one boolean a point, of shape "
            f"{points.shape[:1]}, and use jax.vmap for a mask that differs between queries."
        )
    indices, distances = neighbours(search, x, points, mask)
    return indices, distances.astype(dtype)
