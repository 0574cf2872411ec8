"""Gives a `jax.custom_vjp` forward mode, with no more rules than its own two.

A backward rule is a linear map, and the tangent is that map's transpose. So the tangent is left as
one linear primitive. Reverse mode transposes it, and so runs the backward rule as it was written.
Only in forward mode is it ever evaluated, with the same range and conventions at zero.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.checks import is_inexact
from jaxnorms._core.kernel import needs_x64

# From the saved arrays and some tangents or cotangents, to those at the other end.
Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A linear map and its transpose. The operands are `saved` arrays, and then tangents."""

    forward: Map
    backward: Map
    saved: int
    result_types: Sequence[Any]
    name: str

    def __repr__(self) -> str:
        return self.name


def in_both_modes(rule: Any, *static: Any, is_identity: bool = False) -> Callable[..., Any]:
    """`rule` of its other arguments.

    A rule that `is_identity` passes its tangents on, and its backward rule need not be linear.
    """

    @jax.custom_jvp
    def op(*args: Any) -> Any:
        return rule(*static, *args)

    # With this, an outer derivative of the result takes the rules too, and not that of `rule.fwd`.
    @jax.custom_jvp
    def result(out: Any, saved: Any, args: Any) -> Any:
        return out

    def with_tangent(out: Any, saved: Any, args: Any, tangents: Any) -> tuple[Any, Any]:
        backward = functools.partial(rule.bwd, *static)
        tangent = _tangent(rule.fun.__name__, backward, out, saved, tangents, is_identity)
        return result(out, saved, args), tangent

    # A rule that is not linear needs the cotangents of constants too.
    skip = not is_identity
    op.defjvp(lambda xs, ts: with_tangent(*rule.fwd(*static, *xs), xs, ts), symbolic_zeros=skip)
    result.defjvp(lambda xs, ts: with_tangent(*xs, ts[2]), symbolic_zeros=skip)
    return op


def _tangent(name: str, rule: Any, out: Any, saved: Any, tangents: Any, is_identity: bool) -> Any:
    """The tangent of `out`, given the backward `rule`. Zeros and integers are left out of it."""
    (saved, saved_tree), (out, out_tree) = jax.tree.flatten(saved), jax.tree.flatten(out)
    tangents, args_tree = jax.tree.flatten(tangents)
    types = [jax.typeof(x).to_tangent_aval() for x in out]
    moved = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    moved_types = {i: jax.typeof(t) for i, t in moved.items() if is_inexact(t.dtype)}
    results = [i for i, aval in enumerate(types) if is_inexact(aval.dtype)]

    def whole(found: Sequence[Array]) -> Any:
        given = dict(zip(results, found, strict=False))
        return out_tree.unflatten(given.get(i, SymbolicZero(t)) for i, t in enumerate(types))

    def backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        gradients = rule(saved_tree.unflatten(saved), whole(cotangents))
        # None stands for all the gradients of an argument that has none.
        found = args_tree.flatten_up_to(
            tuple(
                tree.unflatten([None] * tree.num_leaves) if gradient is None else gradient
                for gradient, tree in zip(gradients, args_tree.children(), strict=True)
            )
        )
        return [
            ad.zeros_like_aval(t) if found[i] is None else found[i] for i, t in moved_types.items()
        ]

    def forward(saved: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        if is_identity:
            return list(tangents[: len(results)])
        # Any point would do for a linear map, except that the rules mask a cotangent of zero.
        ones = [jnp.ones_like(ad.zeros_like_aval(types[i])) for i in results]
        return jax.vjp(functools.partial(backward, saved), ones)[1](list(tangents))[0]

    if not (moved_types and results):
        return whole([])
    derivative = _Derivative(forward, backward, len(saved), [types[i] for i in results], name)
    return whole(_primitive.bind(*saved, *(moved[i] for i in moved_types), of=derivative))


def _evaluate(*operands: Array, of: _Derivative) -> list[Array]:
    return of.forward(operands[: of.saved], operands[of.saved :])


def _lower(ctx: Any, *values: Any, of: _Derivative) -> Any:
    # The caller may have had 64 bits switched on for this op alone.
    wide = any(map(needs_x64, (*ctx.avals_in, *ctx.avals_out)))
    return mlir.lower_fun(jax.enable_x64(True)(_evaluate) if wide else _evaluate)(
        ctx, *values, of=of
    )


def _transpose(cotangents: Sequence[Any], *operands: Any, of: _Derivative) -> list[Array | None]:
    if all(isinstance(c, ad.Zero) for c in cotangents):
        return [None] * len(operands)
    found = of.backward(operands[: of.saved], [ad.instantiate_zeros(c) for c in cotangents])
    pairs = zip(operands, [None] * of.saved + found, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, of: _Derivative) -> Any:
    """The product rule, for a map that is linear in its last operands."""
    saved, linear, terms = primals[: of.saved], primals[of.saved :], []
    if not all(isinstance(t, ad.Zero) for t in tangents[of.saved :]):
        given = map(ad.instantiate_zeros, tangents[of.saved :])
        terms.append(_primitive.bind(*saved, *given, of=of))
    if moved := {i: t for i, t in enumerate(tangents[: of.saved]) if not isinstance(t, ad.Zero)}:
        at = lambda chosen: of.forward([chosen.get(i, x) for i, x in enumerate(saved)], linear)
        terms.append(jax.jvp(at, [{i: saved[i] for i in moved}], [moved])[1])
    total = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return _primitive.bind(*primals, of=of), total


def _batch(axis: Any, operands: Sequence[Array], dims: BatchAxes, *, of: _Derivative) -> Any:
    if all(dim is None for dim in dims):
        return _primitive.bind(*operands, of=of), [None] * len(of.result_types)
    saved_dims, dims = list(dims[: of.saved]), list(dims[of.saved :])
    vmap = functools.partial(jax.vmap, axis_name=axis.name, spmd_axis_name=axis.spmd_name)

    def forward(saved: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return vmap(of.forward, (saved_dims, dims))(list(saved), list(tangents))

    def backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        found = vmap(of.backward, (saved_dims, 0))(list(saved), list(cotangents))
        pairs = zip(found, dims, strict=True)
        return [x.sum(0) if dim is None else jnp.moveaxis(x, 0, dim) for x, dim in pairs]

    types = [unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in of.result_types]
    batched = dataclasses.replace(of, forward=forward, backward=backward, result_types=types)
    return _primitive.bind(*operands, of=batched), [0] * len(types)


_primitive = Primitive("jaxnorms_tangent")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, of: of.result_types)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _differentiate
batching.fancy_primitive_batchers[_primitive] = _batch
