"""The vector norm of any order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, sums
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._reductions.arguments import Reduction, norm_arguments
from jaxnorms._reductions.l1_norm import _l1_norm
from jaxnorms._reductions.l2_distance import l2_rule
from jaxnorms._reductions.power_kernels import power, power_sum, signed_powers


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
    (x, top), dout = saved, reduction.expand(dout)
    tied = sums.ties(x, top)
    ties = lax.expand_dims(sums.total(tied, reduction.axes), reduction.axes)
    shares = tied * (dout / jnp.maximum(ties, 1))
    slope = floats.masked(floats.sign(floats.widen(x)).conj(), dout)
    return (cotangent(floats.times(slope, shares), x),)


defvjp(_max_norm, _max_forward, _max_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _lp_norm(reduction: Reduction, order: float, x: Array) -> Array:
    return _forward(reduction, order, x)[0]


def _forward(reduction: Reduction, order: float, x: Array) -> tuple[Array, Any]:
    """Each slice is divided by a unit near its largest element, so its sum stays in range."""
    unit, total = power_sum(x, order, reduction.axes)
    return reduction.finish(floats.times(power(total, 1 / order), unit)), (x, unit, total)


def _backward(reduction: Reduction, order: float, saved: Any, dout: Array) -> tuple[Array]:
    x, unit, total = saved
    unit, total = (lax.expand_dims(part, reduction.axes) for part in (unit, total))
    # An infinite sum would give a factor of zero, as if the slice were masked.
    slope = power(total, 1 / order - 1) + floats.nan_if_infinite(total)
    factor = floats.chain(slope, reduction.expand(dout))
    return (cotangent(signed_powers(x, unit, factor, order - 1, reduction.axes), x),)


defvjp(_lp_norm, _forward, _backward)
