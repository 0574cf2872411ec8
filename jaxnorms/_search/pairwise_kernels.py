"""Distances between all pairs of points.

Points are real, of shapes `(..., n, d)` and `(..., m, d)` with equal leading axes. A metric is
"squared_l2", "l2" or "l1".
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm, choose_scale, norm_from_three, squares_of, three_scales
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    on_accelerator,
)
from jaxnorms._core.stored import stored
from jaxnorms._core.sums import Term
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import norm_value
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import pairs as triton_pairs

# The native loops fill a vector with points. With fewer than this, most of it is padding.
PANEL_POINTS = 8

# A step of XLA's loop reads and writes all the sums, and so takes up to this many features.
CPU_RUN = 32

GPU_FEW_FEATURES = 8
# A GPU would cut a sum of far more spelled-out terms than this into several kernels.
GPU_RUN = 32


def _differences(x: Array, y: Array) -> Array:
    return floats.widen(x, y.dtype)[..., :, None, :] - floats.widen(y, x.dtype)[..., None, :, :]


def _term(offsets: Array, metric: str) -> Array:
    return offsets * lax.sign(offsets) if metric == "l1" else jnp.square(offsets)


def _distances(x: Array, y: Array, *, metric: str) -> Array:
    """The distances have the wide dtype of both sets."""
    if metric == "l2":
        x, y = floats.widen(x, y.dtype), floats.widen(y, x.dtype)
        return norm_value(x[..., :, None, :], y[..., None, :, :], (x.ndim,))
    return _term(_differences(x, y), metric).sum(-1)


# A GPU or TPU fuses the form above into one loop. The CPU would write out all (n, m, d)
# differences, and so would the transpose of a derivative anywhere. These take a feature at a time.


def features_of(*points: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in points]


def _sum_by_feature(
    term: Callable[[Array, Array], Array], x: Array, y: Array, unroll: int = 8
) -> Array:
    """`term` gets a column of `x` and a row of `y`, both wide."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, feature: list[Array]) -> tuple[Array, None]:
        column, row = (floats.widen(v, total.dtype) for v in feature)
        return total + term(column, row.mT), None

    unroll = unroll if isinstance(x.shape[-1], int) else 1  # JAX cannot unroll a symbolic length.
    # XLA cannot see that these are zeros. If it dropped them, either of the first two terms might
    # be the one that a fused multiply-add leaves unrounded.
    zeros = jnp.fmin(abs(lax.stop_gradient(_differences(x[..., :1], y[..., :1]))), 0).sum(-1)
    return lax.scan(add, zeros, features_of(x, y), unroll=unroll)[0]


