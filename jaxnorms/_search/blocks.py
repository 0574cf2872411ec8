"""The search in XLA: a scan over blocks of points that keeps each query's best so far."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.rescale_kernel import normalize
from jaxnorms._core import sums
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search.matmul_distances import matmul, matmul_distances
from jaxnorms._search.pairwise_kernels import exact_distances, scaled_squares

# A search holds about this many values at once, whatever the number of points.
BLOCK_VALUES = 1 << 21


class Search(NamedTuple):
    k: int
    metric: str
    exact: bool
    scaled: bool = False  # The queries have been scaled so that their inner products stay in range.


def block_length(values: Any, least: int = 1) -> int:
    """How many items of that many values make a block."""
    return max(least, BLOCK_VALUES // max(1, values) if isinstance(values, int) else 0)


def search_in_blocks(
    x: Array, points: Array, mask: Array, *, search: Search, batch: tuple[int, ...]
) -> Sequence[Array]:
    """Searches once, and again with scaled differences if the last distance is out of range."""
    shape, sets = (*batch, x.shape[-2], search.k), math.prod(batch)
    if points.shape[-2] == 0 or 0 in shape:
        return [jnp.full(shape, -1, np.int32), jnp.full(shape, np.inf, x.dtype)]
    size = jax.core.max_dim(search.k, block_length(sets * (x.shape[-2] + x.shape[-1]), least=16))
    slots = block_length(sets * x.shape[-2] * x.shape[-1])

    def find(x: Array, points: Array, mask: Array, scale: Array | None = None) -> list[Array]:
        measure = functools.partial(_measure, search, scale, x)
        scanned, indices = _scan(measure, x, points, mask, search.k, size)
        return _sorted(search, x, points, indices, scanned if scale is None else None, slots)

    *first, scale, finite = _over_batch(find, x, points, mask)
    if search.metric not in ("l2", "squared_l2"):
        return first

    def mended() -> list[Array]:
        # A query that has every finite point, and then padding, has nothing more to find.
        usable = jnp.isfinite(points).all(-1) & (mask if mask.shape[-1] else True)
        pending = ((scale != 1) & (finite < usable.sum(-1, np.int32, keepdims=True)))[..., None]
        again = lambda: _over_batch(find, x, points, mask, scale)[:2]
        second = lax.cond(pending.any(), again, lambda: first)
        return [jnp.where(pending, *pair) for pair in zip(second, first, strict=True)]

    return lax.cond(jnp.all(scale == 1), lambda: first, mended)


def _over_batch(fun: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    if arrays[0].ndim == 2:
        return fun(*arrays)
    dims = [None if x.shape[0] == 1 else 0 for x in arrays]
    dims[0] = 0 if all(dim is None for dim in dims) else dims[0]
    members = [x[0] if dim is None else x for x, dim in zip(arrays, dims, strict=True)]
    return jax.vmap(functools.partial(_over_batch, fun), tuple(dims))(*members)


def _directions(points: Array) -> tuple[Array, Array]:
    """Unit vectors, and what makes a zero one as far from any other as an orthogonal one is."""
    units, norm = normalize(points, (points.ndim - 1,), jnp.zeros((), points.dtype))
    return units, (norm.root == 0).astype(points.dtype)


def _measure(search: Search, scale: Array | None, x: Array, block: Array) -> Array:
    block = block.astype(x.dtype)
    if search.metric == "inner_product":
        return -matmul(x, block.T)
    # A query that the form cannot measure is equally far from everything.
    measurable = (~jnp.isnan(x) if search.exact else jnp.isfinite(x)).all(1, keepdims=True)
    x, extra = jnp.where(measurable, x, 0), jnp.where(measurable, 0, np.inf)
    if scale is not None:
        return scaled_squares(x, block, scale[:, None]) + extra
    if search.metric == "cosine":
        block, zeros = _directions(block)
        extra += zeros[None]
    form = exact_distances if search.exact else matmul_distances
    distances = form(x, block, "l1" if search.metric == "l1" else "squared_l2") + extra
    # Two squares can have the same root, and must then tie.
    return jnp.sqrt(distances) if search.metric == "l2" else distances


def _scan(
    measure: Callable[[Array], Array], x: Array, points: Array, mask: Array, k: int, size: Any
) -> tuple[Array, Array]:
    """The distances and indices of the best `k`, from `size` points at a time."""
    count = points.shape[0]
    size = jax.core.min_dim(size, count)
    largest = float(jnp.finfo(x.dtype).max)

    def step(best: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        first = jnp.minimum(i * size, count - size)  # The last block overlaps the one before.
        block = lambda v: lax.dynamic_slice_in_dim(v, first, size)
        distances = measure(block(points))
        usable = first + lax.iota(np.int32, size) >= i * size
        usable = usable if mask.shape == (0,) else usable & block(mask)
        usable = usable[None] & ~jnp.isnan(distances)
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
    search: Search, x: Array, points: Array, indices: Array, scanned: Array | None, slots: Any
) -> list[Array]:
    """The chosen points by exact distance, the last one's scale, and how many are finite."""

    def measure(indices: Array) -> list[Array]:
        rows, axes = points.at[indices].get(mode="clip").astype(x.dtype), (1,)
        if search.metric == "inner_product":
            return [-(x * rows).sum(1)]
        if search.metric == "l1":
            return [sums.total_abs(x - rows, axes, x.dtype)]
        if search.metric == "cosine":
            units, extra = _directions(rows)
            return [sums.total_squares(x, units, axes, x.dtype) + extra]
        norm = norm_of(x, rows, axes)
        rooted = search.metric == "l2"
        value = norm.value() if rooted else sums.total_squares(x, rows, axes, x.dtype)
        return [value, norm.root, jnp.where(norm.root == 0, np.inf, norm.scale)]

    measured = lax.map(measure, indices.T, batch_size=min(slots, search.k))
    distances, *norms = (jnp.where(indices < 0, np.inf, part.T) for part in measured)
    if search.exact and scanned is not None:
        # A second measurement rounds differently, and could swap two points that nearly tie.
        in_range = norms[1] == 1 if norms else abs(scanned) < jnp.finfo(x.dtype).max
        distances = jnp.where(in_range & jnp.isfinite(distances), scanned, distances)
    keys, scale, finite = [indices < 0, distances], jnp.ones_like(distances[:, 0]), indices >= 0
    if norms:
        roots, scales = norms
        finite = jnp.isfinite(roots)
        scale = jnp.where(jnp.isfinite(x).all(1) & (scales < np.inf).any(1), scales.min(1), 1)
        # Distances that left the range tie, so their scaled roots decide.
        keys.append(jnp.where(scales == 1, 0, roots))
    if search.k > 1:
        _, distances, *_, indices = lax.sort([*keys, indices], 1, num_keys=len(keys) + 1)
    return [indices, distances, scale, finite.sum(1, np.int32)]
