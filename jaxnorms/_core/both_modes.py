"""Gives a `jax.custom_vjp` forward mode, from its own two rules.

A backward rule is a linear map, and the tangent is that map's transpose. So the tangent is left as
one linear primitive. Reverse mode transposes it, and so runs the backward rule as it was written.
Only in forward mode is it ever evaluated, with the same range and conventions at zero.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from jaxnorms._core.checks import is_inexact
from jaxnorms._core.kernel import jvp_of_moving, needs_x64
from jaxnorms._core.vmaps import BatchAxes


class Shortcut(NamedTuple):
    """A faster way to the tangent of a rule's result, from that of one argument.

    XLA's transpose of a backward rule has none of our kernels. But where the derivative is
    symmetric, as that of a clip is, those kernels give the tangent too.

    Attributes:
        argument: Its position, after the static ones.
        tangent: Maps the static arguments, what the forward rule saved, and that tangent.
    """

    argument: int
    tangent: Callable[..., Any]

    @staticmethod
    def symmetric(backward: Callable[..., Any]) -> "Shortcut":
        """For a rule's first argument. JAX's gradient of a complex one is the conjugate."""
        return Shortcut(0, lambda *args: backward(*args[:-1], args[-1].conj())[0].conj())


def in_both_modes(rule: Any, *static: Any) -> Callable[..., Any]:
    """`rule` of its other arguments.

    The `custom_jvp` follows the rule's call, which is then dead code in a derivative. If it held
    that call, JAX would lower it apart, and the kernels could not see what makes their operands.
    """

    @jax.custom_jvp
    def result(out: Any, args: Any, saved: Any) -> Any:
        return out

    def jvp(operands: Any, tangents: Any) -> tuple[Any, Any]:
        out, args, saved = operands
        if saved is None:
            out, saved = rule.fwd(*static, *args)
        # So an outer derivative of the result takes these rules too, and not that of `rule.fwd`.
        return result(out, args, saved), _tangent(rule, static, out, saved, tangents[1])

    result.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: result(rule(*static, *jax.lax.stop_gradient(args)), args, None)


def _tangent(rule: Any, static: Any, out: Any, saved: Any, tangents: tuple[Any, ...]) -> Any:
    """The tangent of `out`. Arguments that do not move, and integer results, are left out."""
    types = jax.tree.map(lambda x: jax.typeof(x).to_tangent_aval(), out)
    results = [aval for aval in jax.tree.leaves(types) if is_inexact(aval.dtype)]
    moves = lambda t: not isinstance(t, SymbolicZero) and is_inexact(t.dtype)
    moved = {i: t for i, t in enumerate(tangents) if any(map(moves, jax.tree.leaves(t)))}
    if not (moved and results):
        return jax.tree.map(SymbolicZero, types)
    moved = jax.tree.map(lambda t: t if moves(t) else ad.zeros_like_aval(t.aval), moved)
    moved_types = jax.tree.map(jax.typeof, moved)
    (saved, saved_tree), (operands, moved_tree) = jax.tree.flatten(saved), jax.tree.flatten(moved)

    def whole(arrays: Sequence[Array]) -> Any:
        given = iter(arrays)
        return jax.tree.map(
            lambda t: next(given) if is_inexact(t.dtype) else SymbolicZero(t), types
        )

    def gradients(saved: Sequence[Array], wanted: Iterable[int], cotangents: Any) -> dict[int, Any]:
        found = rule.bwd(*static, jax.tree.unflatten(saved_tree, saved), whole(cotangents))
        zeros = lambda i: jax.tree.map(ad.zeros_like_aval, moved_types[i])
        return {i: zeros(i) if found[i] is None else found[i] for i in wanted}

    def forward(saved: Sequence[Array], operands: Sequence[Array]) -> list[Array]:
        moved, terms = jax.tree.unflatten(moved_tree, operands), []
        if rule.shortcut and rule.shortcut.argument in moved:
            given = jax.tree.unflatten(saved_tree, saved), moved.pop(rule.shortcut.argument)
            terms.append(jax.tree.leaves(rule.shortcut.tangent(*static, *given)))
        if moved:
            # Any point would do for a linear map, except that the rules mask a cotangent of zero.
            ones = [jnp.ones_like(ad.zeros_like_aval(aval)) for aval in results]
            terms += jax.vjp(functools.partial(gradients, saved, list(moved)), ones)[1](moved)
        return _added(terms)

    backward = lambda saved, cotangents: jax.tree.leaves(gradients(saved, moved_types, cotangents))
    derivative = _Derivative(forward, backward, len(saved), results, rule.fun.__name__)
    return whole(_primitive.bind(*saved, *operands, of=derivative))


# From the saved arrays and some tangents or cotangents, to those at the other end.
_Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A linear map and its transpose. The operands are `saved` arrays, and then tangents."""

    forward: _Map
    backward: _Map
    saved: int
    result_types: Sequence[Any]
    name: str

    def __repr__(self) -> str:
        return self.name


def _added(terms: Sequence[Sequence[Array]]) -> list[Array]:
    return [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _evaluate(*operands: Array, of: _Derivative) -> list[Array]:
    return of.forward(operands[: of.saved], operands[of.saved :])


def _lower(ctx: Any, *values: Any, of: _Derivative) -> Any:
    evaluate = jax.enable_x64(True)(_evaluate) if needs_x64(ctx) else _evaluate
    return mlir.lower_fun(evaluate)(ctx, *values, of=of)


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
    if not all(isinstance(t, ad.Zero) for t in tangents[: of.saved]):
        of_saved = lambda *xs: of.forward(xs, linear)
        terms.append(jvp_of_moving(of_saved, saved, tangents[: of.saved])[1])
    return _primitive.bind(*primals, of=of), _added(terms)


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
    results = _primitive.bind(*operands, of=batched)
    # JAX goes wrong if a tangent has a batch axis that its result lacks, as one of several may.
    if len(results) == 1 or None not in saved_dims + dims:
        return results, [0] * len(results)
    varies: list[bool] = []

    def probe(*members: Array) -> None:
        varies.extend(getattr(x, "batch_dim", None) is not None for x in _evaluate(*members, of=of))

    jax.eval_shape(vmap(probe, (*saved_dims, *dims)), *operands)
    results = [x if flag else _first_member(x) for x, flag in zip(results, varies, strict=True)]
    return results, [0 if flag else None for flag in varies]


def _first_member(x: Array) -> Array:
    """`x[0]`, even of a batch that is split over a mesh."""
    is_first = jax.lax.broadcasted_iota(np.int32, (x.shape[0], *[1] * (x.ndim - 1)), 0) == 0
    return jnp.where(is_first, x, 0).sum(0)


_primitive = Primitive("jaxnorms_tangent")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, of: of.result_types)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _differentiate
batching.fancy_primitive_batchers[_primitive] = _batch
