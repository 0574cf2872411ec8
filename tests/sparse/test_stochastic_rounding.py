"""`optim.stochastic_rounding`, against sums in float64."""

import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, normal, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms import optim

pytestmark = pytest.mark.usefixtures("default_promotion")
NARROW = pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
ROUNDING = optim.stochastic_rounding(0)


@jax.jit
def applied(params, updates, count=0):
    state = ROUNDING.init(params)._replace(steps=jnp.uint32(count))
    return optax.apply_updates(params, ROUNDING.update(updates, state, params)[0])


def all_rows(values):
    return jn.SelectedRows(np.arange(len(values)), values, len(values))


@NARROW
@pytest.mark.parametrize("form", [np.asarray, all_rows], ids=["dense", "sparse"])
def test_the_mean_is_the_exact_sum(form, dtype):
    starts = np.array([1, -1, 0, 2, 300, -0.01, 6e-8], np.float32).astype(dtype)
    steps = np.float32([1e-4, -1e-4, 3e-8, -0.9877, 2.345, -700.1, 1e-3])
    weights, updates = (np.repeat(v.reshape(-1, 1), 40_000, 1) for v in np.meshgrid(starts, steps))
    found, exact = wide(applied(weights, form(updates))), (wide(weights) + wide(updates))[:, 0]
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    every = np.unique(every[np.isfinite(every)])
    low = every[np.searchsorted(every, exact, "right") - 1]
    high = every[np.searchsorted(every, exact, "left")]
    # A dense update is rounded to 16 bits as it is added, so it is coarse if it outweighs the sum.
    steps = abs(wide(updates[:, 0]))
    coarse = (steps > abs(exact) / 2) & (form is np.asarray)
    assert np.all((found == low[:, None]) | (found == high[:, None]) | coarse[:, None])
    assert np.all(
        2 * steps * float(jnp.finfo(dtype).eps) + high - low >= abs(found - exact[:, None]).T
    )
    low, high = np.where(coarse, found.min(1), low), np.where(coarse, found.max(1), high)
    deviation = np.sqrt(abs((exact - low) * (high - exact)) / 40_000)
    gap = np.maximum(high - low, coarse * steps * float(jnp.finfo(dtype).eps))
    assert np.all(abs(found.mean(1) - exact) <= 4.5 * deviation + gap / 20_000)


@NARROW
@pytest.mark.parametrize("wrap", [lambda x: x, optim.lazy], ids=["plain", "lazy"])
@pytest.mark.parametrize(
    "inner", [optax.sgd(2**-9), optax.adam(2**-9, eps=1e-4)], ids=["sgd", "adam"]
)
def test_a_plain_sum_keeps_the_dtype_also_inside_apply_if_finite(inner, wrap, dtype):
    weights = jnp.full(8192, 8, dtype)
    chain = optax.chain(wrap(inner), ROUNDING)
    for optimizer in (chain, optax.apply_if_finite(chain, 3)):
        update = jax.jit(optimizer.update)(
            -jnp.ones_like(weights), optimizer.init(weights), weights
        )
        for found in (weights + update[0], eqx.apply_updates(weights, update[0])):
            assert found.dtype == dtype
            assert abs(wide(found - weights).mean() * 2**9 - 1) < 0.25


@NARROW
def test_a_float32_update_keeps_the_dtype(dtype):
    weights = jnp.ones(4, dtype)
    update, _ = ROUNDING.update(jnp.full(4, 0.5, np.float32), ROUNDING.init(weights), weights)
    chex.assert_trees_all_equal(weights + update, 1.5 * weights, strict=True)


def mean_after(inner, table, gradient, steps=1000):
    optimizer = optax.chain(optim.lazy(inner), ROUNDING)
    grads = all_rows(jnp.full_like(table, gradient))

    def step(_, carry):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    found, _ = jax.jit(lambda x: jax.lax.fori_loop(0, steps, step, (x, optimizer.init(x))))(table)
    assert found.dtype == table.dtype
    return wide(found).mean()


def test_small_steps_of_a_float16_table_add_up():
    table, inner = jnp.full((256, 16), 2**-10, np.float16), optim.rowwise_adagrad(2**-10, initial=1)
    assert abs(mean_after(inner, table, 2**-16) - (2**-10 - 1000 * 2**-26)) < 3e-7
    decay = optax.adamw(0.5, weight_decay=1e-4)
    assert abs(mean_after(decay, table / 4, 0) - 2**-12 * (1 - 5e-5) ** 1000) < 2e-7


def test_the_sums_of_adagrad_do_not_stall():
    right = 1 - np.sum(0.01 / np.sqrt(0.1 + np.arange(1, 1001)))
    assert abs(mean_after(optax.adagrad(0.01), jnp.ones((256, 16), jnp.bfloat16), 1) - right) < 3e-3


@pytest.mark.parametrize("inner", [optax.adam(0.1), optax.apply_if_finite(optax.sgd(0.1, 0.9), 3)])
def test_a_state_that_was_stored_in_16_bits_trains_on(inner):
    params = {"dense": jnp.ones(3, jnp.bfloat16), "table": jnp.ones((4, 2), jnp.bfloat16)}
    grads = params | {"table": jn.SelectedRows(np.array([2]), params["table"][:1], 4)}
    stored = pickle.loads(pickle.dumps(inner.init(params)))
    updates, state = jax.jit(optim.lazy(inner).update)(grads, stored, params)
    chex.assert_trees_all_equal_dtypes(state, stored)
    trained = optax.apply_updates(params, updates)
    assert_close(trained, [np.full(3, 0.9), np.repeat([[1], [1], [0.9], [1]], 2, 1)])


