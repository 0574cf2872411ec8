"""Takes a sum again, in a branch, for the slices that left the range.

`lax.cond` would have XLA write out every operand on every run. This branch instead makes the
operands again from what is stored, so the program pays nothing for it until it is taken. XLA may
round the copies differently from their originals, which is why the branch is fenced in:

- Only CPU routes use it, and only for static shapes.
- Only the operations that `origins.py` lists are copied.
- A slice that was in range keeps its first result, so that it does not depend on its neighbours.
- Nothing is copied inside `never_remade()`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxnorms._core.origins import LONGEST_FUSION, fuses, is_constant, maker, or_else

_NEVER_REMADE = "jaxnorms_never_remade"


def retry_unless(
    in_range: Array, results: Sequence[Array], fun: Callable[..., Sequence[Array]], *operands: Any
) -> list[Array]:
    """`results` where `in_range`, and `fun(*operands)` elsewhere. It is for use in a route."""
    any_outside = (~in_range).any().astype(np.int32)
    leaves, tree = jax.tree.flatten(operands)
    on_leaves = lambda *xs: fun(*jax.tree.unflatten(tree, xs))
    return _retry.bind(any_outside, in_range, *results, *leaves, fun=on_leaves, count=len(results))


def never_remade() -> contextlib.AbstractContextManager[Any]:
    """A context whose kernels never make an operand again.

    The mark is XLA metadata, because JAX keeps that on each equation through every transform.
    """
    return set_xla_metadata(**{_NEVER_REMADE: True})


@or_else(None)
def _made_again(x: ir.Value, functions: ir.SymbolTable, limit: int) -> ir.Value:
    """Copies up to `limit` of the operations that make `x` to where the program is being built."""
    copies: dict[Any, Any] = {}

    def copy(value: ir.Value) -> ir.Value:
        op = maker(value)
        if op not in copies:
            if op is None or len(copies) >= limit or not (is_constant(op) or fuses(op, functions)):
                # Without the barrier, XLA would merge the copies with their originals, or run the
                # branch in any case.
                return stablehlo.optimization_barrier([value])
            copies[op] = None  # It counts towards the limit while its operands are copied.
            operands = [copy(operand) for operand in op.operands]
            copies[op] = op.clone()
            for i, operand in enumerate(operands):
                copies[op].operands[i] = operand
        return copies[op].results[ir.OpResult(value).result_number]

    return copy(x)


def _lower(ctx: Any, any_outside: ir.Value, *values: ir.Value, fun: Any, count: int) -> Any:
    in_range, results, operands = values[0], values[1 : 1 + count], values[1 + count :]

    def again(in_range: Array, *arrays: Array) -> list[Array]:
        pairs = zip(arrays[:count], fun(*arrays[count:]), strict=True)
        return [jnp.where(in_range, first, second) for first, second in pairs]

    branch = stablehlo.CaseOp([result.type for result in results], any_outside, num_branches=2)
    with ir.InsertionPoint(branch.regions[0].blocks.append()):
        stablehlo.return_(results)
    with ir.InsertionPoint(branch.regions[1].blocks.append()):
        marks = (ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata) or ()
        limit = 0 if _NEVER_REMADE in marks else LONGEST_FUSION
        copies = [
            _made_again(x, ctx.module_context.symbol_table, limit)
            or stablehlo.optimization_barrier([x])
            for x in operands
        ]
        lower = mlir.lower_fun(jax.enable_x64(True)(again))
        inner = ctx.replace(avals_in=ctx.avals_in[1:])
        stablehlo.return_(lower(inner, in_range, *results, *copies))
    return branch.results


_retry = Primitive("jaxnorms_retry")
_retry.multiple_results = True
_retry.def_abstract_eval(lambda any_outside, in_range, *values, fun, count: values[:count])
mlir.register_lowering(_retry, _lower, cacheable=False)
