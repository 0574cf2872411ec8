"""Runs a sum over examples on a few of them at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._rows.selected_rows import SelectedRows, is_sparse


def in_microbatches(
    fun: Callable[[list[Array], Array], tuple[list[Any], Any]],
    examples: list[Array],
    mask: Array,
    size: int | None,
) -> tuple[list[Any], Any]:
    """`fun` gives sums over the examples that `mask` picks, and a tree of per-example arrays."""
    if size is None or size >= len(mask):
        return fun(examples, mask)
    # A microbatch takes every so many examples, and so has a share of each device's.
    shards = meshes.row_shards(mask)
    own = len(mask) // shards
    steps = -(-own // max(1, size // shards))
    each = -(-own // steps)

    def cut(x: Array, padding: Callable[[Array], Array] = lambda x: x) -> Array:
        x = x.reshape(shards, own, *x.shape[1:])
        x = jnp.concatenate([x, padding(x[:, : each * steps - own])], 1)
        return lax.collapse(jnp.moveaxis(x.reshape(shards, each, steps, *x.shape[2:]), 2, 0), 1, 3)

    def join(x: Array) -> Array:
        x = lax.collapse(jnp.moveaxis(x.reshape(steps, shards, each, *x.shape[2:]), 0, 2), 1, 3)
        return lax.collapse(x[:, :own], 0, 2)

    def step(totals: list[Any], inputs: Any) -> tuple[list[Any], Any]:
        sums, each_example = fun(*inputs)
        rows = [(x.rows, x.values) if is_sparse(x) else None for x in sums]
        totals = [None if t is None else t + x for t, x in zip(totals, sums, strict=True)]
        return totals, (rows, each_example)

    inputs = [cut(x) for x in examples], cut(mask, jnp.zeros_like)
    types = jax.eval_shape(lambda: fun(*jax.tree.map(lambda x: x[0], inputs))[0])
    zeros = [
        None if is_sparse(x) else meshes.typed_like(jnp.zeros(x.shape, x.dtype), x) for x in types
    ]
    totals, (rows, each_example) = lax.scan(step, zeros, inputs)
    sums = [
        _joined(parts[0], parts[1], x.height) if is_sparse(x) else total
        for x, total, parts in zip(types, totals, rows, strict=True)
    ]
    return sums, jax.tree.map(join, each_example)


def _joined(rows: Array, values: Array, height: int) -> SelectedRows:
    return SelectedRows(lax.collapse(rows, 0, 2), lax.collapse(values, 0, 2), height)
