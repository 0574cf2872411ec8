"""The routes that call the native library."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping import backward_kernels as projection
from jaxnorms._clipping import rescale_kernel as clips
from jaxnorms._core import cpu_costs as plan
from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._core.cpu_xla import exact_sums
from jaxnorms._core.norm import Norm
from jaxnorms._core.sums import Term
from jaxnorms._layers import layer_kernels as layers
from jaxnorms._native.calls import native_view, weight_groups
from jaxnorms._private import clipped_sum_kernel as examples
from jaxnorms._reductions import integer_mean_kernel as integers
from jaxnorms._reductions import leaf_sums_kernel as leaves
from jaxnorms._reductions import mean_kernel as means
from jaxnorms._reductions import norm_kernel as norms
from jaxnorms._rows import merge, scatter
from jaxnorms._search import pairwise_kernels as pairs
from jaxnorms._search import search_kernel as search
from jaxnorms._sparse import bag_kernels as bags


def _call(
    handler: str,
    results: Sequence[Any],
    *operands: Array,
    over: int | None = None,
    **attributes: Any,
) -> list[Array]:
    """The first result takes the memory of operand number `over`."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    aliases = {} if over is None else {over: 0}
    call = jax.ffi.ffi_call(f"jaxnorms_{handler}", types, input_output_aliases=aliases)
    return list(call(*operands, **attributes))


def _view(operands: Sequence[Array], axes: Axes, subtract: bool = False) -> dict[str, Any]:
    view = native_view(operands, axes, subtract)
    assert view is not None, "the plan has checked this"
    return view


def _reduced(x: Array, axes: Axes, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kept_shape(x.shape, axes), dtype or floats.wide_dtype(x.dtype))


@sums.kernel.route("native")
def _sum(*operands: Array, how: sums.Sum) -> list[Array]:
    view = _view(operands, how.axes, subtract=len(operands) == 2)
    result = _reduced(operands[0], how.axes, how.dtype)
    return _call("sum", [result], *operands, term=np.int64(how.term), **view)


