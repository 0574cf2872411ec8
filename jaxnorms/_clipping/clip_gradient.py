"""Clipping the gradient that flows back through a tree."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._clipping.tree_rule import clip_together
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks
from jaxnorms._core.rules import call, defvjp
from jaxnorms._reductions.shards import Shards
from jaxnorms._rows.trees import Counted, check_tree

Tree = TypeVar("Tree")


def clip_gradient(tree: Tree, max_norm: ArrayLike) -> Tree:
    """Returns `tree` as it is, and clips its cotangent as `clip_by_global_norm` would.

    In forward mode, tangents pass as they are.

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
    check_tree(check, tree)
    counted = Counted(check, tree, merge=False)
    bound = check.threshold("max_norm", max_norm, counted.dtype)
    if not counted.arrays:
        return tree
    return counted.with_arrays(call(_clip_gradient, counted.arrays, bound))


@jax.custom_vjp
def _clip_gradient(xs: list[Array], max_norm: Array) -> list[Array]:
    # XLA drops this choice. Under a `vmap` over bounds, it gives each member its own cotangent.
    return [jnp.where(max_norm > 0, x, x) for x in xs]


def _forward(xs: list[Array], max_norm: Array) -> tuple[list[Array], Array]:
    return _clip_gradient.fun(xs, max_norm), max_norm


def _backward(max_norm: Array, douts: list[Array]) -> tuple[list[Array], None]:
    return clip_together.fun(Shards(), douts, max_norm)[0], None


# That rule is not linear, so no tangent follows from it.
defvjp(
    _clip_gradient,
    _forward,
    _backward,
    Shortcut(0, lambda bound, xs: _clip_gradient.fun(xs, bound)),
)
