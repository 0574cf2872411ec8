"""What the ops on two sets of points share: their arguments, and how they are batched."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorms._common import floats, meshes
from jaxnorms._common.axes import BatchAxes
from jaxnorms._common.checks import Checks
from jaxnorms._kernels.pairs import batch_pairs
from jaxnorms._ops._folding import Folded, folding


def is_exact(check: Checks, method: Any) -> bool:
    return check.choice("method", method, ("exact", "matmul")) == "exact"


def point_arguments(
    check: Checks, x: Any, y: Any, dtype: DTypeLike | None, *, y_name: str, x_is_matrix: bool
) -> tuple[np.dtype, Array, Array]:
    """Returns the result's dtype, and both sets as real points of one wide dtype."""
    x, y = check.float_pair(("x", y_name), x, y)
    if y.ndim != 2 or (x.ndim != 2 if x_is_matrix else x.ndim == 0):
        raise check.value_error(
            f"`x` has shape {x.shape} and `{y_name}` has shape {y.shape}. Reshape them to "
            f"({'N' if x_is_matrix else '...'}, D) and (M, D), or use jax.vmap for more axes."
        )
    if x.shape[-1] != y.shape[-1]:
        raise check.value_error(
            f"`x` of shape {x.shape} and `{y_name}` of shape {y.shape} have different numbers of "
            "features. Give both the same last axis."
        )
    dtype = check.dtype(dtype, floats.real_dtype(x.dtype))

    def real_points(points: Array) -> Array:
        points = floats.widen(meshes.unshard(points, -1), dtype)
        if floats.is_complex(points.dtype):
            return jnp.concatenate([points.real, points.imag], -1)
        return points

    # Every point meets every other, so on an Explicit mesh only one of the sets can stay split.
    split = any(meshes.spec_of(x)[:-1]) or not x_is_matrix
    return dtype, real_points(x), real_points(meshes.unshard(y, 0) if split else y)


def _fold_pairs(again: Any, how: Any, args: Sequence[Array], dims: BatchAxes) -> Folded:
    return batch_pairs(lambda x, y: again(how, x, y)[0], args, dims)


def _fold_points(again: Any, how: Any, args: Sequence[Array], dims: BatchAxes) -> Folded:
    if any(dim is not None for dim in dims[1:]):
        return None
    results = again(how, jnp.moveaxis(args[0], dims[0] or 0, 0), *args[1:])
    return results, [0] * len(results)


# For rules of `x`, `y` and perhaps more, whose results are for each pair or for each of `x`.
call_on_pairs, call_on_points = folding("pairs", _fold_pairs), folding("points", _fold_points)
