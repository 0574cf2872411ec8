"""Puts a table's sparse gradient together from the gradients of its reads."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import is_numeric_array
from jaxnorms._rows.selected_rows import SelectedRows, as_merged
from jaxnorms._sparse.bag_gradients import merge_bags
from jaxnorms._sparse.probes import Read
from jaxnorms._sparse.row_sums import row_terms

# The length that a gradient is merged to.
Size = int | Literal["auto"] | None


def finished(results: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The results, and flags that are false, but that XLA can compute only after those.

    A table is updated in place only if XLA can see that every read of it comes first.
    """
    results = [lax.optimization_barrier(x) if is_numeric_array(x) else x for x in results]
    tests = [(x == jnp.zeros((), x.dtype)) for x in results if is_numeric_array(x) and x.size]
    return results, [test.all() & (~test).all() for test in tests]


def rows_of(
    table: Array, reads: Sequence[tuple[Read, Array]], size: Size, after: Sequence[Array]
) -> SelectedRows:
    """`reads` has each read and its gradient. The result depends on the flags `after`."""
    height = table.shape[0]
    if size == "auto":
        size = max(1, min(height, sum(_ids_read(table, *read) for read in reads)))
    parts = [_part(table, read, gradient, size, after) for read, gradient in reads]
    if size is not None and len(reads) == 1 and reads[0][0].weights is not None:
        return as_merged(parts[0][0], parts[0][1], height).astype(table.dtype)
    nothing = jnp.zeros(0, int), meshes.replicate(table[:0])
    rows, values = zip(*(parts or [nothing]), strict=True)
    if size is None:
        values = tuple(x.astype(table.dtype) for x in values)
    elif any(x.dtype != table.dtype for x in values):
        values = tuple(map(floats.widen, values))
    joined = SelectedRows(jnp.concatenate(rows), jnp.concatenate(values), height)
    return joined if size is None else joined.merge(size).astype(table.dtype)


def _gathered_axes(table: Array, *arrays: Any) -> tuple[Hashable, ...]:
    """In `shard_map`, a replicated table's gradient is the sum over the devices that read it."""
    return tuple(sorted(meshes.varying_axes_of(arrays) - meshes.varying_axes(table), key=str))


def _ids_read(table: Array, read: Read, gradient: Array) -> int:
    axes = _gathered_axes(table, read.ids, read.weights, gradient)
    return read.ids.size * math.prod(map(lax.axis_size, axes))


def _part(
    table: Array, read: Read, gradient: Array, size: int | None, after: Sequence[Array]
) -> Sequence[Array]:
    """Flat ids and values, from the gradient of one read. With a `size`, bags come merged."""
    ids, weights, gradient = jax.tree.map(meshes.replicate, (read.ids, read.weights, gradient))
    gradient = gradient if floats.is_complex(table.dtype) else gradient.real
    values = jnp.moveaxis(gradient, read.row_axes, range(-len(read.row_axes), 0))
    ids, weights, values = meshes.vary_together((ids, weights, values))
    for flag in after:
        if meshes.varying_axes(flag) <= meshes.varying_axes(ids):
            ids = jnp.where(flag, -1, ids)
    if axes := _gathered_axes(table, values):
        ids, weights, values = lax.all_gather((ids, weights, values), axes, to="invarying")
    if weights is not None and size is not None:
        return merge_bags(ids, values, weights, table.shape[0], size)
    values = values if weights is None else row_terms(values, weights)
    rows, values = ids.ravel(), values.reshape(math.prod(ids.shape), *table.shape[1:])
    # Whatever looks at the values alone, such as `apply_if_finite`, must not see the padding's.
    real = lax.expand_dims((rows >= 0) & (rows < table.shape[0]), range(1, values.ndim))
    return rows, jnp.where(real, values.astype(table.dtype), 0)
