"""The sum of `x`, `abs(x)`, `abs(x)**2` or `abs(x - y)**2` over some axes, or the largest `abs(x)`.

Sums are taken in a wide dtype, and come back in it unless another is asked for. The kernel also
rounds, because on the CPU each further step costs as much as summing a small array.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, partitioning, vmaps
from jaxnorms._core.axes import Axes, is_static, reduced_type
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._core.transposes import untransposed
from jaxnorms._native import calls

# On a GPU, a sum over a row of up to this many values is spelled out, so that XLA fuses what
# follows into the same kernel. It cannot do that after a reduction with several results.
GPU_SHORT_ROW = 7


class Term(enum.IntEnum):
    """What is summed. The numbers are those of `Term` in loops.h."""

    IDENTITY = 0
    ABS = 1
    SQUARE = 2
    LARGEST = 3  # The largest `abs(x)` takes the place of their sum.
    PRODUCT = 4  # Only the native loops have this one.

    def of(self, *operands: Array) -> Array:
        if self in (Term.ABS, Term.LARGEST):
            # Widening first would make a copy that the backward rule shares, and XLA writes out.
            return floats.widen(abs(*operands))
        x = difference(*operands)
        return x if self == Term.IDENTITY else floats.squared_abs(x)


def total(x: Array, axes: Axes) -> Array:
    return reduce(Term.IDENTITY, [x], axes)


def total_abs(x: Array, axes: Axes, dtype: np.dtype) -> Array:
    return reduce(Term.ABS, [x], axes, dtype)


def total_squares(x: Array, y: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Sums the squares of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return reduce(Term.SQUARE, [x] if y is None else [x, y], axes, dtype)


def largest(x: Array, axes: Axes) -> Array:
    """The largest `abs(x)`, which is NaN if one is, and 0 of nothing."""
    return reduce(Term.LARGEST, [x], axes)


def reduce(term: Term, operands: Sequence[Array], axes: Axes, dtype: Any = None) -> Array:
    return (_linear if term == Term.IDENTITY else _sum)(
        *operands, term=term, axes=axes, dtype=dtype
    )


def ties(x: Array, largest: Array) -> Array:
    """1 where `abs(x)` is `largest`, which broadcasts against it, and 0 elsewhere."""
    return (floats.widen(abs(x), largest.dtype) >= largest).astype(largest.dtype)


def largest_gradient(x: Array, tied: Array, count: Array, dout: Array) -> Array:
    """The gradient of the largest `abs(x)`. The `count` elements that are `tied` share it."""
    slope = floats.masked(floats.sign(floats.widen(x)).conj(), dout)
    return floats.times(slope, tied * (dout / jnp.maximum(count, 1)))


def difference(x: Array, y: Array | None = None) -> Array:
    return floats.widen(x) if y is None else floats.widen(x) - floats.widen(y)


def moved_apart(dx: Array | None, dy: Array | None) -> Array:
    """The tangent of a difference. None stands for that of an operand which does not move."""
    if dx is None:
        assert dy is not None, "one of the two moves"
        return -difference(dy)
    return difference(dx, dy)


def sum_together(xs: Sequence[Array], axes: Axes) -> Sequence[Array]:
    """The sums of arrays of one shape, as one reduction and so one read of what they come from."""
    zeros = [np.zeros((), x.dtype) for x in xs]
    return lax.reduce(list(xs), zeros, lambda a, b: list(map(lax.add, a, b)), axes)


def sum_unrolled(
    term: Callable[..., Array], operands: Sequence[Array], axes: Axes, add: Any = lax.add
) -> Array:
    """The sum of `term` of the operands' slices, which XLA fuses like any other arithmetic."""
    operands = jnp.broadcast_arrays(*operands)
    indices = (range(n) if i in axes else [slice(None)] for i, n in enumerate(operands[0].shape))
    terms = (term(*(x[index] for x in operands)) for index in itertools.product(*indices))
    return functools.reduce(add, terms)


def can_spell_out(x: Any, axes: Axes) -> bool:
    """Whether the slices of `x` are short rows."""
    return is_static(x) and axes == (x.ndim - 1,) and 1 < x.shape[-1] <= GPU_SHORT_ROW


def columns_of(x: Array) -> list[Array]:
    """The columns of `x`. Each keeps a last axis of size 1, or a GPU's fusion would end there."""
    return [x[..., i : i + 1] for i in range(x.shape[-1])]


def sum_on_cpu(term: Callable[..., Array], operands: Sequence[Array], axes: Axes) -> Array:
    """The sum of `term` of the operands, in the form that suits XLA's CPU backend."""
    if cpu_costs.has_short_sums(operands, axes):
        return sum_unrolled(term, operands, axes)
    return sum_axis_by_axis(term(*operands), axes)


