"""The gradient of a table: sums of weighted values for its rows, which do not drift.

Ids and their wide, real weights are `(..., L)`, and values are `(..., *row)`. An id outside the
table is padding, and its weight must be finite. With no weights, as for a lookup, the ids have no
axis `L`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.routes import Backend, Call, Form, Route, on_accelerator
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._rows.runs import (
    SKIP_PADDING,
    distinct_ids,
    numbered_runs,
    run_sums,
    sorted_ids,
    with_own_padding,
)

# Maps a total, ids, values and weights to the new total.
_Add = Callable[[Array, Array, Array, Array], Array]

# A scatter adds one by one. A million such additions in float32 drift by 1%, and this many by
# 1.5e-5 at most.
SAFE_ADDITIONS = 256
# A chunk's terms, and their sums, each take 32 MiB, which is enough to keep a GPU busy.
CHUNK_VALUES = 2**23


def per_row(weights: Array, rank: int, dtype: Any) -> Array:
    """`weights`, ready to multiply rows of this dtype in an array of this rank."""
    dtype = np.result_type(weights.dtype, 1j) if floats.is_complex(dtype) else weights.dtype
    return lax.expand_dims(weights, range(weights.ndim, rank)).astype(dtype)


def row_terms(values: Array, weights: Array) -> Array:
    """What each id adds to its row, of shape `(..., L, *row)`."""
    values = jnp.expand_dims(values, weights.ndim - 1)
    return floats.widen(values, weights.dtype) * per_row(weights, values.ndim, values.dtype)


def bag_slots(*arrays: Array) -> list[Array]:
    """Splits bags into bags of one slot, for a loop."""
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in arrays]


def _add(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    return total.at[ids].add(row_terms(values, weights).astype(total.dtype), **SKIP_PADDING)


def _add_by_slot(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    """A variant of `_add` for bags, for which XLA would materialise one row for every id."""
    step = lambda total, slot: (_add(total, slot[0], values, slot[1]), None)
    return lax.scan(step, total, bag_slots(ids, weights))[0]


def _add_in_blocks(
    total: Array, ids: Array, values: Array, weights: Array, by: _Add = _add
) -> Array:
    """As `_add`, but a row that is hit often does not drift.

    The sorted ids are cut into blocks. Those that hold one id alone are summed apart, which leaves
    each row less than two blocks to take one by one.
    """
    if is_static(ids) and ids.size <= SAFE_ADDITIONS:
        return by(total, ids, values, weights)
    height, length = total.shape[0], SAFE_ADDITIONS // 2
    ordered, order = sorted_ids(ids, height)
    starts = lax.iota(np.int32, ids.size // length + 1) * length
    first, last = (
        ordered.at[starts + offset].get(mode="fill", fill_value=-1) for offset in (0, length - 1)
    )
    owners = jnp.where(first == last, first, -1)

    # Only these integers are put back in the caller's order, so the values stay where they lie.
    blocks = lax.iota(np.int32, ids.size) // length
    blocks = jnp.where(owners[blocks] >= 0, blocks, -1)
    blocks = jnp.zeros_like(blocks).at[order].set(blocks, unique_indices=True).reshape(ids.shape)

    total = by(total, jnp.where(blocks < 0, ids, -1), values, weights)
    sums = jnp.zeros_like(total, shape=owners.shape + total.shape[1:])
    sums = by(sums, jnp.where((ids >= 0) & (ids < height), blocks, -1), values, weights)
    return total.at[owners].add(_joined(sums, owners), **SKIP_PADDING)


def _joined(sums: Array, owners: Array) -> Array:
    """Joins the sums of neighbouring blocks of one row, since a row may own thousands."""
    places = lax.iota(np.int32, owners.size)
    leads = (owners != jnp.roll(owners, 1)) | (places % SAFE_ADDITIONS == 0)
    return jnp.zeros_like(sums).at[lax.cummax(jnp.where(leads, places, 0))].add(sums)


def _chunk_length(table: Any, ids: Any) -> int:
    """How many ids `_in_chunks` takes at a time."""
    most = max(1, CHUNK_VALUES // max(1, math.prod(table.shape[1:])))
    return math.ceil(ids.size / math.ceil(ids.size / most))


def _in_chunks(like: Array, *operands: Array, dtype: Any) -> Array:
    """A table like `like`, whose rows are summed in a fixed order, in float32 or wider.

    No wide table is held. The sorted ids are taken in chunks, each with sums for its own rows.
    """
    (height, *row), (ids, values, weights) = like.shape, _as_bags(*operands)
    length = _chunk_length(like, ids)
    ordered, order = sorted_ids(ids, height)
    values, weights = values.reshape(ids.size // ids.shape[-1], *row), weights.ravel()

    def step(carry: tuple[Array, ...], chunk: list[Array]) -> tuple[tuple[Array, ...], None]:
        (table, last_id, last_sum), (ordered, order) = carry, chunk
        runs = numbered_runs(ordered, height)
        rows, last = distinct_ids(ordered, runs, height, length), runs[-1]
        sums = run_sums(runs, order // ids.shape[-1], values, weights[order], size=length)
        # The last row of the chunk before may go on, and is then written again.
        sums = sums.at[0].add(jnp.where(ordered[0] == last_id, last_sum, 0))
        rows = with_own_padding(jnp.where(rows < height, rows, -1))
        table = table.at[rows].set(sums.astype(table.dtype), unique_indices=True, **SKIP_PADDING)
        return (table, ordered[-1], sums[last]), None

    chunks = [
        jnp.pad(x, (0, -ids.size % length), constant_values=fill).reshape(-1, length)
        for x, fill in ((ordered, height), (order, 0))
    ]
    no_sum = floats.widen(jnp.zeros(row, values.dtype), weights.dtype)
    start: tuple[Array, ...] = jnp.zeros_like(like, dtype), ordered[0], no_sum
    return lax.scan(step, start, chunks)[0][0]


def stacked(tables: Array, ids: Array) -> tuple[Array, Array] | None:
    """A batch of tables as one, and the batch's ids into it, if that can be done."""
    count = math.prod(tables.shape[:2])
    fits = isinstance(count, int) and count <= np.iinfo(ids.dtype).max
    if not fits or meshes.partitioning_mesh(tables, ids) is not None:
        return None
    height = tables.shape[1]
    starts = lax.broadcasted_iota(ids.dtype, ids.shape[:1] + (1,) * (ids.ndim - 1), 0) * height
    return lax.collapse(tables, 0, 2), jnp.where((ids >= 0) & (ids < height), ids + starts, -1)


