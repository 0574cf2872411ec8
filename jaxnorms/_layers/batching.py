"""How the kernels of normalisation take a `vmap`'s batch as one more axis of slices."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxnorms._core import meshes
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place


def batch_slices(
    args: Sequence[Array], dims: BatchAxes, axes: Axes, full: int
) -> tuple[list[Array], Axes]:
    """Gives every argument a leading axis. Only the first `full` are broadcast along it."""
    front = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    args, axes, _ = batch_in_place(front, [None if d is None else 0 for d in dims], axes)
    lead = next(x for x, d in zip(args, dims, strict=True) if d is not None)
    return [meshes.spread_like(x, lead) if i < full else x for i, x in enumerate(args)], axes


def fold_forward(
    bind: Callable[..., list[Array]], args: Sequence[Array], dims: BatchAxes, axes: Axes
) -> tuple[list[Array], list[int]] | None:
    """Takes the batch for more slices, unless each member has its own `eps`."""
    if dims[0] is not None:
        return None
    full = 1 if all(d is None for d in dims[2:]) else len(args)
    arrays, axes = batch_slices(args[1:], dims[1:], axes, full)
    results = bind(args[0], *arrays, axes=axes)
    return results, [0] * len(results)
