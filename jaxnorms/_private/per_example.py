"""The clipped sum of per-example gradients, in whichever form each leaf's are held."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._clipping.rescale_kernel import valid_bound
from jaxnorms._core import floats, meshes
from jaxnorms._core.stored import stored
from jaxnorms._private import ghost_norms
from jaxnorms._private.clipped_sum_kernel import clip_weights, clipped_examples, sum_clipped
from jaxnorms._private.factors import Rows, whole
from jaxnorms._private.forms import Gradient, Held
from jaxnorms._private.pieces import Pieces
from jaxnorms._reductions.shards import Shards
from jaxnorms._rows.merge import merge_rows
from jaxnorms._rows.selected_rows import SelectedRows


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

    found, norm = _clip_and_sum(
        shards, [x for leaf in leaves for x in parts(*leaf)], max_norm, mask
    )
    sums = iter(found)
    return [
        x.grid.join([next(sums) for _ in x.gradients]).reshape(param.shape)
        if isinstance(x, Pieces)
        else next(sums)
        for x, param, _ in leaves
    ], norm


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
        finish = functools.partial(
            _sum_rows, dataclasses.replace(rows, ids=ids, values=values), like, table
        )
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
