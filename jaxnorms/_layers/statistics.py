"""The moments that normalise each slice, at any magnitude, on each platform and across shards."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, sums, vmaps
from jaxnorms._core.axes import (
    Axes,
    float_length,
    is_static,
    kept_shape,
    reduced_type,
    slice_length,
)
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import (
    at_scale,
    choose_scale,
    power_of_two,
    scale_power,
    scaled_difference,
    squares_of,
    three_scales,
)
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.routes import Backend, Call, Route, on_accelerator
from jaxnorms._layers import channels
from jaxnorms._layers.channels import column_sums
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import columns as triton_columns

# A GPU finds the pivot of an image from one element in this many, which spares it a read.
GPU_SAMPLING = 64


class Moments(NamedTuple):
    """Arrays with the rank of `x`, which normalise it as `((x - pivot) * scale - mean) * inverse`.

    The pivot is near the slice's mean, and `mean` is what is left of that. So neither a large mean
    nor an outlier costs digits, and a constant slice gives exact zeros. The scale is a value of
    `choose_scale`. A layer that is not centred has no pivot and no mean.
    """

    scale: Array
    inverse: Array
    pivot: Array | None = None
    mean: Array | None = None

    def deviations(self, x: Array) -> Array:
        if self.pivot is None or self.mean is None:
            return floats.times(x, self.scale)
        return floats.pin(scaled_difference(x, self.pivot, self.scale)) - self.mean

    def reciprocal(self) -> tuple[Array, Array]:
        """Two factors of one over the deviation, which move what they multiply the same way."""
        half = scale_power(self.scale, 0.5)
        return self.inverse * half, half

    def over_variance(self, dout: Array) -> Array:
        """A cotangent over the variance plus `eps`."""
        return floats.masked(floats.times(dout, *self.reciprocal() * 2), dout)

    def normalize(self, x: Array) -> Array:
        return floats.times(self.deviations(x), self.inverse)

    def for_any_element(self) -> "Moments":
        """The same map, with a scale above 1 taken into `inverse` wherever that fits.

        An element that a mask left out may be far larger than those that chose the scale.
        """
        fits = (self.scale > 1) & (self.inverse < power_of_two(16, self.scale.dtype))
        ratio = jnp.where(fits, self.scale, 1)
        mean = None if self.mean is None else floats.times(self.mean, scale_power(ratio, -1))
        return Moments(
            jnp.where(fits, 1, self.scale), floats.times(self.inverse, ratio), self.pivot, mean
        )


# The moments, and the variance of the deviations, which are scaled.
Statistics = tuple[Moments, Array]


def mean_and_variance(statistics: Statistics) -> tuple[Array, Array]:
    """The mean and the variance of a centred slice, in the units of `x`."""
    (scale, _, pivot, mean), variance = statistics
    assert pivot is not None and mean is not None, "the slice is centred"
    unscale = scale_power(scale, -1)
    return pivot + floats.times(mean, unscale), floats.times(variance, unscale, unscale)


def average(x: Array, axes: Axes) -> Array:
    return sum_axis_by_axis(x, axes, keepdims=True) * inverse_length(x, axes)


def inverse_length(x: Array, axes: Axes) -> Array:
    return floats.inverse_or_zero(float_length(x, axes, floats.wide_dtype(x.dtype)))


def _from_largest(eps: Array, x: Array, *, axes: Axes, centred: bool) -> Statistics:
    """Chooses the scale before it sums, and so can be differentiated."""
    x = floats.widen(x)
    largest = lambda v: lax.stop_gradient(v).max(axes, keepdims=True, initial=-jnp.inf)
    pivot = largest(x) if centred else None
    # An estimate of the variance will do. It may be too large by the length of a slice.
    scale = scale_for(largest(jnp.square(x if pivot is None else x - pivot)), eps)
    mean = None
    if pivot is not None:
        pivot = _moved_pivot(pivot, average(scaled_difference(x, pivot, scale), axes), scale)
        mean = average(scaled_difference(x, pivot, scale), axes)
    deviations = Moments(scale, scale, pivot, mean).deviations(x)
    return with_inverse(average(jnp.square(floats.pin(deviations)), axes), eps, scale, pivot, mean)


def _in_float64(eps: Array, x: Array, *, axes: Axes, centred: bool) -> Statistics:
    """The form for XLA's CPU backend."""
    wide = x.astype(np.float64)
    if not centred:
        return rounded_to_float32(average(jnp.square(wide), axes), eps)
    first = _first_element(x, axes).astype(np.float64)
    from_first = average(wide - first, axes)
    variance = average(jnp.square(wide - first - from_first), axes)
    return rounded_to_float32(variance, eps, first, from_first)


