"""The `k` nearest points of each query, without all the distances at once.

Queries are wide and `(*batch, ..., d)`, points are `(*batch, m, d)`, and their mask is
`(*batch, m)`, or `(*batch, 0)` for none. Any axis of the batch may have size 1. A metric is one of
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

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Call, Form, Kernel
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._search.blocks import Search, search_in_blocks
from jaxnorms._search.pairwise_kernels import native_term
from jaxnorms._search.splits import Split


def find(search: Search, x: Array, points: Array, mask: Array) -> list[Array]:
    """The indices and distances, nearest first. They have no derivative."""
    return kernel.bind(x, points, mask, search=search)


def _products_in_range(x: Array, points: Array, mask: Array, *, search: Search) -> list[Array]:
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
        indices, found = find(
            search._replace(scaled=True), floats.times(x, root, root), points, mask
        )
        return [indices, floats.times(found, 1 / root, 1 / root)]

    first = search_at(jnp.maximum(safe, 1))
    overflowed = (safe < 1) & ~jnp.isfinite(first[1]).all(-1, keepdims=True)

    def mended() -> list[Array]:
        # Only a query with a place that could change takes the second result.
        second = search_at(safe)
        changed = overflowed & (~jnp.isfinite(first[1]) & (second[0] >= 0)).any(-1, keepdims=True)
        return [jnp.where(changed, new, old) for new, old in zip(second, first, strict=True)]

    return lax.cond(overflowed.any(), mended, lambda: first)


def _types(x: Array, points: Array, mask: Array, *, search: Search) -> list[Array]:
    lead = points.ndim - 2
    others = (points.sum((-2, -1)).astype(x.dtype), mask.any(-1).astype(x.dtype))
    one = sum((lax.expand_dims(v, range(lead, x.ndim - 1)) for v in others), x.sum(-1))
    many = one[..., None] + jnp.zeros((1,) * one.ndim + (search.k,), x.dtype)
    return [many.astype(np.int32), many]


def _on_matrices(form: Form) -> Form:
    """Makes a route of `form`, which takes one matrix of queries for each matrix of points."""

    def route(x: Array, points: Array, mask: Array, *, search: Search) -> list[Array]:
        lead = points.ndim - 2
        batch = jnp.broadcast_shapes(*(v.shape[:lead] for v in (x, points, mask)))
        matrices = x.reshape(*x.shape[:lead], math.prod(x.shape[lead:-1]), x.shape[-1])
        results = form(matrices, points, mask, search=search, batch=batch)
        return [v.reshape(*batch, *x.shape[lead:-1], search.k) for v in results]

    return route


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, search: Search
) -> tuple[list[Array], list[int]]:
    x, points, mask = args
    if (
        dims[0] is not None and dims[1] is None and dims[2] is None
    ):  # The batch is only more queries.
        dim = points.ndim - 2
        return find(search, jnp.moveaxis(x, dims[0], dim), points, mask), [dim, dim]
    moved = (
        v[None] if d is None else jnp.moveaxis(v, d, 0) for v, d in zip(args, dims, strict=True)
    )
    return find(search, *moved), [0, 0]


def _on_mesh(x: Any, points: Any, mask: Any, *, search: Search) -> Form | None:
    """Points that are split are searched where they lie, and each shard's best are gathered."""
    if _needs_scaling(search):
        return functools.partial(_products_in_range, search=search)
    split = Split.of(x, points)
    if not split or any(n not in (1, m) for n, m in zip(mask.shape[:-1], x.shape, strict=False)):
        return None
    lead, names = points.ndim - 2, split.y[-2]
    batch = [a or b for a, b in zip(split.x[:lead], split.y[:lead], strict=True)]

    def local(x: Array, points: Array, mask: Array) -> Sequence[Array]:
        indices, distances = kernel.bind(x, points, mask, search=search)
        if names is None:
            return indices, distances
        keys = [indices < 0, distances]
        if search.metric in ("l2", "squared_l2"):
            keys.append(_scaled_roots(x, points, indices))
        keys.append(jnp.where(indices < 0, -1, indices + lax.axis_index(names) * points.shape[-2]))
        keys = lax.all_gather(keys, names, axis=indices.ndim - 1, tiled=True, to="invarying")
        _, distances, *_, indices = lax.sort(keys, num_keys=len(keys))
        return indices[..., : search.k], distances[..., : search.k]

    sizes = zip([*batch, names], mask.shape, strict=True)
    of_mask = tuple(axes if size > 1 else None for axes, size in sizes)
    return split.map(local, [split.x, split.y, of_mask], [(*batch, *split.x[lead:])] * 2)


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


def _reference(x: Array, points: Array, mask: Array, *, search: Search) -> Sequence[Array]:
    form = _products_in_range if _needs_scaling(search) else _on_matrices(search_in_blocks)
    return form(x, points, mask, search=search)


def _cpu_route(call: Call, x: Any, points: Any, mask: Any, *, search: Search) -> str:
    """The native search is exact, and no slower than one by a matrix product.

    Routes round differently. If `k` chose one, the best two might not start with the best.
    """
    native = call.native and points.dtype in calls.DTYPES and not _needs_scaling(search)
    return "native" if native else "reference"


kernel = Kernel(
    "nearest",
    _reference,
    _types,
    _batch,
    on_mesh=_on_mesh,
    mixes=lambda x, points, mask, search: points[-2:],
    cpu=_cpu_route,
)


@kernel.route("native")
@_on_matrices
def _native(x: Array, *rest: Array, search: Search, batch: tuple[int, ...]) -> list[Array]:
    types = [jax.ShapeDtypeStruct((*batch, x.shape[-2], search.k), t) for t in (np.int32, x.dtype)]
    root, unit = search.metric == "l2", search.metric == "cosine"
    return calls.call(
        "nearest", types, x, *rest, term=native_term(search.metric), root=root, unit=unit
    )
