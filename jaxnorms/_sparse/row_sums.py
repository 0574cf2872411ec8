"""Ways to add weighted values to the rows of a table in XLA.

Ids and their wide, real weights are `(..., L)`, and values are `(..., *row)`. An id outside the
table is padding.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import is_static
from jaxnorms._rows.merge import last_of_runs, running_sums, sorted_ids

# Maps a total, ids, values and weights to the new total.
Add = Callable[[Array, Array, Array, Array], Array]

# A scatter adds one by one. A million such additions in float32 drift by 1%, and this many by
# 1.5e-5 at most.
SAFE_ADDITIONS = 256
# A chunk's terms, and their sums, each take 32 MiB, which is enough to keep a GPU busy.
CHUNK_VALUES = 2**23

SKIP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def per_row(weights: Array, rank: int, dtype: Any) -> Array:
    """`weights`, ready to multiply rows of this dtype in an array of this rank."""
    dtype = np.result_type(weights.dtype, 1j) if floats.is_complex(dtype) else weights.dtype
    return lax.expand_dims(weights, range(weights.ndim, rank)).astype(dtype)


def row_terms(values: Array, weights: Array) -> Array:
    """What each id adds to its row, of shape `(..., L, *row)`."""
    values = jnp.expand_dims(values, weights.ndim - 1)
    return floats.widen(values, weights.dtype) * per_row(weights, values.ndim, values.dtype)


def slots(*arrays: Array) -> list[Array]:
    """Splits bags into bags of one slot, for a loop."""
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in arrays]


def add(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    return total.at[ids].add(row_terms(values, weights).astype(total.dtype), **SKIP_PADDING)


def add_by_slot(total: Array, ids: Array, values: Array, weights: Array) -> Array:
    """As `add`, where XLA would write out the term of every id."""
    step = lambda total, slot: (add(total, slot[0], values, slot[1]), None)
    return lax.scan(step, total, slots(ids, weights))[0]


def add_in_blocks(total: Array, ids: Array, values: Array, weights: Array, by: Add = add) -> Array:
    """As `add`, but a row that is hit often does not drift.

    The sorted ids are cut into blocks. Those that hold one id alone are summed apart, which leaves
    each row less than two blocks to take one by one.
    """
    if is_static(ids) and ids.size <= SAFE_ADDITIONS:
        return by(total, ids, values, weights)
    height, length = total.shape[0], SAFE_ADDITIONS // 2
    ordered, order = sorted_ids(ids, height)
    starts = lax.iota(np.int32, ids.size // length + 1) * length
    first, last = (
        ordered.at[starts + offset].get(mode="fill", fill_value=-1) for offset in (0, length - 1)
    )
    owners = jnp.where(first == last, first, -1)

    # Only these integers are put back in the caller's order, so the values stay where they lie.
    blocks = lax.iota(np.int32, ids.size) // length
    blocks = jnp.where(owners[blocks] >= 0, blocks, -1)
    blocks = jnp.zeros_like(blocks).at[order].set(blocks, unique_indices=True).reshape(ids.shape)

    total = by(total, jnp.where(blocks < 0, ids, -1), values, weights)
    sums = jnp.zeros_like(total, shape=owners.shape + total.shape[1:])
    sums = by(sums, jnp.where((ids >= 0) & (ids < height), blocks, -1), values, weights)
    return total.at[owners].add(_joined(sums, owners), **SKIP_PADDING)


def _joined(sums: Array, owners: Array) -> Array:
    """Joins the sums of neighbouring blocks of one row, since a row may own thousands."""
    places = lax.iota(np.int32, owners.size)
    leads = (owners != jnp.roll(owners, 1)) | (places % SAFE_ADDITIONS == 0)
    return jnp.zeros_like(sums).at[lax.cummax(jnp.where(leads, places, 0))].add(sums)


def chunk_length(table: Any, ids: Any) -> int:
    """How many ids `rounded_in_chunks` takes at a time."""
    most = max(1, CHUNK_VALUES // max(1, math.prod(table.shape[1:])))
    return math.ceil(ids.size / math.ceil(ids.size / most))


def rounded_in_chunks(like: Array, ids: Array, values: Array, weights: Array) -> Array:
    """A table like `like`, whose rows are summed in a fixed order, in float32 or wider.

    No wide table is held. The sorted ids are taken in chunks, each with sums for its own rows.
    """
    height, *row = like.shape
    length = chunk_length(like, ids)
    ordered, order = sorted_ids(ids, height)
    values, weights = values.reshape(ids.size // ids.shape[-1], *row), weights.ravel()

    def step(carry: tuple[Array, ...], chunk: list[Array]) -> tuple[tuple[Array, ...], None]:
        (table, last_id, last_sum), (ordered, order) = carry, chunk
        terms = row_terms(values[order // ids.shape[-1]], weights[order, None])[:, 0]
        # The last row of the chunk before may go on, and is then written again.
        first = terms[0] + jnp.where(ordered[0] == last_id, last_sum, 0)
        terms = jnp.concatenate([first[None], terms[1:]])
        sums = running_sums(terms, ordered)
        rows = last_of_runs(ordered, height)
        table = table.at[rows].set(sums.astype(table.dtype), **SKIP_PADDING)
        return (table, ordered[-1], sums[-1]), None

    chunks = [
        jnp.pad(x, (0, -ids.size % length), constant_values=fill).reshape(-1, length)
        for x, fill in ((ordered, height), (order, 0))
    ]
    no_sum = floats.widen(jnp.zeros(row, values.dtype), weights.dtype)
    start: tuple[Array, ...] = jnp.zeros_like(like), ordered[0], no_sum
    return lax.scan(step, start, chunks)[0][0]
