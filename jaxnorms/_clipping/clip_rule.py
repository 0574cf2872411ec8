"""The rule that all clips share: scale some arrays down to a bound on their joint norm."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._clipping import backward_kernels as projection
from jaxnorms._clipping.rescale_kernel import apply_factors, clip_arrays, rescale, scaled_only
from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import Axes
from jaxnorms._core.norm import Norm, join
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._core.sums import total
from jaxnorms._private import clipped_sum_kernel as examples
from jaxnorms._reductions.norm_kernel import joint_norm, norm


class Scope(NamedTuple):
    """What one norm is taken over: slices along `axes` of one array, or all of several."""

    axes: Axes | None = None
    mesh_axes: tuple[Hashable, ...] = ()

    def clip(self, xs: Sequence[Array], bound: Array) -> tuple[list[Array], Norm]:
        """The clipped arrays, and their norm in a shape that broadcasts against them."""
        if self.mesh_axes:
            size = self.joint_norm(xs)
            factors = size.clip_factors(bound)
            return [rescale(x, *factors) for x in xs], size
        if self.axes is not None and bound.ndim:
            size = norm(xs[0], None, self.axes)
            factors = size.clip_factors(lax.squeeze(bound, self.axes))
            return [apply_factors(xs[0], self.axes, *factors)], size.expand(self.axes)
        clipped, size = clip_arrays(xs, self.axes, bound)
        return clipped, size.expand(self.axes or ())

    def joint_norm(self, xs: Sequence[Array], leading: int = 0) -> Norm:
        if not self.mesh_axes:
            return joint_norm(xs, leading)
        groups: dict[object, list[Array]] = {}
        for x in xs:
            groups.setdefault(meshes.varying_axes(x), []).append(x)
        return join([joint_norm(group, leading) for group in groups.values()], self.add)

    def sum_clipped(
        self, xs: Sequence[Array], others: Sequence[Array], bound: Array, mask: Array
    ) -> tuple[list[Array], Norm]:
        """The wide sums of the clipped examples of `xs`, and their norms, with `others` in them."""
        if not self.mesh_axes:
            return examples.sum_clipped(xs, others, bound, mask)
        size = self.joint_norm([*xs, *others], leading=1)
        weights = examples.clip_weights(size, bound, mask)
        return [examples.sum_weighted(x, *weights) for x in xs], size

    def along(self, xs: Sequence[Array], douts: Sequence[Array], size: Norm) -> Array:
        """The inner product of `douts` and `xs / size`."""
        parts = (
            projection.along(*meshes.vary_together((x, dout, size)), tuple(range(x.ndim)))
            for x, dout in zip(xs, douts, strict=True)
        )
        return self.add([part.reshape(()) for part in parts])

    def add(self, parts: list[Array]) -> Array:
        """Adds up across devices in one collective."""
        first, *rest = map(self.once, parts)
        return lax.psum(sum(rest, first), self.mesh_axes)

    def once(self, part: Array) -> Array:
        """Zeroes all copies of a replicated `part` but one."""
        for name in self.mesh_axes:
            if name not in meshes.varying_axes(part):
                part = jnp.where(lax.axis_index(name) == 0, part, 0)
        return part


def valid_bound(max_norm: Array) -> Array:
    """Turns a negative bound into NaN, so that it cannot flip signs."""
    if max_norm.ndim:
        return max_norm + lax.stop_gradient(jnp.sqrt(jnp.minimum(max_norm, 0)))
    return floats.nan_unless(max_norm >= 0, max_norm)


Results = tuple[list[Array], Any]
Saved = tuple[list[Array], Array, Norm]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def clip(scope: Scope, xs: list[Array], max_norm: Array) -> Results:
    """Returns the clipped arrays and, unless slices were clipped, their norm before.

    For slices, `max_norm` may have the rank of the array and hold a bound for each.
    """
    if scope.axes is not None and not max_norm.ndim:
        return [scaled_only("clip", xs[0], scope.axes, valid_bound(max_norm))], None
    return _forward(scope, xs, max_norm)[0]


def _forward(scope: Scope, xs: list[Array], max_norm: Array) -> tuple[Results, Saved]:
    bound = valid_bound(max_norm)
    clipped, size = scope.clip(xs, bound)
    return (clipped, size.value() if scope.axes is None else None), (xs, bound, size)


def clip_backward(
    scope: Scope, saved: Saved, cotangents: Results, counts: Array | None = None
) -> tuple[list[Array], Array]:
    """Unless `counts`, the clipped arrays were not used."""
    used = lambda v: v if counts is None else jnp.where(counts, v, 0)
    (xs, bound, size), (douts, dnorm) = saved, cotangents
    keep, factors = size.at_most(bound), size.clip_factors(bound)
    # A clipped array is `max_norm * direction`. So the part of `dout` along the direction goes to
    # `max_norm`, and the rest goes to `x`, scaled as `x` was.
    if scope.axes is not None:
        dx, along = projection.across(xs[0], douts[0], size, keep, factors, scope.axes)
        dxs = [dx]
    else:
        along = used(scope.along(xs, douts, size))
        # XLA would work these out again for each element.
        keep, factors, inverse = lax.optimization_barrier((keep, factors, size.inverse()))
        dxs = [
            floats.times(projection.remainder(x, used(dout), inverse, along, keep), *factors)
            + floats.times(x.conj(), *inverse, dnorm)
            for x, dout in zip(xs, douts, strict=True)
        ]
    dbound = jnp.where(keep, 0, along)
    dbound = cotangent(dbound, bound) if bound.ndim else total(dbound, tuple(range(along.ndim)))
    return list(map(cotangent, dxs, xs)), dbound


defvjp(clip, _forward, clip_backward)
