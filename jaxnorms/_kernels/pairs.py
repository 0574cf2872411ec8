"""Squared distances between all pairs of points, and the sums that their gradient needs.

Points are float32 or float64, of shapes `(..., n, d)` and `(..., m, d)` with equal leading axes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats, meshes
from jaxnorms._common.axes import BatchAxes
from jaxnorms._common.norm import choose_scale
from jaxnorms._kernels.primitive import Form, Kernel, batch_in_front

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def exact_distances(x: Array, y: Array) -> Array:
    return distances_kernel.bind(x, y)[0]


def exact_pulls(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """The sums of `2 * weights[i, j] * (x[i] - y[j])` over `j`, and of their negatives over `i`."""
    (on_x,) = pull_kernel.bind(weights, x, y, transposed=False)
    (on_y,) = pull_kernel.bind(weights, y, x, transposed=True)
    return on_x, on_y


def matmul_distances(x: Array, y: Array) -> Array:
    """Each point is scaled so that its squares fit, and each pair is taken at the lesser scale."""

    def fitted(points: Array) -> tuple[Array, Array, Array]:
        plain = lax.stop_gradient(jnp.square(points).sum(-1, keepdims=True))
        scale = jnp.minimum(choose_scale(plain), 1)
        points = floats.pin(floats.times(points, scale))
        return points, jnp.square(points).sum(-1, keepdims=True), scale

    (x, x_squares, x_scale), (y, y_squares, y_scale) = fitted(x), fitted(y)
    scale = jnp.minimum(x_scale, y_scale.mT)
    a, b = (jnp.where(own == scale, 1, scale) for own in (x_scale, y_scale.mT))
    scaled = x_squares * a * a + y_squares.mT * b * b - matmul(x, y.mT) * (2 * a * b)
    # Only the value is raised to zero. The derivative of the formula is right on either side.
    scaled -= lax.stop_gradient(jnp.minimum(scaled, 0))
    return floats.times(scaled, *[jnp.maximum(1 / x_scale, 1 / y_scale.mT)] * 2)


def _differences(x: Array, y: Array) -> Array:
    return x[..., :, None, :] - y[..., None, :, :]


def _distances(x: Array, y: Array) -> list[Array]:
    return [jnp.square(_differences(x, y)).sum(-1)]


def _pull(weights: Array, x: Array, y: Array, *, transposed: bool) -> list[Array]:
    if transposed:
        return [(weights[..., None] * (-2 * _differences(y, x))).sum(-3)]
    return [(weights[..., None] * (2 * _differences(x, y))).sum(-2)]


# A GPU or TPU fuses the forms above into one loop. The CPU would write out all (n, m, d)
# differences, and so would the transpose of a derivative anywhere. These take a feature at a time.


def _features(*points: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in points]


def distances_by_feature(x: Array, y: Array) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, feature: list[Array]) -> tuple[Array, None]:
        return total + jnp.square(feature[0] - feature[1].mT), None

    (zeros,) = _distances(x[..., :0], y[..., :0])
    return [lax.scan(add, zeros, _features(x, y), unroll=8)[0]]


def pull_by_feature(weights: Array, x: Array, y: Array, *, transposed: bool) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def pull(feature: list[Array]) -> Array:
        if transposed:
            return (weights * (feature[0].mT - feature[1])).sum(-2)
        return (weights * (feature[0] - feature[1].mT)).sum(-1)

    return [2 * jnp.moveaxis(lax.map(pull, _features(x, y)), 0, -1)]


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


def _batch_distances(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], list[int]]:
    joined = batch_pairs(exact_distances, args, dims)
    return joined or (distances_kernel.bind(*batch_in_front(args, dims)), [0])


def _batch_pull(
    args: Sequence[Array], dims: BatchAxes, *, transposed: bool
) -> tuple[list[Array], list[int]]:
    if dims[2] is not None:
        return pull_kernel.bind(*batch_in_front(args, dims), transposed=transposed), [0]
    # Here `x` is as large as the result, so only a copy of `y` would cost anything.
    weights, x = batch_in_front(args[:2], dims[:2])
    joined = join_batch(weights, 0, -1 if transposed else -2), join_batch(x, 0, -2)
    (out,) = pull_kernel.bind(*joined, args[2], transposed=transposed)
    return split_batch(out, -2, _sizes(x, 0))


def _jvp(form: Form, operands: Sequence[Array], _: object, tangents: Any, **params: Any) -> Any:
    return jax.jvp(functools.partial(form, **params), tuple(operands), tuple(tangents))[1]


distances_kernel = Kernel(
    "pairwise",
    _distances,
    batch=_batch_distances,
    jvp=functools.partial(_jvp, distances_by_feature),
)
pull_kernel = Kernel(
    "pull", _pull, batch=_batch_pull, jvp=functools.partial(_jvp, pull_by_feature), linear=True
)
