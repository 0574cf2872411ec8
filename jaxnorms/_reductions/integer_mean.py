"""The exact mean of integers, whose sum may fit no integer dtype."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, meshes, sums, vmaps
from jaxnorms._core.axes import Axes, is_static, slice_length
from jaxnorms._core.checks import Checks
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.meshes import Names
from jaxnorms._core.older_jax import all_gather_invariant, inline_jit
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._reductions.arguments import Reduction

# Going down this many columns, one after the other, costs little more than going along rows.
FEW_COLUMNS = 16


def integer_mean(
    check: Checks,
    reduction: Reduction,
    x: Array,
    mask: Array | None,
    empty: Array | None,
    names: Names,
) -> Array:
    """The mean of `x`, truncated toward zero."""
    if names:  # No collective sums exactly, so the shards are gathered.
        x, mask = jax.tree.map(lambda v: all_gather_invariant(v, names), (x, mask))
        over_all = reduction._replace(axes=(0, *(axis + 1 for axis in reduction.axes)))
        empty = empty[None] if reduction.keepdims and empty is not None else empty
        result = integer_mean(check, over_all, x, mask, empty, ())
        return result[0] if reduction.keepdims else result
    word = jax.dtypes.canonicalize_dtype(np.uint64)
    count = math.prod(x.shape[axis] for axis in reduction.axes)
    if count == 0 and empty is not None:
        return reduction.finish(x.sum(reduction.axes)) + empty
    if count == 0:
        raise check.value_error(
            f"`x` of shape {x.shape} has no elements along axes {reduction.axes}, and integers "
            "have no NaN. Pass a float `dtype`, or `empty`."
        )
    if _digit_bits(count, word) < 1:
        raise check.value_error(
            f"an exact mean of {count} integers of `x` needs 64-bit sums. Turn on jax_enable_x64, "
            "or pass a float `dtype`."
        )
    result = _mean(reduction, word, x, mask)
    if mask is None or empty is None:
        return result
    return jnp.where(mask.any(reduction.axes, keepdims=reduction.keepdims), result, empty)


@functools.partial(inline_jit, static_argnums=(0, 1))
def _mean(reduction: Reduction, word: np.dtype, x: Array, mask: Array | None) -> Array:
    x, mask = meshes.vary_together((x, mask))
    x = x if mask is None else jnp.where(mask, x, 0)
    return reduction.finish(_truncated_mean(x, mask, axes=reduction.axes, word=word))


def _digit_bits(count: Any, word: np.dtype) -> int:
    """How many bits of `count` integers fit a word when summed, with a remainder carried in."""
    return min(32, 8 * word.itemsize - 1 - (count - 1).bit_length()) if type(count) is int else 1


def _picked(x: Array, mask: Array | None, *, axes: Axes, dtype: Any) -> Array:
    """How many elements each mean is of."""
    whole = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    return jnp.asarray(whole, dtype) * (1 if mask is None else mask.sum(axes, dtype))


def _long_division(x: Array, mask: Array | None, *, axes: Axes, word: np.dtype) -> Array:
    """The mean toward zero, and 0 of nothing. `word` is the widest unsigned dtype at hand.

    It sums some bits of the elements at a time, and divides from the top digit down.
    """
    bits, digit = jnp.iinfo(x.dtype).bits, _digit_bits(slice_length(x, axes), word)
    # Shifting the range to start at zero makes every digit non-negative.
    shift = word.type(-jnp.iinfo(x.dtype).min)
    shifted = jnp.where(True if mask is None else mask, x.astype(word) + shift, 0)
    quotient = remainder = jnp.zeros_like(shifted.sum(axes, word))
    count = quotient + _picked(x, mask, axes=axes, dtype=word)
    divisor = jnp.maximum(count, 1)
    for low in reversed(range(0, bits, digit)):
        digits = (shifted >> low) & word.type((1 << digit) - 1)
        partial = (remainder << digit) + digits.sum(axes, word)
        quotient, remainder = (quotient << digit) + lax.div(partial, divisor), partial % divisor

    round_up = (quotient < shift) & (remainder != 0)
    mean = (quotient - shift + round_up.astype(word)).astype(x.dtype)
    return jnp.where(count == 0, 0, mean)


@jax.enable_x64(True)
def _in_int64(x: Array, mask: Array | None, *, axes: Axes, word: np.dtype) -> Array:
    # XLA writes out the terms of one sum, but not those of two together, which it reads in order.
    if not axes or math.prod(x.shape[max(axes) + 1 :]) <= FEW_COLUMNS:
        picked = jnp.broadcast_to(True if mask is None else mask, x.shape).astype(np.int64)
        total, count = sums.sum_together([x.astype(np.int64), picked], axes)
    else:
        count = _picked(x, mask, axes=axes, dtype=np.int64)
        total, count = jnp.broadcast_arrays(_sum_of_quarters(x, axes), count)
    return lax.div(total, jnp.maximum(count, 1)).astype(x.dtype)


def _sum_of_quarters(x: Array, axes: Axes) -> Array:
    """XLA writes out the int64 terms of a sum down columns, so they are first added in fours."""
    axis = max(axes, key=x.shape.__getitem__)
    ends = [x.shape[axis] // 4 * i for i in range(5)] + [x.shape[axis]]
    *quarters, rest = (
        lax.slice_in_dim(x, *pair, axis=axis).astype(np.int64) for pair in itertools.pairwise(ends)
    )
    return functools.reduce(lax.add, quarters).sum(axes) + rest.sum(axes)


def _unrolled(x: Array, mask: Array | None, *, axes: Axes, word: np.dtype) -> Array:
    """Half a unit away from zero keeps a rounded quotient from falling short of a whole one."""
    total = sums.sum_unrolled(lambda v: v.astype(np.float64), [x], axes)
    if total.size == x.size:
        return x.reshape(total.shape)
    count = jnp.maximum(_picked(x, mask, axes=axes, dtype=np.float64), 1)
    return ((total + jnp.sign(total) / 2) / count).astype(x.dtype)


def _sum_fits_int64(call: Call, x: Any, *_: Any, **__: Any) -> bool:
    return x.dtype.kind in "iu" and is_static(x) and x.size << (8 * x.dtype.itemsize) <= 2**63


def _has_few_terms(call: Call, x: Any, mask: Any, *, axes: Axes, word: np.dtype) -> bool:
    return _sum_fits_int64(call, x) and 0 < slice_length(x, axes) <= cpu_costs.UNROLLED_TERMS


def _int64_pays(call: Call, *_: Any, **__: Any) -> bool:
    """A TPU only emulates 64 bits, and on a mesh XLA would gather the parts of a pair of sums."""
    return call.local and call.platform in ("cpu", "cuda", "rocm")


_truncated_mean = Kernel(
    "integer_mean",
    _long_division,
    types=lambda x, mask, axes, word: x.sum(axes, x.dtype),
    batch=vmaps.as_kept_axis,
    jvp=lambda *_, **__: [None],
    routes=[
        Route("unrolled", _unrolled, Backend.CPU, _has_few_terms),
        Route("int64", _in_int64, can=_sum_fits_int64, should=_int64_pays),
    ],
)
