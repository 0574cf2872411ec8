"""The mean of floats over some axes, with or without weights, even where their sum overflows."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import step
from jaxnorms._core.sums import largest, sum_axis_by_axis, sum_together, total


def mean(x: Array, count: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Divides by `count`, which has the rank of `x`, or else by the number of terms."""
    return kernel.bind(*([x] if count is None else [x, count]), axes=axes, dtype=dtype)[0]


def divisor(x: Array, count: Array | None = None, *, axes: Axes, dtype: Any) -> Array:
    if count is not None:
        return lax.squeeze(count, axes).astype(dtype)
    terms = math.prod(x.shape[axis] for axis in axes)
    return jnp.asarray(float(terms) if isinstance(terms, int) else terms, dtype)


def plain(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> list[Array]:
    """Overflows where the sum does."""
    by = divisor(x, *count, axes=axes, dtype=floats.wide_dtype(x.dtype))
    return [floats.divide(sum_axis_by_axis(floats.widen(x), axes), by).astype(dtype)]


def _reference(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> list[Array]:
    """Takes the sum at two scales in one read, and uses the smaller only if it must."""
    by = divisor(x, *count, axes=axes, dtype=floats.wide_dtype(x.dtype))
    whole, of_shrunk = sum_together([floats.widen(x), shrunk(x)], axes)
    return from_sums(whole, of_shrunk, by, dtype)


def shrunk(x: Array) -> Array:
    wide = floats.wide_dtype(x.dtype)
    return floats.times(x, jnp.asarray(1 / step(wide), wide))


def from_sums(whole: Array, of_shrunk: Array, by: Array, dtype: np.dtype) -> list[Array]:
    fits, up = jnp.isfinite(whole), jnp.asarray(step(by.dtype), by.dtype)
    result = floats.divide(jnp.where(fits, whole, of_shrunk), by)
    return [floats.times(result, jnp.where(fits, 1, up)).astype(dtype)]


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: Axes, dtype: np.dtype
) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, axes)
    return kernel.bind(*args, axes=axes, dtype=dtype), [dim]


def _jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
    return plain(tangents[0], *operands[1:], **params)


kernel = Kernel("mean", _reference, types=plain, batch=_batch, jvp=_jvp, linear=True)


def weighted(x: Array, weights: Array, axes: Axes) -> list[Array]:
    """The wide weighted mean, and the sum of the weights as a number and a positive unit.

    Where that sum is zero, the weighted sum stands in for the mean.
    """
    return weighted_kernel.bind(x, weights, axes=axes)


def counted(x: Array, weights: Array) -> Array:
    """A finite element of weight 0 stays, since the weight's gradient depends on it."""
    return jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)


def weight_sum(x: Array, weights: Array, axes: Axes) -> Array:
    """Each weight counts as often as it is broadcast against `x`."""
    repeated = tuple(axis for axis in axes if weights.shape[axis] == 1)
    return total(weights, axes) * divisor(x, axes=repeated, dtype=weights.dtype)


def relative_weights(weights: Array, top: Array, axes: Axes) -> tuple[Array, Array]:
    """The weights in a unit that brings `top`, the size of the largest, to about 1, and that unit.

    No sum of them then overflows. The unit is a power of two, so weights that cancel still do.
    """
    info = jnp.finfo(top.dtype)
    unit = floats.power_of_two_below(jnp.clip(top, info.tiny, 1 / info.tiny))
    unit = jnp.where(top > 0, unit, 1)
    return floats.times(weights, lax.expand_dims(1 / unit, axes)), unit


def _weighted(x: Array, weights: Array, *, axes: Axes) -> list[Array]:
    dtype = floats.wide_dtype(x.dtype)
    weights, unit = relative_weights(weights, largest(lax.stop_gradient(weights), axes), axes)
    weights = weights.astype(dtype)
    # The largest weight is now below 4, so a quarter of each keeps every product finite.
    terms, count = floats.times(counted(x, weights), weights / 4), weight_sum(x, weights, axes)
    by = lax.stop_gradient(jnp.where(count == 0, 1, count))
    result = mean(terms, lax.expand_dims(by / 4, axes), axes, terms.dtype)
    # The factor is 1 unless the weights cancel. It carries the derivative of their sum.
    factor = jnp.where(count == 0, unit.astype(dtype), by / jnp.where(count == 0, 1, count))
    return list(jnp.broadcast_arrays(floats.times(result, factor), count, unit))


def _batch_weighted(args: Sequence[Array], dims: BatchAxes, *, axes: Axes) -> Any:
    (x, weights), axes, dim = batch_in_place(args, dims, axes)
    return weighted(x, weights, axes), [dim] * 3


weighted_kernel = Kernel("weighted_mean", _weighted, batch=_batch_weighted)
