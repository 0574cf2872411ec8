"""The rule for the distances from each query to the points that a search has chosen."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes, sums
from jaxnorms._core.axes import BatchAxes, is_static
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.kernel import batch_in_front
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search.blocks import Search, block_length
from jaxnorms._search.search_kernel import find
from jaxnorms._sparse import bag_kernels as bags


def neighbours(search: Search, x: Array, points: Array, mask: Array | None) -> list[Array]:
    """The indices and distances. A query that holds NaN gets the first usable points, at NaN."""
    mask = jnp.zeros(0, bool) if mask is None else mask
    return call_foldable(_kernel, _neighbours, search, x, points, mask)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _neighbours(search: Search, x: Array, points: Array, mask: Array) -> tuple[Array, Array]:
    """The mask may have leading axes, which are then those of `x`."""
    stacked = lax.expand_dims(points, range(mask.ndim - 1))
    indices, distances = _find(search, *lax.stop_gradient((x, stacked, mask)))
    return indices, _with_tangents(search.metric, distances, x, points, indices)


def _find(search: Search, x: Array, points: Array, mask: Array) -> Sequence[Array]:
    """Turns the kernel's forms of the inner product and the cosine into the user's."""
    if search.metric not in ("inner_product", "cosine"):
        return find(search, x, points, mask)
    axes = (x.ndim - 1,)
    top = sums.largest(x, axes)[..., None]
    if search.metric == "inner_product":
        indices, found = find(search, jnp.where(jnp.isnan(top), 0, x), points, mask)
        found = -found
    else:
        # All points are equally far from an infinite query, as they are to be from a zero one.
        units = norm_of(x, None, axes).expand(axes).direction(x)
        units = jnp.where((top > 0) & (top < jnp.inf), units, jnp.inf)
        indices, found = find(search, units, points, mask)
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
    moved = slopes[0] * dx[..., None, :] + slopes[1] * _rows(dpoints, indices, x.dtype)
    return _with_tangents(metric, *args), jnp.where(indices < 0, 0, moved.sum(-1))


def _forward(search: Search, x: Array, points: Array, mask: Array) -> tuple[Any, Any]:
    indices, distances = _neighbours.fun(search, x, points, mask)
    return (indices, distances), (x, points, indices)


def _backward(search: Search, saved: Any, cotangents: Any) -> tuple[Array, Array, None]:
    x, points, indices = saved

    def gradients(indices: Array, dout: Array) -> list[Array]:
        dout = jnp.where(indices < 0, 0, dout)[..., None]
        # A pair that the loss leaves out adds nothing, even if it is not finite.
        on_x, on_points = (
            floats.times(jnp.where((dout == 0) & ~jnp.isfinite(slope), 0, slope), dout)
            for slope in _slopes(search.metric, x[..., None, :], _rows(points, indices, x.dtype))
        )
        return [
            on_x.sum(-2),
            bags.table_gradient(points, indices[..., None], on_points, jnp.ones_like(dout)),
        ]

    # A step takes a few of the `k` places, whose rows are as large as the points or a block.
    places = search.k
    if is_static(x, points):
        places = max(block_length(x.size), points.size // max(1, x.size))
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
    return cotangent(totals[0], x), cotangent(totals[1], points), None


defvjp(_neighbours, _forward, _backward)


def _fold(again: Any, search: Search, args: Sequence[Array], dims: BatchAxes) -> Folded:
    x, points, mask = args
    if dims[1] is not None:
        return None
    if dims[2] is None:
        dim = mask.ndim - 1
        return again(search, jnp.moveaxis(x, dims[0] or 0, dim), points, mask), [dim, dim]
    x, mask = batch_in_front([x, mask], [dims[0], dims[2]])
    return again(search, x, points, mask), [0, 0]


_kernel = foldable("neighbours_rule", _fold)
