"""The gradient of a table from that of its bags: whole, or merged into the rows that are hit.

Ids and their wide, real weights are `(..., L)`, and values are `(..., *row)`. An id outside the
table is padding, and its weight must be finite. The gradient of a lookup has no weights, and its
ids have no axis `L`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes
from jaxnorms._core.axes import BatchAxes, is_static
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Call, Form, Kernel, batch_in_front
from jaxnorms._native import calls
from jaxnorms._rows.merge import sorted_ids
from jaxnorms._sparse import bag_kernels as bags
from jaxnorms._sparse import row_sums


def table_gradient(like: Array, ids: Array, values: Array, weights: Array, dtype: Any) -> Array:
    """A table like `like`, to which each id adds its weight times its bag's values.

    The sums are wide, and are rounded to `dtype` once.
    """
    operands = ids, values, weights
    if _outweighs(like, operands):
        operands = jax.tree.map(meshes.replicate, operands)  # Else XLA would sum whole tables.
    return backward_kernel.bind(lax.stop_gradient(like), *operands, dtype=np.dtype(dtype))[0]


@functools.partial(inline_jit, static_argnums=(3, 4))
def merge_bags(ids: Array, values: Array, weights: Array, height: int, size: int) -> list[Array]:
    """The rows of `table_gradient` that are hit, as `merge_rows` gives them."""
    flat = (lax.collapse(x, 0, ids.ndim - 1) for x in (ids, values, weights))
    merge = functools.partial(merge_kernel.bind, height=height, size=size)
    return meshes.on_each_device(merge, *meshes.vary_together(list(flat)))


def _outweighs(table: Any, operands: Sequence[Any]) -> bool:
    return is_static(table, *operands) and table.size > sum(x.size for x in operands)


def _as_bags(ids: Array, values: Array, weights: Array | None = None) -> tuple[Array, Array, Array]:
    """Takes each id of a lookup for a bag of its own."""
    if weights is None:
        ids, weights = (
            ids[..., None],
            jnp.ones_like(ids[..., None], floats.wide_dtype(values.dtype)),
        )
    return ids, values, weights


def _summed_by(add: row_sums.Add, at_least: Any = np.float32) -> Form:
    """Makes a route that adds to a whole table of wide sums."""

    def route(like: Array, *operands: Array, dtype: Any) -> list[Array]:
        ids, values, weights = _as_bags(*operands)
        zeros = floats.widen(
            jnp.zeros_like(like, dtype), floats.wide_dtype(weights.dtype, at_least)
        )
        return [meshes.auto_sharded(add, zeros)(zeros, ids, values, weights).astype(dtype)]

    return route


def _in_chunks(like: Array, *operands: Array, dtype: Any) -> list[Array]:
    return [row_sums.rounded_in_chunks(jnp.zeros_like(like, dtype), *_as_bags(*operands))]


def _merge(ids: Array, values: Array, weights: Array, *, height: int, size: int) -> list[Array]:
    if ids.ndim > 2:
        return jax.vmap(functools.partial(_merge, height=height, size=size))(ids, values, weights)
    ordered, order = sorted_ids(ids, height)
    starts = ordered != jnp.concatenate([ordered[:1], ordered[:-1]])
    runs = jnp.where(ordered < height, jnp.cumsum(starts, dtype=np.int32), -1)
    rows = jnp.full_like(ordered, height, shape=size).at[runs].min(ordered, **row_sums.SKIP_PADDING)
    slots = jnp.zeros_like(runs).at[order].set(runs, unique_indices=True).reshape(ids.shape)
    like = floats.widen(jnp.zeros_like(values, shape=(size, *values.shape[1:])), weights.dtype)
    sums = table_gradient(like, slots, values, weights, like.dtype)
    return [rows, floats.nan_unless(runs.max(initial=0) < size, sums)]


def _batch_backward(args: Sequence[Array], dims: BatchAxes, *, dtype: Any) -> Any:
    like, ids, *others = batch_in_front(args, dims)
    if not (stacked := bags.stacked(like, ids)):
        return None
    return [backward_kernel.bind(*stacked, *others, dtype=dtype)[0].reshape(like.shape)], [0]


def _batch_merge(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
    return merge_kernel.bind(*batch_in_front(args, dims), **params), [0, 0]


def _cpu_route(call: Call, like: Any, ids: Any, values: Any, *weights: Any, **_: Any) -> str:
    """A CPU sorts slowly, so XLA keeps a row from drifting there by adding in float64.

    That would cost too much for a table that is far taller than its list of ids.
    """
    cannot_drift = is_static(ids) and ids.size <= row_sums.SAFE_ADDITIONS
    # For a 16-bit table, XLA would fill one of float32 and then round all of it.
    rounds_much = like.dtype.itemsize < 4 and not cpu_costs.is_tiny([like])
    if cannot_drift and bags.reads_few_rows(like, ids) and not rounds_much:
        return "reference"
    if bags.is_native(call, ids, values, *weights):
        return "native"
    is_tall = is_static(like, ids) and like.shape[0] > 8 * ids.size
    return "in_blocks_by_slot" if cannot_drift or is_tall else "float64"


def _accelerator_route(call: Call, like: Any, ids: Any, *others: Any, dtype: Any) -> str:
    """Chunks need no atomic additions, so replicas agree, and no float32 copy of a large table."""
    if not (is_static(like, ids) and ids.size):
        return "in_blocks_by_slot"
    spares_a_copy = dtype.itemsize < 4 and like.shape[0] > row_sums.chunk_length(like, ids)
    return "in_chunks" if call.replicated or spares_a_copy else "in_blocks"


def _on_mesh(like: Any, ids: Any, *others: Any, dtype: Any) -> Form | None:
    """Of a table and the ids that outweigh it, it is cheaper to move the table.

    Every device sums its own share of the ids, so no two compute the same sums.
    """
    mesh = max((x.sharding.mesh for x in (like, ids, *others)), key=lambda mesh: mesh.size)
    is_uniform = mesh.size > 1 and (mesh.are_all_axes_auto or mesh.are_all_axes_explicit)
    if not is_uniform or _outweighs(like, [ids, *others]) or ids.ndim < len(others):
        return None
    wide, names = floats.widen(jnp.zeros((), dtype)).dtype, mesh.axis_names

    def local(*shards: Array) -> Array:
        zeros = meshes.vary_along(jnp.zeros(like.shape, wide), frozenset(names))
        return lax.psum(backward_kernel.bind(zeros, *shards, dtype=wide)[0], names)

    def share(x: Array, fill: int) -> Array:
        if missing := -len(x) % mesh.size:
            edges = [(0, missing)] + [(0, 0)] * (x.ndim - 1)
            x = jnp.pad(meshes.unshard(x, 0), edges, constant_values=fill)
        return jax.reshard(x, jax.NamedSharding(mesh, jax.P(names))) if mesh.explicit_axes else x

    def form(like: Array, ids: Array, *others: Array) -> list[Array]:
        shares = share(ids, -1), *(share(x, 0) for x in others)
        sums = meshes.shard_map(local, mesh, [jax.P(names)] * len(shares), jax.P())(*shares)
        return [meshes.placed_like(sums.astype(dtype), like)]

    return form


def _merge_cpu_route(call: Call, ids: Any, values: Any, weights: Any, **_: Any) -> str:
    return "native" if bags.is_native(call, ids, values, weights) else "reference"


merge_kernel = Kernel("bag_merge", _merge, batch=_batch_merge, cpu=_merge_cpu_route)
backward_kernel = Kernel(
    "bag_backward",
    _summed_by(row_sums.add),
    types=lambda like, *_, dtype: [like.astype(dtype)],
    batch=_batch_backward,
    linear=True,
    on_mesh=_on_mesh,
    cpu=_cpu_route,
    accelerator=_accelerator_route,
    routes={
        "float64": jax.enable_x64(True)(_summed_by(row_sums.add_by_slot, np.float64)),
        "in_blocks": _summed_by(row_sums.add_in_blocks),
        "in_blocks_by_slot": _summed_by(
            functools.partial(row_sums.add_in_blocks, by=row_sums.add_by_slot)
        ),
        "in_chunks": _in_chunks,
    },
)


@backward_kernel.route("native")
def _native(like: Array, ids: Array, values: Array, *weights: Array, dtype: Any) -> list[Array]:
    """The handler can round its sums only to the dtype of the values."""
    own = dtype if dtype == values.dtype else floats.wide_dtype(values.dtype)
    sums = jax.ShapeDtypeStruct(like.shape, own)
    return [calls.call("bag_backward", [sums], ids, values, *weights)[0].astype(dtype)]


@merge_kernel.route("native")
def _native_merge(
    ids: Array, values: Array, weights: Array, *, height: int, size: int
) -> list[Array]:
    rows = jax.ShapeDtypeStruct((*ids.shape[:-2], size), ids.dtype)
    sums = jax.ShapeDtypeStruct(rows.shape + values.shape[ids.ndim - 1 :], weights.dtype)
    return calls.call("merge", [rows, sums], ids, values, weights, height=np.int64(height))