def reads_few_rows(table: Any, ids: Any) -> bool:
    few = cpu_costs.CALL_OPERATIONS
    return is_static(table, ids) and ids.size * math.prod(table.shape[1:]) < few


def fits_native(call: Call, ids: Any, rows: Any, *weights: Any, **_: Any) -> bool:
    alike = all(cpu_costs.native_in_precision_of(x, [rows]) for x in weights)
    return rows.dtype in calls.DTYPES and alike and ids.size > 0


def table_gradient(like: Array, ids: Array, values: Array, weights: Array, dtype: Any) -> Array:
    """A table like `like`, to which each id adds its weight times its bag's values.

    The sums are wide, and are rounded to `dtype` once.
    """
    operands = ids, values, weights
    if _outweighs(like, operands):
        operands = jax.tree.map(meshes.replicate, operands)  # Else XLA would sum whole tables.
    return row_sums(lax.stop_gradient(like), *operands, dtype=np.dtype(dtype))


def _outweighs(table: Any, operands: Sequence[Any]) -> bool:
    return is_static(table, *operands) and table.size > sum(x.size for x in operands)


def _as_bags(ids: Array, values: Array, weights: Array | None = None) -> tuple[Array, Array, Array]:
    """Takes each id of a lookup for a bag of its own."""
    if weights is not None:
        return ids, values, weights
    return ids[..., None], values, jnp.ones_like(ids[..., None], floats.wide_dtype(values.dtype))


def _summed_by(add: _Add) -> Form:
    """Makes a route that adds to a whole table of wide sums."""

    def route(like: Array, *operands: Array, dtype: Any) -> Array:
        ids, values, weights = _as_bags(*operands)
        zeros = floats.widen(jnp.zeros_like(like, dtype), weights.dtype)
        return meshes.auto_sharded(add, zeros)(zeros, ids, values, weights).astype(dtype)

    return route


