"""One optimizer step that reads and writes only the rows that its sparse gradients name."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import Literal

from jaxnorms._clipping.skipping import droppable, row_update
from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.jaxprs import inner_jaxprs
from jaxnorms._rows.scatter import scatter_rows
from jaxnorms._rows.selected_rows import (
    SelectedRows,
    is_sparse,
    sparse_leaf_name,
    weakly_typed,
    with_values,
)
from jaxnorms._sparse import lazy_shards as sharded
from jaxnorms._sparse.mixing import first_mixing

check = Checks("optim.lazy")

# A large prime, so that no other size in the optimizer's program comes to a made-up height.
_UNLIKELY_SIZE = 1_000_003

_WAY_OUT = (
    "Use an optimizer that keeps rows apart for this leaf, put whole-tree steps such as clipping "
    "before lazy(...) in the chain, or give the leaf a dense gradient."
)


def lazy_update(
    init: Callable[[Any], Any],
    update: Callable[..., Any],
    grads: Any,
    state: Any,
    params: Any,
    shards: int | None,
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

    def resized(xs: list[Any], owners: Any, heights: dict[int, int]) -> list[Any]:
        return [
            jax.ShapeDtypeStruct((heights[i], *x.shape[1:]), x.dtype) if i in tables else x
            for x, i in zip(xs, owners, strict=True)
        ]

    everyone = range(len(leaves))
    marked = jax.eval_shape(init, treedef.unflatten(resized(weights or leaves, everyone, heights)))
    owners = _owners(slots, jax.tree.leaves(marked), tables, heights, names)
    by_height = {heights[i]: names[i] for i in tables}
    _refuse_revisits(marked, by_height)

    def arguments(sizes: dict[int, int]) -> Any:
        lists = (leaves, everyone), (slots, owners), (weights, everyone)
        return [xs and resized(xs, whose, sizes) for xs, whose in lists]

    traced = _trace_rows_apart(step, arguments(heights), by_height)
    few_rows = jax.make_jaxpr(step)(*arguments({i: max(2, len(tables[i].rows)) for i in tables}))
    if _numbers_in(traced) != _numbers_in(few_rows):
        raise check.value_error(
            f"the optimizer computes with the height of {names[min(tables)]}, or of another table, "
            "but sees only the rows that were hit. Work that number out beforehand, or give the "
            "leaf a dense gradient."
        )

    rows = {i: droppable(table.rows, table.height) for i, table in tables.items()}
    values = [tables[i].values if i in tables else leaves[i] for i in everyone]

    # The state and the parameters, as one list.
    arrays, owners = [*slots, *(weights or ())], [*owners, *(everyone if weights else ())]
    arrays = [jnp.asarray(x) if i in tables else x for x, i in zip(arrays, owners, strict=True)]
    places = {i: [k for k, owner in enumerate(owners) if owner == i] for i in tables}
    counts = {i: sharded.count([arrays[k] for k in places[i]], shards) for i in tables}
    hit = list(arrays)
    for i in tables:
        for k in places[i]:
            shape = rows[i].shape + arrays[k].shape[1:]
            whole = counts[i] == 1
            hit[k] = (
                meshes.take_rows(arrays[k], rows[i], mode="clip")
                if whole
                else jnp.zeros(shape, arrays[k].dtype)  # These rows' results go unused.
            )

    def run(values: list[Any], hit: list[Any]) -> Any:
        return step(values, hit[: len(slots)], weights and hit[len(slots) :])

    def run_one(i: int, gradient: Array, own: list[Array]) -> tuple[Array, list[Array]]:
        """The step of table `i` for other rows than those in `hit`."""
        swapped = dict(zip(places[i], own, strict=True))
        given = [gradient if j == i else x for j, x in enumerate(values)]
        updates, new = run(given, [swapped.get(k, x) for k, x in enumerate(hit)])
        return updates[i], [new[k] for k in places[i] if k < len(slots)]

    updates, new = run(values, hit)
    for i, table in tables.items():
        stored = [k for k in places[i] if k < len(slots)]
        if counts[i] == 1:
            after = [scatter_rows(arrays[k], rows[i], new[k], add=False) for k in stored]
        else:
            own, one = [arrays[k] for k in places[i]], functools.partial(run_one, i)
            updates[i], after = sharded.step(one, rows[i], values[i], own, len(stored), counts[i])
        for k, x in zip(stored, after, strict=True):
            new[k] = row_update(arrays[k], x)
        updates[i] = weakly_typed(with_values(table, updates[i]))
    return treedef.unflatten(updates), state_def.unflatten(new)


def _unused_sizes(arrays: list[Any], tables: dict[int, SelectedRows]) -> dict[int, int]:
    """For each table, a size that no axis of `arrays` has, nor is likely to be made from them."""
    largest = max(size for x in arrays for size in (1, *getattr(x, "shape", ())))
    return {i: largest + _UNLIKELY_SIZE + n for n, i in enumerate(tables)}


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
                f"reshaped {names[min(tables)]}, so it mixes rows. {_WAY_OUT}"
            )
        if owner is not None and jnp.shape(slot) != (tables[owner].height, *mark.shape[1:]):
            raise check.value_error(
                f"the optimizer keeps state of shape {jnp.shape(slot)} for {names[owner]} of shape "
                f"{tables[owner].shape}, whose first axis is not the rows'. {_WAY_OUT}"
            )
        owners.append(owner)
    return owners


def _refuse_revisits(state: Any, names: dict[int, str]) -> None:
    """Some optimizers keep rows apart, but must later visit rows that are not hit."""
    revisits = lambda x: isinstance(x, (optax.contrib.SAMState, optax.contrib.ScheduleFreeState))
    own = jax.tree.leaves(list(filter(revisits, jax.tree.leaves(state, revisits))))
    for height in (size for x in own for size in x.shape if size in names):
        raise check.value_error(
            f"sam and the schedule-free optimizers must visit every row of {names[height]} again. "
            "Use another optimizer for this leaf, with optax.partition, or give it a dense "
            "gradient."
        )


def _trace_rows_apart(step: Callable[..., Any], args: Any, names: dict[int, str]) -> Any:
    """Traces `step` on tables of the made-up heights, which `names` is keyed by."""
    try:
        jaxpr = jax.make_jaxpr(step)(*args)
        mixing = first_mixing(jaxpr, names)
    except (TypeError, ValueError) as error:
        # JAX's message about shapes that do not fit has those shapes in it.
        mixing = next(((h, "broadcast") for h in names if str(h) in str(error)), None)
        if mixing is None:
            raise
    if mixing:
        raise check.value_error(
            f"the optimizer applies `{mixing[1]}` to all of {names[mixing[0]]}, which "
            f"mixes rows and so cannot be done on some rows alone. {_WAY_OUT}"
        )
    return jaxpr


def _numbers_in(jaxpr: Any) -> set[bytes]:
    """The numbers that are written into a jaxpr, at any depth."""
    found = set()
    for eqn in jaxpr.eqns:
        found |= {np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal)}
        found = found.union(*map(_numbers_in, inner_jaxprs(eqn)))
    return found
