"""The axes of a reduction: how the native loops see them, and how `vmap` moves them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._kernels.primitive import BatchAxes, Site, native_dtypes

Axes = tuple[int, ...]


def kept_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def native_view(
    site: Site, operands: Sequence[jax.core.ShapedArray], axes: Axes, subtract: bool
) -> dict[str, Any] | None:
    """The handlers' attributes for a reduction of the first operand, or None if they cannot do it.

    They reduce one run of adjacent axes, and keep the `leading` and `trailing` ones. What they
    subtract may be broadcast along one run of the leading axes.
    """
    if not (site.native and native_dtypes(operands)):
        return None
    shape = operands[0].shape
    leading, stop = _span(axes, default=len(shape))
    if stop - leading != len(axes):
        return None
    repeats = period = 1
    if subtract:
        other = operands[1].shape
        first, last = _span(
            [i for i, size in enumerate(shape) if size != other[i]], default=leading
        )
        if last > leading or math.prod(other[first:last]) != 1:
            return None
        repeats, period = math.prod(shape[first:last]), math.prod(shape[last:leading])
    sizes = {
        "leading": leading,
        "trailing": len(shape) - stop,
        "repeats": repeats,
        "period": period,
    }
    return {"subtract": np.bool_(subtract)} | {key: np.int64(size) for key, size in sizes.items()}


def _span(axes: Sequence[int], default: int) -> tuple[int, int]:
    return (axes[0], axes[-1] + 1) if axes else (default, default)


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
