"""Reads rows of a table, with a derivative whose transpose does not drift.

JAX's own would add the gradients of equal ids one by one, in the table's dtype.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.checks import is_inexact
from jaxnorms._core.kernel import Kernel, batch_in_front
from jaxnorms._sparse import bag_gradients


def read_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, and zeros for an id out of range."""
    if is_inexact(table.dtype) and floats.below_float64(table):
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
    return kernel.bind(tangents[0], operands[1], batched=batched)


def _transpose(douts: Sequence[Array], table: Any, ids: Array, *, batched: int) -> list[Any]:
    like = ad.zeros_like_aval(table.aval)
    backward = functools.partial(bag_gradients.backward_kernel.bind, dtype=like.dtype)
    for _ in range(batched):
        backward = jax.vmap(backward)
    return [*backward(like, ids, *douts), None]


kernel = Kernel(
    "lookup",
    _plain,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    mixes=lambda table, ids, batched: [table[batched]],
)
