"""The nearest points of each query, and the rule for the distances to them."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes, sums
from jaxnorms._core.axes import is_static
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.rules import cotangent, defvjp, foldable
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._rows.row_sums import table_gradient
from jaxnorms._search.arguments import Filter, Search, is_exact, point_arguments, with_labels
from jaxnorms._search.blocks import CPU_PLAN
from jaxnorms._search.search_kernel import as_more_queries, find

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
    mask = check.where(where, (*x.shape[:-1], points.shape[0]), "the pairs")
    if mask is not None and mask.shape[-1] == points.shape[0]:
        pairs, mask = pairs._replace(where=mask), None
    indices, distances = _held(x, points, *pairs, rule=_neighbours, search=search)
    if mask is not None:  # It gives each query all of the points or none.
        empty = -np.inf if metric == "inner_product" else np.inf
        indices, distances = jnp.where(mask, indices, -1), jnp.where(mask, distances, empty)
    return indices, distances.astype(dtype)


def nearest(
    x: ArrayLike,
    codebook: ArrayLike,
    *,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Computes the `argmin` and `min` over `j` of `sum(abs(x - codebook[j])**2)`.

    It never holds all the distances. It compares in float32 or wider, and takes the first code on
    a tie. A code that holds NaN is never chosen over a finite one. A point that holds NaN gets a
    valid index and a NaN distance, and adds nothing to the gradient if its cotangent is zero. The
    index is right even where the squared distances overflow or underflow.

    Args:
        x: Points of shape `(..., D)`.
        codebook: Codes of shape `(M, D)`, with `M` at least 1.
        method: How to search, as for `pairwise_squared_l2_distance`. The distance to the code that
            is found is always exact.
        dtype: The distances' dtype. By default that of `x - codebook`, made real.

    Returns:
        The int32 indices and the squared distances, both of shape `(...)`. The distances are
        differentiable in both arguments.

    Examples:
        >>> jaxnorms.nearest(jnp.array([[0.0], [7.0]]), jnp.array([[9.0], [1.0]]))
        (Array([1, 0], dtype=int32), Array([1., 4.], dtype=float32))
    """
    check = Checks("nearest")
    search = Search(1, "squared_l2", is_exact(check, method, "squared_l2"))
    dtype, x, codes = point_arguments(check, x, codebook, dtype, search.metric, "codebook", False)
    if codes.shape[0] == 0:
        raise check.value_error(
            f"`codebook` of shape {codes.shape} is empty. Pass at least one code."
        )
    found = _held(x, codes, *Filter.none(x.ndim), rule=_neighbours, search=search)
    return meshes.around_reduced(functools.partial(_only, dtype), *found)


def _only(dtype: DTypeLike, indices: Array, distances: Array) -> tuple[Array, Array]:
    """A point that holds NaN, or finds no code that does not, gets the first, at a NaN distance."""
    indices, distances = indices[..., 0], distances[..., 0]
    distances -= lax.stop_gradient(jnp.where(indices < 0, distances, 0))
    return jnp.where(jnp.isnan(distances), 0, indices), distances.astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _neighbours(search: Search, x: Array, points: Array, *pairs: Array) -> tuple[Array, Array]:
    """The indices and distances. A query that holds NaN gets the first usable points, at NaN."""
    indices, distances = _find(search, *lax.stop_gradient((x, points, pairs)))
    return indices, distances


def _find(search: Search, x: Array, points: Array, pairs: Sequence[Array]) -> Sequence[Array]:
    """Turns the kernel's forms of the inner product and the cosine into the user's."""
    if search.metric not in ("inner_product", "cosine"):
        return find(x, points, *pairs, search=search)
    axes = (x.ndim - 1,)
    top = sums.largest(x, axes)[..., None]
    if search.metric == "inner_product":
        indices, found = find(jnp.where(jnp.isnan(top), 0, x), points, *pairs, search=search)
        found = -found
    else:
        # All points are equally far from an infinite query, as they are to be from a zero one.
        units = norm_of(x, None, axes).expand(axes).direction(x)
        units = jnp.where((top > 0) & (top < jnp.inf), units, jnp.inf)
        indices, found = find(units, points, *pairs, search=search)
        found = jnp.where(indices < 0, found, jnp.where(top == 0, 1, jnp.minimum(found / 2, 2)))
        top = 0 * top  # An infinite query has no direction.
    return indices, jnp.where(jnp.isnan(top) & (indices >= 0), top, found)


