"""Equinox's normalisation layers, on our ops. They need the `equinox` extra.

Each is a subclass with its parent's constructor, fields, state and result dtype. A call that our op
does not cover, such as one on complex numbers, runs the parent's code.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxnorms
from jaxnorms._core import floats
from jaxnorms._core.checks import needing
from jaxnorms._layers import modules
from jaxnorms._layers.batch_norm import by_running_statistics

with needing("equinox"):
    import equinox as eqx

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

Model = TypeVar("Model")

# A layer with no state of its own hands back any that it is given, even None.
_NO_STATE: Any = object()


def _with_state(out: Array, state: Any) -> Any:
    return out if state is _NO_STATE else (out, state)


def _covers(layer: Any, x: Array) -> bool:
    arrays = (v for v in (x, layer.weight, layer.bias) if v is not None)
    return np.size(layer.eps) == 1 and all(jnp.issubdtype(v.dtype, jnp.floating) for v in arrays)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _covers(self, x):
            return _with_state(super().__call__(x), state)
        out = jaxnorms.layer_norm(x, self.weight, self.bias, None, eps=modules.scalar(self.eps))
        return _with_state(out, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, by `jaxnorms.rms_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _covers(self, x):
            return _with_state(super().__call__(x), state)
        eps, wide = modules.scalar(self.eps), floats.wide_dtype(x.dtype)
        if self.bias is None:
            return _with_state(jaxnorms.rms_norm(x, self.weight, None, eps=eps), state)
        out = jaxnorms.rms_norm(x, self.weight, None, eps=eps, dtype=wide)  # It is rounded once.
        return _with_state((out + self.bias.astype(wide)).astype(x.dtype), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, by `jaxnorms.group_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if not _covers(self, x):
            return _with_state(super().__call__(x), state)
        weights, eps = (self.weight, self.bias), modules.scalar(self.eps)
        out = jaxnorms.group_norm(x, self.groups, *weights, channel_axis=0, batch_dims=0, eps=eps)
        return _with_state(out, state)


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, by `jaxnorms.batch_norm`."""

    def __call__(
        self, x: Array, state: Any, *, key: Array | None = None, inference: bool | None = None
    ) -> tuple[Array, Any]:
        if not _covers(self, x):
            return super().__call__(x, state, inference=inference)
        index: Any = self.ema_state_index if self.mode == "ema" else self.batch_state_index
        stored, frozen = state.get(index), self.inference if inference is None else inference
        statistics = hidden = _unpacked(*stored)
        if self.mode == "batch":
            counter = state.get(self.batch_counter)
            gathered = jnp.where(counter == 0, 1, 1 - self.momentum**counter)
            statistics = [v / gathered for v in hidden]
        weights, eps = (self.weight, self.bias), modules.scalar(self.eps)
        # The running statistics take part in choosing the dtype wherever they are used.
        used = stored if frozen or self.mode == "ema" else ()
        dtype = jnp.result_type(*jax.tree.leaves((x, weights, used)))
        if frozen:
            return by_running_statistics(x, statistics, *weights, (0,), eps, dtype), state

        out, *found = jaxnorms.batch_norm(
            x, *weights, channel_axis=0, eps=eps, axis_name=self.axis_name, dtype=dtype
        )
        finite = modules.are_finite(*found)
        found = [v.astype(hidden[0].dtype) for v in found]
        follow = lambda old, new: old * self.momentum + new * (1 - self.momentum)
        if self.mode == "ema":
            first = state.get(self.ema_first_time_index)
            moved = list(map(jnp.where, [first] * 2, found, map(follow, hidden, found)))
            out = by_running_statistics(x, moved, *weights, (0,), eps, dtype)
            state, kept = state.set(self.ema_first_time_index, first & ~finite.all()), finite
        else:
            # The counter is shared, so a channel keeps its estimate by being given that again.
            moved = list(map(follow, hidden, map(jnp.where, [finite] * 2, found, statistics)))
            kept = finite.any()
            state = state.set(self.batch_counter, jnp.where(kept, counter + 1, counter))
        updated = _packed(moved, stored[0].dtype)
        return out, state.set(index, tuple(map(jnp.where, [kept] * 2, updated, stored)))


def _packed(statistics: list[Array], dtype: np.dtype) -> tuple[Array, Array]:
    """A state must keep its dtype, so a variance beyond float16 is held as its negative root."""
    mean, variance = statistics
    if dtype == np.float16:
        fits = variance <= np.finfo(dtype).max.item()
        variance = jnp.where(fits, variance, -jnp.sqrt(jnp.where(fits, 1, variance)))
    return mean.astype(dtype), variance.astype(dtype)


def _unpacked(mean: Array, variance: Array) -> list[Array]:
    wide = floats.widen(variance)
    return [floats.widen(mean), jnp.where(wide < 0, wide * wide, wide)]


_OURS: dict[Any, Any] = {ours.__base__: ours for ours in (BatchNorm, GroupNorm, LayerNorm, RMSNorm)}


def convert(model: Model) -> Model:
    """Exchanges each of Equinox's normalisation layers for ours.

    It logs, at level INFO, what it exchanged, and what it left and why, such as a subclass.

    Args:
        model: A module, or any pytree of modules.

    Returns:
        A model with the same leaves, which takes the same `State` and checkpoints. Its tree has
        other classes in it, so make an optimizer's state after modules.

    Examples:
        >>> import equinox as eqx
        >>> type(jaxnorms.equinox.convert(eqx.nn.LayerNorm(8)))
        <class 'jaxnorms.equinox.LayerNorm'>
    """
    modules.check_framework("equinox.convert", model, "Equinox")
    layers: dict[str, str | None] = {}
    is_layer = lambda node: isinstance(node, tuple(_OURS))

    def exchanged(path: Any, node: Any) -> Any:
        if is_layer(node):
            name = f"{jax.tree_util.keystr(path)} ({type(node).__name__})"
            layers[name] = modules.why_left(node, _OURS)
        if type(node) not in _OURS:
            return node
        # The constructor would make new weights and a new state, so the fields are set directly.
        layer = object.__new__(_OURS[type(node)])
        for field in dataclasses.fields(node):
            object.__setattr__(layer, field.name, getattr(node, field.name))
        return layer

    model = jax.tree.map_with_path(exchanged, model, is_leaf=is_layer)
    modules.report("equinox.convert", layers)
    return model
