"""Scaling to unit length."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._clipping.rescale_gradients import rescale_backward
from jaxnorms._clipping.rescale_kernels import rescaled
from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import total


def l2_normalize(x: ArrayLike, axis: Axis = -1, *, eps: ArrayLike = 0.0) -> Array:
    """Computes `x / max(norm, eps)`, even where the squares in the norm overflow or underflow.

    With no `eps`, a slice of zeros gives zeros and a zero gradient.

    Args:
        x: An array. Integers and booleans are promoted to float.
        axis: The axes that one norm is taken over. None means all.
        eps: The least that `x` is divided by: a number of 0 or more, or a traced scalar.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> jaxnorms.l2_normalize(jnp.array([[0.0, 2.0], [0.0, 0.0]]))
        Array([[0., 1.],
               [0., 0.]], dtype=float32)
    """
    check = Checks("l2_normalize")
    x = check.floats("x", x)
    eps = check.threshold("eps", eps, floats.wide_dtype(x.dtype), zero_ok=True)
    return call(_l2_normalize, check.axes(axis, x.shape), x, eps)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _l2_normalize(axes: Axes, x: Array, eps: Array) -> Array:
    (out,), _ = rescaled(eps, x, axes=axes, unit=True, saved=False)
    return out


def _forward(axes: Axes, x: Array, eps: Array) -> tuple[Array, tuple[Array, Array, Norm]]:
    (out,), norm = rescaled(eps, x, axes=axes, unit=True, saved=True)
    return out, (x, eps, norm.expand(axes))


def _backward(axes: Axes, saved: tuple[Array, Array, Norm], dout: Array) -> tuple[Array, Array]:
    x, eps, norm = saved
    floor = jax.lax.broadcast_to_rank(eps, x.ndim)
    dx, deps = rescale_backward(x, dout, norm, floor, axes=axes, unit=True)
    return cotangent(dx, x), total(deps, tuple(range(x.ndim)))


defvjp(_l2_normalize, _forward, _backward, Shortcut.symmetric(_backward))
