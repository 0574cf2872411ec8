"""Running statistics: how a batch moves them, and the rule that normalises by them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.arguments import layer_operands, valid_eps
from jaxnorms._layers.moments import Moments


def are_finite(mean: Array, variance: Array) -> Array:
    """The channels whose running statistics may follow these. One NaN would stay in them."""
    return jnp.isfinite(mean) & jnp.isfinite(variance)


def normalize_by(
    x: Any, statistics: Any, scale: Any, bias: Any, features: Axes, eps: Any, dtype: Any
) -> Array:
    """The mean, the variance and the weights have the shape of the `features` axes of `x`."""
    check = Checks("BatchNorm")
    x = check.real("x", x, dtype)
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    given = zip(("mean", "variance", "scale", "bias"), (*statistics, scale, bias), strict=True)
    placed = {name: v if v is None else check.real(name, v).reshape(shape) for name, v in given}
    (eps, x, mean, variance, scale, bias), dtype = layer_operands(
        check, x, placed, shape, eps, dtype
    )
    gain = scale * lax.rsqrt(variance + valid_eps(eps))
    return call(_shift_and_scale, x, mean, gain, bias).astype(dtype)


def _about(mean: Array) -> Moments:
    one = jnp.ones_like(mean)
    return Moments(one, one, mean, jnp.zeros_like(mean))


@jax.custom_vjp
def _shift_and_scale(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return channel_kernels.affine(floats.widen(x) - mean, x, gain, bias)


def _forward(x: Array, mean: Array, gain: Array, bias: Array) -> tuple[Array, Any]:
    return _shift_and_scale.fun(x, mean, gain, bias), (x, mean, gain)


def _backward(saved: Any, dout: Array) -> tuple[Array, ...]:
    x, mean, gain = saved
    axes = tuple(axis for axis, size in enumerate(gain.shape) if size == 1)
    dgain, dbias = channel_kernels.gradient_sums(x, dout, _about(mean), axes)
    gradients = floats.chain(gain, dout), -floats.chain(gain, dbias), dgain, dbias
    return tuple(map(cotangent, gradients, (x, mean, gain, gain)))


defvjp(_shift_and_scale, _forward, _backward)
