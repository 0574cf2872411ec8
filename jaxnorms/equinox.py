"""Equinox's normalisation layers, on our ops. They need the `equinox` extra.

Each is a subclass with its parent's constructor, fields, state and result dtype, except that
running statistics are held in float32 or wider.
"""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxnorms
from jaxnorms._core import floats
from jaxnorms._core.checks import Checks, float_dtype, needing
from jaxnorms._layers import modules, uncommon
from jaxnorms._layers.batch_norm import by_running_statistics

with needing("equinox"):
    import equinox as eqx

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

Model = TypeVar("Model")

# A layer with no state of its own hands back any that it is given, even None.
_NO_STATE: Any = object()


def _with_state(out: Array, state: Any) -> Any:
    return out if state is _NO_STATE else (out, state)


def _has_kernels(layer: Any, x: Array) -> bool:
    arrays = (v for v in (x, layer.weight, layer.bias) if v is not None)
    return np.size(layer.eps) == 1 and all(jnp.issubdtype(v.dtype, jnp.floating) for v in arrays)


def _uncommon(parent: Any, x: Array, normalize: Any, *weights: Array | None) -> Array:
    """Equinox's own layer is only traced, for its errors and the dtype of its result."""
    dtype = jax.eval_shape(lambda x: parent(x), x).dtype
    return uncommon.weighted(
        normalize(x.astype(float_dtype(x.dtype)))[0].reshape(x.shape), dtype, *weights
    )


