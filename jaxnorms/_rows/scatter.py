"""Writes rows of a table in place."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import meshes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Kernel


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


kernel = Kernel("scatter", _reference, linear=True)
