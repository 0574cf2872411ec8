"""The squared L2 norm."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis
from jaxnorms._core.floats import chain
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import total_squares
from jaxnorms._reductions.arguments import Reduction, norm_arguments


def squared_l2_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Computes `sum(abs(x)**2)`.

    The gradient is `2 * dout * x`.

    Args:
        x: An array. Integers and booleans are promoted to float.
        axis: The axes to sum over. None means all.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x`, made real.

    Returns:
        The squared norm of each slice.

    Examples:
        >>> jaxnorms.squared_l2_norm(jnp.array([3.0, 4.0]))
        Array(25., dtype=float32)
    """
    return call(_squared_l2_norm, *norm_arguments("squared_l2_norm", x, axis, keepdims, dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _squared_l2_norm(reduction: Reduction, x: Array) -> Array:
    return reduction.finish(total_squares(x, None, reduction.axes, reduction.dtype))


def _forward(reduction: Reduction, x: Array) -> tuple[Array, Array]:
    return _squared_l2_norm.fun(reduction, x), x


def _backward(reduction: Reduction, x: Array, dout: Array) -> tuple[Array]:
    return (cotangent(chain(x.conj(), 2 * reduction.expand(dout)), x),)


defvjp(_squared_l2_norm, _forward, _backward)
