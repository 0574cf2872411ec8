"""The search among points of few features on a GPU, which never writes out their distances.

A kernel finds each query's least distance to each group of neighbours in the list. The query's best
`k` points lie in its best `k` groups, so only those are measured again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, sums, vmaps
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import choose_scale
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._search import blocks
from jaxnorms._search.arguments import Filter, Search, in_use
from jaxnorms._search.blocks import ACCELERATOR_PLAN, GROUP, take
from jaxnorms._search.xla_search import over_batch, search_in_blocks
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import pairs as triton_pairs


def search_by_groups(
    x: Array, points: Array, *pairs: Array, search: Search, batch: tuple[int, ...]
) -> Sequence[Array]:
    """The places whose squares left the range are filled by the general search, in a branch."""
    plan = ACCELERATOR_PLAN.shared_by(4)

    def of_one_set(x: Array, points: Array, *pairs: Array) -> Sequence[Array]:
        solve = functools.partial(
            _solve, search, x, floats.convert(points, x.dtype), Filter(*pairs)
        )
        # A query holds its minima, its candidates, and any row of the mask that is its own.
        values = len(points) // GROUP + search.k * GROUP + (len(pairs[0]) > 1) * len(points) // 4
        return blocks.solve_all(solve, len(x), plan.shared_by(math.prod(batch)).length(values))

    *first, settled = over_batch(of_one_set, x, points, *pairs)

    def mended() -> list[Array]:
        second = search_in_blocks(x, points, *pairs, search=search, batch=batch, plan=plan)
        # The places before the first such one stay as they are, as they would with a smaller `k`.
        keep = lax.cummin(settled.astype(np.int8), settled.ndim - 1) > 0
        return [jnp.where(keep, *both) for both in zip(first, second, strict=True)]

    return lax.cond(settled.all(), lambda: first, mended)


def _solve(search: Search, x: Array, points: Array, pairs: Filter, queries: Array) -> list[Array]:
    """The indices and distances for the queries with these numbers, and which are in range."""
    own = lambda v: v if len(v) == 1 else take(v, queries)
    x, pairs = take(x, queries), Filter(*map(own, pairs))
    has_nan = functools.reduce(lax.bitwise_or, map(jnp.isnan, sums.columns_of(x)))
    x = jnp.where(has_nan, 0, x)

    def scores_of(squares: Array) -> Array:
        # A query that holds NaN is equally far from all points. Two squares with one root tie too.
        squares = jnp.where(has_nan & ~jnp.isnan(squares), 0, squares)
        return blocks.scores_of(jnp.sqrt(squares) if search.metric == "l2" else squares)

    _, groups = blocks.top_by_groups(scores_of(group_minima(x, points, *pairs).T), search.k)
    # In their own order, the groups break ties as the whole list would.
    groups = jnp.sort(groups, axis=1) if search.k > 1 else groups
    scores, places = blocks.top_by_groups(scores_of(_squares(x, points, pairs, groups)), search.k)
    chosen = (
        jnp.take_along_axis(groups, places // GROUP, 1, mode="clip") if search.k > 1 else groups
    )
    indices = chosen * GROUP + places % GROUP

    distances, is_empty = 0 - scores, scores == -np.inf
    squares = jnp.square(distances) if search.metric == "l2" else distances
    settled = is_empty | (distances == 0) | (choose_scale(squares) == 1)
    found = jnp.where(is_empty, -1, indices), jnp.where(has_nan & ~is_empty, np.nan, distances)
    missing = [(0, 0), (0, search.k - indices.shape[1])]
    fills = zip((*found, settled), (-1, np.inf, True), strict=True)
    return [jnp.pad(v, missing, constant_values=fill) for v, fill in fills]


def _squares(x: Array, points: Array, pairs: Filter, groups: Array) -> Array:
    """Each query's squared distances to the members of its own row of `groups`.

    They are added up as in the kernel, one fused multiply-add a feature, and so have the same bits.
    They are NaN where the query may not choose, and zero only for a point that equals it.
    """

    def in_groups(v: Array) -> Array:
        """Takes the members' entries from one row, or from each query's own."""
        v = jnp.pad(v, [(0, 0), (0, -len(points) % GROUP)]).reshape(len(v), -1, GROUP)
        return jnp.take_along_axis(v, groups[..., None], 1, mode="clip")

    queries = sums.columns_of(x[:, None])
    offsets = [in_groups(own[None]) - query for own, query in zip(points.T, queries, strict=True)]
    zeros = jnp.fmin(abs(queries[0]), 0)  # XLA cannot see that these are zeros.
    total = sum(map(jnp.square, offsets), zeros)
    differs = functools.reduce(lax.bitwise_or, (offset != 0 for offset in offsets))
    total = jnp.where(differs & (total == 0), np.finfo(np.float32).tiny, total)
    allowed = groups[..., None] * GROUP + lax.iota(np.int32, GROUP)[None, None] < len(points)
    if in_use(pairs.where):
        allowed &= in_groups(pairs.where)
    if in_use(pairs.point_labels):
        allowed &= pairs.query_labels[..., None] != in_groups(pairs.point_labels)
    return lax.collapse(jnp.where(allowed, total, np.nan), 1)


def _minima(x: Array, points: Array, *pairs: Array) -> Array:
    """The least of `_squares` in each group, as `(..., groups, queries)`, or NaN if all are."""
    if x.ndim > 2:
        return jax.vmap(_minima)(x, points, *pairs)
    groups = lax.iota(np.int32, -(-len(points) // GROUP))[None]
    return jnp.nanmin(_squares(x, points, Filter(*pairs), groups).reshape(len(x), -1, GROUP), 2).T


def _triton_minima(x: Array, points: Array, *pairs: Array) -> Array:
    given = (v if in_use(v) else None for v in pairs)
    return triton_pairs.group_minima(x, points, *given, group=GROUP)


def _fits_triton(call: Call, x: Any, points: Any, *_: Any) -> bool:
    countable = max(x.shape[-2], points.shape[-2]) <= triton_pairs.MOST_POINTS
    return countable and triton_calls.takes(x, points)


group_minima = Kernel(
    "group_minima",
    _minima,
    batch=vmaps.as_leading_axis,
    routes=[Route("triton", _triton_minima, Backend.TRITON, _fits_triton)],
)
