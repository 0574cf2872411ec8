"""The sum over examples, each first scaled down to a bound on its norm over several arrays."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.norm import Norm
from jaxnorms._kernels.norms import joint_norm
from jaxnorms._kernels.primitive import Form, Site, define_shortcut, native_dtypes

# With fewer examples than this, the native kernel has work for one thread only.
_MIN_NATIVE_EXAMPLES = 16

_PIECES = 16


def sum_clipped(
    xs: Sequence[Array], others: Sequence[Array], max_norm: Array, where: Array
) -> tuple[list[Array], Norm]:
    """Returns the wide sums of `xs`, and each example's norm over both `xs` and `others`."""
    root, scale, *sums = _kernel.bind(max_norm, where, *xs, *others, summed=len(xs))
    return sums, Norm(root, scale)


def counted(norm: Norm, where: Array) -> Array:
    """Which examples add to the sum."""
    return where & jnp.isfinite(norm.root)


def clipped_examples(x: Array, counts: Array, a: Array, b: Array) -> Array:
    """Scales each example by its two factors. One that does not count is zero, even from NaN."""
    counts, a, b = (lax.expand_dims(v, range(1, x.ndim)) for v in (counts, a, b))
    return floats.times(jnp.where(counts, x, 0), a, b)


def clip_weights(norm: Norm, max_norm: Array, where: Array) -> tuple[Array, Array, Array]:
    """The arguments of `clipped_examples` that clip to `max_norm`."""
    counts = counted(norm, where)
    return counts, *norm.ratio(max_norm, unless=~counts | norm.at_most(max_norm))


def _sum_whole(x: Array, *weights: Array) -> Array:
    return clipped_examples(x, *weights).sum(0)


@jax.jit
def _sum_in_pieces(*arrays: Array) -> Array:
    """As `_sum_whole`, which on the CPU would write out a clipped copy of the batch."""
    size = max(1, len(arrays[0]) // _PIECES)
    pieces = len(arrays[0]) // size
    rest = _sum_whole(*(x[pieces * size :] for x in arrays))
    if not pieces:
        return rest

    def add_piece(i: Array, total: Array) -> Array:
        return total + _sum_whole(*(lax.dynamic_slice_in_dim(x, i * size, size) for x in arrays))

    return lax.fori_loop(0, pieces, add_piece, rest)


def _xla(
    max_norm: Array, where: Array, *xs: Array, summed: int, add: Callable[..., Array] = _sum_whole
) -> list[Array]:
    norm = joint_norm(xs, leading=1)
    weights = clip_weights(norm, max_norm, where)
    return [*norm, *(add(x, *weights) for x in xs[:summed])]


def _native(max_norm: Array, where: Array, *xs: Array, summed: int) -> Sequence[Array]:
    shapes = [where.shape, where.shape, *(x.shape[1:] for x in xs[:summed])]
    results = [jax.ShapeDtypeStruct(shape, max_norm.dtype) for shape in shapes]
    return jax.ffi.ffi_call("jaxnorms_clipped_sum", results)(max_norm, where, *xs)


def _choose(site: Site, *, summed: int) -> Form:
    max_norm, where, *xs = site.operands
    if not (site.cpu and site.local):
        return _xla
    if (
        site.native
        and native_dtypes(xs)
        and all(floats.wide_dtype(x.dtype) == max_norm.dtype for x in xs)
        and where.size >= _MIN_NATIVE_EXAMPLES
    ):
        return _native
    return functools.partial(_xla, add=_sum_in_pieces)


_kernel = define_shortcut("clipped_sum", _xla, _choose)
