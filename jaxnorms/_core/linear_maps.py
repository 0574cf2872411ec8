"""Holds a rule's tangent and its pullback as two primitives, each the transpose of the other.

A backward rule tests its cotangent for zero, so JAX cannot see that it is linear. As a primitive
it can be transposed, and its derivatives can keep what is masked out of every order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxnorms._core import floats
from jaxnorms._core.derivatives import jvp_at_finite
from jaxnorms._core.kernel import needs_x64
from jaxnorms._core.vmaps import BatchAxes

# From the saved arrays and some tangents or cotangents, to those at the other end.
_Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """A map and its transpose. The operands are `saved` arrays, and then those that it maps.

    Attributes:
        forward: The map.
        backward: Its transpose, or for a rule that only stands for one, what runs in its place.
        saved: How many of the operands it is not linear in.
        result_types: Those of `forward`.
        name: Shown in jaxprs.
        has_transpose: Whether `backward` is truly linear.
    """

    forward: _Map
    backward: _Map
    saved: int
    result_types: Sequence[Any]
    name: str
    has_transpose: bool = True

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, *operands: Array) -> list[Array]:
        return self.forward(operands[: self.saved], operands[self.saved :])


def tangent(*operands: Array, of: LinearMap) -> list[Array]:
    """Reverse mode only transposes this, so its map is not traced unless it is evaluated."""
    return _tangent_primitive.bind(*operands, of=of)


def _pullback(*operands: Array, of: LinearMap) -> list[Array]:
    """This has its map's jaxpr, so that JAX can drop dead code and our transforms can read it."""
    if not any(isinstance(x, jax.core.Tracer) for x in operands):
        return of.evaluate(*operands)
    return _pullback_primitive.bind(*operands, of=of, jaxpr=jax.make_jaxpr(of.evaluate)(*operands))


