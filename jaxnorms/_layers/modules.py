"""What the frameworks' modules and their `convert` functions share."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks, float_dtype
from jaxnorms._layers import uncommon
from jaxnorms._layers.arguments import along
from jaxnorms._layers.batch_norm import by_running_statistics, over_the_batch
from jaxnorms._layers.layer_norm import apply_groups, apply_layer

Weight = Array | None

_logger = logging.getLogger("jaxnorms")

# These are known by the package of a base class, since importing them all would be slow.
_FRAMEWORKS = {
    "flax.nnx.module": ("Flax NNX", "Use jaxnorms.nnx.convert(model)."),
    "flax.linen.module": ("Flax Linen", "Use jaxnorms.linen.convert(model.apply)."),
    "equinox._module": ("Equinox", "Use jaxnorms.equinox.convert(model)."),
    **{
        package: (name, "Call jaxnorms.layer_norm and its like in a JAX model.")
        for package, name in [("haiku.", "Haiku"), ("keras.", "Keras"), ("torch.nn.", "PyTorch")]
    },
}


def _framework_of(node: Any) -> tuple[str, str] | None:
    homes = [base.__module__ for base in type(node).__mro__]
    return next((v for k, v in _FRAMEWORKS.items() if any(h.startswith(k) for h in homes)), None)


def check_framework(op: str, model: Any, own: str | None) -> None:
    """Refuses a model that holds modules, and none of the `own` framework."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: _framework_of(node) is not None)
    found = dict(filter(None, map(_framework_of, nodes)))
    if found and own not in found:
        name, remedy = found.popitem()
        raise Checks(op).type_error(f"`model` is a module of {name}. {remedy}")


def why_left(node: Any, ours: Mapping[type, type]) -> str | None:
    """The reason to leave a subclass of a framework's layer, or None for the layer itself."""
    if type(node) in ours:
        return None
    if isinstance(node, tuple(ours.values())):
        return "it is ours already"
    return "it is a subclass, which may compute something else"


def report(op: str, layers: Mapping[str, str | None]) -> None:
    """`layers` maps each layer's name to the reason why it was left, or to None."""
    exchanged = [name for name, reason in layers.items() if reason is None]
    _logger.info("%s exchanged %d layers: %s", op, len(exchanged), ", ".join(exchanged) or "none")
    for name, reason in layers.items():
        if reason is not None:
            _logger.info("%s left %s: %s", op, name, reason)


def are_finite(mean: Array, variance: Array) -> Array:
    """The channels whose running statistics may follow these. One NaN would stay in them."""
    return jnp.isfinite(mean) & jnp.isfinite(variance)


def scalar(eps: Any) -> Any:
    """The frameworks take an array of one value for it too."""
    return eps.reshape(()) if np.ndim(eps) and np.size(eps) == 1 else eps


# The rest puts Flax's options, which NNX and Linen share, in the terms of our ops.


def _has_kernels(layer: Any, x: Any) -> bool:
    """Whether our ops can do what `layer` asks. If they cannot, uncommon.py does."""
    dtypes = [jnp.result_type(x), layer.dtype or np.float32, layer.param_dtype]
    return (
        (layer.axis_name is None or layer.axis_index_groups is None)
        and np.size(layer.epsilon) == 1
        and not any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    )


def refused_by_flax(parent: type, layer: Any, *args: Any) -> Array:
    """Raises Flax's own error for these options. Hooks have seen the call, so they are left out."""
    return inspect.unwrap(parent.__call__)(layer, *args)


def axes_of(axes: Any, x: Any) -> Axes:
    """Sorted axes, counted from the front. As in Flax, one that is listed twice counts once."""
    several = isinstance(axes, Iterable) and getattr(axes, "ndim", 1) > 0
    given = map(int, axes if several else [axes])
    return tuple(sorted({axis + jnp.ndim(x) if axis < 0 else axis for axis in given}))


def instance_axes(layer: Any, x: Any) -> Axes | None:
    """The axes that an `InstanceNorm` reduces, or None if Flax refuses its options."""
    features = axes_of(layer.feature_axes, x)
    return None if 0 in features else tuple(i for i in range(1, x.ndim) if i not in features)


def group_axes(layer: Any, x: Any) -> Axes:
    """The axes that a `GroupNorm` reduces, of which the last is the channels'."""
    if layer.reduction_axes is None:
        return tuple(range(min(1, x.ndim - 1), x.ndim))
    axes = axes_of(layer.reduction_axes, x)
    if axes[-1:] != (x.ndim - 1,):
        raise Checks("GroupNorm").value_error(
            f"`reduction_axes` is {layer.reduction_axes}, which leaves out the channels of shape "
            f"{x.shape}. The reduction axes must include the final dimension, so add -1."
        )
    return axes


