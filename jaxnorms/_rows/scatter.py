"""Writes rows of a table in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import meshes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._native import calls


@functools.partial(inline_jit, static_argnames="add")
def scatter_rows(table: Array, rows: Array, values: Array, *, add: bool) -> Array:
    """Sets or adds to the distinct `rows` of `table`. Leading axes of `rows` are batch axes."""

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


def _reference(table: Array, rows: Array, values: Array, *, add: bool) -> list[Array]:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_reference, add=add))(table, rows, values)
    write = table.at[rows].add if add else table.at[rows].set
    return [write(values, mode="drop")]


def _cpu_route(call: Call, table: Any, rows: Any, values: Any, *, add: bool) -> str:
    """To scatter 16-bit floats, jaxlib 0.10 converts the whole table to float32 and back."""
    narrow = table.dtype in calls.DTYPES and table.dtype.itemsize == 2
    return "native" if call.native and narrow and rows.ndim == 1 and table.size else "reference"


kernel = Kernel("scatter", _reference, linear=True, cpu=_cpu_route)


@kernel.route("native")
def _native(table: Array, rows: Array, values: Array, *, add: bool) -> list[Array]:
    if add:
        values += jnp.take(table, rows, axis=0, mode="clip")
    return calls.call("set_rows", [table], table, rows, values, in_place=True)