def added(terms: Sequence[Sequence[Array]]) -> list[Array]:
    return [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _type_of(x: Any) -> Any:
    return x.aval if ad.is_undefined_primal(x) else jax.typeof(x)


def _transpose(
    other: Callable[..., list[Array]], cotangents: Any, *operands: Any, of: LinearMap, **_: Any
) -> list[Array | None]:
    if all(isinstance(c, ad.Zero) for c in cotangents):
        return [None] * len(operands)
    saved, cotangents = operands[: of.saved], [ad.instantiate_zeros(c) for c in cotangents]
    if of.has_transpose:
        types = list(map(_type_of, operands[of.saved :]))
        flipped = LinearMap(of.backward, of.forward, of.saved, types, of.name)
        found = other(*saved, *cotangents, of=flipped)
    else:
        found = of.backward(saved, cotangents)
    pairs = zip(operands, [None] * of.saved + list(found), strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _differentiate(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """The product rule.

    The term for the saved arrays is taken where all the operands are finite. It is then exactly
    zero for a masked slice, as is its transpose. A result that is not finite gets its NaN back.
    """
    of, results, terms = params["of"], primitive.bind(*primals, **params), []
    saved, linear = primals[: of.saved], primals[of.saved :]
    if not all(isinstance(t, ad.Zero) for t in tangents[of.saved :]):
        given = map(ad.instantiate_zeros, tangents[of.saved :])
        terms.append(primitive.bind(*saved, *given, **params))
    if not all(isinstance(t, ad.Zero) for t in tangents[: of.saved]):
        of_saved = lambda *xs: of.forward(xs, list(map(floats.finite_or_one, linear)))
        _, found = jvp_at_finite(of_saved, saved, tangents[: of.saved])
        terms.append(_with_nans_of(results, found))
    return results, added(terms)


def _with_nans_of(results: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
    """Makes a tangent NaN where its result is not finite."""

    def forward(results: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return [t + floats.nan_if_infinite(x) for x, t in zip(results, tangents, strict=True)]

    def backward(results: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        # A cotangent of zero masks its result. And a pullback's result of zero may be that of a
        # masked slice, to which the NaN in another op's tangent must not come back.
        pairs = zip(results, cotangents, strict=True)
        return [floats.masked(c, x) + floats.masked(floats.nan_if_infinite(x), c) for x, c in pairs]

    of = LinearMap(forward, backward, len(results), list(map(jax.typeof, tangents)), "with_nans")
    return tangent(*jax.lax.stop_gradient(results), *tangents, of=of)


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Array], dims: BatchAxes, **params: Any
) -> Any:
    of = params["of"]
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, **params), [None] * len(of.result_types)
    vmap = functools.partial(jax.vmap, axis_name=axis.name, spmd_axis_name=axis.spmd_name)
    varies: list[bool] = [True] * len(of.result_types)

    def parted(*members: Array) -> tuple[list[Any], list[Any]]:
        """JAX goes wrong if a tangent has a batch axis that its result lacks, as some may."""
        results = of.evaluate(*members)
        if len(results) > 1:
            varies[:] = [getattr(x, "batch_dim", None) is not None for x in results]
        pairs = list(zip(results, varies, strict=True))
        return [x if own else None for x, own in pairs], [None if own else x for x, own in pairs]

    def forward(saved: Sequence[Array], linear: Sequence[Array]) -> list[Array]:
        both = vmap(parted, tuple(dims), (0, None))(*saved, *linear)
        return [shared if own is None else own for own, shared in zip(*both, strict=True)]

    def backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        pairs = zip(cotangents, varies, strict=True)
        own = [x if flag else _in_first_member(x, axis) for x, flag in pairs]
        found = vmap(of.backward, (list(dims[: of.saved]), 0))(list(saved), own)
        placed = zip(found, dims[of.saved :], strict=True)
        return [x.sum(0) if dim is None else jnp.moveaxis(x, 0, dim) for x, dim in placed]

    batched = dataclasses.replace(of, forward=forward, backward=backward)
    if "jaxpr" in params:
        params["jaxpr"] = jax.make_jaxpr(batched.evaluate)(*operands)
    elif len(varies) > 1 and None in dims:
        jax.eval_shape(batched.evaluate, *operands)
    types = [
        unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) if flag else t
        for t, flag in zip(of.result_types, varies, strict=True)
    ]
    params["of"] = dataclasses.replace(batched, result_types=types)
    return primitive.bind(*operands, **params), [0 if flag else None for flag in varies]


def _in_first_member(x: Array, axis: Any) -> Array:
    """A batch of `x` and then zeros, even one that is split over a mesh."""
    batch = batching.bdim_at_front(x, None, axis.size, axis.explicit_mesh_axis)
    return jnp.where(
        jax.lax.broadcasted_iota(np.int32, (axis.size, *[1] * x.ndim), 0) == 0, batch, 0
    )


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = others[-1]  # What comes between varies with JAX.
    if not any(used):
        return [False] * len(eqn.invars), None
    of, closed = eqn.params["of"], eqn.params["jaxpr"]
    body, needed = partial_eval.dce_jaxpr(closed.jaxpr, used)
    jaxpr, kept = (
        ClosedJaxpr(body, closed.consts),
        lambda xs, flags: [*itertools.compress(xs, flags)],
    )

    def filled(given: Sequence[Array], flags: Sequence[bool], types: Sequence[Any]) -> list[Array]:
        """No result that is left depends on what was dropped, so zeros can stand in for it."""
        arrays = iter(given)
        return [
            next(arrays) if f else ad.zeros_like_aval(t) for f, t in zip(flags, types, strict=False)
        ]

    def backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        saved = filled(saved, needed[: of.saved], closed.in_avals)
        return kept(
            of.backward(saved, filled(cotangents, used, closed.out_avals)), needed[of.saved :]
        )

    forward = lambda saved, linear: jaxpr_as_fun(jaxpr)(*saved, *linear)
    smaller = LinearMap(forward, backward, sum(needed[: of.saved]), jaxpr.out_avals, of.name)
    variables = {"invars": kept(eqn.invars, needed), "outvars": kept(eqn.outvars, used)}
    return needed, eqn.replace(**variables, params={"of": smaller, "jaxpr": jaxpr})


def _run(*operands: Array, of: LinearMap, jaxpr: Any = None) -> list[Array]:
    return (of.evaluate if jaxpr is None else jaxpr_as_fun(jaxpr))(*operands)


def _lower(ctx: Any, *values: Any, **params: Any) -> Any:
    return mlir.lower_fun(jax.enable_x64(True)(_run) if needs_x64(ctx) else _run)(
        ctx, *values, **params
    )


def _define(name: str, transpose: Callable[..., list[Array]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(
        lambda *_, of, jaxpr=None: of.result_types if jaxpr is None else jaxpr.out_avals
    )
    mlir.register_lowering(primitive, _lower, cacheable=False)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, transpose)
    ad.primitive_jvps[primitive] = functools.partial(_differentiate, primitive)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    # Under JAX's upgrade flags the jaxpr holds high-level primitives, which JAX must expand first.
    primitive.to_lojax = _run  # type: ignore[method-assign]
    return primitive


_tangent_primitive = _define("jaxnorms_tangent", _pullback)
_pullback_primitive = _define("jaxnorms_pullback", tangent)
partial_eval.dce_rules[_pullback_primitive] = _drop_unused
