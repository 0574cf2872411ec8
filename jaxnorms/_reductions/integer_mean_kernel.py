"""The exact mean of integers, whose sum may fit no integer dtype, and the count of a mask."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, sums
from jaxnorms._core.axes import Axes, is_static, slice_length
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._native import calls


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


def _picked(x: Array, mask: Array | None = None, *, axes: Axes, dtype: Any) -> Array:
    """How many elements each mean is of."""
    whole = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    return jnp.asarray(whole, dtype) * (1 if mask is None else mask.sum(axes, dtype))


def _long_division(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    """Sums some bits of the elements at a time, and divides from the top digit down."""
    bits, digit = jnp.iinfo(x.dtype).bits, digit_bits(slice_length(x, axes), word)
    # Shifting the range to start at zero makes every digit non-negative.
    shift = word.type(-jnp.iinfo(x.dtype).min)
    shifted = jnp.where(mask[0] if mask else True, x.astype(word) + shift, 0)
    quotient = remainder = jnp.zeros_like(shifted.sum(axes, word))
    count = quotient + _picked(x, *mask, axes=axes, dtype=word)
    divisor = jnp.maximum(count, 1)
    for low in reversed(range(0, bits, digit)):
        digits = (shifted >> low) & word.type((1 << digit) - 1)
        partial = (remainder << digit) + digits.sum(axes, word)
        quotient, remainder = (quotient << digit) + lax.div(partial, divisor), partial % divisor

    round_up = (quotient < shift) & (remainder != 0)
    mean = (quotient - shift + round_up.astype(word)).astype(x.dtype)
    return [jnp.where(count == 0, 0, mean)]


def _divide_sums(totals: Array, x: Array, *mask: Array, axes: Axes) -> list[Array]:
    """The means, from exact int64 `totals`."""
    count = jnp.maximum(_picked(x, *mask, axes=axes, dtype=np.int64), 1)
    return [lax.div(totals, jnp.broadcast_to(count, totals.shape)).astype(x.dtype)]


def _count(mask: Array, *, axes: Axes, dtype: np.dtype) -> list[Array]:
    fits = is_static(mask) and slice_length(mask, axes) <= np.iinfo(np.int32).max
    return [mask.sum(axes, np.int32 if fits else dtype).astype(dtype)]


def _sums_fit_int64(x: Any) -> bool:
    return x.dtype.kind in "iu" and is_static(x) and x.size << (8 * x.dtype.itemsize) <= 2**63


def _native_sum_pays(call: Call, x: Any, axes: Axes) -> bool:
    """XLA writes out the terms of an integer sum anyway, so their origin does not matter."""
    return call.native and calls.reduction_view([x], axes) and not cpu_costs.is_tiny([x])


def _mean_cpu_route(call: Call, x: Any, *mask: Any, axes: Axes, word: np.dtype) -> str:
    if not _sums_fit_int64(x):
        return "reference"
    if cpu_costs.has_short_sums([x], axes):
        return "unrolled"
    return "native" if _native_sum_pays(call, x, axes) else "int64"


def _mean_accelerator_route(call: Call, x: Any, *mask: Any, **_: Any) -> str:
    """A TPU only emulates 64 bits."""
    return "int64" if call.platform == "gpu" and _sums_fit_int64(x) else "reference"


def _count_cpu_route(call: Call, mask: Any, *, axes: Axes, dtype: np.dtype) -> str:
    return "native" if _native_sum_pays(call, mask, axes) else "reference"


def _no_tangent(*_: Any, **params: Any) -> list[None]:
    return [None]


mean_kernel = Kernel(
    "integer_mean",
    _long_division,
    types=lambda x, *_, axes, word: [x.sum(axes, x.dtype)],
    jvp=_no_tangent,
    reduces=True,
    cpu=_mean_cpu_route,
    accelerator=_mean_accelerator_route,
)
count_kernel = Kernel("count", _count, jvp=_no_tangent, reduces=True, cpu=_count_cpu_route)


@count_kernel.route("native")
def _native_sum(x: Array, *, axes: Axes, dtype: Any) -> Sequence[Array]:
    return sums.native(x, spec=sums.Sum(sums.Term.IDENTITY, axes, np.dtype(dtype)))


@mean_kernel.route("int64")
@jax.enable_x64(True)
def _in_int64(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    return _divide_sums(x.sum(axes, np.int64), x, *mask, axes=axes)


@mean_kernel.route("native")
def _native(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    totals = _native_sum(x, axes=axes, dtype=np.float64)[0].astype(np.int64)
    if slice_length(x, axes) << (8 * x.dtype.itemsize) > 2**53:
        # The native sum may have rounded, but a sum that wraps has the right low bits.
        error = sums.sum_axis_by_axis(x.astype(np.int32), axes) - totals.astype(np.int32)
        totals += error.astype(np.int64)
    return _divide_sums(totals, x, *mask, axes=axes)


@mean_kernel.route("unrolled")
def _unrolled(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    """Half a unit away from zero keeps a rounded quotient from falling short of a whole one."""
    total = sums.sum_unrolled(lambda v: v.astype(np.float64), [x], axes)
    if total.size == x.size:
        return [x.reshape(total.shape)]
    count = jnp.maximum(_picked(x, *mask, axes=axes, dtype=np.float64), 1)
    return [((total + jnp.sign(total) / 2) / count).astype(x.dtype)]
