"""Weighted sums of bags of a table's rows, and the sums that their gradient needs.

Ids and their wide, real weights are `(..., L)`, and sums are `(..., *row)`. An id outside the table
is padding, and its weight must be finite.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes
from jaxnorms._core.axes import BatchAxes, is_static
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Call, Form, Kernel, batch_in_front
from jaxnorms._core.origins import Origin
from jaxnorms._native import calls


def sum_bags(table: Array, ids: Array, weights: Array) -> Array:
    return sum_kernel.bind(table, ids, weights, shards=meshes.row_shards(table))[0]


def dot_rows(table: Array, ids: Array, values: Array) -> Array:
    """The product of each id's row with its bag's `values`. It is the gradient of the weights."""
    return dot_kernel.bind(table, ids, values, shards=meshes.row_shards(table))[0]


def table_gradient(like: Array, ids: Array, values: Array, weights: Array) -> Array:
    """A wide table like `like`, to which each id adds its weight times its bag's values."""
    operands = ids, values, weights
    sizes = [x.size for x in (like, *operands)]
    if all(isinstance(size, int) for size in sizes) and sizes[0] > sum(sizes[1:]):
        operands = jax.tree.map(meshes.replicate, operands)  # Else XLA would sum whole tables.
    return backward_kernel.bind(lax.stop_gradient(like), *operands)[0]


@functools.partial(inline_jit, static_argnums=(3, 4))
def merge_bags(ids: Array, values: Array, weights: Array, height: int, size: int) -> list[Array]:
    """The rows of `table_gradient` that are hit, as `merge_rows` gives them."""
    flat = (lax.collapse(x, 0, ids.ndim - 1) for x in (ids, values, weights))
    merge = functools.partial(merge_kernel.bind, height=height, size=size)
    return meshes.on_each_device(merge, *meshes.vary_together(list(flat)))


def row_terms(values: Array, weights: Array) -> Array:
    """What each id adds to its row, of shape `(..., L, *row)`."""
    values = jnp.expand_dims(values, weights.ndim - 1)
    return floats.widen(values, weights.dtype) * _per_row(weights, values.ndim, values.dtype)


def _per_row(weights: Array, rank: int, dtype: Any) -> Array:
    dtype = np.result_type(weights.dtype, 1j) if floats.is_complex(dtype) else weights.dtype
    return lax.expand_dims(weights, range(weights.ndim, rank)).astype(dtype)


