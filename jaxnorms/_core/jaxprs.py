"""Reads jaxprs, under JAX's upgrade flags too, and evaluates them for a transform."""

import itertools
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jaxnorms._core import older_jax

# Errors, and JAX's own, then point at the user's line rather than into this package.
source_info_util.register_exclusion(str(pathlib.Path(__file__).parents[1]) + os.sep)

# These only run their body, whose arguments and results are their own.
CALLS = frozenset({
    "checkpoint", "closed_call", "eval_jaxpr", "jaxnorms_linear_call", "jaxnorms_pullback", "jit",
})  # fmt: skip
# So do these, until they are differentiated.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

# These give their operand back, perhaps in another place.
MOVES = frozenset({"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"})

# Each element of a result of these depends only on the same element of the operands.
ELEMENTWISE = frozenset({
    "Frexp", "Ldexp", "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan",
    "atan2", "atanh", "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "ceil", "clamp",
    "complex", "conj", "convert_element_type", "cos", "cosh", "cospi", "digamma", "div", "eq",
    "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "fma", "fmuladd", "ge", "gt", "imag",
    "integer_pow", "is_finite", "jaxnorms_results", "jaxnorms_rounding", "le", "le_to", "lgamma",
    "log", "log1p", "log2", "logistic", "lt", "lt_to", "max", "min", "mul", "ne", "neg",
    "nextafter", "not", "one_minus_square", "optimization_barrier", "or", "polygamma", "polynomial",
    "pow", "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi", "sqrt",
    "square", "stop_gradient", "sub", "tan", "tanh", "xor",
}) | MOVES  # fmt: skip

# With the upgrade flags, one primitive stands for all of these, and holds an object of that class.
_HIGH_LEVEL = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "Scan3": "scan",
}


def name_of(eqn: JaxprEqn) -> str:
    name = eqn.primitive.name
    if name == "call_hi_primitive":
        name = type(eqn.params["_prim"]).__name__
        return _HIGH_LEVEL.get(name, name)
    return "checkpoint" if name == "remat2" else name


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if eqn.primitive.name == "call_hi_primitive" else eqn.params


def body_of(eqn: JaxprEqn) -> Any:
    """The jaxpr of a call or a scan."""
    params = params_of(eqn)
    return params.get("jaxpr") or params["call_jaxpr"]


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Any]:
    params = params_of(eqn)
    return jaxprs_in_params({"jaxpr": params["traced"].jaxpr} if "traced" in params else params)


def split_scan(eqn: JaxprEqn) -> Sequence[list[int]]:
    """The positions of a scan's constants, of its carry, and of what it scans over."""
    params, places = params_of(eqn), list(range(len(eqn.invars)))
    if "extensives" in params:  # The carry is held in references, which are constants.
        consts, xs = ([i for i in places if params["extensives"][i] == flag] for flag in (0, 1))
        return consts, [], xs
    if "ft_in" in params:
        return list(map(list, params["ft_in"].update(places).unpack()))
    return older_jax.split_by_counts(params, places)


def body_arguments(eqn: JaxprEqn, consts: list[Any], carry: list[Any], xs: list[Any]) -> list[Any]:
    """The arguments of a scan's body, in its own order."""
    args = dict(zip(itertools.chain(*split_scan(eqn)), consts + carry + xs, strict=True))
    return [args[i] for i in sorted(args)]


def scan_like(eqn: JaxprEqn, step: Callable[..., Any], init: Any, xs: Any) -> tuple[Any, Any]:
    """A scan with another body, and with the length and direction of this one."""
    options = {key: params_of(eqn)[key] for key in ("length", "reverse", "unroll")}
    return lax.scan(step, init, xs, **options)


def described(eqn: JaxprEqn, within: Sequence[JaxprEqn] = ()) -> str:
    """An operation and the line of the user's that it comes from, or that it is the gradient of."""
    # One inside a function of JAX's has no such line, but the call of that function has.
    places = (source_info_util.summarize(x.source_info) for x in (eqn, *reversed(within)))
    place = next(filter(None, places), "").rpartition("/")[2]
    return f"`{name_of(eqn)}` at {place}" if place else f"`{name_of(eqn)}`"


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
