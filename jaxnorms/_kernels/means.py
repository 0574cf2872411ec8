"""The mean of floats over some axes, even where their sum overflows."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._common.norm import step
from jaxnorms._kernels.primitive import Kernel
from jaxnorms._kernels.sums import sum_axis_by_axis, sum_together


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
    total, of_shrunk = sum_together([floats.widen(x), shrunk(x)], axes)
    return from_sums(total, of_shrunk, by, dtype)


def shrunk(x: Array) -> Array:
    wide = floats.wide_dtype(x.dtype)
    return floats.times(x, jnp.asarray(1 / step(wide), wide))


def from_sums(total: Array, of_shrunk: Array, by: Array, dtype: np.dtype) -> list[Array]:
    fits, up = jnp.isfinite(total), jnp.asarray(step(by.dtype), by.dtype)
    result = floats.divide(jnp.where(fits, total, of_shrunk), by)
    return [floats.times(result, jnp.where(fits, 1, up)).astype(dtype)]


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: Axes, dtype: np.dtype
) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, axes)
    return kernel.bind(*args, axes=axes, dtype=dtype), [dim]


def _jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
    return plain(tangents[0], *operands[1:], **params)


kernel = Kernel("mean", _reference, types=plain, batch=_batch, jvp=_jvp, linear=True)
