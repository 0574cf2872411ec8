"""Recognises the equations that read whole rows of a table, and says which rows they read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._sparse import embedding_bag, lookup_kernel


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that the gradient of a read goes to."""

    ids: Array  # An id is -1 where JAX drops the gradient.
    row_axes: tuple[int, ...]  # These axes of the result, from its end, lie within a row.
    weights: Array | None = None  # With these, the last axis of the ids is a bag.


def rows_read(eqn: Any, indices: list[Array]) -> Rows | None:
    """The rows that `eqn` reads of its first operand, or None if it is no read of whole rows."""
    name, params = eqn.primitive.name, eqn.params
    if lookup_kernel.kernel.made(eqn) and not params["batched"]:
        return Rows(signed(indices[0]), tuple(range(1 - eqn.invars[0].aval.ndim, 0)))
    if embedding_bag.kernel.made(eqn):
        return Rows(signed(indices[0]), tuple(range(1 - eqn.invars[0].aval.ndim, 0)), indices[1])
    if name not in ("gather", "dynamic_slice", "slice"):
        return None
    shape = eqn.invars[0].aval.shape
    if name == "gather":
        return _gathered(shape, indices[0], eqn)
    count, *row_shape = eqn.outvars[0].aval.shape
    if tuple(row_shape) != shape[1:]:
        return None
    if name == "slice":
        start, stride = params["start_indices"][0], (params["strides"] or [1])[0]
    else:
        start, stride = jnp.clip(signed(indices[0]), 0, shape[0] - count), 1
    return Rows(
        start + stride * lax.iota(jnp.result_type(int), count), tuple(range(1 - len(shape), 0))
    )


def _gathered(shape: tuple[int, ...], indices: Array, eqn: Any) -> Rows | None:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    if eqn.params["slice_sizes"] != (1, *shape[1:]) or numbers.operand_batching_dims:
        return None
    ids = window_rows(shape[0], indices, numbers.start_index_map, mode)
    rank = eqn.outvars[0].aval.ndim
    return None if ids is None else Rows(ids, tuple(axis - rank for axis in numbers.offset_dims))


def window_rows(height: int, indices: Array, axes: Sequence[int], mode: Any) -> Array | None:
    """The rows of a gather's or scatter's windows, which start at `indices` along `axes`."""
    if 0 not in axes or mode == lax.GatherScatterMode.ONE_HOT:
        return None
    starts = dict(zip(axes, jnp.unstack(signed(indices), axis=-1), strict=True))
    ids = starts.pop(0)
    if mode == lax.GatherScatterMode.CLIP:
        return jnp.clip(ids, 0, height - 1)
    # Even where the read is clamped, JAX drops the gradient of a window that is out of range.
    for start in starts.values():
        ids = jnp.where(start == 0, ids, -1)
    return ids


def signed(indices: Array) -> Array:
    """Indices in JAX's default integer dtype, to which unsigned ones saturate."""
    indices, dtype = jnp.asarray(indices), jax.dtypes.canonicalize_dtype(int)
    if np.iinfo(indices.dtype).max > np.iinfo(dtype).max:
        indices = jnp.minimum(indices, indices.dtype.type(np.iinfo(dtype).max))
    return indices.astype(dtype)
