"""The indices and distances of each query's `k` nearest points, nearest first.

Queries are wide and `(*batch, ..., d)`, points are `(*batch, m, d)`, and the arrays of a `Filter`
follow them. Any axis of the batch may have size 1. A metric is one of
pairwise_kernels.py, or "cosine", which here is the squared distance to a point's direction, or
"inner_product", which here is the negative. A place that no point takes has index -1 and an
infinite distance. A query that holds NaN gets the first usable points, at NaN.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import power_of_two
from jaxnorms._core.routes import Backend, Call, Form, Route, on_cpu
from jaxnorms._core.sums import Term
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search.arguments import BYTES, Filter, Search, in_use
from jaxnorms._search.blocks import ACCELERATOR_PLAN, CPU_PLAN, Plan
from jaxnorms._search.group_search import search_by_groups
from jaxnorms._search.pairwise_kernels import native_term
from jaxnorms._search.splits import Spec, Split
from jaxnorms._search.xla_search import SCREENED_FEATURES, search_in_blocks
from jaxnorms._triton import calls as triton_calls

# A small search among up to this many points is spelled out.
HANDFUL_POINTS = 32

# With fewer queries or points, the tiles of a search by groups would be mostly padding.
GROUPED_POINTS = 128


def _reference(
    x: Array, points: Array, *arrays: Array, search: Search, batch: tuple[int, ...]
) -> list[Array]:
    """Measures every pair, and sorts. It has the arguments that `_on_matrices` gives."""
    pairs, has_nan = Filter(*arrays), jnp.isnan(x).any(-1, keepdims=True)
    x = jnp.where(has_nan, 0, x)[..., None, :]
    points = floats.convert(points, x.dtype)[..., None, :, :]
    axes, ties = (x.ndim - 1,), None
    if search.metric == "inner_product":
        distances = -(x * points).sum(-1)
    elif search.metric == "l1":
        distances = abs(x - points).sum(-1)
    elif search.metric == "cosine":
        norms = norm_of(points, None, axes)
        distances = jnp.square(x - norms.expand(axes).direction(points)).sum(-1)
        distances += (norms.root == 0).astype(x.dtype)
    else:
        norm = norm_of(x, points, axes)
        distances = norm.value() if search.metric == "l2" else jnp.square(norm.value())
        # This orders distances that left the range.
        ties = jnp.where(norm.scale == 1, 0, norm.root)
    usable = ~jnp.isnan(distances) & (pairs.where if in_use(pairs.where) else True)
    if in_use(pairs.point_labels):
        usable &= pairs.query_labels != pairs.point_labels
    shape = *batch, *distances.shape[-2:]
    keys = [~usable, *(jnp.where(has_nan, 0, v) for v in jax.tree.leaves((distances, ties)))]
    keys = [jnp.broadcast_to(key, shape) for key in keys]
    keys.append(lax.broadcasted_iota(np.int32, shape, len(shape) - 1))
    unusable, distances, *_, indices = lax.sort(keys, num_keys=len(keys))

    def first_k(v: Array, empty: float) -> Array:
        edges = [(0, 0, 0)] * (v.ndim - 1) + [(0, search.k - v.shape[-1], 0)]
        return lax.pad(jnp.where(unusable, empty, v), jnp.asarray(empty, v.dtype), edges)

    return [first_k(indices, -1), first_k(jnp.where(has_nan, np.nan, distances), np.inf)]


def _products_in_range(x: Array, points: Array, *pairs: Array, search: Search) -> list[Array]:
    """Scaling a query by a power of two changes no order, and rounds nothing.

    At its `safe` scale no sum of its products can overflow, even on the way. But scaling down may
    flush its small features, or the small products. Such a query is searched again as it is.
    """
    info, top = jnp.finfo(x.dtype), sums.largest(x, (x.ndim - 1,))[..., None]
    features = jnp.asarray(jax.core.max_dim(x.shape[-1], 1), x.dtype)
    # One factor might not fit the dtype, so the scale is the square of this one.
    safe = lax.rsqrt(jnp.maximum(top, info.tiny)) * lax.rsqrt(2 * features)
    safe = jnp.where(jnp.isfinite(top), floats.power_of_two_below(safe), 1)

    def search_at(root: Array) -> Sequence[Array]:
        return find(
            floats.times(x, root, root), points, *pairs, search=search._replace(scaled=True)
        )

    indices, scaled = search_at(safe)
    first = [indices, floats.times(scaled, 1 / safe, 1 / safe)]
    flushed = (x != 0) & (abs(floats.times(x, safe, safe)) < info.tiny)
    small = abs(scaled) < power_of_two(-100, x.dtype)
    doubtful = (safe < 1) & (flushed.any(-1, keepdims=True) | small.any(-1, keepdims=True))

    def mended() -> list[Array]:
        second = search_at(jnp.ones_like(safe))
        # The second search passes over a point whose sum overflows on the way, or misplaces it.
        huge = (abs(first[1]) > power_of_two(100, x.dtype)) & (indices != second[0])
        overflowed = (huge | (~jnp.isfinite(second[1]) & (indices >= 0))).any(-1, keepdims=True)
        changed = doubtful & ~overflowed
        return [jnp.where(changed, new, old) for new, old in zip(second, first, strict=True)]

    return lax.cond(doubtful.any(), mended, lambda: first)


def _types(x: Array, points: Array, *pairs: Array, search: Search) -> list[Array]:
    sets = lax.expand_dims(points.astype(x.dtype).sum((-2, -1)), range(points.ndim - 2, x.ndim - 1))
    one = sum((v.any().astype(x.dtype) for v in pairs), x.sum(-1) + sets)
    many = one[..., None] + jnp.zeros((1,) * one.ndim + (search.k,), x.dtype)
    return [many.astype(np.int32), many]


def _on_matrices(form: Form) -> Form:
    """Makes a route of `form`, which takes a batch of matrices, one of queries for one of points.

    For each, `where` has one row or one for each query, and `point_labels` has one row.
    """

    def route(x: Array, points: Array, *arrays: Array, search: Search) -> list[Array]:
        pairs = Filter(*arrays)

        def is_matrix(lead: int) -> bool:
            rows = lambda v: v.shape[lead:-1]
            shared = lambda v: all(size == 1 for size in rows(v))
            own_masks = rows(pairs.where) == rows(x)
            return shared(pairs.point_labels) and (shared(pairs.where) or own_masks)

        # The queries' leading axes join the batch until that holds, so no mask is broadcast.
        lead = next(filter(is_matrix, range(points.ndim - 2, x.ndim)))
        points = lax.expand_dims(points, range(points.ndim - 2, lead))
        batch = jnp.broadcast_shapes(x.shape[:lead], points.shape[:lead])
        labels = pairs.query_labels
        for_each_query = *labels.shape[:lead], *x.shape[lead:-1], labels.shape[-1]
        labels = jnp.broadcast_to(labels, for_each_query)
        matrix = lambda v: v.reshape(*v.shape[:lead], math.prod(v.shape[lead:-1]), v.shape[-1])
        matrices = map(matrix, pairs._replace(query_labels=labels))
        results = form(matrix(x), points, *matrices, search=search, batch=batch)
        return [v.reshape(*batch, *x.shape[lead:-1], search.k) for v in results]

    return route


def _with_batch_axis(x: Array, dim: int | None, axis: int) -> Array:
    return lax.expand_dims(x, [axis]) if dim is None else jnp.moveaxis(x, dim, axis)


def as_more_queries(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    """If the points are shared, makes the batch the queries' first axis."""
    if dims[1] is not None:
        return None
    x, points, *pairs = args
    axis = points.ndim - 2
    if dims[0] is None:
        other = next(i for i, dim in enumerate(dims) if dim is not None)
        x = vmaps.batch_in_front([x, args[other]], [None, dims[other]])[0]
    moved = (_with_batch_axis(v, dim, axis) for v, dim in zip(pairs, dims[2:], strict=True))
    return bind(jnp.moveaxis(x, dims[0] or 0, axis), points, *moved), axis


