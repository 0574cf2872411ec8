"""Row ids: their dtype, and the seal that shows whether they were changed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core.checks import Checks, describe


def check_ids(check: Checks, name: str, ids: Any, height: int) -> Array:
    """Ids as int32 or int64, so that `height` fits too. One out of range stays out of range."""
    ids = check.numeric(name, ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise check.type_error(
            f"`{name}` must hold integer ids, got {describe(ids)}. Convert it with .astype(int)."
        )
    height = height if isinstance(height, int) else 0  # A symbolic one is taken to fit int32.
    wide = ids.dtype.itemsize == 8 or height > np.iinfo(np.int32).max
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if wide else np.int32)
    limits = np.iinfo(dtype)
    if height > limits.max:
        raise check.value_error(f"a height of {height} needs 64-bit ids. Turn on jax_enable_x64.")
    if not isinstance(ids, Array) and ids.dtype.itemsize > dtype.itemsize:
        ids = np.where((ids >= limits.min) & (ids <= limits.max), ids.astype(dtype), -1)
    return jnp.asarray(ids).astype(dtype)


@jax.jit
def seal_of(rows: Array) -> Array:
    """A hash of each id that is never zero. It is stored in checkpoints, and so is fixed.

    It is far from linear, so ids and seals that go through the same arithmetic stop agreeing.
    """
    bits = rows.astype(np.uint32) + np.uint32(0x9E3779B9)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return ((bits >> 1) | 1).astype(np.int32)
