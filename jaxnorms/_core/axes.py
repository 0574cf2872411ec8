"""The axes of a reduction, and how `vmap` moves them."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

Axes = tuple[int, ...]
BatchAxes = Sequence[int | None]


def kept_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    return tuple(size for i, size in enumerate(shape) if i not in axes)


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
