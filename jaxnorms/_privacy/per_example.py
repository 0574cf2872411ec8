"""The clipped sum of per-example gradients in any of their forms, at once or in microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._clipping.rescale_kernels import valid_bound
from jaxnorms._core import floats, meshes
from jaxnorms._core.stored import stored
from jaxnorms._privacy import ghost_norms
from jaxnorms._privacy.clipped_sum_kernel import clip_weights, clipped_examples, sum_clipped
from jaxnorms._privacy.factors import Rows, whole
from jaxnorms._privacy.forms import Gradient, Held
from jaxnorms._privacy.term_sums import Pieces
from jaxnorms._reductions.norm_kernel import Shards
from jaxnorms._rows.merge import merge_rows
from jaxnorms._rows.selected_rows import SelectedRows, is_sparse


def clip_and_sum(
    shards: Shards, leaves: Sequence[tuple[Gradient, Array, str | None]], max_norm: Any, mask: Array
) -> tuple[list[Any], Array]:
    """The sums of leaves that are clipped together, and the examples' norms.

    Each leaf comes with its parameter, and with its name if its sum is to stay sparse.
    """

    def parts(gradient: Any, param: Array, table: str | None) -> list[tuple[Held, Array, Any]]:
        if not isinstance(gradient, Pieces):
            return [(gradient, param, table)]
        array, boxes = whole(param).reshape(gradient.grid.within), gradient.grid.boxes
        return [
            (x, array[box.slices], None) for x, box in zip(gradient.gradients, boxes, strict=True)
        ]

    def joined(gradient: Any, param: Array, _: str | None) -> Any:
        if not isinstance(gradient, Pieces):
            return next(sums)
        return gradient.grid.join([next(sums) for _ in gradient.gradients]).reshape(param.shape)

    pieces = [x for leaf in leaves for x in parts(*leaf)]
    found, norm = _clip_and_sum(shards, pieces, max_norm, mask)
    sums = iter(found)
    return [joined(*leaf) for leaf in leaves], norm


def _clip_and_sum(
    shards: Shards, leaves: Sequence[tuple[Held, Array, str | None]], max_norm: Any, mask: Array
) -> tuple[list[Any], Array]:
    # The bound holds only if the norms are those of the very numbers that are summed.
    leaves = [(stored(gradient), param, table) for gradient, param, table in leaves]
    dense = [gradient for gradient, _, _ in leaves if not isinstance(gradient, list)]
    factored = {i: _start(*leaf) for i, leaf in enumerate(leaves) if isinstance(leaf[0], list)}
    dtype = floats.wide_dtype(*(param.dtype for _, param, _ in leaves))
    # A factored leaf counts towards the norm through small arrays that have the same norm.
    stand_ins = [x for arrays, _ in factored.values() for x in arrays]
    if not (dense or stand_ins):
        stand_ins = [jnp.zeros_like(mask, dtype)]
    arrays = dense, stand_ins, valid_bound(jnp.asarray(max_norm, dtype)), mask
    dense, stand_ins, bound, mask = meshes.vary_together(arrays, except_along=shards.axis_names)

    totals, norm = sum_clipped(shards, dense, stand_ins, bound, mask)
    weights, dense_sums = clip_weights(norm, bound, mask), iter(totals)
    finish = {i: finish for i, (_, finish) in factored.items()}
    sums = [finish[i](weights) if i in finish else next(dense_sums) for i in range(len(leaves))]
    dtypes = (floats.widen(param).dtype for _, param, _ in leaves)
    return [x.astype(dtype) for x, dtype in zip(sums, dtypes, strict=True)], norm.value()


def _start(terms: Any, param: Array, table: str | None) -> tuple[list[Array], Callable[[Any], Any]]:
    """Arrays that have the examples' norms, and a function from their weights to the sum."""
    like = floats.widen(param)
    if not terms:
        return [], lambda _: jnp.zeros_like(like)
    if isinstance(rows := terms[0], Rows):
        ids, values = merge_rows(rows.ids, rows.values, rows.height)
        merged = dataclasses.replace(rows, ids=ids, values=values)
        finish = functools.partial(_sum_rows, merged, like, table)
    else:
        units = [ghost_norms.Units.of(term) for term in terms]
        values = ghost_norms.example_norms(units)
        finish = functools.partial(ghost_norms.weighted_sum, units, like=like)
    return [meshes.vary_along(values, meshes.varying_axes(param))], finish


def _sum_rows(rows: Rows, like: Array, table: str | None, weights: Any) -> Any:
    ids, values = rows.ids, clipped_examples(rows.values, *weights)
    if table:
        ids, values = (lax.collapse(meshes.unshard(x, 0), 0, 2) for x in (ids, values))
        return SelectedRows(ids, values.reshape(len(ids), *like.shape[1:]), rows.height)
    add = lambda ids, values: Rows(ids, values, rows.height, rows.flipped).dense(like.shape)
    return jax.jit(meshes.auto_sharded(add, like))(ids, values)


def in_microbatches(
    fun: Callable[[list[Array], Array], tuple[list[Any], Any]],
    examples: list[Array],
    mask: Array,
    size: int | None,
) -> tuple[list[Any], Any]:
    """`fun` gives sums over the examples that `mask` picks, and a tree of per-example arrays."""
    if size is None or not len(mask):
        return fun(examples, mask)
    # A microbatch takes every so many examples, and so has a share of each device's.
    shards = meshes.shards_along(mask)
    own = len(mask) // shards
    each = max(1, size // shards)
    steps = -(-own // each)

    def cut(x: Array, padding: Callable[[Array], Array] = lambda x: x) -> Array:
        x = x.reshape(shards, own, *x.shape[1:])
        x = jnp.concatenate([x, jnp.repeat(padding(x[:, :1]), each * steps - own, 1)], 1)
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
