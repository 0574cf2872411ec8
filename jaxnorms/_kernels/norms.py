"""The L2 norm of one array, of a difference, or of many arrays together, at any magnitude."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes, batch_in_place, kept_shape
from jaxnorms._common.norm import Norm, choose_scale, join, step
from jaxnorms._kernels.layout import native_view
from jaxnorms._kernels.primitive import BatchAxes, Form, Kernel, Site, inline_jit
from jaxnorms._kernels.sums import difference, sum_axis_by_axis

_SMALL = 1 << 14
_MIN_ROW = 128


def norm(x: Array, y: Array | None, axes: Axes) -> Norm:
    """The norm over `axes` of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    operands = [x] if y is None else [x, y]
    return Norm(*_kernel.bind(*operands, axes=(axes,), subtract=y is not None))


def joint_norm(xs: Sequence[Array], leading: int = 0) -> Norm:
    """The norm of all of `xs` together, over all but the `leading` axes that they share."""
    kinds: dict[object, list[Array]] = {}
    for x in xs:
        kinds.setdefault((floats.wide_dtype(x.dtype), floats.is_complex(x.dtype)), []).append(x)
    parts = [
        _kernel.bind(*kind, axes=tuple(tuple(range(leading, x.ndim)) for x in kind), subtract=False)
        for kind in kinds.values()
    ]
    return join([Norm(*part) for part in parts])


def _arrays(operands: Sequence[Array], subtract: bool) -> Sequence[Array]:
    return [difference(*operands)] if subtract else operands


def _add(xs: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, xs)


def _types(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    # Only the kept axes matter, so a thousand leaves of one type cost as little as one.
    arrays = zip(_arrays(operands, subtract), axes, strict=True)
    distinct = {(jax.typeof(x), a): (x, a) for x, a in arrays}
    return [_add(lax.reduce_sum(floats.widen(lax.abs(x)), a) for x, a in distinct.values())] * 2


def _xla(
    *operands: Array, axes: tuple[Axes, ...], subtract: bool, few_kernels: bool = False
) -> list[Array]:
    """Sums at all three scales in one read and then picks one, which takes no branch."""
    arrays = _arrays(operands, subtract)
    dtype = floats.wide_dtype(operands[0].dtype)
    ratio = step(dtype)
    # The barrier stops XLA from rewriting (x * c)**2 as x**2 * c**2.
    down, up = lax.optimization_barrier((jnp.asarray(1 / ratio, dtype), jnp.asarray(ratio, dtype)))
    scales = down, jnp.ones((), dtype), up
    if few_kernels:
        large, middle, small = _sums_in_few_kernels(arrays, scales)
    else:
        large, middle, small = (
            _add(_squares(x, scale).sum(a) for x, a in zip(arrays, axes, strict=True))
            for scale in scales
        )
    scale = choose_scale(middle)
    return [jnp.sqrt(jnp.where(scale < 1, large, jnp.where(scale > 1, small, middle))), scale]


def _squares(x: Array, scale: Array) -> Array:
    return floats.squared_abs(floats.times(x, scale))


def _sums_in_few_kernels(xs: Sequence[Array], scales: Sequence[Array]) -> list[Array]:
    """Whole sums of squares at each scale, in about one GPU kernel for each large array.

    A whole sum takes two or more kernels, but the sums of rows take one. These and the small arrays
    are joined and summed together. The barrier keeps XLA from splitting that sum up again.
    """
    small = [floats.widen(x).ravel() for x in xs if x.size <= _SMALL]
    pieces = [x for x in xs if x.size > _SMALL]
    if small:
        pieces.append(lax.optimization_barrier(jnp.concatenate(small)))

    def row_sums(x: Array, scale: Array) -> Array:
        first = max((i for i in range(x.ndim) if math.prod(x.shape[i:]) >= _MIN_ROW), default=0)
        return _squares(x, scale).sum(range(first, x.ndim)).ravel()

    joined = [jnp.concatenate([row_sums(x, scale) for x in pieces]) for scale in scales]
    return [rows.sum() for rows in lax.optimization_barrier(joined)]


def _xla_cpu(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    """Sums once, and again only if out of range. On the CPU a branch is cheaper than three sums."""

    def squares(scale: Array | None) -> Array:
        return _add(
            _sum_of_squares(x, scale, a)
            for x, a in zip(_arrays(operands, subtract), axes, strict=True)
        )

    plain = squares(None)
    scale = choose_scale(plain)
    return [jnp.sqrt(lax.cond(jnp.all(scale == 1), lambda: plain, lambda: squares(scale))), scale]


@functools.partial(inline_jit, static_argnums=2)
def _sum_of_squares(x: Array, scale: Array | None, axes: Axes) -> Array:
    x = x if scale is None else floats.times(x, lax.expand_dims(scale, axes))
    return sum_axis_by_axis(floats.squared_abs(x), axes)


def _choose(site: Site, *, axes: tuple[Axes, ...], subtract: bool) -> Form:
    if not site.cpu:
        whole_tree = len(axes) > 1 and len(axes[0]) == site.operands[0].ndim
        return functools.partial(_xla, few_kernels=site.local and whole_tree)
    view = native_view(site, site.operands, axes[0], subtract)
    if view is None:
        return _xla_cpu

    def native(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Sequence[Array]:
        x = operands[0]
        result = jax.ShapeDtypeStruct(kept_shape(x.shape, axes[0]), floats.wide_dtype(x.dtype))
        return jax.ffi.ffi_call("jaxnorms_norm", [result, result])(*operands, **view)

    return native


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: tuple[Axes, ...], subtract: bool
) -> tuple[Sequence[Array], list[int]]:
    if len(axes) == 1:
        args, moved, dim = batch_in_place(args, dims, axes[0])
        return _kernel.bind(*args, axes=(moved,), subtract=subtract), [dim, dim]
    leading = args[0].ndim - len(axes[0]) - (dims[0] is not None)
    batched = [jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None]
    parts = [joint_norm(batched, leading + 1)]
    if shared := [x for x, d in zip(args, dims, strict=True) if d is None]:
        parts.append(joint_norm(shared, leading).expand((0,)))
    return join(parts), [0, 0]


def _jvp(
    operands: Sequence[Array],
    results: Sequence[Array],
    tangents: Sequence[Array],
    *,
    axes: tuple[Axes, ...],
    subtract: bool,
) -> list[Array | None]:
    size = Norm(*results)

    def tangent(x: Array, dx: Array, axes: Axes) -> Array:
        return sum_axis_by_axis(
            floats.real_product(size.expand(axes).direction(x.conj()), dx), axes
        )

    arrays = _arrays(operands, subtract), _arrays(tangents, subtract)
    return [_add(map(tangent, *arrays, axes)) * size.scale, None]


_kernel = Kernel("norm", types=_types, choose=_choose, batch=_batch, jvp=_jvp)
