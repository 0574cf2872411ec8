"""Reads rows of a 16-bit table, with a derivative whose transpose sums in float32."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Kernel, batch_in_front


def read_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, and zeros for an id out of range."""
    if table.dtype.itemsize < 4 and jnp.issubdtype(table.dtype, jnp.floating):
        return kernel.bind(*meshes.vary_together((table, ids)), batched=0)[0]
    return _plain(table, ids, batched=0)[0]


def _plain(table: Array, ids: Array, *, batched: int) -> list[Array]:
    """The first `batched` axes of both arrays are batch axes."""
    if batched:
        return jax.vmap(functools.partial(_plain, batched=batched - 1))(table, ids)
    return [meshes.take_rows(table, ids, mode="fill", fill_value=0, wrap_negative_indices=False)]


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, batched: int
) -> tuple[list[Array], list[int]]:
    if dims[0] is None and dims[1] is not None:  # The batch is only more ids for the same table.
        ids = jnp.moveaxis(args[1], dims[1], batched)
        return kernel.bind(args[0], ids, batched=batched), [batched]
    return kernel.bind(*batch_in_front(args, dims), batched=batched + 1), [0]


def _jvp(
    operands: Sequence[Array], _: object, tangents: Sequence[Array], *, batched: int
) -> list[Array]:
    (rows,) = _plain(tangents[0].astype(jnp.float32), operands[1], batched=batched)
    return [rows.astype(operands[0].dtype)]


kernel = Kernel(
    "lookup",
    _plain,
    batch=_batch,
    jvp=_jvp,
    linear=True,
    mixes=lambda table, ids, batched: [table[batched]],
)
