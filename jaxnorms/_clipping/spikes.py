"""Decides from a step's norm, and from those before it, whether to skip the step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# A median of fewer norms says too little.
LEAST_HISTORY = 10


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


GuardState.__module__ = "jaxnorms.optim"  # This is the name that pickles store.


def initial(inner_state: Any, window: int, dtype: np.dtype) -> GuardState:
    zero = lambda dtype=np.int32: jnp.zeros((), dtype)
    return GuardState(
        inner_state, zero(dtype), zero(bool), zero(), jnp.zeros(window, dtype), zero(), zero()
    )


def judge(state: GuardState, norm: Array, fits: Array, spike: Any, max_skips: int) -> GuardState:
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
