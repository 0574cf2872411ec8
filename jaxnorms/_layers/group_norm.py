"""Group normalisation, which is layer normalisation of an array whose channel axis is split."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._layers.arguments import channel_axis_of, channel_weights, layer_operands
from jaxnorms._layers.layer_norm import apply_rule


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
    out = apply_rule(axes, check.mesh_axes(axis_name), mask, eps, grouped, *filled)
    return meshes.placed_like(_reshaped(out, x.shape, axis, -1), x).astype(dtype)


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
