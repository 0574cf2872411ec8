"""Clipping a whole tree by its norm, or the gradient that flows back through it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._clipping.rescale_gradients import Derivative
from jaxnorms._clipping.rescale_kernels import (
    rescaled,
    times_factors,
    valid_bound,
)
from jaxnorms._core import floats, meshes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._reductions.direction_kernel import dot_with_direction, norm_tangent
from jaxnorms._reductions.norm_kernel import Shards
from jaxnorms._rows.trees import Counted, check_tree, for_each_part, is_prefix

Tree = TypeVar("Tree")
Results = tuple[list[Array], Array]
Saved = tuple[list[Array], Array, Norm]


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
    names = shards.axis_names
    clipped, norm = call(_clip_together, shards, counted.arrays, bound, except_along=names)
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
    return _forward_by(xs, max_norm, given)[0]


def _forward_by(xs: list[Array], max_norm: Array, given: Array) -> tuple[list[Array], Any]:
    # A norm that is NaN already is not multiplied by one, which would reach a second derivative.
    bound, norm = valid_bound(max_norm), Norm.of(floats.nan_unless(~(given < 0), given))
    factors = norm.clip_factors(bound)
    return [times_factors(x, *factors) for x in xs], (xs, bound, norm)


def _backward_by(saved: Any, douts: list[Array]) -> tuple[list[Array], Array, Array]:
    xs, bound, norm = saved
    factors = norm.clip_factors(bound)
    dot = jnp.where(norm.at_most(bound), 0, _joint_dot(Shards(), xs, douts, norm))
    dxs = [floats.masked(times_factors(dout, *factors), dout) for dout in douts]
    return dxs, dot, floats.masked(-floats.times(dot, *factors), dot)


defvjp(_clip_by, _forward_by, _backward_by)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clip_together(shards: Shards, xs: list[Array], max_norm: Array) -> Results:
    """The rule of clip_by_norm.py for several arrays together. It also gives their norm."""
    return _forward(shards, xs, max_norm)[0]


def _forward(shards: Shards, xs: list[Array], max_norm: Array) -> tuple[Results, Saved]:
    bound = valid_bound(max_norm)
    if shards.axis_names:  # A collective comes between the norm and the scaling.
        norm = shards.joint_norm(xs)
        factors = norm.clip_factors(bound)
        clipped = [times_factors(x, *factors) for x in xs]
    else:
        clipped, norm = rescaled(bound, *xs, axes=None, unit=False, saved=True)
    return (clipped, norm.value()), (xs, bound, norm)


def clip_backward(
    shards: Shards, saved: Saved, cotangents: Results, counts: Array | None = None
) -> tuple[list[Array], Array]:
    """`counts` is False where only the norm was used. The arrays' cotangents are then ignored."""
    (xs, bound, norm), (douts, dnorm) = saved, cotangents
    used = lambda dout: dout if counts is None else jnp.where(counts, dout, 0)
    derivative = Derivative.at(norm, bound, unit=False)
    dot = used(_joint_dot(shards, xs, douts, norm))
    dxs = derivative.apply(xs, list(map(used, douts)), dot, dnorm)
    return list(map(cotangent, dxs, xs)), jnp.where(derivative.linear, 0, dot)


def clip_tangents(shards: Shards, saved: Saved, dxs: list[Array]) -> Results:
    """The wide tangents of the clipped arrays, and the tangent of their norm."""
    xs, bound, norm = saved
    pairs = list(zip(xs, dxs, strict=True))
    dot = shards.add([norm_tangent(x, dx, norm, tuple(range(x.ndim))) for x, dx in pairs])
    conjugates = [x.conj() for x in xs]
    return Derivative.at(norm, bound, unit=False).apply(conjugates, dxs, dot), dot


def _tangents(shards: Shards, saved: Saved, dxs: list[Array]) -> Results:
    wide, dnorm = clip_tangents(shards, saved, dxs)
    return [part.astype(dx.dtype) for part, dx in zip(wide, dxs, strict=True)], dnorm


defvjp(_clip_together, _forward, clip_backward, Shortcut((0,), _tangents))


def _joint_dot(shards: Shards, xs: Sequence[Array], douts: Sequence[Array], norm: Norm) -> Array:
    """The inner product of `douts` and `xs / norm`."""

    def part(x: Array, dout: Array) -> Array:
        axes = tuple(range(x.ndim))
        return dot_with_direction(
            *meshes.vary_together((x, dout, norm.expand(axes))), axes=axes
        ).reshape(())

    return shards.add(list(map(part, xs, douts)))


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


# The backward rule is not linear, so no tangent follows from it.
defvjp(
    _clip_gradient,
    forward=lambda xs, bound: (_clip_gradient.fun(xs, bound), bound),
    backward=lambda bound, douts: (_clip_together.fun(Shards(), douts, bound)[0], None),
    shortcut=Shortcut((0,), lambda bound, xs: _clip_gradient.fun(xs, bound)),
    has_transpose=False,
)