def rounded_to_float32(variance: Array, eps: Array, *centre: Array) -> Statistics:
    """From a variance in float64, and for a centred slice a value and the mean's offset."""
    eps, pivot, mean = eps.astype(np.float64), None, None
    if centre:
        first, from_first = centre
        # The pin keeps XLA from cancelling the two conversions.
        pivot = floats.pin((first + _unless_tiny(from_first, np.float32)).astype(np.float32))
        mean = first - pivot.astype(np.float64) + from_first
    scale = scale_for(variance, eps, np.float32)
    inverse = inverse_root((variance + eps) * scale * scale)
    mean = None if mean is None else (mean * scale).astype(np.float32)
    moments = Moments(scale.astype(np.float32), inverse.astype(np.float32), pivot, mean)
    return lax.optimization_barrier(moments), (variance * scale * scale).astype(np.float32)


def _at_three_scales(eps: Array, x: Array, *, axes: Axes, centred: bool) -> Statistics:
    """The form for rows on a GPU or TPU, which takes each sum at all three scales in one read."""
    scales = three_scales(x.dtype)

    def averages(terms: list[Array]) -> list[Array]:
        totals = sums.sum_together(terms, axes)
        return [lax.expand_dims(total, axes) * inverse_length(x, axes) for total in totals]

    if not centred:
        return _at_best_scale(averages([squares_of([x], s) for s in scales]), eps)
    # The first read moves the pivot to the mean, and the second finds what that left over.
    deviations = lambda pivot: [floats.pin(scaled_difference(x, pivot, s)) for s in scales]
    first = _first_element(x, axes)
    pivot = _pivot_at_mean(first, *averages(deviations(first)[:2]))
    terms = deviations(pivot)
    found = averages(terms + [d * d for d in terms])
    return _at_best_scale(found[3:], eps, pivot, found[:3])


def _pixel_axes(x: Any, axes: Axes) -> Axes:
    """The axes that each channel is summed over. A group's channels are added up later."""
    return axes[:-1] if axes[-1] == x.ndim - 1 and x.ndim - 2 not in axes else axes


def _about_a_sample(
    totals: Callable[[Array, Array], list[Array]],
    eps: Array,
    x: Array,
    axes: Axes,
    centred: bool,
    devices: int,
) -> Statistics:
    """The form for images on a GPU or TPU, which finds the pivot from a sample of each slice.

    The mean of one element in `n` is within `sqrt(n)` deviations of the whole one, so the variance
    loses at most `log2(n + 1)` bits by it. `totals` maps an array and a pivot to each slice's
    sums of deviations at the three scales, followed by those of their squares.
    """

    def averages(x: Array, pivot: Array) -> list[Array]:
        return [total * inverse_length(x, axes) for total in totals(x, pivot)]

    sample = _sample_of(x, axes, devices)
    first = _first_element(sample, axes)
    if not centred:
        return _at_best_scale(averages(x, jnp.zeros_like(first))[3:], eps)
    pivot = _pivot_at_mean(first, *averages(sample, first)[:2])
    found = averages(x, pivot)
    return _at_best_scale(found[3:], eps, pivot, found[:3])


def _in_one_read(eps: Array, x: Array, *, axes: Axes, centred: bool, devices: int) -> Statistics:
    """The three scales lie along one more axis."""
    scales = jnp.stack(three_scales(x.dtype))

    def terms(x: Array, pivot: Array) -> list[Array]:
        own = lax.expand_dims(scales, range(x.ndim))
        deviations = floats.pin(scaled_difference(x[..., None], pivot[..., None], own))
        return [deviations, deviations * deviations]

    def totals(x: Array, pivot: Array) -> list[Array]:
        found = column_sums(terms, [x], [pivot], _pixel_axes(x, axes))
        return [v for both in found for v in jnp.unstack(both.sum(axes, keepdims=True), axis=-1)]

    return _about_a_sample(totals, eps, x, axes, centred, devices)


def _as_columns(x: Any, axes: Axes) -> tuple[int, int, int]:
    """The sizes before, among and after the pixels' axes."""
    pixels = _pixel_axes(x, axes)
    before, after = x.shape[: pixels[0]], x.shape[pixels[-1] + 1 :]
    return math.prod(before), slice_length(x, pixels), math.prod(after)


def _triton(eps: Array, x: Array, *, axes: Axes, centred: bool) -> Statistics:
    def totals(x: Array, pivot: Array) -> list[Array]:
        kept = kept_shape(x.shape, _pixel_axes(x, axes), keepdims=True)
        columns = x.reshape(_as_columns(x, axes))
        found = triton_columns.column_sums(columns, jnp.broadcast_to(pivot, kept))
        return [v.reshape(kept).sum(axes, keepdims=True) for v in jnp.unstack(found, axis=1)]

    return _about_a_sample(totals, eps, x, axes, centred, devices=1)


