"""Splits `dout` into its parts along `x` and across it, as every scaling's backward rule does."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Form, Kernel
from jaxnorms._core.norm import Norm, scale_to_the
from jaxnorms._core.sums import sum_axis_by_axis


def along(x: Array, dout: Array, divisor: Norm, axes: Axes) -> Array:
    """The sum over `axes` of `dout * x / divisor`, with those axes kept, as `divisor` has them."""
    parts = (lax.expand_dims(part, range(x.ndim - part.ndim)) for part in divisor)
    return kernel.bind(x, dout, *parts, axes=axes)[0]


def across(
    x: Array, dout: Array, divisor: Norm, whole: Array, factors: Sequence[Array], axes: Axes
) -> list[Array]:
    """`dout` less its part along `x` (except where `whole`), times two `factors`; and `along`."""
    return across_kernel.bind(x, dout, *divisor, whole, *factors, axes=axes)


def remainder(x: Array, dout: Array, inverse: Sequence[Array], part: Array, whole: Array) -> Array:
    dout = floats.widen(dout, part.dtype)
    return jnp.where(whole, dout, dout - floats.times(x.conj(), *inverse, part))


def _across(
    x: Array,
    dout: Array,
    root: Array,
    scale: Array,
    whole: Array,
    a: Array,
    b: Array,
    *,
    axes: Axes,
) -> list[Array]:
    part = along(x, dout, Norm(root, scale), axes)
    # XLA would work these out again for each element.
    inverse, whole, a, b = lax.optimization_barrier((Norm(root, scale).inverse(), whole, a, b))
    return [floats.times(remainder(x, dout, inverse, part, whole), a, b).astype(x.dtype), part]


def _reference(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    terms = floats.real_product(Norm(root, scale).direction(x), dout)
    return [lax.expand_dims(sum_axis_by_axis(terms, axes), axes)]


def half_factor(root: Array, scale: Array) -> Array:
    """The square root of `1 / norm`. Unlike that, it is far from the ends of the range."""
    return jnp.sqrt(floats.inverse_or_zero(root)) * scale_to_the(scale, 0.5)


def _define(name: str, reference: Form) -> Kernel:
    def batch(
        args: Sequence[Array], dims: BatchAxes, *, axes: Axes
    ) -> tuple[list[Array], BatchAxes]:
        args, axes, _ = batch_in_place(args, dims, axes)
        at, results = next(d for d in dims if d is not None), kernel.bind(*args, axes=axes)
        # A result of size 1 there, in a larger batch, depends on no batched operand.
        size = next(x.shape[at] for x, d in zip(args, dims, strict=True) if d is not None)
        found = [at if x.shape[at] == size else None for x in results]
        return [
            x.squeeze(at) if d is None else x for x, d in zip(results, found, strict=True)
        ], found

    kernel = Kernel(name, reference, batch=batch, linear=True)
    return kernel


kernel = _define("along", _reference)
across_kernel = _define("across", _across)
