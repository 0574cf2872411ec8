"""The nearest code of each point."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._search.arguments import is_exact, point_arguments
from jaxnorms._search.neighbours_rule import neighbours
from jaxnorms._search.request import Filter, Search


def nearest(
    x: ArrayLike,
    codebook: ArrayLike,
    *,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Computes the `argmin` and `min` over `j` of `sum(abs(x - codebook[j])**2)`.

    It never holds all the distances. It compares in float32 or wider, and takes the first code on
    a tie. A code that holds NaN is never chosen over a finite one. A point that holds NaN gets a
    valid index and a NaN distance, and adds nothing to the gradient if its cotangent is zero. The
    index is right even where the squared distances overflow or underflow.

    Args:
        x: Points of shape `(..., D)`.
        codebook: Codes of shape `(M, D)`, with `M` at least 1.
        method: How to search, as for `pairwise_squared_l2_distance`. The distance to the code that
            is found is always exact.
        dtype: The distances' dtype. By default that of `x - codebook`, made real.

    Returns:
        The int32 indices and the squared distances, both of shape `(...)`. The distances are
        differentiable in both arguments.

    Examples:
        >>> jaxnorms.nearest(jnp.array([[0.0], [7.0]]), jnp.array([[9.0], [1.0]]))
        (Array([1, 0], dtype=int32), Array([1., 4.], dtype=float32))
    """
    check = Checks("nearest")
    search = Search(1, "squared_l2", is_exact(check, method, "squared_l2"))
    dtype, x, codes = point_arguments(check, x, codebook, dtype, search.metric, "codebook", False)
    if codes.shape[0] == 0:
        raise check.value_error(
            f"`codebook` of shape {codes.shape} is empty. Pass at least one code."
        )
    return meshes.around_reduced(
        functools.partial(_only, dtype), *neighbours(search, x, codes, Filter.none(x.ndim))
    )


def _only(dtype: DTypeLike, indices: Array, distances: Array) -> tuple[Array, Array]:
    """A point that holds NaN, or finds no code that does not, gets the first, at a NaN distance."""
    indices, distances = indices[..., 0], distances[..., 0]
    distances -= lax.stop_gradient(jnp.where(indices < 0, distances, 0))
    return jnp.where(jnp.isnan(distances), 0, indices), distances.astype(dtype)
