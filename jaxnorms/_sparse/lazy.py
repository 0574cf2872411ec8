"""One optimizer step that reads and writes only the rows that its sparse gradients name."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from jaxnorms._clipping.skipping import droppable, row_update
from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.jaxprs import CALLS, CUSTOM_CALLS, ELEMENTWISE, inner_jaxprs, name_of
from jaxnorms._core.kernel import Kernel, KernelPrimitive
from jaxnorms._rows.scatter import scatter_rows
from jaxnorms._rows.selected_rows import (
    SelectedRows,
    is_sparse,
    sparse_leaf_name,
    weakly_typed,
    with_values,
)

check = Checks("optim.lazy")

# A large prime, so that no other size in the optimizer's program comes to a made-up height.
_UNLIKELY_SIZE = 1_000_003

_WAY_OUT = (
    "Use an optimizer that keeps rows apart for this leaf, put whole-tree steps such as clipping "
    "before lazy(...) in the chain, or give the leaf a dense gradient."
)


# These keep each row apart if their results still have the rows' axis.
_RESHAPING = {
    "argmax", "argmin", "broadcast_in_dim", "concatenate", "reduce", "reduce_and", "reduce_max",
    "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "slice", "split", "squeeze", "stack",
    "transpose", "unstack",
}  # fmt: skip


# These mix the elements along the axes that a parameter names.
_ALONG = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis"),
    "rev": "dimensions",
    "sort": "dimension",
}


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
    if _states_of(state, optax.MultiStepsState, optax.ApplyEvery):
        raise check.value_error(
            f"MultiSteps and apply_every cannot accumulate {names[min(tables)]}. "
            "Add the gradients with `a + b` or jaxnorms.accumulate instead."
        )
    if _states_of(state, optax.LookaheadState):
        raise check.value_error(
            f"lookahead moves every row of {names[min(tables)]} when it synchronises. Use its fast "
            "optimizer alone, or give the leaf a dense gradient."
        )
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

    rows = {i: droppable(table.rows, height=table.height) for i, table in tables.items()}
    values = [tables[i].values if i in tables else leaves[i] for i in everyone]

    # The state and the parameters, as one list.
    arrays, owners = [*slots, *(weights or ())], [*owners, *(everyone if weights else ())]
    arrays = [jnp.asarray(x) if i in tables else x for x, i in zip(arrays, owners, strict=True)]
    places = {i: [k for k, owner in enumerate(owners) if owner == i] for i in tables}
    counts = {i: _shard_count([arrays[k] for k in places[i]], shards) for i in tables}
    hit = list(arrays)
    for i in tables:
        for k in places[i]:
            if counts[i] == 1:
                hit[k] = meshes.take_rows(arrays[k], rows[i])
            else:  # These rows' results go unused.
                hit[k] = jnp.zeros(rows[i].shape + arrays[k].shape[1:], arrays[k].dtype)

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
            updates[i], after = _step_on_shards(
                one, rows[i], values[i], own, len(stored), counts[i]
            )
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


def _states_of(state: Any, *kinds: type) -> list[Any]:
    is_one = lambda node: isinstance(node, kinds)
    return list(filter(is_one, jax.tree.leaves(state, is_one)))


def _refuse_revisits(state: Any, names: dict[int, str]) -> None:
    """Some optimizers keep rows apart, but must later visit rows that are not hit."""
    own = jax.tree.leaves(
        _states_of(state, optax.contrib.SAMState, optax.contrib.ScheduleFreeState)
    )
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
        mixing = _first_mixing(jaxpr, names)
    except (TypeError, ValueError) as error:
        # This searches JAX's message about shapes that do not fit for a made-up height.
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


def _shard_count(arrays: Sequence[Array], given: int | None) -> int:
    """How many shards a table's state and parameter have. Only an Explicit mesh says so itself."""
    if not arrays or given == 1:
        return 1
    shards = max(given or 1, *map(meshes.shards_along, arrays))
    return 1 if len(arrays[0]) % shards else shards