def _pivot_at_mean(first: Array, large: Array, middle: Array) -> Array:
    """From the mean of the differences from `first`, at the first two of the three scales."""
    fits, scales = jnp.isfinite(middle), three_scales(first.dtype)
    return _moved_pivot(
        first, jnp.where(fits, middle, large), jnp.where(fits, scales[1], scales[0])
    )


def _at_best_scale(
    squares: list[Array], eps: Array, pivot: Array | None = None, means: Sequence[Array] = ()
) -> Statistics:
    """From the means of the deviations and of their squares, at each of the three scales."""
    if means:
        squares = [jnp.maximum(v - m * m, 0) for v, m in zip(squares, means, strict=True)]
    scale = scale_for(squares[1], eps)
    mean = at_scale(scale, *means) if means else None
    return with_inverse(at_scale(scale, *squares), eps, scale, pivot, mean)


def across_shards(own: Statistics, eps: Array, axis_names: Names) -> Statistics:
    """Joins the statistics of shards of one size (Chan, Golub and LeVeque)."""
    moments, variance = own
    centre = jax.tree.leaves((moments.pivot, moments.mean))
    parts = jnp.stack([variance, moments.scale, *(centre or [jnp.zeros_like(variance)] * 2)])
    parts = parts[:, None]
    for name in axis_names:
        parts = lax.all_gather(parts, name, axis=1, tiled=True)
    variances, scales, pivots, means = parts

    rescaled = lambda x, scale: _rescaled(x, scales, scale)

    def offsets(pivot: Array, scale: Array) -> Array:
        return scaled_difference(pivots, pivot, scale) + rescaled(means, scale)

    def spreads(offsets: Array, scale: Array) -> Array:
        return rescaled(rescaled(variances, scale), scale) + jnp.square(floats.pin(offsets))

    # As in `_from_largest`, an estimate of the variance will do for choosing the scale.
    pivot, one = lax.stop_gradient(pivots[:1]), jnp.ones_like(scales[:1])
    estimate = lax.stop_gradient(spreads(offsets(pivot, one), one)).max(0, keepdims=True)
    scale = scale_for(estimate, eps)
    pivot = _moved_pivot(pivot, average(offsets(pivot, scale), (0,)), scale)
    mean = average(offsets(pivot, scale), (0,))
    variance = average(spreads(offsets(pivot, scale) - mean, scale), (0,))
    return with_inverse(variance[0], eps, scale[0], *((pivot[0], mean[0]) if centre else ()))


def _summed_over_shards(own: Statistics, eps: Array, names: Names) -> Statistics:
    """Joins the shards' statistics with two all-reduces, where `across_shards` would gather.

    The sums at the unused scales may be infinite, so this form must not be differentiated.
    The pivot is the first shard's, and so is within `sqrt(n)` deviations of the mean of `n` shards.
    """
    (own_scale, _, own_pivot, own_mean), variance = own
    scales = three_scales(variance.dtype)
    spreads = [_rescaled(_rescaled(variance, own_scale, s), own_scale, s) for s in scales]
    averages = lambda parts: lax.psum(
        [floats.pin(part) / lax.axis_size(names) for part in parts], names
    )
    if own_pivot is None or own_mean is None:
        return _at_best_scale(averages(spreads), eps)
    pivot = lax.psum(meshes.on_first_shard(own_pivot, names), names)
    offsets = [
        floats.pin(scaled_difference(own_pivot, pivot, s) + _rescaled(own_mean, own_scale, s))
        for s in scales
    ]
    found = averages(offsets + [v + d * d for v, d in zip(spreads, offsets, strict=True)])
    return _at_best_scale(found[3:], eps, pivot, found[:3])


def _rescaled(x: Array, old: Array, new: Array) -> Array:
    """The ratio of two scales may not fit the dtype, but its root does."""
    root = scale_power(new, 0.5) * scale_power(old, -0.5)
    return floats.times(x, root, root)


def _layout(arrays: Any, *, axes: Axes, centred: bool, **_: Any) -> partitioning.Layout:
    """The pixels, the batch or a row may be split. Split channels of a group are left to XLA."""

    def on_shards(splits: partitioning.Splits, kernel: Any, *shards: Array) -> list[Array]:
        results = kernel(*shards)
        if not (names := partitioning.names_along(splits, axes)):
            return results
        *moments, variance = results
        own = Moments(*moments), variance
        return jax.tree.leaves(_summed_over_shards(own, shards[0], names))

    last = arrays[1].ndim - 1
    layout = partitioning.by_axis(arrays)._replace(on_shards=on_shards)
    if axes == (last,):  # For a centred row that is split, XLA would take five all-reduces.
        return layout._replace(saves_traffic=centred)
    return layout._replace(whole={last} & {*axes})


