"""Calls an op's `jax.custom_vjp`, and shapes what its backward rule returns."""

import contextvars
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.sums import total

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_forward_mode = contextvars.ContextVar("forward_mode", default=False)


def defvjp(rule: jax.custom_vjp, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """`rule.defvjp`, for a `backward` that expects arrays. JAX may save a scalar as a number."""
    static = len(rule.nondiff_argnums)
    backward = inline_jit(backward, static_argnums=range(static))  # Equal calls trace once.

    def as_array(x: Any) -> Any:
        return x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)

    rule.defvjp(
        forward, lambda *args: backward(*args[:static], *jax.tree.map(as_array, args[static:]))
    )


def call(rule: jax.custom_vjp[T], *args: Any, except_along: Collection[Hashable] = ()) -> T:
    """Calls `rule`, whose static arguments come first, as one compiled function."""
    return compiled(rule, _forward_mode.get(), tuple(except_along))(*args)


@functools.cache
def compiled(
    rule: jax.custom_vjp, forward_mode: bool, except_along: tuple[Hashable, ...] = ()
) -> Any:
    static = len(rule.nondiff_argnums)

    def op(*args: Any) -> Any:
        fun = (_twin if forward_mode else functools.partial)(rule, *args[:static])
        arrays = meshes.vary_together(args[static:], except_along=except_along)
        return meshes.around_reduced(fun, *arrays)

    op.__name__ = rule.fun.__name__.lstrip("_")
    return inline_jit(op, static_argnums=range(static))


def _twin(rule: Any, *static: Any) -> Callable[..., Any]:
    """`rule` as a `jax.custom_jvp`, whose tangents come from the transpose of its backward rule.

    So both modes have the same range, and the same conventions at zero.
    """
    twin = jax.custom_jvp(lambda *args: rule.fun(*static, *args))

    @twin.defjvp
    def jvp(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        out, saved = rule.fwd(*static, *args)
        backward = functools.partial(rule.bwd, *static, saved)
        gradients, transpose = jax.vjp(backward, jax.tree.map(jnp.zeros_like, out))
        used = tuple(None if g is None else t for g, t in zip(gradients, tangents, strict=True))
        return out, transpose(used)[0]

    return twin


def with_forward_mode(op: F) -> F:
    """`op` with a `jax.custom_jvp` in place of its `jax.custom_vjp`."""

    @functools.wraps(op)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        token = _forward_mode.set(True)
        try:
            return op(*args, **kwargs)
        finally:
            _forward_mode.reset(token)

    wrapped.__module__ = "jaxnorms.forward"
    wrapped.__doc__ = f"`jaxnorms.{op.__name__}`, for `jax.jvp`, `jax.jacfwd` and `jax.linearize`."
    return cast(F, wrapped)


def in_forward_mode() -> bool:
    return _forward_mode.get()


def cotangent(gradient: Array, x: Array) -> Array:
    """Sums `gradient` over the axes that `x` was broadcast along, and gives it the type of `x`."""
    if axes := tuple(i for i in range(x.ndim) if x.shape[i] != gradient.shape[i]):
        gradient = lax.expand_dims(total(gradient, axes), axes)
    return meshes.placed_like(gradient.astype(x.dtype), x)
