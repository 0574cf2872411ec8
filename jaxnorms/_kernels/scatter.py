"""Writes rows of a table in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._common import meshes
from jaxnorms._kernels.primitive import Form, Site, define_shortcut, inline_jit, native_dtypes


@functools.partial(inline_jit, static_argnames="add")
def scatter_rows(table: Array, rows: Array, values: Array, *, add: bool) -> Array:
    """Sets or adds to the merged `rows` of `table`. Leading axes of `rows` are batch axes."""

    def scatter(*operands: Array) -> Array:
        return _kernel.bind(*meshes.vary_together(operands), add=add)[0]

    return meshes.auto_sharded(scatter, table)(table, rows, values.astype(table.dtype))


@functools.partial(inline_jit, static_argnums=2)
def fill_table(rows: Array, values: Array, shape: tuple[int, ...]) -> Array:
    """Adds the merged `rows` to zeros. The result is split over a mesh as `values` is."""

    def fill(rows: Array, values: Array) -> Array:
        return scatter_rows(jnp.zeros(shape, values.dtype), rows, values, add=True)

    return meshes.auto_sharded(fill, values)(rows, values)


def _xla(table: Array, rows: Array, values: Array, *, add: bool) -> list[Array]:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_xla, add=add))(table, rows, values)
    write = table.at[rows].add if add else table.at[rows].set
    return [write(values, mode="drop", indices_are_sorted=True)]


def _native(table: Array, rows: Array, values: Array, *, add: bool) -> Sequence[Array]:
    if add:
        values += jnp.take(table, rows, axis=0, mode="clip")
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    call = jax.ffi.ffi_call("jaxnorms_set_rows", [result], input_output_aliases={0: 0})
    return call(table, rows, values)


def _choose(site: Site, *, add: bool) -> Form:
    table, rows, _ = site.operands
    # To scatter 16-bit floats on the CPU, jaxlib 0.10 converts the whole table to float32 and back.
    narrow = native_dtypes([table]) and table.dtype.itemsize == 2
    return _native if site.native and narrow and rows.ndim == 1 and table.size else _xla


_kernel = define_shortcut("scatter", _xla, _choose)
