"""A lazy step on tables that are split by rows, in which no row of them leaves its device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._rows.scatter import scatter_rows


def count(arrays: Sequence[Array], given: int | None) -> int:
    """How many shards a table's state and parameter have. Only an Explicit mesh says so itself."""
    if not arrays or given == 1:
        return 1
    shards = max(given or 1, *map(meshes.row_shards, arrays))
    return 1 if len(arrays[0]) % shards else shards


def step(
    update: Callable[[Array, list[Array]], tuple[Array, list[Array]]],
    rows: Array,
    gradient: Array,
    tables: Sequence[Array],
    stored: int,
    shards: int,
) -> tuple[Array, list[Array]]:
    """Applies `update` to the merged `rows` of `tables`, and writes back to the first `stored`.

    Any one shard may own all the rows. So every shard goes through them all, a piece at a time to
    bound the memory, and takes those of the others for padding. Only the updates are summed.
    """
    height, size = len(tables[0]) // shards, -(-len(rows) // shards)
    blocks = [x.reshape(shards, height, *x.shape[1:]) for x in tables]
    lead = max(blocks, key=meshes.row_shards)
    blocks = [meshes.spread_like(x, lead) for x in blocks]
    starts = meshes.spread_like(lax.iota(rows.dtype, shards)[:, None] * height, lead)
    # One more row shows an optimizer that tests for NaN what the other pieces hold.
    witness = floats.nan_unless(jnp.isfinite(gradient).all(), jnp.zeros_like(gradient[:1]))

    def piece(state: list[Array], part: tuple[Array, Array]) -> tuple[list[Array], Array]:
        local = jnp.pad(part[0], (0, 1), constant_values=-1)[None] - starts
        owned = (local >= 0) & (local < height)
        local = jnp.where(owned, local, height)
        values = meshes.spread_like(jnp.concatenate([part[1], witness])[None], lead)
        take = jax.vmap(lambda x, ids: meshes.take_rows(x, ids, mode="clip"))
        hit = [take(x, local) for x in [*state, *blocks[stored:]]]
        flat = lambda x: lax.collapse(x, 0, 2)
        found = update(flat(values), list(map(flat, hit)))
        updates, new = jax.tree.map(lambda x: x.reshape(*local.shape, *x.shape[1:]), found)
        updates = jnp.where(lax.expand_dims(owned, range(2, updates.ndim)), updates, 0)
        write = lambda x, values: scatter_rows(x, local, values, add=False)
        return list(map(write, state, new)), updates.sum(0)[:size]

    def pieces(x: Array, fill: int) -> Array:
        edges = [(0, shards * size - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges).reshape(shards, size, *x.shape[1:])

    state, updates = _scan(piece, blocks[:stored], (pieces(rows, -1), pieces(gradient, 0)))
    state = [meshes.placed_like(x.reshape(t.shape), t) for x, t in zip(state, tables, strict=False)]
    return lax.collapse(updates, 0, 2)[: len(rows)], state


def _scan(body: Callable[..., Any], carry: Any, parts: tuple[Array, ...]) -> tuple[Any, Array]:
    """`lax.scan`, which outside `jit` would compile the user's optimizer anew on every step."""
    if isinstance(parts[0], jax.core.Tracer):
        return lax.scan(body, carry, parts)
    results = []
    for i in range(len(parts[0])):
        carry, result = body(carry, tuple(x[i] for x in parts))
        results.append(result)
    return carry, jnp.stack(results)
