"""Reads what makes an operand from the program under construction, and can make it again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxnorms._kernels.call import Origin

# The results of these are in memory, and so are those of anything with a region, such as a loop or
# a reduction. The list has every operation that could not be run twice.
_STORES = {"sdy.all_reduce"} | {
    f"stablehlo.{name}"
    for name in (
        "all_gather", "all_to_all", "cholesky", "collective_broadcast", "collective_permute",
        "composite", "concatenate", "constant", "convolution", "custom_call", "dynamic_slice",
        "dynamic_update_slice", "fft", "gather", "infeed", "optimization_barrier", "recv", "rng",
        "rng_bit_generator", "triangular_solve",
    )
}  # fmt: skip
_VIEWS = {"sdy.sharding_constraint", "stablehlo.reshape"}

# The functions whose arguments are in memory: the program, a branch, and a loop's body.
_ENTRIES = ("main", "cond", "closed_call", "eval_jaxpr")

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


def retry_unless(
    ok: Array, results: Sequence[Array], fun: Callable[..., Sequence[Array]], *operands: Array
) -> list[Array]:
    """`results` if `ok`, and else `fun(*operands)`. It is for use in a route.

    `lax.cond` would have XLA write out every operand. This branch makes them anew from what is
    stored, so that the program pays nothing for it until it is taken.
    """
    return _retry.bind(ok.astype(np.int32), *results, *operands, fun=fun, count=len(results))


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
    if op.name == "stablehlo.dot_general":  # where its factors cost little to keep
        sizes = [math.prod(ir.ShapedType(x.type).shape) for x in (*op.operands, op.result)]
        return 0 < sizes[0] + sizes[1] <= 2 * sizes[2]
    return op.name not in _STORES and not len(op.regions)


def _made_again(x: ir.Value, functions: ir.SymbolTable) -> ir.Value:
    copies: dict[Any, Any] = {}

    def copy(value: ir.Value) -> ir.Value:
        op = _maker(value)
        if op not in copies:
            constant = op is not None and op.name == "stablehlo.constant"
            if op is None or len(copies) >= _LONGEST or not (constant or _fuses(op, functions)):
                # Without it, XLA would merge the copies with their originals, or run the branch
                # in any case.
                return stablehlo.optimization_barrier([value])
            copies[op] = None  # counts towards the limit while its operands are copied
            operands = [copy(operand) for operand in op.operands]
            copies[op] = op.clone()
            for i, operand in enumerate(operands):
                copies[op].operands[i] = operand
        return copies[op].results[ir.OpResult(value).result_number]

    return copy(x)


def _lower_retry(ctx: Any, ok: ir.Value, *values: ir.Value, fun: Any, count: int) -> Any:
    branch = stablehlo.CaseOp([value.type for value in values[:count]], ok, num_branches=2)
    with ir.InsertionPoint(branch.regions[1].blocks.append()):
        stablehlo.return_(values[:count])
    with ir.InsertionPoint(branch.regions[0].blocks.append()):
        operands = [_made_again(x, ctx.module_context.symbol_table) for x in values[count:]]
        inner = ctx.replace(avals_in=ctx.avals_in[1 + count :])
        stablehlo.return_(mlir.lower_fun(jax.enable_x64(True)(fun))(inner, *operands))
    return branch.results


_retry = Primitive("jaxnorms_retry")
_retry.multiple_results = True
_retry.def_abstract_eval(lambda ok, *values, fun, count: values[:count])
mlir.register_lowering(_retry, _lower_retry, cacheable=False)
