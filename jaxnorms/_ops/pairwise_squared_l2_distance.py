"""Squared distances between all pairs of points."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._common import meshes
from jaxnorms._common.checks import Checks
from jaxnorms._kernels import pairs
from jaxnorms._ops._points import call_on_pairs, is_exact, point_arguments
from jaxnorms._ops._rules import cotangent, defvjp


def pairwise_squared_l2_distance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    method: Literal["exact", "matmul"] = "exact",
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `out[i, j] = sum(abs(x[i] - y[j])**2)`, without an `(N, M, D)` array.

    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use
    `jaxnorms.forward.pairwise_squared_l2_distance`.

    Args:
        x: Points of shape `(N, D)`.
        y: Points of shape `(M, D)`. None means `x`.
        method: `"exact"` subtracts first, and so is right for close points far from the origin.
            `"matmul"` uses a matrix product. Its error is at most
            `(D + 2) * eps * (|x[i]|**2 + |y[j]|**2)`, with the `eps` of float32 or float64.
        dtype: The result's dtype. By default that of `x - y`, made real.

    Returns:
        An `(N, M)` array that is never negative.

    Examples:
        >>> jaxnorms.pairwise_squared_l2_distance(jnp.array([[512695.0], [512804.0]]))
        Array([[    0., 11881.],
               [11881.,     0.]], dtype=float32)
    """
    check = Checks("pairwise_squared_l2_distance")
    y = x if y is None else y
    dtype, x, y = point_arguments(check, x, y, dtype, y_name="y", x_is_matrix=True)
    return call_on_pairs(_pairwise, is_exact(check, method), x, y)[0].astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pairwise(exact: bool, x: Array, y: Array) -> Array:
    return pairs.exact_distances(x, y) if exact else pairs.matmul_distances(x, y)


def _forward(exact: bool, x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
    return _pairwise.fun(exact, x, y), (x, y)


def _backward(exact: bool, saved: tuple[Array, Array], dout: Array) -> tuple[Array, Array]:
    x, y = saved
    if exact:
        dx, dy = pairs.exact_pulls(dout, x, y)
    else:
        dx = 2 * (x * jnp.sum(dout, 1)[:, None] - meshes.auto_sharded(pairs.matmul, x)(dout, y))
        dy = 2 * (y * jnp.sum(dout, 0)[:, None] - meshes.auto_sharded(pairs.matmul, y)(dout.T, x))
    return cotangent(dx, x), cotangent(dy, y)


defvjp(_pairwise, _forward, _backward)
