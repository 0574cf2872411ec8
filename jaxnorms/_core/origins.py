"""Reads what makes an operand from the StableHLO under construction.

XLA cannot fuse through a native call or a branch, so the choice of a route asks whether an operand
is in memory anyway. The answer only selects among routes, which all give the same result.
"""

import enum
import functools
import math
import re
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir


class Origin(enum.Enum):
    """Where an operand comes from."""

    STORED = enum.auto()  # It is in memory whatever we do.
    COMPUTED = enum.auto()  # XLA could fuse what makes it into a sum, and never write it out.
    SLICED = enum.auto()  # It is part of a stored array. XLA copies that out before it sums.
    UNKNOWN = enum.auto()  # It may be either, as the argument of an inner `jit` may.


# XLA computes these where their result is used. They have no effects, and so can be run twice.
_FUSIBLE = {
    f"stablehlo.{name}"
    for name in (
        "abs", "add", "and", "atan2", "bitcast_convert", "broadcast_in_dim", "cbrt", "ceil",
        "clamp", "compare", "complex", "convert", "cosine", "count_leading_zeros", "divide",
        "exponential", "exponential_minus_one", "floor", "imag", "iota", "is_finite", "log",
        "log_plus_one", "logistic", "maximum", "minimum", "multiply", "negate", "not", "or", "pad",
        "popcnt", "power", "real", "reduce_precision", "remainder", "reshape", "reverse",
        "round_nearest_afz", "round_nearest_even", "rsqrt", "select", "shift_left",
        "shift_right_arithmetic", "shift_right_logical", "sign", "sine", "slice", "sqrt",
        "subtract", "tan", "tanh", "transpose", "xor",
    )
} | {
    f"chlo.{name}"
    for name in (
        "acos", "acosh", "asin", "asinh", "atan", "atanh", "conj", "cosh", "erf", "erf_inv", "erfc",
        "next_after", "sinh", "square", "tan",
    )
} | {"sdy.sharding_constraint"}  # fmt: skip

# The result of one of these is the memory of its operand.
_VIEWS = {"sdy.sharding_constraint", "stablehlo.reshape"}

# The names that JAX gives to the functions whose arguments are in memory: the program, a `cond`,
# and the body of a `scan`. A name that is taken gets a number. tests/core/test_origins.py fails if
# JAX renames one.
_STORED_ARGUMENTS = re.compile(r"main|(cond|closed_call|eval_jaxpr)(_\d+)?")

# The attributes that JAX gives to a donated argument. The same tests hold these names.
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")

# XLA writes out part of an expression of more operations than this anyway.
LONGEST_FUSION = 64


def or_else(default: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Has a reader of StableHLO give `default` if it fails.

    JAX does not promise to keep its MLIR bindings as they are. A change in them must cost only
    speed, and tests/core/test_origins.py notices it.
    """

    def guard(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def guarded(*args: Any) -> Any:
            try:
                return read(*args)
            except Exception:
                return default

        return guarded

    return guard


@or_else(Origin.UNKNOWN)
def origin_of(value: ir.Value, functions: ir.SymbolTable) -> Origin:
    source, order = _before_transposes(value)
    value = _viewed(value if order else source)
    if (op := maker(value)) is None:
        holder = _holder(value)
        if holder.name != "func.func":  # It is a loop or a `shard_map`.
            return Origin.STORED
        stored = _STORED_ARGUMENTS.fullmatch(ir.StringAttr(holder.attributes["sym_name"]).value)
        return Origin.STORED if stored else Origin.UNKNOWN
    if op.name == "stablehlo.slice" and _is_in_memory(op.operands[0], functions):
        return Origin.SLICED
    if fuses(op, functions):
        return Origin.COMPUTED
    if op.name == "func.call":
        returned = _called(op, functions)[-1].operands[ir.OpResult(value).result_number]
        return Origin.STORED if _is_in_memory(returned, functions) else Origin.UNKNOWN
    return Origin.STORED


def _is_in_memory(value: ir.Value, functions: ir.SymbolTable) -> bool:
    return origin_of(value, functions) == Origin.STORED


@or_else(None)
def order_of(value: ir.Value, functions: ir.SymbolTable) -> tuple[int, ...] | None:
    """If `value` is `stored.transpose(order)`, that order."""
    source, order = _before_transposes(value)
    return order if order and _is_in_memory(source, functions) else None


def _before_transposes(value: ir.Value) -> tuple[ir.Value, tuple[int, ...] | None]:
    """What `value` is a transpose of, and in which order, or None if the transposes cancel."""
    same = order = tuple(range(ir.ShapedType(value.type).rank))
    while (op := maker(value)) is not None and op.name == "stablehlo.transpose":
        step = list(ir.DenseI64ArrayAttr(op.attributes["permutation"]))
        value, order = op.operands[0], tuple(step[axis] for axis in order)
    return value, None if order == same else order


def fuses(op: Any, functions: ir.SymbolTable) -> bool:
    """Whether XLA can compute the result of `op` where it is used."""
    if op.name == "func.call":
        # Each of a function's many results may go to a kernel, so a long one must not be read.
        if len(body := _called(op, functions)) > 2 * LONGEST_FUSION:
            return False
        *steps, _ = (step.operation for step in body if not is_constant(step.operation))
        return len(steps) <= LONGEST_FUSION and all(fuses(step, functions) for step in steps)
    if op.name == "stablehlo.dot_general":  # Its factors must cost little to keep.
        lhs, rhs, result = (
            math.prod(ir.ShapedType(x.type).shape) for x in (*op.operands, op.result)
        )
        return 0 < lhs + rhs <= 2 * result
    return op.name in _FUSIBLE


def _called(call: Any, functions: Any) -> Any:
    """The operations of the function that is called, of which the last returns its results."""
    return functions[call.attributes["callee"].value].regions[0].blocks[0].operations


@or_else(False)
def is_borrowed(value: ir.Value) -> bool:
    """Whether `value` is an argument of the whole program that was not donated.

    XLA cannot write a result over such an array, as it can over one that the program made.
    """
    value = _viewed(value)
    if maker(value) is not None or (holder := _holder(value)).name != "func.func":
        return False
    if ir.StringAttr(holder.attributes["sym_name"]).value != "main":
        return False
    if "arg_attrs" not in holder.attributes:
        return True
    own = ir.ArrayAttr(holder.attributes["arg_attrs"])[ir.BlockArgument(value).arg_number]
    return not any(mark in ir.DictAttr(own) for mark in _DONATED)


def _viewed(value: ir.Value) -> ir.Value:
    while (op := maker(value)) is not None and op.name in _VIEWS:
        value = op.operands[0]
    return value


def _holder(argument: ir.Value) -> Any:
    """The function, loop or `shard_map` that this is an argument of."""
    return ir.BlockArgument(argument).owner.owner.operation


def maker(value: ir.Value) -> Any:
    """The operation whose result is `value`, or None for an argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def is_constant(op: Any) -> bool:
    return op.name == "stablehlo.constant"
