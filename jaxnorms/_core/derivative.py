"""A primitive for a linear map whose transpose is given, which every transform can take."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import jvp_of_moving, needs_x64

# From the saved arrays and some tangents or cotangents, to those at the other end.
Map = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """A linear map and its transpose. The operands are `saved` arrays, and then tangents."""

    forward: Map
    backward: Map
    saved: int
    result_types: Sequence[Any]
    name: str

    def __repr__(self) -> str:
        return self.name

    def apply(self, *operands: Array) -> list[Array]:
        return _primitive.bind(*operands, of=self)


def added(terms: Sequence[Sequence[Array]]) -> list[Array]:
    return [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _evaluate(*operands: Array, of: Derivative) -> list[Array]:
    return of.forward(operands[: of.saved], operands[of.saved :])


def _lower(ctx: Any, *values: Any, of: Derivative) -> Any:
    # The caller may have had 64 bits switched on for this op alone.
    wide = any(map(needs_x64, (*ctx.avals_in, *ctx.avals_out)))
    return mlir.lower_fun(jax.enable_x64(True)(_evaluate) if wide else _evaluate)(
        ctx, *values, of=of
    )


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Derivative) -> list[Array | None]:
    if all(isinstance(c, ad.Zero) for c in cotangents):
        return [None] * len(operands)
    found = of.backward(operands[: of.saved], [ad.instantiate_zeros(c) for c in cotangents])
    pairs = zip(operands, [None] * of.saved + found, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, of: Derivative) -> Any:
    """The product rule, for a map that is linear in its last operands."""
    saved, linear, terms = primals[: of.saved], primals[of.saved :], []
    if not all(isinstance(t, ad.Zero) for t in tangents[of.saved :]):
        given = map(ad.instantiate_zeros, tangents[of.saved :])
        terms.append(_primitive.bind(*saved, *given, of=of))
    if not all(isinstance(t, ad.Zero) for t in tangents[: of.saved]):
        terms.append(
            jvp_of_moving(lambda *xs: of.forward(xs, linear), saved, tangents[: of.saved])[1]
        )
    return _primitive.bind(*primals, of=of), added(terms)


def _batch(axis: Any, operands: Sequence[Array], dims: BatchAxes, *, of: Derivative) -> Any:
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
    varies = _varying_results(vmap, operands, (*saved_dims, *dims), of)
    return (
        [x if flag else _first_member(x) for x, flag in zip(results, varies, strict=True)],
        [0 if flag else None for flag in varies],
    )


def _varying_results(vmap: Any, operands: Sequence[Array], dims: Any, of: Derivative) -> list[bool]:
    found: list[bool] = []

    def probe(*members: Array) -> None:
        found.extend(getattr(x, "batch_dim", None) is not None for x in _evaluate(*members, of=of))

    jax.eval_shape(vmap(probe, dims), *operands)
    return found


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
