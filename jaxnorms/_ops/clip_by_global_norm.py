"""Clipping a whole tree by its norm."""

import functools
from collections.abc import Hashable
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxnorms._common.checks import Checks
from jaxnorms._ops._clipping import clip
from jaxnorms._ops._rules import call
from jaxnorms._ops._trees import Counted, for_each_part, is_prefix

Tree = TypeVar("Tree")


def clip_by_global_norm(
    tree: Tree, max_norm: Any, *, axis_name: Hashable | None = None
) -> tuple[Tree, Any]:
    """Scales every leaf by `min(1, max_norm / global_norm(tree))`.

    For `jax.jvp`, which refuses a `jax.custom_vjp`, use `jaxnorms.forward.clip_by_global_norm`.

    Args:
        tree: Any pytree. Leaves count as in `global_norm`, and the others pass through.
        max_norm: As for `clip_by_norm`, or a prefix of the tree that holds such bounds. Each part
            is then clipped on its own, and the norms have that structure.
        axis_name: As for `global_norm`.

    Returns:
        The clipped tree, and its norm before clipping. Each leaf keeps its dtype and type, and
        sparse leaves come back merged.

    Examples:
        >>> jaxnorms.clip_by_global_norm([jnp.array([6.0]), jnp.array([8.0])], 5.0)
        ([Array([3.], dtype=float32), Array([4.], dtype=float32)], Array(10., dtype=float32))
    """
    check = Checks("clip_by_global_norm")
    if is_prefix(tree, max_norm):
        one = functools.partial(clip_by_global_norm, axis_name=axis_name)
        return for_each_part(check, one, tree, max_norm)
    counted = Counted(check, tree)
    bound, scope = check.threshold("max_norm", max_norm, counted.dtype), counted.scope(axis_name)
    if not counted.arrays:
        return tree, jnp.zeros((), counted.dtype)
    clipped, norm = call(clip, scope, counted.arrays, bound, except_along=scope.mesh_axes)
    return counted.with_arrays(clipped), norm
