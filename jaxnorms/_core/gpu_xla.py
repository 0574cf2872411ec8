"""The routes that suit XLA's GPU backend, which is slowed by each kernel and each byte moved."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._clipping import backward_kernels as projection
from jaxnorms._clipping import rescale_kernel as clips
from jaxnorms._core import floats
from jaxnorms._core import gpu_plan as plan
from jaxnorms._core.axes import Axes
from jaxnorms._core.norm import scaled_difference
from jaxnorms._core.sums import sum_together
from jaxnorms._layers import layer_kernels as layers
from jaxnorms._reductions import mean_kernel as means
from jaxnorms._reductions import norm_kernel as norms


@norms.kernel.route("few_kernels")
def _norm_of_tree(*xs: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    """The norm of whole arrays, in about one kernel for each large one.

    A whole sum takes two or more kernels, but the sums of rows take one. These and the small arrays
    are joined and summed together. The barrier keeps XLA from splitting that sum up again.
    """
    small = [floats.widen(x).ravel() for x in xs if x.size <= plan.JOINED_VALUES]
    pieces = [x for x in xs if x.size > plan.JOINED_VALUES]
    if small:
        pieces.append(lax.optimization_barrier(jnp.concatenate(small)))

    def row_sums(x: Array) -> list[Array]:
        long = (i for i in range(x.ndim) if math.prod(x.shape[i:]) >= plan.SHORTEST_ROW)
        row = tuple(range(max(long, default=0), x.ndim))
        sums = sum_together([norms.squares([x], scale) for scale in norms.scales(x)], row)
        return [part.ravel() for part in sums]

    joined = [jnp.concatenate(parts) for parts in zip(*map(row_sums, pieces), strict=True)]
    return norms.pick(*sum_together(lax.optimization_barrier(joined), (0,)))


@clips.only_kernel.route("one_kernel")
def _scale_rows(threshold: Array, x: Array, *, axes: Axes, how: str) -> list[Array]:
    """Each reduction's result is broadcast straight back, as in a softmax, so XLA fuses them all.

    A row is first divided by the threshold or by a quarter of its maximum, whichever is larger. So
    its sum of squares fits, and is above 1 exactly if its norm is above the threshold.
    """
    wide, info = floats.pin(floats.widen(x)), jnp.finfo(threshold.dtype)
    quarter = jnp.clip(abs(wide).max(axes, keepdims=True) / 4, info.tiny, 1 / info.tiny)
    half = lax.rsqrt(jnp.maximum(quarter, threshold))
    scaled = floats.times(wide, half, half)

    def shortened(v: Array) -> Array:
        return v * lax.rsqrt(jnp.maximum(jnp.square(v).sum(axes, keepdims=True), 1))

    if how == "normalize":
        return [shortened(scaled).astype(x.dtype)]
    # A second use of the row's factor would split the kernel, so it is read off what it scaled.
    before = jnp.maximum(abs(scaled), 2.0**-40)
    after, half = (
        shortened(before),
        floats.pin(jnp.broadcast_to(half, x.shape)) * jnp.sqrt(threshold),
    )
    clipped = floats.times(wide, half, half, after / before).astype(x.dtype)
    return [jnp.where((after == before) | (threshold == jnp.inf), x, clipped)]


@projection.kernel.route("three_scales")
def _along(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    """These sums do not wait for the norm, so XLA can take them in the norm's own read."""
    terms = [floats.real_product(floats.pin(floats.times(x, s)), dout) for s in norms.scales(root)]
    large, middle, small = (lax.expand_dims(part, axes) for part in sum_together(terms, axes))
    return [norms.at_scale(scale, large, middle, small) * floats.inverse_or_zero(root)]


