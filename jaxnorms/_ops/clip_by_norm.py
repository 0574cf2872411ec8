"""Clipping one array by its norm."""

from typing import overload

from jax import Array
from jax.typing import ArrayLike

from jaxnorms._common.checks import Axis, Checks
from jaxnorms._common.floats import wide_dtype
from jaxnorms._ops._clipping import Scope, clip
from jaxnorms._ops._rules import call
from jaxnorms._sparse.selected_rows import SelectedRows, merged_wide, with_values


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
            gives zeros, and a traced negative or NaN gives NaN.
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
        return with_values(merged, clip_by_norm(merged.values, max_norm, axis).astype(x.dtype))
    x = check.floats("x", x)
    bound = check.threshold("max_norm", max_norm, wide_dtype(x.dtype))
    (clipped,), _ = call(clip, Scope(check.axes(axis, x.shape)), [x], bound)
    return clipped
