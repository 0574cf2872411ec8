"""Sorts row ids and sums the values of equal ones, keeping the length of the list."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import BatchAxes, is_static, reduced_type
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Call, Kernel, batch_in_front
from jaxnorms._native import calls

# A run of equal ids is summed in pieces of at most this many rows.
_PIECE = 1024
# `running_sums` adds up this many neighbours for each place.
_BLOCK = 32


@functools.partial(inline_jit, static_argnums=2)
def merge_rows(rows: Array, values: Array, height: int) -> Sequence[Array]:
    """Merges each list in `rows` of shape `(..., n)` and `values` of shape `(..., n, *row)`.

    Returns the distinct ids in `[0, height)` and their wide sums, padded with `height` and zeros.
    """
    rows, values = meshes.unshard(rows, -1), meshes.unshard(values, rows.ndim - 1)
    merge = functools.partial(kernel.bind, height=height)
    return meshes.around_reduced(merge, *meshes.vary_together((rows, values)))


@functools.partial(inline_jit, static_argnums=(2, 3))
def resized(rows: Array, values: Array, height: int, size: int) -> tuple[Array, Array]:
    """Cuts or pads merged lists to `size`. The values of one that does not fit are NaN."""
    axis = rows.ndim - 1

    def fit(x: Array, fill: int) -> Array:
        edges = [(0, size - rows.shape[-1] if i == axis else 0, 0) for i in range(x.ndim)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges)

    fits = (rows[..., size : size + 1] == height).all(-1)
    mark = functools.reduce(lambda fun, _: jax.vmap(fun), fits.shape, floats.nan_unless)
    return fit(rows, height), mark(fits, fit(values, 0))


def sorted_ids(ids: Array, height: int) -> tuple[Array, Array]:
    """The ids in order, with `height` for padding, and the flat position that each came from."""
    flat = jnp.where((ids >= 0) & (ids < height), ids, height).ravel()
    return lax.sort_key_val(flat, lax.iota(np.int32, flat.size))


def _types(rows: Array, values: Array, *, height: int) -> list[Array]:
    return [rows, floats.widen(values)]


def _reference(rows: Array, values: Array, *, height: int, add: Any = None) -> list[Array]:
    if rows.ndim > 1:
        return jax.vmap(functools.partial(_reference, height=height, add=add))(rows, values)
    values, count = floats.widen(values), rows.size
    rows, order = sorted_ids(rows, height)
    runs = jnp.cumsum(rows != jnp.concatenate([rows[:1], rows[:-1]]), dtype=np.int32)
    slots = jnp.where(rows < height, runs, count)
    return [
        jnp.full_like(rows, height).at[slots].min(rows, mode="drop", indices_are_sorted=True),
        (add or _sum_runs)(values[order], slots),
    ]


def _sum_runs(values: Array, slots: Array) -> Array:
    """Adds `values` into the sorted `slots`, each run in short pieces first.

    A scatter adds one by one, and a million such additions in float32 drift by 1%.
    """
    count = slots.size
    options: dict[str, Any] = {"mode": "drop", "indices_are_sorted": True}
    if not isinstance(count, int) or count > _PIECE:
        starts = (slots != jnp.roll(slots, 1)) | (lax.iota(np.int32, count) % _PIECE == 0)
        pieces = jnp.cumsum(starts, dtype=np.int32) - 1
        values = jnp.zeros_like(values).at[pieces].add(values, **options)
        slots = jnp.full_like(slots, count).at[pieces].min(slots, **options)
    return jnp.zeros_like(values).at[slots].add(values, **options)


def running_sums(values: Array, ids: Array) -> Array:
    """For sorted `ids`, the sum of each run of equal ones up to each place, without a scatter.

    A GPU scatters with atomic additions, whose order differs from device to device. These sums are
    taken in blocks, and the blocks' last sums in blocks again, so they do not drift either.
    """
    count, row = len(ids), values.shape[1:]
    size = min(count, _BLOCK)
    ids = jnp.pad(ids, (0, -count % size), mode="edge").reshape(-1, size)
    values = jnp.pad(values, [(0, -count % size)] + [(0, 0)] * len(row)).reshape(*ids.shape, *row)
    where = lambda flags, x: jnp.where(lax.expand_dims(flags, range(flags.ndim, x.ndim)), x, 0)
    earlier = (ids[:, :, None] == ids[:, None]) & np.tri(size, dtype=bool)[None]
    sums = where(earlier, values[:, None]).sum(2)
    if len(ids) > 1:
        carried = running_sums(sums[:-1, -1], ids[:-1, -1])
        carried = jnp.concatenate([jnp.zeros_like(carried[:1]), carried])
        sums += where(ids == jnp.roll(ids[:, -1:], 1, 0), carried[:, None])
    return lax.collapse(sums, 0, 2)[:count]


def last_of_runs(ids: Array, elsewhere: Any) -> Array:
    """The sorted `ids`, with `elsewhere` in all but the last place of each run."""
    is_last = jnp.append(ids[:-1] != ids[1:], True)
    return jnp.where(is_last, ids, elsewhere)


def _sum_runs_in_order(values: Array, slots: Array) -> Array:
    places = last_of_runs(slots, len(slots))
    return jnp.zeros_like(values).at[places].set(running_sums(values, slots), mode="drop")


def _batch(args: Sequence[Array], dims: BatchAxes, *, height: int) -> tuple[list[Array], list[int]]:
    return kernel.bind(*batch_in_front(args, dims), height=height), [0, 0]


def _jvp(
    operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array], *, height: int
) -> list[Array | None]:
    merged = meshes.auto_sharded(lambda *args: _reference(*args, height=height)[1], results[1])
    return [None, merged(operands[0], tangents[1])]


def _cpu_route(call: Call, rows: Any, values: Any, *, height: int) -> str:
    return "native" if call.native and values.dtype in calls.DTYPES else "reference"


def _accelerator_route(call: Call, rows: Any, values: Any, *, height: int) -> str:
    return "in_order" if is_static(rows, values) and rows.size else "reference"


kernel = Kernel(
    "merge",
    _reference,
    _types,
    _batch,
    _jvp,
    linear=True,
    cpu=_cpu_route,
    accelerator=_accelerator_route,
    routes={"in_order": functools.partial(_reference, add=_sum_runs_in_order)},
)


@kernel.route("native")
def _native(rows: Array, values: Array, *, height: int) -> list[Array]:
    types = [rows, reduced_type(values, ())]
    return calls.call("merge", types, rows, values, height=np.int64(height))
