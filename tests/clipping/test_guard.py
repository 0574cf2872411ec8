"""`optim.guard`, against its rules in plain Python and in the training of a language model."""

import functools
import pickle
import statistics
import sys

import chex
import jax
import jax.numpy as jnp
import language_model as lm
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close, make_mesh, normal
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms import optim

pytestmark = pytest.mark.usefixtures("default_promotion")

STEPS = range(110)
SKIPPED = [lm.NAN, lm.SPIKE, *range(lm.RISE, lm.RISE + 10)]
SPARSE = functools.partial(jn.sparse_grad, sparse=lambda path: path[0].key == "table")


def same_bits(a, b):
    raw = lambda x: np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x).tobytes()
    assert [*map(raw, jax.tree.leaves(a))] == [*map(raw, jax.tree.leaves(b))]


def by_the_rules(norms, spike, window, max_skips):
    history, spikes = [], 0
    for norm in norms:
        known = len(history) >= min(10, window)
        sudden = np.isfinite(norm) and known and norm > spike * statistics.median(history[-window:])
        skipped = not np.isfinite(norm) or (sudden and spikes < max_skips)
        spikes += sudden
        if not skipped and norm > 0:
            history, spikes = [norm] if sudden else [*history, norm], 0
        yield skipped


@pytest.mark.parametrize(("window", "max_skips"), [(1, 0), (4, 1), (11, 2), (100, 3)])
def test_the_rules(window, max_skips, rng):
    norms = np.float32(np.exp(rng.standard_normal(600) + np.cumsum(rng.random(600) < 0.02) * 2))
    norms[rng.integers(600, size=60)] = rng.choice([np.nan, np.inf, 0], 60)
    guard = optim.guard(optax.sgd(1.0), 1.0, spike=2, window=window, max_skips=max_skips)

    def step(state, norm):
        state = guard.update(norm, state)[1]
        return state, (state.skipped, state.norm)

    state, (skipped, seen) = jax.lax.scan(step, guard.init(norms[0]), norms)
    assert skipped.tolist() == list(by_the_rules(norms, 2, window, max_skips))
    assert state.total_skipped == skipped.sum()
    np.testing.assert_allclose(seen, norms, rtol=1e-6)


INNERS = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0, 9), mu_dtype=jnp.bfloat16),
    "adafactor": optax.adafactor(0.1),
    "noisy": optax.noisy_sgd(0.1, key=0),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
    "injected": optax.inject_hyperparams(optax.lamb)(0.1),
    "plateau": optax.chain(optax.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau()),
    "lbfgs": optax.scale_by_lbfgs(),
}


@pytest.mark.parametrize("name", INNERS)
def test_a_skip_changes_nothing_and_a_step_is_the_clipped_one(name, rng):
    params = {"w": normal(rng, (4, 3)), "b": np.float32([0.0, -0.0])}
    guard = optim.guard(INNERS[name], 1.0)
    plain = optax.chain(optax.clip_by_global_norm(1.0), INNERS[name])
    state, right_state = guard.init(params), plain.init(params)
    ours, theirs = jax.jit(guard.update), jax.jit(plain.update)
    for i in range(3):
        grads = jax.tree.map(lambda x: normal(rng, x.shape), params)
        updates, after = ours(grads | {"b": np.float32([1, np.inf])}, state, params, value=np.nan)
        same_bits(
            (optax.apply_updates(params, updates), after.inner_state), (params, state.inner_state)
        )
        updates, state = ours(grads, after, params, value=1.0 * i)
        right, right_state = theirs(grads, right_state, params, value=1.0 * i)
        assert_close(updates, right, 1e-2 if name == "adamw" else 1e-4)
    chex.assert_trees_all_equal_shapes_and_dtypes(state.inner_state, right_state[1])


