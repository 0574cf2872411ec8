"""The optax transformations, with real optimizers, models and checkpoints."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close, assert_values, import_nnx, make_mesh, normal
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms
from jaxnorms import SelectedRows, optim

pytestmark = pytest.mark.usefixtures("default_promotion")


def train(optimizer, params, grads, state=None):
    """Applies each of `grads`, or of the functions that give one from the parameters."""
    state = optimizer.init(params) if state is None else state

    @jax.jit
    def step(params, state, grad):
        updates, state = optimizer.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    for grad in grads:
        params, state = step(params, state, grad(params) if callable(grad) else grad)
    return params, state


def clipped_adam(clip, max_norm=0.1):
    return optax.chain(clip(max_norm), optax.adam(0.02))


WRAPPERS = {
    "chain": clipped_adam,
    "inject_hyperparams": lambda clip: optax.chain(
        optax.inject_hyperparams(clip)(0.1), optax.sgd(1.0)
    ),
    "MultiSteps": lambda clip: optax.MultiSteps(clipped_adam(clip), 2).gradient_transformation(),
    "apply_if_finite": lambda clip: optax.apply_if_finite(clipped_adam(clip), 3),
}


def train_nnx(optimizer, x, y):
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.tanh, nnx.Linear(8, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    return np.array([step(model, optimizer) for _ in range(30)])


def train_equinox(optimizer, x, y):
    model = eqx.nn.MLP(4, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - y) ** 2))(
            model
        )
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(30):
        model, state, loss = step(model, state)
        losses.append(loss)
    return np.array(losses)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("run", [train_nnx, train_equinox])
def test_the_clip_trains_real_models_as_optax_does(run, wrapper, rng):
    x = normal(rng, (32, 4))
    ours, theirs = (
        run(WRAPPERS[wrapper](module.clip_by_global_norm), x, x[:, :1] - x[:, 1:2])
        for module in (optim, optax)
    )
    assert ours[-1] < ours[0] / 2
    assert_close(ours, theirs, 1e-4)


def test_record_norm():
    params = {"w": jnp.array([3.0, 4.0], jnp.bfloat16)}
    clip = optim.clip_by_global_norm(jnp.float32(1), record_norm=True)
    updates, state = clip.update(params, clip.init(params))
    assert updates["w"].dtype == jnp.bfloat16
    assert_values(updates["w"], [0.6, 0.8])
    assert state == optim.ClipState(norm=5)
    assert optim.ClipState._fields == ("norm",)  # stored in checkpoints
    assert state.norm.dtype == clip.init(params).norm.dtype == np.float32


def test_a_fully_sharded_step(rng):
    params = {"w": normal(rng, (4, 6)), "b": normal(rng, 6), "gain": np.float32(2)}
    specs = {"w": P("data", "model"), "b": P("model"), "gain": P()}
    x = normal(rng, (5, 4))

    def step(params, x, clip, psum):
        def loss(p):
            h = jnp.tanh(psum(x @ p["w"], "data") + p["b"]) * p["gain"]
            return psum(jnp.sum(h * h), "model")

        optimizer = optax.chain(clip, optax.sgd(1.0))
        updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params))
        return optax.apply_updates(params, updates)

    clip = optim.clip_by_global_norm(0.5, axis_name=("data", "model"))
    sharded = jax.shard_map(
        lambda p, x: step(p, x, clip, jax.lax.psum),
        mesh=make_mesh((2, 2), ("data", "model")),
        in_specs=(specs, P(None, "data")),
        out_specs=specs,
    )
    assert_close(
        jax.jit(sharded)(params, x), step(params, x, optax.clip_by_global_norm(0.5), lambda x, _: x)
    )


def through_a_checkpoint(path, saved, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", template)


def test_a_state_saved_with_optax_loads(tmp_path, rng):
    params, grads = {"w": jnp.ones(3)}, [{"w": normal(rng, 3)} for _ in range(4)]
    theirs, ours = clipped_adam(optax.clip_by_global_norm), clipped_adam(optim.clip_by_global_norm)
    halfway = train(theirs, params, grads[:2])
    params2, state = through_a_checkpoint(tmp_path, halfway, (params, ours.init(params)))
    assert jax.tree.structure(state) == jax.tree.structure(halfway[1])
    assert_close(train(ours, params2, grads[2:], state)[0], train(theirs, params, grads)[0])


def leafwise(fun):
    return optax.stateless_with_tree_map(lambda g, _: fun(g))


SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)
MASK = {"table": True, "other": False, "bias": True}

# Each builds an optimizer from `lazy`, or from the identity for the dense reference.
LAZY = {
    "sgd": lambda lazy: lazy(optax.sgd(0.1)),
    "momentum": lambda lazy: lazy(optax.sgd(0.1, 0.9, nesterov=True)),
    "adagrad": lambda lazy: lazy(optax.adagrad(0.1)),
    "rmsprop": lambda lazy: lazy(optax.rmsprop(0.1, centered=True)),
    "adam": lambda lazy: lazy(optax.adam(0.1, mu_dtype=jnp.bfloat16)),
    "adamw": lambda lazy: lazy(optax.adamw(0.1, weight_decay=0.1, mask=MASK)),
    "lion": lambda lazy: lazy(optax.lion(0.1)),
    "rowwise": lambda lazy: lazy(optim.rowwise_adagrad(SCHEDULE, initial=0.1)),
    "row clip": lambda lazy: lazy(
        leafwise(lambda g: jaxnorms.clip_by_norm(g, 1.0, range(1, g.ndim)))
    ),
    "within rows": lambda lazy: lazy(
        leafwise(lambda g: jnp.sort(g[..., None], 1).cumsum(1)[:, ::-1].reshape(g.shape))
    ),
    "schedule": lambda lazy: lazy(optax.adam(SCHEDULE)),
    "chain inside": lambda lazy: lazy(optax.chain(optax.clip(0.5), optax.adam(0.1))),
    "chain around": lambda lazy: optax.chain(optim.clip_by_global_norm(1.0), lazy(optax.adam(0.1))),
    "masked inside": lambda lazy: lazy(optax.masked(optax.adam(0.1), MASK)),
    "masked around": lambda lazy: optax.masked(lazy(optax.adam(0.1)), MASK),
    "partition inside": lambda lazy: lazy(
        optax.partition({True: optax.adam(0.1), False: optax.set_to_zero()}, MASK)
    ),
    "partition around": lambda lazy: optax.partition(
        {True: lazy(optax.adam(0.1)), False: lazy(optax.sgd(0.1))}, MASK
    ),
    "inject inside": lambda lazy: lazy(optax.inject_hyperparams(optax.adam)(SCHEDULE)),
    "inject around": lambda lazy: optax.inject_hyperparams(lambda rate: lazy(optax.adam(rate)))(
        SCHEDULE
    ),
    "finite inside": lambda lazy: lazy(optax.apply_if_finite(optax.adam(0.1), 3)),
    "finite around": lambda lazy: optax.apply_if_finite(lazy(optax.adam(0.1)), 3),
}


def model(rng):
    return {"table": normal(rng, (5, 3)), "other": normal(rng, (5, 3)), "bias": normal(rng, 5)}


def gradient(rng, rows):
    sparse = lambda: SelectedRows(rng.permutation(rows), normal(rng, (len(rows), 3)), 5)
    return {"table": sparse(), "other": sparse(), "bias": normal(rng, 5)}


def densify(grad):
    return {k: x.to_dense() if isinstance(x, SelectedRows) else x for k, x in grad.items()}


@pytest.mark.parametrize("shards", [None, 5])
@pytest.mark.parametrize("name", LAZY)
@pytest.mark.slow
def test_lazy_is_the_dense_optimizer_when_every_row_is_hit(name, shards, rng):
    params, grads = model(rng), [gradient(rng, [0, 1, 2, 3, 4, 2, -1, 8]) for _ in range(4)]
    if "finite" in name:
        grads[1]["table"] = SelectedRows(np.arange(8), np.diag([1.0] * 4 + [np.nan] * 4)[:, 2:5], 5)
    lazy = LAZY[name](lambda inner: optim.lazy(inner, shards=shards))
    dense = LAZY[name](lambda inner: inner)
    assert jax.tree.structure(lazy.init(params)) == jax.tree.structure(dense.init(params))
    assert_close(train(lazy, params, grads), train(dense, params, map(densify, grads)), 1e-5)


def test_lazy_adamw_against_numpy(rng):
    table = normal(rng, (50, 3))
    grads = [SelectedRows(rng.integers(-1, 20, 6), normal(rng, (6, 3)), 50) for _ in range(8)]
    right, mean, square = table.astype(float), np.zeros((50, 3)), np.zeros((50, 3))
    for step, grad in enumerate(grads, start=1):
        for row in set(grad.rows.tolist()) - {-1}:
            g = np.asarray(grad.values, float)[np.asarray(grad.rows) == row].sum(0)
            mean[row], square[row] = 0.9 * mean[row] + 0.1 * g, 0.999 * square[row] + 0.001 * g * g
            adam = mean[row] / (1 - 0.9**step) / (np.sqrt(square[row] / (1 - 0.999**step)) + 1e-8)
            right[row] -= 0.1 * (adam + 0.2 * right[row])
    found, state = train(optim.lazy(optax.adamw(0.1, weight_decay=0.2)), table, grads)
    assert_close((found, state[0].mu, state[0].nu), (right, mean, square), 1e-5)
    np.testing.assert_array_equal(found[20:], table[20:])


def test_step_counts_are_global():
    grads = [SelectedRows(np.array([row]), np.ones(1), 2) for row in (0, 1)]
    assert_values(train(optim.lazy(optax.adam(0.1)), jnp.zeros(2), grads)[0], [-0.1, -0.0744], 1e-3)


def test_accumulation_and_zero_gradients(rng):
    params, a, b = model(rng), gradient(rng, [0, 1]), gradient(rng, [1, 3, 3])
    total = {key: (a[key] + b[key]) / 2 for key in a}
    mean = jax.tree.map(lambda a, b: (a + b) / 2, densify(a), densify(b))
    assert_close(
        train(optim.lazy(optax.sgd(1.0)), params, [total]), train(optax.sgd(1.0), params, [mean])
    )
    zero = jax.tree.map(jnp.zeros_like, a)
    after, _ = train(optim.lazy(optax.adamw(0.1, weight_decay=0.5)), params, [zero])
    np.testing.assert_array_equal(after["table"], params["table"])


def test_extra_arguments_and_no_params(rng):
    scale = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, params, by: (jax.tree.map(lambda x: x * by, g), s)
    )
    grad = gradient(rng, [0, 0])
    for given in (grad, densify(grad)):
        updates, _ = optim.lazy(scale).update(given, (), by=3.0)
        assert_close(densify(updates), jax.tree.map(lambda x: 3 * x, densify(grad)))


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        (optax.lamb(0.1), "reduce_sum"),
        (optax.lars(0.1), "reduce_sum"),
        (optax.adafactor(0.1), "mixes rows"),
        (optax.novograd(0.1), "reduce_sum"),
        (optax.sm3(0.1), "mixes rows"),
        (clipped_adam(optax.clip_by_global_norm), "before lazy"),
        (clipped_adam(optim.clip_by_global_norm), "before lazy"),
        (optax.MultiSteps(optax.sgd(0.1), 2), r"a \+ b"),
        (optax.apply_every(2), r"a \+ b"),
        (optax.scale(np.ones((5, 1))), "to all of"),
        (leafwise(lambda g: g[::-1]), "rev"),
        (leafwise(lambda g: g.cumsum(0)), "cumsum"),
        (leafwise(lambda g: jnp.roll(g, 1, 0)), "mixes rows"),
        (leafwise(lambda g: g.T.reshape(g.shape)), "reshape"),
        (leafwise(lambda g: jaxnorms.l2_normalize(g, 0)), "mixes rows"),
        (leafwise(lambda g: g + jnp.zeros_like(g).at[0].set(1)), "mixes rows"),
        (optax.add_noise(0.1, 0.5, 0), "to all of"),
    ],
)
def test_what_cannot_be_lazy_is_an_error(inner, cause, rng):
    with pytest.raises(ValueError, match=cause) as error:
        train(optim.lazy(inner), model(rng), [gradient(rng, [0, 1, 1, 2, 2])])
    assert "['other']" in str(error.value)


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.1), optax.adam(0.1), optax.MultiSteps(optim.lazy(optax.sgd(0.1)), 2)]
)
def test_an_optimizer_that_is_not_lazy_never_trains(optimizer, rng):
    with pytest.raises((TypeError, ValueError)):
        train(optimizer, model(rng), [gradient(rng, [0, 1])])


def test_training_resumes_from_a_checkpoint(tmp_path, rng):
    optimizer = LAZY["chain around"](optim.lazy)
    params, grads = jax.tree.map(jnp.asarray, model(rng)), [gradient(rng, [i, 2]) for i in range(4)]
    saved = (*train(optimizer, params, grads[:2]), {"pending": grads[2]["table"]})
    template = (params, optimizer.init(params), {"pending": grads[0]["table"]})
    params2, state, rest = through_a_checkpoint(tmp_path, saved, template)
    resumed = train(optimizer, params2, [grads[2] | {"table": rest["pending"]}, grads[3]], state)
    assert_close(resumed, train(optimizer, params, grads), 0)


def test_flax_applies_sparse_updates():
    nnx = import_nnx()
    model = nnx.Embed(5, 2, rngs=nnx.Rngs(0))
    before = np.array(model.embedding[...])
    optimizer = nnx.Optimizer(model, LAZY["chain around"](optim.lazy), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(
            model, jaxnorms.sparse_grad(lambda m: m(jnp.array([3, 3])).sum(), True)(model)
        )

    step(model, optimizer)
    before[3] -= 0.1
    assert_close(model.embedding[...], before, 1e-5)


def embedding_step(optimizer):
    def step(table, state, ids):
        loss = lambda t: jnp.sin(jaxnorms.embedding_lookup(t, ids)).sum()
        updates, state = optimizer.update(jaxnorms.sparse_grad(loss, True)(table), state, table)
        return optax.apply_updates(table, updates), state

    return step


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_lazy_on_a_mesh(kind, rng):
    optimizer = LAZY["chain around"](optim.lazy)
    step, table, ids = (
        jax.jit(embedding_step(optimizer)),
        normal(rng, (8, 4)),
        np.array([1, 6, 1, 3]),
    )
    right = step(table, optimizer.init(table), ids)
    with jax.set_mesh(make_mesh(kind=kind)):
        for spec in (P("data"), P(None, "data")):
            sharded = jax.device_put(table, spec)
            assert_close(step(sharded, optimizer.init(sharded), ids), right, 1e-5)


def test_eager_sparse_arithmetic_on_an_explicit_mesh_compiles_once(caplog):
    with jax.set_mesh(make_mesh(kind=AxisType.Explicit)):
        table, values = (jax.device_put(np.ones((n, 4), "f"), P(None, "data")) for n in (3, 2))
        sparse = lambda values: SelectedRows(np.array([2, 2]), values, 3)
        tangent = lambda: jax.jvp(lambda v: sparse(v).merge().values, [values], [values])[1]
        work = lambda: [table + sparse(values), sparse(values).to_dense(), tangent()]
        work()
        with jax.log_compiles():
            results = work()
    assert "Compiling" not in caplog.text
    assert [np.asarray(x)[:, 0].tolist() for x in results] == [[1, 1, 3], [0, 0, 2], [2, 0]]


@pytest.mark.parametrize("inner", [optax.sgd(0.1), optax.adamw(0.1)], ids=["sgd", "adamw"])
def test_a_step_holds_no_copy_of_the_table(inner, table_dtype):
    optimizer = optax.chain(optim.clip_by_global_norm(1.0), optim.lazy(inner))
    table = jax.ShapeDtypeStruct((1_000_000, 64), table_dtype)
    args = table, jax.eval_shape(optimizer.init, table), np.zeros(4096, np.int32)
    compiled = jax.jit(embedding_step(optimizer), donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 16e6


def test_lazy_with_a_bfloat16_table(rng):
    table = jnp.asarray(normal(rng, (5, 3)), jnp.bfloat16)
    grads = [gradient(rng, [0, 1, 2, 3, 4, -1])["table"].astype(jnp.bfloat16) for _ in range(3)]
    inner = optax.sgd(0.5, 0.5)
    before = np.array(table)
    right = train(inner, table.astype(np.float32), [g.astype(np.float32).to_dense() for g in grads])
    assert_close(train(optim.lazy(inner), table, grads), right)
    np.testing.assert_array_equal(table, before)  # it was not donated


ROWS_ALONE = {
    "rms_norm": jaxnorms.rms_norm,
    "layer_norm": jaxnorms.layer_norm,
    "l2_normalize": jaxnorms.l2_normalize,
    "clip_by_norm": lambda g, axis: jaxnorms.clip_by_norm(g, 1 + abs(g[:, :1]) * axis, axis),
    "lp_norm": lambda g, axis: g / jaxnorms.lp_norm(g, 3, axis, keepdims=True),
    "max_norm": lambda g, axis: g / jaxnorms.lp_norm(g, np.inf, axis, keepdims=True),
    "l2_distance": lambda g, axis: g * jaxnorms.l2_distance(g, g * g, axis, keepdims=True),
    "masked_mean": lambda g, axis: g - jaxnorms.reduce_mean(g, axis, keepdims=True, where=g > -9),
    "weighted_mean": lambda g, axis: (
        g - jaxnorms.reduce_mean(g, axis, keepdims=True, weights=g * g)
    ),
    "integer_mean": lambda g, axis: (
        g * jaxnorms.reduce_mean((9 * g).astype(int), axis, keepdims=True).astype(g.dtype)
    ),
}
_CODES = np.eye(3, dtype=np.float32)
_in_vmap = lambda fun: lambda g, axis: jax.vmap(fun, 1 - axis, 1 - axis)(g)
ROWS_ALONE |= {
    "global_clip": _in_vmap(lambda row: jaxnorms.clip_by_global_norm([row], 0.5)[0][0]),
    "leaf_norms": _in_vmap(lambda row: row / jaxnorms.leaf_norms([row])[0]),
    "clipped_sum": _in_vmap(lambda row: row * jaxnorms.clipped_sum(row, 0.5)[0]),
    "bag": _in_vmap(lambda row: row * jaxnorms.embedding_bag(_CODES[0], row.astype(int), row)),
    "nearest": lambda g, axis: g * jaxnorms.nearest(g, _CODES if axis else g)[1][:, None],
    "pairwise": lambda g, axis: g * jaxnorms.pairwise_distance(g, _CODES if axis else g)[:, :1],
}


@pytest.mark.parametrize("name", ROWS_ALONE)
def test_lazy_takes_our_ops_on_rows_alone(name, rng):
    table, values = jnp.zeros((5, 3)), normal(rng, (2, 3))

    def step(axis):
        optimizer = optim.lazy(optax.stateless(lambda g, _: ROWS_ALONE[name](g, axis=axis)))
        grad = SelectedRows(np.array([1, 4]), values, 5)
        return optax.apply_updates(table, optimizer.update(grad, optimizer.init(table), table)[0])

    assert_close(jax.jit(lambda: step(1))(), table.at[1::3].set(ROWS_ALONE[name](values, axis=1)))
    with pytest.raises(ValueError, match="mixes rows"):
        step(0)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1), optax.sgd(0.1, 0.9)])
@pytest.mark.parametrize("run", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_plain_optimizer_points_to_lazy(optimizer, run):
    def step(params, grads):
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    grads = {"table": SelectedRows(np.array([1]), np.ones((1, 3), np.float32), 5)}
    with pytest.raises((TypeError, ValueError), match=r"jaxnorms\.optim\.lazy"):
        run(step)({"table": jnp.ones((5, 3))}, grads)
