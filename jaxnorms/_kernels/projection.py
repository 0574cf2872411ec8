"""The part of `dout` that lies along `x`, which the backward rule of every scaling needs."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._common.norm import Norm, scale_to_the
from jaxnorms._kernels.primitive import Kernel
from jaxnorms._kernels.sums import sum_axis_by_axis


def along(x: Array, dout: Array, divisor: Norm, axes: Axes) -> Array:
    """The sum over `axes` of `dout * x / divisor`, with those axes kept, as `divisor` has them."""
    parts = (lax.expand_dims(part, range(x.ndim - part.ndim)) for part in divisor)
    return kernel.bind(x, dout, *parts, axes=axes)[0]


def _reference(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    terms = floats.real_product(Norm(root, scale).direction(x), dout)
    return [lax.expand_dims(sum_axis_by_axis(terms, axes), axes)]


def half_factor(root: Array, scale: Array) -> Array:
    """The square root of `1 / norm`. Unlike that, it is far from the ends of the range."""
    return jnp.sqrt(floats.inverse_or_zero(root)) * scale_to_the(scale, 0.5)


def _batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes) -> tuple[list[Array], list[int]]:
    args, axes, _ = batch_in_place(args, dims, axes)
    return kernel.bind(*args, axes=axes), [next(dim for dim in dims if dim is not None)]


kernel = Kernel("along", _reference, batch=_batch, linear=True)
