"""Adding up gradients in a carry whose shapes stay the same."""

from typing import Any, TypeVar

import jax
from jax.typing import ArrayLike

from jaxnorms._core import floats
from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._rows.selected_rows import is_sparse, sparse_leaf_name, with_values

Tree = TypeVar("Tree")


def accumulate(total: Tree, grads: Any, scale: ArrayLike = 1.0) -> Tree:
    """Computes `total + scale * grads` for trees, with the shapes and dtypes of `total`.

    So `total` can be the carry of a `scan`. A `SelectedRows` in it is merged to the length that it
    has. More distinct ids than that give NaN values, and never a dropped row.

    Args:
        total: A pytree of arrays and `SelectedRows`, of float32 or wider. Zeros in place of each
            array of a gradient make a zero.
        grads: A pytree of that structure. It may be sparse where `total` is dense.
        scale: A real scalar.

    Returns:
        The new total.

    Examples:
        >>> total = jaxnorms.SelectedRows(jnp.array([7, -1]), jnp.array([1.0, 0.0]), height=9)
        >>> grad = jaxnorms.SelectedRows(jnp.array([7, 2, 7]), jnp.array([2.0, 4.0, 6.0]), height=9)
        >>> total = jaxnorms.accumulate(total, grad, 0.5)
        >>> total.rows, total.values
        (Array([2, 7], dtype=int32), Array([2., 5.], dtype=float32))
    """
    check = Checks("accumulate")
    if (factor := check.real("scale", scale)).shape:
        raise check.value_error(f"`scale` has shape {factor.shape}. Pass a scalar.")

    def add(path: Any, old: Any, new: Any) -> Any:
        name = f"`total{jax.tree_util.keystr(path)}`"
        if is_sparse(old) and not is_sparse(new):
            raise check.type_error(
                f"the gradient of {sparse_leaf_name(path)} is dense. Start from a dense total."
            )
        old, new = (x if is_sparse(x) else check.array("total", x) for x in (old, new))
        if not is_inexact(old.dtype) or old.dtype.itemsize < 4:
            raise check.type_error(
                f"{name} has dtype {old.dtype}, in which small terms would be lost. Start from "
                "zeros of float32 or wider, as with .astype(jnp.float32)."
            )
        if old.shape != new.shape:
            raise check.value_error(
                f"{name} has shape {old.shape} and its gradient {new.shape}. Make them alike."
            )
        scaled = lambda x: floats.times(x.astype(old.dtype), factor).astype(old.dtype)
        total = old + (with_values(new, scaled(new.values)) if is_sparse(new) else scaled(new))
        return total.merge(old.rows.shape[-1]) if is_sparse(old) else total

    return jax.tree.map_with_path(add, total, grads, is_leaf=is_sparse)
