"""The exact mean of integers, whose sum may fit no integer dtype."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common.checks import Checks
from jaxnorms._ops._reduction import Reduction


def integer_mean(check: Checks, how: Reduction, x: Array, mask: Array | None) -> Array:
    """The mean of `x`, truncated toward zero."""
    word = jax.dtypes.canonicalize_dtype(np.uint64)
    count = math.prod(x.shape[axis] for axis in how.axes)
    if count == 0:
        raise check.value_error(
            f"`x` of shape {x.shape} has no elements along axes {how.axes}, and integers have no "
            "NaN. Pass a float `dtype`."
        )
    # A digit's sum plus the remainder carried into it must fit a word.
    digit = 8 * word.itemsize - 1 - (count - 1).bit_length() if isinstance(count, int) else 1
    if digit < 1:
        raise check.value_error(
            f"an exact mean of {count} integers of `x` needs 64-bit sums. Turn on jax_enable_x64, "
            "or pass a float `dtype`."
        )
    return _long_division(how, word, min(digit, 32), x, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _long_division(
    how: Reduction, word: np.dtype, digit: int, x: Array, mask: Array | None
) -> Array:
    """Sums `digit` bits of the elements at a time, and divides from the top digit down."""
    bits = jnp.iinfo(x.dtype).bits
    picked = jnp.ones_like(x, bool) if mask is None else mask | jnp.zeros_like(x, bool)
    count = picked.sum(how.axes, word)
    divisor = jnp.maximum(count, 1)

    # Shifting the range to start at zero makes every digit non-negative.
    shift = word.type(-jnp.iinfo(x.dtype).min)
    shifted = jnp.where(picked, x.astype(word) + shift, 0)
    quotient = remainder = jnp.zeros_like(count)
    for low in reversed(range(0, bits, digit)):
        digits = (shifted >> low) & word.type((1 << digit) - 1)
        partial = (remainder << digit) + digits.sum(how.axes, word)
        quotient, remainder = (quotient << digit) + lax.div(partial, divisor), partial % divisor

    round_up = (quotient < shift) & (remainder != 0)
    mean = (quotient - shift + round_up.astype(word)).astype(x.dtype)
    return how.finish(jnp.where(count == 0, 0, mean))
