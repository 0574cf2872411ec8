"""The sum of `x`, `abs(x)`, `abs(x)**2` or `abs(x - y)**2` over some axes, in a wide dtype."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._kernels import floats
from jaxnorms._kernels.layout import Axes, batch_in_place, kept_shape, native_view
from jaxnorms._kernels.primitive import BatchAxes, Form, Site, define_kernel


class Term(enum.IntEnum):
    IDENTITY = 0
    ABS = 1
    SQUARE = 2


def total(x: Array, axes: Axes) -> Array:
    return _kernel.bind(x, axes=axes, term=Term.IDENTITY)[0]


def total_abs(x: Array, axes: Axes) -> Array:
    return _kernel.bind(x, axes=axes, term=Term.ABS)[0]


def total_squares(x: Array, y: Array | None, axes: Axes) -> Array:
    """Sums the squares of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return _kernel.bind(*([x] if y is None else [x, y]), axes=axes, term=Term.SQUARE)[0]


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


def _terms(operands: Sequence[Array], term: Term) -> Array:
    x = difference(*operands)
    return floats.squared_abs(x) if term == Term.SQUARE else abs(x) if term == Term.ABS else x


def _xla(*operands: Array, axes: Axes, term: Term) -> list[Array]:
    return [_terms(operands, term).sum(axes)]


def _xla_cpu(*operands: Array, axes: Axes, term: Term) -> list[Array]:
    return [sum_axis_by_axis(_terms(operands, term), axes)]


def _choose(site: Site, *, axes: Axes, term: Term) -> Form:
    if not site.cpu:
        return _xla
    view = native_view(site, axes, subtract=len(site.operands) == 2)
    if view is None:
        return _xla_cpu

    def native(*operands: Array, axes: Axes, term: Term) -> list[Array]:
        x = operands[0]
        result = jax.ShapeDtypeStruct(kept_shape(x.shape, axes), floats.wide_dtype(x.dtype))
        return [jax.ffi.ffi_call("jaxnorms_sum", result)(*operands, term=np.int64(term), **view)]

    return native


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: Axes, term: Term
) -> tuple[list[Array], list[int]]:
    args, axes, dim = batch_in_place(args, dims, axes)
    return _kernel.bind(*args, axes=axes, term=term), [dim]


def _jvp(
    operands: Sequence[Array], _: object, tangents: Sequence[Array], *, axes: Axes, term: Term
) -> list[Array]:
    x, dx = difference(*operands), difference(*tangents)
    if term != Term.IDENTITY:
        dx = floats.real_product(jnp.conj(floats.sign(x) if term == Term.ABS else 2 * x), dx)
    return [sum_axis_by_axis(dx, axes)]


_kernel = define_kernel(
    "sum", types=_xla, choose=_choose, batch=_batch, jvp=_jvp, reads_program=True
)
