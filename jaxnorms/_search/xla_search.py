"""The search in XLA: screen with a matrix product, and measure only the best few exactly.

A query whose result the screen cannot prove is searched plainly, by measuring every point.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import is_static
from jaxnorms._core.norm import Norm
from jaxnorms._core.stored import stored
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search import blocks
from jaxnorms._search.arguments import Filter, Search, in_use
from jaxnorms._search.blocks import Plan, take
from jaxnorms._search.matmul_forms import centre_of, lower_bounds, matmul, matmul_distances
from jaxnorms._search.pairwise_kernels import (
    exact_distances,
    scaled_squares,
    squares_by_runs,
    sums_in_order,
)

# With fewer queries or features, preparing the points for a product costs more than it saves.
SCREENED_QUERIES = 8
SCREENED_FEATURES = 8
# A screen pays if there are this many points for each one that it leaves to be measured.
POINTS_PER_CANDIDATE = 32


def search_in_blocks(
    x: Array, points: Array, *pairs: Array, search: Search, batch: tuple[int, ...], plan: Plan
) -> Sequence[Array]:
    """Searches once, and again with scaled differences if the last distance is out of range."""
    shape, sets = (*batch, x.shape[-2], search.k), math.prod(batch)
    if points.shape[-2] == 0 or 0 in shape:
        return [jnp.full(shape, -1, np.int32), jnp.full(shape, np.inf, x.dtype)]
    plan = plan.shared_by(sets)

    def find(scale: Array | None, x: Array, points: Array, *pairs: Array) -> list[Array]:
        inverse = None
        if search.metric == "cosine":
            x, inverse = stored((x, _norms(plan, points, x.dtype).inverse()))
        problem = _Problem(search, plan, x, _Points(points, inverse), Filter(*pairs), scale)
        scanned, indices = (problem if scale is None else problem.in_smaller_blocks()).solve()
        slots = plan.length(x.size)
        return _sorted(search, x, points, indices, scanned if scale is None else None, slots)

    *first, scale, finite, huge = over_batch(functools.partial(find, None), x, points, *pairs)
    if search.metric not in ("l2", "squared_l2"):
        return first

    def mended() -> list[Array]:
        # A query that has every finite point, and then padding, has nothing more to find.
        where = Filter(*pairs).where
        (usable,) = over_batch(functools.partial(_finite_rows, plan), points)
        usable &= where.any(-2) if in_use(where) else True
        pending = ((scale != 1) & (finite < usable.sum(-1, np.int32, keepdims=True)))[..., None]
        again = lambda: over_batch(find, scale[..., None], x, points, *pairs)[:2]
        second = lax.cond(pending.any(), again, lambda: first)
        # The places before the huge distances stay as they are, as they would with a smaller `k`.
        pending &= huge | (scale > 1)[..., None]
        return [jnp.where(pending, *pair) for pair in zip(second, first, strict=True)]

    return lax.cond(jnp.all(scale == 1), lambda: first, mended)


def over_batch(fun: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
    if arrays[0].ndim == 2:
        return fun(*arrays)
    dims = [None if x.shape[0] == 1 else 0 for x in arrays]
    dims[0] = 0 if all(dim is None for dim in dims) else dims[0]
    members = [x[0] if dim is None else x for x, dim in zip(arrays, dims, strict=True)]
    return jax.vmap(functools.partial(over_batch, fun), tuple(dims))(*members)


def _finite_rows(plan: Plan, points: Array) -> Sequence[Array]:
    """This goes in blocks, since the CPU would write out a boolean for every value."""
    finite = lambda rows: [jnp.isfinite(take(points, rows)).all(1)]
    return blocks.solve_all(finite, points.shape[0], plan.length(points.shape[1]))


def _norms(plan: Plan, points: Array, dtype: np.dtype) -> Norm:
    if plan.accelerator:
        return norm_of(floats.convert(points, dtype), None, (1,))
    norms = lambda rows: norm_of(take(points, rows).astype(dtype), None, (1,))
    return Norm(*blocks.solve_all(norms, points.shape[0], plan.length(points.shape[1])))


def _candidates(k: int) -> int:
    """How many points a screen leaves. With more to spare, fewer queries go unproven."""
    return 2 * k + 2


class _Points(NamedTuple):
    """For "cosine", `inverse` has two factors of one over each norm.

    They are stored, so that a direction always has the same bits. A GPU's division and root are not
    correctly rounded, and may differ from one of XLA's kernels to the next.
    """

    rows: Array
    inverse: tuple[Array, Array] | None


class _Problem(NamedTuple):
    """One matrix of queries and one of points. With a `scale`, each query's offsets are scaled."""

    search: Search
    plan: Plan
    x: Array
    points: _Points
    pairs: Filter
    scale: Array | None

    def solve(self) -> Sequence[Array]:
        """The distances and indices of each query's best points."""
        count, k = self.x.shape[0], self.search.k
        if not self._can_screen(k):
            return blocks.solve_all(self._plain, count, self._block_queries(k))
        *found, proven = self.screened()
        plain = self.in_smaller_blocks()._plain
        return blocks.solve_again(plain, found, ~proven, self.plan.retried)

    def screened(self) -> Sequence[Array]:
        """Also says for each query whether no other point can be as near as its last one."""
        (count, features), kept = self.x.shape, _candidates(self.search.k)
        screening = functools.partial(self._screen, centre_of(self.x))
        candidates, others = blocks.solve_all(screening, count, self._block_queries(kept))
        copies = 2 if self.plan.accelerator else 4  # XLA holds this many of the candidates' rows.
        verifying = functools.partial(self._verify, candidates, others)
        return blocks.solve_all(verifying, count, self.plan.length(copies * kept * features))

    def in_smaller_blocks(self) -> "_Problem":
        """A second try seldom runs, but its memory is always set aside."""
        return self._replace(plan=self.plan.shared_by(4))

    def _can_screen(self, k: int) -> bool:
        search = self.search
        return (
            search.exact
            and search.metric in ("squared_l2", "l2", "cosine")
            and self.scale is None
            and is_static(self.x, self.points.rows)
            and self.x.shape[0] >= SCREENED_QUERIES
            and self.x.shape[1] >= SCREENED_FEATURES
            and self.points.rows.shape[0] >= POINTS_PER_CANDIDATE * _candidates(k)
        )

    def _block_queries(self, k: int) -> int:
        count = self.x.shape[0]
        count = min(count, self.plan.queries) if isinstance(count, int) else count
        size = self.plan.block_points(count, self.points.rows.shape, k)
        return self.plan.length(jax.core.max_dim(size, 2 * self.x.shape[1]))

    def _best(self, measure: Callable[[_Points], Array], queries: Array, k: int) -> Sequence[Array]:
        size = self.plan.block_points(queries.shape[0], self.points.rows.shape, k)
        return blocks.best_in_blocks(measure, queries, self.points, self.pairs, k, size)

    def _plain(self, queries: Array) -> Sequence[Array]:
        if self.scale is None:
            form = self._distances
        else:
            form = functools.partial(scaled_squares, scale=take(self.scale, queries))
        measure = self._measure(lambda x: functools.partial(form, x), take(self.x, queries))
        return self._best(measure, queries, self.search.k)

    def _screen(self, centre: Array, queries: Array) -> Sequence[Array]:
        """The points with the least bounds, and a bound for all the others."""
        bound = lambda x: lower_bounds(x, centre, narrow_products=self.plan.accelerator)
        measure = self._measure(bound, take(self.x, queries), root=False)
        bounds, candidates = self._best(measure, queries, _candidates(self.search.k))
        return candidates, bounds[:, -1]

    def _verify(self, candidates: Array, others: Array, queries: Array) -> Sequence[Array]:
        x, candidates, others = take((self.x, candidates, others), queries)
        k = self.search.k
        rows = take(self.points, candidates)
        form = lambda x: functools.partial(self._distances, x, few=True)
        distances = jax.vmap(lambda x, rows: self._measure(form, x)(rows))(x[:, None], rows)
        distances = jnp.where(candidates < 0, np.inf, distances[:, 0])
        _, distances, indices = lax.sort([candidates < 0, distances, candidates], 1, num_keys=3)
        others = jnp.sqrt(jnp.maximum(others, 0)) if self.search.metric == "l2" else others
        proven = others > distances[:, k - 1]
        # An infinite query is no distance from some infinite points, which a bound cannot tell.
        proven |= (candidates[:, -1] < 0) & jnp.isfinite(x).all(1)
        proven |= jnp.isnan(x).any(1)
        return distances[:, :k], indices[:, :k], proven

    def _distances(self, x: Array, block: Array, few: bool = False) -> Array:
        """Squared distances, or those of "l1"."""
        metric = "l1" if self.search.metric == "l1" else "squared_l2"
        if not self.search.exact:
            return matmul_distances(x, block, metric)
        # A sum in a fixed order has the same bits with and without a screen, and so for any `k`.
        if not self._can_screen(1):
            return exact_distances(x, block, metric=metric)
        if self.plan.accelerator:
            return squares_by_runs(x, block, at_once=few)
        return sums_in_order(x, block, metric)

    def _measure(
        self, form: Callable[[Array], Callable[[Array], Array]], x: Array, root: bool = True
    ) -> Callable[[_Points], Array]:
        """Maps points to what the search ranks by. `form(x)` maps them to a sum of differences."""
        search = self.search
        if search.metric == "inner_product":
            return lambda points: -matmul(x, floats.convert(points.rows, x.dtype).T)
        # A query that the form cannot measure is equally far from everything.
        measurable = (~jnp.isnan(x) if search.exact else jnp.isfinite(x)).all(1, keepdims=True)
        sums_for, own = form(jnp.where(measurable, x, 0)), jnp.where(measurable, 0, np.inf)

        def measure(points: _Points) -> Array:
            block, extra = floats.convert(points.rows, x.dtype), own
            if points.inverse is not None:
                # Fused with the subtraction, a direction might or might not be rounded.
                block, zeros = stored(_directions(block, *points.inverse))
                extra += zeros[None]
            distances = sums_for(block) + extra
            # Two squares can have the same root, and must then tie.
            rooted = root and search.metric == "l2" and self.scale is None
            return jnp.sqrt(distances) if rooted else distances

        return measure


