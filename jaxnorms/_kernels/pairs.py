"""Squared distances between all pairs of points, and the sums that their gradient needs.

Points are float32 or float64, of shapes `(..., n, d)` and `(..., m, d)` with equal leading axes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._kernels.primitive import BatchAxes, Form, Kernel, Site, batch_in_front

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def exact_distances(x: Array, y: Array) -> Array:
    return _distances_kernel.bind(x, y)[0]


def exact_pulls(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """The sums of `weights[i, j] * (x[i] - y[j])` over `j`, and of their negatives over `i`."""
    (on_x,) = _pull_kernel.bind(weights, x, y, transposed=False)
    (on_y,) = _pull_kernel.bind(weights, y, x, transposed=True)
    return on_x, on_y


def matmul_distances(x: Array, y: Array) -> Array:
    x_squares, y_squares = (x * x).sum(-1)[..., :, None], (y * y).sum(-1)[..., None, :]
    distances = x_squares + y_squares - 2 * matmul(x, y.mT)
    # Only the value is raised to zero. The derivative of the formula is right on either side.
    return distances - lax.stop_gradient(jnp.minimum(distances, 0))


def _differences(x: Array, y: Array) -> Array:
    return x[..., :, None, :] - y[..., None, :, :]


def _distances(x: Array, y: Array) -> list[Array]:
    return [jnp.square(_differences(x, y)).sum(-1)]


def _pull(weights: Array, x: Array, y: Array, *, transposed: bool) -> list[Array]:
    weights = weights.mT if transposed else weights
    return [(weights[..., None] * _differences(x, y)).sum(-2)]


# A GPU or TPU fuses the forms above into one loop. The CPU would write out all (n, m, d)
# differences, and so would the transpose of a derivative anywhere. These take a feature at a time.


def _features(*points: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0)[..., None] for x in points]


def _distances_by_feature(x: Array, y: Array) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, feature: list[Array]) -> tuple[Array, None]:
        return total + jnp.square(feature[0] - feature[1].mT), None

    (zeros,) = _distances(x[..., :0], y[..., :0])
    return [lax.scan(add, zeros, _features(x, y), unroll=8)[0]]


def _pull_by_feature(weights: Array, x: Array, y: Array, *, transposed: bool) -> list[Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def pull(feature: list[Array]) -> Array:
        if transposed:
            return (weights * (feature[0].mT - feature[1])).sum(-2)
        return (weights * (feature[0] - feature[1].mT)).sum(-1)

    return [jnp.moveaxis(lax.map(pull, _features(x, y)), 0, -1)]


def _define(name: str, fused: Callable[..., list[Array]], by_feature: Form) -> Kernel:
    def native(*operands: Array, **params: Any) -> Sequence[Array]:
        results = jax.eval_shape(functools.partial(fused, **params), *operands)
        return jax.ffi.ffi_call(f"jaxnorms_{name}", results)(*operands, **params)

    def choose(site: Site, **params: Any) -> Form:
        return native if site.native else by_feature if site.cpu else fused

    def batch(
        args: Sequence[Array], dims: BatchAxes, **params: Any
    ) -> tuple[list[Array], list[int]]:
        return kernel.bind(*batch_in_front(args, dims), **params), [0]

    def jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
        return jax.jvp(functools.partial(by_feature, **params), tuple(operands), tuple(tangents))[1]

    kernel = Kernel(name, types=fused, choose=choose, batch=batch, jvp=jvp)
    return kernel


_distances_kernel = _define("pairwise", _distances, _distances_by_feature)
_pull_kernel = _define("pull", _pull, _pull_by_feature)
