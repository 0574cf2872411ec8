"""Scales arrays down to a bound on their norm.

On the CPU one native call gives the norm and the factors, which as a dozen scalar steps would cost
as much as the norm of a small array. The scaling is left to XLA, to fuse with what follows it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._kernels import floats
from jaxnorms._kernels.layout import Axes, kept_shape, native_view
from jaxnorms._kernels.norms import joint_norm, norm
from jaxnorms._kernels.primitive import Form, Site, define_shortcut, inline_jit
from jaxnorms._kernels.scaled import Norm

# Rows up to this long are scaled natively, while they are in cache. Writing out and reading back
# their factors would cost more than fusion saves.
_SHORT_ROW = 256


def clip_arrays(xs: Sequence[Array], axes: Axes | None, bound: Array) -> tuple[list[Array], Norm]:
    """Clips the slices along `axes` of one array or, if that is None, all of `xs` together."""
    root, scale, *clipped = _kernel.bind(bound, *xs, axes=axes)
    return clipped, Norm(root, scale)


# Jitted so that the leaves of a tree that share a shape are traced once.
@inline_jit
def rescale(x: Array, a: Array, b: Array) -> Array:
    return floats.times(x, a, b).astype(x.dtype)


def _apply(xs: Sequence[Array], axes: Axes | None, a: Array, b: Array) -> list[Array]:
    if axes is None:
        return [rescale(x, a, b) for x in xs]
    # Even a factor of 1 flushes subnormals. Trees do without this care, to compile faster.
    a, b = lax.expand_dims(a, axes), lax.expand_dims(b, axes)
    return [jnp.where((a == 1) & (b == 1), x, rescale(x, a, b)) for x in xs]


def _norm(xs: Sequence[Array], axes: Axes | None) -> Norm:
    return joint_norm(xs) if axes is None else norm(xs[0], None, axes)


def _types(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    return [*_norm(xs, axes), *xs]


def _composed(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    size = _norm(xs, axes)
    return [*size, *_apply(xs, axes, *size.clip_factors(bound))]


def _choose(site: Site, *, axes: Axes | None) -> Form:
    bound, first, *rest = site.operands
    reduced = tuple(range(first.ndim)) if axes is None else axes
    view = native_view(site, [first, *rest], reduced, subtract=False)
    if view is None or any(floats.wide_dtype(x.dtype) != bound.dtype for x in (first, *rest)):
        return _composed
    part = jax.ShapeDtypeStruct(kept_shape(first.shape, reduced), bound.dtype)

    def short_rows(bound: Array, x: Array, *, axes: Axes | None) -> Sequence[Array]:
        results = part, part, jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.ffi.ffi_call("jaxnorms_clip_rows", results)(bound, x, **view)

    def factors(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
        # Where the program computes a 16-bit array, XLA would also keep a float32 copy to scale.
        stored = [lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x for x in xs]
        call = jax.ffi.ffi_call("jaxnorms_clip_factors", [part] * 4)
        root, scale, a, b = call(bound, *stored, **view)
        return [root, scale, *_apply(stored, axes, a, b)]

    rows = view["leading"] > 0 and view["trailing"] == 0 and first.dtype == bound.dtype
    return short_rows if rows and first.size <= part.size * _SHORT_ROW else factors


_kernel = define_shortcut("clip", _composed, _choose, types=_types)
