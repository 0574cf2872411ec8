"""Gradient transformations for optax. They need the `optax` extra."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorms import forward
from jaxnorms._common.checks import Checks, describe
from jaxnorms._ops._trees import Counted, is_whole
from jaxnorms._sparse import lazy as _lazy
from jaxnorms._sparse.bcoo import is_bcoo
from jaxnorms._sparse.selected_rows import is_sparse, sparse_leaf_name

try:
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.optim needs optax. Run `pip install optax`, or install jaxnorms[optax].",
        name=error.name,
    ) from error

__all__ = ["ClipState", "clip_by_global_norm", "lazy"]


class ClipState(NamedTuple):
    """The state of `clip_by_global_norm` with `record_norm`.

    Attributes:
        norm: The last norm before clipping, and 0 at first. It is float32, or float64 if a
            parameter is that precise.
    """

    norm: Array


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: Hashable | None = None, record_norm: bool = False
) -> optax.GradientTransformation:
    """Scales updates by `min(1, max_norm / global_norm(updates))`, in place of optax's clip.

    Args:
        max_norm: As for `jaxnorms.clip_by_norm`.
        axis_name: As for `jaxnorms.global_norm`.
        record_norm: Whether the state is a `ClipState`. Otherwise it is optax's empty state, so
            that checkpoints made with optax's clip load.

    Returns:
        A gradient transformation.

    Examples:
        >>> clip = jaxnorms.optim.clip_by_global_norm(5.0, record_norm=True)
        >>> grads = jnp.array([6.0, 8.0])
        >>> clip.update(grads, clip.init(grads))
        (Array([3., 4.], dtype=float32), ClipState(norm=Array(10., dtype=float32)))
    """
    check = Checks("optim.clip_by_global_norm")
    check.threshold("max_norm", max_norm, jnp.float32)
    check.static("record_norm", record_norm)

    def init(params: Any) -> Any:
        if not record_norm:
            return optax.EmptyState()
        return ClipState(jnp.zeros((), Counted(check, params, merge=False).dtype))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, norm = forward.clip_by_global_norm(updates, max_norm, axis_name=axis_name)
        return updates, ClipState(norm.astype(state.norm.dtype)) if record_norm else state

    return optax.GradientTransformation(init, update)


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes an elementwise optimizer touch only the rows that a `SelectedRows` gradient names.

    Such a gradient gives a `SelectedRows` update, which `optax.apply_updates` applies. Dense leaves
    get exactly what `inner` gives. Step counts are global, and weight decay reaches only the rows
    that were hit. An optimizer that is not elementwise, such as `optax.lamb`, is an error.
    One that must visit every row again, such as `optax.contrib.sam`, gets a warning.

    Args:
        inner: The optimizer. Its state is kept unchanged, and extra arguments are passed on to it.

    Returns:
        A gradient transformation.

    Examples:
        >>> table, optimizer = jnp.zeros(3), jaxnorms.optim.lazy(optax.sgd(0.5))
        >>> grad = jaxnorms.SelectedRows(jnp.array([2]), jnp.array([4.0]), height=3)
        >>> update, _ = optimizer.update(grad, optimizer.init(table), table)
        >>> optax.apply_updates(table, update)
        Array([ 0.,  0., -2.], dtype=float32)
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise _lazy.check.type_error(
            f"`inner` is {describe(inner)}. Pass an optax optimizer, such as optax.adam(1e-3)."
        )
    inner = optax.with_extra_args_support(inner)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        step: Any = functools.partial(inner.update, **extra_args)
        leaves = jax.tree.leaves_with_path(updates, is_whole)
        for path in (path for path, x in leaves if is_bcoo(x)):
            raise _lazy.check.type_error(
                f"{sparse_leaf_name(path)} is a BCOO or BCSR array, whose indices an optimizer "
                "would change. Pass its .todense(), or train its .data."
            )
        sparse = [path for path, x in leaves if is_sparse(x)]
        if not sparse:
            return step(updates, state, params)
        _check_state(state, sparse_leaf_name(sparse[0]))
        return _lazy.lazy_update(inner.init, step, updates, state, params)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _check_state(state: Any, leaf: str) -> None:
    """Looks for optimizers that are elementwise, but must later visit rows that are not hit."""

    def holds(*kinds: type) -> bool:
        is_one = lambda node: isinstance(node, kinds)
        return any(map(is_one, jax.tree.leaves(state, is_one)))

    if holds(optax.MultiStepsState, optax.ApplyEvery):
        raise _lazy.check.value_error(
            f"MultiSteps and apply_every cannot accumulate {leaf}. "
            "Add the gradients with `a + b` instead."
        )
    if holds(optax.LookaheadState):
        raise _lazy.check.value_error(
            f"lookahead moves every row of {leaf} when it synchronises. Use its fast optimizer "
            "alone, or give the leaf a dense gradient."
        )
    if holds(optax.contrib.SAMState, optax.contrib.ScheduleFreeState):
        warnings.warn(
            f"optim.lazy: sam and the schedule-free optimizers must visit every row of {leaf} "
            "again, so they will not train it as they should. Use another optimizer for this "
            "leaf, with optax.partition, or give it a dense gradient.",
            stacklevel=3,
        )
