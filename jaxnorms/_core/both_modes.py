"""Gives a `jax.custom_vjp` forward mode, from its own two rules.

A backward rule is a linear map, and the tangent is that map's transpose. So the tangent is left as
one linear primitive. Reverse mode transposes it, and so runs the backward rule as it was written.
Only in forward mode is it ever evaluated, with the same range and conventions at zero.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxnorms._core import older_jax
from jaxnorms._core.checks import is_inexact
from jaxnorms._core.linear_maps import LinearMap, added, tangent


class Shortcut(NamedTuple):
    """A better way to the tangent of a rule's result, from those of some of its arguments.

    The transpose of a backward rule has none of our kernels, and may hold large temporaries. Where
    the derivative is symmetric, as that of a clip is, the backward kernels give the tangent too.

    Attributes:
        arguments: Their positions, after the static ones.
        tangent: Maps the static arguments, what the forward rule saved, and those tangents, with
            None for an argument that does not move. It gives None to leave them to the transpose.
    """

    arguments: tuple[int, ...]
    tangent: Callable[..., Any]

    @staticmethod
    def symmetric(backward: Callable[..., Any]) -> "Shortcut":
        """For a rule's first argument. JAX's gradient of a complex one is the conjugate."""
        return Shortcut((0,), lambda *args: backward(*args[:-1], args[-1].conj())[0].conj())


def in_both_modes(rule: Any, *static: Any) -> Callable[..., Any]:
    """`rule` of its other arguments.

    The `custom_jvp` follows the rule's call, which is then dead code in a derivative. If it held
    that call, JAX would lower it apart, and the kernels could not see what makes their operands.
    """

    @jax.custom_jvp
    def result(out: Any, args: Any, saved: Any) -> Any:
        return older_jax.with_derivative_of(op, out, args)

    def jvp(operands: Any, tangents: Any) -> tuple[Any, Any]:
        out, args, saved = operands
        if saved is None:
            out, saved = rule.fwd(*static, *args)
        # Calling `result` again makes a higher derivative use these rules too. JAX would otherwise
        # differentiate the body of `rule.fwd`.
        return result(out, args, saved), _tangent(rule, static, out, saved, tangents[1])

    def op(*args: Any) -> Any:
        return result(rule(*static, *jax.lax.stop_gradient(args)), args, None)

    result.defjvp(jvp, symbolic_zeros=True)
    return op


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
        if rule.shortcut and moved.keys() & rule.shortcut.arguments:
            given = map(moved.get, rule.shortcut.arguments)
            found = rule.shortcut.tangent(*static, jax.tree.unflatten(saved_tree, saved), *given)
            if found is not None:
                terms.append(jax.tree.leaves(found))
                moved = {i: t for i, t in moved.items() if i not in rule.shortcut.arguments}
        if moved:
            # Any point would do for a linear map, except that the rules mask a cotangent of zero.
            ones = [jnp.ones_like(ad.zeros_like_aval(aval)) for aval in results]
            terms += jax.vjp(functools.partial(gradients, saved, list(moved)), ones)[1](moved)
        return added(terms)

    backward = lambda saved, cotangents: jax.tree.leaves(gradients(saved, moved_types, cotangents))
    derivative = LinearMap(
        forward, backward, len(saved), results, rule.fun.__name__, rule.has_transpose
    )
    return whole(tangent(*saved, *operands, of=derivative))
