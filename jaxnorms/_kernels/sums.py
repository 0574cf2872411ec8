"""The sum of `x`, `abs(x)`, `abs(x)**2` or `abs(x - y)**2` over some axes.

Sums are taken in a wide dtype, and come back in it unless another is asked for. The kernel also
divides and rounds, because on the CPU each further step costs as much as summing a small array.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes, batch_in_place, kept_shape
from jaxnorms._kernels import folding
from jaxnorms._kernels.layout import native_view
from jaxnorms._kernels.primitive import NATIVE_DTYPES, BatchAxes, Form, Kernel, Site

_TINY = 1 << 10


class Term(enum.IntEnum):
    IDENTITY = 0
    ABS = 1
    SQUARE = 2


class _Sum(NamedTuple):
    term: Term
    axes: Axes
    dtype: np.dtype | None
    mean: bool = False

    def terms(self, *operands: Array) -> Array:
        x = difference(*operands)
        if self.term == Term.IDENTITY:
            return x
        return abs(x) if self.term == Term.ABS else floats.squared_abs(x)

    def divisor(self, x: Any) -> Any:
        count = math.prod(x.shape[axis] for axis in self.axes) if self.mean else 1
        return float(count) if isinstance(count, int) else count

    def finish(self, sums: Array, x: Array) -> Array:
        if self.mean:
            sums = floats.divide(sums, jnp.asarray(self.divisor(x), floats.wide_dtype(sums.dtype)))
        return sums if self.dtype is None else sums.astype(self.dtype)


def total(x: Array, axes: Axes) -> Array:
    return _kernel.bind(x, how=_Sum(Term.IDENTITY, axes, None))[0]


def mean(x: Array, axes: Axes, dtype: np.dtype) -> Array:
    return _kernel.bind(x, how=_Sum(Term.IDENTITY, axes, dtype, mean=True))[0]


def total_abs(x: Array, axes: Axes, dtype: np.dtype) -> Array:
    return _kernel.bind(x, how=_Sum(Term.ABS, axes, dtype))[0]


def total_squares(x: Array, y: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Sums the squares of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return _kernel.bind(*([x] if y is None else [x, y]), how=_Sum(Term.SQUARE, axes, dtype))[0]


def sum_axis_by_axis(x: Array, axes: Axes) -> Array:
    """`x.sum(axes)`, safe from a data race in XLA's CPU backend.

    Before jaxlib 0.12, a reduction over several axes of a broadcast gives wrong, varying sums.
    """
    # The longest axis goes first, so that what is left is small.
    known = all(isinstance(size, int) for size in x.shape)
    for axis in sorted(axes, key=lambda axis: (x.shape[axis] if known else 0, axis), reverse=True):
        x = x.sum(axis, x.dtype, keepdims=True)
    return lax.squeeze(x, axes)


def difference(x: Array, y: Array | None = None) -> Array:
    return floats.widen(x) if y is None else floats.widen(x) - floats.widen(y)


def _xla(*operands: Array, how: _Sum) -> list[Array]:
    return [how.finish(how.terms(*operands).sum(how.axes), operands[0])]


def _xla_cpu(*operands: Array, how: _Sum) -> list[Array]:
    return [how.finish(sum_axis_by_axis(how.terms(*operands), how.axes), operands[0])]


def _tiny_after_larger(site: Site) -> bool:
    """Whether this is a tiny sum that follows a larger one, as a bias's does in a penalty.

    A native call would gain next to nothing. And when all the work that is ready at a step's start
    is native, XLA runs the matrix products after it on the dispatching thread, which then competes
    with the whole pool for the cores.
    """
    if site.operands[0].size > _TINY:
        site.notes.add("larger sum")
        return False
    return "larger sum" in site.notes


def _choose(site: Site, *, how: _Sum) -> Form:
    if not site.cpu:
        return _xla
    x = site.operands[0]
    view = native_view(site, site.operands, how.axes, subtract=len(site.operands) == 2)
    dtype = floats.wide_dtype(x.dtype) if how.dtype is None else how.dtype
    if view is None or dtype not in NATIVE_DTYPES or _tiny_after_larger(site):
        return _xla_cpu
    result = jax.ShapeDtypeStruct(kept_shape(x.shape, how.axes), dtype)

    def native(*operands: Array, term: Term) -> list[Array]:
        attributes = view | {"subtract": np.bool_(len(operands) == 2), "term": np.int64(term)}
        call = jax.ffi.ffi_call("jaxnorms_sum", result)
        return [call(*operands, divisor=np.float64(how.divisor(x)), **attributes)]

    if not folding.would_be_written_out(site):
        return lambda *operands, how: native(*operands, term=how.term)
    axis = folding.axis_to_fold(x, how.axes)
    if axis is None:
        return _xla_cpu
    return lambda *operands, how: native(
        folding.fold(how.terms(*operands), axis), term=Term.IDENTITY
    )


def _batch(args: Sequence[Array], dims: BatchAxes, *, how: _Sum) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, how.axes)
    return _kernel.bind(*args, how=how._replace(axes=axes)), [dim]


def _jvp(
    operands: Sequence[Array], _: object, tangents: Sequence[Array], *, how: _Sum
) -> list[Array]:
    x, dx = difference(*operands), difference(*tangents)
    if how.term != Term.IDENTITY:
        dx = floats.real_product(jnp.conj(floats.sign(x) if how.term == Term.ABS else 2 * x), dx)
    return [how.finish(sum_axis_by_axis(dx, how.axes), x)]


_kernel = Kernel("sum", types=_xla, choose=_choose, batch=_batch, jvp=_jvp, reads_program=True)
