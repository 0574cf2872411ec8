"""The ways in which a kernel takes a `vmap`'s batch into its own shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from jaxnorms._core import meshes
from jaxnorms._core.axes import Axes

BatchAxes = Sequence[int | None]
# A batching rule calls its kernel again through this, on arrays that have the batch in them.
Bind = Callable[..., list[Array]]


def batch_in_place(
    args: Sequence[Array], dims: BatchAxes, axes: Axes
) -> tuple[list[Array], Axes, int]:
    """Gives arrays that broadcast together the batch axis of the first one that has one.

    Returns the arrays, where `axes` now are, and that batch axis.
    """
    at = next(dim for dim in dims if dim is not None)
    aligned = [
        jnp.expand_dims(x, at) if dim is None else jnp.moveaxis(x, dim, at)
        for x, dim in zip(args, dims, strict=True)
    ]
    return aligned, tuple(a + (a >= at) for a in axes), at


def batch_in_front(args: Sequence[Array], dims: BatchAxes) -> list[Array]:
    """Gives every argument a leading batch axis."""
    first = next(jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None)
    moved = [batching.bdim_at_front(x, d, first.shape[0]) for x, d in zip(args, dims, strict=True)]
    return [
        meshes.with_spec(x, meshes.spec_of(first)[:1] + meshes.spec_of(x)[1:], first) for x in moved
    ]


def _moved_to_front(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], BatchAxes]:
    """The arrays and their batch axes, which now lead. A shared array still has none."""
    moved = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    return moved, tuple(None if d is None else 0 for d in dims)


def as_kept_axis(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, axes: Axes, **_: Any
) -> Any:
    """The batching rule of a reduction over `axes` of operands that broadcast together."""
    args, axes, at = batch_in_place(args, dims, axes)
    return bind(*args, axes=axes), at - sum(axis < at for axis in axes)


def as_broadcast_axis(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, axes: Axes, **_: Any
) -> Any:
    """The batching rule of a reduction over `axes` whose results keep the operands' rank."""
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    args, axes, at = batch_in_place(args, dims, axes)
    # A result of size 1 there, in a larger batch, depends on no batched operand.
    results = [
        (x, at) if x.shape[at] == size else (x.squeeze(at), None) for x in bind(*args, axes=axes)
    ]
    return tuple(zip(*results, strict=True))


def as_leading_axis(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    """The batching rule of a kernel that takes any leading axes which its operands share."""
    return bind(*batch_in_front(args, dims)), 0


def as_mapped(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, mapped: BatchAxes, **_: Any
) -> Any:
    """The batching rule of a kernel that does one `vmap` itself.

    Its `mapped` is empty until there is one, and then has 0 for each operand that is not shared.
    """
    if mapped:
        return None
    args, dims = _moved_to_front(args, dims)
    return bind(*args, mapped=dims), 0


def as_more_slices(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, full: int, **params: Any
) -> Any:
    """Gives each of a layer's operands a leading axis, and broadcasts the first `full` along it."""
    args, axes, _ = batch_in_place(*_moved_to_front(args, dims), params.get("axes", ()))
    lead = next(x for x, d in zip(args, dims, strict=True) if d is not None)
    args = [meshes.spread_like(x, lead) if i < full else x for i, x in enumerate(args)]
    return bind(*args, axes=axes) if "axes" in params else bind(*args), 0


def as_more_slices_after_eps(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, **params: Any
) -> Any:
    """`as_more_slices` for operands that start with `eps` and `x`. It declines a batched `eps`."""
    if dims[0] is not None:
        return None
    full = 1 if all(d is None for d in dims[2:]) else len(args)
    return as_more_slices(functools.partial(bind, args[0]), args[1:], dims[1:], full=full, **params)
