"""The norm of a whole tree."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core.checks import Checks
from jaxnorms._core.floats import chain
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.sums import Term
from jaxnorms._reductions.leaf_rule import LeafNorms, check_term, leaf_rule
from jaxnorms._reductions.shards import Shards
from jaxnorms._reductions.squared_l2_norm import squared_l2_norm
from jaxnorms._rows.trees import Counted, check_tree


def global_norm(
    tree: Any, *, ord: float = 2, squared: bool = False, axis_name: Hashable | None = None
) -> Array:
    """Computes `sqrt(sum(abs(leaf)**2))` over all leaves, even where the squares overflow.

    The gradient is `dout * leaf / norm`, and 0 where the norm is 0.

    Args:
        tree: Any pytree. Float and complex arrays count, and sparse ones count merged. So does a
            Python float, unless it is an attribute such as a dropout rate. Counters, keys
            and functions beside them are ignored. A tree of integers alone is an error, and so is
            a leaf that holds floats but is no array, such as an unregistered dataclass.
        ord: 2, or 1 or `math.inf` for that norm of all the elements together.
        squared: Whether to give the norm's square. For `ord=2` that has the true Hessian at zero.
        axis_name: Inside `jax.shard_map`, the mesh axis or tuple of axes that the leaves are shards
            along. A leaf that is replicated along an axis counts once. A `SelectedRows` that
            varies is a shard of a table split by rows, with ids local to the shard.

    Returns:
        A float32 scalar, or float64 if a leaf is that precise.

    Examples:
        >>> jaxnorms.global_norm({"w": jnp.array([3.0], jnp.bfloat16), "b": jnp.array([4.0])})
        Array(5., dtype=float32)
    """
    check = Checks("global_norm")
    check_tree(check, tree)
    counted, term = Counted(check, tree), check_term(check, ord)
    shards, squared = Shards.along(check, axis_name), bool(check.static("squared", squared))
    if not counted.arrays:
        return jnp.zeros((), counted.dtype)
    if term == Term.SQUARE and not squared:
        return call(_global_norm, shards, counted.arrays, except_along=shards.axis_names)
    request = LeafNorms(term, shards, joint=True)
    (result,) = call(leaf_rule, request, counted.arrays, except_along=shards.axis_names)
    return squared_l2_norm(result) if squared and term != Term.SQUARE else result


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _global_norm(shards: Shards, xs: list[Array]) -> Array:
    return _forward(shards, xs)[0]


def _forward(shards: Shards, xs: list[Array]) -> tuple[Array, tuple[list[Array], Norm]]:
    norm = shards.joint_norm(xs)
    return norm.value(), (xs, norm)


def _backward(shards: Shards, saved: tuple[list[Array], Norm], dout: Array) -> tuple[list[Array]]:
    xs, norm = saved
    norm = norm.masked(dout)
    return ([cotangent(chain(norm.direction(x.conj()), dout), x) for x in xs],)


defvjp(_global_norm, _forward, _backward)
