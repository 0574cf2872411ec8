"""Sums down the columns of images, in a form that XLA compiles to one read on a GPU.

That fusion is fragile, so run benchmarks/h100.py after any change here.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, kept_shape
from jaxnorms._layers.channel_view import runs_of

# Sums are cut into parts until there are about this many. With too few to fill the card, XLA would
# write out the terms first.
GPU_SUMS = 1 << 14
# A part has at least this many terms, so that its sum is small beside them.
GPU_SHORTEST_PART = 1 << 8


def column_sums(
    terms: Callable[..., Sequence[Array]],
    arrays: Sequence[Array],
    numbers: Sequence[Array],
    axes: Axes,
) -> list[Array]:
    """The sums over `axes`, which keep size 1, of each of `terms(*arrays, *numbers)`.

    The `arrays` have one shape, and the `numbers` broadcast against it with size 1 on `axes`.
    `terms` works on each element alone, and may add axes at the end. XLA fits two into a kernel.
    """
    kept = kept_shape(arrays[0].shape, axes, keepdims=True)
    runs, parts = runs_of(arrays[0].shape, axes), 1
    # XLA itself cuts a sum over the leading axis, along which a mesh may also split the batch.
    if len(runs) > 2 and not runs[-1][1]:
        rows = runs[-2][0]
        most = min(-(-GPU_SUMS // math.prod(kept)), rows // GPU_SHORTEST_PART)
        parts = max((n for n in range(1, most + 1) if rows % n == 0), default=1)
        runs[-2:-1] = [(parts, True), (rows // parts, True)]
    if parts == 1:  # Joining axes that a mesh splits would gather the images.
        runs = [(size, axis in axes) for axis, size in enumerate(arrays[0].shape)]
    shape, summed = [size for size, _ in runs], [i for i, run in enumerate(runs) if run[1]]
    small = kept_shape(shape, tuple(summed), keepdims=True)
    # The barrier keeps XLA from sharing terms with the forward rule, and so from saving them.
    numbers = lax.optimization_barrier([jnp.broadcast_to(v, kept).reshape(small) for v in numbers])

    def total(term: Array) -> Array:
        # Without the pins, XLA would join each sum with the next.
        for some in (summed[-1:], summed[:-1]) if parts > 1 else [summed]:
            term = floats.pin(term.sum(some, keepdims=True))
        return term.reshape(*kept, *term.shape[len(shape) :])

    return list(map(total, terms(*(x.reshape(shape) for x in arrays), *numbers)))
