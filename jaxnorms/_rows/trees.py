"""Picks the leaves of a tree that count towards its norm, and puts new ones in their place."""

import enum
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import floats
from jaxnorms._core.checks import Checks, describe, is_array, is_inexact, is_numeric_array
from jaxnorms._rows.merge import merge_rows
from jaxnorms._rows.selected_rows import is_sparse, merged_wide, with_values

_HOLD_NO_DATA = (str, bytes, range, type, types.ModuleType, enum.Enum, jax.ShapeDtypeStruct)


def is_whole(node: Any) -> bool:
    """Whether this is a sparse array, whose parts make sense only together."""
    return is_sparse(node) or is_bcoo(node)


def _is_inexact(leaf: Any) -> bool:
    return is_sparse(leaf) or ((is_array(leaf) or is_bcoo(leaf)) and is_inexact(leaf.dtype))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, (float, complex))


def _are_entries(treedef: Any, entry: bool = True) -> list[bool]:
    """For each leaf, whether it is the whole tree or an entry of a list, tuple or dict."""
    if (node := treedef.node_data()) is None:
        return [entry]
    entry = issubclass(node[0], (list, tuple, Mapping))
    return [flag for child in treedef.children() for flag in _are_entries(child, entry)]


def _hides_floats(leaf: Any, numbers_count: bool, seen: tuple[int, ...] = ()) -> bool:
    """Whether something that is neither an array nor a pytree has floats inside."""
    if isinstance(leaf, _HOLD_NO_DATA) or inspect.isroutine(leaf) or id(leaf) in seen:
        return False
    if _is_number(leaf):
        return numbers_count
    if isinstance(leaf, jax.Ref) or is_array(leaf):
        return is_inexact(leaf.dtype)
    if hasattr(leaf, "__array__"):
        found = np.asarray(leaf)
        return is_inexact(found.dtype) or (
            found.dtype == object and any(map(_is_number, found.flat))
        )
    if isinstance(leaf, Collection):
        inside = list(leaf.values() if isinstance(leaf, Mapping) else leaf)
    else:
        names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
        inside = [getattr(leaf, name, None) for name in names]
    # The numbers of something that is called, such as an activation, are its settings.
    numbers_count &= not callable(leaf)
    return any(_hides_floats(x, numbers_count, (*seen, id(leaf))) for x in jax.tree.leaves(inside))


def _is_opaque(leaf: Any) -> bool:
    """Whether `leaf` may hold floats that `_hides_floats` cannot look at."""
    if isinstance(leaf, (*_HOLD_NO_DATA, np.dtype, slice)) or callable(leaf) or _is_number(leaf):
        return False
    if isinstance(leaf, jax.Ref) or hasattr(leaf, "__array__"):
        return getattr(leaf, "dtype", None) == np.dtype(object)
    if isinstance(leaf, Iterable):  # Reading an iterator would use it up.
        return not isinstance(leaf, Collection)
    is_marker = type(leaf) is object or leaf is Ellipsis
    return not (is_marker or hasattr(leaf, "__dict__") or hasattr(leaf, "__slots__"))


def check_tree(check: Checks, tree: Any) -> None:
    """Refuses a tree whose numbers would silently be left out."""
    treedef: Any
    found, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_whole)
    if all(_is_inexact(leaf) for _, leaf in found):
        return
    has_floats = has_integers = False
    for (path, leaf), is_entry in zip(found, _are_entries(treedef), strict=True):
        name = f"tree{jax.tree_util.keystr(path)}"
        if _is_inexact(check.unmasked(name, leaf)) or (is_entry and _is_number(leaf)):
            has_floats = True
        elif is_numeric_array(leaf) or is_bcoo(leaf) or isinstance(leaf, int):
            has_integers |= is_entry or not isinstance(leaf, int)
        elif _hides_floats(leaf, is_entry):
            raise check.type_error(
                f"the leaf `{name}` is {describe(leaf)}, which holds floats but is neither an "
                "array nor a pytree. Convert it with jnp.asarray, or register its class, as with "
                "jax.tree_util.register_dataclass."
            )
        elif _is_opaque(leaf):
            raise check.type_error(
                f"the leaf `{name}` is {describe(leaf)}, whose contents would be left out. Pass "
                "its arrays in a list, or take it out of the tree if it holds none."
            )
    if has_integers and not has_floats:
        raise check.type_error(
            "the tree's numbers are all integers or booleans, which do not count. Convert those "
            "that should with .astype(float)."
        )


