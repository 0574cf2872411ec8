"""The statistics of the elements that a mask picks.

Every other element is replaced by a pivot near the picked ones' mean. It then adds nothing to the
sums of deviations from that pivot, so the usual kernels serve, and only the count needs correcting.
"""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import Axes, float_length, is_static
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import scaled_difference
from jaxnorms._layers.measuring import across_shards, with_inverse
from jaxnorms._layers.moments import Statistics
from jaxnorms._layers.statistics_kernel import statistics


def picked_statistics(
    x: Array, where: Array, eps: Array, axes: Axes, names: Sequence[Hashable], centred: bool
) -> tuple[Statistics, Array]:
    """The statistics over `axes` and the named axes, and one over the number that was picked."""
    dtype = floats.wide_dtype(x.dtype)
    repeats = float_length(x, tuple(axis for axis in axes if where.shape[axis] == 1), dtype)
    count = _total(where.astype(dtype), axes) * repeats
    pivot = _pivot(x, where, count, axes, names) if centred else jnp.zeros((), x.dtype)
    found = statistics(jnp.where(where, x, pivot), eps, axes, centred)
    length = float_length(x, axes, dtype)
    if names:
        found, count = across_shards(found, eps, names), lax.psum(count, tuple(names))
        length *= lax.axis_size(tuple(names))
    (moments, variance), share = found, floats.inverse_or_zero(count)
    ratio = length * share
    if moments.pivot is None:
        return with_inverse(variance * ratio, eps, moments.scale), share
    pivot = pivot.astype(dtype)
    offset = floats.pin(scaled_difference(moments.pivot, pivot, moments.scale)) + moments.mean
    mean = offset * ratio
    variance = jnp.maximum((variance + offset * offset) * ratio - mean * mean, 0)
    return with_inverse(variance, eps, moments.scale, pivot, mean), share


def _total(x: Array, axes: Axes) -> Array:
    return lax.expand_dims(sums.total(x, axes), axes)


def _pivot(x: Array, where: Array, count: Array, axes: Axes, names: Sequence[Hashable]) -> Array:
    """The mean, rounded as `x` is. It is exact for a constant slice, and 0 for an empty one."""
    (pivot,) = kernel.bind(lax.stop_gradient(x), where, count, axes=axes)
    for name in names:
        pivots, counts = (lax.all_gather(v, name) for v in jnp.broadcast_arrays(pivot, count))
        count = counts.sum(0)
        pivot = _from_largest(pivots, counts > 0, count[None], axes=(0,), weights=counts)[0][0]
    return floats.rounded(pivot.astype(x.dtype))


def _from_largest(
    x: Array, where: Array, count: Array, *, axes: Axes, weights: Array | int = 1
) -> list[Array]:
    """Takes halves, so that no difference overflows."""
    x = floats.widen(x)
    top = jnp.where(where, x, -jnp.inf).max(axes, keepdims=True, initial=-jnp.inf)
    top = jnp.where(count > 0, top, 0)
    halves = floats.pin(jnp.where(where, x, top) / 2 - top / 2)
    shares = weights * floats.inverse_or_zero(count)
    half = sums.sum_axis_by_axis(halves * shares, axes, keepdims=True)
    return [floats.pin(top + half) + half]


def _in_float64(x: Array, where: Array, count: Array, *, axes: Axes) -> list[Array]:
    total = sums.sum_axis_by_axis(jnp.where(where, x, 0).astype(np.float64), axes, keepdims=True)
    picked = sums.sum_axis_by_axis(where.astype(np.float64), axes, keepdims=True)
    repeats = float_length(x, tuple(axis for axis in axes if where.shape[axis] == 1), np.float64)
    return [(total / jnp.maximum(picked * repeats, 1)).astype(count.dtype)]


kernel = Kernel(
    "picked_mean",
    _from_largest,
    cpu=lambda _, x, *__, axes: (
        "float64" if floats.below_float64(x) and is_static(x) else "reference"
    ),
    routes={"float64": _in_float64},
)
