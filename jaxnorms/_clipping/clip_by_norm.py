"""Clipping one array by its norm."""

from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._clipping.clip_rule import Scope, clip
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Axis, Checks, is_array
from jaxnorms._core.floats import wide_dtype
from jaxnorms._core.meshes import unshard
from jaxnorms._core.rules import call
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
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.clip_by_norm`.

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
    (clipped,), _ = call(clip, Scope(axes), [x], bound)
    return clipped


def _bounds(check: Checks, given: Any, shape: tuple[int, ...], axes: Axes, dtype: Any) -> Array:
    bounds = check.real("max_norm", given).astype(wide_dtype(dtype))
    if isinstance(given, np.ndarray) and not np.all(given >= 0):
        raise check.value_error(f"`max_norm` holds {given.min()}. Pass numbers of 0 or more.")
    norms = tuple(1 if i in axes else size for i, size in enumerate(shape))
    return check.broadcast("max_norm", bounds, norms, "the norms")
