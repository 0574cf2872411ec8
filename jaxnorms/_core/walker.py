"""The one jaxpr evaluator, in which a transform takes over the equations that it cares about."""

import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxnorms._core.jaxprs import body_of

# Errors, and JAX's own, then point at the user's line rather than into this package.
source_info_util.register_exclusion(str(pathlib.Path(__file__).parents[1]) + os.sep)


def walk(
    jaxpr: Any, args: Sequence[Any], apply: Callable[[int, JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Evaluates an open or closed jaxpr. `apply` maps an equation's position, the equation and its
    operands to its results.
    """
    env = dict(zip(jaxpr.invars, args, strict=True))
    env.update(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))

    def value(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for i, eqn in enumerate(jaxpr.eqns):
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
        with source, eqn.ctx.manager:
            results = apply(i, eqn, [value(atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [value(atom) for atom in jaxpr.outvars]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def trace(fun: Callable[[Any], Any], argument: Any) -> tuple[Any, Callable[[Iterator[Any]], Any]]:
    """The jaxpr of the arrays that `fun` returns, and a function that rebuilds its result."""
    leaves: list[Any] = []
    treedef: Any = None

    def arrays(argument: Any) -> list[Array]:
        nonlocal leaves, treedef
        leaves, treedef = jax.tree.flatten(fun(argument))
        return [x for x in leaves if isinstance(x, Array)]

    def rebuild(new: Iterator[Any]) -> Any:
        return treedef.unflatten([next(new) if isinstance(x, Array) else x for x in leaves])

    return jax.make_jaxpr(arrays)(argument), rebuild


def reaching(
    jaxpr: Any,
    outputs: Sequence[bool],
    counts: Callable[[Var], bool],
    through: Callable[[JaxprEqn], Iterable[bool] | None],
) -> set[Var]:
    """The variables that lead to the flagged outputs, of those for which `counts` is true.

    `through` flags the operands of an equation that lead to its results, or gives None to have
    that read from the equation's body.
    """
    found: set[Var] = set()

    def mark(atoms: Sequence[Any], flags: Iterable[bool]) -> None:
        pairs = zip(atoms, flags, strict=False)
        found.update(x for x, flag in pairs if flag and isinstance(x, Var) and counts(x))

    mark(jaxpr.outvars, outputs)
    for eqn in reversed(jaxpr.eqns):
        results = [var in found for var in eqn.outvars]
        if not any(results):
            continue
        if (operands := through(eqn)) is None:
            inner = reaching(body_of(eqn), results, counts, through)
            operands = [var in inner for var in body_of(eqn).invars]
        mark(eqn.invars, operands)
    return found
