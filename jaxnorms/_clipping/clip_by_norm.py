"""Clipping one array by its norm.

With `u = x / norm`, a slice whose norm is at most `max_norm` is left as it is, and otherwise:

    out = max_norm * u
    dx = (dout - u * dot(u, dout)) * max_norm / norm
    dmax_norm = dot(u, dout)

The forward rule is that of Paddle's `clip_by_norm` kernel, which also merges the rows of a
`SelectedRows` first. Paddle has no gradient for it, and no axes. Where its squares overflow it
gives zeros, and Paddle 1.8 gives NaN for a norm of zero. This op gives the true result for both.
A slice whose `dout` is zero gets a gradient of zero, even if it holds NaN or infinity.
"""

import functools
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._clipping.rescale_gradients import rescale_backward
from jaxnorms._clipping.rescale_kernels import (
    apply_factors,
    rescaled,
    valid_bound,
)
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Axis, Checks, is_array
from jaxnorms._core.floats import wide_dtype
from jaxnorms._core.meshes import unshard
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import total
from jaxnorms._reductions.norm_kernel import norm_of
from jaxnorms._rows.selected_rows import SelectedRows, merged_wide, with_values


@overload
def clip_by_norm(x: SelectedRows, max_norm: ArrayLike, axis: Axis = None) -> SelectedRows: ...
@overload
def clip_by_norm(x: ArrayLike, max_norm: ArrayLike, axis: Axis = None) -> Array: ...


def clip_by_norm(
    x: ArrayLike | SelectedRows, max_norm: ArrayLike, axis: Axis = None
) -> Array | SelectedRows:
    """Computes `x` if its L2 norm is at most `max_norm`, and otherwise `x * max_norm / norm`.

    It is differentiable in `x` and `max_norm`. Where nothing is clipped, the result is `x` bit for
    bit and the gradient is the identity.

    Args:
        x: An array, or a `SelectedRows`, which is merged first and comes back merged.
        max_norm: A number above 0 (`math.inf` for no clipping), or a traced scalar. A traced 0
            gives zeros, and a traced negative or NaN gives NaN. An array that broadcasts to the
            norms, with `keepdims`, gives each slice its own bound.
        axis: The axes that one norm is taken over, so that each slice is clipped on its own. None
            means all.

    Returns:
        The clipped `x`, with its shape and dtype.

    Examples:
        >>> jaxnorms.clip_by_norm(jnp.array([[6.0, 8.0], [0.0, 1.0]]), 5.0, axis=1)
        Array([[3., 4.],
               [0., 1.]], dtype=float32)
    """
    check = Checks("clip_by_norm")
    if isinstance(x, SelectedRows):
        # Merged rows are distinct, so slices of the values are slices of the dense array.
        merged = merged_wide(x)
        if is_array(max_norm) and max_norm.ndim:
            max_norm = _bounds(check, max_norm, x.shape, check.axes(axis, x.shape), x.dtype)
            lead = x.rows.ndim - 1
            if max_norm.shape[lead] != 1:
                rows = lax.expand_dims(merged.rows, range(lead + 1, max_norm.ndim))
                max_norm = jnp.take_along_axis(unshard(max_norm, lead), rows, lead, mode="clip")
        return with_values(merged, clip_by_norm(merged.values, max_norm, axis).astype(x.dtype))
    x = check.floats("x", x)
    axes = check.axes(axis, x.shape)
    if is_array(max_norm) and max_norm.ndim:
        bound = _bounds(check, max_norm, x.shape, axes, x.dtype)
    else:
        bound = check.threshold("max_norm", max_norm, wide_dtype(x.dtype))
    return call(_clip_by_norm, axes, x, bound)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clip_by_norm(axes: Axes, x: Array, max_norm: Array) -> Array:
    """`max_norm` is a scalar, or has the rank of `x` and holds a bound for each slice."""
    if max_norm.ndim:
        return _forward(axes, x, max_norm)[0]
    (out,), _ = rescaled(valid_bound(max_norm), x, axes=axes, unit=False, saved=False)
    return out


def _forward(axes: Axes, x: Array, max_norm: Array) -> tuple[Array, tuple[Array, Array, Norm]]:
    bound = valid_bound(max_norm)
    if bound.ndim:
        norm = norm_of(x, None, axes)
        out = apply_factors(x, axes, *norm.clip_factors(lax.squeeze(bound, axes)))
    else:
        (out,), norm = rescaled(bound, x, axes=axes, unit=False, saved=True)
    return out, (x, bound, norm.expand(axes))


def _backward(axes: Axes, saved: tuple[Array, Array, Norm], dout: Array) -> tuple[Array, Array]:
    x, bound, norm = saved
    bounds = lax.broadcast_to_rank(bound, x.ndim)
    dx, dbound = rescale_backward(x, dout, norm, bounds, axes=axes, unit=False)
    dbound = cotangent(dbound, bound) if bound.ndim else total(dbound, tuple(range(x.ndim)))
    return cotangent(dx, x), dbound


defvjp(_clip_by_norm, _forward, _backward, Shortcut.symmetric(_backward))


def _bounds(check: Checks, given: Any, shape: tuple[int, ...], axes: Axes, dtype: Any) -> Array:
    bounds = check.real("max_norm", given).astype(wide_dtype(dtype))
    if isinstance(given, np.ndarray) and not np.all(given >= 0):
        raise check.value_error(f"`max_norm` holds {given.min()}. Pass numbers of 0 or more.")
    return check.broadcast("max_norm", bounds, kept_shape(shape, axes, keepdims=True), "the norms")
