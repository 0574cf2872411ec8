"""Sums the runs of equal ids in a sorted list, in a fixed order and with no atomic additions.

A GPU's scatter adds in an order that differs from run to run and from device to device.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import segments

SKIP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

# `_running_sums` adds up this many neighbours for each place.
_BLOCK = 8


def sorted_ids(ids: Array, height: int) -> tuple[Array, Array]:
    """The ids in order, with `height` for padding, and the flat position that each came from."""
    flat = jnp.where((ids >= 0) & (ids < height), ids, height).ravel()
    return lax.sort_key_val(flat, lax.iota(np.int32, flat.size))


def numbered_runs(ordered: Array, height: int) -> Array:
    """For each of the sorted ids, how many distinct ones come before it, or -1 for padding."""
    starts = ordered != jnp.concatenate([ordered[:1], ordered[:-1]])
    return jnp.where(ordered < height, jnp.cumsum(starts, dtype=np.int32), -1)


def with_own_padding(places: Array) -> Array:
    """Gives each negative place a number of its own, so that a scatter needs no atomics."""
    return jnp.where(places < 0, -1 - lax.iota(places.dtype, places.size), places)


def _ends(runs: Array) -> Array:
    """The number of each run at its last place, and distinct negative numbers elsewhere."""
    return with_own_padding(jnp.where(jnp.append(runs[:-1] != runs[1:], True), runs, -1))


def distinct_ids(ordered: Array, runs: Array, fill: int, size: int) -> Array:
    """The last of `ordered` in each of the first `size` runs, padded with `fill`."""
    found = jnp.full_like(ordered, fill, shape=size)
    return found.at[_ends(runs)].set(ordered, unique_indices=True, **SKIP_PADDING)


def _running_sums(values: Array, runs: Array) -> Array:
    """The sum of each run up to each place.

    The sums are taken in blocks, and the blocks' last sums in blocks again, so they do not drift.
    They are spelled out, because a reduction over the block made a GPU's kernel 17 times slower.
    """
    count, row = len(runs), values.shape[1:]
    if count == 1:
        return values
    size = min(count, _BLOCK)
    runs = jnp.pad(runs, (0, -count % size), mode="edge").reshape(-1, size)
    values = jnp.pad(values, [(0, -count % size)] + [(0, 0)] * len(row)).reshape(*runs.shape, *row)
    where = lambda flags, x: jnp.where(lax.expand_dims(flags, range(flags.ndim, x.ndim)), x, 0)
    add = functools.partial(functools.reduce, lax.add)
    place = lax.iota(np.int32, size)[None]
    sums = add(
        where((runs == runs[:, j, None]) & (place >= j), values[:, j, None]) for j in range(size)
    )
    if len(runs) > 1:
        last = add(where(runs[:, j] == runs[:, -1], values[:, j]) for j in range(size))
        carried = jnp.pad(_running_sums(last[:-1], runs[:-1, -1]), [(1, 0)] + [(0, 0)] * len(row))
        sums += where(runs == jnp.roll(runs[:, -1:], 1, 0), carried[:, None])
    return lax.collapse(sums, 0, 2)[:count]


def _reference(
    runs: Array, sources: Array, values: Array, weights: Array | None = None, *, size: int
) -> Array:
    """The wide sums of `values[sources] * weights` over the first `size` runs, and then zeros."""
    terms = floats.widen(values[sources])
    if weights is not None:
        terms = floats.times(terms, lax.expand_dims(weights, range(1, terms.ndim)))
    ends = distinct_ids(lax.iota(np.int32, len(runs)), runs, len(runs), size)
    return _running_sums(terms, runs).at[ends].get(mode="fill", fill_value=0)


def _triton(
    runs: Array, sources: Array, values: Array, weights: Array | None = None, *, size: int
) -> Array:
    sums, carries = segments.run_sums(runs, sources, weights, values, size)
    owners = runs[:: segments.STRETCH]
    # The barrier keeps XLA from fusing these sums into the scatter, which would be far slower.
    carried = lax.optimization_barrier(_running_sums(carries, owners).ravel())
    add = sums.at[_ends(owners)].add
    return add(carried.reshape(carries.shape), unique_indices=True, **SKIP_PADDING)


def has_triton_sums(call: Call, values: Any, *weights: Any) -> bool:
    usable = Backend.TRITON in call.backends and triton_calls.takes(weights)
    return usable and segments.takes_rows_of(values)


def _fits_triton(call: Call, runs: Any, sources: Any, *terms: Any, size: int) -> bool:
    return size > 0 and has_triton_sums(call, *terms)


run_sums = Kernel(
    "run_sums", _reference, routes=[Route("triton", _triton, Backend.TRITON, _fits_triton)]
)
