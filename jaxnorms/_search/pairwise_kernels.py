"""Distances between all pairs of points, and the sums that their gradient needs.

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

from jaxnorms._core import cpu_costs, floats, meshes, sums, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import choose_scale, norm_from_three, squares_of, three_scales
from jaxnorms._core.routes import (
    Backend,
    Call,
    Form,
    Route,
    on_accelerator,
    on_one_accelerator,
)
from jaxnorms._core.stored import stored
from jaxnorms._core.sums import Term
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import norm_value
from jaxnorms._search.splits import Split
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import pairs as triton_pairs

# The native loops fill a vector with points. With fewer than this, most of it is padding.
PANEL_POINTS = 8

# Each native task has its own share of the other set's gradient, and so takes at least this many
# points, or four for each feature. All the shares are then small beside the distances.
TASK_POINTS = 512

# A step of XLA's loop reads and writes all the sums, and so takes up to this many features.
CPU_RUN = 32

GPU_FEW_FEATURES = 8
# A GPU would cut a sum of far more spelled-out terms than this into several kernels.
GPU_RUN = 32


# The sets whose gradients are wanted: 0 for `x`, and 1 for `y`.
Sides = tuple[int, ...]


def _differences(x: Array, y: Array) -> Array:
    return floats.widen(x, y.dtype)[..., :, None, :] - floats.widen(y, x.dtype)[..., None, :, :]


def _term(offsets: Array, metric: str) -> Array:
    return offsets * lax.sign(offsets) if metric == "l1" else jnp.square(offsets)


def _distances(x: Array, y: Array, *, metric: str) -> Array:
    """They have the wide dtype of both sets."""
    if metric == "l2":
        x, y = floats.widen(x, y.dtype), floats.widen(y, x.dtype)
        return norm_value(x[..., :, None, :], y[..., None, :, :], (x.ndim,))
    return _term(_differences(x, y), metric).sum(-1)


def _pulls(weights: Array, offsets: Array, metric: str) -> Array:
    slopes = lax.sign(offsets) if metric == "l1" else offsets if metric == "l2" else 2 * offsets
    # This is `floats.masked`. A GPU would write out `weights == 0`, which lacks the features' axis.
    finite = floats.finite_part(slopes)
    return weights * jnp.where(weights == finite, finite, slopes)


def _backward(weights: Array, x: Array, y: Array, *, metric: str, sides: Sides) -> list[Array]:
    """For each point of those `sides`, the sum over its pairs of `weights` times their slopes.

    For "l2" the weights hold the division by the distance. All three arrays have one wide dtype.
    """
    # The slope of a squared distance does not jump at zero, and needs no exact zero there.
    subtract = jnp.subtract if metric == "squared_l2" else floats.offset

    def gradient(side: int) -> Array:
        pair = x[..., None, :], y[..., None, :, :]
        offsets = subtract(pair[side], pair[1 - side])
        return _pulls(weights[..., None], offsets, metric).sum(-2 - side)

    return list(map(gradient, sides))


# A GPU or TPU fuses the forms above into one loop. The CPU would write out all (n, m, d)
# differences, and so would the transpose of a derivative anywhere. These take a feature at a time.


def _features(*points: Array) -> list[Array]:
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
    return lax.scan(add, zeros, _features(x, y), unroll=unroll)[0]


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


def _backward_by_feature(
    weights: Array, x: Array, y: Array, *, metric: str, sides: Sides
) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def one(side: int, feature: list[Array]) -> Array:
        pair = feature[0], feature[1].mT
        return _pulls(weights, pair[side] - pair[1 - side], metric).sum(-1 - side)

    features = stored(_features(x, y))
    return [jnp.moveaxis(lax.map(functools.partial(one, s), features), 0, -1) for s in sides]


def _join_batch(x: Array, dim: int, axis: int) -> Array:
    """Joins the batch axis `dim` to the front of `axis`, which counts from the end."""
    x = jnp.moveaxis(x, dim, axis - 1)
    return lax.collapse(meshes.unshard(x, axis), x.ndim + axis - 1, x.ndim + axis + 1)


def _split_batch(x: Array, axis: int, sizes: tuple[int, int]) -> tuple[list[Array], int]:
    axis += x.ndim
    return [x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])], axis


def _sizes(points: Array, dim: int) -> tuple[int, int]:
    return points.shape[dim], jnp.moveaxis(points, dim, 0).shape[-2]


def as_more_points(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    """If one set of points is shared, takes the batch for more points of the other."""
    (x, y), (x_dim, y_dim) = args, dims
    if y_dim is None and x_dim is not None:
        return _split_batch(bind(_join_batch(x, x_dim, -2), y)[0], -2, _sizes(x, x_dim))
    if x_dim is None and y_dim is not None and not any(meshes.spec_of(x)):
        return _split_batch(bind(x, _join_batch(y, y_dim, -2))[0], -1, _sizes(y, y_dim))
    return None


def _batch_backward(bind: Bind, args: Any, dims: BatchAxes, *, sides: Sides, **_: Any) -> Any:
    if None not in dims[1:]:
        return vmaps.as_leading_axis(bind, args, dims)

    def gradient(side: int) -> tuple[Array, int]:
        own, other, one = 1 + side, 2 - side, functools.partial(bind, sides=(side,))
        if dims[other] is not None:
            return vmaps.as_leading_axis(one, args, dims)[0][0], 0
        # These points are as large as the result, so only a copy of the others would cost anything.
        weights, points = vmaps.batch_in_front([args[0], args[own]], [dims[0], dims[own]])
        joined = {0: _join_batch(weights, 0, side - 2), own: _join_batch(points, 0, -2)}
        (found,) = one(*(joined.get(i, v) for i, v in enumerate(args)))
        (found,), axis = _split_batch(found, -2, _sizes(points, 0))
        return found, axis

    return tuple(zip(*map(gradient, sides), strict=True))


def _jvp(form: Form, operands: Any, _: Any, tangents: Any, **params: Any) -> list[Array]:
    return jax.tree.leaves(jax.jvp(functools.partial(form, **params), operands, tangents)[1])


def _distances_jvp(operands: Any, result: Array, tangents: Any, *, metric: str) -> list[Array]:
    if metric != "l2":
        return _jvp(_distances_by_feature, operands, result, tangents, metric=metric)
    (of_squares,) = _jvp(_distances_by_feature, operands, result, tangents, metric="squared_l2")
    return [of_squares * floats.inverse_or_zero(2 * result)]


def _distances_on_mesh(x: Any, y: Any, *, metric: str, **_: Any) -> Form | None:
    split = Split.of(x, y)
    local = functools.partial(exact_distances, metric=metric)
    return split and split.map(local, [split.x, split.y], [split.pairs])


def _backward_on_mesh(
    weights: Any, x: Any, y: Any, *, metric: str, sides: Sides, **_: Any
) -> Form | None:
    """Both gradients are split as the distances were, so their weights stay where they are."""
    if not (split := Split.of(x, y)):
        return None
    specs = split.x, split.y

    def local(*shards: Array) -> list[Array]:
        found = zip(sides, pulls(*shards, metric=metric, sides=sides), strict=True)
        return [lax.psum(part, specs[1 - side][-2] or ()) for side, part in found]

    return split.map(local, [split.pairs, *specs], [specs[side] for side in sides])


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


def _native_backward(
    weights: Array, x: Array, y: Array, *, metric: str, sides: Sides
) -> list[Array]:
    """The vectors go across one set's points. Across those of `y`, they need no transposing."""
    side = sides[0] if len(sides) == 1 else int(y.shape[-2] >= min(x.shape[-2], TASK_POINTS // 4))
    own, others = (y, x) if side else (x, y)
    cuts = -(-own.shape[-2] // max(TASK_POINTS, 4 * x.shape[-1]))
    shares = jax.ShapeDtypeStruct((*others.shape[:-2], cuts, *others.shape[-2:]), x.dtype)
    options: Any = {"term": native_term(metric), "transposed": bool(side)}
    types = [own, shares][: len(sides)]
    first, *rest = calls.call("pairwise_backward", types, weights, own, others, **options)
    found = [first if s == side else sums.total(rest[0], (x.ndim - 2,)) for s in sides]
    return [2 * v for v in found] if metric == "squared_l2" else found


def _backward_of_few_features(
    weights: Array, x: Array, y: Array, *, metric: str, sides: Sides
) -> list[Array]:
    """Puts the features between the two sets, so that the sums run along rows or down columns.

    A GPU was ten times slower at a sum that keeps both the first axis and a short last one.
    """
    subtract = jnp.subtract if metric == "squared_l2" else floats.offset
    pair = x[..., None], y.mT[..., None, :, :]
    terms = lambda side: _pulls(weights[..., None, :], subtract(pair[side], pair[1 - side]), metric)
    return [terms(1).sum(-3).mT if side else terms(0).sum(-1) for side in sides]


def _triton_distances(x: Array, y: Array, *, metric: str) -> Array:
    return triton_pairs.distances(floats.widen(x), floats.widen(y), metric)


def _triton_backward(
    weights: Array, x: Array, y: Array, *, metric: str, sides: Sides
) -> list[Array]:
    found = triton_pairs.pulls(weights, x, y, metric == "l1", sides)
    return [2 * v for v in found] if metric == "squared_l2" else found


def _is_tiny(x: Any, y: Any) -> bool:
    return is_static(x, y) and x.size * y.shape[-2] < cpu_costs.CALL_OPERATIONS


def _fits_native(call: Call, *_: Any, **__: Any) -> bool:
    return all(x.dtype in calls.DTYPES for x in call.operands)


def _native_distances_pay(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    fills_vectors = max(x.shape[-2], y.shape[-2]) >= PANEL_POINTS
    return not _is_tiny(x, y) and (fills_vectors or metric == "l2")


def _native_backward_pays(
    call: Call, weights: Any, x: Any, y: Any, *, metric: str, sides: Sides
) -> bool:
    # With few points XLA's vectors run along the features, unless those are few too.
    most = max((x, y)[side].shape[-2] for side in sides)
    panels = most >= PANEL_POINTS and x.shape[-1] < 4 * PANEL_POINTS
    return not _is_tiny(x, y) and (panels or min(x.shape[-2], y.shape[-2]) >= PANEL_POINTS)


def _feature_loop_pays(call: Call, *_: Any, **__: Any) -> bool:
    x, y = call.operands[-2:]
    if not call.on_cpu or _is_tiny(x, y):
        return False
    return not is_static(x, y) or min(x.shape[-2], y.shape[-2]) >= PANEL_POINTS


def _fits_triton(call: Call, *_: Any, **__: Any) -> bool:
    x, y = call.operands[-2:]
    countable = max(*x.shape[-2:], y.shape[-2]) <= triton_pairs.MOST_POINTS
    return countable and triton_calls.takes(call.operands)


def _triton_distances_pay(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    return triton_pairs.distances_pay(x, y)


def _triton_backward_pays(call: Call, weights: Any, x: Any, y: Any, **_: Any) -> bool:
    return triton_pairs.pulls_pay(x, y)


def _fits_own_scales(call: Call, x: Any, y: Any, *, metric: str) -> bool:
    return metric == "l2" and is_static(x) and x.size > 0 and floats.below_float64(x, y)


def _has_few_features(call: Call, weights: Any, x: Any, y: Any, **_: Any) -> bool:
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= GPU_FEW_FEATURES


exact_distances = Kernel(
    "pairwise",
    _distances,
    types=lambda x, y, metric: _differences(x, y).sum(-1),
    batch=lambda *args, **_: as_more_points(*args) or vmaps.as_leading_axis(*args),
    jvp=_distances_jvp,
    on_mesh=_distances_on_mesh,
    # One set's points stay apart, unless the other set is made of the same rows.
    mixes=lambda x, y, **_: [x[-1], *({x[-2]} & {y[-2]})],
    routes=[
        Route("native", _native_distances, Backend.NATIVE, _fits_native, _native_distances_pay),
        Route("by_feature", _distances_by_feature, should=_feature_loop_pays),
        Route("triton", _triton_distances, Backend.TRITON, _fits_triton, _triton_distances_pay),
        Route("own_scales", _at_own_scales, can=_fits_own_scales, should=on_accelerator),
    ],
)
pulls = Kernel(
    "pairwise_backward",
    _backward,
    batch=_batch_backward,
    jvp=functools.partial(_jvp, _backward_by_feature),
    linear=True,
    on_mesh=_backward_on_mesh,
    routes=[
        Route("native", _native_backward, Backend.NATIVE, _fits_native, _native_backward_pays),
        Route("by_feature", _backward_by_feature, should=_feature_loop_pays),
        Route("triton", _triton_backward, Backend.TRITON, _fits_triton, _triton_backward_pays),
        Route(
            "few_features",
            _backward_of_few_features,
            can=_has_few_features,
            should=on_one_accelerator,
        ),
    ],
    one_result_for_each="sides",
)