def test_members_of_a_batch_are_skipped_on_their_own():
    guard = optim.guard(optax.sgd(1.0, 0.5), np.inf)
    grads = jnp.array([[1.0, 2.0], [np.nan, 2.0]])
    updates, state = jax.vmap(guard.update)(grads, jax.vmap(guard.init)(grads))
    assert (updates.tolist(), state.skipped.tolist()) == ([[-1, -2], [0, 0]], [False, True])


def check_run(run, start):
    run = [start, *run]
    assert [i for i in STEPS if run[i + 1][1].skipped] == SKIPPED
    for i in SKIPPED:
        same_bits(*((params, state.inner_state) for params, state in run[i : i + 2]))
    held_out = [lm.loss(jax.device_get(run[i][0]), lm.batch(999)) for i in (0, lm.RISE, -1)]
    assert held_out[2] < held_out[1] < 0.6 * held_out[0]


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "lazy"])
@pytest.mark.slow
def test_a_language_model_survives(kind, sparse):
    guard = optim.guard((optim.lazy if sparse else lambda x: x)(optax.adamw(1e-2)), 1.0, spike=5)
    step, params = lm.make_step(guard, SPARSE if sparse else jax.grad), lm.initial_params()
    with jax.set_mesh(make_mesh(kind=kind) if kind else None):
        if kind:
            specs = {"table": P("data"), "hidden": P(), "head": P(None, "data")}
            params = jax.device_put(params, specs)
        start = params, guard.init(params)
        run = [jax.device_get(x) for x in lm.train(step, *start, STEPS)]
    check_run(run, start)


def test_shards_skip_together():
    guard = optim.guard(optax.adamw(1e-2), 1.0, spike=5, axis_name="data")
    params = lm.initial_params()
    start = params, guard.init(params)
    specs = jax.tree.map(lambda x: P("data") if x.ndim == 2 else P(), start)

    @jax.jit
    @jax.shard_map(mesh=make_mesh(), in_specs=(*specs, P("data"), P()), out_specs=specs)
    def step(params, state, tokens, factor):
        def loss(params):
            whole = jax.lax.all_gather(params, "data", tiled=True)
            return factor * jax.lax.pmean(lm.loss(whole, tokens), "data")

        updates, state = guard.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    check_run([jax.device_get(x) for x in lm.train(step, *start, STEPS)], start)


def test_float16_loss_scaling():
    guard, params = optim.guard(optax.adamw(1e-2), 1.0, spike=5), lm.initial_params()

    @jax.jit
    def step(params, state, scale, tokens, factor):
        grads = jax.grad(lambda p: scale * factor * lm.loss(p, tokens, jnp.float16))(params)
        updates, state = guard.update(jax.tree.map(lambda g: g / scale, grads), state, params)
        scale = jnp.where(jnp.isfinite(state.norm), scale, scale / 2)
        return optax.apply_updates(params, updates), state, scale

    state, scale, skipped = guard.init(params), jnp.float32(2**22), []
    for i in STEPS:
        params, state, scale = step(params, state, scale, lm.batch(i), lm.disturbance(i))
        skipped += [i] * bool(state.skipped)
    assert {0, *SKIPPED} <= set(skipped)  # the first scale overflows
    assert max(skipped) < 90
    assert lm.loss(params, lm.batch(999)) < 0.6 * lm.loss(lm.initial_params(), lm.batch(999))


