"""Goes through all pairs of queries and points in XLA, a block at a time, and keeps the best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._search.arguments import Filter, in_use

# The best of a long row are sought only in its best groups of this many neighbours.
GROUP = 32


class Plan(NamedTuple):
    """How a platform likes its work cut.

    Attributes:
        values: About how many a block holds, whatever the number of points.
        queries: How many a block should have, to pay for reading its points.
        retried: How many queries that a screen has failed are searched plainly at a time.
        accelerator: Whether launches are what costs, casts are fused, and products of bfloat16 are
            far faster than those of float32.
    """

    values: int
    queries: int
    retried: int
    accelerator: bool

    def length(self, values: Any, least: int = 1) -> int:
        """How many items of that many values make a block."""
        return max(least, self.values // max(1, values) if isinstance(values, int) else 0)

    def shared_by(self, parts: Any) -> "Plan":
        return self._replace(values=self.length(parts))

    def block_points(self, queries: Any, shape: tuple[Any, ...], k: int) -> Any:
        """How many points of a matrix of this shape a block has. All blocks are about as full."""
        points, features = shape
        held = queries + 2 * features
        if self.accelerator and isinstance(held, int):
            # Each point has three bfloat16 parts, and its products take the place of its direction.
            held = max(queries, features) + 3 * features // 2
        size = self.length(held, least=max(k, GROUP))
        if isinstance(points, int):
            size = _even_share(points, size)
        return jax.core.min_dim(-(-size // GROUP) * GROUP, points)


def _even_share(count: int, most: int) -> int:
    steps = -(-count // most)
    return -(-count // steps)


# A CPU's block stays in its cache. An accelerator's is large, so that there are few launches,
# and just under a power of two, since sets whose sizes are such powers would fill it to the brim.
CPU_PLAN = Plan(values=1 << 22, queries=512, retried=256, accelerator=False)
ACCELERATOR_PLAN = Plan(values=31 << 23, queries=2048, retried=64, accelerator=True)

# Maps the numbers of some queries to results with one row for each.
Solver = Callable[[Array], Sequence[Array]]


def take(arrays: Any, rows: Array) -> Any:
    """Gathers rows from each array of a tree. An empty place gets an arbitrary row."""
    return jax.tree.map(lambda v: v.at[rows].get(mode="clip"), arrays)


def solve_all(solve: Solver, count: Any, most: int) -> Sequence[Array]:
    """The results of all `count` queries, from at most `most` at a time."""
    if not isinstance(count, int) or count <= most:
        return solve(lax.iota(np.int32, count))
    size = _even_share(count, most)
    steps = -(-count // size)
    queries = jnp.minimum(lax.iota(np.int32, steps * size), count - 1)
    return [lax.collapse(v, 0, 2)[:count] for v in lax.map(solve, queries.reshape(steps, size))]


def solve_again(
    solve: Solver, results: Sequence[Array], pending: Array, most: int
) -> Sequence[Array]:
    """Replaces the results of the `pending` queries. If there are none, that costs nothing."""

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        pending, results = state
        wanted, queries = lax.top_k(pending.astype(np.float32), _even_share(len(pending), most))
        places = jnp.where(wanted > 0, queries, len(pending))
        put = lambda old, new: old.at[places].set(new, mode="drop")
        return put(pending, False), list(map(put, results, solve(queries)))

    return lax.while_loop(lambda state: state[0].any(), step, (pending, list(results)))[1]


def best_in_blocks(
    measure: Callable[[Any], Array],
    queries: Array,
    points: Any,
    pairs: Filter,
    k: int,
    size: Any,
) -> tuple[Array, Array]:
    """The distances and indices of the best `k` points of the queries with these numbers.

    `points` is a tree of arrays with a row for each. `measure` maps `size` of those rows to their
    distances from the queries. NaN is never chosen.
    """
    count = jax.tree.leaves(points)[0].shape[0]

    def best_of(i: Array) -> tuple[Array, Array]:
        first = jnp.minimum(i * size, count - size)  # The last block overlaps the one before.
        distances = measure(
            jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, first, size), points)
        )
        unseen = (first + lax.iota(np.int32, size) >= i * size)[None]
        scores = scores_of(distances, unseen & _allowed(pairs, queries, first, size))
        scores, places = top_by_groups(scores, k)
        return scores, first + places

    def step(best: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        both = (jnp.concatenate(pair, 1) for pair in zip(best, best_of(i), strict=True))
        return _best_among(k, *both), None

    blocks = jnp.arange(-(-count // size), dtype=np.int32)
    if blocks.shape == (1,) and isinstance(size, int) and size >= k:
        scores, indices = best_of(blocks[0])
    elif isinstance(count, int) and 8 * k * len(blocks) <= size:
        # The best of all blocks take little room, and choosing among them once saves launches.
        found = (lax.collapse(v.swapaxes(0, 1), 1) for v in lax.map(best_of, blocks))
        scores, indices = _best_among(k, *found)
    else:
        dtype, shape = jax.eval_shape(measure, points).dtype, (queries.shape[0], k)
        start = jnp.full(shape, -np.inf, dtype), jnp.full(shape, -1, np.int32)
        (scores, indices), _ = lax.scan(step, start, blocks)
    return 0 - scores, jnp.where(scores == -np.inf, -1, indices)


def scores_of(distances: Array, allowed: Array | bool = True) -> Array:
    """What to maximise. An infinite distance beats an empty place, and zeros of both signs tie."""
    scores = -jnp.minimum(distances, float(jnp.finfo(distances.dtype).max))
    return jnp.where(allowed & ~jnp.isnan(distances), jnp.where(distances == 0, 0, scores), -np.inf)


def _best_among(k: int, scores: Array, indices: Array) -> tuple[Array, Array]:
    scores, places = _top(scores, k)
    return scores, jnp.take_along_axis(indices, places, 1, mode="clip")


def _allowed(pairs: Filter, queries: Array, first: Array, size: Any) -> Array:
    columns = lambda v: lax.dynamic_slice_in_dim(v, first, size, axis=1)
    rows = lambda v: v if v.shape[0] == 1 else take(v, queries)
    allowed = rows(columns(pairs.where)) if in_use(pairs.where) else jnp.ones((1, 1), bool)
    if in_use(pairs.point_labels):
        allowed &= rows(pairs.query_labels) != columns(pairs.point_labels)
    return allowed


def _top(scores: Array, k: Any) -> Sequence[Array]:
    """The largest of each row and their places, with the first on a tie."""
    if k != 1:
        return lax.top_k(scores, k)
    return scores.max(1, keepdims=True), lax.argmax(scores, 1, np.int32)[:, None]


def top_by_groups(scores: Array, k: int) -> Sequence[Array]:
    """A faster `_top`, which looks only in the `k` groups whose maxima are the largest."""
    rows, size = scores.shape
    if k == 1 or not isinstance(size, int) or size < 4 * k * GROUP:
        return _top(scores, jax.core.min_dim(k, size))
    padded = jnp.pad(scores, [(0, 0), (0, -size % GROUP)], constant_values=-np.inf)
    groups = padded.reshape(rows, -1, GROUP)
    # In their own order, the groups break ties as the whole row would.
    chosen = jnp.sort(top_by_groups(groups.max(2), k)[1], axis=1)
    members = jnp.take_along_axis(groups, chosen[..., None], 1, mode="clip")
    scores, places = _top(members.reshape(rows, -1), k)
    return scores, jnp.take_along_axis(chosen, places // GROUP, 1) * GROUP + places % GROUP