def _by_channel(x: Array, *vectors: Any) -> list[Any]:
    return [v if v is None else jnp.expand_dims(v, tuple(range(1, x.ndim))) for v in vectors]


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, by `jaxnorms.layer_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _has_kernels(self, x):
            whole = lambda x: uncommon.normalized(x, tuple(range(x.ndim)), self.eps)
            return _with_state(_uncommon(super().__call__, x, whole, self.weight, self.bias), state)
        out = jaxnorms.layer_norm(x, self.weight, self.bias, None, eps=modules.scalar(self.eps))
        return _with_state(out, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, by `jaxnorms.rms_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if x.shape != self.shape or not _has_kernels(self, x):
            # Equinox squares a complex number, and does not multiply it by its conjugate.
            options: Any = {"centred": False, "square": jnp.square}
            whole = lambda x: uncommon.normalized(x, tuple(range(x.ndim)), self.eps, **options)
            return _with_state(_uncommon(super().__call__, x, whole, self.weight, self.bias), state)
        eps, wide = modules.scalar(self.eps), floats.wide_dtype(x.dtype)
        if self.bias is None:
            return _with_state(jaxnorms.rms_norm(x, self.weight, None, eps=eps), state)
        out = jaxnorms.rms_norm(x, self.weight, None, eps=eps, dtype=wide)  # It is rounded once.
        return _with_state((out + self.bias.astype(wide)).astype(x.dtype), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, by `jaxnorms.group_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        if not _has_kernels(self, x):
            by_group = lambda x: uncommon.normalized(x.reshape(self.groups, -1), (1,), self.eps)
            placed = _by_channel(x, self.weight, self.bias)
            return _with_state(_uncommon(super().__call__, x, by_group, *placed), state)
        weights, eps = (self.weight, self.bias), modules.scalar(self.eps)
        out = jaxnorms.group_norm(x, self.groups, *weights, channel_axis=0, batch_dims=0, eps=eps)
        return _with_state(out, state)


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, by `jaxnorms.batch_norm`."""

    @functools.wraps(eqx.nn.BatchNorm.__init__, ("__name__", "__doc__"))  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # In 16 bits, a step of `1 - momentum` would round away.
        name = f"{self.mode}_state_index"
        setattr(self, name, eqx.nn.StateIndex(tuple(map(floats.widen, getattr(self, name).init))))

    def __call__(
        self, x: Array, state: Any, *, key: Array | None = None, inference: bool | None = None
    ) -> tuple[Array, Any]:
        index: Any = self.ema_state_index if self.mode == "ema" else self.batch_state_index
        stored, frozen = state.get(index), self.inference if inference is None else inference
        statistics = hidden = _unpacked(*stored)
        if self.mode == "batch":
            counter = state.get(self.batch_counter)
            gathered = jnp.where(counter == 0, 1, 1 - self.momentum**counter)
            statistics = [v / gathered for v in hidden]
        if frozen:
            return self._by_statistics(x, statistics), state

        out, *found = self._over_the_batch(x)
        finite = modules.are_finite(*found)
        found = [v.astype(hidden[0].dtype) for v in found]
        follow = lambda old, new: old * self.momentum + new * (1 - self.momentum)
        if self.mode == "ema":
            first = state.get(self.ema_first_time_index)
            moved = list(map(jnp.where, [first] * 2, found, map(follow, hidden, found)))
            out = self._by_statistics(x, moved)
            state, kept = state.set(self.ema_first_time_index, first & ~finite.all()), finite
        else:
            # The counter is shared, so a channel keeps its estimate by being given that again.
            moved = list(map(follow, hidden, map(jnp.where, [finite] * 2, found, statistics)))
            kept = finite.any()
            state = state.set(self.batch_counter, jnp.where(kept, counter + 1, counter))
        updated = tuple(map(jnp.where, [kept] * 2, moved, hidden))
        return out, _widened(state, index).set(index, updated)

    def _result_dtype(self, x: Array) -> np.dtype:
        return float_dtype(jnp.result_type(*jax.tree.leaves((x, self.weight, self.bias))))

    def _by_statistics(self, x: Array, statistics: list[Array]) -> Array:
        weights, eps = (self.weight, self.bias), modules.scalar(self.eps)
        if _has_kernels(self, x) and not jnp.iscomplexobj(statistics[0]):
            return by_running_statistics(x, statistics, *weights, (0,), eps, self._result_dtype(x))
        mean, variance, scale, bias = _by_channel(x, *statistics, *weights)
        out = uncommon.by_statistics(x.astype(float_dtype(x.dtype)), mean, variance, eps)
        return uncommon.weighted(out, self._result_dtype(x), scale, bias)

    def _over_the_batch(self, x: Array) -> tuple[Array, Array, Array]:
        weights, eps, dtype = (
            (self.weight, self.bias),
            modules.scalar(self.eps),
            self._result_dtype(x),
        )
        if _has_kernels(self, x):
            return jaxnorms.batch_norm(
                x, *weights, channel_axis=0, eps=eps, axis_name=self.axis_name, dtype=dtype
            )
        names, pixels = Checks("BatchNorm").mesh_axes(self.axis_name), tuple(range(1, x.ndim))
        x = x.astype(float_dtype(x.dtype))
        out, mean, variance, _ = uncommon.normalized(x, pixels, eps, names=names)
        return (
            uncommon.weighted(out, dtype, *_by_channel(x, *weights)),
            mean.ravel(),
            variance.ravel(),
        )


def _widened(state: Any, index: Any) -> Any:
    """A state that was stored in 16 bits, or made by Equinox's own layer, with wide statistics.

    `State.set` keeps each dtype, so this exchanges the arrays in the tree.
    """
    narrow = [v for v in state.get(index) if floats.is_narrow(v)]
    widened = lambda leaf: floats.widen(leaf) if any(leaf is v for v in narrow) else leaf
    return jax.tree.map(widened, state) if narrow else state


def _unpacked(mean: Array, variance: Array) -> list[Array]:
    """A stored state of float16 holds a variance beyond that dtype as its negative root."""
    wide = floats.widen(variance)
    return [floats.widen(mean), jnp.where(wide.real < 0, wide * wide, wide)]


_OURS: dict[Any, Any] = {ours.__base__: ours for ours in (BatchNorm, GroupNorm, LayerNorm, RMSNorm)}


def convert(model: Model) -> Model:
    """Exchanges each of Equinox's normalisation layers for ours.

    It logs, at level INFO, what it exchanged, and what it left and why, such as a subclass.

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
