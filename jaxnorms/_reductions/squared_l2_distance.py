"""The squared L2 distance.

    out = sum(abs(x - y)**2)
    dx = 2 * dout * (x - y)
    dy = -dx, summed over the axes that `y` was broadcast along

These are the rules of Paddle's `squared_l2_distance` kernel, which also sums each row and lets one
row of `y` stand for all. Paddle returns `x - y` as a second result and saves it for the gradient.
This op takes the difference again instead, since XLA fuses that into the backward rule for nothing.
`jaxnorms.paddle.squared_l2_distance` returns both results, in Paddle's shapes.

Unlike there, a row whose `dout` is zero adds zero even if it holds NaN or infinity, which lets a
loss be masked after it is taken.
"""

import functools
from typing import Any, Literal

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Axis
from jaxnorms._core.floats import chain, real_product
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import difference, moved_apart, total_squares
from jaxnorms._reductions.arguments import Reduction, distance_arguments


def squared_l2_distance(
    x: ArrayLike,
    y: ArrayLike,
    axis: Axis | Literal["row"] = "row",
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `sum(abs(x - y)**2)`.

    The gradients are `2 * dout * (x - y)` and its negative, each summed over its broadcast axes.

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
        >>> jaxnorms.squared_l2_distance(jnp.array([[3.0, 4.0], [0.0, 1.0]]), jnp.zeros(2))
        Array([25.,  1.], dtype=float32)
    """
    arguments = distance_arguments("squared_l2_distance", x, y, axis, keepdims, dtype)
    return call(squared_l2_rule, *arguments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def squared_l2_rule(reduction: Reduction, x: Array, y: Array | None) -> Array:
    """A `y` of None stands for the origin, which makes this the rule of `squared_l2_norm` too."""
    return reduction.finish(total_squares(x, y, reduction.axes, reduction.dtype))


def _forward(reduction: Reduction, x: Array, y: Array | None) -> tuple[Array, Any]:
    return squared_l2_rule.fun(reduction, x, y), (x, y)


def _backward(reduction: Reduction, saved: Any, dout: Array) -> tuple[Array, Array | None]:
    x, y = saved
    dx = squares_gradient(difference(x, y), reduction.expand(dout))
    return cotangent(dx, x), None if y is None else -cotangent(dx, y)


def squares_gradient(x: Array, dout: Array) -> Array:
    return chain(x.conj(), 2 * dout)


def _tangent(reduction: Reduction, saved: Any, dx: Array | None, dy: Array | None) -> Array:
    """XLA fuses these products into their sum, and would write out those of a transposed rule."""
    terms = real_product(difference(*saved).conj(), moved_apart(dx, dy))
    return reduction.finish(2 * sum_axis_by_axis(terms, reduction.axes))


defvjp(squared_l2_rule, _forward, _backward, Shortcut((0, 1), _tangent))
