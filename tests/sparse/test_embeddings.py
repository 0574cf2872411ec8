"""Bags, bounded sparse gradients, accumulation, row-wise steps, and whole models."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_values,
    import_nnx,
    isas,
    make_mesh,
    normal,
    tolerance,
    wide,
)
from manual import nnx_recipe

import jaxnorms as jn
from jaxnorms import optim
from jaxnorms._core import cpu_costs

pytestmark = pytest.mark.usefixtures("default_promotion")
MODES = ["sum", "mean", "sqrtn"]


def bags(rng, shape=(9, 6), height=11):
    """Ids that repeat, with padding on both sides, an empty bag, and NaN weights at the padding."""
    ids = rng.integers(-2, height + 2, shape)
    ids[0], ids[1] = -1, 3
    weights = np.float32(rng.uniform(0.5, 2, shape))
    return ids, np.where((ids >= 0) & (ids < height), weights, np.float32("nan"))


def reference(table, ids, weights, mode, dout):
    """The bags and both gradients, in float64."""
    table, dout = wide(table), wide(dout)
    out, dtable, dweights = np.zeros_like(dout), np.zeros_like(table), np.zeros(ids.shape)
    for i in np.ndindex(ids.shape[:-1]):
        real = (ids[i] >= 0) & (ids[i] < len(table))
        w, rows = wide(weights[i])[real], table[ids[i][real]]
        if real.any():
            size = np.linalg.norm(w)
            by, slope = {"sum": (1, 0), "mean": (w.sum(), 1), "sqrtn": (size, w / size)}[mode]
            out[i] = np.tensordot(w, rows, 1) / by
            np.add.at(dtable, ids[i][real], np.multiply.outer(w, dout[i]) / by)
            dots = np.tensordot(rows, dout[i], dout[i].ndim) - slope * np.sum(out[i] * dout[i])
            dweights[i][real] = dots.real / by
    return out, dtable, dweights


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("mode", "dtype", "shape", "row"),
    [
        *((mode, dtype, (9, 6), (19,)) for mode in MODES for dtype in (np.float32, jnp.bfloat16)),
        ("sum", np.float16, (3, 2, 150), (300,)),
        ("mean", np.complex64, (4, 3), (2, 3)),
        ("sqrtn", np.float32, (4, 1), ()),
    ],
)
def test_bags(mode, dtype, shape, row, weighted, planned_as, rng):
    (ids, weights), table = bags(rng, shape), normal(rng, (11, *row), dtype)
    dout = normal(rng, shape[:-1] + row, dtype)

    @jax.jit
    def run(table, weights):
        bag = lambda table, w: jn.embedding_bag(table, ids, w if weighted else None, mode=mode)
        out, pullback = jax.vjp(bag, table, weights)
        loss = lambda table: (bag(table, weights) * dout).real.sum()
        sparse = [jn.sparse_grad(loss, True, max_rows=n)(table).to_dense() for n in (None, 11)]
        return out, *pullback(dout), sparse

    out, dtable, dweights = reference(table, ids, weights if weighted else ids * 0 + 1, mode, dout)
    for _ in isas():
        found = run(table, weights)
        assert_close([*found[:2], *found[3]], [out, dtable, dtable, dtable])
        np.testing.assert_allclose(
            found[2], dweights * weighted, atol=2e-6 * table.size**0.5, rtol=1e-5
        )


@pytest.mark.usefixtures("beyond_tiny")
def test_edges_of_bags():
    table, ids = jnp.array([np.nan, 3.0, 5.0]), np.array([[1, 2, -1]])
    assert_values(jn.embedding_bag(table, ids, np.float32([[3e38, 1e38, 9]]), mode="mean"), [3.5])
    assert_values(jn.embedding_bag(table, ids, np.array([[1, -1, 9]]), mode="mean"), [0])
    for t, i in [(table, ids[:, :0]), (table[:0], ids), (table, ids[:0])]:
        assert_values(jn.embedding_bag(t, i), np.zeros(len(i)))
        loss = lambda t, i=i: jn.embedding_bag(t, i).sum()
        assert not jax.grad(loss)(t).any()
        assert not len(t) or not jn.sparse_grad(loss, True, max_rows=2)(t).values.any()
    many = np.zeros((2000, 500), np.int32)
    gradient = jax.grad(lambda t: 0.1 * jn.embedding_bag(t, many).sum())(jnp.ones(3))
    assert_values(gradient, [1e5, 0, 0], 2e-5)


@pytest.mark.parametrize(
    "grad", [jax.grad, functools.partial(jn.sparse_grad, sparse=True, max_rows=900)]
)
def test_no_array_has_a_row_for_each_slot(grad):
    def loss(table, ids, weights):
        bag = functools.partial(jn.embedding_bag, table, mode="mean")
        return jnp.sin(jax.vmap(bag)(ids, weights * table[0].sum())).sum()

    args = np.ones((1000, 128), "f4"), np.ones((512, 200), "i4"), np.ones((512, 200), "f4")
    held = jax.jit(grad(loss)).lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert held < 512 * 200 * 128 * 4 / 8


def test_bags_hold_no_wide_copy_of_a_bfloat16_table(rng):
    table, ids = normal(rng, (50_000, 64), jnp.bfloat16), rng.integers(0, 50_000, (40, 8), "i4")
    weights = normal(rng, ids.shape)
    loss = lambda w, table: jn.embedding_bag(table, ids, weights=w).astype("f4").sum()
    program = jax.jit(jax.value_and_grad(loss)).lower(weights, table).compile()
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 8
    assert_close(program(weights, table)[1], wide(table)[ids].sum(-1))


READS = {
    "bag": lambda t, i: jn.embedding_bag(t, i),
    "cast": lambda t, i: jn.embedding_bag(t.astype(np.complex64), i).real,
    "lookup": lambda t, i: jn.embedding_lookup(t, i),
    "scan": lambda t, i: jax.lax.map(lambda bag: jn.embedding_bag(t, bag, mode="mean"), i),
    "several": lambda t, i: jn.embedding_bag(t, i[:2]) * jn.embedding_bag(t, i[2:]) + t[4],
}


@pytest.mark.parametrize("read", READS)
def test_one_id_too_many_is_nan_and_never_a_lost_row(read, rng):
    table, ids = normal(rng, (9, 3)), np.array([[4, 0], [4, -1], [8, 8], [2, 9]])
    loss = lambda table: jnp.sin(READS[read](table, ids)).sum()
    for size in (4, 30):
        grad = jax.jit(jn.sparse_grad(loss, True, max_rows=lambda _, size=size: size))(table)
        assert grad.rows.tolist() == [0, 2, 4, 8] + [9] * (size - 4)
        assert_close(grad.to_dense(), jax.grad(loss)(table))
    lazy = optim.lazy(optax.adam(0.1))
    for short in jn.sparse_grad(loss, True, max_rows=3)(table), grad.merge(3):
        assert np.isnan(short.values).all()
        assert np.isnan(optax.apply_updates(table, lazy.update(short, lazy.init(table))[0])).any()


def test_each_member_of_a_batch_has_its_own_bound():
    grad = jn.sparse_grad(lambda t, i: jn.embedding_bag(t, i).sum(), True, max_rows=2)
    table, ids = jnp.ones(4), np.array([[0, 1, 1], [0, 1, 2]])
    unbounded = jax.vmap(lambda i: jn.SelectedRows(i, jnp.ones(3), 4))(ids)
    for found in jax.vmap(grad, (None, 0))(table, ids), unbounded.merge(2):
        assert_values(found.values, [[1, 2], [np.nan, np.nan]])


@pytest.mark.parametrize("sparse", [None, True])
def test_private_gradients_of_bags(sparse, rng):
    (ids, weights), table = bags(rng), normal(rng, (11, 40), jnp.bfloat16)
    loss = lambda t, i, w: jnp.sin(jn.embedding_bag(t, i, w, mode="mean")).sum(dtype=np.float32)
    private = jn.clipped_grad(loss, 1.0, batch_argnums=(1, 2), sparse=sparse)
    assert "rows" in private.explain(table, ids, weights)
    sums, examples = jax.jit(private)(table, ids, weights)
    right = jn.clipped_sum(jax.vmap(jax.grad(loss), (None, 0, 0))(table, ids, weights), 1.0)
    assert_close((sums.to_dense() if sparse else sums, examples.norms), right, 1e-2)


def test_gradients_accumulate_in_a_scan(rng):
    params = {"table": normal(rng, (40, 3), jnp.bfloat16), "w": normal(rng, 3), "name": None}
    ids = rng.integers(-1, 7, (5, 4, 2)) * 5
    loss = lambda p, i: jnp.sin(jn.embedding_bag(p["table"], i) @ p["w"]).mean()
    grad = jn.sparse_grad(loss, lambda path: path[0].key == "table", max_rows=7)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(grad, params, ids[0]))
    zero["table"] = zero["table"].astype(np.float32)
    add = lambda total, i: (jn.accumulate(total, grad(params, i), 1 / 5), None)
    right = jax.grad(loss)(params, ids)
    total = jax.lax.scan(add, zero, ids)[0]
    assert_close(total | {"table": total["table"].to_dense()}, right, 1e-2)
    dense_zero = jax.tree.map(jnp.zeros_like, right)
    with pytest.raises(TypeError, match=r"^accumulate: `total\['table'\]` has dtype bfloat16"):
        jax.lax.scan(add, dense_zero, ids)
    dense_zero["table"] = dense_zero["table"].astype(jnp.float32)
    assert_close(jax.lax.scan(add, dense_zero, ids)[0], right, 1e-2)
    ids[0, 0, 0] = 1  # an eighth id
    assert np.isnan(jax.lax.scan(add, zero, ids)[0]["table"].to_dense()).any()


@pytest.mark.parametrize("sparse", [False, True])
def test_rowwise_adagrad_against_numpy(sparse, rng):
    optimizer = optim.lazy(optim.rowwise_adagrad(0.1, eps=0))
    table = normal(rng, (8, 2, 3))
    state, right, sums = optimizer.init(table), wide(table), np.zeros(8)
    for _ in range(4):
        grad = jn.SelectedRows(rng.integers(6, size=3), normal(rng, (3, 2, 3)), 8)
        updates, state = optimizer.update(grad if sparse else grad.to_dense(), state)
        table, dense = optax.apply_updates(table, updates), wide(grad.to_dense())
        sums += np.mean(dense**2, (1, 2))
        right -= 0.1 * dense / np.sqrt(np.where(sums, sums, 1))[:, None, None]
    assert_close((table, state), (right, sums))


def _aux(table, ids):
    return jnp.sin(table[ids]).sum(), (table[ids + 1], 1.0 * jnp.argmax(table[:, 0]), table.max())


LOSSES = {
    "linear": lambda table, ids: (table[ids].sum(), None),
    "linear bags": lambda table, ids: (jn.embedding_bag(table, ids).sum(), None),
    "aux": _aux,
    "aux in a call": jax.jit(_aux),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_donated_step_neither_copies_nor_casts(name, table_dtype, rng):
    optimizer = optim.lazy(optax.sgd(0.5))

    def step(table, ids):
        value, grad = jn.sparse_value_and_grad(LOSSES[name], True, has_aux=True)(table, ids)
        updates, _ = optimizer.update(grad.astype(np.float32), optimizer.init(table))
        return optax.apply_updates(table, updates), value

    table, ids = jnp.asarray(normal(rng, (40_000, 16), table_dtype)), np.array([[5, 7], [9, 5]])
    value, grad = jax.jit(jax.value_and_grad(LOSSES[name], has_aux=True))(table, ids)
    right = jax.device_get((table - 0.5 * grad, value))
    compiled = jax.jit(step, donate_argnums=0).lower(table, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 2
    assert_close(compiled(table, ids), right)


def test_an_equinox_model_goes_in_whole():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(7, 4, key=key), eqx.nn.Dropout(0.5), eqx.nn.MLP(4, 1, 8, 1, key=key)
    model, ids = eqx.nn.Sequential(layers), jnp.array([3, 0, 3])
    loss = lambda model: jax.vmap(lambda i: model(i, key=key))(ids).sum()
    optimizer = optim.guard(optim.lazy(optax.sgd(0.1)), np.inf)

    @eqx.filter_jit
    def step(model):
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        grads = jn.sparse_grad(loss, lambda path: path[1].idx == 0)(model)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return eqx.combine(optax.apply_updates(params, updates), rest)

    right = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, eqx.filter_grad(loss)(model)))
    assert_close(*(eqx.filter(m, eqx.is_array) for m in (step(model), right)))


def test_flax_nnx_with_dropout_and_batch_statistics():
    nnx, ids = import_nnx(), jnp.array([3, 0, 3, 5])
    is_table = lambda path: "embedding" in jax.tree_util.keystr(path)
    loss = lambda model: jnp.sin(model(ids)).sum()

    def make(*kinds):
        rngs = nnx.Rngs(0)
        layers = {"norm": nnx.BatchNorm(4, rngs=rngs), "dropout": nnx.Dropout(0.5, rngs=rngs)}
        model = nnx.Sequential(nnx.Embed(7, 4, rngs=rngs), *map(layers.get, kinds))
        return model, nnx.Optimizer(model, optim.lazy(optax.sgd(0.1)), wrt=nnx.Param)

    names = {"nnx": nnx, "jax": jax, "jaxnorms": jn, "loss": lambda model, _: loss(model)}
    exec(nnx_recipe("sparse.md"), names)
    step = functools.partial(names["step"], batch=None)

    ours, (model, optimizer) = make("norm", "dropout"), make("norm", "dropout")
    for _ in range(3):
        step(*ours)
        optimizer.update(model, nnx.grad(loss)(model))
    assert_close(*(nnx.state(m, nnx.Not(nnx.RngKey)) for m in (ours[0], model)), 1e-5)
    with pytest.raises(ValueError, match=r"changes .*count.* in place.*nnx.split"):
        jn.sparse_grad(loss, is_table)(make("dropout")[0])
    with pytest.raises(ValueError, match=r"changes .*mean.* in place.*nnx.split"):
        jn.sparse_grad(loss, is_table)(make("norm")[0])


@pytest.mark.parametrize("dtype", [np.uint32, np.int8])
def test_export_with_a_symbolic_height(dtype):
    both = lambda table, ids: (jn.embedding_lookup(table, ids), jn.embedding_bag(table, ids))
    table = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height,"), np.float32)
    ids = np.array([2, -1, 0]).astype(dtype)
    found = jax.export.export(jax.jit(both))(table, ids).call(np.float32([5, 6, 7]), ids)
    assert_close(found, (np.array([7, 0, 5]), 12))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("tiny", [True, False])
def test_the_gradient_of_a_16_bit_lookup_is_rounded_once(dtype, tiny, backend, monkeypatch, rng):
    monkeypatch.setattr(cpu_costs, "CALL_OPERATIONS", 10_000 if tiny else 0)
    table = normal(rng, (9, 2, 19), dtype)
    ids = rng.integers(-1, 10, (4, 50) if tiny else (40, 50))
    dout = normal(rng, (*ids.shape, 2, 19), dtype) + dtype(1)
    right = np.stack([wide(dout)[ids == row].sum(0) for row in range(9)])
    gradient = lambda table, ids, dout: jax.vjp(lambda t: jn.embedding_lookup(t, ids), table)[1](
        dout
    )[0]
    program = jax.jit(lambda *args: gradient(*args))
    assert_close(program(table, ids, dout), right)
    native = "@jaxnorms_bag_backward" in program.lower(table, ids, dout).as_text()
    assert native == (backend == "native" and not tiny)
    each = jax.jit(jax.vmap(gradient, (None, 0, 0)))(table, ids, dout)
    assert_close(wide(each).sum(0), right, tolerance(dtype))
    # The gradient is linear in `dout`, and its transpose is the lookup.
    (again,) = jax.vjp(lambda dout: gradient(table, ids, dout), dout)[1](table)
    assert_close(again, jn.embedding_lookup(table, ids), 0)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("split", ["table", "ids"])
def test_the_gradient_of_a_16_bit_lookup_on_a_mesh(split, kind, rng):
    mesh = make_mesh(kind=jax.sharding.AxisType["Auto" if kind == "Manual" else kind])
    table, ids = normal(rng, (8, 1200), jnp.bfloat16), rng.integers(0, 8, 12)
    specs = (jax.P(None, "data"), jax.P()) if split == "table" else (jax.P(), jax.P("data"))
    lookup = jn.embedding_lookup
    if kind == "Manual":
        out = jax.P(None, "data") if split == "table" else jax.P("data")
        lookup = jax.shard_map(lookup, mesh=mesh, in_specs=specs, out_specs=out)
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, s))
        for x, s in zip((table, ids), specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(lambda table, ids: lookup(table, ids).sum()))(*placed)
    assert_close(found, np.bincount(ids, minlength=8)[:, None] * np.ones(1200), 0)