@leaves.kernel.route("native")
def _each(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    results = [_reduced(x, tuple(range(leading, x.ndim))) for x in xs]
    return _call("each", results, *xs, term=np.int64(term), root=root, leading=np.int64(leading))


@means.kernel.route("native")
def _mean(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> list[Array]:
    terms = np.float64(math.prod(x.shape[axis] for axis in axes))
    if not count:
        return _call("mean", [_reduced(x, axes, dtype)], x, divisor=terms, **_view([x], axes))
    # The divisor cannot be known here. A power of two keeps a float64 sum in range.
    by = 2.0 ** math.frexp(terms)[1]
    (mean,) = _call("mean", [_reduced(x, axes, np.float64)], x, divisor=by, **_view([x], axes))
    return [(mean * (by / means.divisor(x, *count, axes=axes, dtype=np.float64))).astype(dtype)]


@integers.count_kernel.route("native")
def _count(mask: Array, *, axes: Axes, dtype: np.dtype) -> Sequence[Array]:
    return _sum(mask, how=sums.Sum(Term.IDENTITY, axes, dtype))


@integers.mean_kernel.route("native")
def _integer_mean(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    (rounded,) = _sum(x, how=sums.Sum(Term.IDENTITY, axes, np.dtype(np.float64)))
    return integers.divide_sums(exact_sums(rounded, x, axes), x, *mask, axes=axes)


@norms.kernel.route("native")
def _norm(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    part = _reduced(operands[0], axes[0])
    return _call("norm", [part, part], *operands, **_view(operands, axes[0], subtract))


@projection.kernel.route("native")
def _along(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    result = _reduced(x, axes)
    half = projection.half_factor(root, scale)
    half = jnp.broadcast_to(lax.squeeze(half, axes), result.shape).astype(np.float64)
    (sums,) = _call("along", [result], half, x, dout, **_view([x, dout], axes, subtract=True))
    return [lax.expand_dims(sums, axes).astype(root.dtype)]


def _all_if_none(axes: Axes | None, x: Array) -> Axes:
    return tuple(range(x.ndim)) if axes is None else axes


@clips.clip_kernel.route("native_rows")
def _clip_rows(bound: Array, x: Array, *, axes: Axes | None, unit: bool = False) -> list[Array]:
    axes = _all_if_none(axes, x)
    part = _reduced(x, axes)
    return _call("scale_rows", [part, part, x], bound, x, unit=unit, **_view([x], axes))


@clips.normalize_kernel.route("native_rows")
def _normalize_rows(eps: Array, x: Array, *, axes: Axes) -> Sequence[Array]:
    return _clip_rows(eps, x, axes=axes, unit=True)


@clips.clip_kernel.route("native_factors")
def _clip(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    """One call gives the norm and the factors, which in XLA would be a dozen scalar steps."""
    reduced = _all_if_none(axes, xs[0])
    part = _reduced(xs[0], reduced)
    small = plan.natively_scaled(xs) if part.size == 1 else []
    # Where the program computes a 16-bit array, XLA would also keep a float32 copy to scale.
    stored = [lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x for x in xs]
    results = [part] * 4 + [xs[i] for i in small]
    attributes: dict[str, Any] = _view(xs, reduced) | {"scaled": np.array(small, np.int64)}
    root, scale, a, b, *scaled = _call("clip_factors", results, bound, *stored, **attributes)
    done = dict(zip(small, scaled, strict=True))
    clipped = [
        done[i] if i in done else clips.apply_factors(x, axes, a, b) for i, x in enumerate(stored)
    ]
    return [root, scale, *clipped]


def _per_row(x: Array, axes: Axes) -> jax.ShapeDtypeStruct:
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return jax.ShapeDtypeStruct(shape, floats.wide_dtype(x.dtype))


def _columns(x: Array, axes: Axes) -> np.int64:
    return np.int64(math.prod(x.shape[axis] for axis in axes))


@projection.across_kernel.route("native")
def _across(
    x: Array,
    dout: Array,
    root: Array,
    scale: Array,
    whole: Array,
    *factors: Array,
    axes: Axes,
    over: int | None = None,
) -> list[Array]:
    row = _per_row(x, axes)
    parts = *Norm(root, scale).inverse(), (~whole).astype(row.dtype), *factors
    parts = tuple(jnp.broadcast_to(part, row.shape) for part in parts)
    return _call("across", [x, row], x, dout, *parts, over=over, columns=_columns(x, axes))


@layers.forward_kernel.route("native")
def _layer(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    moments = [_per_row(x, axes)] * (2 * len(weights) * saved)
    return _call("layer", [x, *moments], eps, x, *weights, columns=_columns(x, axes))


@layers.backward_kernel.route("native")
def _layer_backward(
    x: Array,
    dout: Array,
    scale: Array,
    *moments: Array,
    axes: Axes,
    shared: Axes,
    over: int | None = None,
) -> list[Array]:
    """Each task sums the weights' gradients over its own rows, and those sums are added here."""
    columns, summed = _columns(x, axes), _per_row(x, shared)
    groups, rows = (
        weight_groups(x, summed.shape, axes),
        plan.rows_per_task(int(columns) * x.dtype.itemsize),
    )
    partial = jax.ShapeDtypeStruct(
        (groups, int(-(-x.size // (groups * columns * rows))), int(columns)), scale.dtype
    )
    results = [x, _per_row(x, axes), *[partial] * (len(moments) // 2)]
    dx, along, *parts = _call(
        "layer_backward", results, x, dout, scale, *moments, over=over, columns=columns
    )
    return [dx, along, *(sums.total(part, (1,)).reshape(summed.shape) for part in parts)]


for _kernel in (projection.across_kernel, layers.backward_kernel):
    _kernel.route("native_in_place")(functools.partial(_kernel.routes["native"], over=1))


@examples.kernel.route("native")
def _clipped_sum(max_norm: Array, where: Array, *xs: Array, summed: int) -> list[Array]:
    values = sum(math.prod(x.shape[1:]) for x in xs[:summed])
    scratch = plan.example_groups(where.size, values) - 1, values
    shapes = [where.shape, where.shape, scratch, *(x.shape[1:] for x in xs[:summed])]
    results = [jax.ShapeDtypeStruct(shape, max_norm.dtype) for shape in shapes]
    root, scale, _, *totals = _call("clipped_sum", results, max_norm, where, *xs)
    return [root, scale, *totals]


def _metric(metric: str) -> dict[str, Any]:
    term = {"l1": Term.ABS, "inner_product": Term.PRODUCT}.get(metric, Term.SQUARE)
    return {"term": np.int64(term), "root": metric == "l2"}


@pairs.distances_kernel.route("native")
def _pairwise(x: Array, y: Array, *, metric: str) -> list[Array]:
    shape, dtype = (*x.shape[:-1], y.shape[-2]), floats.wide_dtype(x.dtype, y.dtype)
    return _call("pairwise", [jax.ShapeDtypeStruct(shape, dtype)], x, y, **_metric(metric))


@pairs.pull_kernel.route("native")
def _pull(weights: Array, x: Array, y: Array, *, metric: str, transposed: bool) -> list[Array]:
    term = _metric(metric)["term"]
    (pull,) = _call("pull", [x], weights, x, y, term=term, transposed=transposed)
    return [2 * pull if metric == "squared_l2" else pull]


@search.kernel.route("native")
@search.on_matrices
def _nearest(x: Array, *rest: Array, how: search.Search, batch: tuple[int, ...]) -> list[Array]:
    shape = (*batch, x.shape[-2], how.k)
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.int32, x.dtype)]
    return _call("nearest", results, x, *rest, unit=how.metric == "cosine", **_metric(how.metric))


@merge.kernel.route("native")
def _merge(rows: Array, values: Array, *, height: int) -> list[Array]:
    return _call("merge", [rows, _reduced(values, ())], rows, values, height=np.int64(height))


@bags.merge_kernel.route("native")
def _merge_bags(
    ids: Array, values: Array, weights: Array, *, height: int, size: int
) -> list[Array]:
    rows = jax.ShapeDtypeStruct((*ids.shape[:-2], size), ids.dtype)
    sums = jax.ShapeDtypeStruct(rows.shape + values.shape[ids.ndim - 1 :], weights.dtype)
    return _call("merge", [rows, sums], ids, values, weights, height=np.int64(height))


@bags.sum_kernel.route("native")
def _bag(table: Array, ids: Array, weights: Array, *, shards: int) -> list[Array]:
    sums = jax.ShapeDtypeStruct(ids.shape[:-1] + table.shape[1:], weights.dtype)
    return _call("bag", [sums], table, ids, weights)


@bags.spread_kernel.route("native")
def _spread(like: Array, ids: Array, values: Array, weights: Array) -> list[Array]:
    return _call("spread", [_reduced(like, (), weights.dtype)], ids, values, weights)


@scatter.kernel.route("native")
def _scatter(table: Array, rows: Array, values: Array, *, add: bool) -> Sequence[Array]:
    if add:
        values += jnp.take(table, rows, axis=0, mode="clip")
    return _call("set_rows", [table], table, rows, values, over=0)
