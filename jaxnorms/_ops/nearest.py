"""The nearest code of each point."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._common import floats, meshes
from jaxnorms._common.checks import Checks
from jaxnorms._kernels.bags import spread
from jaxnorms._kernels.search import nearest_index
from jaxnorms._kernels.sums import total_squares
from jaxnorms._ops._points import call_on_points, is_exact, point_arguments
from jaxnorms._ops._rules import defvjp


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

    For `jax.jvp`, which refuses a `jax.custom_vjp`, use `jaxnorms.forward.nearest`.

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
    dtype, x, codes = point_arguments(
        check, x, codebook, dtype, y_name="codebook", x_is_matrix=False
    )
    if codes.shape[0] == 0:
        raise check.value_error(
            f"`codebook` of shape {codes.shape} is empty. Pass at least one code."
        )
    indices, distances = call_on_points(_nearest, is_exact(check, method), x, codes)
    return indices, distances.astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _nearest(exact: bool, x: Array, codes: Array) -> tuple[Array, Array]:
    return _forward(exact, x, codes)[0]


def _forward(
    exact: bool, x: Array, codes: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    indices = nearest_index(x, codes, exact=exact)
    distances = total_squares(x, meshes.take_rows(codes, indices), (x.ndim - 1,), x.dtype)
    return (indices, distances), (x, codes, indices)


def _backward(
    exact: bool, saved: tuple[Array, Array, Array], cotangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, codes, indices = saved
    dout, offsets = cotangents[1][..., None], x - meshes.take_rows(codes, indices)
    # A point that the loss leaves out adds nothing, even if it is not finite.
    dx = floats.times(jnp.where((dout == 0) & ~jnp.isfinite(offsets), 0, offsets), 2 * dout)
    return dx, spread(codes, indices[..., None], dx, -jnp.ones_like(dout))


defvjp(_nearest, _forward, _backward)
