"""Batch normalisation: by the batch's statistics in training, and by running ones in evaluation."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._core.checks import Checks
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.arguments import (
    along,
    channel_axis_of,
    channel_weights,
    layer_operands,
    valid_eps,
)
from jaxnorms._layers.rule import Layer, normalize
from jaxnorms._layers.statistics import Moments, inverse_root

# `clipped_grad` knows a batch's statistics by this name, which profiles show too.
SCOPE = "jaxnorms.batch_norm"


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = -1,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]:
    """Normalises each channel over all other axes, even where its mean dwarfs its spread.

    This is the step of training. The caller keeps the running statistics, as the modules in
    `jaxnorms.nnx`, `jaxnorms.linen` and `jaxnorms.equinox` do. With `eps=0`, a constant channel
    gives `bias`, and that gives no gradient to `x`.

    Args:
        x: A real array with `C` channels. Integers and booleans are promoted to float.
        scale: An array of shape `(C,)`, which may be wider than `x`. None means 1.
        bias: An array like `scale`. None means 0.
        channel_axis: Pass 1 for images whose channels come first.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        axis_name: One or more axes of an enclosing `shard_map`, `pmap` or `vmap` that the batch is
            also spread along. Under `jit` alone, the statistics are global already.
        dtype: The dtype of `out`, by default that of `x`. It is rounded once.

    Returns:
        `(out, mean, variance)`. The statistics have shape `(C,)`, are float32 or wider, and can be
        differentiated. The variance is the biased one. Those of an empty batch are NaN,
        but with `where` they are 0 if it picks nothing.

    Examples:
        >>> out, mean, variance = jaxnorms.batch_norm(jnp.array([[4096.0], [4097.0]]), eps=0)
        >>> out.ravel(), mean
        (Array([-1.,  1.], dtype=float32), Array([4096.5], dtype=float32))
    """
    check = Checks("batch_norm")
    x = check.real("x", x, dtype)
    axis = channel_axis_of(check, x, channel_axis)
    axes = tuple(i for i in range(x.ndim) if i != axis)
    weights = channel_weights(check, x, axis, scale=scale, bias=bias)
    placed = {name: w if w is None else lax.expand_dims(w, axes) for name, w in weights.items()}
    return over_the_batch(check, x, placed, axes, eps, dtype, where, axis_name)


def over_the_batch(
    check: Checks,
    x: Array,
    weights: dict[str, Array | None],
    axes: Axes,
    eps: Any,
    dtype: Any,
    where: Any,
    axis_name: Any,
) -> tuple[Array, Array, Array]:
    """As `batch_norm`, over any `axes`. The weights have the rank of `x`."""
    layer = Layer(axes, check.mesh_axes(axis_name), centred=True, gives_statistics=True)
    shape = kept_shape(x.shape, axes, keepdims=True)
    operands, dtype = layer_operands(check, x, weights, shape, eps, dtype)
    with jax.named_scope(SCOPE):
        out, mean, variance = normalize(
            layer, *operands, *jax.tree.leaves(check.where(where, x.shape))
        )
    return out.astype(dtype), lax.squeeze(mean, axes), lax.squeeze(variance, axes)


def by_running_statistics(
    x: Any, statistics: Any, scale: Any, bias: Any, features: Axes, eps: Any, dtype: Any
) -> Array:
    """The mean, the variance and the weights have the shape of the `features` axes of `x`."""
    check = Checks("BatchNorm")
    x = check.real("x", x, dtype)
    given = zip(("mean", "variance", "scale", "bias"), (*statistics, scale, bias), strict=True)
    placed: Any = along(features, x, {k: v if v is None else check.real(k, v) for k, v in given})
    operands, dtype = layer_operands(check, x, placed, placed["mean"].shape, eps, dtype)
    eps, x, mean, variance, scale, bias = operands
    gain = scale * inverse_root(variance + valid_eps(eps))
    return call(_shift_and_scale, *meshes.split_alike((x, mean, gain, bias))).astype(dtype)


@jax.custom_vjp
def _shift_and_scale(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return channel_kernels.affine(floats.widen(x) - mean, x, gain, bias)


def _forward(x: Array, mean: Array, gain: Array, bias: Array) -> tuple[Array, Any]:
    return _shift_and_scale.fun(x, mean, gain, bias), (x, mean, gain)


def _backward(saved: Any, dout: Array) -> tuple[Array, ...]:
    x, mean, gain = saved
    axes = tuple(axis for axis, size in enumerate(gain.shape) if size == 1)
    about_mean = Moments(jnp.ones_like(mean), jnp.ones_like(mean), mean, jnp.zeros_like(mean))
    dgain, dbias = channel_kernels.gradient_sums(x, dout, about_mean, axes=axes)
    gradients = floats.chain(gain, dout), -floats.chain(gain, dbias), dgain, dbias
    return tuple(map(cotangent, gradients, (x, mean, gain, gain)))


defvjp(_shift_and_scale, _forward, _backward)
