"""Clipping the gradient that flows back through a tree."""

from typing import TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._common.checks import Checks
from jaxnorms._ops._clipping import Scope, clip
from jaxnorms._ops._rules import call
from jaxnorms._ops._trees import Counted

Tree = TypeVar("Tree")


def clip_gradient(tree: Tree, max_norm: ArrayLike) -> Tree:
    """Returns `tree` as it is, and clips its cotangent as `clip_by_global_norm` would.

    Args:
        tree: Any pytree. Of a `SelectedRows`, the cotangent of `.values` is what is clipped.
        max_norm: As for `clip_by_norm`. It gets no gradient.

    Returns:
        `tree`.

    Examples:
        >>> loss = lambda x: jaxnorms.clip_gradient(x, 5.0) @ jnp.array([6.0, 8.0])
        >>> jax.grad(loss)(jnp.ones(2))
        Array([3., 4.], dtype=float32)
    """
    check = Checks("clip_gradient")
    counted = Counted(check, tree, merge=False)
    bound = check.threshold("max_norm", max_norm, counted.dtype)
    if not counted.arrays:
        return tree
    return counted.with_arrays(call(_clip_gradient, counted.arrays, bound))


@jax.custom_vjp
def _clip_gradient(xs: list[Array], max_norm: Array) -> list[Array]:
    return xs


def _forward(xs: list[Array], max_norm: Array) -> tuple[list[Array], Array]:
    return xs, max_norm


def _backward(max_norm: Array, douts: list[Array]) -> tuple[list[Array], None]:
    return clip.fun(Scope(), douts, max_norm)[0], None


_clip_gradient.defvjp(_forward, _backward)
