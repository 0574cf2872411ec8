"""Calls an op's `jax.custom_vjp`, and shapes what its backward rule returns."""

import contextvars
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax

from jaxnorms._common import meshes
from jaxnorms._kernels.primitive import inline_jit
from jaxnorms._kernels.sums import total

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_forward_mode = contextvars.ContextVar("forward_mode", default=False)


def call(rule: jax.custom_vjp[T], *args: Any, except_along: Collection[Hashable] = ()) -> T:
    """Calls `rule`, whose static arguments come first, as one compiled function."""
    return _compiled(rule, _forward_mode.get(), tuple(except_along))(*args)


@functools.cache
def _compiled(rule: jax.custom_vjp, forward_mode: bool, except_along: tuple[Hashable, ...]) -> Any:
    fun, static = rule.fun if forward_mode else rule, len(rule.nondiff_argnums)

    def op(*args: Any) -> Any:
        return fun(*args[:static], *meshes.vary_together(args[static:], except_along=except_along))

    op.__name__ = rule.fun.__name__.lstrip("_")
    return inline_jit(op, static_argnums=range(static))


def with_forward_mode(op: F) -> F:
    """`op` without its backward rule, so that JAX differentiates the kernels in either mode."""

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


def cotangent(gradient: Array, x: Array) -> Array:
    """Sums `gradient` over the axes that `x` was broadcast along, and gives it the type of `x`."""
    if axes := tuple(i for i in range(x.ndim) if x.shape[i] != gradient.shape[i]):
        gradient = lax.expand_dims(total(gradient, axes), axes)
    return meshes.with_spec(gradient.astype(x.dtype), meshes.spec_of(x), x)
