"""Writes rows of a table in place, or adds them up by their ids."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._common import floats, meshes
from jaxnorms._common.jaxprs import inline_jit
from jaxnorms._kernels.primitive import Kernel


@functools.partial(inline_jit, static_argnames="add")
def scatter_rows(table: Array, rows: Array, values: Array, *, add: bool) -> Array:
    """Sets or adds to the merged `rows` of `table`. Leading axes of `rows` are batch axes."""

    def scatter(*operands: Array) -> Array:
        return kernel.bind(*meshes.vary_together(operands), add=add)[0]

    placed = lambda table, *rest: meshes.auto_sharded(scatter, table)(table, *rest)
    return meshes.around_reduced(placed, table, rows, values.astype(table.dtype))


@functools.partial(inline_jit, static_argnums=2)
def fill_table(rows: Array, values: Array, shape: tuple[int, ...]) -> Array:
    """Adds the merged `rows` to zeros. The result is split over a mesh as `values` is."""

    def fill(rows: Array, values: Array) -> Array:
        return scatter_rows(jnp.zeros(shape, values.dtype), rows, values, add=True)

    return meshes.around_reduced(lambda *xs: meshes.auto_sharded(fill, xs[1])(*xs), rows, values)


def sum_by_id(like: Array, ids: Array, values: Array) -> Array:
    """Adds `values` to zeros that are like the wide `like`. Any number of `ids` may be equal."""

    def add(zeros: Array, ids: Array, values: Array) -> Array:
        return sum_kernel.bind(*meshes.vary_together((zeros, ids, values)))[0]

    return meshes.auto_sharded(add, like)(jnp.zeros_like(like), ids, values)


def _reference(table: Array, rows: Array, values: Array, *, add: bool) -> list[Array]:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_reference, add=add))(table, rows, values)
    write = table.at[rows].add if add else table.at[rows].set
    return [write(values, mode="drop", indices_are_sorted=True)]


def add_at(table: Array, ids: Array, values: Array, dtype: Any = np.float32) -> list[Array]:
    wide = floats.widen(table, dtype).at[ids].add(floats.widen(values, dtype))
    return [wide.astype(table.dtype)]


kernel = Kernel("scatter", _reference, linear=True)
sum_kernel = Kernel("sum_by_id", add_at, linear=True)
# A scatter adds one by one, and a million such additions in float32 drift by 1%.
sum_kernel.route("float64")(functools.partial(add_at, dtype=np.float64))
