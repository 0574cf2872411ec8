"""Calls an op's `jax.custom_vjp`, and shapes what its backward rule returns."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._core.both_modes import Shortcut, in_both_modes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.sums import total

T = TypeVar("T")


def defvjp(
    rule: Any,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    shortcut: Shortcut | None = None,
    is_linear: bool = False,
) -> None:
    """`rule.defvjp`, for a `backward` that expects arrays. JAX may save a scalar as a number.

    A rule that `is_linear` in its first array can be transposed.
    """
    rule.shortcut, rule.is_linear, static = shortcut, is_linear, len(rule.nondiff_argnums)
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
def _compiled(rule: jax.custom_vjp, except_along: tuple[Hashable, ...]) -> Any:
    static = len(rule.nondiff_argnums)

    def op(*args: Any) -> Any:
        fun = in_both_modes(rule, *args[:static])
        arrays = meshes.vary_together(args[static:], except_along=except_along)
        return meshes.around_reduced(fun, *arrays)

    op.__name__ = rule.fun.__name__.lstrip("_")
    return inline_jit(op, static_argnums=range(static))


def cotangent(gradient: Array, x: Array) -> Array:
    """Sums `gradient` over the axes that `x` was broadcast along, and gives it the type of `x`."""
    if axes := tuple(i for i in range(x.ndim) if x.shape[i] != gradient.shape[i]):
        gradient = lax.expand_dims(total(gradient, axes), axes)
    return meshes.placed_like(gradient.astype(x.dtype), x)