def sums_in_order(x: Array, y: Array, metric: str) -> Array:
    """The distances before any root. A pair's bits do not depend on the shapes that it is in."""
    features, unroll = x.shape[-1], 8
    if isinstance(features, int) and features > unroll:
        # Features that were left over would be fused with what follows, and could round otherwise.
        steps = max(2, -(-features // CPU_RUN))
        unroll = -(-features // steps)
        padding = [(0, 0)] * (x.ndim - 1) + [(0, steps * unroll - features)]
        x, y = jnp.pad(x, padding), jnp.pad(y, padding)
    return _sum_by_feature(lambda a, b: _term(a - b, metric), x, y, unroll)


def squares_by_runs(x: Array, y: Array, at_once: bool) -> Array:
    """As `sums_in_order` of squares, for an accelerator. Runs of features are each summed apart.

    So they can be taken `at_once`, in two kernels but with a number for each pair and run, or in a
    loop. Both give the same bits.
    """
    features = x.shape[-1]
    count = -(-features // GPU_RUN)
    length = -(-features // count)
    padding = [(0, 0), (0, count * length - features)]
    runs = [jnp.pad(v, padding).reshape(len(v), count, length).transpose(1, 2, 0) for v in (x, y)]

    def run_sum(xs: Array, ys: Array) -> Array:
        total = jnp.fmin(abs(xs[0]), 0)[:, None]  # XLA cannot see that these are zeros either.
        for column, row in zip(xs, ys, strict=True):
            total += jnp.square(column[:, None] - row[None])
        return total

    if at_once:
        return functools.reduce(jnp.add, stored(jax.vmap(run_sum)(*runs)))
    add = lambda total, run: (total + run_sum(*run), None)
    return lax.scan(add, jnp.zeros((len(x), len(y)), x.dtype), runs)[0]


def scaled_squares(x: Array, y: Array, scale: Array) -> Array:
    """The squared distances after scaling. `scale` broadcasts against them."""
    return _sum_by_feature(lambda *pair: squares_of(pair, scale), x, y)


def _distances_by_feature(x: Array, y: Array, *, metric: str) -> Array:
    plain = sums_in_order(x, y, metric)
    if metric != "l2":
        return plain

    def safe() -> Array:
        scales = three_scales(floats.wide_dtype(x.dtype, y.dtype))
        return norm_from_three(*(scaled_squares(x, y, s) for s in scales)).value()

    # A pair that needs no scale keeps its first result, whatever the other points hold.
    first, x_tame, y_tame = jnp.sqrt(plain), _is_tame(x), _is_tame(y)
    mended = lambda: jnp.where(x_tame & y_tame.mT, first, safe())
    return lax.cond(x_tame.all() & y_tame.all(), lambda: first, mended)


def _is_tame(x: Array) -> Array:
    """For each point, whether the square of a difference of such numbers is zero or in range."""
    size = abs(floats.widen(x))
    return ((size == 0) | (choose_scale(size * size) == 1)).all(-1, keepdims=True)


def join_batch(x: Array, dim: int, axis: int) -> Array:
    """Joins the batch axis `dim` to the front of `axis`, which counts from the end."""
    x = jnp.moveaxis(x, dim, axis - 1)
    return lax.collapse(meshes.unshard(x, axis), x.ndim + axis - 1, x.ndim + axis + 1)


def split_batch(x: Array, axis: int, sizes: tuple[int, int]) -> tuple[list[Array], int]:
    axis += x.ndim
    return [x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])], axis


def batch_sizes(points: Array, dim: int) -> tuple[int, int]:
    return points.shape[dim], jnp.moveaxis(points, dim, 0).shape[-2]


def as_more_points(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    """If one set of points is shared, takes the batch for more points of the other."""
    (x, y), (x_dim, y_dim) = args, dims
    if y_dim is None and x_dim is not None:
        return split_batch(bind(join_batch(x, x_dim, -2), y)[0], -2, batch_sizes(x, x_dim))
    if x_dim is None and y_dim is not None and not any(meshes.spec_of(x)):
        return split_batch(bind(x, join_batch(y, y_dim, -2))[0], -1, batch_sizes(y, y_dim))
    return None


def l2_tangent(x: Array, y: Array, distances: Array, dx: Array, dy: Array) -> Array:
    """Each pair's direction times the difference of its tangents, a feature at a time."""
    norm = Norm.of(floats.finite_part(distances))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, feature: list[Array]) -> tuple[Array, None]:
        own, other, own_moved, other_moved = (floats.widen(v, total.dtype) for v in feature)
        # A pair that is not finitely far has no direction, even where its difference overflows.
        own, other = (jnp.where(jnp.isfinite(distances), v, 0) for v in (own, other.mT))
        direction = norm.direction_between(own, other)
        return total + direction * (own_moved - other_moved.mT), None

    unroll = 8 if isinstance(x.shape[-1], int) else 1
    zeros = _differences(dx[..., :0], dy[..., :0]).sum(-1)
    return lax.scan(add, zeros, features_of(x, y, dx, dy), unroll=unroll)[0]


def _distances_jvp(operands: Any, result: Array, tangents: Any, *, metric: str) -> list[Array]:
    if metric == "l2":
        (x, y), (dx, dy) = operands, tangents
        return [l2_tangent(x, y, result, dx, dy)]
    return [jax.jvp(functools.partial(_distances_by_feature, metric=metric), operands, tangents)[1]]


def layout_of(arrays: Any, kinds: Sequence[str]) -> partitioning.Layout:
    """Each of `kinds` labels the last two axes of an array: "n" and "m" points, or "d" features."""
    batch = partitioning.by_axis(arrays).labels
    labels = [[*own[:-2], *kind] for own, kind in zip(batch, kinds, strict=True)]
    return partitioning.Layout(labels, whole=["d"])


def _at_own_scales(x: Array, y: Array, *, metric: str) -> Array:
    """Divides each pair's differences by a power of two near the largest, which is held as a byte.

    The sums at three scales would take twice the arithmetic, and XLA would write out all three.
    """
    offsets = _differences(x, y)
    exponents = (lax.bitcast_convert_type(abs(offsets), np.int32) >> 23).astype(np.uint8)
    few = x.shape[-1] <= GPU_FEW_FEATURES  # These are spelled out, which spares a reduction.
    spelled_out = lambda join, terms: functools.reduce(join, jnp.unstack(terms, axis=-1))
    # The barrier keeps XLA from writing out a float for each pair in place of the byte.
    byte = spelled_out(lax.max, exponents) if few else lax.optimization_barrier(exponents.max(-1))
    largest = byte.astype(np.int32).clip(1, 253)
    power = lambda exponent: lax.bitcast_convert_type(exponent << 23, np.float32)
    squares = jnp.square(floats.pin(offsets * power(254 - largest)[..., None]))
    return jnp.sqrt(spelled_out(lax.add, squares) if few else squares.sum(-1)) * power(largest)


def native_term(metric: str) -> Term:
    return {"l1": Term.ABS, "inner_product": Term.PRODUCT}.get(metric, Term.SQUARE)


def _native_distances(x: Array, y: Array, *, metric: str) -> Array:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], y.shape[-2]), floats.wide_dtype(x.dtype, y.dtype))
    return calls.call("pairwise", result, x, y, term=native_term(metric), root=metric == "l2")


