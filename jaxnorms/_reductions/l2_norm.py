"""The L2 norm, its square, and the L2 distance."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Axis
from jaxnorms._core.floats import chain, rounded, times
from jaxnorms._core.norm import Norm, scaled_difference
from jaxnorms._core.older_jax import unfused
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._reductions.arguments import Reduction, distance_arguments, norm_arguments
from jaxnorms._reductions.direction_kernel import norm_tangent
from jaxnorms._reductions.norm_kernel import norm_of, norm_value
from jaxnorms._reductions.squared_l2_distance import squared_l2_rule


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
    return call(squared_l2_rule, *norm_arguments("squared_l2_norm", x, axis, keepdims, dtype), None)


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


def l2_distance(
    x: ArrayLike,
    y: ArrayLike,
    axis: Axis | Literal["row"] = "row",
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `sqrt(sum(abs(x - y)**2))`, even where the squares overflow or underflow.

    The gradients are `dout * (x - y) / distance` and its negative, and 0 where the points coincide.

    Args:
        x: An array. Integers and booleans are promoted to float.
        y: An array of the same rank, where axes of size 1 broadcast, or one whose shape is exactly
            the last axes of `x`.
        axis: The axes to sum over. `"row"` means all but the first, or the only axis of two
            vectors. None means all: pass that under `jax.vmap` over images.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype. By default that of `x - y`, made real.

    Returns:
        By default one distance a row, of shape `(N,)`.

    Examples:
        >>> jaxnorms.l2_distance(jnp.array([[3.0, 4.0], [0.0, 1.0]]), jnp.zeros(2))
        Array([5., 1.], dtype=float32)
    """
    return call(l2_rule, *distance_arguments("l2_distance", x, y, axis, keepdims, dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def l2_rule(reduction: Reduction, x: Array, y: Array | None) -> Array:
    """A `y` of None stands for the origin, which makes this the rule of `l2_norm` too."""
    return reduction.finish(norm_value(x, y, reduction.axes))


def _forward(reduction: Reduction, x: Array, y: Array | None) -> tuple[Array, Any]:
    norm = norm_of(x, y, reduction.axes)
    return reduction.finish(norm.value()), (x, y, norm)


def norm_gradients(xs: Sequence[Array], norm: Norm, dout: Array) -> list[Array]:
    """`dout * x / norm`, wide, for each of the arrays that share the norm."""
    inverse, dout = unfused((norm.masked(dout).inverse(), dout), sum(x.size for x in xs))
    return [along_direction(x, inverse, dout) for x in xs]


def along_direction(x: Array, inverse: Sequence[Array], dout: Array) -> Array:
    """`dout * x / norm`, from the two factors of `Norm.inverse`."""
    return chain(times(x.conj(), *inverse), dout)


def _backward(reduction: Reduction, saved: Any, dout: Array) -> tuple[Array, Array | None]:
    x, y, norm = saved
    norm, dout = norm.expand(reduction.axes), reduction.expand(dout)
    if y is None:
        return cotangent(norm_gradients([x], norm, dout)[0], x), None
    (first, second), dout = unfused((norm.masked(dout).inverse(), dout), x.size)
    # The gradient jumps where the points are equal, so a 16-bit one must not skip its rounding.
    dx = chain(times(scaled_difference(rounded(x), rounded(y), first), second).conj(), dout)
    return cotangent(dx, x), -cotangent(dx, y)


def _tangent(reduction: Reduction, saved: Any, dx: Array) -> Array | None:
    x, y, norm = saved
    return reduction.finish(norm_tangent(x, dx, norm, reduction.axes)) if y is None else None


defvjp(l2_rule, _forward, _backward, Shortcut((0,), _tangent))
