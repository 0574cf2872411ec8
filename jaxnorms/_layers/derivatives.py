"""The gradient and the tangent of every layer.

    normalized = (x - mean) / sqrt(variance + eps)
    out = normalized * weight + bias
    dx = (g - mean(g) - normalized * mean(normalized * g)) / sqrt(variance + eps)
         + (dmean + 2 * dvariance * (x - mean)) / count,    where g = dout * weight

Each is a pass that sums and a pass that writes. Between the two, shards exchange their sums.
layer_kernels.py has routes that fuse the passes, for a layer with no mask and no named axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import scale_power
from jaxnorms._core.rules import cotangent
from jaxnorms._layers import channel_kernels
from jaxnorms._layers.statistics import Moments, inverse_length


class Population(NamedTuple):
    """The elements that one mean is over.

    Attributes:
        axes: Those of `x`.
        names: Named axes that it is also spread along.
        where: A mask, if only the elements that it picks count.
        share: With a mask, one over the number that it picks.
    """

    axes: Axes
    names: Names = ()
    where: Array | None = None
    share: Array | None = None

    def means(self, x: Array, totals: Sequence[Array]) -> list[Array]:
        """Turns the totals of each shard into means."""
        share = self.share
        if share is None:
            share = inverse_length(x, self.axes) / lax.axis_size(self.names)
        return [total * share for total in lax.psum(totals, self.names)]


def gradients(
    x: Array,
    dout: Array,
    moments: Moments,
    weight: Array,
    population: Population,
    pixels: Axes,
    dstatistics: Sequence[Array] = (),
    dot: Array | None = None,
) -> list[Array]:
    """The gradient of `x`, a `dot` for that of `eps`, and the terms of the weights' gradients.

    Args:
        x: The layer's input.
        dout: The cotangent of its result.
        moments: What normalised `x`.
        weight: The scale.
        population: What the moments were taken over.
        pixels: Axes of the population along which the weights are broadcast. The terms of their
            gradients are summed over these first, and those sums also give the means.
        dstatistics: The cotangents of the mean and the variance, if those were results.
        dot: Each slice's sum of `normalized * dout * weight`, if the caller has it.
    """
    parts = channel_kernels.gradient_sums(x, dout, moments, axes=pixels)
    if pixels:
        weighted = [floats.masked(weight, part) * part for part in parts]
    else:
        # These products share no step with `parts`, which XLA would then materialise.
        weight = floats.masked(weight, dout)
        scaled = weight * floats.widen(dout)
        weighted = [floats.masked(moments.normalize(x), dout) * scaled, scaled]
    dot = cotangent(weighted[0], moments.scale) if dot is None else dot
    if moments.mean is None:
        parts, common = parts[:1], jnp.zeros_like(dot)
    else:
        common = cotangent(weighted[1], moments.scale)
    totals = [dot, common, *meshes.on_first_shard(dstatistics, population.names)]
    along, common, *dstatistics = population.means(x, totals)
    terms = channel_kernels.Gradient(weight, along, common)
    if dstatistics:
        dmean, dvariance = dstatistics
        slope = floats.times(2 * dvariance, scale_power(moments.scale, -1))
        terms = terms._replace(slope=slope, shift=dmean)
    dx = channel_kernels.gradient(x, dout, moments, terms)
    if population.where is not None:  # The other elements do not move the statistics.
        direct = floats.times(floats.widen(dout) * weight, *moments.reciprocal())
        dx = jnp.where(population.where, dx, floats.masked(direct, dout).astype(dx.dtype))
    # The fused routes have `dot` as a mean over the slice, so that is how every caller gets it.
    return [dx, dot * inverse_length(x, population.axes), *parts]


def tangents(
    x: Array, dx: Array, moments: Moments, weight: Array, population: Population
) -> list[Array]:
    """The tangents of the result, the mean and the variance, given the tangent `dx`."""
    counted = dx if population.where is None else jnp.where(population.where, dx, 0)
    totals = channel_kernels.gradient_sums(x, counted, moments, axes=population.axes)
    along, dmean = population.means(x, totals)
    # The derivative of `normalized` is symmetric, so the pass that writes a gradient serves here.
    common = jnp.zeros_like(dmean) if moments.mean is None else dmean
    terms = channel_kernels.Gradient(weight, along * weight, common * weight)
    dout = channel_kernels.gradient(x, dx, moments, terms)
    unscale = scale_power(moments.scale, -1)
    return [dout, dmean, floats.times(2 * along, floats.inverse_or_zero(moments.inverse), unscale)]