def _batch(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    like, ids, *others = vmaps.batch_in_front(args, dims)
    joined = stacked(like, ids)
    return joined and ([bind(*joined, *others)[0].reshape(like.shape)], 0)


def _layout(arrays: Any, *, dtype: Any, **_: Any) -> partitioning.Layout | None:
    """Each device sums its own bags. That pays if they outweigh the table, which then moves."""
    like, ids, *others, _sums = arrays
    if _outweighs(like, [ids, *others]) or ids.ndim < len(others):
        return None
    table: list[Any] = ["row", *(("feature", i) for i in range(1, like.ndim))]
    of_ids: list[Any] = [None if size == 1 else axis for axis, size in enumerate(ids.shape)]
    of_values = of_ids[: others[0].ndim - like.ndim + 1] + table[1:]

    def on_shards(splits: partitioning.Splits, _: Any, *shards: Array) -> list[Array]:
        wide = floats.widen(jnp.zeros((), dtype)).dtype
        kernel = row_sums if splits[partitioning.REPLICAS] else _of_own_ids
        own = kernel(jnp.zeros(shards[0].shape, wide), *shards[1:], dtype=wide)
        return [lax.psum(own, partitioning.names_along(splits, of_ids)).astype(dtype)]

    labels = [table, of_ids, of_values, *[of_ids] * (len(others) - 1), table]
    return partitioning.Layout(labels, ["row"], on_shards, saves_traffic=True)


def _native(like: Array, ids: Array, values: Array, *weights: Array, dtype: Any) -> Array:
    """The handler can round sums in float32 to 16 bits, and so needs no wide table."""
    wide = floats.wide_dtype(values.dtype)
    own = dtype if dtype in calls.DTYPES and floats.wide_dtype(dtype) == wide else wide
    sums = jax.ShapeDtypeStruct(like.shape, own)
    return calls.call("bag_backward", sums, ids, values, *weights).astype(dtype)


def _fits_native(call: Call, like: Any, *operands: Any, dtype: Any) -> bool:
    return fits_native(call, *operands)


def _needs_care(call: Call, like: Any, ids: Any, *_: Any, dtype: Any) -> bool:
    """On a CPU, a plain scatter serves ids that are too few to drift, or to pay for a call."""
    cannot_drift = is_static(ids) and ids.size <= SAFE_ADDITIONS
    # For a 16-bit table, XLA would fill one of float32 and then round all of it.
    rounds_much = like.dtype.itemsize < 4 and not cpu_costs.is_tiny([like])
    return not call.on_cpu or rounds_much or not (cannot_drift and reads_few_rows(like, ids))


def _has_ids(call: Call, like: Any, ids: Any, *_: Any, dtype: Any) -> bool:
    return is_static(like, ids) and ids.size > 0


def _chunks_pay(call: Call, like: Any, ids: Any, *_: Any, dtype: Any) -> bool:
    """Chunks need no atomic additions, so replicas agree, and no float32 copy of a large table."""
    spares_a_copy = dtype.itemsize < 4 and like.shape[0] > _chunk_length(like, ids)
    return not call.on_cpu and (call.replicated or spares_a_copy)


_by_slot = _summed_by(functools.partial(_add_in_blocks, by=_add_by_slot))
row_sums = Kernel(
    "bag_backward",
    _summed_by(_add),
    types=lambda like, *_, dtype: like.astype(dtype),
    batch=_batch,
    linear=True,
    layout=_layout,
    routes=[
        Route("native", _native, Backend.NATIVE, _fits_native, _needs_care),
        Route("in_chunks", _in_chunks, can=_has_ids, should=_chunks_pay),
        Route("in_blocks", _summed_by(_add_in_blocks), can=_has_ids, should=on_accelerator),
        Route("in_blocks_by_slot", _by_slot, should=_needs_care),
    ],
)


# No other device takes these sums, so a GPU may add them in any order.
_of_own_ids = dataclasses.replace(
    row_sums, routes=[route for route in row_sums.routes if route.form is not _in_chunks]
)
