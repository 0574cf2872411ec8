"""What the frameworks' modules and their `convert` functions share."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks, float_dtype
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
    return eps.reshape(()) if np.ndim(eps) else eps


# The rest puts Flax's options, which NNX and Linen share, in the terms of our ops.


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
    return scalar(layer.epsilon), dtype


def _where(mask: Any) -> Array | None:
    return None if mask is None else jnp.asarray(mask, bool)


def _placed(weights: Iterable[Weight], features: Axes, x: Array) -> dict[str, Weight]:
    return along(features, x, dict(zip(("scale", "bias"), weights, strict=False)))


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
    return by_running_statistics(x, statistics, scale, bias, axes_of(layer.axis, x), *options)


def apply_batch_norm(
    layer: Any, axis_name: Any, statistics: Any, mask: Any, x: Array, *weights: Weight
) -> tuple[Array, list[Array]]:
    """The result, and the running mean and variance after this batch."""
    check = Checks("batch_norm")
    features, where = (
        check.axes(axes_of(layer.axis, x), x.shape),
        check.where(_where(mask), x.shape),
    )
    axes = tuple(i for i in range(x.ndim) if i not in features)
    eps, dtype = _eps_and_dtype(layer, x, *weights)
    operands = check.real("x", x, dtype), _placed(weights, features, x)
    out, *found = over_the_batch(check, *operands, axes, eps, dtype, where, axis_name)
    usable = are_finite(*found)
    if where is not None:  # A batch of padding alone says nothing about the data.
        usable &= lax.psum(where.any(axes).astype(np.int32), check.mesh_axes(axis_name)) > 0
    dtype = jnp.promote_types(layer.dtype or x.dtype, np.float32)
    if not getattr(layer, "force_float32_reductions", True):  # Only Linen has this option.
        dtype = layer.dtype or x.dtype
    return out, [
        jnp.where(usable, layer.momentum * old + (1 - layer.momentum) * new.astype(dtype), old)
        for old, new in zip(statistics, found, strict=True)
    ]
