"""The sum of `x`, `abs(x)`, `abs(x)**2` or `abs(x - y)**2` over some axes, or the largest `abs(x)`.

Sums are taken in a wide dtype, and come back in it unless another is asked for. The kernel also
rounds, because on the CPU each further step costs as much as summing a small array.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Kernel


class Term(enum.IntEnum):
    IDENTITY = 0
    ABS = 1
    SQUARE = 2
    LARGEST = 3  # of `abs(x)`, in place of their sum
    PRODUCT = 4  # for the native loops alone


class Sum(NamedTuple):
    term: Term
    axes: Axes
    dtype: np.dtype | None

    def terms(self, *operands: Array) -> Array:
        if self.term in (Term.ABS, Term.LARGEST):
            # A wide copy that the backward rule shared would be written out.
            return floats.widen(abs(*operands))
        x = difference(*operands)
        return x if self.term == Term.IDENTITY else floats.squared_abs(x)

    def reduce(self, terms: Array) -> Array:
        if self.term == Term.LARGEST:
            return _largest_by_bits(terms, self.axes)
        return terms.sum(self.axes)

    def finish(self, sums: Array) -> Array:
        return sums if self.dtype is None else sums.astype(self.dtype)


def _largest_by_bits(sizes: Array, axes: Axes) -> Array:
    """XLA's maximum of floats can drop a NaN, across devices and in some loops on the CPU.

    Floats with no sign are ordered as their bits are, with NaN above infinity.
    """
    word = np.dtype(f"i{sizes.dtype.itemsize}")
    bits = lax.bitcast_convert_type(sizes, word) & word.type(np.iinfo(word).max)
    return lax.bitcast_convert_type(bits.max(axes, initial=0), sizes.dtype)


def total(x: Array, axes: Axes) -> Array:
    return _bind(x, how=Sum(Term.IDENTITY, axes, None))[0]


def total_abs(x: Array, axes: Axes, dtype: np.dtype) -> Array:
    return _bind(x, how=Sum(Term.ABS, axes, dtype))[0]


def largest(x: Array, axes: Axes) -> Array:
    """The largest `abs(x)`, which is NaN if one is, and 0 of nothing."""
    return _bind(x, how=Sum(Term.LARGEST, axes, None))[0]


def ties(x: Array, largest: Array) -> Array:
    """1 where `abs(x)` is `largest`, which broadcasts against it, and 0 elsewhere."""
    return (floats.widen(abs(x), largest.dtype) >= largest).astype(largest.dtype)


def total_squares(x: Array, y: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Sums the squares of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return _bind(*([x] if y is None else [x, y]), how=Sum(Term.SQUARE, axes, dtype))[0]


def sum_axis_by_axis(x: Array, axes: Axes) -> Array:
    """`x.sum(axes)`, safe from a data race in XLA's CPU backend.

    Before jaxlib 0.12, a reduction over several axes of a broadcast gives wrong, varying sums.
    """
    if len(axes) == 1:
        return x.sum(axes, x.dtype)
    # The longest axis goes first, so that what is left is small.
    known = all(isinstance(size, int) for size in x.shape)
    for axis in sorted(axes, key=lambda axis: (x.shape[axis] if known else 0, axis), reverse=True):
        x = x.sum(axis, x.dtype, keepdims=True)
    return lax.squeeze(x, axes)


def sum_together(xs: Sequence[Array], axes: Axes) -> Sequence[Array]:
    """The sums of arrays of one shape, as one reduction and so one read of what they come from."""
    zeros = [np.zeros((), x.dtype) for x in xs]
    return lax.reduce(list(xs), zeros, lambda a, b: list(map(lax.add, a, b)), axes)


def difference(x: Array, y: Array | None = None) -> Array:
    return floats.widen(x) if y is None else floats.widen(x) - floats.widen(y)


def _bind(*operands: Array, how: Sum) -> list[Array]:
    return (_linear if how.term == Term.IDENTITY else kernel).bind(*operands, how=how)


def _reference(*operands: Array, how: Sum) -> list[Array]:
    return [how.finish(how.reduce(how.terms(*operands)))]


def _batch(args: Sequence[Array], dims: BatchAxes, *, how: Sum) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, how.axes)
    return _bind(*args, how=how._replace(axes=axes)), [dim]


def _jvp(
    operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array], *, how: Sum
) -> list[Array]:
    x, dx = difference(*operands), difference(*tangents)
    if how.term != Term.IDENTITY:
        slope = 2 * x if how.term == Term.SQUARE else floats.sign(x)
        dx = floats.real_product(jnp.conj(slope), dx)
    if how.term == Term.LARGEST:
        tied = ties(x, lax.expand_dims(results[0], how.axes))
        dx *= tied / jnp.maximum(tied.sum(how.axes, keepdims=True), 1)
    return [how.finish(sum_axis_by_axis(dx, how.axes))]


kernel = Kernel("sum", _reference, batch=_batch, jvp=_jvp)
_linear = dataclasses.replace(kernel, linear=True)  # it shares the routes
