"""The index of each point's nearest code, without all the distances at once."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._kernels import pairs
from jaxnorms._kernels.primitive import BatchAxes, Form, Kernel, Site, batch_in_front

_DISTANCES_AT_ONCE = 1 << 21
_MIN_CODES_AT_ONCE = 16


def nearest_index(x: Array, codes: Array, *, exact: bool) -> Array:
    """For points `(*batch, ..., d)` and codes `(*batch, m, d)`. NaN is farther than infinity."""
    return _kernel.bind(x, codes, exact=exact)[0]


def _types(x: Array, codes: Array, *, exact: bool) -> list[Array]:
    return [x.sum(-1).astype(np.int32)]


def _xla(x: Array, codes: Array, *, exact: bool) -> list[Array]:
    points, count = x.shape[:-1], codes.shape[-2]
    size = _MIN_CODES_AT_ONCE
    if all(isinstance(n, int) for n in points):
        size = max(size, _DISTANCES_AT_ONCE // max(1, math.prod(points)))
    size = jax.core.min_dim(size, count)
    bits = np.dtype(f"u{x.dtype.itemsize}")
    nan_key = np.array(np.inf, x.dtype).view(bits) + 1

    def search(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        first = jnp.minimum(i * size, count - size)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(codes, first, size, axis=-2)
        distances = (pairs.exact_distances if exact else pairs.matmul_distances)(x, block)
        # The bits of a distance order as the numbers do, and put NaN after infinity.
        keys = jnp.minimum(abs(distances).view(bits), nan_key)
        key, index = keys.min(-1), lax.argmin(keys, keys.ndim - 1, np.int32)
        closer = key < best[0]
        return jnp.where(closer, key, best[0]), jnp.where(closer, index + first, best[1])

    start = jnp.full(points, nan_key), jnp.zeros(points, np.int32)
    blocks = jnp.arange(-(-count // size), dtype=np.int32)
    return [lax.scan(lambda best, i: (search(i, best), None), start, blocks)[0][1]]


def _native(x: Array, codes: Array, *, exact: bool) -> list[Array]:
    result = jax.ShapeDtypeStruct(x.shape[:-1], np.int32)
    return [jax.ffi.ffi_call("jaxnorms_nearest", result)(x, codes)]


def _choose(site: Site, *, exact: bool) -> Form:
    form = _native if site.native and exact else _xla

    def on_matrices(x: Array, codes: Array, *, exact: bool) -> list[Array]:
        batch = codes.shape[:-2]
        matrices = x.reshape(*batch, math.prod(x.shape[len(batch) : -1]), x.shape[-1])
        return [form(matrices, codes, exact=exact)[0].reshape(x.shape[:-1])]

    return on_matrices


def _batch(args: Sequence[Array], dims: BatchAxes, *, exact: bool) -> tuple[list[Array], list[int]]:
    x, codes = args
    if dims[0] is not None and dims[1] is None:  # more points for the same codes
        dim = codes.ndim - 2
        return _kernel.bind(jnp.moveaxis(x, dims[0], dim), codes, exact=exact), [dim]
    return _kernel.bind(*batch_in_front(args, dims), exact=exact), [0]


_kernel = Kernel(
    "nearest", types=_types, choose=_choose, batch=_batch, jvp=lambda *_, exact: [None]
)
