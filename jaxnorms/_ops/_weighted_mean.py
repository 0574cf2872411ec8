"""The mean with weights, over shards too."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats, meshes
from jaxnorms._common.axes import Axes
from jaxnorms._common.jaxprs import inline_jit
from jaxnorms._common.norm import Norm
from jaxnorms._kernels import sums
from jaxnorms._kernels.means import mean
from jaxnorms._ops._reduction import Reduction
from jaxnorms._ops._rules import compiled, cotangent, defvjp, in_forward_mode

Names = tuple[Hashable, ...]


def weighted_mean(
    how: Reduction, names: Names, x: Array, weights: Array, empty: Array | None
) -> Array:
    """`weights` has the rank of `x`, and may be a mask. `empty` has the rank of the result."""
    return _compiled(how, names, in_forward_mode(), x, weights, empty)


@functools.partial(inline_jit, static_argnums=(0, 1, 2))
def _compiled(how: Reduction, names: Names, twin: bool, *arrays: Any) -> Array:
    return meshes.around_reduced(functools.partial(_mean, how, names, twin), *arrays)


def _mean(
    how: Reduction, names: Names, twin: bool, x: Array, weights: Array, empty: Array | None
) -> Array:
    """The collectives stay outside the rule, so that JAX transposes them as their axes need."""
    axes, dtype = how.axes, floats.wide_dtype(x.dtype)
    if weights.dtype != bool:  # with a largest weight of 1, no product or sum of them overflows
        top = sums.largest(lax.stop_gradient(weights), axes)
        weights = Norm.of(lax.pmax(top, names) if names else top).expand(axes).direction(weights)
    weights = weights.astype(dtype)
    repeats: Any = math.prod(x.shape[a] for a in axes if weights.shape[a] == 1)
    repeats = jnp.asarray(float(repeats) if isinstance(repeats, int) else repeats, dtype)
    total = lax.psum(sums.total(weights, axes) * repeats, names)
    nothing, total = total == 0, jnp.where(total == 0, 1, total)

    divisor = lax.stop_gradient(total)
    share = compiled(_weighted_sum, twin)(axes, x, weights, lax.expand_dims(divisor, axes))
    # The factor is 1. It carries the derivative of the weights' sum.
    result = how.finish(floats.times(lax.psum(share, names), divisor / total))
    nothing = lax.expand_dims(nothing, axes) if how.keepdims else nothing
    if empty is None:
        empty = (0 / (~nothing).astype(dtype)).astype(how.dtype)
    return jnp.where(nothing, empty, result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_sum(axes: Axes, x: Array, weights: Array, divisor: Array) -> Array:
    """`sum(weights * x) / divisor`, for a constant `divisor`."""
    terms = floats.times(_counted(x, weights), weights)
    return mean(terms, divisor, axes, terms.dtype)


def _counted(x: Array, weights: Array) -> Array:
    """A finite element of weight 0 stays, since the weight's gradient depends on it."""
    return jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)


def _forward(axes: Axes, *arrays: Array) -> tuple[Array, tuple[Array, ...]]:
    return _weighted_sum.fun(axes, *arrays), arrays


def _backward(axes: Axes, saved: tuple[Array, ...], dout: Array) -> tuple[Array, Array, None]:
    x, weights, divisor = saved
    share = floats.divide(lax.expand_dims(dout, axes), divisor)
    dx = floats.times(_counted(share, weights), weights)
    dweights = floats.real_product(_counted(x, weights), share)
    return cotangent(dx + jnp.zeros_like(x, dx.dtype), x), cotangent(dweights, weights), None


defvjp(_weighted_sum, _forward, _backward)
