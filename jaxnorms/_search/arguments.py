"""The arguments that the ops on two sets of points share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, describe, float_dtype, is_inexact

BYTES = frozenset({np.dtype(np.int8), np.dtype(np.uint8)})


class Search(NamedTuple):
    k: int
    metric: str
    exact: bool
    scaled: bool = False  # The queries have been scaled so that their inner products stay in range.


class Filter(NamedTuple):
    """A query may choose a point if `where` is true and their labels differ.

    Each array has the rank of the queries, and broadcasts against them on all but its last axis.
    That axis runs over the points, or has size 1 for `query_labels`. It is empty if the array is
    not in use.
    """

    where: Array
    query_labels: Array
    point_labels: Array

    @staticmethod
    def none(rank: int) -> "Filter":
        empty = lambda dtype: jnp.zeros((1,) * (rank - 1) + (0,), dtype)
        return Filter(empty(bool), empty(np.int32), empty(np.int32))


def in_use(array: Any) -> bool:
    """For one of a filter's arrays."""
    return array.shape[-1] != 0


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

    `x` has the wide dtype to compute in. `y` may be large, and is left as narrow as it is. A
    search, whose `x` need not be a matrix, also takes it as 8-bit integers.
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

    wide = floats.wide_dtype(common, dtype)

    def real_points(points: Any) -> Array:
        if floats.is_complex(common):
            points = meshes.unshard(jnp.asarray(points, np.result_type(wide, 1j)), -1)
            return jnp.concatenate([points.real, points.imag], -1)
        readable = is_inexact(points.dtype) or (not x_is_matrix and points.dtype in BYTES)
        return meshes.unshard(jnp.asarray(points, None if readable else wide), -1)

    # Some gradients jump where two points are equal, so a 16-bit point must not skip its rounding.
    return dtype, floats.rounded(real_points(x)).astype(wide), real_points(y)


def with_labels(check: Checks, pairs: Filter, exclude: Any, x: Array, points: Array) -> Filter:
    """`pairs` with the labels of `exclude`, in one dtype."""
    if not isinstance(exclude, (tuple, list)) or len(exclude) != 2:
        raise check.type_error(
            f"`exclude` is {describe(exclude)}. Pass a pair: the queries' labels and the points'."
        )
    labels = [check.array(f"exclude[{i}]", given) for i, given in enumerate(exclude)]
    for i, (owner, shape) in enumerate([("query", x.shape[:-1]), ("point", points.shape[:1])]):
        if not jnp.issubdtype(labels[i].dtype, jnp.integer):
            raise check.type_error(f"`exclude[{i}]` is {describe(labels[i])}. Pass integer labels.")
        if labels[i].shape != shape:
            raise check.value_error(
                f"`exclude[{i}]` has shape {labels[i].shape}. Pass one label for each {owner}, "
                f"of shape {shape}."
            )
    dtype = np.dtype(f"i{max(4, *(v.dtype.itemsize for v in labels))}")
    own, others = (v.astype(dtype) for v in labels)
    if labels[0].dtype.kind != labels[1].dtype.kind:
        # A huge unsigned label has wrapped around, and must not equal a negative one.
        own, others = jnp.maximum(own, -1), jnp.where(others < 0, -2, others)
    return pairs._replace(
        query_labels=own[..., None], point_labels=lax.expand_dims(others, range(x.ndim - 1))
    )
