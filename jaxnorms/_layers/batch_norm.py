"""Batch normalisation.

    normalized = (x - mean) / sqrt(variance + eps)
    out = normalized * scale + bias
    dx = (g - mean(g) - normalized * mean(normalized * g)) / sqrt(variance + eps)
         + (dmean + 2 * dvariance * (x - mean)) / count,    where g = dout * scale

Each rule is a pass that sums and a pass that writes. Between the two, shards exchange their sums.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes, BatchAxes
from jaxnorms._core.checks import Checks
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import scale_power
from jaxnorms._core.rules import compiled, cotangent, defvjp, in_forward_mode
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.arguments import channel_axis_of, channel_weights, layer_operands, valid_eps
from jaxnorms._layers.batching import batch_slices
from jaxnorms._layers.measuring import across_shards
from jaxnorms._layers.moments import inverse_length, mean_and_variance
from jaxnorms._layers.statistics_kernel import statistics

Names = tuple[Hashable, ...]
Results = tuple[Array, Array, Array]
Folded = tuple[list[Array], list[int | None]]


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = -1,
    eps: ArrayLike = 1e-6,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    dtype: DTypeLike | None = None,
) -> Results:
    """Normalises each channel over all other axes, even where its mean dwarfs its spread.

    This is the step of training. The caller keeps the running statistics, as the modules in
    `jaxnorms.nnx`, `jaxnorms.linen` and `jaxnorms.equinox` do. With `eps=0`, a constant channel
    gives `bias`, and that gives no gradient to `x`.
    `jax.jvp` refuses a `jax.custom_vjp`. For forward mode use `jaxnorms.forward.batch_norm`.

    Args:
        x: A real array with `C` channels. Integers and booleans are promoted to float.
        scale: An array of shape `(C,)`, which may be wider than `x`. None means 1.
        bias: An array like `scale`. None means 0.
        channel_axis: Pass 1 for images whose channels come first.
        eps: A number of 0 or more, or a traced scalar.
        axis_name: One or more axes of an enclosing `shard_map`, `pmap` or `vmap` that the batch is
            also spread along. Under `jit` alone, the statistics are global already.
        dtype: The dtype of `out`, by default that of `x`. It is rounded once.

    Returns:
        `(out, mean, variance)`. The statistics have shape `(C,)`, are float32 or wider, and can be
        differentiated. The variance is the biased one. Those of an empty batch are NaN.

    Examples:
        >>> out, mean, variance = jaxnorms.batch_norm(jnp.array([[4096.0], [4097.0]]), eps=0)
        >>> out.ravel(), mean
        (Array([-1.,  1.], dtype=float32), Array([4096.5], dtype=float32))
    """
    check = Checks("batch_norm")
    x = check.real("x", x, dtype)
    axis, names = channel_axis_of(check, x, channel_axis), check.mesh_axes(axis_name)
    weights = channel_weights(check, x, axis, scale=scale, bias=bias)
    (eps, x, scale, bias), dtype = layer_operands(check, x, weights, (x.shape[axis],), eps, dtype)
    axes = tuple(i for i in range(x.ndim) if i != axis)
    arrays = eps, x, lax.expand_dims(scale, axes), lax.expand_dims(bias, axes)
    out, mean, variance = _apply(_Batch(axes, names, in_forward_mode()), *arrays)
    return out.astype(dtype), lax.squeeze(mean, axes), lax.squeeze(variance, axes)


class _Batch(NamedTuple):
    """The axes of `x` and the named axes that one mean is over."""

    axes: Axes
    names: Names
    forward_mode: bool

    def names_of_vmaps(self) -> Names:
        on_mesh = jax.sharding.get_abstract_mesh().manual_axes
        return tuple(name for name in self.names if name not in on_mesh)


def _apply(batch: _Batch, *arrays: Array) -> list[Array]:
    """Holds the rule back until each named `vmap` has made its batch one more axis of `x`.

    That is faster than a collective, and JAX forgets a `vmap`'s name before it runs a backward
    rule. The last operands show which `vmap` is at work, since each batches only its own index.
    """
    if mapped := batch.names_of_vmaps():
        return _held.bind(*arrays, *map(lax.axis_index, mapped), batch=batch)
    return _run(*arrays, batch=batch)


def _run(*operands: Array, batch: _Batch) -> list[Array]:
    # The backward rule adds up the devices' cotangents, so each needs a result of its own.
    arrays = meshes.vary_along(operands[:4], frozenset(batch.names) - {*batch.names_of_vmaps()})
    out, *found = compiled(_batch_norm, batch.forward_mode)(batch.axes, batch.names, *arrays)
    return [out, *lax.psum(found, batch.names)]


def _fold(operands: Sequence[Array], dims: BatchAxes, *, batch: _Batch) -> Folded:
    indices = zip(batch.names_of_vmaps(), operands[4:], dims[4:], strict=True)
    name, index = next(((n, i) for n, i, dim in indices if dim is not None), (None, None))
    if dims[0] is not None:  # Each member has its own `eps`.
        run = jax.vmap(functools.partial(_run, batch=batch), tuple(dims), axis_name=name)
        return run(*operands), [0, 0, 0]
    if index is None:
        arrays, axes = batch_slices(operands[1:4], dims[1:4], batch.axes, full=1)
        return _apply(batch._replace(axes=axes), operands[0], *arrays), [0, 0, 0]
    x, *weights = (
        v[None] if dim is None else jnp.moveaxis(v, dim, 0)
        for v, dim in zip(operands[1:4], dims[1:4], strict=True)
    )
    x = meshes.spread_like(x, index) if dims[1] is None else x
    axes, others = (0, *(axis + 1 for axis in batch.axes)), [n for n in batch.names if n != name]
    whole = batch._replace(axes=axes, names=tuple(others))
    out, mean, variance = _apply(whole, operands[0], x, *weights)
    return [out, mean[0], variance[0]], [0, None, None]


_held = Kernel("batch_norm_rule", _run, batch=_fold)


def _on_first_shard(x: Array, names: Names) -> Array:
    """Zeroes all copies of `x` but one. A `psum` of these is `x` exactly, as a `pmean` is not."""
    return jnp.where(lax.axis_index(names) == 0, x, 0) if names else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _batch_norm(
    axes: Axes, names: Names, eps: Array, x: Array, scale: Array, bias: Array
) -> Results:
    return _forward(axes, names, eps, x, scale, bias)[0]


def _forward(
    axes: Axes, names: Names, eps: Array, x: Array, scale: Array, bias: Array
) -> tuple[Results, Any]:
    moments, variance = statistics(x, valid_eps(eps), axes, centred=True)
    if names:
        moments, variance = across_shards((moments, variance), valid_eps(eps), names)
    out = channel_kernels.normalize(x, moments, scale, bias)
    filled = inverse_length(x, axes) > 0
    found = (floats.nan_unless(filled, v) for v in mean_and_variance((moments, variance)))
    mean, variance = (_on_first_shard(v, names) for v in found)
    return (out, mean, variance), (x, scale, bias, moments)


def _backward(axes: Axes, names: Names, saved: Any, cotangents: Results) -> tuple[Array, ...]:
    (x, scale, bias, moments), (dout, *dstatistics) = saved, cotangents
    # The members of a named `vmap` may each have weights of their own.
    shared = tuple(axis for axis in axes if scale.shape[axis] == bias.shape[axis] == 1)
    dscale, dbias = channel_kernels.gradient_sums(x, dout, moments, shared)
    dot, total = (
        cotangent(floats.masked(scale, part) * part, moments.scale) for part in (dscale, dbias)
    )
    totals = [dot, total, *(_on_first_shard(d, names) for d in dstatistics)]
    share = inverse_length(x, axes)
    if names:
        totals, share = lax.psum(totals, names), share / lax.axis_size(names)
    along, common, shift, dvariance = (part * share for part in totals)
    slope = floats.times(2 * dvariance, scale_power(moments.scale, -1))
    dx = channel_kernels.gradient(x, dout, moments, scale, along, common, (slope, shift))
    deps = moments.over_variance(dot).sum() / -2
    return deps, cotangent(dx, x), cotangent(dscale, scale), cotangent(dbias, bias)


defvjp(_batch_norm, _forward, _backward)
