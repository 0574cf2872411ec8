"""The arguments that the ops on two sets of points share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, float_dtype


def is_exact(check: Checks, method: Any, metric: str) -> bool:
    if check.choice("method", method, ("exact", "matmul")) == "matmul" and metric == "l1":
        raise check.value_error("`method` is 'matmul', which gives no 'l1' distance. Pass 'exact'.")
    return method == "exact"


def point_arguments(
    check: Checks,
    x: Any,
    y: Any,
    dtype: DTypeLike | None,
    metric: str,
    y_name: str,
    x_is_matrix: bool,
) -> tuple[np.dtype, Array, Array]:
    """Returns the result's dtype, and both sets as real points.

    `x` has the wide dtype to compute in. `y` may be large, and is left as narrow as it is.
    """
    x, y = check.numeric("x", x), check.numeric(y_name, y)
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
    with jax.numpy_dtype_promotion("standard"):
        common = float_dtype(jnp.result_type(x, y))
    dtype = check.dtype(dtype, floats.real_dtype(common))
    if floats.is_complex(common) and metric not in ("l2", "squared_l2"):
        raise check.type_error(
            f"the points are complex, and `metric` is {metric!r}. Use 'l2' or 'squared_l2'."
        )

    def real_points(points: Any) -> Array:
        keep = jnp.issubdtype(points.dtype, jnp.floating) and not floats.is_complex(common)
        points = meshes.unshard(jnp.asarray(points, None if keep else common), -1)
        if floats.is_complex(common):
            return jnp.concatenate([points.real, points.imag], -1)
        return points

    # Some gradients jump where two points are equal, so a 16-bit point must not skip its rounding.
    x = floats.rounded(real_points(x)).astype(floats.wide_dtype(common, dtype))
    return dtype, x, real_points(y)
