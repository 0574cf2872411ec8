"""Scales arrays down to a bound on their norm.

On the CPU one native call gives the norm and the factors, which as a dozen scalar steps would cost
as much as the norm of a small array. Large arrays are scaled by XLA, which fuses that with what
follows it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes, kept_shape
from jaxnorms._common.norm import Norm
from jaxnorms._kernels.layout import native_view
from jaxnorms._kernels.norms import joint_norm, norm
from jaxnorms._kernels.primitive import Form, Site, define_shortcut, inline_jit

# Rows up to this long are scaled natively, while they are in cache. Writing out and reading back
# their factors would cost more than fusion saves. XLA is also slow to round to bfloat16.
_SHORT_ROW = 64
_SHORT_BFLOAT16_ROW = 4096

# So are arrays that hold up to this many values in all, and tiny ones among others. A kernel of
# XLA's for each would cost more to compile and to start.
_SMALL = 1 << 15
_TINY = 1 << 10

# A clip of this many values is too small to split over threads, so XLA would run a program's clips
# one after another. All but the first go to the thread pool instead.
_MIDDLE = range(3 << 14, 1 << 18)


def clip_arrays(xs: Sequence[Array], axes: Axes | None, bound: Array) -> tuple[list[Array], Norm]:
    """Clips the slices along `axes` of one array or, if that is None, all of `xs` together."""
    root, scale, *clipped = _kernel.bind(bound, *xs, axes=axes)
    return clipped, Norm(root, scale)


# Jitted so that the leaves of a tree that share a shape are traced once.
@inline_jit
def rescale(x: Array, a: Array, b: Array) -> Array:
    return floats.times(x, a, b).astype(x.dtype)


def _apply(x: Array, axes: Axes | None, a: Array, b: Array) -> Array:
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


def _composed(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    size = _norm(xs, axes)
    factors = size.clip_factors(bound)
    return [*size, *(_apply(x, axes, *factors) for x in xs)]


def _in_background(site: Site, values: int) -> bool:
    if values not in _MIDDLE:
        return False
    first = "middle clip" not in site.notes
    site.notes.add("middle clip")
    return not first


def _choose(site: Site, *, axes: Axes | None) -> Form:
    bound, *arrays = site.operands
    first, values = arrays[0], sum(x.size for x in arrays)
    reduced = tuple(range(first.ndim)) if axes is None else axes
    view = native_view(site, arrays, reduced, subtract=False)
    if view is None or any(floats.wide_dtype(x.dtype) != bound.dtype for x in arrays):
        return _composed
    part = jax.ShapeDtypeStruct(kept_shape(first.shape, reduced), bound.dtype)

    def short_rows(bound: Array, x: Array, *, axes: Axes | None) -> Sequence[Array]:
        return jax.ffi.ffi_call("jaxnorms_clip_rows", [part, part, first])(bound, x, **view)

    rows = view["leading"] > 0 and view["trailing"] == 0
    longest = _SHORT_BFLOAT16_ROW if first.dtype == jnp.bfloat16 else _SHORT_ROW
    if rows and first.size <= part.size * longest:
        return short_rows

    limit = _SMALL if values <= _SMALL else _TINY
    small = [i for i, x in enumerate(arrays) if part.size == 1 and x.size <= limit]
    call = jax.ffi.ffi_call("jaxnorms_clip_factors", [part] * 4 + [arrays[i] for i in small])
    plan = {
        "scaled": np.array(small, np.int64),
        "background": np.bool_(_in_background(site, values)),
    }

    def factors(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
        # Where the program computes a 16-bit array, XLA would also keep a float32 copy to scale.
        stored = [lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x for x in xs]
        root, scale, a, b, *scaled = call(bound, *stored, **view, **plan)
        done = dict(zip(small, scaled, strict=True))
        clipped = [done[i] if i in done else _apply(x, axes, a, b) for i, x in enumerate(stored)]
        return [root, scale, *clipped]

    return factors


_kernel = define_shortcut("clip", _composed, _choose, types=_types, reads_program=True)
