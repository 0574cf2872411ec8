"""JAX's own sparse arrays, which may list an index more than once, as leaves of a tree."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import floats
from jaxnorms._rows.merge import merge_rows


def is_bcoo(leaf: Any) -> bool:
    """Whether `leaf` is a BCOO or a BCSR. Nothing can be one before their module is imported."""
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(leaf, (module.BCOO, module.BCSR))


def merged_data(leaf: Any) -> Array:
    """Wide data for the indices of `leaf`: each index's sum at its first place, and zeros."""
    leaf = leaf.to_bcoo() if hasattr(leaf, "to_bcoo") else leaf
    sizes = jnp.array(leaf.shape[leaf.n_batch :][: leaf.n_sparse], int)

    def merge(indices: Array, data: Array) -> Array:
        count = len(indices)
        _, first, kind = jnp.unique(indices, True, True, axis=0, size=count)
        ids = jnp.where((indices < sizes[None]).all(1), first[kind.ravel()], count)
        places, sums = merge_rows(ids, data, count)
        return jnp.zeros_like(sums).at[places].set(sums, mode="drop")

    if leaf.nse == 0:
        return floats.widen(leaf.data)
    for _ in range(leaf.n_batch):
        merge = jax.vmap(merge)
    batch = leaf.shape[: leaf.n_batch]
    indices, data = (
        jnp.broadcast_to(x, batch + x.shape[leaf.n_batch :]) for x in (leaf.indices, leaf.data)
    )
    return merge(indices.astype(int), data)


def with_data(leaf: Any, data: Array) -> Any:
    (_, *indices), treedef = jax.tree.flatten(leaf)
    return jax.tree.unflatten(treedef, [data.astype(leaf.dtype), *indices])
