"""An optax step that rounds 16-bit weights at random, so that small updates add up."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, describe, is_array
from jaxnorms._rows.selected_rows import is_sparse, merged_wide, weakly_typed, with_values

_check = Checks("optim.stochastic_rounding")


class RoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        steps: The number of steps so far, as a uint32.
        seed: Two uint32 words.
    """

    steps: Array
    seed: Array


RoundingState.__module__ = "jaxnorms.optim"  # This is the name that pickles store.


def stochastic_rounding(seed: Any) -> optax.GradientTransformation:
    """Has `optax.apply_updates` round each 16-bit weight up or down at random, without bias.

    An update below half of a weight's last place otherwise rounds away, and training stalls. Put
    this last in a chain, and pass `params` to `update`. A weight then lands on one of the two
    neighbours of its exact sum, with that sum as the mean. Wider leaves pass through, a zero update
    changes nothing, and a sparse update costs only its rows.

    Leaves, elements, steps and shards draw different bits. Replicas draw the same, and so does a
    run that is restored from a checkpoint.

    Args:
        seed: An int or a random key.

    Returns:
        A gradient transformation, whose state is a `RoundingState`. Its updates are float32.

    Examples:
        >>> rounding, weights = jaxnorms.optim.stochastic_rounding(0), jnp.ones(9999, jnp.bfloat16)
        >>> updates, _ = rounding.update(weights / 512, rounding.init(weights), weights)
        >>> jnp.unique(abs(updates)), (updates.mean() * 512).round(1)
        (Array([0.       , 0.0078125], dtype=float32), Array(1., dtype=float32))
    """
    key = _key_of(seed)

    def init(params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), np.uint32), jax.random.bits(key, (2,), np.uint32))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise _check.value_error(
                "it needs the parameters. Call `optimizer.update(grads, state, params)`."
            )
        structure: Any
        leaves, structure = jax.tree.flatten(updates, is_sparse)
        step = _mixed(_mixed(state.seed[0], state.steps), state.seed[1])
        pairs = enumerate(zip(leaves, structure.flatten_up_to(params), strict=True))
        rounded = [_for_leaf(x, param, _mixed(step, i)) for i, (x, param) in pairs]
        return structure.unflatten(rounded), RoundingState(state.steps + 1, state.seed)

    return optax.GradientTransformation(init, update)


def _key_of(seed: Any) -> Any:
    if type(seed) is int:
        seed = np.random.SeedSequence(seed % 2**128).generate_state(1)[0]
    if is_array(seed) and jnp.issubdtype(seed.dtype, jnp.integer) and not seed.shape:
        return jax.random.key(seed)
    is_raw_key = is_array(seed) and seed.dtype == np.uint32 and seed.shape == (2,)
    is_key = is_array(seed) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape
    if not (is_raw_key or is_key):
        raise _check.type_error(f"`seed` is {describe(seed)}. Pass an int or one random key.")
    return seed


def _mixed(word: Array, counter: Any) -> Array:
    """A hash of both, by MurmurHash3's last steps. JAX's generator would double a sparse step."""
    word += jnp.asarray(counter, np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ word >> shift) * np.uint32(factor)
    return word ^ word >> 16


def _for_leaf(update: Any, param: Any, word: Array) -> Any:
    if not (is_array(param) and param.dtype in (jnp.bfloat16, jnp.float16)):
        return update
    if update.shape != param.shape:
        raise _check.value_error(
            f"an update has shape {update.shape}, and its parameter {param.shape}. Pass the "
            "parameters that the updates are for."
        )
    param = jnp.asarray(param)
    for axis in sorted(meshes.varying_axes(param), key=str):
        word = _mixed(word, lax.axis_index(axis).astype(np.uint32))
    if not is_sparse(update):
        table = jnp.atleast_1d(param)
        draws = _draws(word, lax.iota(np.uint32, len(table)), table.shape).reshape(param.shape)
        return _landing(param, jnp.asarray(update, np.float32), draws)
    update = merged_wide(update)
    weights = meshes.take_rows(param, update.rows, mode="clip")
    draws = _draws(word, update.rows.astype(np.uint32), weights.shape)
    values = _landing(weights, update.values.astype(np.float32), draws)
    return weakly_typed(with_values(update, values))


def _draws(word: Array, rows: Array, shape: tuple[int, ...]) -> Array:
    """Uniform in [0, 1). A draw depends on its place alone, so a sparse step equals a dense one."""
    columns = lax.iota(np.uint32, math.prod(shape[1:])).reshape(1, *shape[1:])
    starts = lax.expand_dims(_mixed(word, rows), range(1, len(shape)))
    return (_mixed(starts, columns) >> 8).astype(np.int32).astype(np.float32) * 2.0**-24


def _landing(weights: Array, update: Array, draws: Array) -> Array:
    """The float32 update that takes each weight exactly to the neighbour that it has drawn."""
    narrow, weights = weights.dtype, floats.rounded(weights).astype(np.float32)
    bits = lax.bitcast_convert_type((weights + update).astype(narrow), np.uint16)
    value = lambda bits: lax.bitcast_convert_type(bits, narrow).astype(np.float32)
    nearest = value(bits)
    # This keeps the digits of an update that is too small to change even the float32 sum.
    rest = floats.pin(weights - nearest) + update
    other = value(jnp.where((rest < 0) == jnp.signbit(nearest), bits + 1, bits - 1))
    # Past the largest number the gap is infinite, so no weight overflows by chance.
    landed = jnp.where(draws * abs(other - nearest) < abs(rest), other, nearest)
    change = landed - weights
    # Adding a negative zero changes no bit of a weight.
    return jnp.where(update == 0, -0.0, jnp.where(jnp.isfinite(change), change, update))
