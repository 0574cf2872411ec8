"""Scaling to unit length."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes
from jaxnorms._common.checks import Axis, Checks
from jaxnorms._common.norm import Norm
from jaxnorms._kernels.norms import norm
from jaxnorms._kernels.sums import total
from jaxnorms._ops._rules import call, cotangent


def l2_normalize(x: ArrayLike, axis: Axis = -1, *, eps: ArrayLike = 0.0) -> Array:
    """Computes `x / max(norm, eps)`, even where the squares in the norm overflow or underflow.

    With no `eps`, a slice of zeros gives zeros and a zero gradient.
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.l2_normalize`.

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
    return _forward(axes, x, eps)[0]


def _divide(x: Array, size: Norm, eps: Array) -> Array:
    """`x / max(norm, eps)`, and zero where both are."""
    floored = size.at_most(jnp.maximum(eps, 0))
    a, b = size.ratio(jnp.ones_like(eps), unless=floored)
    return floats.times(x, jnp.where(floored, floats.inverse_or_zero(eps), a), b)


def _forward(axes: Axes, x: Array, eps: Array) -> tuple[Array, tuple[Array, Array, Norm]]:
    size = norm(x, None, axes).expand(axes)
    return _divide(x, size, eps).astype(x.dtype), (x, eps, size)


def _backward(axes: Axes, saved: tuple[Array, Array, Norm], dout: Array) -> tuple[Array, Array]:
    x, eps, size = saved
    out, floored = _divide(x, size, eps), size.at_most(eps)
    # The part of `dout` along the result goes to the divisor: to the norm, or else to `eps`.
    along = lax.expand_dims(total(floats.real_product(out, dout), axes), axes)
    across = floats.widen(dout) - floats.times(out.conj(), jnp.where(floored, 0, along))
    deps = jnp.where(floored, -_divide(along, size, eps), 0)
    return cotangent(_divide(across, size, eps), x), total(deps, tuple(range(x.ndim)))


_l2_normalize.defvjp(_forward, _backward)
