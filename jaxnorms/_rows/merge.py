"""Sorts row ids and sums the values of equal ones, in a list whose length is static."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import inline_jit
from jaxnorms._core.routes import Backend, Call, Form, Route
from jaxnorms._native import calls
from jaxnorms._rows.row_sums import fits_native, row_sums
from jaxnorms._rows.runs import (
    SKIP_PADDING,
    distinct_ids,
    has_triton_sums,
    numbered_runs,
    run_sums,
    sorted_ids,
)


@functools.partial(inline_jit, static_argnums=2)
def merge_rows(rows: Array, values: Array, height: int) -> Sequence[Array]:
    """Merges each list in `rows` of shape `(..., n)` and `values` of shape `(..., n, *row)`.

    Returns the distinct ids in `[0, height)` and their wide sums, padded with `height` and zeros.
    """
    rows, values = meshes.unshard(rows, -1), meshes.unshard(values, rows.ndim - 1)
    merge = functools.partial(_merge, height=height, size=None)
    return meshes.around_reduced(merge, *meshes.vary_together((rows, values)))


@functools.partial(inline_jit, static_argnums=(3, 4))
def merge_bags(
    ids: Array, values: Array, weights: Array, height: int, size: int
) -> Sequence[Array]:
    """The rows of `table_gradient` that are hit, as `merge_rows` and then `resized` give them."""
    flat = (lax.collapse(x, 0, ids.ndim - 1) for x in (ids, values, weights))
    merge = functools.partial(_merge, height=height, size=size)
    return meshes.on_each_device(merge, *meshes.vary_together(list(flat)))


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


def _for_each_list(merge: Form) -> Form:
    """Maps a merge of one list over any leading axes."""

    def mapped(ids: Array, values: Array, *weights: Array, **params: Any) -> Any:
        if ids.ndim > 1 + len(weights):
            return jax.vmap(lambda *lists: mapped(*lists, **params))(ids, values, *weights)
        return merge(ids, values, *weights, **params)

    return mapped


@_for_each_list
def _reference(
    ids: Array, values: Array, *weights: Array, height: int, size: int | None
) -> tuple[Array, Array]:
    """Bags come with `weights` and a `size`, and their ids have one more axis."""
    length, (ordered, order) = size or ids.size, sorted_ids(ids, height)
    runs = numbered_runs(ordered, height)
    rows = jnp.full_like(ordered, height, shape=length).at[runs].min(ordered, **SKIP_PADDING)
    zeros = jnp.zeros_like(values, shape=(length, *values.shape[1:]))
    zeros = floats.widen(zeros, *(w.dtype for w in weights))
    places = jnp.zeros_like(runs).at[order].set(runs, unique_indices=True).reshape(ids.shape)
    return rows, _if_all_fit(
        row_sums(zeros, places, values, *weights, dtype=zeros.dtype), runs, size
    )


def _if_all_fit(sums: Array, runs: Array, size: int | None) -> Array:
    return sums if size is None else floats.nan_unless(runs.max(initial=0) < size, sums)


def _types(ids: Array, values: Array, *weights: Array, **params: Any) -> tuple[Array, Array]:
    return _reference(ids, values, *weights, **params) if weights else (ids, floats.widen(values))


def _jvp(operands: Any, results: Any, tangents: Any, **params: Any) -> list[Array | None]:
    """The sums are linear in the values, and in the weights."""
    ids, values, *weights = operands
    sums = meshes.auto_sharded(lambda *args: _reference(*args, **params)[1], results[1])
    tangent = sums(ids, tangents[1], *weights)
    return [None, tangent + sums(ids, values, tangents[2]) if weights else tangent]


def _native(*operands: Array, height: int, size: int | None) -> Any:
    types = jax.eval_shape(functools.partial(_types, height=height, size=size), *operands)
    return calls.call("merge", types, *operands, height=height)


@_for_each_list
def _in_order(
    ids: Array, values: Array, *weights: Array, height: int, size: int | None
) -> tuple[Array, Array]:
    length, (ordered, order) = size or ids.size, sorted_ids(ids, height)
    runs = numbered_runs(ordered, height)
    sources = order // ids.shape[-1] if weights else order
    sums = run_sums(runs, sources, values, *(w.ravel()[order] for w in weights), size=length)
    return distinct_ids(ordered, runs, height, length), _if_all_fit(sums, runs, size)


def _has_ids(call: Call, ids: Any, values: Any, *_: Any, **__: Any) -> bool:
    return is_static(ids, values) and ids.size > 0


def _order_pays(call: Call, ids: Any, values: Any, *weights: Any, **_: Any) -> bool:
    """For bags, XLA would write out a term for every id, which the Triton kernel does not."""
    return not call.on_cpu and (
        not weights or (ids.ndim == 2 and has_triton_sums(call, values, *weights))
    )


_merge: Kernel = Kernel(
    "merge",
    _reference,
    _types,
    vmaps.as_leading_axis,
    _jvp,
    linear=True,
    routes=[
        Route("native", _native, Backend.NATIVE, fits_native),
        Route("in_order", _in_order, can=_has_ids, should=_order_pays),
    ],
)