@means.weighted_kernel.route("one_read")
def _weighted_mean(x: Array, weights: Array, *, axes: Axes) -> list[Array]:
    """Sums the products at three scales and the weights at two, and then picks one of each.

    The exponents are for float32. Each factor takes half of a product's scale.
    """
    x, weights = map(floats.widen, jnp.broadcast_arrays(x, weights))
    x = jnp.where(weights == 0, 0, x)
    scaled = lambda v, exponent: floats.pin(floats.times(v, jnp.float32(2.0**exponent)))
    products = [scaled(x, exponent) * scaled(weights, exponent) for exponent in (-80, 0, 63)]
    large, plain, small, large_total, total = sum_together(
        [*products, scaled(weights, -80), weights], axes
    )
    # A sum that is small because large terms cancel overflows at the highest scale.
    too_large, too_small = ~jnp.isfinite(plain), (abs(plain) < 2.0**-68) & jnp.isfinite(small)
    whole = jnp.where(too_large, large, jnp.where(too_small, small, plain))
    exponent = jnp.where(too_large, 160, jnp.where(too_small, -126, 0))

    fits = jnp.isfinite(total)
    fraction, total_exponent = jnp.frexp(jnp.where(fits, total, large_total))
    total_exponent += jnp.where(fits, 0, 80)
    # The quotient is halved, since `fraction` can be as small as a half.
    mean = jnp.ldexp(whole / jnp.where(total == 0, 2, 2 * fraction), exponent - total_exponent + 1)
    unit_exponent = jnp.minimum(total_exponent, 126)
    count = jnp.ldexp(fraction, total_exponent - unit_exponent)
    return [mean, count, jnp.ldexp(jnp.ones_like(count), unit_exponent)]


@layers.forward_kernel.route("one_kernel")
def _layer(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    """As `_scale_rows`. `eps` is scaled with the row, and added to each of its squares."""
    v, info, root = floats.pin(floats.widen(x)), jnp.finfo(eps.dtype), jnp.sqrt(eps)
    average = lambda terms: terms.sum(axes, keepdims=True) * layers.share(x, axes)
    if len(weights) == 2:
        # A row of one sign is moved up to zero. No element grows by that, so none loses digits.
        v -= jnp.maximum(v.min(axes, keepdims=True), 0)
        v -= jnp.minimum(v.max(axes, keepdims=True), 0)
    half = lax.rsqrt(jnp.maximum(abs(v).max(axes, keepdims=True), jnp.maximum(root, info.tiny)))
    half = floats.pin(jnp.broadcast_to(floats.power_of_two_below(half), x.shape))
    v, root = floats.times(v, half, half), floats.times(half, root, half)
    if len(weights) == 2:
        v -= average(v)
        v -= average(v)  # the first mean's error, which matters where the maximum is far out
    before = jnp.maximum(jnp.sqrt(v * v + root * root), 2.0**-40)
    after = before * lax.rsqrt(average(before * before))
    return [layers.affine(v * (after / before), x, *weights)]


@layers.forward_kernel.route("three_scales")
@layers.forward_from
def _moments(x: Array, eps: Array, axes: Axes, centred: bool) -> layers.Moments:
    """Takes each sum at all three scales in one read, as a norm does."""
    scales, pivot = norms.scales(x), layers.first_element(x, axes) if centred else None

    def averages(terms: list[Array]) -> list[Array]:
        return [
            lax.expand_dims(part, axes) * layers.share(x, axes)
            for part in sum_together(terms, axes)
        ]

    if pivot is None:
        variances = averages([norms.squares([x], scale) for scale in scales])
    else:
        # The first read moves the pivot to the mean, and the second finds what that left over.
        large, middle = averages([floats.pin(scaled_difference(x, pivot, s)) for s in scales[:2]])
        fits = jnp.isfinite(middle)
        pivot = layers.moved_pivot(
            pivot, jnp.where(fits, middle, large), jnp.where(fits, scales[1], scales[0])
        )
        deviations = [floats.pin(scaled_difference(x, pivot, scale)) for scale in scales]
        found = averages(deviations + [d * d for d in deviations])
        residuals = found[:3]
        variances = [jnp.maximum(v - m * m, 0) for v, m in zip(found[3:], residuals, strict=True)]
    scale = layers.scale_for(variances[1], eps)
    squares = norms.at_scale(scale, *variances) + floats.times(eps, scale, scale)
    mean = None if pivot is None else norms.at_scale(scale, *residuals)
    return layers.Moments(scale, layers.inverse_root(squares), pivot, mean)


@layers.backward_kernel.route("three_scales")
def _rms_backward(
    x: Array, dout: Array, weights: Array, scale: Array, inverse: Array, *, axes: Axes, shared: Axes
) -> Sequence[Array]:
    """For a layer that is not centred, the row's sum need not wait for its moments."""
    (along,) = _along(x, floats.widen(dout) * weights, jnp.ones_like(scale), scale, axes=axes)
    along *= inverse * layers.share(x, axes)
    return layers.backward_kernel.reference(
        x, dout, weights, scale, inverse, axes=axes, shared=shared, along=along
    )
