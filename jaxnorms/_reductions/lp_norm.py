"""The vector norm of any order."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, sums
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._reductions.arguments import Reduction, norm_arguments
from jaxnorms._reductions.l1_norm import _l1_norm
from jaxnorms._reductions.l2_distance import l2_rule


def lp_norm(
    x: ArrayLike,
    ord: float,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `sum(abs(x)**ord)**(1 / ord)`, even where the powers overflow or underflow.

    The gradient is `dout * sign(x) * (abs(x) / norm)**(ord - 1)`, and 0 at zero.
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.lp_norm`.

    Args:
        x: An array. Integers and booleans are promoted to float.
        ord: A static number of 1 or more. `math.inf` gives the largest `abs(x)`, whose gradient is
            shared equally by the elements that tie.
        axis: The axes to sum over. None means all. Several axes count as one vector.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x`, made real.

    Returns:
        The norm of each slice.

    Examples:
        >>> jaxnorms.lp_norm(jnp.array([-7.0, 2.0]), jnp.inf)
        Array(7., dtype=float32)
        >>> print(f"{jaxnorms.lp_norm(jnp.array([3e30, 4e30, 5e30]), 3):.1e}")
        6.0e+30
    """
    order = Checks("lp_norm").order(ord)
    reduction, x = norm_arguments("lp_norm", x, axis, keepdims, dtype)
    if order == 1:
        return call(_l1_norm, reduction, x)
    if order == 2:
        return call(l2_rule, reduction, x, None)
    # No array is long enough to tell a higher order from the maximum.
    return call(_max_norm, reduction, x) if order > 1e18 else call(_lp_norm, reduction, order, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_norm(reduction: Reduction, x: Array) -> Array:
    return reduction.finish(sums.largest(x, reduction.axes))


def _max_forward(reduction: Reduction, x: Array) -> tuple[Array, tuple[Array, Array]]:
    x = stored(x)  # Computed twice, it might not equal its own maximum.
    top = sums.largest(x, reduction.axes)
    return reduction.finish(top), (x, lax.expand_dims(top, reduction.axes))


def _max_backward(reduction: Reduction, saved: tuple[Array, Array], dout: Array) -> tuple[Array]:
    x, top = saved
    tied = sums.ties(x, top)
    ties = lax.expand_dims(sums.total(tied, reduction.axes), reduction.axes)
    return _with_sign_of(x, tied * (reduction.expand(dout) / jnp.maximum(ties, 1)))


def _with_sign_of(x: Array, magnitude: Array) -> tuple[Array]:
    """The gradient for `x`, from that for `abs(x)`."""
    return (cotangent(floats.times(floats.sign(floats.widen(x)).conj(), magnitude), x),)


defvjp(_max_norm, _max_forward, _max_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _lp_norm(reduction: Reduction, order: float, x: Array) -> Array:
    return _forward(reduction, order, x)[0]


def _forward(reduction: Reduction, order: float, x: Array) -> tuple[Array, Any]:
    """Each slice is divided by its largest element, so its sum is between 1 and its length."""
    top = sums.largest(lax.stop_gradient(x), reduction.axes)
    top = jnp.where((top > 0) & (top < math.inf), top, 1)
    total = sums.total(_powers(x, lax.expand_dims(top, reduction.axes), order), reduction.axes)
    return reduction.finish(floats.times(_power(total, 1 / order), top)), (x, top, total)


def _backward(reduction: Reduction, order: float, saved: Any, dout: Array) -> tuple[Array]:
    x, top, total = saved
    top, total = (lax.expand_dims(part, reduction.axes) for part in (top, total))
    slope = _powers(x, top, order - 1) * _power(total, 1 / order - 1)
    return _with_sign_of(x, slope * reduction.expand(dout))


defvjp(_lp_norm, _forward, _backward)


def _power(x: Array, exponent: float) -> Array:
    """It is 0 at 0, and so are its derivatives."""
    if exponent.is_integer() and 1 <= exponent <= 16:
        return x ** int(exponent)
    return _real_power(x, exponent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _real_power(x: Array, exponent: float) -> Array:
    # XLA's CPU backend vectorises a power only inside a sum, with no `where` between them.
    return x**exponent if exponent > 0 else jnp.where(x == 0, 0, x**exponent)


@_real_power.defjvp
def _real_power_jvp(exponent: float, xs: tuple[Array], dxs: tuple[Array]) -> tuple[Array, Array]:
    return _real_power(xs[0], exponent), exponent * _power(xs[0], exponent - 1) * dxs[0]


def _powers(x: Array, top: Array, exponent: float) -> Array:
    """`(abs(x) / top)**exponent`."""
    x = floats.widen(x)
    magnitude = (
        floats.real_product(floats.sign(x).conj(), x) if floats.is_complex(x.dtype) else abs(x)
    )
    if exponent < 1:  # The ratio may underflow where its power does not.
        return _power(floats.times(_power(magnitude, 0.5), lax.rsqrt(top)), 2 * exponent)
    ratio = floats.pin(Norm.of(top).direction(magnitude))
    if exponent > 16:  # The power would magnify the rounding of the largest element's ratio.
        ratio += lax.stop_gradient(jnp.where((magnitude >= top) & (ratio < 2), 1 - ratio, 0))
    return _power(ratio, exponent)
