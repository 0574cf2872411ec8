"""The rule that all clips share: scale some arrays down to a bound on their joint norm."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._kernels import floats, meshes, scaled
from jaxnorms._kernels.layout import Axes
from jaxnorms._kernels.norms import joint_norm, norm
from jaxnorms._kernels.scaled import Norm
from jaxnorms._kernels.sums import total
from jaxnorms._ops._rules import cotangent


class Scope(NamedTuple):
    """What one norm is taken over: slices along `axes` of one array, or all of several."""

    axes: Axes | None = None
    mesh_axes: tuple[Hashable, ...] = ()

    def norm(self, xs: Sequence[Array]) -> Norm:
        """The norm, in a shape that broadcasts against `xs`."""
        if self.axes is not None:
            return norm(xs[0], None, self.axes).expand(self.axes)
        if not self.mesh_axes:
            return joint_norm(xs)
        groups: dict[object, list[Array]] = {}
        for x in xs:
            groups.setdefault(meshes.varying_axes(x), []).append(x)
        return scaled.join([joint_norm(group) for group in groups.values()], self._add)

    def sum(self, xs: Sequence[Array]) -> Array:
        """The sum, in a shape that broadcasts against `xs`."""
        if self.axes is not None:
            return lax.expand_dims(total(xs[0], self.axes), self.axes)
        return self._add([total(x, tuple(range(x.ndim))) for x in xs])

    def _add(self, parts: list[Array]) -> Array:
        """Adds up across devices in one collective. Of a replicated part, one copy counts."""

        def once(part: Array) -> Array:
            for name in self.mesh_axes:
                if name not in meshes.varying_axes(part):
                    part = jnp.where(lax.axis_index(name) == 0, part, 0)
            return part

        first, *rest = map(once, parts)
        return lax.psum(sum(rest, first), self.mesh_axes)


def valid_bound(max_norm: Array) -> Array:
    """Turns a negative bound into NaN, so that it cannot flip signs."""
    return floats.nan_unless(max_norm >= 0, max_norm)


# Jitted so that the leaves of a tree that share a shape are traced once.
@functools.partial(jax.jit, inline=True)
def _shrink(x: Array, keep: Array, a: Array, b: Array) -> Array:
    return jnp.where(keep, x, floats.times(x, a, b).astype(x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def clip(scope: Scope, xs: list[Array], max_norm: Array) -> tuple[list[Array], Array]:
    """Returns the clipped arrays, and their norm before."""
    return _forward(scope, xs, max_norm)[0]


Saved = tuple[list[Array], Array, Norm]


def _forward(
    scope: Scope, xs: list[Array], max_norm: Array
) -> tuple[tuple[list[Array], Array], Saved]:
    size, bound = scope.norm(xs), valid_bound(max_norm)
    keep = size.at_most(bound)
    factors = size.ratio(bound, unless=keep)
    return ([_shrink(x, keep, *factors) for x in xs], size.value()), (xs, bound, size)


def _backward(
    scope: Scope, saved: Saved, cotangents: tuple[list[Array], Array]
) -> tuple[list[Array], Array]:
    (xs, bound, size), (douts, dnorm) = saved, cotangents
    keep = size.at_most(bound)
    factors = size.ratio(bound, unless=keep)
    # A clipped array is `max_norm * direction`. So the part of `dout` along the direction goes to
    # `max_norm`, and the rest goes to `x`, scaled as `x` was.
    directions = [size.direction(x) for x in xs]
    along = jnp.where(keep, 0, scope.sum(list(map(floats.real_product, directions, douts))))
    dxs = []
    for x, direction, dout in zip(xs, directions, douts, strict=True):
        across = floats.widen(dout, bound.dtype) - floats.times(direction.conj(), along)
        dx = floats.times(across, *factors) + floats.times(direction.conj(), dnorm)
        dxs.append(cotangent(dx, x))
    return dxs, total(along, tuple(range(along.ndim)))


clip.defvjp(_forward, _backward)
