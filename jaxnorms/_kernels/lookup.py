"""Reads rows of a 16-bit table, with a derivative whose transpose sums in float32."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._common import meshes
from jaxnorms._common.axes import BatchAxes
from jaxnorms._kernels.primitive import Kernel


def read_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, and zeros for an id out of range."""
    if table.dtype.itemsize < 4 and jnp.issubdtype(table.dtype, jnp.floating):
        return _kernel.bind(*meshes.vary_together((table, ids)))[0]
    return _plain(table, ids)[0]


def _plain(table: Array, ids: Array) -> list[Array]:
    return [meshes.take_rows(table, ids, mode="fill", fill_value=0, wrap_negative_indices=False)]


def _widened(table: Array, ids: Array) -> list[Array]:
    return [_plain(table.astype("float32"), ids)[0].astype(table.dtype)]


def _batch(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], list[int | None]]:
    if dims[0] is None:
        return _kernel.bind(*args), [dims[1]]
    return jax.vmap(_widened, tuple(dims))(*args), [0]


_kernel = Kernel(
    "lookup",
    _plain,
    batch=_batch,
    jvp=lambda operands, _, tangents: _widened(tangents[0], operands[1]),
    linear=True,
)
