"""Scales arrays by their norm: down to a bound on it, or to unit length."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._reductions.norm_kernel import joint_norm, norm


def clip_arrays(xs: Sequence[Array], axes: Axes | None, bound: Array) -> tuple[list[Array], Norm]:
    """Clips the slices along `axes` of one array or, if that is None, all of `xs` together."""
    root, scale, *clipped = clip_kernel.bind(bound, *xs, axes=axes)
    return clipped, Norm(root, scale)


def normalize(x: Array, axes: Axes, eps: Array) -> tuple[Array, Norm]:
    """`x / max(norm, eps)`, which is zero where both are, and the norm."""
    root, scale, out = normalize_kernel.bind(eps, x, axes=axes)
    return out, Norm(root, scale)


def scaled_only(how: str, x: Array, axes: Axes, threshold: Array) -> Array:
    """The array that `clip_arrays` or `normalize` gives. Without the norm, a GPU reads `x` once."""
    return only_kernel.bind(threshold, x, axes=axes, how=how)[0]


# Jitted so that the leaves of a tree that share a shape are traced once.
@inline_jit
def rescale(x: Array, a: Array, b: Array) -> Array:
    return floats.times(x, a, b).astype(x.dtype)


def apply_factors(x: Array, axes: Axes | None, a: Array, b: Array) -> Array:
    if axes is None:
        return rescale(x, a, b)
    # Even a factor of 1 flushes subnormals. Trees do without this care, to compile faster.
    a, b = lax.expand_dims(a, axes), lax.expand_dims(b, axes)
    return jnp.where((a == 1) & (b == 1), x, rescale(x, a, b))


def _norm(xs: Sequence[Array], axes: Axes | None) -> Norm:
    return joint_norm(xs) if axes is None else norm(xs[0], None, axes)


def _types(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    return [*_norm(list(distinct.values()), axes), *xs]


def _clip(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    size = _norm(xs, axes)
    factors = size.clip_factors(bound)
    return [*size, *(apply_factors(x, axes, *factors) for x in xs)]


def _normalize(eps: Array, x: Array, *, axes: Axes) -> list[Array]:
    size = norm(x, None, axes)
    return [*size, size.at_least(eps).expand(axes).direction(x).astype(x.dtype)]


def _only(threshold: Array, x: Array, *, axes: Axes, how: str) -> list[Array]:
    return (clip_kernel if how == "clip" else normalize_kernel).bind(threshold, x, axes=axes)[2:]


def _define(name: str, reference: Any, types: Any = _types) -> Kernel:
    def batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes | None, **params: Any) -> Any:
        if axes is None or dims[0] is not None:
            return None
        (x,), axes, dim = batch_in_place(args[1:], dims[1:], axes)  # more slices for one threshold
        results = kernel.bind(args[0], x, axes=axes, **params)
        return results, [dim] * (len(results) - 1) + [dims[1]]

    kernel = Kernel(name, reference, types, batch)
    return kernel


clip_kernel = _define("clip", _clip)
normalize_kernel = _define("normalize", _normalize)
only_kernel = _define("scaled_only", _only, types=lambda _, x, **params: [x])
