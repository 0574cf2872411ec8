"""The `k` nearest points of each query, without all the distances at once.

Queries are wide and `(*batch, ..., d)`, points are `(*batch, m, d)`, and their mask is
`(*batch, m)`, or `(*batch, 0)` for none. Any axis of the batch may have size 1. A metric is one of
`pairs.py`, or "cosine", which here is the squared distance to a point's direction, or
"inner_product", which here is the negative. A place that no point takes has index -1 and an
infinite distance. A query that holds NaN gets the first usable points, at NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping import rescale_kernel as clips
from jaxnorms._core import floats, sums
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.cpu_costs import at_once
from jaxnorms._core.kernel import Form, Kernel
from jaxnorms._reductions import norm_kernel as norms
from jaxnorms._search import pairwise_kernels as pairs
from jaxnorms._search.splits import Split


class Search(NamedTuple):
    k: int
    metric: str
    exact: bool
    only_best: bool = False  # `k` is 1, and no search with a larger `k` has to agree with this one.


def search(how: Search, x: Array, points: Array, mask: Array) -> list[Array]:
    """The indices and distances, nearest first. They have no derivative."""
    return kernel.bind(x, points, mask, how=how)


def largest_products(how: Search, x: Array, points: Array, mask: Array) -> list[Array]:
    """As `search` for "inner_product", in the right order even if products leave the range."""
    return products_kernel.bind(x, points, mask, how=how)


def _products_in_range(x: Array, points: Array, mask: Array, *, how: Search) -> list[Array]:
    """Scaling a query by a power of two changes no order, and rounds nothing.

    At its `safe` scale no sum of its products can overflow. A small query is scaled up to that at
    once. Scaling down flushes small products, so it is kept for a query that did overflow.
    """
    info, top = jnp.finfo(x.dtype), sums.largest(x, (x.ndim - 1,))[..., None]
    features = jnp.asarray(jax.core.max_dim(x.shape[-1], 1), x.dtype)
    # One factor might not fit the dtype, so the scale is the square of this one.
    safe = lax.rsqrt(jnp.maximum(top, info.tiny)) * lax.rsqrt(2 * features)
    safe = jnp.where(jnp.isfinite(top), floats.power_of_two_below(safe), 1)

    def search_at(root: Array) -> list[Array]:
        indices, found = search(how, floats.times(x, root, root), points, mask)
        return [indices, floats.times(found, 1 / root, 1 / root)]

    first = search_at(jnp.maximum(safe, 1))
    overflowed = (safe < 1) & ~jnp.isfinite(first[1]).all(-1, keepdims=True)

    def mended() -> list[Array]:
        # Only a query with a place that could change takes the second result.
        second = search_at(safe)
        changed = overflowed & (~jnp.isfinite(first[1]) & (second[0] >= 0)).any(-1, keepdims=True)
        return [jnp.where(changed, new, old) for new, old in zip(second, first, strict=True)]

    return lax.cond(overflowed.any(), mended, lambda: first)


def _types(x: Array, points: Array, mask: Array, *, how: Search) -> list[Array]:
    lead = points.ndim - 2
    others = (points.sum((-2, -1)).astype(x.dtype), mask.any(-1).astype(x.dtype))
    one = norms.add_all([x.sum(-1), *(lax.expand_dims(v, range(lead, x.ndim - 1)) for v in others)])
    many = one[..., None] + jnp.zeros((1,) * one.ndim + (how.k,), x.dtype)
    return [many.astype(np.int32), many]


def on_matrices(form: Form) -> Form:
    """Makes a route of `form`, which takes one matrix of queries for each matrix of points."""

    def route(x: Array, points: Array, mask: Array, *, how: Search) -> list[Array]:
        lead = points.ndim - 2
        batch = jnp.broadcast_shapes(*(v.shape[:lead] for v in (x, points, mask)))
        matrices = x.reshape(*x.shape[:lead], math.prod(x.shape[lead:-1]), x.shape[-1])
        results = form(matrices, points, mask, how=how, batch=batch)
        return [v.reshape(*batch, *x.shape[lead:-1], how.k) for v in results]

    return route


def _in_blocks(
    x: Array, points: Array, mask: Array, *, how: Search, batch: tuple[int, ...]
) -> Sequence[Array]:
    """Searches once, and again with scaled differences if the last distance is out of range."""
    shape, sets = (*batch, x.shape[-2], how.k), math.prod(batch)
    if points.shape[-2] == 0 or 0 in shape:
        return [jnp.full(shape, -1, np.int32), jnp.full(shape, np.inf, x.dtype)]
    size = jax.core.max_dim(how.k, at_once(sets * (x.shape[-2] + x.shape[-1]), least=16))
    slots = at_once(sets * x.shape[-2] * x.shape[-1])

    def find(x: Array, points: Array, mask: Array, scale: Array | None = None) -> list[Array]:
        measure = functools.partial(_measure, how, scale, x)
        scanned, indices = _scan(measure, x, points, mask, how.k, size)
        return _sorted(how, x, points, indices, scanned if scale is None else None, slots)

    *found, scale = _over_batch(find, x, points, mask)
    if how.metric not in ("l2", "squared_l2"):
        return found

    def mended() -> list[Array]:
        again = _over_batch(find, x, points, mask, scale)
        return [jnp.where(scale[..., None] == 1, *pair) for pair in zip(found, again, strict=False)]

    return lax.cond(jnp.all(scale == 1), lambda: found, mended)


def _over_batch(fun: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    if arrays[0].ndim == 2:
        return fun(*arrays)
    dims = [None if x.shape[0] == 1 else 0 for x in arrays]
    dims[0] = 0 if all(dim is None for dim in dims) else dims[0]
    members = [x[0] if dim is None else x for x, dim in zip(arrays, dims, strict=True)]
    return jax.vmap(functools.partial(_over_batch, fun), tuple(dims))(*members)


def _directions(points: Array) -> tuple[Array, Array]:
    """Unit vectors, and what makes a zero one as far from any other as an orthogonal one is."""
    units, size = clips.normalize(points, (points.ndim - 1,), jnp.zeros((), points.dtype))
    return units, (size.root == 0).astype(points.dtype)


def _measure(how: Search, scale: Array | None, x: Array, block: Array) -> Array:
    block = block.astype(x.dtype)
    if how.metric == "inner_product":
        return -pairs.matmul(x, block.T)
    # A query that the form cannot measure is equally far from everything.
    sound = (~jnp.isnan(x) if how.exact else jnp.isfinite(x)).all(1, keepdims=True)
    x, extra = jnp.where(sound, x, 0), jnp.where(sound, 0, np.inf)
    if scale is not None:
        squares = lambda *pair: norms.squares(pair, scale[:, None])
        return pairs.sum_by_feature(squares, x, block) + extra
    if how.metric == "cosine":
        block, zeros = _directions(block)
        extra += zeros[None]
    form = pairs.exact_distances if how.exact else pairs.matmul_distances
    distances = form(x, block, "l1" if how.metric == "l1" else "squared_l2") + extra
    if how.metric in ("l1", "cosine"):
        return distances
    # Two squares can have the same root, and must then tie.
    distances = jnp.sqrt(distances) if how.metric == "l2" else distances
    # A distance that overflowed comes before the infinite one of a point that pads the set.
    padding = jnp.isfinite(x).all(1, keepdims=True) & sound & jnp.isinf(block).any(1)[None]
    return jnp.where(padding, distances, jnp.minimum(distances, jnp.finfo(x.dtype).max / 2))


def _scan(
    measure: Callable[[Array], Array], x: Array, points: Array, mask: Array, k: int, size: Any
) -> tuple[Array, Array]:
    """The distances and indices of the best `k`, from `size` points at a time."""
    count = points.shape[0]
    size = jax.core.min_dim(size, count)
    largest = float(jnp.finfo(x.dtype).max)

    def step(best: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        first = jnp.minimum(i * size, count - size)  # the last block overlaps the one before
        block = lambda v: lax.dynamic_slice_in_dim(v, first, size)
        distances = measure(block(points))
        usable = first + lax.iota(np.int32, size) >= i * size
        usable = (usable if mask.shape == (0,) else usable & block(mask))[None] & ~jnp.isnan(
            distances
        )
        # An infinite distance beats an empty place, and zeros of both signs tie.
        scores = jnp.where(distances == 0, 0, -jnp.minimum(distances, largest))
        scores, places = _top(jnp.concatenate([best[0], jnp.where(usable, scores, -np.inf)], 1), k)
        kept = jnp.take_along_axis(best[1], places, 1, mode="clip")
        return (scores, jnp.where(places < k, kept, first + places - k)), None

    start = jnp.full((x.shape[0], k), -np.inf, x.dtype), jnp.full((x.shape[0], k), -1, np.int32)
    (scores, indices), _ = lax.scan(step, start, jnp.arange(-(-count // size), dtype=np.int32))
    return 0 - scores, indices


def _top(scores: Array, k: int) -> Sequence[Array]:
    if k > 1:
        return lax.top_k(scores, k)
    return scores.max(1, keepdims=True), lax.argmax(scores, 1, np.int32)[:, None]


def _sorted(
    how: Search, x: Array, points: Array, indices: Array, scanned: Array | None, slots: Any
) -> list[Array]:
    """The chosen points by their exact distances, and the scale for the last one's squares."""

    def one(indices: Array) -> list[Array]:
        rows, axes = points.at[indices].get(mode="clip").astype(x.dtype), (1,)
        if how.metric == "inner_product":
            return [-(x * rows).sum(1)]
        if how.metric == "l1":
            return [sums.total_abs(x - rows, axes, x.dtype)]
        if how.metric == "cosine":
            units, extra = _directions(rows)
            return [sums.total_squares(x, units, axes, x.dtype) + extra]
        size = norms.norm(x, rows, axes)
        value = size.value() if how.metric == "l2" else sums.total_squares(x, rows, axes, x.dtype)
        return [value, jnp.where(size.root == 0, np.inf, size.scale), size.root]

    measured = lax.map(one, indices.T, batch_size=min(slots, how.k))
    distances, *size = (jnp.where(indices < 0, np.inf, part.T) for part in measured)
    if how.exact and scanned is not None:
        # A second measurement rounds differently, and could swap two points that nearly tie.
        sound = size[0] == 1 if size else abs(scanned) < jnp.finfo(x.dtype).max
        distances = jnp.where(sound & jnp.isfinite(distances), scanned, distances)
    keys, scale = [indices < 0, distances], jnp.ones_like(distances[:, 0])
    if size:  # distances that left the range tie, so their scaled roots decide
        # If the last place is empty or went to padding, every finite point has been chosen.
        complete = ~jnp.isfinite(size[1]).all(1) | (size[0] == np.inf).all(1)
        scale = jnp.where(complete, 1, size[0].min(1))
        keys.append(jnp.where(size[0] == 1, 0, size[1]))
    if how.k > 1:
        _, distances, *_, indices = lax.sort([*keys, indices], 1, num_keys=len(keys) + 1)
    return [indices, distances, scale]


