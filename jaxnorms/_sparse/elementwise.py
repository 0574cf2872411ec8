"""Finds out whether a jaxpr treats each element of some of its inputs on its own."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

_ELEMENTWISE = {
    "abs", "add", "add_any", "and", "atan2", "cbrt", "ceil", "clamp", "complex", "conj",
    "convert_element_type", "copy", "cos", "cosh", "div", "eq", "erf", "erf_inv", "erfc", "exp",
    "exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow", "le", "log", "log1p", "logistic",
    "lt", "max", "min", "mul", "name", "ne", "neg", "nextafter", "not", "or", "pow", "pvary",
    "real", "reduce_precision", "rem", "reshard", "round", "rsqrt", "select_n",
    "sharding_constraint", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub", "tan",
    "tanh", "xor",
}  # fmt: skip
_CALLS = frozenset(
    {"checkpoint", "closed_call", "cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
)


class NotElementwise(Exception):
    """Holds the name of an input, and the operation that mixes its elements."""


def trace_elements(jaxpr: Any, names: Sequence[str | None]) -> list[str | None]:
    """Follows the named inputs to the outputs, and raises `NotElementwise` where one is mixed."""
    env = dict(zip(jaxpr.invars, names, strict=True))

    def name_of(atom: Any) -> str | None:
        return None if isinstance(atom, Literal) else env.get(atom)

    for eqn in jaxpr.eqns:
        operation, inputs = eqn.primitive.name, [name_of(atom) for atom in eqn.invars]
        name = next(filter(None, inputs), None)
        # Rows that are left out have a finite gradient, so they cannot change a test for that.
        if name is None or operation == "is_finite":
            continue
        if operation in _CALLS:
            branches = [
                trace_elements(inner, inputs[len(inputs) - len(inner.invars) :])
                for inner in jaxprs_in_params(eqn.params)
            ]
            outputs = [next(filter(None, names), None) for names in zip(*branches, strict=True)]
        elif operation in _ELEMENTWISE or (
            operation == "broadcast_in_dim"
            and eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
        ):
            outputs = [name] * len(eqn.outvars)
        else:
            raise NotElementwise(name, operation)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [name_of(atom) for atom in jaxpr.outvars]