def _rows(table: Array, ids: Array) -> Array:
    return meshes.take_rows(table, ids, mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum(table: Array, ids: Array, weights: Array, *, shards: int = 1) -> list[Array]:
    rows = _rows(table, ids)
    weights = _per_row(weights, rows.ndim, rows.dtype)
    return [(rows.astype(weights.dtype) * weights).sum(ids.ndim - 1)]


def _dot(table: Array, ids: Array, values: Array, *, shards: int = 1) -> list[Array]:
    products = floats.real_product(_rows(table, ids), jnp.expand_dims(values, ids.ndim - 1))
    return [products.sum(range(ids.ndim, products.ndim))]


def _add(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    added = row_terms(values, weights).astype(total.dtype)
    return total.at[ids].add(added, mode="drop", wrap_negative_indices=False)


def _backward_by(add: Callable[..., Array], dtype: Any = np.float32) -> Form:
    """Makes a route that sums in `dtype` or wider."""

    def route(like: Array, ids: Array, values: Array, weights: Array) -> list[Array]:
        wide = floats.widen(values, weights.dtype).dtype
        zeros = floats.widen(jnp.zeros_like(like, wide), dtype)
        return [meshes.auto_sharded(add, zeros)(zeros, ids, values, weights).astype(wide)]

    return route


def _merge(ids: Array, values: Array, weights: Array, *, height: int, size: int) -> list[Array]:
    if ids.ndim > 2:
        return jax.vmap(functools.partial(_merge, height=height, size=size))(ids, values, weights)
    flat = jnp.where((ids >= 0) & (ids < height), ids, height).ravel()
    ordered, order = lax.sort_key_val(flat, lax.iota(np.int32, flat.size))
    starts = ordered != jnp.concatenate([ordered[:1], ordered[:-1]])
    runs = jnp.where(ordered < height, jnp.cumsum(starts, dtype=np.int32), -1)
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    rows = jnp.full_like(flat, height, shape=size).at[runs].min(ordered, **options)
    slots = jnp.zeros_like(runs).at[order].set(runs, unique_indices=True).reshape(ids.shape)
    sums = table_gradient(
        jnp.zeros_like(values, shape=(size, *values.shape[1:])), slots, values, weights
    )
    return [rows, floats.nan_unless(runs.max(initial=0) < size, sums)]


# A GPU or TPU fuses the forms above. The CPU would write out every row that is read, and so would a
# partitioned program anywhere. These take one slot of every bag at a time.


def _slots(*arrays: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in arrays]


def _on_shards(form: Form) -> Form:
    """Each shard of the table reads its own rows, so that only results cross the mesh."""

    def route(table: Array, ids: Array, other: Array, *, shards: int) -> Sequence[Array]:
        if shards == 1:
            return form(table, ids, other)
        blocks = table.reshape(shards, -1, *table.shape[1:])
        one = lambda block, start: form(block, ids - start, other)[0]
        return [jax.vmap(one)(blocks, lax.iota(ids.dtype, shards) * blocks.shape[1]).sum(0)]

    return route


def _sum_by_slot(table: Array, ids: Array, weights: Array) -> list[Array]:
    add = lambda total, slot: (total + _sum(table, *slot)[0], None)
    (zeros,) = _sum(table, ids[..., :0], weights[..., :0])
    return [lax.scan(add, zeros, _slots(ids, weights))[0]]


def _dot_by_slot(table: Array, ids: Array, values: Array) -> list[Array]:
    dots = lax.map(lambda slot: _dot(table, slot, values)[0], *_slots(ids))
    return [jnp.moveaxis(dots[..., 0], 0, -1)]


def _add_by_slot(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    add = lambda total, slot: (_add(total, slot[0], values, slot[1]), None)
    return lax.scan(add, total, _slots(ids, weights))[0]


def _stacked_ids(ids: Array, height: int) -> Array:
    """Ids into a batch of tables, as ids into the one table that they make together."""
    starts = lax.broadcasted_iota(ids.dtype, ids.shape[:1] + (1,) * (ids.ndim - 1), 0) * height
    return jnp.where((ids >= 0) & (ids < height), ids + starts, -1)


def _can_stack(tables: Array, ids: Array) -> bool:
    count = math.prod(tables.shape[:2])
    fits = isinstance(count, int) and count <= np.iinfo(ids.dtype).max
    return fits and meshes.partitioning_mesh(tables, ids) is None


def _define(name: str, reference: Form, by_slot: Form, cpu: Callable[..., str]) -> Kernel:
    def batch(args: Sequence[Array], dims: BatchAxes, *, shards: int) -> Any:
        if dims[0] is None:  # The batch is only more bags for the same table.
            return kernel.bind(args[0], *batch_in_front(args[1:], dims[1:]), shards=shards), [0]
        tables, ids, other = batch_in_front(args, dims)
        if not _can_stack(tables, ids):
            return None
        ids = _stacked_ids(ids, tables.shape[1])
        return kernel.bind(lax.collapse(tables, 0, 2), ids, other, shards=1), [0]

    kernel = Kernel(
        name,
        reference,
        batch=batch,
        linear=True,
        mixes=lambda table, ids, other, **_: (table[0], ids[-1]),
        cpu=cpu,
        accelerator=lambda call, *_, shards: "reference" if call.local else "by_slot",
        routes={"by_slot": _on_shards(by_slot)},
    )
    return kernel


def _batch_backward(args: Sequence[Array], dims: BatchAxes) -> Any:
    like, ids, *rest = batch_in_front(args, dims)
    if not _can_stack(like, ids):
        return None
    joined = table_gradient(lax.collapse(like, 0, 2), _stacked_ids(ids, like.shape[1]), *rest)
    return [joined.reshape(like.shape)], [0]


def _batch_merge(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
    return merge_kernel.bind(*batch_in_front(args, dims), **params), [0, 0]


def _reads_few_rows(table: Any, ids: Any) -> bool:
    few = cpu_costs.CALL_OPERATIONS
    return is_static(table, ids) and ids.size * math.prod(table.shape[1:]) < few


def _spares_table(origin: Origin, table: Any, ids: Any) -> bool:
    """Whether to write out the rows that are read, where a call or a loop would need the table."""
    if origin == Origin.STORED or not is_static(table, ids):
        return False
    # A table that is passed to a function is likely a parameter, so the risk must be greater.
    margin = 16 if origin == Origin.UNKNOWN else 1
    large = cpu_costs.total_bytes([table]) > cpu_costs.CACHED_BYTES
    return large and ids.size * margin < table.shape[0]


def _is_native(call: Call, rows: Any, weights: Any) -> bool:
    return call.native and cpu_costs.native_in_precision_of(weights, [rows]) and weights.size > 0


def _needs_float64(table: Any, ids: Any) -> bool:
    """A scatter adds one by one, and a million such additions in float32 drift by 1%.

    Up to 256 err by 1.5e-5 at most. A table far taller than its list of ids would cost too much.
    """
    return not is_static(table, ids) or ids.size > max(256, table.shape[0] // 8)


def _dot_cpu_route(call: Call, table: Any, ids: Any, other: Any, *, shards: int) -> str:
    cheap = _reads_few_rows(table, ids) or _spares_table(call.origins[0], table, ids)
    return "reference" if cheap and shards == 1 else "by_slot"


def _sum_cpu_route(call: Call, table: Any, ids: Any, weights: Any, *, shards: int) -> str:
    route = _dot_cpu_route(call, table, ids, weights, shards=shards)
    return "native" if route == "by_slot" and _is_native(call, table, weights) else route


def _backward_cpu_route(call: Call, like: Any, ids: Any, values: Any, weights: Any) -> str:
    if _reads_few_rows(like, ids) and not _needs_float64(like, ids):
        return "reference"
    if _is_native(call, values, weights):
        return "native"
    return "float64_by_slot" if _needs_float64(like, ids) else "by_slot"


def _backward_accelerator_route(call: Call, like: Any, ids: Any, *_: Any) -> str:
    wide = call.platform == "gpu" and _needs_float64(like, ids)  # A TPU only emulates float64.
    if call.local:
        return "float64" if wide else "reference"
    return "float64_by_slot" if wide else "by_slot"


def _merge_cpu_route(call: Call, ids: Any, values: Any, weights: Any, **_: Any) -> str:
    return "native" if _is_native(call, values, weights) else "reference"


sum_kernel = _define("bag", _sum, _sum_by_slot, _sum_cpu_route)
dot_kernel = _define("bag_dot", _dot, _dot_by_slot, _dot_cpu_route)
merge_kernel = Kernel("bag_merge", _merge, batch=_batch_merge, cpu=_merge_cpu_route)
backward_kernel = Kernel(
    "bag_backward",
    _backward_by(_add),
    batch=_batch_backward,
    linear=True,
    cpu=_backward_cpu_route,
    accelerator=_backward_accelerator_route,
    routes={
        "by_slot": _backward_by(_add_by_slot),
        "float64": jax.enable_x64(True)(_backward_by(_add, np.float64)),
        "float64_by_slot": jax.enable_x64(True)(_backward_by(_add_by_slot, np.float64)),
    },
)


@sum_kernel.route("native")
def _native_sum(table: Array, ids: Array, weights: Array, *, shards: int) -> list[Array]:
    sums = jax.ShapeDtypeStruct(ids.shape[:-1] + table.shape[1:], weights.dtype)
    return calls.call("bag", [sums], table, ids, weights)


@backward_kernel.route("native")
def _native_backward(like: Array, ids: Array, values: Array, weights: Array) -> list[Array]:
    sums = jax.ShapeDtypeStruct(like.shape, weights.dtype)
    return calls.call("bag_backward", [sums], ids, values, weights)


@merge_kernel.route("native")
def _native_merge(
    ids: Array, values: Array, weights: Array, *, height: int, size: int
) -> list[Array]:
    rows = jax.ShapeDtypeStruct((*ids.shape[:-2], size), ids.dtype)
    sums = jax.ShapeDtypeStruct(rows.shape + values.shape[ids.ndim - 1 :], weights.dtype)
    return calls.call("merge", [rows, sums], ids, values, weights, height=np.int64(height))
