"""One optimizer step that reads and writes only the rows that its sparse gradients name."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorms._common import meshes
from jaxnorms._common.checks import Checks
from jaxnorms._kernels.scatter import scatter_rows
from jaxnorms._sparse.elementwise import first_mixing
from jaxnorms._sparse.selected_rows import SelectedRows, is_sparse, sparse_leaf_name, with_values

check = Checks("optim.lazy")

_WAY_OUT = (
    "Use an elementwise optimizer for this leaf, put whole-tree steps such as clipping before "
    "lazy(...) in the chain, or give the leaf a dense gradient."
)


def lazy_update(
    init: Callable[[Any], Any], update: Callable[..., Any], grads: Any, state: Any, params: Any
) -> tuple[Any, Any]:
    """Calls `update(grads, state, params)` as if each table had only the rows that were hit."""
    treedef: Any
    state_def: Any
    found, treedef = jax.tree.flatten_with_path(grads, is_leaf=is_sparse)
    names = [sparse_leaf_name(path) for path, _ in found]
    leaves = [leaf for _, leaf in found]
    weights = None if params is None else treedef.flatten_up_to(params)
    tables = {i: leaf.merge() for i, leaf in enumerate(leaves) if is_sparse(leaf)}
    for i, table in tables.items():
        if table.rows.ndim > 1 or (weights and jnp.shape(weights[i]) != table.shape):
            raise check.value_error(
                f"{names[i]} has shape {table.shape}, which is not that of its parameter. Pass the "
                "gradient of one model, and sum per-example gradients with clipped_sum first."
            )
    slots, state_def = jax.tree.flatten(state)

    def step(leaves: list[Any], slots: list[Any], weights: list[Any] | None) -> Any:
        params = None if weights is None else treedef.unflatten(weights)
        updates, state = update(treedef.unflatten(leaves), state_def.unflatten(slots), params)
        return treedef.flatten_up_to(updates), state_def.flatten_up_to(state)

    # Trace the optimizer once with a made-up height for each table. The leaves of the state that
    # take on that height are the table's.
    heights = _unused_sizes([*leaves, *slots], tables)

    def resized(xs: list[Any], owners: Any) -> list[Any]:
        return [
            jax.ShapeDtypeStruct((heights[i], *x.shape[1:]), x.dtype) if i in tables else x
            for x, i in zip(xs, owners, strict=True)
        ]

    everyone = range(len(leaves))
    marked = jax.eval_shape(init, treedef.unflatten(resized(weights or leaves, everyone)))
    owners = _owners(slots, jax.tree.leaves(marked), tables, heights, names)
    abstract = (
        resized(leaves, everyone),
        resized(slots, owners),
        weights and resized(weights, everyone),
    )
    _check_elementwise(step, abstract, {heights[i]: names[i] for i in tables})

    def hit_rows(xs: list[Any], owners: Any) -> list[Any]:
        return [
            meshes.take_rows(jnp.asarray(x), tables[i].rows, mode="clip") if i in tables else x
            for x, i in zip(xs, owners, strict=True)
        ]

    values = [tables[i].values if i in tables else leaves[i] for i in everyone]
    updates, new = step(values, hit_rows(slots, owners), weights and hit_rows(weights, everyone))
    updates = [with_values(tables[i], x) if i in tables else x for i, x in enumerate(updates)]
    new = [
        scatter_rows(jnp.asarray(slot), tables[i].rows, x, add=False) if i in tables else x
        for slot, x, i in zip(slots, new, owners, strict=True)
    ]
    return treedef.unflatten(updates), state_def.unflatten(new)


def _unused_sizes(arrays: list[Any], tables: dict[int, SelectedRows]) -> dict[int, int]:
    """For each table, a size that no axis of `arrays` has, nor is likely to be made from them."""
    largest = max(size for x in arrays for size in (1, *getattr(x, "shape", ())))
    return {i: largest + 1_000_003 + n for n, i in enumerate(tables)}


def _owners(
    slots: list[Any],
    marked: list[Any],
    tables: dict[int, SelectedRows],
    heights: dict[int, int],
    names: list[str],
) -> list[int | None]:
    """For each leaf of the state, the table whose rows it follows, or None."""
    if len(slots) != len(marked):
        raise check.value_error(
            "the state does not fit these gradients. Pass what `init` gave for the same parameters."
        )
    by_height = {height: i for i, height in heights.items()}
    owners, least = [], min(by_height)
    for slot, mark in zip(slots, marked, strict=True):
        owner = next((by_height[size] for size in mark.shape if size in by_height), None)
        if owner is None and jnp.shape(slot) != mark.shape and max(mark.shape, default=0) > least:
            raise check.value_error(
                f"the optimizer keeps state of shape {jnp.shape(slot)}, in which it has joined or "
                f"reshaped {names[min(tables)]}, so it is not elementwise. {_WAY_OUT}"
            )
        if owner is not None and jnp.shape(slot) != tables[owner].shape:
            raise check.value_error(
                f"the optimizer keeps state of shape {jnp.shape(slot)} for {names[owner]} of shape "
                f"{tables[owner].shape}, so it is not elementwise. {_WAY_OUT}"
            )
        owners.append(owner)
    return owners


def _check_elementwise(step: Callable[..., Any], args: Any, names: dict[int, str]) -> None:
    """Traces `step` on tables of the made-up heights, which `names` is keyed by."""
    try:
        mixing = first_mixing(jax.make_jaxpr(step)(*args), names)
    except (TypeError, ValueError) as error:
        mixing = next(((h, "broadcast") for h in names if str(h) in str(error)), None)
        if mixing is None:
            raise
    if mixing:
        raise check.value_error(
            f"the optimizer applies `{mixing[1]}` to the whole table of {names[mixing[0]]}, which "
            f"is not elementwise and so cannot be done on some rows alone. {_WAY_OUT}"
        )
