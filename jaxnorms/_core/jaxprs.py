"""Makes and reads jaxprs in the same way on every supported JAX, and under its upgrade flags."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

# Caches a trace, and leaves no call in the jaxpr to hide what produced a kernel's operands.
inline_jit = functools.partial(
    jax.jit, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
)

# These only run their body, whose arguments and results are their own.
CALLS = frozenset({"checkpoint", "closed_call", "eval_jaxpr", "jaxnorms_linear_call", "jit"})
# So do these, until they are differentiated.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

# These give their operand back, perhaps in another place.
MOVES = frozenset({"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"})

# Each element of a result of these depends only on the same element of the operands.
ELEMENTWISE = frozenset({
    "Frexp", "Ldexp", "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan",
    "atan2", "atanh", "bitcast_convert_type", "cbrt", "ceil", "clamp", "complex", "conj",
    "convert_element_type", "cos", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp",
    "exp2", "expm1", "floor", "fma", "fmuladd", "ge", "gt", "imag", "integer_pow", "is_finite",
    "le", "le_to", "lgamma", "log", "log1p", "log2", "logistic", "lt", "lt_to", "max", "min", "mul",
    "ne", "neg", "nextafter", "not", "one_minus_square", "optimization_barrier", "or", "polynomial",
    "pow", "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square",
    "stop_gradient", "sub", "tan", "tanh", "xor",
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


def split_scan(eqn: JaxprEqn, operands: list[Any]) -> tuple[list[int], list[int], list[int]]:
    """The positions of a scan's constants, of its carry, and of what it scans over."""
    params, places = params_of(eqn), list(range(len(operands)))
    if "extensives" in params:  # The carry is held in references, which are constants.
        consts, xs = ([i for i in places if params["extensives"][i] == flag] for flag in (0, 1))
        return consts, [], xs
    if "ft_in" in params:
        consts, carry, xs = map(list, params["ft_in"].update(places).unpack())
        return consts, carry, xs
    first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
    return places[:first], places[first:last], places[last:]
