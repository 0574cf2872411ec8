"""The L1 norm.

    out = sum(abs(x))
    dx = dout * sign(x)

Paddle's `l1_norm` kernel has the same two rules, and the same gradient of 0 at zero. It always sums
the whole array into shape `(1,)`, as `jaxnorms.paddle.l1_norm` does, while this op takes axes. The
gradient at NaN is NaN, as in Paddle 2, where Paddle 1.8 gave 0. Unlike there, a slice whose `dout`
is zero gets a gradient of zero even so, which lets a loss be masked after it is taken.
"""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis
from jaxnorms._core.floats import chain, sign, widen
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import total_abs
from jaxnorms._reductions.arguments import Reduction, norm_arguments


def l1_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Computes `sum(abs(x))`.

    The gradient is `dout * sign(x)`, which is 0 at zero.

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
def _l1_norm(reduction: Reduction, x: Array) -> Array:
    return reduction.finish(total_abs(x, reduction.axes, reduction.dtype))


def _forward(reduction: Reduction, x: Array) -> tuple[Array, Array]:
    # Calling the `custom_vjp` itself here, and not its function, would break forward mode.
    return _l1_norm.fun(reduction, x), x


def _backward(reduction: Reduction, x: Array, dout: Array) -> tuple[Array]:
    return (cotangent(l1_gradient(x, reduction.expand(dout)), x),)


def l1_gradient(x: Array, dout: Array) -> Array:
    # The conjugate is JAX's convention for the gradient of a complex argument.
    return chain(sign(widen(x)).conj(), dout)


defvjp(_l1_norm, _forward, _backward)
