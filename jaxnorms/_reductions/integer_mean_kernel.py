"""The exact mean of integers, whose sum may fit no integer dtype, and the count of a mask."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Kernel


def truncated_mean(x: Array, mask: Array | None, axes: Axes, word: np.dtype) -> Array:
    """The mean toward zero, and 0 of nothing. `word` is the widest unsigned dtype at hand."""
    if mask is None:
        return mean_kernel.bind(x, axes=axes, word=word)[0]
    return mean_kernel.bind(jnp.where(mask, x, 0), mask, axes=axes, word=word)[0]


def count_true(mask: Array, axes: Axes, dtype: np.dtype) -> Array:
    """How many are true, as a float, which unlike an int32 cannot wrap."""
    return count_kernel.bind(mask, axes=axes, dtype=dtype)[0]


def digit_bits(count: Any, word: np.dtype) -> int:
    """How many bits of `count` integers fit a word when summed, with a remainder carried in."""
    return min(32, 8 * word.itemsize - 1 - (count - 1).bit_length()) if type(count) is int else 1


def picked(x: Array, mask: Array | None = None, *, axes: Axes, dtype: Any) -> Array:
    """How many elements each mean is of."""
    whole = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    return jnp.asarray(whole, dtype) * (1 if mask is None else mask.sum(axes, dtype))


def _long_division(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    """Sums some bits of the elements at a time, and divides from the top digit down."""
    bits, digit = jnp.iinfo(x.dtype).bits, digit_bits(math.prod(x.shape[a] for a in axes), word)
    # Shifting the range to start at zero makes every digit non-negative.
    shift = word.type(-jnp.iinfo(x.dtype).min)
    shifted = jnp.where(mask[0] if mask else True, x.astype(word) + shift, 0)
    quotient = remainder = jnp.zeros_like(shifted.sum(axes, word))
    count = quotient + picked(x, *mask, axes=axes, dtype=word)
    divisor = jnp.maximum(count, 1)
    for low in reversed(range(0, bits, digit)):
        digits = (shifted >> low) & word.type((1 << digit) - 1)
        partial = (remainder << digit) + digits.sum(axes, word)
        quotient, remainder = (quotient << digit) + lax.div(partial, divisor), partial % divisor

    round_up = (quotient < shift) & (remainder != 0)
    mean = (quotient - shift + round_up.astype(word)).astype(x.dtype)
    return [jnp.where(count == 0, 0, mean)]


def divide_sums(sums: Array, x: Array, *mask: Array, axes: Axes) -> list[Array]:
    """The means, from exact int64 `sums`."""
    count = jnp.maximum(picked(x, *mask, axes=axes, dtype=np.int64), 1)
    return [lax.div(sums, jnp.broadcast_to(count, sums.shape)).astype(x.dtype)]


def _count(mask: Array, *, axes: Axes, dtype: np.dtype) -> list[Array]:
    most = math.prod(mask.shape[axis] for axis in axes)
    fits = isinstance(most, int) and most <= np.iinfo(np.int32).max
    return [mask.sum(axes, np.int32 if fits else dtype).astype(dtype)]


def _define(name: str, reference: Any, types: Any = None) -> Kernel:
    def batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, **params: Any) -> Any:
        args, axes, dim = batch_in_place(args, dims, axes)
        return kernel.bind(*args, axes=axes, **params), [dim]

    kernel = Kernel(name, reference, types, batch, jvp=lambda *_, **params: [None])
    return kernel


mean_kernel = _define(
    "integer_mean", _long_division, lambda x, *_, axes, word: [x.sum(axes, x.dtype)]
)
count_kernel = _define("count", _count)


@mean_kernel.route("int64")
@jax.enable_x64(True)
def _in_int64(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    return divide_sums(x.sum(axes, np.int64), x, *mask, axes=axes)
