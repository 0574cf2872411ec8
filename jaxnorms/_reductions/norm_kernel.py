"""The L2 norm of one array, of a difference, or of many arrays together, at any magnitude."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm, choose_scale, join, scaled_difference, step
from jaxnorms._core.sums import difference, sum_axis_by_axis, sum_together


def norm(x: Array, y: Array | None, axes: Axes) -> Norm:
    """The norm over `axes` of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    operands = [x] if y is None else [x, y]
    return Norm(*kernel.bind(*operands, axes=(axes,), subtract=y is not None))


def joint_norm(xs: Sequence[Array], leading: int = 0) -> Norm:
    """The norm of all of `xs` together, over all but the `leading` axes that they share."""
    kinds: dict[object, list[Array]] = {}
    for x in xs:
        kinds.setdefault((floats.wide_dtype(x.dtype), floats.is_complex(x.dtype)), []).append(x)
    parts = [
        kernel.bind(*kind, axes=tuple(tuple(range(leading, x.ndim)) for x in kind), subtract=False)
        for kind in kinds.values()
    ]
    return join([Norm(*part) for part in parts])


def _arrays(operands: Sequence[Array], subtract: bool) -> Sequence[Array]:
    return [difference(*operands)] if subtract else operands


def terms_of(operands: Sequence[Array], subtract: bool) -> list[Sequence[Array]]:
    """What each sum of squares is of: one array, or two to subtract."""
    return [operands] if subtract else [[x] for x in operands]


def add_all(xs: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, xs)


def _types(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    # Only the kept axes matter, so a thousand leaves of one type cost as little as one.
    arrays = zip(_arrays(operands, subtract), axes, strict=True)
    distinct = {(jax.typeof(x), a): (x, a) for x, a in arrays}
    return [add_all(lax.reduce_sum(floats.widen(lax.abs(x)), a) for x, a in distinct.values())] * 2


def _reference(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    """Sums at all three scales in one read and then picks one, which takes no branch."""
    sums = [
        sum_together([squares(xs, scale) for scale in scales(xs[0])], a)
        for xs, a in zip(terms_of(operands, subtract), axes, strict=True)
    ]
    return pick(*map(add_all, zip(*sums, strict=True)))


def scales(x: Array) -> list[Array]:
    dtype = floats.wide_dtype(x.dtype)
    return [jnp.asarray(scale, dtype) for scale in (1 / step(dtype), 1, step(dtype))]


def pick(large: Array, middle: Array, small: Array) -> list[Array]:
    """The norm, from its sum of squares at each of the `scales`."""
    scale = choose_scale(middle)
    return [jnp.sqrt(at_scale(scale, large, middle, small)), scale]


def at_scale(scale: Array, large: Array, middle: Array, small: Array) -> Array:
    return jnp.where(scale < 1, large, jnp.where(scale > 1, small, middle))


def squares(xs: Sequence[Array], scale: Array | None = None) -> Array:
    if scale is None:
        return floats.squared_abs(difference(*xs))
    scaled = floats.times(xs[0], scale) if len(xs) == 1 else scaled_difference(xs[0], xs[1], scale)
    return floats.squared_abs(floats.pin(scaled))


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: tuple[Axes, ...], subtract: bool
) -> tuple[Sequence[Array], list[int]]:
    if len(axes) == 1:
        args, moved, dim = batch_in_place(args, dims, axes[0])
        return kernel.bind(*args, axes=(moved,), subtract=subtract), [dim, dim]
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
    return [add_all(map(tangent, *arrays, axes)) * size.scale, None]


kernel = Kernel("norm", _reference, types=_types, batch=_batch, jvp=_jvp)