def _eps_and_dtype(layer: Any, *arrays: Weight) -> tuple[Any, Any]:
    """Unless a layer has a dtype, its result is as wide as the input and the weights together."""
    dtype = layer.dtype or float_dtype(jnp.result_type(*(x for x in arrays if x is not None)))
    return scalar(layer.epsilon), dtype


def _where(mask: Any) -> Array | None:
    return None if mask is None else jnp.asarray(mask, bool)


def _placed(weights: Iterable[Weight], features: Axes, x: Array) -> dict[str, Weight]:
    return along(features, x, dict(zip(("scale", "bias"), weights, strict=False)))


def _uncommon(layer: Any, axis_name: Any, x: Array, axes: Axes, eps: Any, **options: Any) -> Any:
    check = Checks(type(layer).__name__)
    spread = {"names": check.mesh_axes(axis_name), "index_groups": layer.axis_index_groups}
    return uncommon.normalized(check.floats("x", x), axes, eps, **spread, **options)


def apply_layer_norm(layer: Any, axes: Any, mask: Any, x: Array, *weights: Weight) -> Array:
    """With a scale and no place for a bias, this is an RMS norm."""
    placed, centred = _placed(weights, axes_of(layer.feature_axes, x), x), len(weights) == 2
    (eps, dtype), axes, where = _eps_and_dtype(layer, x, *weights), axes_of(axes, x), _where(mask)
    if not _has_kernels(layer, x):
        out, *_ = _uncommon(layer, layer.axis_name, x, axes, eps, centred=centred, where=where)
        return uncommon.weighted(out, dtype, **placed)
    check = Checks("layer_norm" if centred else "rms_norm")
    return apply_layer(check, x, placed, axes, eps, dtype, where, layer.axis_name)


def apply_group_norm(layer: Any, groups: int, mask: Any, x: Array, *weights: Weight) -> Array:
    (eps, dtype), axes, where = (
        _eps_and_dtype(layer, x, *weights),
        group_axes(layer, x),
        _where(mask),
    )
    if _has_kernels(layer, x) and axes == tuple(range(axes[0], x.ndim)):
        return apply_groups(x, groups, weights, -1, axes[0], eps, dtype, where, layer.axis_name)
    split = lambda v: jnp.broadcast_to(v, x.shape).reshape(*x.shape[:-1], groups, -1)
    eps, where = split(eps) if np.ndim(eps) else eps, None if where is None else split(where)
    out, *_ = _uncommon(layer, layer.axis_name, split(x), (*axes[:-1], x.ndim), eps, where=where)
    return uncommon.weighted(out.reshape(x.shape), dtype, **_placed(weights, (x.ndim - 1,), x))


def _other_axes(features: Axes, x: Array) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in features)


def apply_running(layer: Any, statistics: Any, x: Array, scale: Weight, bias: Weight) -> Array:
    (eps, dtype), features = _eps_and_dtype(layer, x, scale, bias), axes_of(layer.axis, x)
    if _has_kernels(layer, x) and not jnp.iscomplexobj(statistics[0]):
        return by_running_statistics(x, statistics, scale, bias, features, eps, dtype)
    mean, variance = (lax.expand_dims(v, _other_axes(features, x)) for v in statistics)
    out = uncommon.by_statistics(Checks("BatchNorm").floats("x", x), mean, variance, eps)
    return uncommon.weighted(out, dtype, **_placed((scale, bias), features, x))


def apply_batch_norm(
    layer: Any, axis_name: Any, statistics: Any, mask: Any, x: Array, *weights: Weight
) -> tuple[Array, list[Array]]:
    """The result, and the running mean and variance after this batch, in float32 or wider."""
    check = Checks("batch_norm")
    features = check.axes(axes_of(layer.axis, x), x.shape)
    axes, where = _other_axes(features, x), check.where(_where(mask), x.shape)
    (eps, dtype), placed = _eps_and_dtype(layer, x, *weights), _placed(weights, features, x)
    # A batch of padding alone says nothing about the data.
    if _has_kernels(layer, x):
        operands = check.real("x", x, dtype), placed
        out, *found = over_the_batch(check, *operands, axes, eps, dtype, where, axis_name)
        usable = are_finite(*found)
        if where is not None:
            usable &= lax.psum(where.any(axes).astype(np.int32), check.mesh_axes(axis_name)) > 0
    else:
        out, *kept = _uncommon(layer, axis_name, x, axes, eps, where=where)
        *found, count = (lax.squeeze(v, axes) for v in kept)
        out, usable = uncommon.weighted(out, dtype, **placed), are_finite(*found) & (count > 0)
    precision = floats.wide_dtype(float_dtype(layer.dtype or x.dtype))

    def followed(old: Array, new: Array) -> Array:
        """In 16 bits, a step of `1 - momentum` would round away."""
        old, new = floats.widen(old), new if jnp.iscomplexobj(new) else new.astype(precision)
        moved = layer.momentum * old + (1 - layer.momentum) * new
        return jnp.where(*meshes.split_alike((usable, moved, old)))

    return out, list(map(followed, statistics, found))