def with_inverse(
    variance: Array, eps: Array, scale: Array, pivot: Array | None = None, mean: Array | None = None
) -> Statistics:
    inverse = inverse_root(variance + floats.times(eps, scale, scale))
    return Moments(scale, inverse, pivot, mean), variance


def _sample_of(x: Array, axes: Axes, devices: int) -> Array:
    """At least one in `GPU_SAMPLING` of each slice's elements, from as few places as can be.

    A mesh may split any axis, so each device's stretch of it gives the same share, and none moves.
    """
    sampling: float = GPU_SAMPLING
    for axis in sorted(axes, key=lambda axis: axis == 0):
        shape, stretches = x.shape, math.gcd(x.shape[axis], devices)
        length = shape[axis] // stretches
        kept = math.ceil(length / sampling)
        sampling *= kept / length
        x = x.reshape(*shape[:axis], stretches, length, *shape[axis + 1 :])
        x = lax.collapse(lax.slice_in_dim(x, 0, kept, axis=axis + 1), axis, axis + 2)
    return x


def scale_for(variance: Array, eps: Array, dtype: Any = None) -> Array:
    """A large `eps` alone needs no scale, which would flush small elements."""
    down = choose_scale(jnp.where(jnp.isnan(variance), jnp.inf, variance), dtype)
    return jnp.where(down < 1, down, jnp.maximum(choose_scale(variance + eps, dtype), 1))


def _first_element(x: Array, axes: Axes) -> Array:
    """A first pivot, which takes no pass over `x`. It is zero for an empty slice."""
    first = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
    return floats.widen(first).sum(axes, keepdims=True)


def _moved_pivot(pivot: Array, mean: Array, scale: Array) -> Array:
    """`pivot + mean / scale`, even where that step alone would overflow."""
    down, up = jnp.minimum(scale, 1), jnp.maximum(scale, 1)
    step = _unless_tiny(floats.times(mean, scale_power(up, -1)), pivot.dtype)
    return lax.stop_gradient(floats.times(floats.times(pivot, down) + step, scale_power(down, -1)))


def _unless_tiny(step: Array, dtype: Any) -> Array:
    """A pivot stays where it is if the differences from its new place could be subnormal."""
    info = jnp.finfo(dtype)
    return jnp.where(abs(step) < float(info.tiny) / float(info.eps), 0, step)


def inverse_root(squares: Array) -> Array:
    return jnp.where(squares == 0, 0, lax.rsqrt(jnp.where(squares == 0, 1, squares)))


def _native(eps: Array, x: Array, *, axes: Axes, centred: bool) -> Statistics:
    view: Any = channels.view_of(x.shape, axes)
    types = [view.block_sums(), *[reduced_type(x, axes, keepdims=True)] * (5 if centred else 3)]
    _, variance, *moments = channels.call("statistics", types, eps, x, view=view)
    return Moments(*moments), variance


def _fits_native(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> bool:
    return channels.has_native_channels(x, axes)


def _native_pays(call: Call, eps: Any, x: Any, **_: Any) -> bool:
    return cpu_costs.is_worth_scaling([x])


def _fits_float64(call: Call, eps: Any, x: Any, **_: Any) -> bool:
    return floats.below_float64(x) and is_static(x)


def _is_image(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> bool:
    return is_static(x) and x.size > 0 and axes not in ((), (x.ndim - 1,))


def _fits_triton(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> bool:
    """The pixels' axes must be adjacent."""
    if not (_is_image(call, eps, x, axes=axes, centred=centred) and triton_calls.takes(eps, x)):
        return False
    sizes = _as_columns(x, axes)
    return math.prod(sizes) == x.size and sizes[2] <= triton_columns.MOST_COLUMNS


def _triton_pays(call: Call, eps: Any, x: Any, *, axes: Axes, centred: bool) -> bool:
    _, rows, columns = _as_columns(x, axes)
    return rows >= triton_columns.FEWEST_ROWS and columns >= triton_columns.FEWEST_COLUMNS


statistics = Kernel(
    "statistics",
    _from_largest,
    batch=vmaps.as_more_slices_after_eps,
    is_saved=True,
    layout=_layout,
    routes=[
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("float64", _in_float64, Backend.CPU, _fits_float64),
        Route("triton", _triton, Backend.TRITON, _fits_triton, _triton_pays),
        Route("one_read", _in_one_read, can=_is_image, should=on_accelerator, takes=("devices",)),
        Route("three_scales", _at_three_scales, should=on_accelerator),
    ],
)
