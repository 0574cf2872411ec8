"""The L2 norm."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis
from jaxnorms._core.rules import call
from jaxnorms._reductions.arguments import norm_arguments
from jaxnorms._reductions.l2_distance import l2_rule


def l2_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Computes `sqrt(sum(abs(x)**2))`, even where the squares overflow or underflow.

    The gradient is `dout * x / norm`, and 0 where the norm is 0. So `l2_norm(x)**2` has a Hessian
    of 0 at zero: use `squared_l2_norm` for that.

    Args:
        x: An array. Integers and booleans are promoted to float.
        axis: The axes to sum over. None means all.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x`, made real.

    Returns:
        The norm of each slice.

    Examples:
        >>> jaxnorms.l2_norm(jnp.array([3.0, 4.0]) * 2.0**100) / 2.0**100
        Array(5., dtype=float32)
        >>> jax.grad(jaxnorms.l2_norm)(jnp.zeros(2))
        Array([0., 0.], dtype=float32)
    """
    return call(l2_rule, *norm_arguments("l2_norm", x, axis, keepdims, dtype), None)
