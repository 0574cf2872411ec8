"""Runs an optimizer's step so that a traced flag can call it off, with no branch and no copy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jaxnorms._core import meshes
from jaxnorms._core.checks import is_inexact, is_numeric_array
from jaxnorms._core.jaxprs import bind, trace, walk
from jaxnorms._core.kernel import Kernel
from jaxnorms._rows.selected_rows import is_sparse, validity, with_parts


def unless(skip: Array, step: Callable[[Any], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
    """`step(state)`, or if `skip` then zero updates and `state` bit for bit.

    A leaf of the state is chosen as soon as it is computed, so that all later work reads the chosen
    one and XLA updates it in place. Where rows of a table are written, they are dropped instead.
    """
    state_def: Any
    olds, state_def = jax.tree.flatten(state)
    updates: list[Any] = []
    updates_def: Any = None

    def flat(olds: list[Any]) -> Any:
        nonlocal updates, updates_def
        found, new = step(state_def.unflatten(olds))
        updates, updates_def = jax.tree.flatten(found, is_sparse)
        parts = [(x.rows, x.values, validity(x)) if is_sparse(x) else x for x in updates]
        return list(map(jnp.asarray, state_def.flatten_up_to(new))), parts

    jaxpr, rebuild = trace(flat, olds)
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    early, settled = {}, set()
    for i, (old, new) in enumerate(zip(jaxpr.invars, jaxpr.outvars, strict=False)):
        maker = None if isinstance(new, Literal) else makers.get(new)
        if new is old or (maker and row_update.made(maker) and maker.invars[0] is old):
            settled.add(i)
        elif maker and new not in early:
            early[new] = olds[i]
            settled.add(i)

    def choose(old: Any, new: Array) -> Array:
        return jnp.where(skip, meshes.placed_like(jnp.asarray(old).astype(new.dtype), new), new)

    def apply(_: int, eqn: JaxprEqn, operands: list[Any]) -> list[Array]:
        if droppable.made(eqn):
            return [jnp.where(skip, eqn.params["height"], operands[0])]
        results = zip(eqn.outvars, bind(eqn, operands), strict=True)
        return [choose(early[var], x) if var in early else x for var, x in results]

    def zeroed(like: Any, x: Any) -> Any:
        if is_sparse(like):
            rows, values, valid = x
            valid = None if valid is None else valid | skip
            return with_parts(like, rows, zeroed(None, values), valid)
        if not is_numeric_array(x):
            return x
        # Adding a negative zero changes no bit of a parameter.
        return jnp.where(skip, -0.0 if is_inexact(x.dtype) else jnp.zeros_like(x), x)

    news, parts = rebuild(map(jnp.asarray, walk(jaxpr, olds, apply)))
    news = [x if i in settled else choose(olds[i], x) for i, x in enumerate(news)]
    return updates_def.unflatten(map(zeroed, updates, parts)), state_def.unflatten(news)


# These two change nothing. They show `unless` which rows a lazy step writes, and that a `new` table
# differs from the `old` one only there.
droppable = Kernel("droppable", lambda rows, *, height: rows)
row_update = Kernel("row_update", lambda old, new: new)
