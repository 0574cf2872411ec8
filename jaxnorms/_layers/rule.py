"""The one `custom_vjp` of RMS, layer, group and batch normalisation.

Its operands are `eps`, `x`, a weight, a bias if the layer is centred, and perhaps a mask.
derivatives.py has the formulas.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxnorms._core import floats, meshes, sums, vmaps
from jaxnorms._core.axes import Axes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.meshes import Names
from jaxnorms._core.rules import call, cotangent, defvjp, foldable
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._layers import channel_kernels, derivatives, layer_kernels
from jaxnorms._layers.arguments import valid_eps
from jaxnorms._layers.derivatives import Population
from jaxnorms._layers.picking import picked_statistics
from jaxnorms._layers.statistics import across_shards, inverse_length, mean_and_variance, statistics


class Layer(NamedTuple):
    """One mean is over these axes of `x` and these named axes."""

    axes: Axes
    names: Names
    centred: bool
    gives_statistics: bool

    def split(self, rest: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """The weights and the mask or None, from the operands after `x`."""
        count = 2 if self.centred else 1
        return rest[:count], rest[count] if len(rest) > count else None

    def is_fused(self, where: Array | None) -> bool:
        """Whether one kernel can take both passes, since nothing has to come between them."""
        return where is None and not self.names and not self.gives_statistics


def normalize(layer: Layer, eps: Array, x: Array, *rest: Array) -> list[Array]:
    """The result, and the mean and the variance if the layer gives those.

    The `custom_vjp` is wrapped in a primitive, so that `vmap` folds its axis into `x` before
    differentiation. For a named `vmap` that is faster than a collective, and it is needed, since
    JAX forgets the name before it runs a backward rule.
    """
    weights, where = layer.split(rest)
    # On a mesh, the weights and the mask move to `x`, except where the mask splits the slices.
    leaders = x, None if where is None else meshes.unshard(where, *layer.axes)
    placed = meshes.split_alike((eps, x, *rest), leaders)
    needs_mesh = layer.names and _on_mesh(layer.names) == layer.names
    out, *found = (_run if needs_mesh else held)(*placed, rule=_layer, **layer._asdict())
    return [meshes.split_alike(out, (out, x, weights)), *found]


def _on_mesh(names: Names) -> Names:
    return tuple(name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes)


def _run(*operands: Any, rule: Any, **static: Any) -> list[Array]:
    layer = Layer(**static)
    # The backward rule adds up the devices' cotangents, so each needs a result of its own.
    out, *found = call(rule, layer, *meshes.vary_along(operands, frozenset(_on_mesh(layer.names))))
    return [out, *lax.psum(found, layer.names)]


def _fold(bind: Bind, args: Sequence[Array], dims: BatchAxes, *, vmap: Any, **params: Any) -> Any:
    if dims[0] is not None:  # Each member has its own `eps`.
        return None
    layer = Layer(*(params[field] for field in Layer._fields))
    if vmap.name not in layer.names:
        weight_dims, _ = layer.split(dims[2:])
        # The weights keep one shape, so if one of them is batched then all are.
        full = 1 if all(dim is None for dim in weight_dims) else 1 + len(weight_dims)
        bind = functools.partial(bind, args[0])
        return vmaps.as_more_slices(bind, args[1:], dims[1:], full=full, **params)
    x = batching.bdim_at_front(args[1], dims[1], vmap.size, vmap.explicit_mesh_axis)
    pairs = zip(args[2:], dims[2:], strict=True)
    weights, where = layer.split(
        [v[None] if d is None else jnp.moveaxis(v, d, 0) for v, d in pairs]
    )
    layer = layer._replace(
        axes=(0, *(axis + 1 for axis in layer.axes)),
        names=tuple(name for name in layer.names if name != vmap.name),
    )
    rest = *jnp.broadcast_arrays(*weights), *jax.tree.leaves(where)
    out, *found = normalize(layer, args[0], x, *rest)
    return [out, *(v[0] for v in found)], [0, *[None] * len(found)]


held = foldable(
    "layer_rule",
    _fold,
    _run,
    # A `vmap` changes no type, and JAX cannot gather along one inside a `shard_map`.
    types=lambda *operands, names, **params: _run(*operands, names=_on_mesh(names), **params),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(layer: Layer, eps: Array, x: Array, *rest: Array) -> list[Array]:
    weights, where = layer.split(rest)
    if layer.is_fused(where):
        return [layer_kernels.forward(valid_eps(eps), x, *weights, axes=layer.axes, saved=False)]
    return _forward(layer, eps, x, *rest)[0]


def _forward(layer: Layer, eps: Array, x: Array, *rest: Array) -> tuple[list[Array], Any]:
    (axes, names, centred, gives_statistics), eps = layer, valid_eps(eps)
    weights, where = layer.split(rest)
    if layer.is_fused(where):
        out, moments = layer_kernels.forward(eps, x, *weights, axes=axes, saved=True)
        return [out], (x, weights, moments, None, None)
    if where is None:
        found, share = statistics(eps, x, axes=axes, centred=centred), None
        found = across_shards(found, eps, names) if names else found
    else:
        found, share = picked_statistics(eps, x, where, axes, names, centred)
    moments = found[0] if where is None else found[0].for_any_element()
    out = channel_kernels.normalize(x, moments, *weights)
    both = [*mean_and_variance(found)] if gives_statistics else []
    if where is None:
        both = [floats.nan_unless(inverse_length(x, axes) > 0, v) for v in both]
    return [out, *meshes.on_first_shard(both, names)], (x, weights, moments, where, share)


def _backward(layer: Layer, saved: Any, cotangents: list[Array]) -> tuple[Array | None, ...]:
    (x, weights, moments, where, share), (dout, *dstatistics) = saved, cotangents
    axes, weight = layer.axes, weights[0]
    if layer.is_fused(where):
        shared = tuple(axis for axis in range(x.ndim) if weight.shape[axis] != x.shape[axis])
        found = layer_kernels.backward(x, dout, moments, weight, axes=axes, shared=shared)
    else:
        population = Population(axes, layer.names, where, share)
        pixels = tuple(axis for axis in axes if weight.shape[axis] == 1)
        found = derivatives.gradients(x, dout, moments, weight, population, pixels, dstatistics)
    dx, dot, *dweights = found
    # The gradient of `eps` is `-sum(normalized * dout * weight) / (2 * deviation**2)`.
    deps = moments.over_variance(dot) * floats.inverse_or_zero(-2 * inverse_length(x, axes))
    deps = sums.total(deps, tuple(range(x.ndim)))
    gradients = deps, *map(cotangent, [dx, *dweights], [x, *weights])
    return gradients if where is None else (*gradients, None)


def _tangents(layer: Layer, saved: Any, dx: Array) -> list[Array]:
    x, (weight, *_), moments, where, share = saved
    if layer.is_fused(where):
        return [layer_kernels.tangent(x, dx, moments, weight, axes=layer.axes)]
    population = Population(layer.axes, layer.names, where, share)
    dout, *dstatistics = derivatives.tangents(x, dx, moments, weight, population)
    if not layer.gives_statistics:
        return [dout]
    return [dout, *meshes.on_first_shard(dstatistics, layer.names)]


defvjp(_layer, _forward, _backward, Shortcut((1,), _tangents))