def _batch(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    moved = (_with_batch_axis(v, dim, 0) for v, dim in zip(args, dims, strict=True))
    return as_more_queries(bind, args, dims) or (bind(*moved), 0)


def _on_mesh(x: Any, points: Any, *pairs: Any, search: Search, **_: Any) -> Form | None:
    """Points that are split are searched where they lie, and each shard's best are gathered."""
    if _needs_scaling(search):
        return functools.partial(_products_in_range, search=search)
    if not (split := Split.of(x, points)):
        return None
    lead, names = points.ndim - 2, split.y[-2]
    batch = [a or b for a, b in zip(split.x[:lead], split.y[:lead], strict=True)]

    def local(x: Array, points: Array, *pairs: Array) -> Sequence[Array]:
        indices, distances = find(x, points, *pairs, search=search)
        if names is None:
            return indices, distances
        keys = [indices < 0, distances]
        if search.metric in ("l2", "squared_l2"):
            keys.append(_scaled_roots(x, points, indices))
        keys.append(jnp.where(indices < 0, -1, indices + lax.axis_index(names) * points.shape[-2]))
        keys = lax.all_gather(keys, names, axis=indices.ndim - 1, tiled=True, to="invarying")
        _, distances, *_, indices = lax.sort(keys, num_keys=len(keys))
        return indices[..., : search.k], distances[..., : search.k]

    def spec_of(array: Any) -> Spec:
        sizes = zip([*batch, *split.x[lead:-1], names], array.shape, strict=True)
        return tuple(axes if size > 1 else None for axes, size in sizes)

    operands = [split.x, split.y, *map(spec_of, pairs)]
    return split.map(local, operands, [(*batch, *split.x[lead:])] * 2)


def _scaled_roots(x: Array, points: Array, indices: Array) -> Array:
    """What orders the distances that tie because they left the range, and 0 for the others."""
    lead = points.ndim - 2

    def one(slot: Array) -> Array:
        flat = slot.reshape(*slot.shape[:lead], math.prod(slot.shape[lead:]), 1)
        rows = jnp.take_along_axis(points, flat, -2, mode="clip").reshape(*slot.shape, x.shape[-1])
        norm = norm_of(rows.astype(x.dtype), x, (x.ndim - 1,))
        return jnp.where(norm.scale == 1, 0, norm.root)

    return jnp.moveaxis(lax.map(one, jnp.moveaxis(indices, -1, 0)), 0, -1)


def _needs_scaling(search: Search) -> bool:
    return search.metric == "inner_product" and not search.scaled


def _in_blocks(plan: Plan) -> Form:
    return _on_matrices(functools.partial(search_in_blocks, plan=plan))


@_on_matrices
@jax.enable_x64(True)
def _spelled_out(
    x: Array, points: Array, *arrays: Array, search: Search, batch: tuple[int, ...]
) -> list[Array]:
    """Measures every pair in float64, and takes the least distance that is left, `k` times.

    A distance is rounded to the digits of float32, and keeps the range of float64. The bits that
    this frees hold its point's index, so that one integer orders both.
    """

    def over_features(term: Form, *operands: Array) -> Array:
        if x.shape[-1] > cpu_costs.UNROLLED_TERMS:
            return term(*operands).sum(-1)
        return sums.sum_unrolled(term, operands, (operands[0].ndim - 1,))

    pairs, has_nan = Filter(*arrays), jnp.isnan(over_features(abs, x))[..., None]
    queries = jnp.where(has_nan, 0, x).astype(np.float64)[..., None, :]
    term = Term.ABS if search.metric == "l1" else Term.SQUARE
    found = over_features(
        lambda a, b: term.of(a - b), queries, points.astype(np.float64)[..., None, :, :]
    )
    usable = ~jnp.isnan(found) & (pairs.where if in_use(pairs.where) else True)
    if in_use(pairs.point_labels):
        usable &= pairs.query_labels != pairs.point_labels
    found = jnp.where(has_nan, 0, jnp.sqrt(found) if search.metric == "l2" else found)

    bits, freed, empty = lax.bitcast_convert_type(found, np.int64), (1 << 29) - 1, (1 << 63) - 1
    rounded = (bits + freed // 2 + (bits >> 29 & 1)) & ~freed
    keys = jnp.where(
        usable, rounded | lax.broadcasted_iota(np.int64, bits.shape, x.ndim - 1), empty
    )
    best = [keys.min(-1, keepdims=True)]
    for _ in range(1, min(search.k, keys.shape[-1])):
        best.append(jnp.where(keys > best[-1], keys, empty).min(-1, keepdims=True))
    padding = jnp.full((*keys.shape[:-1], search.k - len(best)), empty)
    keys = jnp.broadcast_to(jnp.concatenate([*best, padding], -1), (*batch, x.shape[-2], search.k))
    distances = jnp.where(has_nan, np.nan, lax.bitcast_convert_type(keys & ~freed, np.float64))
    return [
        jnp.where(keys == empty, -1, keys & freed).astype(np.int32),
        jnp.where(keys == empty, np.inf, distances).astype(x.dtype),
    ]


@_on_matrices
def _native(
    x: Array, points: Array, where: Array, *labels: Array, search: Search, batch: tuple[int, ...]
) -> list[Array]:
    types = [jax.ShapeDtypeStruct((*batch, x.shape[-2], search.k), t) for t in (np.int32, x.dtype)]
    operands = x, points, where, *(v.astype(np.int64) for v in labels)
    options = {"root": search.metric == "l2", "unit": search.metric == "cosine"}
    return calls.call("nearest", types, operands, term=native_term(search.metric), **options)


# Routes round differently. If `k` chose one, the best two might not start with the best.


def _is_unscaled(call: Call, *_: Any, search: Search) -> bool:
    return _needs_scaling(search)


def _is_scaled(call: Call, *_: Any, search: Search) -> bool:
    return not _needs_scaling(search)


def _fits_float64(call: Call, x: Any, points: Any, *_: Any, search: Search) -> bool:
    usable = is_static(x, points) and x.dtype == np.float32 and x.size > 0 and points.size > 0
    return usable and search.metric in ("squared_l2", "l2", "l1")


def _is_handful(call: Call, x: Any, points: Any, *_: Any, search: Search) -> bool:
    """Whether a search is too small to pay for a native call or for a sort, as in a simulation."""
    count, lead = points.shape[-2], points.ndim - 2
    sets = math.prod(np.broadcast_shapes(x.shape[:lead], points.shape[:lead]))
    small = sets * math.prod(x.shape[lead:]) * count < cpu_costs.CALL_OPERATIONS
    return small and count <= HANDFUL_POINTS


def _fits_native(call: Call, x: Any, points: Any, *_: Any, search: Search) -> bool:
    """The native search is exact, and faster than one by a matrix product."""
    return points.dtype in calls.DTYPES | BYTES and not _needs_scaling(search)


def _fits_groups(call: Call, x: Any, points: Any, *_: Any, search: Search) -> bool:
    few = x.shape[-1] < SCREENED_FEATURES and points.size > 0 and triton_calls.takes(x)
    return few and search.exact and search.metric in ("squared_l2", "l2")


def _groups_pay(call: Call, x: Any, points: Any, *_: Any, search: Search) -> bool:
    queries = math.prod(x.shape[points.ndim - 2 : -1])
    return min(queries, points.shape[-2]) >= GROUPED_POINTS


find: Kernel = Kernel(
    "nearest",
    _on_matrices(_reference),
    _types,
    _batch,
    on_mesh=_on_mesh,
    mixes=lambda x, points, *_, **__: points[-2:],
    routes=[
        Route("scaled_products", _products_in_range, can=_is_unscaled),
        Route("spelled_out", _spelled_out, Backend.CPU, _fits_float64, _is_handful),
        Route("native", _native, Backend.NATIVE, _fits_native),
        Route(
            "by_groups", _on_matrices(search_by_groups), Backend.TRITON, _fits_groups, _groups_pay
        ),
        Route("cached_blocks", _in_blocks(CPU_PLAN), can=_is_scaled, should=on_cpu),
        Route("large_blocks", _in_blocks(ACCELERATOR_PLAN), can=_is_scaled),
    ],
)
