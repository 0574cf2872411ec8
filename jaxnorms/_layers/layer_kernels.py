"""The forward and backward rules of RMS and layer normalisation, at any magnitude.

`weights` is a scale, or for a centred layer a scale and a bias. They are wide, have one shape, and
broadcast against `x`, whose rank they have.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import choose_scale, scale_to_the, scaled_difference
from jaxnorms._core.sums import sum_axis_by_axis


class Moments(NamedTuple):
    """What normalises each slice, with the rank of `x`: `((x - pivot) * scale - mean) * inverse`.

    The pivot is near the slice's mean, and `mean` is what is left of that. So neither a large mean
    nor an outlier costs digits, and a constant slice gives exact zeros. The scale is a value of
    `choose_scale`. A layer that is not centred has no pivot and no mean.
    """

    scale: Array
    inverse: Array
    pivot: Array | None = None
    mean: Array | None = None

    def parts(self) -> list[Array]:
        return [part for part in self if part is not None]

    def deviations(self, x: Array) -> Array:
        if self.pivot is None or self.mean is None:
            return floats.times(x, self.scale)
        return floats.pin(scaled_difference(x, self.pivot, self.scale)) - self.mean

    def reciprocal(self) -> tuple[Array, Array]:
        """Two factors of one over the deviation, which move what they multiply the same way."""
        half = scale_to_the(self.scale, 0.5)
        return self.inverse * half, half

    def normalised(self, x: Array) -> Array:
        return floats.times(self.deviations(x), self.inverse)


def forward(x: Array, eps: Array, weights: Sequence[Array], axes: Axes) -> tuple[Array, Moments]:
    out, *moments = forward_kernel.bind(eps, x, *weights, axes=axes, saved=True)
    return out, Moments(*moments)


def forward_only(x: Array, eps: Array, weights: Sequence[Array], axes: Axes) -> Array:
    """Without the moments, a GPU reads `x` once."""
    return forward_kernel.bind(eps, x, *weights, axes=axes, saved=False)[0]


def backward(
    x: Array, dout: Array, scale: Array, moments: Moments, axes: Axes
) -> tuple[Array, Array, list[Array]]:
    """The gradient of `x`, each slice's mean of `normalised * dout * scale`, and the weights'."""
    shared = tuple(i for i in range(x.ndim) if scale.shape[i] != x.shape[i])
    dx, along, *dweights = backward_kernel.bind(
        x, dout, scale, *moments.parts(), axes=axes, shared=shared
    )
    return dx, along, dweights


def average(x: Array, axes: Axes) -> Array:
    return lax.expand_dims(sum_axis_by_axis(x, axes), axes) * share(x, axes)


def share(x: Array, axes: Axes) -> Array:
    """One over the length of a slice."""
    count = math.prod(x.shape[axis] for axis in axes)
    return floats.inverse_or_zero(
        jnp.asarray(float(count) if type(count) is int else count, floats.wide_dtype(x.dtype))
    )


def scale_for(variance: Array, eps: Array, dtype: Any = None) -> Array:
    """A large `eps` alone needs no scale, which would flush small elements."""
    down = choose_scale(jnp.where(jnp.isnan(variance), jnp.inf, variance), dtype)
    return jnp.where(down < 1, down, jnp.maximum(choose_scale(variance + eps, dtype), 1))


def first_element(x: Array, axes: Axes) -> Array:
    """A first pivot, which takes no pass over `x`."""
    first = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
    return floats.widen(first).sum(axes, keepdims=True)  # zero for an empty slice


def moved_pivot(pivot: Array, mean: Array, scale: Array) -> Array:
    """`pivot + mean / scale`, even where that step alone would overflow."""
    down, up = jnp.minimum(scale, 1), jnp.maximum(scale, 1)
    step = floats.times(mean, scale_to_the(up, -1))
    step = jnp.where(abs(step) < least_step(step.dtype), 0, step)
    return lax.stop_gradient(floats.times(floats.times(pivot, down) + step, scale_to_the(down, -1)))


def least_step(dtype: Any) -> float:
    """A pivot moves no less than this, or the differences from it could be subnormal."""
    info = jnp.finfo(dtype)
    return float(info.tiny) / float(info.eps)


def inverse_root(squares: Array) -> Array:
    return jnp.where(squares == 0, 0, lax.rsqrt(jnp.where(squares == 0, 1, squares)))


def _moments(x: Array, eps: Array, axes: Axes, centred: bool) -> Moments:
    x = floats.widen(x)
    largest = lambda v: lax.stop_gradient(v).max(axes, keepdims=True, initial=-jnp.inf)
    pivot = largest(x) if centred else None
    # An estimate of the variance will do. It may be too large by the length of a slice.
    scale = scale_for(largest(jnp.square(x if pivot is None else x - pivot)), eps)
    mean = None
    if pivot is not None:
        pivot = moved_pivot(pivot, average(scaled_difference(x, pivot, scale), axes), scale)
        mean = average(scaled_difference(x, pivot, scale), axes)
    moments = Moments(scale, scale, pivot, mean)
    variance = average(jnp.square(floats.pin(moments.deviations(x))), axes)
    return moments._replace(inverse=inverse_root(variance + floats.times(eps, scale, scale)))


def affine(normalised: Array, x: Array, scale: Array, bias: Array | None = None) -> Array:
    out = floats.times(normalised, scale)
    return (out if bias is None else out + bias).astype(x.dtype)


def forward_from(find: Callable[[Array, Array, Axes, bool], Moments]) -> Callable[..., list[Array]]:
    """Makes a route of a way to find the moments."""

    def route(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
        moments = find(x, eps, axes, len(weights) == 2)
        return [affine(moments.normalised(x), x, *weights), *moments.parts() * saved]

    return route


def _backward(
    x: Array,
    dout: Array,
    scale: Array,
    *parts: Array,
    axes: Axes,
    shared: Axes,
    along: Array | None = None,
) -> list[Array]:
    moments, dout = Moments(*parts), floats.widen(dout)
    out, g = moments.normalised(x), dout * scale
    along = average(out * g, axes) if along is None else along
    across = g - out * along - (0 if moments.mean is None else average(g, axes))
    terms = [dout * out] if moments.mean is None else [dout * out, dout]
    dweights = [lax.expand_dims(sum_axis_by_axis(term, shared), shared) for term in terms]
    return [floats.times(across, *moments.reciprocal()).astype(x.dtype), along, *dweights]


def batch_slices(
    args: Sequence[Array], dims: BatchAxes, axes: Axes, full: int
) -> tuple[list[Array], Axes]:
    """Gives every argument a leading axis. Only the first `full` are broadcast along it."""
    front = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    args, axes, _ = batch_in_place(front, [None if d is None else 0 for d in dims], axes)
    lead = next(x for x, d in zip(args, dims, strict=True) if d is not None)
    return [meshes.spread_like(x, lead) if i < full else x for i, x in enumerate(args)], axes


def fold_forward(
    bind: Callable[..., list[Array]], args: Sequence[Array], dims: BatchAxes, axes: Axes
) -> tuple[list[Array], list[int]] | None:
    """Takes the batch for more slices, unless each member has its own `eps`."""
    if dims[0] is not None:
        return None
    full = 1 if all(d is None for d in dims[2:]) else len(args)
    arrays, axes = batch_slices(args[1:], dims[1:], axes, full)
    results = bind(args[0], *arrays, axes=axes)
    return results, [0] * len(results)


def _batch_forward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, saved: bool) -> Any:
    return fold_forward(functools.partial(forward_kernel.bind, saved=saved), args, dims, axes)


def _batch_backward(args: Sequence[Array], dims: BatchAxes, *, axes: Axes, shared: Axes) -> Any:
    """Each member of the batch gets its own gradients for the weights, even for shared ones."""
    order = [0, 1, *range(3, len(args)), 2]
    moved, axes = batch_slices(
        [args[i] for i in order], [dims[i] for i in order], axes, len(args) - 1
    )
    operands = [moved[order.index(i)] for i in range(len(args))]
    results = backward_kernel.bind(*operands, axes=axes, shared=tuple(axis + 1 for axis in shared))
    return results, [0] * len(results)


forward_kernel = Kernel("layer", forward_from(_moments), batch=_batch_forward)
backward_kernel = Kernel("layer_backward", _backward, batch=_batch_backward, linear=True)
