"""Reading rows of a table."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._rows.ids import check_ids
from jaxnorms._sparse.lookup_kernel import read_rows


def embedding_lookup(table: ArrayLike, ids: ArrayLike, *, out_sharding: Any = None) -> Array:
    """Computes `table[ids]`, where an id outside `[0, len(table))` reads zeros and never wraps.

    The gradient is summed in float32 or wider, and does not drift however often an id repeats.

    Args:
        table: An array of shape `(height, ...)`.
        ids: Integers of any shape.
        out_sharding: The result's sharding. By default it is split as `ids` is.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    Examples:
        >>> jaxnorms.embedding_lookup(jnp.array([5.0, 6.0, 7.0]), jnp.array([2, -1, 0]))
        Array([7., 0., 5.], dtype=float32)
    """
    check = Checks("embedding_lookup")
    table = check.array("table", table)
    if table.ndim == 0:
        raise check.value_error("`table` is a scalar. Pass an array of shape (height, ...).")
    ids = check_ids(check, "ids", ids, table.shape[0])
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    return meshes.placed(meshes.around_reduced(read_rows, table, ids), out_sharding)