def _slopes(metric: str, x: Array, rows: Array) -> tuple[Array, Array]:
    """The gradients of each distance, for the query and for the point."""
    axes = (x.ndim - 1,)
    if metric == "inner_product":
        return rows, x + jnp.zeros_like(rows)
    if metric == "cosine":
        norms = [norm_of(v, None, axes).expand(axes) for v in (x, rows)]
        u, v = norms[0].direction(x), norms[1].direction(rows)
        across = lambda w, unit: w - unit * (w * unit).sum(-1, keepdims=True)
        return (
            floats.times(across(u - v, u), *norms[0].reciprocal()),
            floats.times(across(v - u, v), *norms[1].reciprocal()),
        )
    if metric == "l2":
        slope = norm_of(rows, x, axes).expand(axes).direction_between(x, rows)
    else:
        slope = lax.sign(floats.offset(x, rows)) if metric == "l1" else 2 * (x - rows)
    return slope, -slope


def _rows(points: Array, indices: Array, dtype: Any) -> Array:
    if points.shape[0] == 0:  # JAX refuses to gather from nothing, even to fill.
        points = jnp.pad(meshes.unshard(points, 0), [(0, 1), (0, 0)])
    rows = meshes.take_rows(points, indices, zeros=True)
    return floats.rounded(rows).astype(dtype)


def _forward(search: Search, x: Array, points: Array, *pairs: Array) -> tuple[Any, Any]:
    indices, distances = _neighbours.fun(search, x, points, *pairs)
    return (indices, distances), (x, points, indices)


def _in_steps(x: Array, points: Array, *arrays: Array) -> tuple[list[Array], list[Array]]:
    """Cuts arrays of `k` places into a first step, and a stack of any further ones.

    A step takes a few of the places, whose rows are as large as the points or a block.
    """
    places = k = arrays[0].shape[-1]
    if is_static(x, points):
        places = max(CPU_PLAN.length(2 * x.size), points.size // max(1, x.size))
    steps, last = divmod(k - 1, places)
    if not steps:
        return list(arrays), []
    shape = *x.shape[:-1], steps, places
    rest = [jnp.moveaxis(v[..., last + 1 :].reshape(shape), -2, 0) for v in arrays]
    return [v[..., : last + 1] for v in arrays], rest


def _backward(search: Search, saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
    x, points, indices = saved

    def gradients(indices: Array, dout: Array) -> list[Array]:
        dout = jnp.where(indices < 0, 0, dout)[..., None]
        slopes = _slopes(search.metric, x[..., None, :], _rows(points, indices, x.dtype))
        on_x, on_points = (floats.chain(slope, dout) for slope in slopes)
        if not is_inexact(points.dtype):
            return [on_x.sum(-2)]
        bags = indices[..., None], on_points, jnp.ones_like(dout)
        return [on_x.sum(-2), table_gradient(points, *bags, on_points.dtype)]

    first, rest = _in_steps(x, points, indices, cotangents[1])
    totals = gradients(*first)
    if rest:
        add = lambda totals, part: (list(map(jnp.add, totals, gradients(*part))), None)
        totals = lax.scan(add, totals, rest)[0]
    dpoints = cotangent(totals[1], points) if is_inexact(points.dtype) else None
    return cotangent(totals[0], x), dpoints, None, None, None


def _tangent(search: Search, saved: Any, dx: Array | None, dpoints: Array | None) -> Array:
    x, points, indices = saved

    def tangents(indices: Array) -> Array:
        on_x, on_points = _slopes(search.metric, x[..., None, :], _rows(points, indices, x.dtype))
        terms = [] if dx is None else [on_x * dx[..., None, :]]
        terms += [] if dpoints is None else [on_points * _rows(dpoints, indices, x.dtype)]
        return jnp.where(
            indices < 0, 0, functools.reduce(jnp.add, (term.sum(-1) for term in terms))
        )

    (first,), later = _in_steps(x, points, indices)
    if not later:
        return tangents(first)
    (rest,) = later
    # All the steps go in one loop, since XLA would hold the rows of two of them at once.
    short = rest.shape[-1] - first.shape[-1]
    first = jnp.pad(first, [(0, 0)] * (first.ndim - 1) + [(short, 0)], constant_values=-1)
    found = lax.map(tangents, jnp.concatenate([first[None], rest]))
    return lax.collapse(jnp.moveaxis(found, 0, -2), x.ndim - 1)[..., short:]


defvjp(_neighbours, _forward, _backward, Shortcut((0, 1), _tangent))
_held = foldable("neighbours_rule", as_more_queries)
