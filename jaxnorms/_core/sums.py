"""The sum of `x`, `abs(x)`, `abs(x)**2` or `abs(x - y)**2` over some axes, or the largest `abs(x)`.

Sums are taken in a wide dtype, and come back in it unless another is asked for. The kernel also
rounds, because on the CPU each further step costs as much as summing a small array.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place, is_static, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._native import calls


class Term(enum.IntEnum):
    """What is summed. The numbers are those of `Term` in loops.h."""

    IDENTITY = 0
    ABS = 1
    SQUARE = 2
    LARGEST = 3  # The largest `abs(x)` takes the place of their sum.
    PRODUCT = 4  # Only the native loops have this one.


class Sum(NamedTuple):
    term: Term
    axes: Axes
    dtype: np.dtype | None

    def terms(self, *operands: Array) -> Array:
        if self.term in (Term.ABS, Term.LARGEST):
            # Widening first would make a copy that the backward rule shares, and XLA writes out.
            return floats.widen(abs(*operands))
        x = difference(*operands)
        return x if self.term == Term.IDENTITY else floats.squared_abs(x)

    def finish(self, sums: Array) -> list[Array]:
        return [sums if self.dtype is None else sums.astype(self.dtype)]


def total(x: Array, axes: Axes) -> Array:
    return reduce(Sum(Term.IDENTITY, axes, None), x)


def total_abs(x: Array, axes: Axes, dtype: np.dtype) -> Array:
    return reduce(Sum(Term.ABS, axes, dtype), x)


def total_squares(x: Array, y: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Sums the squares of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return reduce(Sum(Term.SQUARE, axes, dtype), *([x] if y is None else [x, y]))


def largest(x: Array, axes: Axes) -> Array:
    """The largest `abs(x)`, which is NaN if one is, and 0 of nothing."""
    return reduce(Sum(Term.LARGEST, axes, None), x)


def reduce(spec: Sum, *operands: Array) -> Array:
    return (_linear if spec.term == Term.IDENTITY else kernel).bind(*operands, spec=spec)[0]


def ties(x: Array, largest: Array) -> Array:
    """1 where `abs(x)` is `largest`, which broadcasts against it, and 0 elsewhere."""
    return (floats.widen(abs(x), largest.dtype) >= largest).astype(largest.dtype)


def difference(x: Array, y: Array | None = None) -> Array:
    return floats.widen(x) if y is None else floats.widen(x) - floats.widen(y)


# Three ways to write a sum in XLA, for this kernel and for others.


def sum_axis_by_axis(x: Array, axes: Axes, keepdims: bool = False) -> Array:
    """`x.sum(axes)`, safe from a data race in XLA's CPU backend.

    Before jaxlib 0.12, a reduction over several axes of a broadcast gives wrong, varying sums.
    """
    if len(axes) == 1:
        return x.sum(axes, x.dtype, keepdims=keepdims)
    # The longest axis goes first, so that what is left is small.
    length = lambda axis: (x.shape[axis] if is_static(x) else 0, axis)
    for axis in sorted(axes, key=length, reverse=True):
        x = x.sum(axis, x.dtype, keepdims=True)
    return x if keepdims else lax.squeeze(x, axes)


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


def _reference(*operands: Array, spec: Sum) -> list[Array]:
    terms = spec.terms(*operands)
    if spec.term != Term.LARGEST:
        return spec.finish(terms.sum(spec.axes))
    # XLA's maximum of floats can drop a NaN, across devices and in some loops on the CPU. Floats
    # with no sign are ordered as their bits are, with NaN above infinity.
    word = np.dtype(f"i{terms.dtype.itemsize}")
    bits = lax.bitcast_convert_type(terms, word) & word.type(np.iinfo(word).max)
    return spec.finish(lax.bitcast_convert_type(bits.max(spec.axes, initial=0), terms.dtype))


def _batch(args: Sequence[Array], dims: BatchAxes, *, spec: Sum) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, spec.axes)
    return [reduce(spec._replace(axes=axes), *args)], [dim]


def _jvp(
    operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array], *, spec: Sum
) -> list[Array]:
    x, dx = difference(*operands), difference(*tangents)
    if spec.term != Term.IDENTITY:
        slope = 2 * x if spec.term == Term.SQUARE else floats.sign(x)
        # Only a second derivative comes here, and transposes this, perhaps for a masked slice.
        dx = floats.real_product(jnp.conj(floats.finite_part(slope)), dx)
    if spec.term == Term.LARGEST:
        tied = ties(x, lax.expand_dims(results[0], spec.axes))
        dx *= tied / jnp.maximum(tied.sum(spec.axes, keepdims=True), 1)
    return spec.finish(sum_axis_by_axis(dx, spec.axes))


def _cpu_route(call: Call, *xs: Any, spec: Sum) -> str:
    if cpu_costs.has_short_sums(xs, spec.axes):
        return "unrolled"
    fits = cpu_costs.can_reduce_natively(call, xs, spec.axes, subtract=len(xs) == 2)
    if fits and spec.dtype in (None, *calls.DTYPES) and cpu_costs.native_sum_pays(call):
        return "native"
    if spec.term != Term.LARGEST:
        return "by_axis"
    # A reduction of a pair is slow across rows, and on a mesh XLA would gather its partial results.
    return "nan_flag" if call.local and xs[0].ndim - 1 in spec.axes else "reference"


kernel = Kernel("sum", _reference, batch=_batch, jvp=_jvp, cpu=_cpu_route)
# Only a plain sum can be transposed. This copy shares the routes.
_linear = dataclasses.replace(kernel, linear=True)


@kernel.route("native")
def native(*operands: Array, spec: Sum) -> list[Array]:
    view = calls.reduction_view(operands, spec.axes, subtract=len(operands) == 2)
    result = reduced_type(operands[0], spec.axes, spec.dtype)
    return calls.call("sum", [result], *operands, term=np.int64(spec.term), **view)


@kernel.route("by_axis")
def _by_axis(*operands: Array, spec: Sum) -> list[Array]:
    assert spec.term != Term.LARGEST, "this route only adds"
    terms = spec.terms(*operands)
    if operands[0].dtype == np.float16:  # Without the pin, XLA writes out a float32 copy.
        terms = floats.pin(terms)
    return spec.finish(sum_axis_by_axis(terms, spec.axes))


@kernel.route("unrolled")
def _unrolled(*operands: Array, spec: Sum) -> list[Array]:
    add = lax.max if spec.term == Term.LARGEST else lax.add
    return spec.finish(sum_unrolled(spec.terms, operands, spec.axes, add))


@kernel.route("nan_flag")
def _largest_with_nan_flag(x: Array, *, spec: Sum) -> list[Array]:
    """Looks for a NaN beside the maximum. XLA fuses the operand into a reduction of a pair."""
    sizes = spec.terms(x)
    join = lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1])
    start = np.zeros((), sizes.dtype), np.False_
    largest, has_nan = lax.reduce((sizes, jnp.isnan(sizes)), start, join, spec.axes)
    return spec.finish(jnp.where(has_nan, np.nan, largest))
