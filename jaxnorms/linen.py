"""Flax Linen's normalisation layers, on our ops. They need the `flax` extra.

Each is a subclass with its parent's name, fields, variables and result dtype. A call that our op
does not cover, such as one with a mask, runs the parent's code.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._layers import flax_layers

try:
    from flax import linen
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.linen needs Flax. Run `pip install flax`, or install jaxnorms[flax].",
        name=error.name,
    ) from error

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]


def _shape_along(axes: Any, x: Array) -> list[int]:
    return [x.shape[axis] for axis in flax_layers.axes_of(axes, x)]


def _weights(layer: Any, shape: list[int], names: tuple[str, ...] = ("scale", "bias")) -> list[Any]:
    """Declares the parameters in the parent's order, so that they draw the same random numbers."""
    return [
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}")
        else None
        for name in names
    ]


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm`, by `jaxnorms.layer_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        weights = _weights(self, _shape_along(self.feature_axes, x))
        return flax_layers.apply_layer_norm(self, self.reduction_axes, x, *weights)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, by `jaxnorms.rms_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        weights = _weights(self, _shape_along(self.feature_axes, x), ("scale",))
        return flax_layers.apply_layer_norm(self, self.reduction_axes, x, *weights)


class InstanceNorm(linen.InstanceNorm):
    """`flax.linen.InstanceNorm`, by `jaxnorms.layer_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        axes = flax_layers.instance_axes(self, x)
        if axes is None or not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        weights = _weights(self, _shape_along(self.feature_axes, x))
        return flax_layers.apply_layer_norm(self, axes, x, *weights)


class GroupNorm(linen.GroupNorm):
    """`flax.linen.GroupNorm`, by `jaxnorms.group_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        groups = _group_count(self, x.shape[-1])
        batch_dims = flax_layers.group_batch_dims(self, x)
        if groups is None or batch_dims is None or not flax_layers.covers(self, x, mask):
            return super().__call__(x, mask=mask)
        weights = _weights(self, _shape_along(-1, x))
        return flax_layers.apply_group_norm(self, groups, batch_dims, x, *weights)


def _group_count(layer: Any, channels: int) -> int | None:
    """None for options that Flax refuses, which leaves the error to it."""
    given = [n for n in (layer.num_groups, layer.group_size) if n is not None]
    if len(given) != 1 or given[0] <= 0 or channels % given[0]:
        return None
    return layer.num_groups or channels // layer.group_size


class BatchNorm(linen.BatchNorm):
    """`flax.linen.BatchNorm`, by `jaxnorms.batch_norm` in training."""

    @linen.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = _shape_along(self.axis, x)
        if frozen or len(shape) != 1 or not flax_layers.covers(self, x, mask, across_shards=True):
            return super().__call__(x, use_running_average, mask=mask)
        mean = self.variable("batch_stats", "mean", lambda: jnp.zeros(shape, np.float32))
        variance = self.variable("batch_stats", "var", lambda: jnp.ones(shape, np.float32))
        axis_name = None if self.is_initializing() else self.axis_name
        out, updated = flax_layers.apply_batch_norm(
            self, axis_name, (mean.value, variance.value), x, *_weights(self, shape)
        )
        if not self.is_initializing():
            mean.value, variance.value = updated
        return out
