"""The arguments that the transforms share: positions, and the choice of sparse tables."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorms._core.checks import Checks, describe, is_array, is_inexact
from jaxnorms._rows.selected_rows import sparse_leaf_name


class Positions(NamedTuple):
    """One position of an argument, or several, which then stand for a tuple of arguments."""

    check: Checks
    name: str
    given: Any

    def places(self, args: Sequence[Any]) -> list[int]:
        given = self.given if isinstance(self.given, Sequence) else [self.given]
        if any(hasattr(i, "argnum") and hasattr(i, "filter") for i in given):
            raise self.check.type_error(
                f"`{self.name}` is an nnx.DiffState. Write `graph, params, rest = "
                "nnx.split(model, filter, ...)`, pass `params`, and call nnx.merge in the loss. "
                'docs/private.md has the recipe, under "Dropout and other state".'
            )
        if not all(hasattr(i, "__index__") for i in given):
            raise self.check.type_error(
                f"`{self.name}` is {self.given!r}. Pass an int or a tuple of ints."
            )
        positions = [operator.index(i) for i in given]
        places = [i % len(args) for i in positions if -len(args) <= i < len(args)]
        if len(set(places)) < len(positions):
            raise self.check.value_error(
                f"`{self.name}` is {self.given}, but the call has {len(args)} positional "
                "arguments. Name each one once, and pass them by position."
            )
        return places

    def pick(self, args: Sequence[Any]) -> Any:
        chosen = tuple(args[i] for i in self.places(args))
        return chosen if isinstance(self.given, Sequence) else chosen[0]

    def replace(self, args: Sequence[Any], chosen: Any) -> list[Any]:
        chosen = chosen if isinstance(self.given, Sequence) else [chosen]
        new = dict(zip(self.places(args), chosen, strict=True))
        return [new.get(i, arg) for i, arg in enumerate(args)]


def check_function(check: Checks, fun: Any) -> None:
    if not callable(fun):
        raise check.type_error(f"`fun` is {describe(fun)}. Pass the function to differentiate.")


def call_pure(check: Checks, fun: Callable[[Any], Any], argument: Any, advice: str = "") -> Any:
    """`fun(argument)`. The argument is a copy, so any change to it would be lost unseen."""
    before: dict[Any, list[Any]] = collections.defaultdict(list)  # Paths need not be distinct.
    for path, leaf in jax.tree.leaves_with_path(argument):
        before[path] += [leaf] if is_array(leaf) else []
    result = fun(argument)
    for path, new in jax.tree.leaves_with_path(argument):
        changed = before[path] and all(new is not old for old in before[path])
        # People do replace an entry of a dict for the call alone, as with a cast.
        if changed and isinstance(path[-1], jax.tree_util.GetAttrKey):
            raise check.value_error(
                f"`fun` changes `{jax.tree_util.keystr(path)}` in place, which would be lost. Pass "
                "the parameters alone, and return other state with `has_aux`. For Flax NNX, write "
                "`graph, params, rest = nnx.split(model, nnx.Param, ...)`, and in the loss "
                f"`nnx.merge(graph, params, rest, copy=True)`.{advice}"
            )
    return result


def split_aux(check: Checks, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise check.type_error("with `has_aux`, `fun` must return a pair (loss, aux).")
    return result if has_aux else (result, None)


def chosen_leaves(check: Checks, name: str, choice: Any, argument: Any) -> list[bool]:
    """For each leaf, whether it is chosen by a prefix of booleans or a function of its path."""
    paths = [path for path, _ in jax.tree.leaves_with_path(argument)]
    # A tree of booleans can be callable, if it is a copy of a model.
    if callable(choice) and not all(
        isinstance(x, (bool, np.bool_)) for x in jax.tree.leaves(choice)
    ):
        flags = list(map(choice, paths))
    else:
        try:
            flags = jax.tree.leaves(jax.tree.broadcast(choice, argument))
        except ValueError as error:
            raise check.value_error(
                f"`{name}` is not a prefix of the argument. Give it the argument's structure down "
                f"to each boolean, or pass a function of the key path. {error}"
            ) from None
    for path, flag in zip(paths, flags, strict=True):
        if not isinstance(flag, (bool, np.bool_)):
            leaf = jax.tree_util.keystr(path) or "the argument"
            raise check.type_error(f"`{name}` gives {describe(flag)} for {leaf}. Give a boolean.")
    return list(map(bool, flags))


def table_names(check: Checks, argument: Any, sparse: Any) -> list[str | None]:
    """For each leaf, its name if it is chosen, and else None."""
    names: list[str | None] = []
    flags = chosen_leaves(check, "sparse", sparse, argument)
    for (path, leaf), flag in zip(jax.tree.leaves_with_path(argument), flags, strict=True):
        name = sparse_leaf_name(path)
        if flag and not (is_array(leaf) and is_inexact(leaf.dtype) and leaf.ndim):
            raise check.type_error(
                f"{name} is {describe(leaf)}, not a float table. Leave it out of `sparse`."
            )
        names.append(name if flag else None)
    if not any(names):
        raise check.value_error("`sparse` chooses no leaf. Choose a table, or use jax.grad.")
    return names
