"""The rule that the clips of trees share: that of clip_by_norm.py, for several arrays together."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._clipping.backward_kernels import across_direction, dot_with_direction
from jaxnorms._clipping.rescale_kernel import clip_arrays, rescale, valid_bound
from jaxnorms._core import floats, meshes
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._core.stored import unfused
from jaxnorms._reductions.shards import Shards

Results = tuple[list[Array], Array]
Saved = tuple[list[Array], Array, Norm]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def clip_together(shards: Shards, xs: list[Array], max_norm: Array) -> Results:
    """Returns the clipped arrays, and their norm before clipping."""
    return _forward(shards, xs, max_norm)[0]


def _forward(shards: Shards, xs: list[Array], max_norm: Array) -> tuple[Results, Saved]:
    bound = valid_bound(max_norm)
    if shards.axis_names:  # A collective comes between the norm and the scaling.
        norm = shards.joint_norm(xs)
        factors = norm.clip_factors(bound)
        clipped = [rescale(x, *factors) for x in xs]
    else:
        clipped, norm = clip_arrays(xs, None, bound)
    return (clipped, norm.value()), (xs, bound, norm)


def clip_backward(
    shards: Shards, saved: Saved, cotangents: Results, counts: Array | None = None
) -> tuple[list[Array], Array]:
    """`counts` is False where only the norm was used. The arrays' cotangents are then ignored."""
    (xs, bound, norm), (douts, dnorm) = saved, cotangents
    used = lambda dout: dout if counts is None else jnp.where(counts, dout, 0)
    dot = used(joint_dot_with_direction(shards, xs, douts, norm))
    scalars = norm.at_most(bound), norm.clip_factors(bound), norm.inverse()
    unclipped, factors, inverse = unfused(scalars)

    def gradient(x: Array, dout: Array) -> Array:
        through_clip = floats.times(
            across_direction(x, used(dout), inverse, dot, unclipped), *factors
        )
        through_norm = floats.times(x.conj(), *inverse, dnorm)
        dx = floats.unless_masked(through_clip + through_norm, used(dout), dot, dnorm)
        return cotangent(dx, x)

    return list(map(gradient, xs, douts)), jnp.where(unclipped, 0, dot)


defvjp(clip_together, _forward, clip_backward)


def joint_dot_with_direction(
    shards: Shards, xs: Sequence[Array], douts: Sequence[Array], norm: Norm
) -> Array:
    """The inner product of `douts` and `xs / norm`."""
    parts = (
        dot_with_direction(*meshes.vary_together((x, dout, norm)), tuple(range(x.ndim)))
        for x, dout in zip(xs, douts, strict=True)
    )
    return shards.add([part.reshape(()) for part in parts])
