"""Finds the values in a jaxpr that depend on some of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorms._core.jaxprs import CALLS, CUSTOM_CALLS, inner_jaxprs, name_of, params_of, split_scan

_WITH_A_BODY = CALLS | CUSTOM_CALLS | {"shard_map"}


class Use(NamedTuple):
    """An equation that depends on the arguments."""

    eqn: JaxprEqn
    operands: list[bool]  # Which of its operands do. None need to, in a branch that they choose.
    within: tuple[JaxprEqn, ...]  # The equations whose bodies it is in.


def dependent_uses(jaxpr: Any, arguments: Sequence[bool]) -> list[Use]:
    """Every equation, at any depth, that depends on the flagged `arguments`.

    Where it cannot tell, as for a primitive with a body that it does not know, it says that a
    value does depend on them.
    """
    uses: list[Use] = []
    _follow(jaxpr, arguments, (), uses.append)
    return uses


def _follow(
    jaxpr: Any,
    arguments: Sequence[bool],
    within: tuple[JaxprEqn, ...],
    report: Callable[[Use], None],
    controlled: bool = False,
) -> list[bool]:
    """Which results depend on the arguments. With `controlled`, whether the jaxpr runs does."""
    dependent = {var for var, flag in zip(jaxpr.invars, arguments, strict=True) if flag}
    flags = lambda atoms: [isinstance(x, Var) and x in dependent for x in atoms]
    for eqn in jaxpr.eqns:
        # Anything may have been written to a reference.
        dependent.update(x for x in eqn.invars if isinstance(x.aval, jax.ref.AbstractRef))
        operands = flags(eqn.invars)
        if controlled or any(operands):
            report(Use(eqn, operands, within))
            results = _results(Use(eqn, operands, within), report, controlled)
            dependent.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


def _results(use: Use, report: Callable[[Use], None], controlled: bool) -> list[bool]:
    eqn, operands = use.eqn, list(use.operands)
    name, bodies = name_of(eqn), list(inner_jaxprs(eqn))

    def follow(body: Any, arguments: Sequence[bool], chosen: bool = False) -> list[bool]:
        return _follow(body, arguments, (*use.within, eqn), report, controlled or chosen)

    def settle(body: Any, places: Sequence[int], carry: Sequence[int]) -> list[bool]:
        """Follows a loop's body until no more of its carry turns out to be dependent."""
        while True:
            results = follow(body, [operands[i] for i in places])
            more = [i for i, flag in zip(carry, results, strict=False) if flag and not operands[i]]
            if not more:
                return [operands[i] for i in carry] + results[len(carry) :]
            for i in more:
                operands[i] = True

    if name in _WITH_A_BODY and len(bodies) == 1 and len(bodies[0].invars) == len(operands):
        results = follow(bodies[0], operands)
        # `vmap` may batch a result of a custom derivative because its rules would.
        return [flag or name in CUSTOM_CALLS for flag in results]
    if name == "scan":
        return settle(bodies[0], range(len(operands)), split_scan(eqn, operands)[1])
    if name == "cond":
        # Where the examples choose the branch, `vmap` batches every operand of them all.
        arguments = [flag or operands[0] for flag in operands[1:]]
        branches = [follow(branch, arguments, chosen=operands[0]) for branch in bodies]
        return [operands[0] or any(flags) for flags in zip(*branches, strict=True)]
    if name == "while":
        params = params_of(eqn)
        places = range(params["cond_nconsts"], len(operands))
        results = settle(params["body_jaxpr"], places, places[params["body_nconsts"] :])
        if not any(follow(params["cond_jaxpr"], operands[: places.start] + results)):
            return results
    for body in bodies:
        follow(body, [True] * len(body.invars), chosen=True)
    return [True] * len(eqn.outvars)
