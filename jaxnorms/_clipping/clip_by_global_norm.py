"""Clipping a whole tree by its norm."""

import functools
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._clipping.rescale_kernel import rescale, valid_bound
from jaxnorms._clipping.tree_rule import clip_together, joint_dot_with_direction
from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, defvjp
from jaxnorms._reductions.shards import Shards
from jaxnorms._rows.trees import Counted, check_tree, for_each_part, is_prefix

Tree = TypeVar("Tree")


def clip_by_global_norm(
    tree: Tree, max_norm: Any, *, norm: Any = None, axis_name: Hashable | None = None
) -> tuple[Tree, Any]:
    """Scales every leaf by `min(1, max_norm / global_norm(tree))`.

    Args:
        tree: Any pytree. Leaves count as in `global_norm`, and the others pass through.
        max_norm: As for `clip_by_norm`, or a prefix of the tree that holds such bounds. Each part
            is then clipped on its own, and the norms have that structure.
        norm: The norm to clip by in place of the tree's own, with the structure of `max_norm`. The
            stages of a pipeline pass that of the whole model. The result is differentiable in it.
        axis_name: As for `global_norm`.

    Returns:
        The clipped tree, and its norm before clipping. Each leaf keeps its dtype and type, and
        sparse leaves come back merged.

    Examples:
        >>> jaxnorms.clip_by_global_norm([jnp.array([6.0]), jnp.array([8.0])], 5.0)
        ([Array([3.], dtype=float32), Array([4.], dtype=float32)], Array(10., dtype=float32))
    """
    check = Checks("clip_by_global_norm")
    check_tree(check, tree)
    clip = functools.partial(_clip_part, check, Shards.along(check, axis_name))
    if not is_prefix(tree, max_norm):
        return clip(tree, max_norm, norm)
    if norm is not None and len({*map(jax.tree.structure, (norm, max_norm))}) > 1:
        raise check.value_error("`norm` is not like `max_norm`. Pass one norm for each bound.")
    return for_each_part(check, clip, tree, max_norm, *([] if norm is None else [norm]))


def _clip_part(check: Checks, shards: Shards, tree: Any, max_norm: Any, norm: Any = None) -> Any:
    counted = Counted(check, tree)
    bound = check.threshold("max_norm", max_norm, counted.dtype)
    if norm is not None:
        norm = jnp.asarray(check.threshold("norm", norm, counted.dtype, zero_ok=True))
        return counted.with_arrays(_by_given_norm(counted.arrays, bound, norm)), norm
    if not counted.arrays:
        return tree, jnp.zeros((), counted.dtype)
    clipped, norm = call(
        clip_together, shards, counted.arrays, bound, except_along=shards.axis_names
    )
    return counted.with_arrays(clipped), norm


def _by_given_norm(xs: list[Array], bound: Array, norm: Array) -> list[Array]:
    """Inside `shard_map`, a replicated leaf stays so beside leaves that vary."""
    kinds: dict[object, dict[int, Array]] = {}
    for i, x in enumerate(xs):
        kinds.setdefault(meshes.varying_axes(x), {})[i] = x
    clipped: dict[int, Array] = {}
    for kind in kinds.values():
        clipped.update(zip(kind, call(_clip_by, [*kind.values()], bound, norm), strict=True))
    return [clipped[i] for i in range(len(xs))]


@jax.custom_vjp
def _clip_by(xs: list[Array], max_norm: Array, given: Array) -> list[Array]:
    return _forward(xs, max_norm, given)[0]


def _forward(xs: list[Array], max_norm: Array, given: Array) -> tuple[list[Array], Any]:
    bound, norm = valid_bound(max_norm), Norm.of(valid_bound(given))
    factors = norm.clip_factors(bound)
    return [rescale(x, *factors) for x in xs], (xs, norm, factors, norm.at_most(bound))


def _backward(saved: Any, douts: list[Array]) -> tuple[list[Array], Array, Array]:
    xs, norm, factors, unclipped = saved
    dot = jnp.where(unclipped, 0, joint_dot_with_direction(Shards(), xs, douts, norm))
    dxs = [floats.unless_masked(rescale(dout, *factors), dout) for dout in douts]
    return dxs, dot, floats.unless_masked(-floats.times(dot, *factors), dot)


defvjp(_clip_by, _forward, _backward)
