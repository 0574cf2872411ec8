"""RMS, layer and group normalisation. The last is the second, on a channel axis that is split."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import meshes
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Axis, Checks
from jaxnorms._core.meshes import Names
from jaxnorms._layers.arguments import channel_axis_of, channel_weights, layer_operands
from jaxnorms._layers.rule import Layer, normalize


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    axis: Axis = -1,
    *,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `x * rsqrt(mean(x**2) + eps) * scale`, even where the squares leave the range.

    With `eps=0`, a slice of zeros gives zeros and no gradient to `x`.

    Args:
        x: A real array. Integers and booleans are promoted to float.
        scale: An array with the shape of the normalised axes, or with the rank of `x` and a shape
            that broadcasts to it. It may be wider than `x`. None means 1.
        axis: The axes that one mean is taken over. None means all.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        dtype: The result's dtype, by default that of `x`. The result is rounded once.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> jaxnorms.rms_norm(jnp.array([-2.0, 2.0]) * 2.0**100, jnp.array([1.0, 3.0]))
        Array([-1.,  3.], dtype=float32)
    """
    return apply_layer(Checks("rms_norm"), x, {"scale": scale}, axis, eps, dtype, where)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    axis: Axis = -1,
    *,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `rms_norm(x - mean(x), scale) + bias`, even where the mean dwarfs the spread.

    With `eps=0`, a constant slice gives `bias` and no gradient to `x`.

    Args:
        x: A real array. Integers and booleans are promoted to float.
        scale: An array with the shape of the normalised axes, or with the rank of `x` and a shape
            that broadcasts to it. It may be wider than `x`. None means 1.
        bias: An array like `scale`. None means 0.
        axis: The axes that one mean is taken over. None means all.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        dtype: The result's dtype, by default that of `x`. The result is rounded once.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> jaxnorms.layer_norm(jnp.array([29999.0, 30001.0]), eps=0)
        Array([-1.,  1.], dtype=float32)
    """
    weights = {"scale": scale, "bias": bias}
    return apply_layer(Checks("layer_norm"), x, weights, axis, eps, dtype, where)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = -1,
    batch_dims: int = 1,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Applies `layer_norm` to each group of neighbouring channels of each example.

    A group's mean and variance are over its channels and every other axis after the first
    `batch_dims`. One group for each channel is instance normalisation.

    Args:
        x: A real array with `C` channels. Integers and booleans are promoted to float.
        num_groups: A divisor of `C`.
        scale: An array of shape `(C,)`, which may be wider than `x`. None means 1.
        bias: An array like `scale`. None means 0.
        channel_axis: Pass 1 for images whose channels come first.
        batch_dims: How many leading axes count examples. Pass 0 for a single example.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        dtype: The result's dtype, by default that of `x`. The result is rounded once.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> jaxnorms.group_norm(jnp.array([[1.0, 3.0, 5000.0, 5004.0]]), 2, eps=0)
        Array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    return apply_groups(x, num_groups, (scale, bias), channel_axis, batch_dims, eps, dtype, where)


def apply_layer(
    check: Checks,
    x: Any,
    weights: dict[str, Any],
    axis: Any,
    eps: Any,
    dtype: Any,
    where: Any,
    axis_name: Any = None,
) -> Array:
    """`weights` has a scale, and for a centred layer a bias too. Either may be None."""
    x = check.real("x", x, dtype)
    axes = check.axes(axis, x.shape)
    given = {
        name: _weight(check, name, w, x.shape, axes) for name, w in weights.items() if w is not None
    }
    shape = jnp.broadcast_shapes((1,) * x.ndim, *(w.shape for w in given.values()))
    if axes == tuple(range(x.ndim - len(axes), x.ndim)) and all(shape[a] == 1 for a in axes):
        # The loops that finish a row in cache want a weight for each of its elements.
        shape = shape[: x.ndim - len(axes)] + x.shape[x.ndim - len(axes) :]
    operands, dtype = layer_operands(check, x, dict.fromkeys(weights) | given, shape, eps, dtype)
    where, names = check.where(where, x.shape), check.mesh_axes(axis_name)
    return _apply_rule(axes, names, where, *operands).astype(dtype)


def apply_groups(
    x: Any,
    num_groups: Any,
    weights: Any,
    channel_axis: Any,
    batch_dims: Any,
    eps: Any,
    dtype: Any,
    where: Any,
    axis_name: Any = None,
) -> Array:
    check = Checks("group_norm")
    x = check.real("x", x, dtype)
    axis = channel_axis_of(check, x, channel_axis)
    groups = check.count("num_groups", num_groups)
    batch_dims = check.count("batch_dims", batch_dims, least=0)
    if axis < batch_dims:
        raise check.value_error(
            f"`channel_axis` is axis {axis} of shape {x.shape}, which `batch_dims={batch_dims}` "
            f"makes a batch axis. Pass a later axis, or `batch_dims={axis}`."
        )
    if x.shape[axis] % groups != 0:
        raise check.value_error(
            f"`num_groups` is {groups}, which does not divide the {x.shape[axis]} channels on axis "
            f"{axis} of shape {x.shape}. Pass a divisor, or another `channel_axis`."
        )
    weights = channel_weights(check, x, axis, scale=weights[0], bias=weights[1])
    (eps, operand, *filled), dtype = layer_operands(check, x, weights, (x.shape[axis],), eps, dtype)

    grouped = _split(operand, axis, groups)
    others = [i for i in range(grouped.ndim) if i not in (axis, axis + 1)]
    filled = [jax.lax.expand_dims(_split(w, 0, groups), others) for w in filled]
    axes = tuple(i for i in range(batch_dims, grouped.ndim) if i != axis)
    if (mask := check.where(where, x.shape)) is not None:
        mask = jnp.expand_dims(mask, axis) if mask.shape[axis] == 1 else _split(mask, axis, groups)
    out = _apply_rule(axes, check.mesh_axes(axis_name), mask, eps, grouped, *filled)
    out = _reshaped(out, x.shape, axis, -1)
    return meshes.split_alike(out, leaders=(x, out)).astype(dtype)


def _split(x: Array, axis: int, groups: int) -> Array:
    """Makes two axes of one: the groups, and the channels of each."""
    if groups % meshes.shards_along(x, axis):  # No group may straddle two devices.
        x = meshes.unshard(x, axis)
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return _reshaped(x, shape, axis, 1)


def _reshaped(x: Array, shape: tuple[Any, ...], axis: int, added: int) -> Array:
    """Adds or removes a whole axis after `axis`. On an Explicit mesh, JAX will not always guess."""
    old, spec = jax.typeof(x).sharding, meshes.spec_of(x)
    spec = spec[: axis + 1] + (None,) * added + spec[axis + 1 + (added < 0) :]
    new = old.update(spec=old.spec.update(partitions=spec))
    return jax.lax.reshape(x, shape, out_sharding=new if old.mesh.explicit_axes else None)


def _apply_rule(
    axes: Axes, names: Names, where: Array | None, eps: Array, x: Array, *weights: Array
) -> Array:
    layer = Layer(axes, names, centred=len(weights) == 2, gives_statistics=False)
    return normalize(layer, eps, x, *weights, *jax.tree.leaves(where))[0]


def _weight(check: Checks, name: str, value: Any, shape: tuple[int, ...], axes: Axes) -> Array:
    value, own = check.real(name, value), tuple(shape[axis] for axis in axes)
    if value.shape == own or not value.ndim:
        missing = [i for i in range(len(shape)) if i not in axes or not value.ndim]
        return lax.expand_dims(value, missing)
    if value.ndim != len(shape) or any(
        n not in (1, full) for n, full in zip(value.shape, shape, strict=True)
    ):
        raise check.value_error(
            f"`{name}` of shape {value.shape} does not fit `x` of shape {shape}. Give it the shape "
            f"{own} of the normalised axes, or the rank of `x` and a shape that broadcasts to it."
        )
    return value
