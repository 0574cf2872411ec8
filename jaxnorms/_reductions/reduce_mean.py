"""The mean."""

import functools
import math
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._core.checks import Axis, Checks, describe, float_dtype, is_inexact
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._reductions.arguments import Reduction, check_reduction
from jaxnorms._reductions.integer_mean import integer_mean
from jaxnorms._reductions.integer_mean_kernel import count_true
from jaxnorms._reductions.mean_kernel import mean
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
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.reduce_mean`.

    Args:
        x: An array. The mean of integers is exact and truncated toward zero. Booleans give a float.
        axis: The axes to average over. None means all.
        keepdims: Whether to keep those axes, with size 1.
        dtype: The result's dtype, by default that of `x`. A float dtype keeps the fraction of an
            integer mean.
        where: Booleans that broadcast to `x` and pick the elements that count. The others get a
            zero gradient, even if they are NaN. An integer mean of no picked element is 0.
        weights: Real numbers that broadcast to `x`. The mean is differentiable in them, and a
            weight of 0 masks as `where` does. Integer `x` then gives a float. Weights that vary
            only along axes that are kept would cancel, and get a warning.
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
    how, names = check_reduction(check, x.shape, axis, keepdims, dtype), check.mesh_axes(axis_name)
    mask = None
    if where is not None:
        mask = check.broadcast("where", check.mask("where", where), x.shape, "`x`")
    empty = None if empty is None else _check_empty(check, empty, x.shape, how)
    if not is_inexact(dtype):
        return integer_mean(check, how, x, mask, empty, names)
    if weights is None and empty is None and not names:
        return call(_reduce_mean, how, how.operand(x), mask)
    counts = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
    if weights is not None:
        boolean = check.numeric("weights", weights).dtype == bool
        weights = (check.mask if boolean else check.real)("weights", weights)
        given, weights = weights.shape, check.broadcast("weights", weights, x.shape, "`x`")
        if not names and _weights_cancel(weights.shape, x.shape, how.axes):
            along = tuple(size if i in how.axes else 1 for i, size in enumerate(x.shape))
            warnings.warn(
                f"reduce_mean: `weights` of shape {given} are equal along the reduced axes "
                f"{how.axes} of `x` of shape {x.shape}, so they cancel. Unlike those of "
                f"jnp.average, they broadcast from the last axis. Reshape them to {along} to weigh "
                "the elements of each mean.",
                stacklevel=2,
            )
        counts = weights if mask is None else jnp.where(mask, weights, jnp.zeros((), weights.dtype))
    return weighted_mean(how, names, how.operand(x), counts, empty)


def _weights_cancel(weights: tuple[int, ...], x: tuple[int, ...], axes: Axes) -> bool:
    """Whether weights of this shape differ between the means, and within none of them."""
    varying = {axis for axis, size in enumerate(weights) if size != 1}
    # Where each mean is of one element, as in a batch of one, no other shape was possible.
    return bool(varying) and varying.isdisjoint(axes) and any(x[axis] != 1 for axis in axes)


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


def _check_empty(check: Checks, empty: Any, shape: tuple[int, ...], how: Reduction) -> Array:
    empty = check.array("empty", empty)
    kind = lambda dtype: is_inexact(dtype) + (is_inexact(dtype) and floats.is_complex(dtype))
    if kind(empty.dtype) > kind(how.dtype):
        raise check.type_error(
            f"`empty` is {describe(empty)}, which a result of {how.dtype} cannot hold. Pass a "
            "number of the result's kind, or another `dtype`."
        )
    kept = [1 if i in how.axes else size for i, size in enumerate(shape)]
    result = tuple(kept) if how.keepdims else kept_shape(shape, how.axes)
    return check.broadcast("empty", empty.astype(how.dtype), result, "the result")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reduce_mean(how: Reduction, x: Array, mask: Array | None) -> Array:
    return _forward(how, x, mask)[0]


def _forward(how: Reduction, x: Array, mask: Array | None) -> tuple[Array, Any]:
    count = _count(x, mask, how.axes)
    if mask is None:
        result = mean(x, None, how.axes, how.dtype)
    else:
        result = mean(jnp.where(mask, x, 0), count, how.axes, how.dtype)
    return how.finish(result), (x, mask, count)


def _backward(how: Reduction, saved: Any, dout: Array) -> tuple[Array, None]:
    x, mask, count = saved
    share = floats.divide(how.expand(dout), count if mask is None else jnp.maximum(count, 1))
    # The transpose of this spreading is the mean again, summed as `sum_axis_by_axis` does.
    for axis in how.axes:
        share = jnp.broadcast_to(
            share, (*share.shape[:axis], x.shape[axis], *share.shape[axis + 1 :])
        )
    share = cotangent(share, x)
    return share if mask is None else jnp.where(mask, share, 0), None


def _count(x: Array, mask: Array | None, axes: Axes) -> Array:
    """How many elements each mean is of, as a float of the rank of `x`."""
    dtype = floats.wide_dtype(x.dtype)
    whole = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    count = jnp.full((1,) * x.ndim, float(whole) if isinstance(whole, int) else whole, dtype)
    return count if mask is None else count * lax.expand_dims(count_true(mask, axes, dtype), axes)


defvjp(_reduce_mean, _forward, _backward)