def test_leaves_steps_and_shards_differ_and_replicas_agree():
    ones, update = jnp.ones(4096, jnp.bfloat16), np.full(4096, 2.0**-9, np.float32)
    a, *_, b = applied([ones] * 4, [update] * 4)
    later = applied([ones], [update], 1)[0]
    on_devices = lambda spec: jax.jit(
        jax.shard_map(
            lambda *xs: applied(*xs)[None], mesh=make_mesh((2,)), in_specs=spec, out_specs=P("data")
        )
    )
    shards = np.asarray(on_devices(P("data"))(jnp.tile(ones, 2), np.tile(update, 2)))
    assert abs(np.mean(a > 1) - 0.25) < 0.03
    for x, y in [(a, b), (a, later), shards, (a[1:], a[:-1])]:
        assert abs(np.mean(x != y) - 3 / 8) < 0.03
    np.testing.assert_array_equal(*np.asarray(on_devices(P())(ones, update)))


@NARROW
def test_special_values_keep_their_class(dtype):
    top = float(jnp.finfo(dtype).max)
    starts = np.array([np.inf, -np.inf, np.nan, top, -top, 1, 1, -0.0], np.float32).astype(dtype)
    steps = np.float32([1, 1, 1, top * 2e-4, -top * 2e-4, np.inf, np.nan, -0.0])
    weights, updates = (np.repeat(v[:, None], 500, 1) for v in (starts, steps))
    right = np.repeat(
        [[np.inf], [-np.inf], [np.nan], [top], [-top], [np.inf], [np.nan], [0]], 500, 1
    )
    for update in (updates, all_rows(updates)):
        found = wide(applied(weights, update))
        np.testing.assert_array_equal(found, right)
        assert np.signbit(found[-1]).all()


def test_wider_leaves_pass_through(rng):
    params = {"wide": normal(rng, 5), "scalar": jnp.ones((), jnp.bfloat16), "none": None}
    updates = {"wide": normal(rng, 5), "scalar": np.float32(0.5), "none": None}
    chex.assert_trees_all_equal(applied(params, updates), optax.apply_updates(params, updates))


@NARROW
def test_a_sparse_update_equals_a_dense_one(dtype, rng):
    table, ids = normal(rng, (50, 3, 4), dtype), np.array([7, -1, 3, 7, 49, 50])
    sparse = jn.SelectedRows(ids, normal(rng, (6, 3, 4)) / 300, 50)
    np.testing.assert_array_equal(applied(table, sparse), applied(table, sparse.to_dense()))


OPTIMIZER = optim.guard(optax.chain(optim.lazy(optax.sgd(0.01, 0.9)), ROUNDING), 1.0)


def step(table, state, ids, scale=1.0):
    loss = lambda table: scale * jnp.sin(jn.embedding_bag(table, ids).astype(np.float32)).sum()
    updates, state = OPTIMIZER.update(jn.sparse_grad(loss, True)(table), state, table)
    return optax.apply_updates(table, updates), state


def test_a_checkpoint_and_a_skipped_step_change_nothing(rng):
    table, batches = normal(rng, (64, 8), jnp.bfloat16), rng.integers(64, size=(4, 8, 3))
    straight = resumed = table, OPTIMIZER.init(table)
    for i, ids in enumerate(batches):
        straight = jax.jit(step)(*straight, ids)
        if i == 2:
            resumed = pickle.loads(pickle.dumps(jax.device_get(resumed)))
            resumed = jax.jit(step)(*resumed, ids, np.nan)
        resumed = jax.jit(step)(*resumed, ids)
    assert np.any(straight[0] != table)
    np.testing.assert_array_equal(resumed[0], straight[0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_split_table(kind, rng):
    table, update = normal(rng, (64, 8), jnp.bfloat16), normal(rng, (64, 8)) / 300
    updates = update, jn.SelectedRows(np.arange(3, 60, 3), update[:19], 64)
    right = [np.asarray(applied(table, update)) for update in updates]
    with jax.set_mesh(make_mesh(kind=kind)):
        split = jax.device_put(table, P("data"))
        found = [applied(split, u) for u in jax.device_put(updates, (P("data"), P()))]
    chex.assert_trees_all_equal(jax.device_get(found), right)


@pytest.mark.parametrize("table_dtype", [jnp.bfloat16], indirect=True)
def test_no_temporary_grows_with_the_table(table_dtype):
    table = jax.ShapeDtypeStruct((2_000_000, 16), table_dtype)
    args = table, jax.eval_shape(OPTIMIZER.init, table), np.zeros((8, 3), int)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6


@pytest.mark.parametrize("seed", [7, np.int64(7), 2**70, jax.random.key, jax.random.PRNGKey])
def test_seeds(seed):
    state = optim.stochastic_rounding(seed(7) if callable(seed) else seed).init(None)
    assert state.seed.shape == (2,) and np.any(state.seed != ROUNDING.init(None).seed)


def test_mistakes():
    for seed in (1.5, None, "0", True, np.arange(3), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match=r"^optim\.stochastic_rounding: `seed` is"):
            optim.stochastic_rounding(seed)
    weights = jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match="needs the parameters"):
        ROUNDING.update(weights, ROUNDING.init(weights))
    with pytest.raises(ValueError, match="an update has shape"):
        ROUNDING.update(weights[:1], ROUNDING.init(weights), weights)