def test_a_checkpoint_among_the_spikes_resumes(tmp_path):
    guard, params = optim.guard(optim.lazy(optax.adamw(1e-2)), 1.0, spike=5), lm.initial_params()
    step, start = lm.make_step(guard, SPARSE), (params, guard.init(params))
    run, stop = list(lm.train(step, *start, STEPS)), lm.RISE + 4
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run[stop - 1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", start)
    for stored in (restored, pickle.loads(pickle.dumps(jax.device_get(run[stop - 1])))):
        same_bits(list(lm.train(step, *stored, STEPS[stop:]))[-1], run[-1])


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "lazy"])
def test_a_donated_step_copies_no_state(sparse):
    guard, table = optim.guard(optim.lazy(optax.adamw(0.1)), 1.0, spike=3), jnp.ones((50_000, 32))

    def step(table, state, grads):
        updates, state = guard.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    grads = jn.SelectedRows(np.arange(9), table[:9], len(table)) if sparse else table
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(table, guard.init(table), grads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10
    assert not sparse or "f32[50000,32]{1,0} select(" not in compiled.as_text()


def run_on(guard, norms, state=None):
    """How far a weight moves, and the last state."""
    step = lambda state, norm: guard.update(norm, state)[::-1]
    start = guard.init(jnp.zeros(())) if state is None else state
    state, updates = jax.lax.scan(step, start, np.float32(norms))
    return -updates.sum(), state


def test_norms_of_zero_do_not_set_the_median():
    guard = optim.guard(optax.sgd(1.0), 9.0, spike=5)
    moved, state = run_on(guard, [0, 0, 1] * 100)
    assert moved == 100
    # A lasting rise is accepted after ten skips, though zeros come between its steps.
    assert run_on(guard, [0, 0, 8] * 30, state)[0] == 8 * 20


def test_a_stored_history_may_hold_zeros():
    guard = optim.guard(optax.sgd(1.0), 9.0, spike=5, window=30)
    old = guard.init(jnp.zeros(()))._replace(
        history=jnp.float32([0, 0, 1] * 10), accepted=jnp.int32(30)
    )
    assert [run_on(guard, [norm], old)[0] for norm in (4, 6)] == [4, 0]


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float16, 40_000), (jnp.bfloat16, 2.0**127)])
def test_merged_rows_that_do_not_fit_are_skipped(dtype, size):
    guard, table = optim.guard(optim.lazy(optax.sgd(1.0)), np.inf), jnp.zeros(3, dtype)
    # The sum is just beyond bfloat16, and within float32.
    values = np.array([size, size * (1 - 2**-8)], dtype)
    updates, state = jax.jit(guard.update)(
        jn.SelectedRows(np.array([1, 1]), values, 3), guard.init(table), table
    )
    assert state.skipped and np.isfinite(state.norm)
    assert not optax.apply_updates(table, updates).any()


def test_shards_skip_together_if_the_rows_of_one_do_not_fit():
    guard = optim.guard(optim.lazy(optax.sgd(1.0)), np.inf, axis_name="data")

    @jax.jit
    @jax.shard_map(mesh=make_mesh((2,)), in_specs=P("data"), out_specs=P("data"))
    def step(table, values):
        grads = jn.SelectedRows(np.array([1, 1]), values, len(table))
        return optax.apply_updates(table, guard.update(grads, guard.init(table), table)[0])

    table = jnp.zeros(4, jnp.float16)
    assert step(table, np.float16([1, 1, 2, 2])).tolist() == [0, -2, 0, -4]
    assert not step(table, np.float16([1, 1, 40_000, 40_000])).any()


@pytest.mark.parametrize("max_skips", [sys.maxsize, 10**30, np.int64(2**40)])
def test_a_huge_max_skips_means_never(max_skips):
    guard = optim.guard(optax.sgd(1.0), 9.0, spike=5, max_skips=max_skips)
    assert run_on(guard, [1] * 10 + [8] * 50)[0] == 10


def test_inject_hyperparams_is_told_what_to_leave_alone():
    def moved(**options):
        guard = optax.inject_hyperparams(optim.guard, **options)(optax.sgd(1.0), 2.0, spike=5)
        return run_on(guard, [1.0, 3.0])[0]

    with pytest.raises(TypeError, match=r"`window` .* static_args under optax.inject_hyperparams"):
        moved()
    with pytest.raises(TypeError, match=r"`max_skips` .* static_args"):
        moved(static_args="window")
    assert moved(static_args=("window", "max_skips")) == 3