def _triton_distances(x: Array, y: Array, *, metric: str) -> Array:
    return triton_pairs.distances(floats.widen(x), floats.widen(y), metric)


def is_tiny(x: Any, y: Any) -> bool:
    return is_static(x, y) and x.size * y.shape[-2] < cpu_costs.CALL_OPERATIONS


def fits_native(call: Call, *_: Any, **__: Any) -> bool:
    return all(x.dtype in calls.DTYPES for x in call.operands)


def _native_distances_pay(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    fills_vectors = max(x.shape[-2], y.shape[-2]) >= PANEL_POINTS
    return not is_tiny(x, y) and (fills_vectors or metric == "l2")


def feature_loop_pays(call: Call, x: Any, y: Any, **_: Any) -> bool:
    if not call.on_cpu or is_tiny(x, y):
        return False
    return not is_static(x, y) or min(x.shape[-2], y.shape[-2]) >= PANEL_POINTS


def fits_triton(call: Call, x: Any, y: Any, **_: Any) -> bool:
    countable = max(*x.shape[-2:], y.shape[-2]) <= triton_pairs.MOST_POINTS
    return countable and triton_calls.takes(call.operands)


def _triton_distances_pay(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    return triton_pairs.distances_pay(x, y)


def _fits_own_scales(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    return metric == "l2" and is_static(x) and x.size > 0 and floats.below_float64(x, y)


exact_distances = Kernel(
    "pairwise",
    _distances,
    types=lambda x, y, metric: _differences(x, y).sum(-1),
    batch=lambda *args, **_: as_more_points(*args) or vmaps.as_leading_axis(*args),
    jvp=_distances_jvp,
    layout=lambda arrays, **_: layout_of(arrays, ["nd", "md", "nm"]),
    # One set's points stay apart, unless the other set is made of the same rows.
    mixes=lambda x, y, **_: [x[-1], *({x[-2]} & {y[-2]})],
    routes=[
        Route("native", _native_distances, Backend.NATIVE, fits_native, _native_distances_pay),
        Route("by_feature", _distances_by_feature, should=feature_loop_pays),
        Route("triton", _triton_distances, Backend.TRITON, fits_triton, _triton_distances_pay),
        Route("own_scales", _at_own_scales, can=_fits_own_scales, should=on_accelerator),
    ],
)
