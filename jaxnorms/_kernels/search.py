"""The index of each point's nearest code, without all the distances at once."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats
from jaxnorms._common.axes import BatchAxes
from jaxnorms._common.norm import choose_scale, scaled_difference
from jaxnorms._kernels import pairs
from jaxnorms._kernels.cpu.plan import codes_at_once
from jaxnorms._kernels.primitive import Form, Kernel, batch_in_front


def nearest_index(x: Array, codes: Array, *, exact: bool) -> Array:
    """For points `(*batch, ..., d)` and codes `(*batch, m, d)`. NaN is farther than infinity."""
    return kernel.bind(x, codes, exact=exact)[0]


def _types(x: Array, codes: Array, *, exact: bool) -> list[Array]:
    return [x.sum(-1).astype(np.int32)]


def on_matrices(form: Callable[..., Array]) -> Form:
    """Makes a route of `form`, which takes one matrix of points for each matrix of codes."""

    def route(x: Array, codes: Array, *, exact: bool) -> list[Array]:
        batch = codes.shape[:-2]
        matrices = x.reshape(*batch, math.prod(x.shape[len(batch) : -1]), x.shape[-1])
        return [form(matrices, codes, exact=exact).reshape(x.shape[:-1])]

    return route


def _in_blocks(x: Array, codes: Array, *, exact: bool) -> Array:
    """Searches once, and again with scaled differences if a least distance is out of range."""
    measure = pairs.exact_distances if exact else pairs.matmul_distances
    indices = _search(x, codes, measure, codes_at_once(math.prod(x.shape[:-1])))

    offsets = x - jnp.take_along_axis(codes, indices[..., None], -2, mode="clip")
    scale = jnp.where(offsets.any(-1), choose_scale(jnp.square(offsets).sum(-1)), 1)[..., None]

    def scaled(x: Array, code: Array) -> Array:
        return jnp.square(floats.pin(scaled_difference(x, code, scale))).sum(-1, keepdims=True)

    return lax.cond(jnp.all(scale == 1), lambda: indices, lambda: _search(x, codes, scaled, 1))


def _search(x: Array, codes: Array, measure: Callable[[Array, Array], Array], size: int) -> Array:
    """Goes through the codes `size` at a time."""
    points, count = x.shape[:-1], codes.shape[-2]
    size = jax.core.min_dim(size, count)
    bits = np.dtype(f"u{x.dtype.itemsize}")
    nan_key = np.array(np.inf, x.dtype).view(bits) + 1

    def search(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        first = jnp.minimum(i * size, count - size)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(codes, first, size, axis=-2)
        distances = measure(x, block)
        # The bits of a distance order as the numbers do, and put NaN after infinity.
        keys = jnp.minimum(abs(distances).view(bits), nan_key)
        key, index = keys.min(-1), lax.argmin(keys, keys.ndim - 1, np.int32)
        closer = key < best[0]
        return jnp.where(closer, key, best[0]), jnp.where(closer, index + first, best[1])

    start = jnp.full(points, nan_key), jnp.zeros(points, np.int32)
    blocks = jnp.arange(-(-count // size), dtype=np.int32)
    return lax.scan(lambda best, i: (search(i, best), None), start, blocks)[0][1]


def _batch(args: Sequence[Array], dims: BatchAxes, *, exact: bool) -> tuple[list[Array], list[int]]:
    x, codes = args
    if dims[0] is not None and dims[1] is None:  # more points for the same codes
        dim = codes.ndim - 2
        return kernel.bind(jnp.moveaxis(x, dims[0], dim), codes, exact=exact), [dim]
    return kernel.bind(*batch_in_front(args, dims), exact=exact), [0]


kernel = Kernel(
    "nearest", on_matrices(_in_blocks), types=_types, batch=_batch, jvp=lambda *_, exact: [None]
)
