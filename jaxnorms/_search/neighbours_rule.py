"""The rule for the distances from each query to the points that a search has chosen."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes, sums
from jaxnorms._core.axes import BatchAxes, is_static
from jaxnorms._core.checks import is_inexact
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search.blocks import CPU_PLAN
from jaxnorms._search.request import Filter, Search
from jaxnorms._search.search_kernel import as_more_queries, find
from jaxnorms._sparse.bag_gradients import table_gradient


def neighbours(search: Search, x: Array, points: Array, pairs: Filter) -> list[Array]:
    """The indices and distances. A query that holds NaN gets the first usable points, at NaN."""
    return call_foldable(_kernel, _neighbours, search, x, points, *pairs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _neighbours(
    search: Search, x: Array, points: Array, where: Array, query_labels: Array, point_labels: Array
) -> tuple[Array, Array]:
    pairs = Filter(where, query_labels, point_labels)
    indices, distances = _find(search, *lax.stop_gradient((x, points, pairs)))
    return indices, _with_tangents(search.metric, distances, x, points, indices)


def _find(search: Search, x: Array, points: Array, pairs: Filter) -> Sequence[Array]:
    """Turns the kernel's forms of the inner product and the cosine into the user's."""
    if search.metric not in ("inner_product", "cosine"):
        return find(search, x, points, pairs)
    axes = (x.ndim - 1,)
    top = sums.largest(x, axes)[..., None]
    if search.metric == "inner_product":
        indices, found = find(search, jnp.where(jnp.isnan(top), 0, x), points, pairs)
        found = -found
    else:
        # All points are equally far from an infinite query, as they are to be from a zero one.
        units = norm_of(x, None, axes).expand(axes).direction(x)
        units = jnp.where((top > 0) & (top < jnp.inf), units, jnp.inf)
        indices, found = find(search, units, points, pairs)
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
    rows = meshes.take_rows(points, indices, mode="fill", fill_value=0, wrap_negative_indices=False)
    return floats.rounded(rows).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_tangents(metric: str, distances: Array, x: Array, points: Array, indices: Array) -> Array:
    """A second derivative differentiates the forward rule, and so the search's distances."""
    return distances


@_with_tangents.defjvp
def _tangents(metric: str, args: Any, tangents: Any) -> tuple[Array, Array]:
    (_, x, points, indices), (_, dx, dpoints, _) = args, tangents
    slopes = _slopes(metric, x[..., None, :], _rows(points, indices, x.dtype))
    moved = slopes[0] * dx[..., None, :]
    if is_inexact(points.dtype):
        moved += slopes[1] * _rows(dpoints, indices, x.dtype)
    return _with_tangents(metric, *args), jnp.where(indices < 0, 0, moved.sum(-1))


def _forward(search: Search, x: Array, points: Array, *pairs: Array) -> tuple[Any, Any]:
    indices, distances = _neighbours.fun(search, x, points, *pairs)
    return (indices, distances), (x, points, indices)


def _backward(search: Search, saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
    x, points, indices = saved

    def gradients(indices: Array, dout: Array) -> list[Array]:
        dout = jnp.where(indices < 0, 0, dout)[..., None]
        on_x, on_points = (
            floats.chain(slope, dout)
            for slope in _slopes(search.metric, x[..., None, :], _rows(points, indices, x.dtype))
        )
        if not is_inexact(points.dtype):
            return [on_x.sum(-2)]
        bags = indices[..., None], on_points, jnp.ones_like(dout)
        return [on_x.sum(-2), table_gradient(points, *bags, on_points.dtype)]

    # A step takes a few of the `k` places, whose rows are as large as the points or a block.
    places = search.k
    if is_static(x, points):
        places = max(CPU_PLAN.length(2 * x.size), points.size // max(1, x.size))
    steps, first = divmod(search.k - 1, places)
    parts = indices, cotangents[1]
    totals = gradients(*(v[..., : first + 1] for v in parts))
    if steps:
        rest = [
            jnp.moveaxis(v[..., first + 1 :].reshape(*x.shape[:-1], steps, places), -2, 0)
            for v in parts
        ]
        add = lambda totals, part: (list(map(jnp.add, totals, gradients(*part))), None)
        totals = lax.scan(add, totals, rest)[0]
    dpoints = cotangent(totals[1], points) if is_inexact(points.dtype) else None
    return cotangent(totals[0], x), dpoints, None, None, None


defvjp(_neighbours, _forward, _backward)


def _fold(again: Any, search: Search, args: Sequence[Array], dims: BatchAxes) -> Folded:
    return None if dims[1] is not None else (again(search, *as_more_queries(args, dims)), [0, 0])


_kernel = foldable("neighbours_rule", _fold)
