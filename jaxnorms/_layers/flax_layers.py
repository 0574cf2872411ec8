"""What the modules for NNX and Linen share: Flax's options, in the terms of our ops."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import float_dtype
from jaxnorms._layers.batch_norm import batch_norm
from jaxnorms._layers.group_norm import group_norm
from jaxnorms._layers.layer_norm import layer_norm
from jaxnorms._layers.rms_norm import rms_norm

Weight = Array | None


def covers(layer: Any, x: Any, mask: Any, across_shards: bool = False) -> bool:
    """Whether our op can do what `layer` asks. If it cannot, Flax's own code runs."""
    dtypes = [jnp.result_type(x), layer.dtype or np.float32, layer.param_dtype]
    return (
        mask is None
        and (layer.axis_name is None or (across_shards and layer.axis_index_groups is None))
        and getattr(layer, "force_float32_reductions", True)  # Only Linen has this option.
        and not any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    )


def axes_of(axes: Any, x: Any) -> Axes:
    """Sorted axes, counted from the front. As in Flax, one that is listed twice counts once."""
    return tuple(sorted({int(a) + (jnp.ndim(x) if a < 0 else 0) for a in np.ravel(axes)}))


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


def _options(layer: Any, *arrays: Weight) -> dict[str, Any]:
    """Unless a layer has a dtype, its result is as wide as the input and the weights together."""
    dtype = layer.dtype or float_dtype(jnp.result_type(*(x for x in arrays if x is not None)))
    return {"eps": layer.epsilon, "dtype": dtype}


def apply_layer_norm(layer: Any, axes: Any, x: Array, *weights: Weight) -> Array:
    """With a scale and no place for a bias, this is an RMS norm."""
    features = axes_of(layer.feature_axes, x)
    shape = [size if i in features else 1 for i, size in enumerate(x.shape)]
    placed: list[Any] = [None if w is None else w.reshape(shape) for w in weights]
    op: Any = layer_norm if len(weights) == 2 else rms_norm
    return op(x, *placed, axes_of(axes, x), **_options(layer, x, *weights))


def apply_group_norm(
    layer: Any, groups: int, batch_dims: int, x: Array, scale: Weight, bias: Weight
) -> Array:
    options = _options(layer, x, scale, bias)
    return group_norm(x, groups, scale, bias, batch_dims=batch_dims, **options)


def apply_batch_norm(
    layer: Any, axis_name: Any, running: tuple[Array, Array], x: Array, scale: Weight, bias: Weight
) -> tuple[Array, list[Array]]:
    """The result, and the `running` mean and variance after this batch."""
    (axis,), options = axes_of(layer.axis, x), _options(layer, x, scale, bias)
    out, *found = batch_norm(x, scale, bias, channel_axis=axis, axis_name=axis_name, **options)
    dtype = jnp.promote_types(layer.dtype or x.dtype, np.float32)
    return out, [
        layer.momentum * old + (1 - layer.momentum) * new.astype(dtype)
        for old, new in zip(running, found, strict=True)
    ]