class Counted:
    """The float and complex leaves of a tree. Those that are sparse count merged, if `merge`.

    A Python float counts where it is an entry of a list, tuple or dict, as it would under `jit`.
    As an attribute it is a setting, such as a module's dropout rate.
    """

    def __init__(
        self, check: Checks, tree: Any, *, merge: bool = True, numbers: bool = True
    ) -> None:
        self._check = check
        found, self._treedef = jax.tree.flatten_with_path(tree, is_leaf=is_whole)
        self._all = [leaf for _, leaf in found]
        entries = numbers and any(map(_is_number, self._all)) and _are_entries(self._treedef)
        self.places = [
            i
            for i, leaf in enumerate(self._all)
            if _is_inexact(leaf) or (entries and entries[i] and _is_number(leaf))
        ]
        self.paths = [found[i][0] for i in self.places]

        def counted(leaf: Any) -> Any:
            if is_sparse(leaf):
                return merged_wide(leaf) if merge else leaf
            if is_bcoo(leaf):
                return _merged_data(leaf) if merge else leaf.data
            return check.floats("tree", leaf)

        self.leaves: list[Any] = [counted(self._all[i]) for i in self.places]
        self.arrays: list[Array] = [x.values if is_sparse(x) else x for x in self.leaves]
        self.dtype: np.dtype = floats.wide_dtype(*(x.dtype for x in self.arrays))

    def name(self, i: int) -> str:
        """Names counted leaf `i` in an error."""
        return f"`tree{jax.tree_util.keystr(self.paths[i])}`"

    def with_leaves(self, leaves: Sequence[Any], *, keep_others: bool = True) -> Any:
        new = dict(zip(self.places, leaves, strict=True))
        others = self._all if keep_others else [None] * len(self._all)
        return jax.tree.unflatten(self._treedef, [new.get(i, x) for i, x in enumerate(others)])

    def groups(self, max_norm: Any) -> list[tuple[Any, list[int]]]:
        """For each bound in `max_norm`, a prefix of the tree, the counted leaves under it."""
        bounds, prefix = jax.tree.flatten(max_norm)
        numbered = jax.tree.unflatten(self._treedef, range(len(self._all)))
        counted = {place: i for i, place in enumerate(self.places)}
        return [
            (bound, [counted[place] for place in jax.tree.leaves(part) if place in counted])
            for bound, part in zip(bounds, _split(self._check, prefix, numbered), strict=True)
        ]

    def with_arrays(self, arrays: Sequence[Array]) -> Any:
        """The tree with new `arrays`, each leaf of the type and dtype that it had."""

        def rebuilt(given: Any, leaf: Any, x: Array) -> Any:
            if is_sparse(given):
                return with_values(leaf, x.astype(given.dtype))
            return _with_data(given, x) if is_bcoo(given) else x

        given = (self._all[i] for i in self.places)
        return self.with_leaves(list(map(rebuilt, given, self.leaves, arrays)))


def with_gradient(grads: Any, params: Any) -> Any:
    """`params`, with None wherever `grads` has None, as those of `eqx.filter_grad` do."""
    is_leaf = lambda node: node is None or is_whole(node)
    return jax.tree.map(lambda g, p: None if g is None else p, grads, params, is_leaf=is_leaf)


def check_gradients(check: Checks, grads: Any) -> None:
    """For an optimizer, which takes arrays and `SelectedRows` alone."""
    for path, leaf in jax.tree.leaves_with_path(grads, is_whole):
        if not is_whole(leaf) and getattr(leaf, "dtype", None) != jax.dtypes.float0:
            check.numeric(f"updates{jax.tree_util.keystr(path)}", leaf)


def is_prefix(tree: Any, max_norm: Any) -> bool:
    """Whether `max_norm` has a bound for each of several parts of `tree`."""
    is_node = lambda x: x is not None and not jax.tree_util.all_leaves([x]) and not is_whole(x)
    return is_node(max_norm) and is_node(tree)


def for_each_part(
    check: Checks, clip: Callable[..., Any], tree: Any, max_norm: Any, *others: Any
) -> Any:
    """Calls `clip` on each part of `tree` with its own bound, and joins the pairs of results.

    Each of `others` has the structure of `max_norm`, and gives `clip` one more argument.
    """
    bounds, prefix = jax.tree.flatten(max_norm)
    results = list(map(clip, _split(check, prefix, tree), bounds, *map(jax.tree.leaves, others)))
    return tuple(jax.tree.unflatten(prefix, [result[k] for result in results]) for k in (0, 1))


def _split(check: Checks, prefix: Any, tree: Any) -> list[Any]:
    try:
        return prefix.flatten_up_to(tree)
    except ValueError as error:
        raise check.value_error(
            "`max_norm` is not a prefix of the tree. Pass one real number, or give it the tree's "
            f"structure down to each bound. {error}"
        ) from None


def is_bcoo(leaf: Any) -> bool:
    """Whether `leaf` is a BCOO or a BCSR. Nothing can be one before their module is imported."""
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(leaf, (module.BCOO, module.BCSR))


def _merged_data(leaf: Any) -> Array:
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


def _with_data(leaf: Any, data: Array) -> Any:
    (_, *indices), treedef = jax.tree.flatten(leaf)
    return jax.tree.unflatten(treedef, [data.astype(leaf.dtype), *indices])
