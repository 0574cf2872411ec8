"""The mean.

    out = sum(x) / count
    dx = dout / count, for every element that counts

These are the rules of Paddle's `reduce_mean` kernel, and as there, the mean of integers is an
integer that is truncated toward zero. Where Paddle's sum overflows, to infinity or by wrapping,
this op gives the true mean. Paddle has no masks, weights or shards. integer_mean.py and
weighted_mean.py hold the cases that need rules of their own.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import kept_shape
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Axis, Checks, describe, float_dtype, is_inexact
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._reductions.arguments import Reduction, check_reduction
from jaxnorms._reductions.integer_mean import integer_mean
from jaxnorms._reductions.mean_kernel import count_picked, mean
from jaxnorms._reductions.weighted_mean import weighted_mean


def reduce_mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    empty: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """Computes `sum(x) / count`, or `sum(weights * x) / sum(weights)`.

    The gradient spreads `dout / count` over the elements. The mean of no floats is NaN.

    Args:
        x: An array. The mean of integers is exact and truncated toward zero. Booleans give a float.
        axis: The axes to average over. None means all.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype, by default that of `x`. A float dtype keeps the fraction of an
            integer mean.
        where: Booleans that broadcast to `x` and pick the elements that count. The others get a
            zero gradient, even if they are NaN. They broadcast from the last axis. An integer
            mean then needs a float `dtype`, or `empty`.
        weights: Real numbers that broadcast to `x`. The mean is differentiable in them, and a
            weight of 0 leaves its element out. Integer `x` then gives a float. Unlike `where`,
            weights with the shape of the reduced axes lie along them, as in `jnp.average`.
        empty: The result where no element counts, or the weights sum to 0. It broadcasts to the
            result.
        axis_name: Inside `jax.shard_map`, `jax.pmap` or `jax.vmap`, the axis or axes that `x` is a
            shard along. The mean is over all shards, however many elements count in each.

    Returns:
        The mean of each slice.

    Examples:
        >>> jaxnorms.reduce_mean(jnp.array([[1.0, 2.0], [3.0, 6.0]]), axis=0)
        Array([2., 4.], dtype=float32)
        >>> jaxnorms.reduce_mean(jnp.array([-7, 0]))
        Array(-3, dtype=int32)
    """
    check = Checks("reduce_mean")
    x, dtype = _check_dtypes(check, x if weights is None else check.floats("x", x), dtype)
    reduction = check_reduction(check, x.shape, axis, keepdims, dtype)
    names, mask = check.mesh_axes(axis_name), check.where(where, x.shape)
    if weights is not None:
        weights = _check_weights(check, weights, x.shape, axis, reduction, sharded=bool(names))
    x, mask, weights = meshes.split_alike((x, mask, weights))
    empty = None if empty is None else _check_empty(check, empty, x.shape, reduction)
    if not is_inexact(dtype):
        if mask is not None and empty is None:
            raise check.value_error(
                f"`where` may pick none of the integers of `x`, and {dtype} has no NaN to show it. "
                "Pass a float `dtype`, or `empty`."
            )
        return integer_mean(check, reduction, x, mask, empty, names)
    if weights is None and empty is None and not names:
        return call(_reduce_mean, reduction, reduction.operand(x), mask)
    counts = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
    if weights is not None:
        counts = weights if mask is None else jnp.where(mask, weights, jnp.zeros((), weights.dtype))
    return weighted_mean(reduction, names, reduction.operand(x), counts, empty)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reduce_mean(reduction: Reduction, x: Array, mask: Array | None) -> Array:
    return _forward(reduction, x, mask)[0]


def _forward(reduction: Reduction, x: Array, mask: Array | None) -> tuple[Array, Any]:
    count = count_picked(x, mask, reduction.axes, floats.wide_dtype(x.dtype))
    if mask is None:
        out = mean(x, axes=reduction.axes, dtype=reduction.dtype)
    else:
        out = mean(jnp.where(mask, x, 0), count, axes=reduction.axes, dtype=reduction.dtype)
    return reduction.finish(out), (x, mask, count)


def _backward(reduction: Reduction, saved: Any, dout: Array) -> tuple[Array, None]:
    x, mask, count = saved
    dx = floats.divide(reduction.expand(dout), count if mask is None else jnp.maximum(count, 1))
    # A second derivative transposes each broadcast into a sum, and `sum_axis_by_axis` says why
    # those must take one axis at a time.
    for axis in reduction.axes:
        dx = jnp.broadcast_to(dx, (*dx.shape[:axis], x.shape[axis], *dx.shape[axis + 1 :]))
    dx = cotangent(dx, x)
    return dx if mask is None else jnp.where(mask, dx, 0), None


def _tangent(reduction: Reduction, saved: Any, dx: Array) -> Array:
    """Where a mask picks nothing, the tangent is zero, as the gradient is."""
    _, mask, count = saved
    operands = [dx] if mask is None else [jnp.where(mask, dx, 0), jnp.maximum(count, 1)]
    return reduction.finish(mean(*operands, axes=reduction.axes, dtype=reduction.dtype))


defvjp(_reduce_mean, _forward, _backward, Shortcut((0,), _tangent), is_linear=True)


def _check_weights(
    check: Checks,
    weights: Any,
    shape: tuple[int, ...],
    axis: Any,
    reduction: Reduction,
    sharded: bool,
) -> Array:
    given = check.numeric("weights", weights)
    weights = (check.mask if given.dtype == bool else check.real)("weights", given)
    # As in `jnp.average`, they follow the order of `axis`, unless they have the shape of `x`.
    listed = reduction.axes if axis is None else [int(a) % len(shape) for a in np.ravel(axis)]
    if weights.shape != shape and weights.shape == tuple(shape[a] for a in listed):
        weights = weights.transpose(np.argsort(listed))
        return lax.expand_dims(weights, [i for i in range(len(shape)) if i not in reduction.axes])
    weights = check.broadcast("weights", weights, shape, "`x`")
    varying = {axis for axis, size in enumerate(weights.shape) if size != 1}
    cancel = varying and varying.isdisjoint(reduction.axes) and not sharded
    # Weights with the rank of `x` say which axes they are for. Others may have slipped.
    if cancel and given.ndim < len(shape) and any(shape[axis] != 1 for axis in reduction.axes):
        advised = tuple(size if i in reduction.axes else 1 for i, size in enumerate(shape))
        raise check.value_error(
            f"`weights` of shape {given.shape} broadcast from the last axis of `x` of shape "
            f"{shape}, and so would cancel along the axes {reduction.axes}. Reshape them to "
            f"{advised} to weigh the elements of each mean, or to {weights.shape} to mask means."
        )
    return weights


def _check_dtypes(check: Checks, x: Any, dtype: DTypeLike | None) -> tuple[Array, np.dtype]:
    x = check.numeric("x", x)
    given = jax.dtypes.canonicalize_dtype(x.dtype)
    if floats.is_complex(given):
        return check.floats("x", x), check.dtype(dtype, given, allowed=jnp.complexfloating)
    if jnp.issubdtype(given, jnp.integer):
        dtype = check.dtype(dtype, given, allowed=jnp.number)
        if not is_inexact(dtype):
            return check.array("x", x), dtype
    else:
        dtype = check.dtype(dtype, float_dtype(given), allowed=jnp.inexact)
    widest = floats.is_complex(dtype) or (dtype.itemsize == 8 and not is_inexact(given))
    return jnp.asarray(x, dtype) if widest else check.floats("x", x), dtype


def _check_empty(check: Checks, empty: Any, shape: tuple[int, ...], reduction: Reduction) -> Array:
    empty = check.array("empty", empty)
    kind = lambda dtype: is_inexact(dtype) + (is_inexact(dtype) and floats.is_complex(dtype))
    if kind(empty.dtype) > kind(reduction.dtype):
        raise check.type_error(
            f"`empty` is {describe(empty)}, which a result of {reduction.dtype} cannot hold. Pass "
            "a number of the result's kind, or another `dtype`."
        )
    result = kept_shape(shape, reduction.axes, reduction.keepdims)
    return check.broadcast("empty", empty.astype(reduction.dtype), result, "the result")
