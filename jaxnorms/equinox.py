"""Equinox's normalisation layers, on our ops. They need the `equinox` extra.

Each is a subclass with its parent's constructor, fields, state and result dtype. A call that our op
does not cover, such as one on complex numbers, runs the parent's code.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

import jaxnorms
from jaxnorms._core import floats

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.equinox needs Equinox. Run `pip install equinox`, or install jaxnorms[equinox].",
        name=error.name,
    ) from error

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

Model = TypeVar("Model")

# A layer with no state of its own hands back any that it is given, even None.
_NO_STATE: Any = object()


def _with_state(out: Array, state: Any) -> Any:
    return out if state is _NO_STATE else (out, state)


def _covers(layer: Any, x: Array) -> bool:
    arrays = (v for v in (x, layer.weight, layer.bias) if v is not None)
    return all(jnp.issubdtype(v.dtype, jnp.floating) for v in arrays)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _covers(self, x):
            return _with_state(super().__call__(x), state)
        return _with_state(
            jaxnorms.layer_norm(x, self.weight, self.bias, None, eps=self.eps), state
        )


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, by `jaxnorms.rms_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _covers(self, x):
            return _with_state(super().__call__(x), state)
        if self.bias is None:
            return _with_state(jaxnorms.rms_norm(x, self.weight, None, eps=self.eps), state)
        wide = floats.wide_dtype(x.dtype)  # The result is rounded once, after the bias.
        out = jaxnorms.rms_norm(x, self.weight, None, eps=self.eps, dtype=wide)
        return _with_state((out + self.bias.astype(wide)).astype(x.dtype), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, by `jaxnorms.group_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if not _covers(self, x):
            return _with_state(super().__call__(x), state)
        out = jaxnorms.group_norm(
            x, self.groups, self.weight, self.bias, channel_axis=0, batch_dims=0, eps=self.eps
        )
        return _with_state(out, state)


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, by `jaxnorms.batch_norm` in training with `mode="batch"`.

    The mode "ema" normalises by the running statistics, and so is left to the parent.
    """

    def __call__(
        self, x: Array, state: Any, *, key: Array | None = None, inference: bool | None = None
    ) -> tuple[Array, Any]:
        frozen = self.inference if inference is None else inference
        if frozen or self.mode != "batch" or not _covers(self, x):
            return super().__call__(x, state, inference=inference)
        out, *found = jaxnorms.batch_norm(
            x,
            self.weight,
            self.bias,
            channel_axis=0,
            eps=self.eps,
            axis_name=self.axis_name,
            dtype=jnp.result_type(*jax.tree.leaves((x, self.weight, self.bias))),
        )
        running = tuple(
            old * self.momentum + new.astype(old.dtype) * (1 - self.momentum)
            for old, new in zip(state.get(self.batch_state_index), found, strict=True)
        )
        state = state.set(self.batch_counter, state.get(self.batch_counter) + 1)
        return out, state.set(self.batch_state_index, running)


_OURS: dict[Any, Any] = {ours.__base__: ours for ours in (BatchNorm, GroupNorm, LayerNorm, RMSNorm)}


def convert(model: Model) -> Model:
    """Exchanges each of Equinox's normalisation layers for ours. A subclass of one is left alone.

    Args:
        model: A module, or any pytree of modules.

    Returns:
        A model with the same leaves, which takes the same `State` and checkpoints. Its tree has
        other classes in it, so make an optimizer's state after converting.

    Examples:
        >>> import equinox as eqx
        >>> type(jaxnorms.equinox.convert(eqx.nn.LayerNorm(8)))
        <class 'jaxnorms.equinox.LayerNorm'>
    """

    def exchanged(node: Any) -> Any:
        if type(node) not in _OURS:
            return node
        # The constructor would make new weights and a new state, so the fields are set directly.
        layer = object.__new__(_OURS[type(node)])
        for field in dataclasses.fields(node):
            object.__setattr__(layer, field.name, getattr(node, field.name))
        return layer

    return jax.tree.map(exchanged, model, is_leaf=lambda node: type(node) in _OURS)
