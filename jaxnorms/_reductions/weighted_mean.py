"""The mean with weights, over shards too."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes, sums
from jaxnorms._core.axes import Axes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.norm import Norm, power_of_two
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._reductions.arguments import Reduction
from jaxnorms._reductions.weighted_mean_kernel import mean_and_weight, relative_weights

Names = tuple[Hashable, ...]


def weighted_mean(
    reduction: Reduction, names: Names, x: Array, weights: Array, empty: Array | None
) -> Array:
    """`weights` has the rank of `x`, and may be a mask. `empty` has the rank of the result."""
    return _compiled(reduction, names, x, weights, empty)


@functools.partial(inline_jit, static_argnums=(0, 1))
def _compiled(reduction: Reduction, names: Names, *arrays: Any) -> Array:
    return meshes.around_reduced(functools.partial(_mean, reduction, names), *arrays)


def _mean(
    reduction: Reduction, names: Names, x: Array, weights: Array, empty: Array | None
) -> Array:
    """The collectives stay outside the rule, so that JAX transposes them as their axes need."""
    axes, dtype = reduction.axes, floats.wide_dtype(x.dtype)
    weights = weights.astype(dtype) if weights.dtype == bool else weights
    if names:  # All shards take the same unit, in which their sums cannot overflow.
        top = lax.pmax(sums.largest(lax.stop_gradient(weights), axes), names)
        weights, _ = relative_weights(weights, top, axes)
    result, total = call(_weighted_mean, axes, x, weights)
    if names:
        own, total = jnp.where(total == 0, 1, total), lax.psum(total, names)
        share, finite = own / jnp.where(total == 0, 1, total), jnp.isfinite(result)
        # A mean that is not finite must stay out of the share's gradient, since it may be masked.
        rest = floats.times(jnp.where(finite, 0, result), lax.stop_gradient(share))
        result = lax.psum(floats.times(jnp.where(finite, result, 0), share) + rest, names)
    nothing = lax.expand_dims(total == 0, axes) if reduction.keepdims else total == 0
    if empty is None:
        empty = (0 / (~nothing).astype(dtype)).astype(reduction.dtype)
    return jnp.where(nothing, empty, reduction.finish(result))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_mean(axes: Axes, x: Array, weights: Array) -> tuple[Array, Array]:
    """As `mean_and_weight`, with the sum of the weights as one number."""
    return _forward(axes, x, weights)[0]


def _forward(axes: Axes, x: Array, weights: Array) -> tuple[tuple[Array, Array], Any]:
    result, count, unit = mean_and_weight(x, weights, axes)
    return (result, floats.times(count, unit)), (x, weights, result, count, unit)


def _backward(axes: Axes, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, weights, *per_slice = saved
    mean, count, unit, dout, dtotal = (lax.expand_dims(v, axes) for v in (*per_slice, *cotangents))
    # Where the weights cancel, the result was their plain weighted sum.
    cancel = floats.masked(count, dout) == 0
    mean, count, unit = (
        jnp.where(cancel, 0, mean),
        jnp.where(cancel, 1, count),
        jnp.where(cancel, 1, unit),
    )
    shares = floats.divide(Norm.of(unit).direction(weights), count)
    dx = floats.times(floats.masked(dout, shares), floats.masked(shares, dout))

    # This is `dout * (x - mean) / (count * unit)`. The factors below 1 come before `dout` and the
    # others after it, so that nothing overflows unless the result does.
    half = jnp.where(abs(mean) > power_of_two(100, count.dtype), 0.5, jnp.ones_like(count))
    offsets = floats.times(floats.masked(x, weights), half) - floats.times(mean, half)
    root = floats.times(lax.rsqrt(abs(count)), lax.rsqrt(unit)).astype(count.dtype)
    down, up = jnp.minimum(root, 1), jnp.maximum(root, 1)
    dweights = floats.real_product(floats.times(floats.masked(offsets, dout), down, down), dout)
    dweights = floats.times(dweights, up, up * jnp.sign(count) / half)
    dweights += dtotal.astype(dweights.dtype)
    return cotangent(dx + jnp.zeros_like(x, dx.dtype), x), cotangent(dweights, weights)


defvjp(_weighted_mean, _forward, _backward)
