"""Flax NNX's normalisation layers, on our ops. They need the `flax` extra.

Each is a subclass with its parent's constructor, variables and result dtype. A call that our op
does not cover, such as one with a mask, runs the parent's code.
"""

from typing import Any, TypeVar

import jax
from jax import Array

from jaxnorms._layers import flax_layers

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.nnx needs Flax. Run `pip install flax`, or install jaxnorms[flax].",
        name=error.name,
    ) from error

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "convert"]

Model = TypeVar("Model")


def _promoted(layer: Any, x: Array, *variables: Any) -> Any:
    """The input and the variables' values, in the dtype that the layer computes in."""
    values = (None if variable is None else variable[...] for variable in variables)
    return layer.promote_dtype((x, *values), dtype=layer.dtype)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        operands = _promoted(self, x, self.scale, self.bias)
        return flax_layers.apply_layer_norm(self, self.reduction_axes, *operands)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, by `jaxnorms.rms_norm`."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        operands = _promoted(self, x, self.scale)
        return flax_layers.apply_layer_norm(self, self.reduction_axes, *operands)


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        axes = flax_layers.instance_axes(self, x)
        if axes is None or not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        return flax_layers.apply_layer_norm(self, axes, *_promoted(self, x, self.scale, self.bias))


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, by `jaxnorms.group_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        batch_dims = flax_layers.group_batch_dims(self, x)
        fits = x.shape[-1:] == (self.num_groups * self.group_size,)
        if batch_dims is None or not fits or not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        operands = _promoted(self, x, self.scale, self.bias)
        return flax_layers.apply_group_norm(self, self.num_groups, batch_dims, *operands)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, by `jaxnorms.batch_norm` in training."""

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        training = frozen is not None and not frozen
        one_axis = len(flax_layers.axes_of(self.axis, x)) == 1
        if not (training and one_axis and flax_layers.covers(self, x, mask, across_shards=True)):
            return super().__call__(x, use_running_average, mask=mask)
        # The running statistics take part in choosing the dtype, but are updated in their own.
        x, _, _, scale, bias = _promoted(self, x, self.mean, self.var, self.scale, self.bias)
        running = self.mean[...], self.var[...]
        out, updated = flax_layers.apply_batch_norm(self, self.axis_name, running, x, scale, bias)
        self.mean[...], self.var[...] = jax.lax.stop_gradient(updated)
        return out


_OURS = {ours.__base__: ours for ours in (BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm)}


def convert(model: Model) -> Model:
    """Exchanges each of Flax's normalisation layers for ours. A subclass of one is left alone.

    Args:
        model: A module, or any container of modules. It is not changed.

    Returns:
        A copy as `nnx.clone` makes it, with the same weights, state and checkpoints.

    Examples:
        >>> from flax import nnx
        >>> type(jaxnorms.nnx.convert(nnx.LayerNorm(8, rngs=nnx.Rngs(0))))
        <class 'jaxnorms.nnx.LayerNorm'>
    """
    model = nnx.clone(model)
    for _, node in nnx.iter_graph(model):
        if type(node) in _OURS:
            object.__setattr__(node, "__class__", _OURS[type(node)])
    return model
