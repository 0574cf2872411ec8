"""Reads what makes an operand from the program under construction, and can make it again."""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxnorms._kernels.call import Origin

# The results of these are in memory, and so are those of anything with a region, such as a loop or
# a reduction. The list has every operation that could not be run twice.
_STORES = {"sdy.all_reduce", "stablehlo.all_gather", "stablehlo.all_to_all"} | {
    f"stablehlo.{name}"
    for name in (
        "cholesky", "collective_broadcast", "collective_permute", "composite", "concatenate",
        "constant", "convolution", "custom_call", "dot_general", "dynamic_slice",
        "dynamic_update_slice", "fft", "gather", "infeed", "optimization_barrier", "recv", "rng",
        "rng_bit_generator", "triangular_solve",
    )
}  # fmt: skip
_VIEWS = {"sdy.sharding_constraint", "stablehlo.reshape"}

# The functions whose arguments are in memory: the program, and the names of a loop's body.
_ENTRIES = ("main", "closed_call", "eval_jaxpr")

# XLA writes out part of a longer expression anyway.
_LONGEST = 64


def origin_of(value: ir.Value, functions: ir.SymbolTable) -> Origin:
    while (op := _maker(value)) is not None and op.name in _VIEWS:
        value = op.operands[0]
    if op is None:
        holder = ir.BlockArgument(value).owner.owner.operation
        inner = holder.name == "func.func" and not _symbol(holder, "sym_name").startswith(_ENTRIES)
        return Origin.UNKNOWN if inner else Origin.STORED
    if _fuses(op, functions):
        return Origin.COMPUTED
    if op.name == "func.call":
        returned = _body(op, functions)[-1].operands[ir.OpResult(value).result_number]
        return Origin.STORED if origin_of(returned, functions) == Origin.STORED else Origin.UNKNOWN
    return Origin.STORED


def again(x: Array) -> Array:
    """`x`, made anew from what is stored. In a branch, that keeps `x` from being written out."""
    return _again.bind(x)


def _maker(value: ir.Value) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _symbol(op: Any, attribute: str) -> str:
    return op.attributes[attribute].value


def _body(call: Any, functions: ir.SymbolTable) -> list[Any]:
    function = functions[_symbol(call, "callee")]
    return [op.operation for op in function.regions[0].blocks[0].operations]


def _fuses(op: Any, functions: ir.SymbolTable) -> bool:
    """Whether XLA can compute the result of `op` where it is used."""
    if op.name == "func.call":
        return all(
            _fuses(inner, functions) or inner.name == "stablehlo.constant"
            for inner in _body(op, functions)
        )
    return op.name not in _STORES and not len(op.regions)


def _copy(ctx: Any, x: ir.Value) -> list[ir.Value]:
    functions = ctx.module_context.symbol_table
    copies: dict[Any, Any] = {}

    def copy(value: ir.Value) -> ir.Value:
        op = _maker(value)
        if op not in copies:
            constant = op is not None and op.name == "stablehlo.constant"
            if op is None or len(copies) >= _LONGEST or not (constant or _fuses(op, functions)):
                return value
            copies[op] = None  # counts towards the limit while its operands are copied
            operands = [copy(operand) for operand in op.operands]
            copies[op] = op.clone()
            for i, operand in enumerate(operands):
                copies[op].operands[i] = operand
        return copies[op].results[ir.OpResult(value).result_number]

    return [copy(x)]


_again = Primitive("jaxnorms_again")
_again.def_abstract_eval(lambda x: x)
mlir.register_lowering(_again, _copy, cacheable=False)
