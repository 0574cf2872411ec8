"""Flax Linen's normalisation layers, on our ops. They need the `flax` extra.

Each is a subclass with its parent's name, fields, variables and result dtype.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core.checks import Checks, describe, needing
from jaxnorms._core.floats import wide_dtype
from jaxnorms._layers import modules

with needing("flax"):
    from flax import linen

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "convert"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _shape_along(axes: Any, x: Array) -> list[int]:
    return [x.shape[axis] for axis in modules.axes_of(axes, x)]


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
        weights = _weights(self, _shape_along(self.feature_axes, x))
        return modules.apply_layer_norm(self, self.reduction_axes, mask, x, *weights)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, by `jaxnorms.rms_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        weights = _weights(self, _shape_along(self.feature_axes, x), ("scale",))
        return modules.apply_layer_norm(self, self.reduction_axes, mask, x, *weights)


class InstanceNorm(linen.InstanceNorm):
    """`flax.linen.InstanceNorm`, by `jaxnorms.layer_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        axes = modules.instance_axes(self, x)
        if axes is None:
            return modules.refused_by_flax(linen.InstanceNorm, self, x)
        weights = _weights(self, _shape_along(self.feature_axes, x))
        return modules.apply_layer_norm(self, axes, mask, x, *weights)


class GroupNorm(linen.GroupNorm):
    """`flax.linen.GroupNorm`, by `jaxnorms.group_norm`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        groups = _group_count(self, x.shape[-1])
        if groups is None:
            return modules.refused_by_flax(linen.GroupNorm, self, x)
        weights = _weights(self, _shape_along(-1, x))
        return modules.apply_group_norm(self, groups, mask, x, *weights)


def _group_count(layer: Any, channels: int) -> int | None:
    """None for options that Flax refuses, which leaves the error to it."""
    given = [n for n in (layer.num_groups, layer.group_size) if n is not None]
    if len(given) != 1 or given[0] <= 0 or channels % given[0]:
        return None
    return layer.num_groups or channels // layer.group_size


class BatchNorm(linen.BatchNorm):
    """`flax.linen.BatchNorm`, by `jaxnorms.batch_norm`."""

    @linen.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = _shape_along(self.axis, x)
        dtype = np.float32 if self.force_float32_reductions else wide_dtype(self.param_dtype)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        variance = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        running, weights = (mean.value, variance.value), _weights(self, shape)
        if frozen:
            return modules.apply_running(self, running, x, *weights)
        axis_name = None if self.is_initializing() else self.axis_name
        out, updated = modules.apply_batch_norm(self, axis_name, running, mask, x, *weights)
        if not self.is_initializing():
            mean.value, variance.value = updated
        return out


_OURS: dict[Any, Any] = {
    ours.__base__: ours for ours in (BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm)
}

# This is part of the key of JAX's caches, so a jitted model is traced apart for converted calls.
_converted = jax.make_user_context(False)


def convert(apply: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a function, so that Flax's normalisation layers run as ours while it is called.

    Each time that it is traced, it logs at level INFO what it exchanged, and what it left and why,
    such as a subclass.

    Args:
        apply: A function that calls Linen modules, such as `model.apply`.

    Returns:
        A function of the same arguments and variables.

    Examples:
        >>> from flax import linen
        >>> model = linen.LayerNorm(epsilon=0.0, use_bias=False, use_scale=False)
        >>> jaxnorms.linen.convert(model.apply)({}, jnp.array([29999.0, 30001.0]))
        Array([-1.,  1.], dtype=float32)
    """
    modules.check_framework("linen.convert", apply, None)
    if not callable(apply):
        raise Checks("linen.convert").type_error(
            f"`apply` is {describe(apply)}. Pass a function, such as model.apply."
        )

    @functools.wraps(apply)
    def converted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        layers: dict[str, str | None] = {}
        with _converted(True), linen.intercept_methods(functools.partial(_exchange, layers)):
            result = apply(*args, **kwargs)
        if layers:  # There are none if a jitted `apply` was traced before.
            modules.report("linen.convert", layers)
        return result

    return converted


def _exchange(layers: Any, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name == "__call__" and issubclass(type(layer), tuple(_OURS)) and layer.scope:
        reason = modules.why_left(layer, _OURS)
        layers[f"{'/'.join(layer.path)} ({type(layer).__name__})"] = reason
        if reason is None:
            # Every interceptor's chain ends in this partial. So with our method put into it, the
            # others still see the call, whether they were entered before this one or after.
            ours = inspect.unwrap(_OURS[type(layer)].__call__)
            context.orig_method.__setstate__((ours, (layer,), {}, None))
    return call(*args, **kwargs)
