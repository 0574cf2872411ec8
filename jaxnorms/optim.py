"""Gradient transformations for optax. They need the `optax` extra."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms import forward
from jaxnorms._clipping import spikes
from jaxnorms._clipping.skipping import unless
from jaxnorms._clipping.spikes import GuardState
from jaxnorms._core import floats
from jaxnorms._core.checks import Checks, describe
from jaxnorms._core.norm import safe_sqrt
from jaxnorms._rows.bcoo import is_bcoo
from jaxnorms._rows.selected_rows import is_sparse, sparse_leaf_name
from jaxnorms._rows.trees import Counted, is_whole
from jaxnorms._sparse import lazy as _lazy

try:
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.optim needs optax. Run `pip install optax`, or install jaxnorms[optax].",
        name=error.name,
    ) from error

__all__ = ["ClipState", "GuardState", "clip_by_global_norm", "guard", "lazy", "rowwise_adagrad"]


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


def guard(
    inner: optax.GradientTransformation,
    max_norm: ArrayLike,
    *,
    spike: ArrayLike | None = None,
    window: int = 100,
    max_skips: int = 10,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Clips by the global norm and runs `inner`, or skips the step, all from that one norm.

    A step is skipped if its norm is not finite or is a spike, or if its merged and clipped gradient
    does not fit its dtype. It then gives zero updates, and leaves the state of `inner` bit for bit.
    Around `lazy`, that costs only the rows that were hit.

    Args:
        inner: The optimizer. It is traced, as under `jax.jit`. Extra arguments are passed on to it.
        max_norm: As for `jaxnorms.clip_by_norm`. `math.inf` skips without clipping.
        spike: A number above 1. A norm above this many times the median of the last `window`
            accepted ones is a spike, once there are 10 or the window is full. Norms of zero are
            left out of those. None means that no finite norm is a spike.
        window: How many norms to keep.
        max_skips: After this many spikes in a row, the next is accepted and the history starts
            again. A norm that is not finite is never accepted, and does not count as a spike.
        axis_name: As for `jaxnorms.global_norm`.

    Returns:
        A gradient transformation, whose state is a `GuardState`.

    Examples:
        >>> optimizer = jaxnorms.optim.guard(optax.sgd(1.0), 5.0)
        >>> updates, state = optimizer.update(jnp.array([6.0, 8.0]), optimizer.init(jnp.zeros(2)))
        >>> updates, state.norm
        (Array([-3., -4.], dtype=float32), Array(10., dtype=float32))
        >>> updates, state = optimizer.update(jnp.array([6.0, jnp.nan]), state)
        >>> abs(updates), state.skipped
        (Array([0., 0.], dtype=float32), Array(True, dtype=bool))
    """
    check = Checks("optim.guard")
    inner = _check_inner(check, inner)
    check.threshold("max_norm", max_norm, jnp.float32)
    window = check.count("window", window)
    max_skips = check.count("max_skips", max_skips, least=0, most=np.inf)
    if spike is not None and not isinstance(spike, jax.core.Tracer):
        found = np.asarray(spike)
        if found.shape or found.dtype.kind not in "iuf" or not found > 1:
            raise check.value_error(f"`spike` is {spike!r}. Pass a number above 1, or None.")

    def init(params: Any) -> GuardState:
        return spikes.initial(inner.init(params), window, Counted(check, params, merge=False).dtype)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        clipped, norm = forward.clip_by_global_norm(updates, max_norm, axis_name=axis_name)
        fits = _merged_rows_fit(clipped, check.mesh_axes(axis_name))
        state = spikes.judge(state, norm, fits, spike, max_skips)
        step = lambda inner_state: inner.update(clipped, inner_state, params, **extra_args)
        updates, inner_state = unless(state.skipped, step, state.inner_state)
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def lazy(
    inner: optax.GradientTransformation, *, shards: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer touch only the rows that a `SelectedRows` gradient names.

    Such a gradient gives a `SelectedRows` update, which `optax.apply_updates` applies. Dense leaves
    get exactly what `inner` gives. Step counts are global, and weight decay reaches only the rows
    that were hit. An optimizer that mixes rows, such as `optax.lamb`, is an error.
    One that must visit every row again, such as `optax.contrib.sam`, gets a warning.

    Args:
        inner: The optimizer. Its state is kept unchanged, and extra arguments are passed on to it.
        shards: On an Auto mesh, how many ways the tables are split by rows, so that their state can
            stay on its device. An Explicit mesh says so itself. It changes no result.

    Returns:
        A gradient transformation.

    Examples:
        >>> table, optimizer = jnp.zeros(3), jaxnorms.optim.lazy(optax.sgd(0.5))
        >>> grad = jaxnorms.SelectedRows(jnp.array([2]), jnp.array([4.0]), height=3)
        >>> update, _ = optimizer.update(grad, optimizer.init(table), table)
        >>> optax.apply_updates(table, update)
        Array([ 0.,  0., -2.], dtype=float32)
    """
    inner = _check_inner(_lazy.check, inner)
    shards = None if shards is None else _lazy.check.count("shards", shards)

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
        return _lazy.lazy_update(inner.init, step, updates, state, params, shards)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule, *, initial: ArrayLike = 0.0, eps: ArrayLike = 1e-10
) -> optax.GradientTransformation:
    """Adagrad with one accumulator for each row, as TorchRec trains its tables.

    A step adds the mean of a row's squared gradients to its accumulator `a`, and moves the row by
    `-learning_rate * g / (sqrt(a) + eps)`. For sparse gradients, put it inside `lazy`.

    Args:
        learning_rate: A number or a schedule.
        initial: The accumulators' first value, 0 or more. They are float32 or wider.
        eps: A number of 0 or more.

    Returns:
        A gradient transformation, whose state has the structure of `optax.adagrad`'s.

    Examples:
        >>> optimizer = jaxnorms.optim.rowwise_adagrad(1.0)
        >>> grads = jnp.array([[0.0, 0.0, 0.0, 6.0]])
        >>> updates, state = optimizer.update(grads, optimizer.init(grads))
        >>> updates[0, 3], state[0].sum_of_squares
        (Array(-2., dtype=float32), Array([9.], dtype=float32))
    """
    check = Checks("optim.rowwise_adagrad")
    for name, value in {"initial": initial, "eps": eps}.items():
        check.threshold(name, value, jnp.float32, zero_ok=True)

    def mean_square(x: Array) -> Array:
        return floats.squared_abs(jnp.asarray(x)).mean(range(1, jnp.ndim(x)))

    def scaled(g: Array, total: Array) -> Array:
        inverse = floats.inverse_or_zero(safe_sqrt(total) + jnp.asarray(eps, total.dtype))
        return floats.times(g, lax.expand_dims(inverse, range(1, jnp.ndim(g)))).astype(g.dtype)

    def init(params: Any) -> optax.ScaleByRssState:
        def start(x: Array) -> Array:
            rows = jnp.real(x).max(range(1, jnp.ndim(x)), initial=0)  # split as the rows of `x` are
            return jnp.full_like(rows, initial, floats.wide_dtype(rows.dtype))

        return optax.ScaleByRssState(jax.tree.map(start, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if any(map(is_sparse, jax.tree.leaves(updates, is_sparse))):
            raise check.type_error("a gradient is sparse. Wrap the optimizer in optim.lazy.")
        add = lambda g, total: total + mean_square(g).astype(total.dtype)
        totals = jax.tree.map(add, updates, state.sum_of_squares)
        return jax.tree.map(scaled, updates, totals), optax.ScaleByRssState(totals)

    rate = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.GradientTransformation(init, update), rate)


def _merged_rows_fit(clipped: Any, mesh_axes: tuple[Hashable, ...]) -> Array:
    """Repeated rows of 16 bits can add up to more than their dtype holds, with a finite norm."""
    leaves = jax.tree.leaves(clipped, is_whole)
    merged = [x.values if is_sparse(x) else x.data for x in leaves if is_whole(x)]
    narrow = [x for x in merged if x.dtype.itemsize < 4]
    if not narrow:
        return jnp.array(True)
    overflows = sum((~jnp.isfinite(floats.rounded(x))).any().astype(np.int32) for x in narrow)
    return lax.psum(overflows, mesh_axes) == 0


def _check_inner(check: Checks, inner: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise check.type_error(
            f"`inner` is {describe(inner)}. Pass an optax optimizer, such as optax.adam(1e-3)."
        )
    return optax.with_extra_args_support(inner)


def _check_state(state: Any, leaf: str) -> None:
    """Looks for optimizers that keep rows apart, but must later visit rows that are not hit."""

    def holds(*kinds: type) -> bool:
        is_one = lambda node: isinstance(node, kinds)
        return any(map(is_one, jax.tree.leaves(state, is_one)))

    if holds(optax.MultiStepsState, optax.ApplyEvery):
        raise _lazy.check.value_error(
            f"MultiSteps and apply_every cannot accumulate {leaf}. "
            "Add the gradients with `a + b` or jaxnorms.accumulate instead."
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
