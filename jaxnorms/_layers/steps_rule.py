"""The rule of a layer that is taken in steps: a batch norm, or one with a mask or over shards.

    normalized = (x - mean) / sqrt(variance + eps)
    out = normalized * weight + bias
    dx = (g - mean(g) - normalized * mean(normalized * g)) / sqrt(variance + eps)
         + (dmean + 2 * dvariance * (x - mean)) / count,    where g = dout * weight

Each rule is a pass that sums and a pass that writes. Between the two, shards exchange their sums.
With a mask, each mean divides by the number that was picked, and only those get more than `g`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxnorms._core import floats, meshes, vmaps
from jaxnorms._core.axes import Axes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import scale_power
from jaxnorms._core.rules import call, cotangent, defvjp, foldable
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.arguments import valid_eps
from jaxnorms._layers.picking import picked_statistics
from jaxnorms._layers.statistics import across_shards, inverse_length, mean_and_variance, statistics


class Steps(NamedTuple):
    """One mean is over these axes of `x` and these named axes."""

    axes: Axes
    names: Names
    centred: bool
    gives_statistics: bool


def in_steps(steps: Steps, *operands: Array) -> list[Array]:
    """The result, and perhaps the mean and variance, from `eps`, `x`, the weights and any mask.

    The `custom_vjp` is wrapped in a primitive, so that `vmap` folds its axis into `x` before
    differentiation. For a named `vmap` that is faster than a collective, and it is needed, since
    JAX forgets the name before it runs a backward rule.
    """
    needs_mesh = steps.names and _on_mesh(steps.names) == steps.names
    # On a mesh, the weights and the mask move to `x`, except where the mask splits the slices.
    leaders = operands[1], [meshes.unshard(where, *steps.axes) for where in operands[4:]]
    placed = meshes.split_alike(operands, leaders)
    out, *found = (_run if needs_mesh else held)(*placed, rule=_rule, **steps._asdict())
    return [meshes.split_alike(out, (out, operands[:4])), *found]


def _on_mesh(names: Names) -> Names:
    return tuple(name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes)


def _run(*operands: Any, rule: Any, **static: Any) -> list[Array]:
    steps = Steps(**static)
    # The backward rule adds up the devices' cotangents, so each needs a result of its own.
    out, *found = call(rule, steps, *meshes.vary_along(operands, frozenset(_on_mesh(steps.names))))
    return [out, *lax.psum(found, steps.names)]


def _fold(bind: Bind, args: Sequence[Array], dims: BatchAxes, *, vmap: Any, **params: Any) -> Any:
    if dims[0] is not None:  # Each member has its own `eps`.
        return None
    if vmap.name not in params["names"]:
        return vmaps.as_more_slices(
            functools.partial(bind, args[0]), args[1:], dims[1:], full=1, **params
        )
    x = batching.bdim_at_front(args[1], dims[1], vmap.size, vmap.explicit_mesh_axis)
    pairs = zip(args[2:], dims[2:], strict=True)
    others = (v[None] if dim is None else jnp.moveaxis(v, dim, 0) for v, dim in pairs)
    steps = Steps(*(params[field] for field in Steps._fields))._replace(
        axes=(0, *(axis + 1 for axis in params["axes"])),
        names=tuple(name for name in params["names"] if name != vmap.name),
    )
    out, *found = in_steps(steps, args[0], x, *others)
    return [out, *(v[0] for v in found)], [0, *[None] * len(found)]


held = foldable(
    "steps_rule",
    _fold,
    _run,
    # A `vmap` changes no type, and JAX cannot gather along one inside a `shard_map`.
    types=lambda *operands, names, **params: _run(*operands, names=_on_mesh(names), **params),
)


def _share(steps: Steps, x: Array, of_picked: Array | None) -> Array:
    """One over the number of elements that a mean is over."""
    if of_picked is None:
        return inverse_length(x, steps.axes) / lax.axis_size(steps.names)
    return of_picked


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rule(steps: Steps, *operands: Any) -> list[Array]:
    return _forward(steps, *operands)[0]


def _forward(
    steps: Steps, eps: Array, x: Array, weight: Array, bias: Array, where: Array | None = None
) -> tuple[list[Array], Any]:
    (axes, names, centred, gives_statistics), eps = steps, valid_eps(eps)
    if where is None:
        found, share = statistics(eps, x, axes=axes, centred=centred), None
        found = across_shards(found, eps, names) if names else found
    else:
        found, share = picked_statistics(eps, x, where, axes, names, centred)
    moments = found[0] if where is None else found[0].for_any_element()
    out = channel_kernels.normalize(x, moments, weight, bias if centred else None)
    both = [*mean_and_variance(found)] if gives_statistics else []
    if where is None:
        both = [floats.nan_unless(inverse_length(x, axes) > 0, v) for v in both]
    return [out, *meshes.on_first_shard(both, names)], (x, weight, bias, moments, where, share)


def _backward(steps: Steps, saved: Any, cotangents: list[Array]) -> tuple[Array | None, ...]:
    (x, weight, bias, moments, where, share), (dout, *dstatistics) = saved, cotangents
    # The members of a named `vmap` may each have weights of their own.
    shared = tuple(axis for axis in steps.axes if weight.shape[axis] == bias.shape[axis] == 1)
    dweight, dbias = channel_kernels.gradient_sums(x, dout, moments, axes=shared)
    dot, total = (cotangent(floats.masked(weight, v) * v, moments.scale) for v in (dweight, dbias))
    total = total if steps.centred else jnp.zeros_like(total)
    totals = lax.psum([dot, total, *meshes.on_first_shard(dstatistics, steps.names)], steps.names)
    along, common, *dstatistics = (part * _share(steps, x, share) for part in totals)
    terms = channel_kernels.Gradient(weight, along, common)
    if dstatistics:
        dmean, dvariance = dstatistics
        slope = floats.times(2 * dvariance, scale_power(moments.scale, -1))
        terms = terms._replace(slope=slope, shift=dmean)
    dx = channel_kernels.gradient(x, dout, moments, terms)
    if where is not None:  # The other elements do not move the statistics.
        direct = floats.times(floats.widen(dout) * weight, *moments.reciprocal())
        dx = jnp.where(where, dx, floats.masked(direct, dout).astype(dx.dtype))
    deps = moments.over_variance(dot).sum() / -2
    gradients = deps, cotangent(dx, x), cotangent(dweight, weight), cotangent(dbias, bias)
    return gradients if where is None else (*gradients, None)


def _tangents(steps: Steps, saved: Any, dx: Array) -> list[Array]:
    x, weight, _, moments, where, share = saved
    counted = dx if where is None else jnp.where(where, dx, 0)
    totals = channel_kernels.gradient_sums(x, counted, moments, axes=steps.axes)
    along, common = (total * _share(steps, x, share) for total in lax.psum(totals, steps.names))
    dout = channel_kernels.tangent(x, dx, moments, weight, (along, common))
    if not steps.gives_statistics:
        return [dout]
    unscale = scale_power(moments.scale, -1)
    dvariance = floats.times(2 * along, floats.inverse_or_zero(moments.inverse), unscale)
    return [dout, *meshes.on_first_shard([common, dvariance], steps.names)]


defvjp(_rule, _forward, _backward, Shortcut((1,), _tangents))
