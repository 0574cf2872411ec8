"""The axes of a reduction, and the shapes of its results."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import floats

Axes = tuple[int, ...]


def is_static(*arrays: Any) -> bool:
    """Whether no size is symbolic, as one can be under `jax.export`."""
    return all(isinstance(size, int) for x in arrays for size in x.shape)


def are_last(x: Any, axes: Axes) -> bool:
    """Whether `axes` are the last ones of `x`, so that each slice is a row in memory."""
    return axes == tuple(range(x.ndim - len(axes), x.ndim))


def kept_shape(shape: Sequence[int], axes: Axes, keepdims: bool = False) -> tuple[int, ...]:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def reduced_type(x: Any, axes: Axes, dtype: Any = None, keepdims: bool = False) -> Any:
    """The shape and dtype of a reduction of `x`, which by default is wide."""
    dtype = dtype or floats.wide_dtype(x.dtype)
    return jax.ShapeDtypeStruct(kept_shape(x.shape, axes, keepdims), dtype)


def slice_length(x: Any, axes: Axes) -> Any:
    """How many elements of `x` one result of a reduction is of."""
    return math.prod(x.shape[axis] for axis in axes)


def float_length(x: Any, axes: Axes, dtype: Any) -> Array:
    """`slice_length` as a float. JAX would refuse a Python int that does not fit int32."""
    length = slice_length(x, axes)
    return jnp.asarray(float(length) if isinstance(length, int) else length, dtype)
