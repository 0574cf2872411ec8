"""Distances between all pairs of points, and the sums that their gradient needs.

Points are real, of shapes `(..., n, d)` and `(..., m, d)` with equal leading axes. A metric is
"squared_l2", "l2" or "l1".
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Form, Kernel, batch_in_front
from jaxnorms._core.norm import Norm, choose_scale, safe_sqrt, scale_to_the
from jaxnorms._core.stored import stored
from jaxnorms._reductions import norm_kernel as norms
from jaxnorms._search.splits import Split

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def exact_distances(x: Array, y: Array, metric: str) -> Array:
    """They have the wide dtype of both sets."""
    return distances_kernel.bind(x, y, metric=metric)[0]


def exact_pulls(weights: Array, x: Array, y: Array, *, metric: str) -> tuple[Array, Array]:
    """The sums of `weights[i, j] * slope(x[i] - y[j])` over `j`, and of their negatives over `i`.

    For "l2" the weights hold the division by the distance. All three have one wide dtype.
    """
    (on_x,) = pull_kernel.bind(weights, x, y, metric=metric, transposed=False)
    (on_y,) = pull_kernel.bind(weights, y, x, metric=metric, transposed=True)
    return on_x, on_y


def matmul_distances(x: Array, y: Array, metric: str) -> Array:
    """Each point is scaled so that its squares fit, and each pair is taken at the lesser scale."""

    def fitted(points: Array) -> tuple[Array, Array, Array]:
        points = floats.widen(points, floats.wide_dtype(x.dtype, y.dtype))
        scale = choose_scale(lax.stop_gradient(jnp.square(points).sum(-1, keepdims=True)))
        scale = scale if metric == "l2" else jnp.minimum(scale, 1)
        points = floats.pin(floats.times(points, scale))
        return points, jnp.square(points).sum(-1, keepdims=True), scale

    (x, x_squares, x_scale), (y, y_squares, y_scale) = fitted(x), fitted(y)
    scale = jnp.minimum(x_scale, y_scale.mT)
    a, b = (scale * scale_to_the(own, -1) for own in (x_scale, y_scale.mT))
    scaled = x_squares * a * a + y_squares.mT * b * b - matmul(x, y.mT) * (2 * a * b)
    # Only the value is raised to zero. The derivative of the formula is right on either side.
    scaled -= lax.stop_gradient(jnp.minimum(scaled, 0))
    back = jnp.maximum(scale_to_the(x_scale, -1), scale_to_the(y_scale.mT, -1))
    return (
        floats.times(safe_sqrt(scaled), back)
        if metric == "l2"
        else floats.times(scaled, back, back)
    )


def _differences(x: Array, y: Array) -> Array:
    return floats.widen(x, y.dtype)[..., :, None, :] - floats.widen(y, x.dtype)[..., None, :, :]


def _term(offsets: Array, metric: str) -> Array:
    return offsets * lax.sign(offsets) if metric == "l1" else jnp.square(offsets)


def _distances(x: Array, y: Array, *, metric: str) -> list[Array]:
    if metric == "l2":
        x, y = floats.widen(x, y.dtype), floats.widen(y, x.dtype)
        return [norms.norm(x[..., :, None, :], y[..., None, :, :], (x.ndim,)).value()]
    return [_term(_differences(x, y), metric).sum(-1)]


def _slope(offsets: Array, metric: str) -> Array:
    return lax.sign(offsets) if metric == "l1" else offsets if metric == "l2" else 2 * offsets


def _pull(weights: Array, x: Array, y: Array, *, metric: str, transposed: bool) -> list[Array]:
    # The slope of a squared distance does not jump at zero, and needs no exact zero there.
    subtract = jnp.subtract if metric == "squared_l2" else floats.offset
    if transposed:
        offsets = subtract(x[..., None, :, :], y[..., None, :])
    else:
        offsets = subtract(x[..., None, :], y[..., None, :, :])
    return [(weights[..., None] * _slope(offsets, metric)).sum(-3 if transposed else -2)]


# A GPU or TPU fuses the forms above into one loop. The CPU would write out all (n, m, d)
# differences, and so would the transpose of a derivative anywhere. These take a feature at a time.


def _features(*points: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in points]


def sum_by_feature(term: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`term` gets a column of `x` and a row of `y`, both wide."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, feature: list[Array]) -> tuple[Array, None]:
        column, row = (floats.widen(v, total.dtype) for v in feature)
        return total + term(column, row.mT), None

    unroll = 8 if isinstance(x.shape[-1], int) else 1  # JAX cannot unroll a symbolic length.
    return lax.scan(
        add, _differences(x[..., :0], y[..., :0]).sum(-1), _features(x, y), unroll=unroll
    )[0]


def distances_by_feature(x: Array, y: Array, *, metric: str) -> list[Array]:
    plain = lambda: sum_by_feature(lambda a, b: _term(a - b, metric), x, y)
    if metric != "l2":
        return [plain()]
    scales = norms.scales(jnp.zeros((), floats.wide_dtype(x.dtype, y.dtype)))

    def safe() -> Array:
        terms = (lambda *pair, scale=scale: norms.squares(pair, scale) for scale in scales)
        return Norm(*norms.pick(*(sum_by_feature(term, x, y) for term in terms))).value()

    # A pair that needs no scale keeps its first result, whatever the other points hold.
    first, x_tame, y_tame = jnp.sqrt(plain()), _is_tame(x), _is_tame(y)
    mended = lambda: jnp.where(x_tame & y_tame.mT, first, safe())
    return [lax.cond(x_tame.all() & y_tame.all(), lambda: first, mended)]


def _is_tame(x: Array) -> Array:
    """For each point, whether the square of a difference of such numbers is zero or in range."""
    size = abs(floats.widen(x))
    return ((size == 0) | (choose_scale(size * size) == 1)).all(-1, keepdims=True)


def pull_by_feature(
    weights: Array, x: Array, y: Array, *, metric: str, transposed: bool
) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def pull(feature: list[Array]) -> Array:
        if transposed:
            return (weights * _slope(feature[0].mT - feature[1], metric)).sum(-2)
        return (weights * _slope(feature[0] - feature[1].mT, metric)).sum(-1)

    return [jnp.moveaxis(lax.map(pull, stored(_features(x, y))), 0, -1)]


def join_batch(x: Array, dim: int, axis: int) -> Array:
    """Joins the batch axis `dim` to the front of `axis`, which counts from the end."""
    x = jnp.moveaxis(x, dim, axis - 1)
    return lax.collapse(meshes.unshard(x, axis), x.ndim + axis - 1, x.ndim + axis + 1)


def split_batch(x: Array, axis: int, sizes: tuple[int, int]) -> tuple[list[Array], list[int]]:
    axis += x.ndim
    return [x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])], [axis]


def _sizes(points: Array, dim: int) -> tuple[int, int]:
    return points.shape[dim], jnp.moveaxis(points, dim, 0).shape[-2]


def batch_pairs(
    pairwise: Callable[[Array, Array], Array], args: Sequence[Array], dims: BatchAxes
) -> tuple[list[Array], list[int]] | None:
    """If one set of points is shared, takes the batch for more points of the other."""
    (x, y), (x_dim, y_dim) = args, dims
    if y_dim is None and x_dim is not None:
        return split_batch(pairwise(join_batch(x, x_dim, -2), y), -2, _sizes(x, x_dim))
    if x_dim is None and y_dim is not None and not any(meshes.spec_of(x)):
        return split_batch(pairwise(x, join_batch(y, y_dim, -2)), -1, _sizes(y, y_dim))
    return None


def _batch_distances(args: Sequence[Array], dims: BatchAxes, *, metric: str) -> Any:
    joined = batch_pairs(functools.partial(exact_distances, metric=metric), args, dims)
    return joined or (distances_kernel.bind(*batch_in_front(args, dims), metric=metric), [0])


def _batch_pull(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
    if dims[2] is not None:
        return pull_kernel.bind(*batch_in_front(args, dims), **params), [0]
    # Here `x` is as large as the result, so only a copy of `y` would cost anything.
    weights, x = batch_in_front(args[:2], dims[:2])
    joined = join_batch(weights, 0, -1 if params["transposed"] else -2), join_batch(x, 0, -2)
    (pull,) = pull_kernel.bind(*joined, args[2], **params)
    return split_batch(pull, -2, _sizes(x, 0))


def _jvp(form: Form, operands: Sequence[Array], _: object, tangents: Any, **params: Any) -> Any:
    return jax.jvp(functools.partial(form, **params), tuple(operands), tuple(tangents))[1]


def _distances_jvp(operands: Any, results: Sequence[Array], tangents: Any, *, metric: str) -> Any:
    if metric != "l2":
        return _jvp(distances_by_feature, operands, results, tangents, metric=metric)
    (of_squares,) = _jvp(distances_by_feature, operands, results, tangents, metric="squared_l2")
    return [of_squares * floats.inverse_or_zero(2 * results[0])]


def _distances_on_mesh(x: Any, y: Any, *, metric: str) -> Form | None:
    split = Split.of(x, y)
    local = functools.partial(distances_kernel.bind, metric=metric)
    return split and split.map(local, [split.x, split.y], [split.pairs])


def _pull_on_mesh(weights: Any, x: Any, y: Any, *, metric: str, transposed: bool) -> Form | None:
    """Both pulls are split as the distances were, so their weights stay where they are."""
    if not (split := Split.of(y, x) if transposed else Split.of(x, y)):
        return None
    own, other = (split.y, split.x) if transposed else (split.x, split.y)

    def local(*shards: Array) -> list[Array]:
        return lax.psum(
            pull_kernel.bind(*shards, metric=metric, transposed=transposed), other[-2] or ()
        )

    return split.map(local, [split.pairs, own, other], [own])


distances_kernel = Kernel(
    "pairwise",
    _distances,
    types=lambda x, y, metric: [_differences(x, y).sum(-1)],
    batch=_batch_distances,
    jvp=_distances_jvp,
    on_mesh=_distances_on_mesh,
    # One set's points stay apart, unless the other set is made of the same rows.
    mixes=lambda x, y, **_: [x[-1], *({x[-2]} & {y[-2]})],
)
pull_kernel = Kernel(
    "pull",
    _pull,
    batch=_batch_pull,
    jvp=functools.partial(_jvp, pull_by_feature),
    linear=True,
    on_mesh=_pull_on_mesh,
)
