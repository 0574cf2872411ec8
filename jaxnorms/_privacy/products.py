"""Recognises the equations that make a weight's gradient, and gives their results as factors."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._core.jaxprs import bind
from jaxnorms._privacy.factors import Outer, Rows, pays, rows, tidy, whole
from jaxnorms._privacy.few_at_a_time import few_at_a_time
from jaxnorms._privacy.isolation import convolve_apart
from jaxnorms._rows.row_sums import row_terms
from jaxnorms._sparse.probes import signed, window_rows

# Patches hold the input once for each tap of the kernel, and take one slice in the program for each
# tap along each axis. This bounds both.
MOST_TAPS = 64


def of_dot(eqn: Any, lhs: Array, rhs: Array) -> Outer | None:
    summed, groups = eqn.params["dimension_numbers"]

    def factor(side: int, x: Array) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *groups[side])]
        parts = groups[side], summed[side], free
        moved = x.transpose([axis for part in parts for axis in part])
        return moved.reshape([math.prod(x.shape[axis] for axis in part) for part in parts])

    a, b = factor(0, whole(lhs)), factor(1, whole(rhs))
    term = Outer(a, b, tidy([("g", len(a)), ("i", a.shape[2]), ("j", b.shape[2])]))
    return term if term.pays else None


def convolve(eqn: Any, operands: Sequence[Array]) -> list[Array]:
    """Any other convolution of the model. On a CPU, its operands get their channels last.

    XLA moves them there itself, but not inside a loop, such as that over microbatches. It then
    takes a naive kernel, which makes the whole gradient up to nine times slower.
    """
    lhs_axes, rhs_axes, out_axes = numbers = eqn.params["dimension_numbers"]
    *spatial, last = range(1, len(lhs_axes))
    image, kernel = (0, last, *spatial), (last, last - 1, *range(last - 1))
    usual = lax.ConvDimensionNumbers(image, kernel, image)
    if numbers == usual or eqn.params["out_sharding"] is not None:
        return bind(eqn, operands)

    def channels_last(lhs: Array, rhs: Array) -> list[Array]:
        moved = jnp.moveaxis(lhs, lhs_axes, image), jnp.moveaxis(rhs, rhs_axes, kernel)
        (out,) = bind(eqn.replace(params=eqn.params | {"dimension_numbers": usual}), moved)
        return [jnp.moveaxis(out, image, out_axes)]

    return lax.platform_dependent(*operands, cpu=channels_last, default=lambda *xs: bind(eqn, xs))


def of_convolution(eqn: Any, lhs: Array, rhs: Array) -> Outer | Array | None:
    """A kernel's gradient is a convolution too, whose window is the cotangent of the output.

    That is a product of the input's patches with the cotangent. Where its factors do not pay, a CPU
    still multiplies it out as such, since under `vmap` the convolution would be far slower there.
    An accelerator convolves, since it would hold the patches of all examples at once.
    """
    params, out = eqn.params, eqn.outvars[0].aval
    groups, out_axes = params["batch_group_count"], params["dimension_numbers"].out_spec
    outputs, taps = out.shape[out_axes[1]], [out.shape[axis] for axis in out_axes[2:]]
    positions, patch = rhs.size // outputs, out.size // outputs
    if params["feature_group_count"] > 1 or sum(taps) > MOST_TAPS:
        return None
    patch_values = positions * patch * groups
    # The patches of a wide kernel with few outputs can outweigh the gradient itself.
    if pays(positions, patch, outputs // groups) and patch_values <= 2 * (out.size + lhs.size):
        return _patches_by_cotangent(eqn, lhs, rhs)
    if math.prod(taps) > MOST_TAPS:
        return None

    def by_patches(*operands: Array) -> Array:
        multiply = lambda *xs: _patches_by_cotangent(eqn, *xs).dense(out.shape)
        gradient = few_at_a_time(multiply, 2 * patch_values, *map(whole, operands))
        return meshes.typed_like(gradient.astype(out.dtype), out)

    apart = lambda *operands: convolve_apart(eqn, operands)[0]
    return lax.platform_dependent(lhs, rhs, cpu=by_patches, default=apart)


def _patches_by_cotangent(eqn: Any, lhs: Array, rhs: Array) -> Any:
    params = eqn.params
    lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
    inputs, outputs, *taps = shape = [eqn.outvars[0].aval.shape[axis] for axis in out_axes]
    groups = params["batch_group_count"]
    images, window = rhs.shape[rhs_axes[1]], [rhs.shape[axis] for axis in rhs_axes[2:]]
    positions, patch = images * math.prod(window), math.prod(taps) * inputs

    # With the channels last, each slice is of long runs.
    x = whole(lhs).transpose(*lhs_axes[1:], lhs_axes[0])
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((*edge, apart - 1) for edge, apart in edges), (0, 0, 0)]
    x = lax.pad(x, np.zeros((), x.dtype), padding)
    steps = zip(taps, window, params["window_strides"], params["rhs_dilation"], strict=True)
    for axis, (count, size, stride, apart) in enumerate(steps, start=1):
        starts = range(0, count * stride, stride)
        slices = [lax.slice_in_dim(x, s, s + (size - 1) * apart + 1, apart, axis) for s in starts]
        x = jnp.stack(slices, -2)
    # On an Explicit mesh, JAX refuses a reshape that both joins and splits axes.
    a = jnp.moveaxis(x.ravel().reshape(positions, math.prod(taps), groups, inputs), 2, 0)
    b = whole(rhs).transpose(*rhs_axes[1:], rhs_axes[0]).ravel().reshape(positions, groups, -1)

    pattern = tidy([("i", patch), ("g", groups), ("j", outputs // groups)])
    term = Outer(a.reshape(groups, positions, patch), b.swapaxes(0, 1), pattern)
    order = [*out_axes[2:], *out_axes[:2]]
    return term.transposed((*shape[2:], *shape[:2]), [order.index(k) for k in range(len(order))])


def of_scatter(eqn: Any, indices: Array, updates: Array) -> Rows | None:
    """What a `scatter-add` adds, if that is whole slices along the first axis or the last."""
    numbers, shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    within = numbers.update_window_dims
    sizes = iter(updates.shape[axis] for axis in within)
    window = [1 if k in numbers.inserted_window_dims else next(sizes, 0) for k in range(len(shape))]
    flipped = window != [1, *shape[1:]]
    if numbers.operand_batching_dims or (flipped and window != [*shape[:-1], 1]):
        return None
    height = shape[-1 if flipped else 0]
    axes = [len(shape) - 1 - k if flipped else k for k in numbers.scatter_dims_to_operand_dims]
    ids = window_rows(height, whole(indices), axes, eqn.params["mode"])
    if ids is None:
        return None
    values = jnp.moveaxis(whole(updates), within, range(-len(within), 0))
    return rows(ids.ravel(), values.reshape(ids.size, math.prod(window)), height, flipped)


def of_pad(eqn: Any, block: Array) -> Rows | None:
    """A block that is padded with rows of zeros."""
    (low, high, between), *others = eqn.params["padding_config"]
    fits = min(low, high) >= 0 and not any(map(any, others))
    return _block(eqn, block, low, between + 1) if fits else None


def of_update(eqn: Any, block: Array, start: Array) -> Rows | None:
    """A block that is written into zeros."""
    last = eqn.outvars[0].aval.shape[0] - len(block)
    return _block(eqn, block, jnp.clip(signed(start), 0, last), 1)


def _block(eqn: Any, block: Array, start: Any, apart: int) -> Rows | None:
    height, *row = eqn.outvars[0].aval.shape
    if list(block.shape[1:]) != row:
        return None
    ids = jnp.asarray(start, int) + apart * jnp.arange(len(block))
    return rows(ids, whole(block).reshape(len(block), math.prod(row)), height)


def of_bags(
    shape: tuple[int, ...], ids: Array, values: Array, weights: Array | None = None
) -> Rows:
    """The gradient of bags, or with no weights that of a lookup."""
    values = whole(values) if weights is None else row_terms(whole(values), whole(weights))
    added = values.reshape(ids.size, math.prod(shape[1:]))
    return rows(whole(ids).ravel(), added, shape[0])
