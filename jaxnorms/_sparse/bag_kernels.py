"""Weighted sums of bags of a table's rows, and the gradient of their weights.

Ids and their wide, real weights are `(..., L)`, and sums are `(..., *row)`. An id outside the table
is padding, and its weight must be finite.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes
from jaxnorms._core.axes import BatchAxes, is_static
from jaxnorms._core.kernel import Call, Form, Kernel, batch_in_front
from jaxnorms._core.origins import Origin
from jaxnorms._native import calls
from jaxnorms._sparse import row_sums


def sum_bags(table: Array, ids: Array, weights: Array) -> Array:
    return sum_kernel.bind(table, ids, weights, shards=meshes.row_shards(table))[0]


def dot_rows(table: Array, ids: Array, values: Array) -> Array:
    """The product of each id's row with its bag's `values`. It is the gradient of the weights."""
    return dot_kernel.bind(table, ids, values, shards=meshes.row_shards(table))[0]


def _rows(table: Array, ids: Array) -> Array:
    return meshes.take_rows(table, ids, mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum(table: Array, ids: Array, weights: Array, *, shards: int = 1) -> list[Array]:
    rows = _rows(table, ids)
    weights = row_sums.per_row(weights, rows.ndim, rows.dtype)
    return [(rows.astype(weights.dtype) * weights).sum(ids.ndim - 1)]


def _dot(table: Array, ids: Array, values: Array, *, shards: int = 1) -> list[Array]:
    values = jnp.expand_dims(values, ids.ndim - 1)
    products = floats.real_product(floats.masked(_rows(table, ids), values), values)
    return [products.sum(range(ids.ndim, products.ndim))]


# A GPU or TPU fuses the forms above. The CPU would write out every row that is read, and so would a
# partitioned program anywhere. These take one slot of every bag at a time.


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
    return [lax.scan(add, zeros, row_sums.slots(ids, weights))[0]]


def _dot_by_slot(table: Array, ids: Array, values: Array) -> list[Array]:
    dots = lax.map(lambda slot: _dot(table, slot, values)[0], *row_sums.slots(ids))
    return [jnp.moveaxis(dots[..., 0], 0, -1)]


def stacked(tables: Array, ids: Array) -> tuple[Array, Array] | None:
    """A batch of tables as one, and the batch's ids into it, if that can be done."""
    count = math.prod(tables.shape[:2])
    fits = isinstance(count, int) and count <= np.iinfo(ids.dtype).max
    if not fits or meshes.partitioning_mesh(tables, ids) is not None:
        return None
    height = tables.shape[1]
    starts = lax.broadcasted_iota(ids.dtype, ids.shape[:1] + (1,) * (ids.ndim - 1), 0) * height
    return lax.collapse(tables, 0, 2), jnp.where((ids >= 0) & (ids < height), ids + starts, -1)


def _define(name: str, reference: Form, by_slot: Form, cpu: Callable[..., str]) -> Kernel:
    def batch(args: Sequence[Array], dims: BatchAxes, *, shards: int) -> Any:
        if dims[0] is None:  # The batch is only more bags for the same table.
            return kernel.bind(args[0], *batch_in_front(args[1:], dims[1:]), shards=shards), [0]
        tables, ids, other = batch_in_front(args, dims)
        if not (joined := stacked(tables, ids)):
            return None
        return kernel.bind(*joined, other, shards=1), [0]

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


def reads_few_rows(table: Any, ids: Any) -> bool:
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


def is_native(call: Call, ids: Any, rows: Any, *weights: Any) -> bool:
    alike = all(cpu_costs.native_in_precision_of(x, [rows]) for x in weights)
    return call.native and rows.dtype in calls.DTYPES and alike and ids.size > 0


def _dot_cpu_route(call: Call, table: Any, ids: Any, other: Any, *, shards: int) -> str:
    cheap = reads_few_rows(table, ids) or _spares_table(call.origins[0], table, ids)
    return "reference" if cheap and shards == 1 else "by_slot"


def _sum_cpu_route(call: Call, table: Any, ids: Any, weights: Any, *, shards: int) -> str:
    route = _dot_cpu_route(call, table, ids, weights, shards=shards)
    return "native" if route == "by_slot" and is_native(call, ids, table, weights) else route


sum_kernel = _define("bag", _sum, _sum_by_slot, _sum_cpu_route)
dot_kernel = _define("bag_dot", _dot, _dot_by_slot, _dot_cpu_route)


@sum_kernel.route("native")
def _native_sum(table: Array, ids: Array, weights: Array, *, shards: int) -> list[Array]:
    sums = jax.ShapeDtypeStruct(ids.shape[:-1] + table.shape[1:], weights.dtype)
    return calls.call("bag", [sums], table, ids, weights)
