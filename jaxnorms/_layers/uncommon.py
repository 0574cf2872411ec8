"""The layers' arithmetic in plain JAX, for the options of a module that our kernels do not take.

Those are complex numbers, an `eps` of several values, and `axis_index_groups`. The frameworks' own
code would overflow on them, or lose the digits of a large mean.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import scale_power
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._layers.statistics import inverse_root, scale_for


def normalized(
    x: Array,
    axes: Axes,
    eps: Any,
    *,
    centred: bool = True,
    where: Array | None = None,
    names: Names = (),
    index_groups: Any = None,
    square: Callable[[Array], Array] = floats.squared_abs,
) -> tuple[Array, Array, Array, Array]:
    """`x` normalised, and with `axes` kept its mean, its variance and how many elements counted."""
    x = floats.widen(jnp.asarray(x))
    real = floats.real_dtype(x.dtype)
    eps = jnp.asarray(eps, real)
    picked = jnp.ones_like(x, bool) if where is None else jnp.broadcast_to(where, x.shape)
    over_shards = lambda join, v: join(v, names, axis_index_groups=index_groups) if names else v

    def total(v: Array) -> Array:
        return over_shards(lax.psum, sum_axis_by_axis(jnp.where(picked, v, 0), axes, True))

    def largest(v: Array) -> Array:
        top = lax.stop_gradient(v).max(axes, keepdims=True, where=picked, initial=-np.inf)
        return jnp.where(count > 0, over_shards(lax.pmax, top), 0)

    count = total(jnp.ones_like(x, real))
    average = lambda v: floats.divide(total(v), jnp.maximum(count, 1))
    scale = scale_for(jnp.square(largest(jnp.maximum(abs(x.real), abs(x.imag)))), eps.min())
    scale = jnp.where(count > 0, scale, 1)
    deviations = floats.pin(floats.times(x, scale))
    mean = jnp.zeros_like(count)
    if centred:
        # A pivot that is one of the elements makes exact zeros of a constant slice.
        pivot = largest(deviations.real)
        if floats.is_complex(x.dtype):
            pivot = lax.complex(pivot, largest(deviations.imag))
        pivot = lax.stop_gradient(pivot + average(deviations - pivot))
        deviations = floats.pin(deviations - pivot)
        rest = average(deviations)
        deviations, mean = deviations - rest, pivot + rest
    variance = average(square(jnp.where(picked, deviations, 0)))
    inverse = inverse_root(variance + floats.times(_ranked(eps, x), scale, scale))
    unscale = scale_power(scale, -1)
    in_units = floats.times(mean, unscale), floats.times(variance, unscale, unscale)
    return deviations * inverse, *in_units, count


def by_statistics(x: Array, mean: Array, variance: Array, eps: Any) -> Array:
    """The statistics have the rank of `x`."""
    return (floats.widen(x) - mean) * inverse_root(floats.widen(variance) + _ranked(eps, x))


def weighted(x: Array, dtype: Any, scale: Array | None = None, bias: Array | None = None) -> Array:
    x = x if scale is None else x * scale
    return (x if bias is None else x + bias).astype(dtype)


def _ranked(eps: Any, x: Array) -> Array:
    return jnp.array(eps, ndmin=x.ndim)