def _batch(
    find: Callable[..., list[Array]], args: Sequence[Array], dims: BatchAxes, *, how: Search
) -> tuple[list[Array], list[int]]:
    x, points, mask = args
    if dims[0] is not None and dims[1] is None and dims[2] is None:  # more queries
        dim = points.ndim - 2
        return find(how, jnp.moveaxis(x, dims[0], dim), points, mask), [dim, dim]
    moved = (
        v[None] if d is None else jnp.moveaxis(v, d, 0) for v, d in zip(args, dims, strict=True)
    )
    return find(how, *moved), [0, 0]


def _on_mesh(x: Any, points: Any, mask: Any, *, how: Search) -> Form | None:
    """Points that are split are searched where they lie, and each shard's best are gathered."""
    split = Split.of(x, points)
    if not split or any(n not in (1, m) for n, m in zip(mask.shape[:-1], x.shape, strict=False)):
        return None
    lead, names = points.ndim - 2, split.y[-2]
    batch = [a or b for a, b in zip(split.x[:lead], split.y[:lead], strict=True)]

    def local(x: Array, points: Array, mask: Array) -> Sequence[Array]:
        indices, distances = kernel.bind(x, points, mask, how=how)
        if names is None:
            return indices, distances
        keys = [indices < 0, distances]
        if how.metric in ("l2", "squared_l2"):
            keys.append(_scaled_roots(x, points, indices))
        keys.append(jnp.where(indices < 0, -1, indices + lax.axis_index(names) * points.shape[-2]))
        keys = lax.all_gather(keys, names, axis=indices.ndim - 1, tiled=True, to="invarying")
        _, distances, *_, indices = lax.sort(keys, num_keys=len(keys))
        return indices[..., : how.k], distances[..., : how.k]

    sizes = zip([*batch, names], mask.shape, strict=True)
    of_mask = tuple(axes if size > 1 else None for axes, size in sizes)
    return split.map(local, [split.x, split.y, of_mask], [(*batch, *split.x[lead:])] * 2)


