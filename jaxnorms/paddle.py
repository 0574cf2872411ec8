"""The four source ops with PaddlePaddle 1.8's argument names, defaults and output shapes.

A full reduction has shape `(1,)` here, so index a loss before giving it to `jax.grad`.
"""

import contextlib
import math
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._clipping.clip_by_norm import clip_by_norm as _clip_by_norm
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.floats import real_dtype
from jaxnorms._reductions.arguments import exact_difference
from jaxnorms._reductions.l1_norm import l1_norm as _l1_norm
from jaxnorms._reductions.l2_norm import squared_l2_norm
from jaxnorms._reductions.reduce_mean import reduce_mean as _reduce_mean
from jaxnorms._reductions.squared_l2_distance import squared_l2_distance as _squared_l2_distance
from jaxnorms._rows.selected_rows import SelectedRows

__all__ = ["clip_by_norm", "l1_norm", "reduce_mean", "reduce_mean_grad", "squared_l2_distance"]


def l1_norm(x: ArrayLike) -> Array:
    """Computes `sum(abs(x))`.

    Args:
        x: An array.

    Returns:
        An array of shape `(1,)`.

    Examples:
        >>> jaxnorms.paddle.l1_norm(jnp.array([-2.0, 3.0]))
        Array([5.], dtype=float32)
    """
    return _l1_norm(x)[None]


def squared_l2_distance(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Computes `x - y` and `sum((x - y)**2)` for each row, after flattening the rows.

    Args:
        x: An array of shape `(N, ...)` and rank 2 or more, with `cols` values a row.
        y: An array of the same rank with `N` rows or 1, and `cols` values a row.

    Returns:
        `sub_result` of shape `(N, cols)`, and `out` of shape `(N, 1)`.

    Examples:
        >>> jaxnorms.paddle.squared_l2_distance(jnp.array([[4.0, 5.0]]), jnp.ones((1, 2)))
        (Array([[3., 4.]], dtype=float32), Array([[25.]], dtype=float32))
    """
    check, given = Checks("paddle.squared_l2_distance"), (x, y)
    dtype, x, y = check.float_pair(x, y)
    if not (
        x.ndim == y.ndim >= 2
        and y.shape[0] in (1, x.shape[0])
        and math.prod(x.shape[1:]) == math.prod(y.shape[1:])
    ):
        raise check.value_error(
            f"`x` of shape {x.shape} and `y` of shape {y.shape} do not fit. Give them one rank of "
            "2 or more and as many values a row, and give `y` one row or as many as `x`."
        )
    x, y = lax.collapse(x, 1), lax.collapse(y, 1)
    if (exact := exact_difference(check, *given, x, y)) is not None:
        return exact, squared_l2_norm(exact, 1, keepdims=True)
    out = _squared_l2_distance(x, y, keepdims=True, dtype=real_dtype(dtype))
    return (x - y).astype(dtype), out


def reduce_mean(
    input: ArrayLike,
    dim: Axis = None,
    keep_dim: bool = False,
    name: str | None = None,
    *,
    reduce_all: bool = False,
) -> Array:
    """Computes `sum(input) / count`. The mean of integers is truncated toward zero.

    Args:
        input: An array.
        dim: An axis or a list of axes. None or `[]` means all.
        keep_dim: Whether to keep those axes, with size 1.
        name: A `jax.named_scope` for the op, which profiles show.
        reduce_all: Whether to average over all axes, whatever `dim` is.

    Returns:
        The means. A full reduction has shape `(1,)`, or all ones with `keep_dim`.

    Examples:
        >>> jaxnorms.paddle.reduce_mean(jnp.array([[1.0, 2.0], [3.0, 6.0]]))
        Array([3.], dtype=float32)
    """
    check = Checks("paddle.reduce_mean")
    input = check.array("input", input)
    axes = _axes(check, input, dim, reduce_all)
    with _scope(name):
        mean = _reduce_mean(input, axes, keepdims=check.static("keep_dim", keep_dim))
        return jnp.atleast_1d(mean)


def reduce_mean_grad(
    input: ArrayLike,
    dout: ArrayLike,
    dim: Axis = None,
    keep_dim: bool = False,
    *,
    reduce_all: bool = False,
) -> Array:
    """Spreads `dout / count` over the shape of `input`: the backward rule of `reduce_mean`.

    JAX gives integers no gradient, but this does, truncated toward zero.

    Args:
        input: The array that was averaged.
        dout: The gradient of the mean, in the shape that `reduce_mean` returns.
        dim: As for `reduce_mean`.
        keep_dim: As for `reduce_mean`.
        reduce_all: As for `reduce_mean`.

    Returns:
        An array with the shape and dtype of `input`.

    Examples:
        >>> jaxnorms.paddle.reduce_mean_grad(jnp.array([1, 2]), jnp.array([-7]))
        Array([-3, -3], dtype=int32)
    """
    check = Checks("paddle.reduce_mean_grad")
    input, dout = check.array("input", input), check.array("dout", dout)
    axes = _axes(check, input, dim, reduce_all)
    shape = kept_shape(input.shape, axes, check.static("keep_dim", keep_dim))
    if dout.shape not in (shape, shape or (1,)):
        raise check.value_error(
            f"`dout` has shape {dout.shape}. Give it the shape of the mean, {shape or (1,)}."
        )
    if not jnp.issubdtype(input.dtype, jnp.integer):
        input = check.floats("input", input)
        out, pullback = jax.vjp(lambda x: _reduce_mean(x, axes), input)
        return pullback(dout.reshape(out.shape).astype(out.dtype))[0]
    count = max(1, math.prod(input.shape[axis] for axis in axes))
    dtype = input.dtype if input.dtype.itemsize >= 4 else jnp.int32
    share = lax.div(
        dout.reshape(kept_shape(input.shape, axes, keepdims=True)).astype(dtype),
        jnp.asarray(count, dtype),
    )
    return jnp.broadcast_to(share.astype(input.dtype), input.shape)


def _scope(name: str | None) -> Any:
    return contextlib.nullcontext() if name is None else jax.named_scope(name)


def _axes(check: Checks, input: Array, dim: Axis, reduce_all: bool) -> Axes:
    axes = () if check.static("reduce_all", reduce_all) else check.axes(dim, input.shape, "dim")
    return axes or tuple(range(input.ndim))


@overload
def clip_by_norm(x: SelectedRows, max_norm: ArrayLike, name: str | None = None) -> SelectedRows: ...
@overload
def clip_by_norm(x: ArrayLike, max_norm: ArrayLike, name: str | None = None) -> Array: ...


def clip_by_norm(
    x: ArrayLike | SelectedRows, max_norm: ArrayLike, name: str | None = None
) -> Array | SelectedRows:
    """Computes `x` if its L2 norm is at most `max_norm`, and otherwise `x * max_norm / norm`.

    Args:
        x: An array, or a `SelectedRows`, which is merged first and comes back merged.
        max_norm: A number above 0, or a traced scalar.
        name: As for `reduce_mean`.

    Returns:
        The clipped `x`.

    Examples:
        >>> jaxnorms.paddle.clip_by_norm(jnp.array([6.0, 8.0]), 5.0)
        Array([3., 4.], dtype=float32)
    """
    with _scope(name):
        return _clip_by_norm(x, max_norm)
