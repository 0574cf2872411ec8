"""Calls an op's `jax.custom_vjp` so that every transform can take it, and shapes its gradients."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxnorms._core import meshes
from jaxnorms._core.both_modes import Shortcut, in_both_modes
from jaxnorms._core.derivatives import jvp_of_moving, transposed
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import inline_jit
from jaxnorms._core.routes import Form
from jaxnorms._core.sums import total
from jaxnorms._core.vmaps import BatchAxes

T = TypeVar("T")


def defvjp(
    rule: Any,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    shortcut: Shortcut | None = None,
    is_linear: bool = False,
    has_transpose: bool = True,
) -> None:
    """`rule.defvjp`, for a `backward` that expects arrays. JAX may save a scalar as a number.

    A rule that `is_linear` in its first array can be transposed. Its pullback can be too, unless
    `has_transpose` says that `backward` is not linear in the cotangent.
    """
    rule.shortcut, rule.is_linear, rule.has_transpose = shortcut, is_linear, has_transpose
    static = len(rule.nondiff_argnums)
    backward = inline_jit(backward, static_argnums=range(static))  # Equal calls trace once.

    def as_array(x: Any) -> Any:
        """The cotangent of an integer holds nothing."""
        return None if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)

    rule.defvjp(
        forward, lambda *args: backward(*args[:static], *jax.tree.map(as_array, args[static:]))
    )


def call(rule: jax.custom_vjp[T], *args: Any, except_along: Collection[Hashable] = ()) -> T:
    """Calls `rule`, whose static arguments come first, as one compiled function, in either mode."""
    return _compiled(rule, tuple(except_along))(*args)


@functools.cache
def _compiled(rule: Any, except_along: tuple[Hashable, ...]) -> Any:
    static = len(rule.nondiff_argnums)

    def op(*args: Any) -> Any:
        fun = in_both_modes(rule, *args[:static])
        fun = functools.partial(_linear_call, fun) if rule.is_linear else fun
        arrays = meshes.vary_together(args[static:], except_along=except_along)
        return meshes.around_reduced(fun, *arrays)

    op.__name__ = rule.fun.__name__.lstrip("_")
    return inline_jit(op, static_argnums=range(static))


def cotangent(gradient: Array, x: Array) -> Array:
    """Sums `gradient` over the axes that `x` was broadcast along, and gives it the type of `x`."""
    if axes := tuple(i for i in range(x.ndim) if x.shape[i] != gradient.shape[i]):
        gradient = lax.expand_dims(total(gradient, axes), axes)
    return meshes.placed_like(gradient.astype(x.dtype), x)


def _with_static(*arrays: Array, rule: jax.custom_vjp, **static: Any) -> Any:
    return call(rule, *static.values(), *arrays)


def foldable(name: str, batch: Form, run: Form = _with_static, types: Form | None = None) -> Kernel:
    """A kernel that calls a `rule`, but only once `batch` has taken each `vmap` into its shapes.

    `vmap` of a `custom_vjp` gives each member of the batch its own gradient for a shared argument,
    and then adds them up. The kernel's other keywords are the rule's static arguments.
    """
    on_mesh = lambda *_, tree, **params: functools.partial(run, **params)
    return Kernel(name, run, types, batch, on_mesh=on_mesh)


def _linear_call(fun: Callable[..., Array], *args: Any) -> Array:
    """`fun(*args)`, in a form that `jax.linear_transpose` can take, as `gmres` needs of a mean.

    JAX cannot transpose a `custom_vjp`, and cannot batch its own `linear_call`.
    """
    return _linear.bind(*jax.tree.leaves(args), jaxpr=jax.make_jaxpr(fun)(*args))[0]


def _run_linear(*args: Array, jaxpr: Any) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*args)


def _batch_linear(vmap: Any, args: Sequence[Array], dims: BatchAxes, *, jaxpr: Any) -> Any:
    if all(dim is None for dim in dims):
        return _linear.bind(*args, jaxpr=jaxpr), [None]
    mapped = jax.vmap(jaxpr_as_fun(jaxpr), tuple(dims), spmd_axis_name=vmap.spmd_name)
    return [_linear_call(mapped, *args)], [0]


_linear = Primitive("jaxnorms_linear_call")
_linear.multiple_results = True
_linear.def_impl(_run_linear)
_linear.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_linear, mlir.lower_fun(_run_linear), cacheable=False)
ad.primitive_transposes[_linear] = lambda douts, *xs, jaxpr: transposed(
    jaxpr_as_fun(jaxpr), douts, xs
)
ad.primitive_jvps[_linear] = lambda *args, jaxpr: jvp_of_moving(jaxpr_as_fun(jaxpr), *args)
batching.fancy_primitive_batchers[_linear] = _batch_linear
# Under JAX's upgrade flags the body holds high-level primitives, which JAX must expand first.
_linear.to_lojax = _run_linear  # type: ignore[method-assign]