def _directions(points: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Unit vectors, and what makes a zero one as far from any other as an orthogonal one is."""
    is_zero = (second == 0).astype(points.dtype)
    return floats.times(points, first[:, None], second[:, None]), is_zero


def _sorted(
    search: Search, x: Array, points: Array, indices: Array, scanned: Array | None, slots: Any
) -> list[Array]:
    """The chosen points by exact distance, and what a second search needs to know of them.

    That is the last one's scale, how many are finite, and which places are above the range.
    """

    def measure(indices: Array) -> list[Array]:
        rows, axes = floats.convert(take(points, indices), x.dtype), (1,)
        if search.metric == "inner_product":
            return [-(x * rows).sum(1)]
        if search.metric == "l1":
            return [sums.total_abs(x - rows, axes, x.dtype)]
        if search.metric == "cosine":
            units, extra = _directions(rows, *norm_of(rows, None, axes).inverse())
            return [sums.total_squares(x, units, axes, x.dtype) + extra]
        norm = norm_of(x, rows, axes)
        value = norm.value()
        if search.metric == "squared_l2":  # Below the range, a plain sum loses its smaller terms.
            squares = sums.total_squares(x, rows, axes, x.dtype)
            value = jnp.where(norm.scale > 1, floats.times(value, value), squares)
        return [value, norm.root, jnp.where(norm.root == 0, np.inf, norm.scale)]

    measured = lax.map(measure, indices.T, batch_size=min(slots, search.k))
    distances, *norms = (jnp.where(indices < 0, np.inf, part.T) for part in measured)
    if search.exact and scanned is not None:
        # A second measurement rounds differently, and could swap two points that nearly tie.
        in_range = norms[1] == 1 if norms else abs(scanned) < jnp.finfo(x.dtype).max
        distances = jnp.where(in_range & jnp.isfinite(distances), scanned, distances)
    keys, scale, finite = [indices < 0, distances], jnp.ones_like(distances[:, 0]), indices >= 0
    huge = jnp.zeros_like(finite)
    if norms:
        roots, scales = norms
        finite = jnp.isfinite(roots)
        below_huge = (finite & (scales >= 1)).sum(1, np.int32, keepdims=True)
        huge = lax.broadcasted_iota(np.int32, indices.shape, 1) >= below_huge
        scale = jnp.where(jnp.isfinite(x).all(1) & (scales < np.inf).any(1), scales.min(1), 1)
        # Distances that left the range tie, so their scaled roots decide.
        keys.append(jnp.where(scales == 1, 0, roots))
    if search.k > 1:
        _, distances, *_, indices = lax.sort([*keys, indices], 1, num_keys=len(keys) + 1)
    return [indices, distances, scale, finite.sum(1, np.int32), huge]
