"""Sorts row ids and sums the values of equal ones, keeping the length of the list."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats, meshes
from jaxnorms._kernels.primitive import (
    BatchAxes,
    Form,
    Kernel,
    Site,
    batch_in_front,
    inline_jit,
    native_dtypes,
)


@functools.partial(inline_jit, static_argnums=2)
def merge_rows(rows: Array, values: Array, height: int) -> Sequence[Array]:
    """Merges each list in `rows` of shape `(..., n)` and `values` of shape `(..., n, *row)`.

    Returns the distinct ids in `[0, height)` and their wide sums, padded with `height` and zeros.
    """
    rows, values = meshes.unshard(rows, -1), meshes.unshard(values, rows.ndim - 1)
    return _kernel.bind(*meshes.vary_together((rows, values)), height=height)


def _types(rows: Array, values: Array, *, height: int) -> list[Array]:
    return [rows, floats.widen(values)]


def _xla(rows: Array, values: Array, *, height: int) -> list[Array]:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_xla, height=height))(rows, values)
    values, count = floats.widen(values), rows.size
    rows = jnp.where((rows >= 0) & (rows < height), rows, height)
    rows, order = lax.sort_key_val(rows, lax.iota(np.int32, count))
    runs = jnp.cumsum(rows != jnp.concatenate([rows[:1], rows[:-1]]), dtype=np.int32)
    slots = jnp.where(rows < height, runs, count)
    return [
        jnp.full_like(rows, height).at[slots].min(rows, mode="drop", indices_are_sorted=True),
        jnp.zeros_like(values).at[slots].add(values[order], mode="drop", indices_are_sorted=True),
    ]


def _native(rows: Array, values: Array, *, height: int) -> Sequence[Array]:
    results = jax.eval_shape(functools.partial(_types, height=height), rows, values)
    return jax.ffi.ffi_call("jaxnorms_merge", results)(rows, values, height=np.int64(height))


def _choose(site: Site, *, height: int) -> Form:
    return _native if site.native and native_dtypes(site.operands[1:]) else _xla


def _batch(args: Sequence[Array], dims: BatchAxes, *, height: int) -> tuple[list[Array], list[int]]:
    return _kernel.bind(*batch_in_front(args, dims), height=height), [0, 0]


def _jvp(
    operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array], *, height: int
) -> list[Array | None]:
    merged = meshes.auto_sharded(lambda *args: _xla(*args, height=height)[1], results[1])
    return [None, merged(operands[0], tangents[1])]


_kernel = Kernel("merge", types=_types, choose=_choose, batch=_batch, jvp=_jvp)
