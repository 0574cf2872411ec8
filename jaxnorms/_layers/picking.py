"""The statistics of the elements that a mask picks."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums, vmaps
from jaxnorms._core.axes import Axes, float_length, slice_length
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import scaled_difference
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.routes import Backend, Call, Route, is_local
from jaxnorms._layers.channels import has_native_channels
from jaxnorms._layers.statistics import (
    Statistics,
    across_shards,
    rounded_to_float32,
    statistics,
    with_inverse,
)


def picked_statistics(
    eps: Array, x: Array, where: Array, axes: Axes, names: Names, centred: bool
) -> tuple[Statistics, Array]:
    """The statistics over `axes` and the named axes, and one over the number that was picked."""
    find = functools.partial(_by_filling, names=names) if names else kernel
    return find(eps, x, where, axes=axes, centred=centred)


def _by_filling(
    eps: Array,
    x: Array,
    where: Array,
    *,
    axes: Axes,
    centred: bool,
    names: Names = (),
    wide: bool = False,
) -> tuple[Statistics, Array]:
    """Replaces every other element by a pivot, from which it then does not deviate.

    So the usual kernels serve, and only the count needs correcting. The pivot is the mean, rounded
    as `x` is, and must be exact for a constant slice. With `wide`, a sum in float64 sees to that.
    """
    dtype = floats.wide_dtype(x.dtype)
    repeats = float_length(x, tuple(axis for axis in axes if where.shape[axis] == 1), dtype)
    count = lax.expand_dims(sums.total(where.astype(dtype), axes), axes) * repeats
    pivot = jnp.zeros((), x.dtype)
    if centred and wide:
        total = sum_axis_by_axis(jnp.where(where, x, 0).astype(np.float64), axes, True)
        pivot = total / jnp.maximum(count, 1).astype(np.float64)
    elif centred:
        pivot = _mean_across_shards(x, where, count, axes, names)
    pivot = floats.rounded(pivot.astype(x.dtype))
    found = statistics(eps, jnp.where(where, x, pivot), axes=axes, centred=centred)
    moments, variance = across_shards(found, eps, names) if names else found
    share = floats.inverse_or_zero(lax.psum(count, names)) + jnp.zeros_like(variance)
    ratio = float_length(x, axes, dtype) * lax.axis_size(names) * share
    if moments.pivot is None or moments.mean is None:
        return with_inverse(variance * ratio, eps, moments.scale), share
    pivot = pivot.astype(dtype)
    offset = floats.pin(scaled_difference(moments.pivot, pivot, moments.scale)) + moments.mean
    mean = offset * ratio
    variance = jnp.maximum((variance + offset * offset) * ratio - mean * mean, 0)
    return with_inverse(variance, eps, moments.scale, pivot, mean), share


def _mean_across_shards(x: Array, where: Array, count: Array, axes: Axes, names: Names) -> Array:
    pivot = _mean(floats.widen(lax.stop_gradient(x)), where, count, axes)
    for name in names:
        pivots, counts = (lax.all_gather(v, name) for v in jnp.broadcast_arrays(pivot, count))
        count = counts.sum(0)
        pivot = _mean(pivots, counts, count[None], (0,))[0]
    return pivot


def _mean(x: Array, weights: Array, count: Array, axes: Axes) -> Array:
    """Sums half of each difference from the largest element, so that nothing overflows."""
    picked = weights.astype(bool)
    top = jnp.where(picked, x, -jnp.inf).max(axes, keepdims=True, initial=-jnp.inf)
    top = jnp.where(count > 0, top, 0)
    halves = floats.pin(jnp.where(picked, x, top) / 2 - top / 2)
    shares = weights.astype(x.dtype) * floats.inverse_or_zero(count)
    half = sum_axis_by_axis(halves * shares, axes, keepdims=True)
    return floats.pin(top + half) + half


def _in_float64(eps: Array, x: Array, where: Array, *, axes: Axes, centred: bool) -> Any:
    """The form for a CPU. XLA writes out the terms of one sum, but not those of two together."""
    longest = max(axes, key=lambda axis: x.shape[axis])

    def totals(*terms: Array) -> list[Array]:
        found = sums.sum_together([jnp.where(where, term, 0) for term in terms], (longest,))
        return [sum_axis_by_axis(jnp.expand_dims(v, longest), axes, True) for v in found]

    wide = x.astype(np.float64)
    total, count = totals(wide if centred else wide * wide, jnp.ones_like(wide))
    first, share = total / jnp.maximum(count, 1), floats.inverse_or_zero(count)
    if not centred:
        return rounded_to_float32(first, eps), share.astype(np.float32)
    rest, variance = (v * share for v in totals(wide - first, jnp.square(wide - first)))
    return rounded_to_float32(variance, eps, first, rest), share.astype(np.float32)


def _fits_float64(call: Call, eps: Any, x: Any, where: Any, *, axes: Axes, centred: bool) -> bool:
    return bool(axes) and floats.below_float64(x)


def _filling_pays(call: Call, eps: Any, x: Any, where: Any, *, axes: Axes, centred: bool) -> bool:
    """XLA takes two sums together slowly down columns. A float32 counts exactly up to 2**24."""
    native = call.native and has_native_channels(x, axes) and cpu_costs.is_worth_scaling([x])
    return native and axes[-1] < x.ndim - 1 and slice_length(x, axes) <= 1 << 24


kernel = Kernel(
    "picked_statistics",
    _by_filling,
    batch=vmaps.as_more_slices_after_eps,
    is_saved=True,
    routes=[
        Route(
            "filled",
            functools.partial(_by_filling, wide=True),
            Backend.CPU,
            _fits_float64,
            _filling_pays,
        ),
        # On a mesh, XLA would gather the parts of two sums that are taken together.
        Route("float64", _in_float64, Backend.CPU, _fits_float64, is_local),
    ],
)