def _step_on_shards(
    update: Callable[[Array, list[Array]], tuple[Array, list[Array]]],
    rows: Array,
    gradient: Array,
    tables: Sequence[Array],
    stored: int,
    shards: int,
) -> tuple[Array, list[Array]]:
    """Applies `update` to the merged `rows` of `tables`, and writes back to the first `stored`.

    No row of a table leaves its device. Any one shard may own all the rows. So every shard goes
    through them all, a piece at a time to bound the memory, and takes those of the others for
    padding. Only the updates are summed.
    """
    height, size = len(tables[0]) // shards, -(-len(rows) // shards)
    blocks = [x.reshape(shards, height, *x.shape[1:]) for x in tables]
    lead = max(blocks, key=meshes.shards_along)
    blocks = [meshes.spread_like(x, lead) for x in blocks]
    starts = meshes.spread_like(lax.iota(rows.dtype, shards)[:, None] * height, lead)
    # One more row shows an optimizer that tests for NaN what the other pieces hold.
    witness = floats.nan_unless(jnp.isfinite(gradient).all(), jnp.zeros_like(gradient[:1]))

    def piece(state: list[Array], part: tuple[Array, Array]) -> tuple[list[Array], Array]:
        local = jnp.pad(part[0], (0, 1), constant_values=-1)[None] - starts
        owned = (local >= 0) & (local < height)
        local = jnp.where(owned, local, height)
        values = meshes.spread_like(jnp.concatenate([part[1], witness])[None], lead)
        take = jax.vmap(lambda x, ids: meshes.take_rows(x, ids))
        hit = [take(x, local) for x in [*state, *blocks[stored:]]]
        flat = lambda x: lax.collapse(x, 0, 2)
        found = update(flat(values), list(map(flat, hit)))
        updates, new = jax.tree.map(lambda x: x.reshape(*local.shape, *x.shape[1:]), found)
        updates = jnp.where(lax.expand_dims(owned, range(2, updates.ndim)), updates, 0)
        write = lambda x, values: scatter_rows(x, local, values, add=False)
        return list(map(write, state, new)), updates.sum(0)[:size]

    def pieces(x: Array, fill: int) -> Array:
        edges = [(0, shards * size - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges).reshape(shards, size, *x.shape[1:])

    state, updates = _scan(piece, blocks[:stored], (pieces(rows, -1), pieces(gradient, 0)))
    state = [meshes.placed_like(x.reshape(t.shape), t) for x, t in zip(state, tables, strict=False)]
    return lax.collapse(updates, 0, 2)[: len(rows)], state


def _scan(body: Callable[..., Any], carry: Any, parts: tuple[Array, ...]) -> tuple[Any, Array]:
    """`lax.scan`, which outside `jit` would compile the user's optimizer anew on every step."""
    if isinstance(parts[0], jax.core.Tracer):
        return lax.scan(body, carry, parts)
    results = []
    for i in range(len(parts[0])):
        carry, result = body(carry, tuple(x[i] for x in parts))
        results.append(result)
    return carry, jnp.stack(results)


def _first_mixing(jaxpr: Any, heights: Collection[int]) -> tuple[int, str] | None:
    """The first operation that mixes an array along an axis of one of these `heights`.

    Returns that height and the operation's name, or None if there is none.
    """
    finite_flags = set()
    for eqn in jaxpr.eqns:
        name = name_of(eqn)
        sizes = (size for shape in _shapes([*eqn.invars, *eqn.outvars]) for size in shape)
        height = next((size for size in sizes if size in heights), None)
        if name == "is_finite":
            finite_flags.add(id(eqn.outvars[0]))
        if name in CALLS | CUSTOM_CALLS or name == "cond":
            for inner in inner_jaxprs(eqn):
                if found := _first_mixing(inner, heights):
                    return found
        elif isinstance(eqn.primitive, KernelPrimitive):
            if height is not None and (mixed := _mixed_by(eqn.primitive.kernel, eqn, heights)):
                return mixed, name
        # Rows that are left out have a gradient of zero, which cannot change a test for NaN.
        elif name == "reduce_and" and id(eqn.invars[0]) in finite_flags:
            continue
        elif height is not None and not _keeps_rows(eqn, height):
            return height, name
    return None


def _mixed_by(kernel: Kernel, eqn: JaxprEqn, heights: Collection[int]) -> int | None:
    """One of the `heights` along which a kernel of ours mixes, or None."""
    if kernel.mixes:
        sizes = kernel.mixes(*_shapes(eqn.invars), **eqn.params)
        return next((size for size in sizes if size in heights), None)
    meaning = jax.make_jaxpr(functools.partial(kernel.meaning, **eqn.params))
    found = _first_mixing(meaning(*(x.aval for x in eqn.invars)), heights)
    return found[0] if found else None


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def _keeps_rows(eqn: JaxprEqn, height: int) -> bool:
    name, params = name_of(eqn), eqn.params
    operands, results = _shapes(eqn.invars), _shapes(eqn.outvars)
    if name in ELEMENTWISE:
        return True
    if any(shape.count(height) != 1 for shape in results):
        return False
    if name == "reshape":
        before = {math.prod(s[: s.index(height)]) for s in operands + results if height in s}
        return len(before) == 1 and height in operands[0] and params["dimensions"] is None
    if name == "dot_general":
        summed = zip(operands, params["dimension_numbers"][0], strict=True)
        return all(shape[axis] != height for shape, axes in summed for axis in axes)
    if name == "tile":
        return params["reps"][results[0].index(height)] == 1 and height in operands[0]
    if name == "gather":  # It must take whole columns, and the same ones from each row.
        return height in params["slice_sizes"] and height not in operands[1]
    if name in _ALONG:
        axes = jax.tree.leaves(params[_ALONG[name]])
        return all(shape[axis] != height for shape in operands if shape for axis in axes)
    return name in _RESHAPING