def _rounded(sums: Array, dtype: Any) -> Array:
    return sums if dtype is None else sums.astype(dtype)


def _reference(*operands: Array, term: Term, axes: Axes, dtype: Any) -> Array:
    terms = term.of(*operands)
    if term != Term.LARGEST:
        return _rounded(terms.sum(axes), dtype)
    return _largest_by_bits(terms, lambda bits: bits.max(axes, initial=0))


def _largest_by_bits(sizes: Array, largest: Callable[[Array], Array]) -> Array:
    """XLA's maximum of floats can drop a NaN, across devices and in some loops on the CPU.

    Floats with no sign are ordered as their bits are, with NaN above infinity.
    """
    word = np.dtype(f"i{sizes.dtype.itemsize}")
    bits = lax.bitcast_convert_type(sizes, word) & word.type(np.iinfo(word).max)
    return lax.bitcast_convert_type(largest(bits), sizes.dtype)


def _jvp(operands: Any, result: Array, tangents: Any, *, term: Term, axes: Axes, dtype: Any) -> Any:
    x, dx = difference(*operands), difference(*tangents)
    if term != Term.IDENTITY:
        slope = 2 * x if term == Term.SQUARE else floats.sign(x)
        # This rule runs only in a second derivative. Its transpose may multiply `slope` by the zero
        # cotangent of a masked slice, so `slope` must be finite.
        dx = floats.real_product(jnp.conj(floats.finite_part(slope)), dx)
    if term == Term.LARGEST:
        tied = ties(x, lax.expand_dims(result, axes))
        dx *= tied / jnp.maximum(tied.sum(axes, keepdims=True), 1)
    return [_rounded(sum_axis_by_axis(dx, axes), dtype)]


def _native(*operands: Array, term: Term, axes: Axes, dtype: Any) -> Array:
    view = calls.reduction_view(operands, axes, paired=len(operands) == 2)
    return calls.call("sum", reduced_type(operands[0], axes, dtype), operands, term=term, **view)


def _fused(*operands: Array, term: Term, axes: Axes, dtype: Any) -> Array:
    if term == Term.LARGEST:
        return _fused_largest(operands[0], axes)
    # Without the pin, XLA writes out a float32 copy of float16.
    pinned = lambda *xs: floats.pin(term.of(*xs)) if xs[0].dtype == np.float16 else term.of(*xs)
    return _rounded(sum_on_cpu(pinned, operands, axes), dtype)


def _fused_largest(x: Array, axes: Axes) -> Array:
    """Looks for a NaN beside the maximum. XLA fuses the operand into a reduction of a pair."""
    if cpu_costs.has_short_sums([x], axes):
        return sum_unrolled(Term.LARGEST.of, [x], axes, lax.max)
    sizes, join = Term.LARGEST.of(x), lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1])
    start = np.zeros((), sizes.dtype), np.False_
    largest, has_nan = lax.reduce((sizes, jnp.isnan(sizes)), start, join, axes)
    return jnp.where(has_nan, np.nan, largest)


def _layout(arrays: Any, *, term: Term, axes: Axes, dtype: Any, **_: Any) -> partitioning.Layout:
    def on_shards(splits: partitioning.Splits, kernel: Any, *shards: Array) -> list[Array]:
        part, names = (
            _sum(*shards, term=term, axes=axes, dtype=None),
            partitioning.names_along(splits, axes),
        )
        if term == Term.LARGEST:
            return [_largest_by_bits(part, lambda bits: lax.pmax(bits, names))]
        return [_rounded(lax.psum(part, names), dtype)]

    return partitioning.summing_along(arrays, axes=axes)._replace(on_shards=on_shards)


def _fits_native(call: Call, *xs: Any, term: Term, axes: Axes, dtype: Any) -> bool:
    return dtype in (None, *calls.DTYPES) and cpu_costs.can_reduce_natively(xs, axes, len(xs) == 2)


def _native_pays(call: Call, *xs: Any, axes: Axes, **_: Any) -> bool:
    return not cpu_costs.has_short_sums(xs, axes) and cpu_costs.native_sum_pays(call)


def _fusing_pays(call: Call, *xs: Any, term: Term, axes: Axes, dtype: Any) -> bool:
    if term != Term.LARGEST or cpu_costs.has_short_sums(xs, axes):
        return True
    # A reduction of a pair is slow across rows, and on a mesh XLA would gather its partial results.
    return call.local and xs[0].ndim - 1 in axes


_sum: Kernel = Kernel(
    "sum",
    _reference,
    batch=vmaps.as_kept_axis,
    jvp=_jvp,
    layout=_layout,
    routes=[
        untransposed(lambda *xs, **params: _sum(*xs, **params)),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("fused", _fused, Backend.CPU, should=_fusing_pays),
    ],
)
# Only a plain sum can be transposed.
_linear = dataclasses.replace(_sum, linear=True)
