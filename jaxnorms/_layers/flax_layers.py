"""What the modules for NNX and Linen share: Flax's options, in the terms of our ops."""

import inspect
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks, float_dtype
from jaxnorms._layers import running
from jaxnorms._layers.batch_norm import over_the_batch
from jaxnorms._layers.group_norm import apply_groups
from jaxnorms._layers.layer_rule import apply_layer

Weight = Array | None


def covers(layer: Any, x: Any) -> bool:
    """Whether our op can do what `layer` asks. If it cannot, Flax's own code runs."""
    dtypes = [jnp.result_type(x), layer.dtype or np.float32, layer.param_dtype]
    return (
        (layer.axis_name is None or layer.axis_index_groups is None)
        and np.size(layer.epsilon) == 1
        and not any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    )


class _InTwoPasses:
    """A layer whose variance Flax takes about the mean, and not as a difference of two means."""

    use_fast_variance = False

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def by_flax(parent: type, layer: Any, *args: Any, **kwargs: Any) -> Array:
    """Flax's own code. Its wrappers are left out, since hooks have seen this call already."""
    return inspect.unwrap(parent.__call__)(_InTwoPasses(layer), *args, **kwargs)


def axes_of(axes: Any, x: Any) -> Axes:
    """Sorted axes, counted from the front. As in Flax, one that is listed twice counts once."""
    several = isinstance(axes, Iterable) and getattr(axes, "ndim", 1) > 0
    given = map(int, axes if several else [axes])
    return tuple(sorted({axis + jnp.ndim(x) if axis < 0 else axis for axis in given}))


def instance_axes(layer: Any, x: Any) -> Axes | None:
    """The axes that an `InstanceNorm` reduces, or None if Flax refuses its options."""
    features = axes_of(layer.feature_axes, x)
    return None if 0 in features else tuple(i for i in range(1, x.ndim) if i not in features)


def group_batch_dims(layer: Any, x: Any) -> int | None:
    """How many leading axes a `GroupNorm` keeps, or None if it does not reduce all the others."""
    if layer.reduction_axes is None:
        return min(1, x.ndim - 1)
    axes = axes_of(layer.reduction_axes, x)
    return axes[0] if axes and axes == tuple(range(axes[0], x.ndim)) else None


def _eps_and_dtype(layer: Any, *arrays: Weight) -> tuple[Any, Any]:
    """Unless a layer has a dtype, its result is as wide as the input and the weights together."""
    dtype = layer.dtype or float_dtype(jnp.result_type(*(x for x in arrays if x is not None)))
    return layer.epsilon.reshape(()) if np.ndim(layer.epsilon) else layer.epsilon, dtype


def _where(mask: Any) -> Array | None:
    return None if mask is None else jnp.asarray(mask, bool)


def _placed(weights: Iterable[Weight], features: Axes, x: Array) -> dict[str, Weight]:
    shape = [size if i in features else 1 for i, size in enumerate(x.shape)]
    placed = (None if w is None else w.reshape(shape) for w in weights)
    return dict(zip(("scale", "bias"), placed, strict=False))


def apply_layer_norm(layer: Any, axes: Any, mask: Any, x: Array, *weights: Weight) -> Array:
    """With a scale and no place for a bias, this is an RMS norm."""
    placed = _placed(weights, axes_of(layer.feature_axes, x), x)
    check = Checks("layer_norm" if len(weights) == 2 else "rms_norm")
    options = *_eps_and_dtype(layer, x, *weights), _where(mask), layer.axis_name
    return apply_layer(check, x, placed, axes_of(axes, x), *options)


def apply_group_norm(
    layer: Any, groups: int, batch_dims: int, mask: Any, x: Array, *weights: Weight
) -> Array:
    options = *_eps_and_dtype(layer, x, *weights), _where(mask), layer.axis_name
    return apply_groups(x, groups, weights, -1, batch_dims, *options)


def apply_running(layer: Any, statistics: Any, x: Array, scale: Weight, bias: Weight) -> Array:
    options = _eps_and_dtype(layer, x, scale, bias)
    return running.normalize_by(x, statistics, scale, bias, axes_of(layer.axis, x), *options)


def apply_batch_norm(
    layer: Any, axis_name: Any, statistics: Any, mask: Any, x: Array, *weights: Weight
) -> tuple[Array, list[Array]]:
    """The result, and the running mean and variance after this batch."""
    check, features, where = Checks("batch_norm"), axes_of(layer.axis, x), _where(mask)
    axes = tuple(i for i in range(x.ndim) if i not in check.axes(features, x.shape))
    options = *_eps_and_dtype(layer, x, *weights), where, axis_name
    out, *found = over_the_batch(check, x, _placed(weights, features, x), axes, *options)
    usable = running.are_finite(*found)
    if where is not None:  # A batch of padding alone says nothing about the data.
        picked = check.broadcast("where", where, x.shape, "`x`").any(axes).astype(np.int32)
        usable &= lax.psum(picked, check.mesh_axes(axis_name)) > 0
    dtype = jnp.promote_types(layer.dtype or x.dtype, np.float32)
    if not getattr(layer, "force_float32_reductions", True):  # Only Linen has this option.
        dtype = layer.dtype or x.dtype
    return out, [
        jnp.where(usable, layer.momentum * old + (1 - layer.momentum) * new.astype(dtype), old)
        for old, new in zip(statistics, found, strict=True)
    ]
