"""The rule for distances between all pairs of points."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.checks import Checks
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._search import pairwise_kernels as pairs
from jaxnorms._search.arguments import is_exact, point_arguments
from jaxnorms._search.matmul_distances import matmul, matmul_distances


class Distance(NamedTuple):
    metric: str
    exact: bool


def pairwise(
    check: Checks, x: Any, y: Any, metric: str, method: Any, dtype: DTypeLike | None
) -> Array:
    exact = is_exact(check, method, metric)
    dtype, x, others = point_arguments(check, x, x if y is None else y, dtype, metric, "y", True)
    # Every point meets every other, so on an Explicit mesh only one of the sets can stay split.
    others = meshes.unshard(others, 0) if any(meshes.spec_of(x)) else others
    if metric != "cosine":
        (distances,) = call_foldable(_kernel, _pairwise, Distance(metric, exact), x, others)
    else:
        # Unlike one less their product, this keeps its digits for directions that are close.
        x, others = l2_normalize(x), l2_normalize(others.astype(x.dtype))
        (distances,) = call_foldable(_kernel, _pairwise, Distance("squared_l2", exact), x, others)
        distances = meshes.around_reduced(_cosine_distances, distances, x, others)
    if y is None and metric == "l2" and not exact:  # A root would magnify the rounding.
        distances = jnp.where(jnp.eye(distances.shape[0], dtype=bool), 0 * distances, distances)
    return distances.astype(dtype)


def _cosine_distances(squares: Array, x: Array, y: Array) -> Array:
    zero = (x == 0).all(1)[:, None] | (y == 0).all(1)[None]
    return jnp.where(zero & ~jnp.isnan(squares), 1, jnp.minimum(squares / 2, 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pairwise(distance: Distance, x: Array, y: Array) -> Array:
    return (pairs.exact_distances if distance.exact else matmul_distances)(x, y, distance.metric)


def _forward(distance: Distance, x: Array, y: Array) -> tuple[Array, Any]:
    distances = _pairwise.fun(distance, x, y)
    return distances, (x, y, distances if distance.metric == "l2" else None)


def _backward(distance: Distance, saved: Any, dout: Array) -> tuple[Array, Array]:
    x, narrow, distances = saved
    y = floats.rounded(narrow).astype(x.dtype)
    weights = dout
    if distances is not None:
        # An infinite distance would give a weight of zero, as if the pair were masked.
        inverse = floats.inverse_or_zero(distances) + floats.nan_if_infinite(distances)
        weights = dout * floats.masked(inverse, dout)
    if distance.exact:
        dx, dy = pairs.exact_gradients(weights, x, y, metric=distance.metric)
    else:
        dx, dy = _matmul_gradients(weights, x, y)
        dx, dy = (2 * dx, 2 * dy) if distance.metric == "squared_l2" else (dx, dy)
    return cotangent(dx, x), cotangent(dy, narrow)


def _matmul_gradients(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """A product cannot leave out pairs, so a point's NaN moves to the weights that are not zero."""
    x_nans, y_nans = (floats.nan_if_infinite(points).sum(1) for points in (x, y))
    weights += floats.masked(x_nans[:, None] + y_nans[None], weights)
    x, y = floats.finite_part(x), floats.finite_part(y)
    return (
        x * weights.sum(1)[:, None] - meshes.auto_sharded(matmul, x)(weights, y),
        y * weights.sum(0)[:, None] - meshes.auto_sharded(matmul, y)(weights.T, x),
    )


defvjp(_pairwise, _forward, _backward)


def _fold(again: Any, distance: Distance, args: Sequence[Array], dims: BatchAxes) -> Folded:
    return pairs.batch_pairs(lambda x, y: again(distance, x, y)[0], args, dims)


_kernel = foldable("pairwise_rule", _fold)
