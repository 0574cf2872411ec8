"""The `axis`, `keepdims` and `dtype` arguments that the reducing ops share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks, is_integer_array


class Reduction(NamedTuple):
    axes: Axes
    keepdims: bool
    dtype: np.dtype

    def operand(self, x: Array) -> Array:
        """Widens `x` if the result is to be more precise than it would be summed."""
        if self.dtype == x.dtype or floats.wide_dtype(self.dtype) == np.float32:
            return x
        return floats.widen(x, self.dtype)

    def finish(self, result: Array) -> Array:
        """Gives a kernel's result the shape and dtype that were asked for."""
        result = result.astype(self.dtype)
        return lax.expand_dims(result, self.axes) if self.keepdims else result

    def expand(self, dout: Array) -> Array:
        """Widens the result's cotangent, and gives it the rank of the input."""
        return floats.widen(dout if self.keepdims else lax.expand_dims(dout, self.axes))


def check_reduction(
    check: Checks, shape: tuple[int, ...], axis: Any, keepdims: Any, dtype: DTypeLike
) -> Reduction:
    keepdims = bool(check.static("keepdims", keepdims))
    return Reduction(check.axes(axis, shape), keepdims, np.dtype(dtype))


def norm_arguments(
    op: str, x: Any, axis: Any, keepdims: Any, dtype: DTypeLike | None
) -> tuple[Reduction, Array]:
    """Checks the arguments of a norm, whose result is real."""
    check = Checks(op)
    x = check.floats("x", x, dtype)
    dtype = check.dtype(dtype, floats.real_dtype(x.dtype))
    reduction = check_reduction(check, x.shape, axis, keepdims, dtype)
    return reduction, reduction.operand(x)


def distance_arguments(
    op: str, x: Any, y: Any, axis: Any, keepdims: Any, dtype: DTypeLike | None
) -> tuple[Reduction, Array, Array | None]:
    """Checks the arguments of a distance, and gives `x` and `y` one rank and one dtype.

    For wide integers it gives their difference, and None for the origin.
    """
    check, given = Checks(op), (x, y)
    common, x, y = check.float_pair(x, y, dtype)
    missing = x.ndim - y.ndim
    if missing:
        fits = missing > 0 and x.shape[missing:] == y.shape
    else:
        fits = all(a == b or a == 1 or b == 1 for a, b in zip(x.shape, y.shape, strict=True))
    if not fits:
        raise check.value_error(
            f"`x` of shape {x.shape} and `y` of shape {y.shape} do not fit. Give them one rank, "
            "with equal sizes or 1 on each axis, or give `y` exactly the last axes of `x`. For one "
            "distance for each element, give them one shape and pass `axis=()`. For one for each "
            "pair of points, use pairwise_distance."
        )
    y = lax.expand_dims(y, range(missing)) if missing else y
    if isinstance(axis, str) and axis == "row":
        axis = range(1, x.ndim) if x.ndim > 1 else None
    dtype = check.dtype(dtype, floats.real_dtype(common))
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    reduction = check_reduction(check, shape, axis, keepdims, dtype)
    if (exact := exact_difference(check, *given, x, y)) is not None:
        return reduction, exact, None
    return reduction, reduction.operand(x), reduction.operand(y)


def exact_difference(check: Checks, x: Any, y: Any, *converted: Array) -> Array | None:
    """`x - y` in the shapes and dtype that they were `converted` to, if that rounded integers."""
    given, dtype = (check.numeric("x", x), check.numeric("y", y)), converted[0].dtype
    are_integers = all(v.dtype.kind in "iu" for v in given)
    if not (
        are_integers
        and any(is_integer_array(v) and v.dtype.itemsize >= dtype.itemsize for v in given)
    ):
        return None
    x, y = (v.reshape(like.shape) for v, like in zip(given, converted, strict=True))
    return floats.integer_difference(x, y, dtype)
