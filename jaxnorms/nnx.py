"""Flax NNX's normalisation layers, on our ops. They need the `flax` extra.

Each is a subclass with its parent's constructor, variables and result dtype.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxnorms._core.checks import needing
from jaxnorms._layers import modules

with needing("flax"):
    import flax  # noqa: F401
try:
    from flax import nnx
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"jaxnorms.nnx needs flax.nnx, and this Flax cannot import that on JAX {jax.__version__}. "
        "Upgrade Flax, or install an older JAX. Flax 0.12.12 needs one before 0.12.2."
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
        operands = _promoted(self, x, self.scale, self.bias)
        return modules.apply_layer_norm(self, self.reduction_axes, mask, *operands)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, by `jaxnorms.rms_norm`."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        operands = _promoted(self, x, self.scale)
        return modules.apply_layer_norm(self, self.reduction_axes, mask, *operands)


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        axes = modules.instance_axes(self, x)
        if axes is None:
            return modules.refused_by_flax(nnx.InstanceNorm, self, x)
        operands = _promoted(self, x, self.scale, self.bias)
        return modules.apply_layer_norm(self, axes, mask, *operands)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, by `jaxnorms.group_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if x.shape[-1:] != (self.num_groups * self.group_size,):
            return modules.refused_by_flax(nnx.GroupNorm, self, x)
        operands = _promoted(self, x, self.scale, self.bias)
        return modules.apply_group_norm(self, self.num_groups, mask, *operands)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, by `jaxnorms.batch_norm`."""

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            return modules.refused_by_flax(nnx.BatchNorm, self, x, use_running_average)
        # The running statistics take part in choosing the dtype, but are used in their own.
        x, _, _, scale, bias = _promoted(self, x, self.mean, self.var, self.scale, self.bias)
        running = self.mean[...], self.var[...]
        if frozen:
            return modules.apply_running(self, running, x, scale, bias)
        out, updated = modules.apply_batch_norm(self, self.axis_name, running, mask, x, scale, bias)
        for variable, value in zip((self.mean, self.var), updated, strict=True):
            variable.set_value(jax.lax.stop_gradient(value))  # An assignment would keep 16 bits.
        return out


_OURS: dict[Any, Any] = {
    ours.__base__: ours for ours in (BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm)
}


def _why_left(layer: Any) -> str | None:
    """Flax's `GroupNorm` spreads its statistics along the wrong axis if it keeps several."""
    axes = layer.reduction_axes if type(layer) is nnx.GroupNorm else None
    if axes is not None and 1 not in (axes if isinstance(axes, Iterable) else [axes]):
        return "with these `reduction_axes`, Flax may compute something other than a group norm"
    return modules.why_left(layer, _OURS)


def convert(model: Model) -> Model:
    """Exchanges each of Flax's normalisation layers for ours.

    It logs, at level INFO, what it exchanged, and what it left and why, such as a subclass.

    Args:
        model: A module, or any container of modules. It is not changed.

    Returns:
        A copy as `nnx.clone` makes it, with the same weights, state and checkpoints.

    Examples:
        >>> from flax import nnx
        >>> type(jaxnorms.nnx.convert(nnx.LayerNorm(8, rngs=nnx.Rngs(0))))
        <class 'jaxnorms.nnx.LayerNorm'>
    """
    modules.check_framework("nnx.convert", model, "Flax NNX")
    model, layers = nnx.clone(model), {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, tuple(_OURS)):
            name = f"{'/'.join(map(str, path))} ({type(node).__name__})"
            layers[name] = _why_left(node)
            if layers[name] is None:
                object.__setattr__(node, "__class__", _OURS[type(node)])
    modules.report("nnx.convert", layers)
    return model
