"""A call that `jax.linear_transpose` can take, as `gmres` needs of a mean.

JAX cannot transpose a `custom_vjp`, and cannot batch its own `linear_call`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import jvp_of_moving


def linear_call(fun: Callable[..., Array], *args: Any) -> Array:
    """`fun(*args)`, which is linear in the first argument."""
    return _primitive.bind(*jax.tree.leaves(args), jaxpr=jax.make_jaxpr(fun)(*args))[0]


def _run(*args: Array, jaxpr: Any) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*args)


def _transpose(cotangents: Sequence[Any], x: Any, *rest: Array, jaxpr: Any) -> list[Array | None]:
    _, pullback = jax.vjp(lambda x: _run(x, *rest, jaxpr=jaxpr), ad.zeros_like_aval(x.aval))
    return [*pullback([ad.instantiate_zeros(cotangents[0])]), *[None] * len(rest)]


def _batch(axis: Any, args: Sequence[Array], dims: BatchAxes, *, jaxpr: Any) -> Any:
    if all(dim is None for dim in dims):
        return _primitive.bind(*args, jaxpr=jaxpr), [None]
    mapped = jax.vmap(
        lambda *xs: _run(*xs, jaxpr=jaxpr)[0], tuple(dims), spmd_axis_name=axis.spmd_name
    )
    return [linear_call(mapped, *args)], [0]


_primitive = Primitive("jaxnorms_linear_call")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_run), cacheable=False)
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = lambda *args, jaxpr: jvp_of_moving(
    functools.partial(_run, jaxpr=jaxpr), *args
)
batching.fancy_primitive_batchers[_primitive] = _batch
# Under JAX's upgrade flags the body holds high-level primitives, which JAX must expand first.
_primitive.to_lojax = _run  # type: ignore[method-assign]
