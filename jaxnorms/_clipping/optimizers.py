"""The optax transformations that clip: alone, or in a guard that also skips bad steps."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._clipping import tree_clips
from jaxnorms._clipping.skipping import unless
from jaxnorms._core import floats
from jaxnorms._core.checks import Checks
from jaxnorms._core.meshes import Names
from jaxnorms._rows.selected_rows import is_sparse
from jaxnorms._rows.trees import Counted, is_whole

# A median of fewer norms says too little.
LEAST_HISTORY = 10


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
        updates, norm = tree_clips.clip_by_global_norm(updates, max_norm, axis_name=axis_name)
        return updates, ClipState(norm.astype(state.norm.dtype)) if record_norm else state

    return optax.GradientTransformation(init, update)


class GuardState(NamedTuple):
    """The state of `guard`.

    Attributes:
        inner_state: The state of the optimizer inside.
        norm: The last step's norm before clipping, skipped or not, and 0 at first. It is float32,
            or float64 if a parameter is that precise.
        skipped: Whether the last step was skipped.
        total_skipped: How many steps have been, as an int32.
        history: The last `window` accepted norms above zero, the newest last, after zeros.
        accepted: How many norms `history` holds, as an int32.
        spikes: How many spikes have been skipped since a norm joined `history`, as an int32.
    """

    inner_state: Any
    norm: Array
    skipped: Array
    total_skipped: Array
    history: Array
    accepted: Array
    spikes: Array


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
    inner = optax.with_extra_args_support(check.optimizer(inner))
    check.threshold("max_norm", max_norm, jnp.float32)
    window = check.count("window", window)
    max_skips = check.count("max_skips", max_skips, least=0, most=np.inf)
    if spike is not None and not isinstance(spike, jax.core.Tracer):
        found = np.asarray(spike)
        if found.shape or found.dtype.kind not in "iuf" or not found > 1:
            raise check.value_error(f"`spike` is {spike!r}. Pass a number above 1, or None.")

    def init(params: Any) -> GuardState:
        dtype, zero = Counted(check, params, merge=False).dtype, functools.partial(jnp.zeros, ())
        last_step, counts = (zero(dtype), zero(bool)), (zero(np.int32), zero(np.int32))
        return GuardState(
            inner.init(params), *last_step, zero(np.int32), jnp.zeros(window, dtype), *counts
        )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        clipped, norm = tree_clips.clip_by_global_norm(updates, max_norm, axis_name=axis_name)
        fits = _merged_rows_fit(clipped, check.mesh_axes(axis_name))
        state = _judge(state, norm, fits, spike, max_skips)
        step = lambda inner_state: inner.update(clipped, inner_state, params, **extra_args)
        updates, inner_state = unless(state.skipped, step, state.inner_state)
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _merged_rows_fit(clipped: Any, mesh_axes: Names) -> Array:
    """Repeated rows of 16 bits can add up to more than their dtype holds, with a finite norm."""
    leaves = jax.tree.leaves(clipped, is_whole)
    merged = [x.values if is_sparse(x) else x.data for x in leaves if is_whole(x)]
    narrow = [x for x in merged if x.dtype.itemsize < 4]
    if not narrow:
        return jnp.array(True)
    overflows = sum((~jnp.isfinite(floats.rounded(x))).any().astype(np.int32) for x in narrow)
    return lax.psum(overflows, mesh_axes) == 0


def _judge(state: GuardState, norm: Array, fits: Array, spike: Any, max_skips: int) -> GuardState:
    """The state after a step of this norm, apart from `inner_state`.

    `fits` says whether the clipped gradient is finite in its own dtypes.
    """
    history, window = jnp.asarray(state.history), len(state.history)
    norm = norm.astype(history.dtype)
    usable, sudden = jnp.isfinite(norm) & fits, jnp.zeros((), bool)
    if spike is not None:
        # A checkpoint's history may hold norms of zero, so `accepted` can be more than this count.
        known = (history > 0).sum(dtype=np.int32)
        middle = jnp.stack([2 * window - known - 1, 2 * window - known]) // 2
        median = (jnp.sort(history).at[middle].get(mode="clip") / 2).sum()
        enough = known >= min(LEAST_HISTORY, window)
        sudden = usable & enough & (norm > jnp.asarray(spike, norm.dtype) * median)
    skipped = ~usable | (sudden & (state.spikes < min(max_skips, np.iinfo(np.int32).max)))
    # A norm of zero, as a step with no reward gives, says nothing of how large the others are. It
    # neither joins the history nor ends a run of spikes.
    recorded = ~skipped & (norm > 0)
    # A spike that is accepted is the new normal.
    extended = jnp.concatenate([jnp.where(sudden, 0, history[1:]), norm[None]])
    count = jnp.minimum(jnp.where(sudden, 1, state.accepted + 1), window)
    return state._replace(
        norm=norm,
        skipped=skipped,
        total_skipped=state.total_skipped + skipped.astype(np.int32),
        history=jnp.where(recorded, extended, history),
        accepted=jnp.where(recorded, count, state.accepted),
        spikes=jnp.where(recorded, 0, state.spikes + sudden.astype(np.int32)),
    )
