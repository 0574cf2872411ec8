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
from jaxnorms._rows.trees import check_gradients, with_gradient

_check = Checks("optim.stochastic_rounding")


class RoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        steps: The number of steps so far, as a uint32.
        seed: Two uint32 words.
    """

    steps: Array
    seed: Array


def stochastic_rounding(seed: Any) -> optax.GradientTransformation:
    """Has adding the updates round each 16-bit weight up or down at random, without bias.

    An update below half of a weight's last place otherwise rounds away, and training stalls. Put
    this last in a chain, and pass `params` to `update`. A weight then lands on one of the two
    nearest values that it can reach, with the exact sum as the mean. Those are the sum's
    neighbours, unless the update outweighs the sum. Wider leaves pass through, a zero update
    changes nothing, and a sparse update costs only its rows.

    Leaves, elements, steps and shards draw different bits. Replicas draw the same, and so does a
    run that is restored from a checkpoint.

    Args:
        seed: An int or a random key.

    Returns:
        A gradient transformation, whose state is a `RoundingState`. Under a plain `p + u`, its
        updates leave each parameter's dtype as it is.

    Examples:
        >>> rounding, weights = jaxnorms.optim.stochastic_rounding(0), jnp.ones(9999, jnp.bfloat16)
        >>> updates, _ = rounding.update(weights / 512, rounding.init(weights), weights)
        >>> jnp.unique(weights + updates), (updates.astype(float).mean() * 512).round(1)
        (Array([1, 1.00781], dtype=bfloat16), Array(1., dtype=float32))
    """
    key = _key_of(seed)

    def init(params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), np.uint32), jax.random.bits(key, (2,), np.uint32))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise _check.value_error(
                "it needs the parameters. Call `optimizer.update(grads, state, params)`."
            )
        check_gradients(_check, updates)
        structure: Any
        leaves, structure = jax.tree.flatten(updates, is_sparse)
        step = _mixed(_mixed(state.seed[0], state.steps), state.seed[1])
        pairs = enumerate(
            zip(leaves, structure.flatten_up_to(with_gradient(updates, params)), strict=True)
        )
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
    if not floats.is_narrow(param):
        return update
    if update.shape != param.shape:
        raise _check.value_error(
            f"an update has shape {update.shape}, and its parameter {param.shape}. Pass the "
            "parameters that the updates are for."
        )
    param = jnp.asarray(param)
    for axis in sorted(meshes.varying_axes(param), key=str):
        word = _mixed(word, lax.axis_index(axis).astype(np.uint32))
    dtype = _update_dtype(update, param)
    if not is_sparse(update):
        table = jnp.atleast_1d(param)
        draws = _draws(word, lax.iota(np.uint32, len(table)), table.shape).reshape(param.shape)
        change = _landing(param, jnp.asarray(update, np.float32), draws, param.dtype)
        return weakly_typed(change.astype(dtype))
    update = merged_wide(update)
    weights = meshes.take_rows(param, update.rows)
    draws = _draws(word, update.rows.astype(np.uint32), weights.shape)
    # Unlike a dense update, a sparse one of float32 is not rounded before it is added.
    change = _landing(weights, update.values.astype(np.float32), draws, dtype)
    return weakly_typed(with_values(update, change.astype(dtype)))


def _update_dtype(update: Any, param: Array) -> Any:
    """optax.apply_if_finite needs the gradient's, which `lazy` widens only if it is float16."""
    values = update.values if is_sparse(update) else update
    widened = param.dtype == np.float16 and jax.typeof(values).weak_type
    return param.dtype if widened or update.dtype.itemsize < 4 else np.float32


def _draws(word: Array, rows: Array, shape: tuple[int, ...]) -> Array:
    """Uniform in [0, 1). A draw depends on its place alone, so a sparse step equals a dense one."""
    columns = lax.iota(np.uint32, math.prod(shape[1:])).reshape(1, *shape[1:])
    starts = lax.expand_dims(_mixed(word, rows), range(1, len(shape)))
    return (_mixed(starts, columns) >> 8).astype(np.int32).astype(np.float32) * 2.0**-24


def _landing(weights: Array, update: Array, draws: Array, dtype: Any) -> Array:
    """The change, exact in `dtype`, that takes each weight to the value that it has drawn."""
    narrow, weights = weights.dtype, _rounded(weights, weights.dtype)
    change = _rounded(_rounded(weights + update, narrow) - weights, dtype)
    nearest = _rounded(weights + change, narrow)
    # This keeps the digits of an update that is too small to change even the float32 sum.
    rest = floats.pin(weights - nearest) + update
    other = _next_to(nearest, rest, narrow)
    further = other - weights
    if dtype == narrow:
        # A change that outweighs the sum is too coarse to reach its neighbour, and passes over it.
        further = _rounded(further, narrow)
        further = jnp.where(further == change, _next_to(change, rest, narrow), further)
        other = _rounded(weights + further, narrow)
    # Past the largest number the gap is infinite, so no weight overflows by chance.
    change = jnp.where(draws * abs(other - nearest) < abs(rest), further, change)
    # Adding a negative zero changes no bit of a weight.
    return jnp.where(update == 0, -0.0, jnp.where(jnp.isfinite(change), change, update))


def _rounded(x: Array, dtype: Any) -> Array:
    """`x` in float32, with only the digits of `dtype`. A GPU would skip the two casts alone."""
    return floats.rounded(x.astype(dtype)).astype(np.float32)


def _next_to(x: Array, direction: Array, dtype: Any) -> Array:
    """The neighbour in a 16-bit `dtype` of an `x` that is exact in it."""
    bits = lax.bitcast_convert_type(x.astype(dtype), np.uint16)
    bits = jnp.where((direction < 0) == jnp.signbit(x), bits + 1, bits - 1)
    return lax.bitcast_convert_type(bits, dtype).astype(np.float32)
