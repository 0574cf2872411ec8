"""Writes rows of a table in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, meshes, older_jax
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import inline_jit
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._native import calls


@functools.partial(inline_jit, static_argnames="add")
def scatter_rows(
    table: Array, rows: Array, values: Array, *, add: bool, valid: Array | None = None
) -> Array:
    """Sets or adds to the distinct `rows` of `table`. Leading axes of `rows` are batch axes.

    If the scalar `valid` is false, the whole table becomes NaN.
    """

    def scatter(table: Array, rows: Array, values: Array, valid: Array | None) -> Array:
        table = _scatter(table, rows, values, add=add)
        return table if valid is None else _nan_unless(valid, table)

    def placed(table: Array, *others: Any) -> Array:
        return meshes.auto_sharded(scatter, table)(*meshes.vary_together((table, *others)))

    return meshes.around_reduced(placed, table, rows, values.astype(table.dtype), valid)


@jax.custom_jvp
def _nan_unless(valid: Array, table: Array) -> Array:
    """A loop of one step or none costs a valid table nothing, where a branch may copy it."""
    spoil = lambda state: (jnp.ones_like(state[0]), jnp.full_like(state[1], np.nan))
    return lax.while_loop(lambda state: ~state[0], spoil, (valid, table))[1]


_nan_unless.defjvp(lambda args, tangents: (floats.nan_unless(*args), tangents[1]))


@functools.partial(inline_jit, static_argnums=3)
def fill_table(rows: Array, values: Array, valid: Array | None, shape: tuple[int, ...]) -> Array:
    """Adds the merged `rows` to zeros. The result is split over a mesh as `values` is."""

    def fill(rows: Array, values: Array, valid: Array | None) -> Array:
        return scatter_rows(jnp.zeros(shape, values.dtype), rows, values, add=True, valid=valid)

    placed = lambda *xs: meshes.auto_sharded(fill, xs[1])(*xs)
    return meshes.around_reduced(placed, rows, values, valid)


def _reference(table: Array, rows: Array, values: Array, *, add: bool) -> Array:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_reference, add=add))(table, rows, values)
    # With ids of its own for the padding, all are distinct, and a GPU needs no atomic additions.
    rows = jnp.where(rows < table.shape[0], rows, -1 - lax.iota(rows.dtype, rows.size))
    write = table.at[rows].add if add else table.at[rows].set
    return write(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _native(table: Array, rows: Array, values: Array, *, add: bool) -> Array:
    if add:
        values += jnp.take(table, rows, axis=0, mode="clip")
    return calls.call("set_rows", table, table, rows, values, in_place=True)


def _fits_native(call: Call, table: Any, rows: Any, values: Any, *, add: bool) -> bool:
    return table.dtype in calls.DTYPES and rows.ndim == 1 and table.size > 0


def _xla_would_widen(call: Call, table: Any, *_: Any, add: bool) -> bool:
    return older_jax.WIDENS_TO_SCATTER and floats.is_narrow(table)


_scatter = Kernel(
    "scatter",
    _reference,
    linear=True,
    routes=[Route("native", _native, Backend.NATIVE, _fits_native, _xla_would_widen)],
)
