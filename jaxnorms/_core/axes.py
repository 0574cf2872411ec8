"""The axes of a reduction, the shapes of its results, and how `vmap` moves them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import floats

Axes = tuple[int, ...]
BatchAxes = Sequence[int | None]


def is_static(*arrays: Any) -> bool:
    """Whether no size is symbolic, as one can be under `jax.export`."""
    return all(isinstance(size, int) for x in arrays for size in x.shape)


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


def batch_in_place(
    args: Sequence[Array], dims: BatchAxes, axes: Axes
) -> tuple[list[Array], Axes, int]:
    """Batches a reduction of arrays that broadcast together, without copying the first batched one.

    Returns the arrays, their reduced axes, and the batch axis of the result.
    """
    at = next(dim for dim in dims if dim is not None)
    aligned = [
        jnp.expand_dims(x, at) if dim is None else jnp.moveaxis(x, dim, at)
        for x, dim in zip(args, dims, strict=True)
    ]
    return aligned, tuple(a + (a >= at) for a in axes), at - sum(a < at for a in axes)
