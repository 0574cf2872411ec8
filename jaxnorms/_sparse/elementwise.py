"""Finds out whether a jaxpr treats each element of certain arrays on its own."""

import math
from collections.abc import Collection
from typing import Any

from jaxnorms._common.jaxprs import inner_jaxprs, name_of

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
    {"checkpoint", "closed_call", "cond", "custom_jvp_call", "custom_vjp_call", "jit"}
)


def first_mixing(jaxpr: Any, sizes: Collection[int]) -> tuple[int, str] | None:
    """The first operation that is not elementwise on an array with an axis of one of `sizes`.

    Returns that size and the operation's name, or None if there is none.
    """
    finite_flags = set()
    for eqn in jaxpr.eqns:
        name = name_of(eqn)
        shapes = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
        size = next((size for shape in shapes for size in shape if size in sizes), None)
        if name == "is_finite":
            finite_flags.add(id(eqn.outvars[0]))
        elif name in _CALLS:
            for inner in inner_jaxprs(eqn):
                if found := first_mixing(inner, sizes):
                    return found
        elif not (
            size is None
            or name in _ELEMENTWISE
            or (
                name == "broadcast_in_dim"
                and (shapes[0] == shapes[-1] or math.prod(shapes[0]) == 1)
            )
            # Rows that are left out have a gradient of zero, which cannot change this test.
            or (name == "reduce_and" and id(eqn.invars[0]) in finite_flags)
        ):
            return size, name
    return None