def _scaled_roots(x: Array, points: Array, indices: Array) -> Array:
    """What orders the distances that tie because they left the range, and 0 for the others."""
    lead = points.ndim - 2

    def one(slot: Array) -> Array:
        flat = slot.reshape(*slot.shape[:lead], math.prod(slot.shape[lead:]), 1)
        rows = jnp.take_along_axis(points, flat, -2, mode="clip").reshape(*slot.shape, x.shape[-1])
        size = norms.norm(rows.astype(x.dtype), x, (x.ndim - 1,))
        return jnp.where(size.scale == 1, 0, size.root)

    return jnp.moveaxis(lax.map(one, jnp.moveaxis(indices, -1, 0)), 0, -1)


def _mixes(x: Sequence[int], points: Sequence[int], *_: Any, **params: Any) -> Sequence[int]:
    return points[-2:]


kernel = Kernel(
    "nearest",
    on_matrices(_in_blocks),
    types=_types,
    batch=functools.partial(_batch, search),
    on_mesh=_on_mesh,
    mixes=_mixes,
)
products_kernel = Kernel(
    "largest_products",
    _products_in_range,
    types=_types,
    batch=functools.partial(_batch, largest_products),
    on_mesh=lambda *_, how: functools.partial(_products_in_range, how=how),
    mixes=_mixes,
)
