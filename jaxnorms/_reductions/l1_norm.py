"""The L1 norm."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis
from jaxnorms._core.floats import sign, times, widen
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import total_abs
from jaxnorms._reductions.arguments import Reduction, norm_arguments


def l1_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Computes `sum(abs(x))`.

    The gradient is `dout * sign(x)`, which is 0 at zero.
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.l1_norm`.

    Args:
        x: An array. Integers and booleans are promoted to float.
        axis: The axes to sum over. None means all.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x`, made real.

    Returns:
        The norm of each slice.

    Examples:
        >>> jaxnorms.l1_norm(jnp.array([-2.0, 0.0, 3.0]))
        Array(5., dtype=float32)
        >>> jax.grad(jaxnorms.l1_norm)(jnp.array([-2.0, 0.0, 3.0]))
        Array([-1.,  0.,  1.], dtype=float32)
    """
    return call(_l1_norm, *norm_arguments("l1_norm", x, axis, keepdims, dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _l1_norm(how: Reduction, x: Array) -> Array:
    return how.finish(total_abs(x, how.axes, how.dtype))


def _forward(how: Reduction, x: Array) -> tuple[Array, Array]:
    return _l1_norm.fun(how, x), x


def _backward(how: Reduction, x: Array, dout: Array) -> tuple[Array]:
    return (cotangent(times(sign(widen(x)).conj(), how.expand(dout)), x),)


defvjp(_l1_norm, _forward, _backward)
