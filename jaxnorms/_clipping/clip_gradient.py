"""Clipping the gradient that flows back through a tree."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxnorms._clipping.tree_rule import clip_together
from jaxnorms._core import meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.checks import Checks
from jaxnorms._core.kernel import Kernel, batch_in_front
from jaxnorms._core.rules import call, defvjp, in_forward_mode
from jaxnorms._reductions.shards import Shards
from jaxnorms._rows.trees import Counted, check_tree

Tree = TypeVar("Tree")


def clip_gradient(tree: Tree, max_norm: ArrayLike) -> Tree:
    """Returns `tree` as it is, and clips its cotangent as `clip_by_global_norm` would.

    For `jax.jvp`, which refuses a `jax.custom_vjp`, use `jaxnorms.forward.clip_gradient`.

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
    if in_forward_mode():
        return counted.with_arrays(_twin(*meshes.vary_together((counted.arrays, bound))))
    return counted.with_arrays(call(_clip_gradient, counted.arrays, bound))


@jax.custom_vjp
def _clip_gradient(xs: list[Array], max_norm: Array) -> list[Array]:
    return xs


def _forward(xs: list[Array], max_norm: Array) -> tuple[list[Array], Array]:
    return xs, max_norm


def _backward(max_norm: Array, douts: list[Array]) -> tuple[list[Array], None]:
    return clip_together.fun(Shards(), douts, max_norm)[0], None


defvjp(_clip_gradient, _forward, _backward)


# That backward rule is not linear, so no tangent follows from it. The twin passes its tangents
# through a kernel that changes nothing, and whose transpose is the backward rule.


@jax.custom_jvp
def _twin(xs: list[Array], max_norm: Array) -> list[Array]:
    return xs


@_twin.defjvp
def _twin_jvp(args: tuple[list[Array], Array], tangents: Any) -> tuple[list[Array], list[Array]]:
    return args[0], _tangents.bind(args[1], *tangents[0])


def _same(max_norm: Array, *xs: Array) -> list[Array]:
    return list(xs)


def _batch(args: Sequence[Array], dims: BatchAxes) -> tuple[list[Array], list[int]]:
    return _tangents.bind(*batch_in_front(args, dims)), [0] * (len(args) - 1)


def _transpose(douts: list[Array], max_norm: Array, *_: Any) -> list[Array | None]:
    backward = functools.reduce(lambda fun, _: jax.vmap(fun), max_norm.shape, _backward)
    return [None, *backward(max_norm, douts)[0]]


_tangents: Kernel = Kernel(
    "clip_gradient",
    _same,
    batch=_batch,
    jvp=lambda operands, _, tangents: _tangents.bind(operands[0], *tangents[1:]),
    transpose=_transpose,
)
