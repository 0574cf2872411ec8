"""The rule of batch normalisation, and of any layer that has a mask or is spread over shards.

    normalized = (x - mean) / sqrt(variance + eps)
    out = normalized * scale + bias
    dx = (g - mean(g) - normalized * mean(normalized * g)) / sqrt(variance + eps)
         + (dmean + 2 * dvariance * (x - mean)) / count,    where g = dout * scale

Each rule is a pass that sums and a pass that writes. Between the two, shards exchange their sums.
With a mask, each mean divides by the number that was picked, and only those get more than `g`.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes, BatchAxes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import scale_power
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.arguments import valid_eps
from jaxnorms._layers.batching import batch_slices
from jaxnorms._layers.measuring import across_shards
from jaxnorms._layers.moments import inverse_length, mean_and_variance
from jaxnorms._layers.picking import picked_statistics
from jaxnorms._layers.statistics_kernel import statistics

Names = tuple[Hashable, ...]
Results = tuple[Array, Array, Array]
Folded = tuple[list[Array], list[int | None]]


class Batch(NamedTuple):
    """The axes of `x` and the named axes that one mean is over."""

    axes: Axes
    names: Names
    centred: bool = True

    def names_of_vmaps(self) -> Names:
        on_mesh = jax.sharding.get_abstract_mesh().manual_axes
        return tuple(name for name in self.names if name not in on_mesh)


def apply_in_steps(batch: Batch, *arrays: Array) -> list[Array]:
    """The result, mean and variance, from `eps`, `x`, a scale, a bias, and perhaps a mask.

    The rule is held back until each named `vmap` has made its batch one more axis of `x`.
    That is faster than a collective, and JAX forgets a `vmap`'s name before it runs a backward
    rule. The last operands show which `vmap` is at work, since each batches only its own index.
    """
    if mapped := batch.names_of_vmaps():
        return _held.bind(*arrays, *map(lax.axis_index, mapped), batch=batch)
    return _run(*arrays, batch=batch)


def _without_indices(operands: Sequence[Any], batch: Batch) -> Sequence[Any]:
    return operands[: len(operands) - len(batch.names_of_vmaps())]


def _run(*operands: Array, batch: Batch) -> list[Array]:
    # The backward rule adds up the devices' cotangents, so each needs a result of its own.
    on_mesh = frozenset(batch.names) - {*batch.names_of_vmaps()}
    out, *found = call(
        _batch_norm, batch, *meshes.vary_along(_without_indices(operands, batch), on_mesh)
    )
    return [out, *lax.psum(found, batch.names)]


def _fold(operands: Sequence[Array], dims: BatchAxes, *, batch: Batch) -> Folded:
    (eps, *arrays), own = _without_indices(operands, batch), _without_indices(dims, batch)[1:]
    end = 1 + len(arrays)
    indices = zip(batch.names_of_vmaps(), operands[end:], dims[end:], strict=True)
    name, index = next(((n, i) for n, i, dim in indices if dim is not None), (None, None))
    if dims[0] is not None:  # Each member has its own `eps`.
        run = jax.vmap(functools.partial(_run, batch=batch), tuple(dims), axis_name=name)
        return run(*operands), [0, 0, 0]
    if index is None:
        arrays, axes = batch_slices(arrays, own, batch.axes, full=1)
        return apply_in_steps(batch._replace(axes=axes), eps, *arrays), [0, 0, 0]
    x, *rest = (
        v[None] if dim is None else jnp.moveaxis(v, dim, 0)
        for v, dim in zip(arrays, own, strict=True)
    )
    x = meshes.spread_like(x, index) if dims[1] is None else x
    axes, others = (0, *(axis + 1 for axis in batch.axes)), [n for n in batch.names if n != name]
    whole = batch._replace(axes=axes, names=tuple(others))
    out, mean, variance = apply_in_steps(whole, eps, x, *rest)
    return [out, mean[0], variance[0]], [0, None, None]


_held = Kernel("batch_norm_rule", _run, batch=_fold)


def _on_first_shard(x: Array, names: Names) -> Array:
    """Zeroes all copies of `x` but one. A `psum` of these is `x` exactly, as a `pmean` is not."""
    return jnp.where(lax.axis_index(names) == 0, x, 0) if names else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _batch_norm(batch: Batch, eps: Array, x: Array, *others: Array) -> Results:
    return _forward(batch, eps, x, *others)[0]


def _forward(
    batch: Batch, eps: Array, x: Array, scale: Array, bias: Array, where: Array | None = None
) -> tuple[Results, Any]:
    (axes, names, centred), eps = batch, valid_eps(eps)
    if where is None:
        found, share = statistics(x, eps, axes, centred), None
        found = across_shards(found, eps, names) if names else found
    else:
        found, share = picked_statistics(x, where, eps, axes, names, centred)
    moments = found[0]
    out = channel_kernels.normalize(x, moments, *[scale, bias][: 1 + centred])
    # A layer that is not centred has no use for its statistics.
    both = mean_and_variance(found) if centred else [jnp.zeros_like(moments.scale)] * 2
    if where is None:
        both = [floats.nan_unless(inverse_length(x, axes) > 0, v) for v in both]
    mean, variance = (_on_first_shard(v, names) for v in both)
    return (out, mean, variance), (x, scale, bias, moments, where, share)


def _backward(batch: Batch, saved: Any, cotangents: Results) -> tuple[Array | None, ...]:
    (x, scale, bias, moments, where, share), (dout, *dstatistics) = saved, cotangents
    axes, names, centred = batch
    # The members of a named `vmap` may each have weights of their own.
    shared = tuple(axis for axis in axes if scale.shape[axis] == bias.shape[axis] == 1)
    dscale, dbias = channel_kernels.gradient_sums(x, dout, moments, shared)
    dot, total = (
        cotangent(floats.masked(scale, part) * part, moments.scale) for part in (dscale, dbias)
    )
    totals = [
        dot,
        total if centred else jnp.zeros_like(total),
        *(_on_first_shard(d, names) for d in dstatistics),
    ]
    share = _share(batch, x, share)
    along, common, shift, dvariance = (part * share for part in lax.psum(totals, names))
    slope = floats.times(2 * dvariance, scale_power(moments.scale, -1))
    dx = channel_kernels.gradient(x, dout, moments, scale, along, common, (slope, shift))
    if where is not None:  # The other elements do not move the statistics.
        direct = floats.times(floats.widen(dout) * scale, *moments.reciprocal())
        dx = jnp.where(where, dx, floats.unless_masked(direct, dout).astype(dx.dtype))
    deps = moments.over_variance(dot).sum() / -2
    gradients = deps, cotangent(dx, x), cotangent(dscale, scale), cotangent(dbias, bias)
    return gradients if where is None else (*gradients, None)


def _tangents(batch: Batch, saved: Any, dx: Array) -> Results:
    (x, scale, _, moments, where, share), (axes, names, _) = saved, batch
    counted = dx if where is None else jnp.where(where, dx, 0)
    totals = lax.psum(channel_kernels.gradient_sums(x, counted, moments, axes), names)
    share = _share(batch, x, share)
    dout = channel_kernels.tangent(x, dx, moments, scale, totals, share)
    along, common = (total * share for total in totals)
    unscale = scale_power(moments.scale, -1)
    dvariance = floats.times(2 * along, floats.inverse_or_zero(moments.inverse), unscale)
    return dout, _on_first_shard(common, names), _on_first_shard(dvariance, names)


def _share(batch: Batch, x: Array, of_picked: Array | None) -> Array:
    """One over the number of elements that a mean is over."""
    if of_picked is None:
        return inverse_length(x, batch.axes) / lax.axis_size(batch.names)
    return of_picked


defvjp(_batch_norm, _forward, _backward, Shortcut(1, _tangents))
