"""The routes that suit XLA's GPU backend, which is slowed by each kernel and each byte moved."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes
from jaxnorms._kernels import clips, norms, projection
from jaxnorms._kernels.gpu import plan
from jaxnorms._kernels.sums import sum_together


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
    chosen = jnp.where(scale < 1, large, jnp.where(scale > 1, small, middle))
    return [chosen * floats.inverse_or_zero(root)]
