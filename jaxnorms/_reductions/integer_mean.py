"""The exact mean of integers, whose sum may fit no integer dtype."""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._reductions.arguments import Reduction
from jaxnorms._reductions.integer_mean_kernel import digit_bits, truncated_mean


def integer_mean(
    check: Checks,
    reduction: Reduction,
    x: Array,
    mask: Array | None,
    empty: Array | None,
    names: tuple[Hashable, ...],
) -> Array:
    """The mean of `x`, truncated toward zero."""
    if names:  # No collective sums exactly, so the shards are gathered.
        x, mask = jax.tree.map(functools.partial(_gathered, names), (x, mask))
        over_all = reduction._replace(axes=(0, *(axis + 1 for axis in reduction.axes)))
        empty = empty[None] if reduction.keepdims and empty is not None else empty
        result = integer_mean(check, over_all, x, mask, empty, ())
        return result[0] if reduction.keepdims else result
    word = jax.dtypes.canonicalize_dtype(np.uint64)
    count = math.prod(x.shape[axis] for axis in reduction.axes)
    if count == 0 and empty is not None:
        return reduction.finish(x.sum(reduction.axes)) + empty
    if count == 0:
        raise check.value_error(
            f"`x` of shape {x.shape} has no elements along axes {reduction.axes}, and integers "
            "have no NaN. Pass a float `dtype`, or `empty`."
        )
    if digit_bits(count, word) < 1:
        raise check.value_error(
            f"an exact mean of {count} integers of `x` needs 64-bit sums. Turn on jax_enable_x64, "
            "or pass a float `dtype`."
        )
    result = _mean(reduction, word, x, mask)
    if mask is None or empty is None:
        return result
    return jnp.where(mask.any(reduction.axes, keepdims=reduction.keepdims), result, empty)


def _gathered(names: tuple[Hashable, ...], x: Array) -> Array:
    """Before JAX 0.12, an `all_gather` whose result does not vary fails for a `vmap` axis."""
    own = lax.iota(np.int32, lax.axis_size(names)) == lax.axis_index(names)
    slots = jnp.where(lax.expand_dims(own, range(1, x.ndim + 1)), x[None], jnp.zeros((), x.dtype))
    return lax.psum(slots, names).astype(x.dtype)


@functools.partial(inline_jit, static_argnums=(0, 1))
def _mean(reduction: Reduction, word: np.dtype, x: Array, mask: Array | None) -> Array:
    x, mask = meshes.vary_together((x, mask))
    return reduction.finish(truncated_mean(x, mask, reduction.axes, word))
