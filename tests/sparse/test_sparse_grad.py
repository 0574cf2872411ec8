"""Sparse gradients, against `jax.grad`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_values, import_nnx, make_mesh, normal
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms
from jaxnorms import SelectedRows, sparse_grad, sparse_value_and_grad

pytestmark = pytest.mark.usefixtures("default_promotion")

IDS = np.array([[3, 0, 3], [-1, 9, -12]])  # into 7 rows: repeated, negative and out of range

READS = {
    "index": lambda t, i: t[i],
    "index_and_slice": lambda t, i: t[i, :],
    "take": lambda t, i: jnp.nan_to_num(jnp.take(t, i, axis=0)),
    "take_clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "take_wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "fill": lambda t, i: t.at[i].get(mode="fill", fill_value=2.0),
    "unsigned": lambda t, i: t[i.astype(np.uint32)],
    "lookup": jaxnorms.embedding_lookup,
    "scalar": lambda t, i: t[i[0, 0]] + 2 * t[i[1, 1]] + 3 * t[i[1, 2]],
    "constant": lambda t, i: t[2] * t[-1] + t[1:6:2],
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i[1, 1], 3),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda j: t[j]))(i),
    "vmap_dynamic_index": lambda t, i: jax.vmap(lambda j: lax.dynamic_index_in_dim(t, j))(i[1]),
    "jit": lambda t, i: jax.jit(lambda t: t)(t)[i] * jax.jit(lambda t, i: t[i])(t, i + 1),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.cos(t[i]))(t),
    "cast": lambda t, i: t.astype(np.complex64)[i].real,
    "scan": lambda t, i: lax.scan(lambda c, j: (jnp.sin(c + t[j]), c), t[i[0]], i, reverse=True)[1],
    "nested_map": lambda t, i: lax.map(lambda row: lax.map(lambda j: t[j], row), i),
    "stop_gradient": lambda t, i: t[i] * lax.stop_gradient(t).sum(),
    "unused": lambda t, i: jnp.ones(2),
}


def is_sparse(x):
    return isinstance(x, SelectedRows)


def densify(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def assert_matches_jax(loss, sparse, *args, tables=1, tol=None):
    # A GPU would skip other roundings to 16 bits in each of the two programs.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    value, grads = jit(sparse_value_and_grad(loss, sparse))(*args)
    assert sum(map(is_sparse, jax.tree.leaves(grads, is_sparse))) == tables
    assert_close((value, densify(grads)), jit(jax.value_and_grad(loss))(*args), tol)


@pytest.mark.parametrize("row", [(), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("read", READS)
def test_each_way_to_read(read, row, rng):
    if read == "index_and_slice" and not row:
        row = (1,)
    loss = lambda table, ids: jnp.sin(READS[read](table, ids)).sum()
    assert_matches_jax(loss, True, normal(rng, (7, *row)), IDS)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    dtype = [jnp.float32, jnp.bfloat16][seed % 2]
    params = {
        "tables": [normal(rng, (7 + i, 4), dtype) for i in range(3)],
        "w": normal(rng, (4, 4)),
    }
    layers = [(rng.choice(list(READS)[:-1]), rng.integers(3)) for _ in range(5)]

    def loss(params, ids):
        h = jnp.ones(4)
        for k, (read, table) in enumerate(layers):
            rows = READS[read](params["tables"][table], ids + k).astype(np.float32)
            h = jnp.sin(h @ params["w"] + rows.reshape(-1, 4).mean(0))
        return h.sum()

    # JAX rounds each bfloat16 addition, where merging rounds once.
    ids, tol = rng.integers(-12, 12, (2, 3)), [1e-5, 3e-2][seed % 2]
    assert_matches_jax(loss, {"tables": True, "w": False}, params, ids, tables=3, tol=tol)


def path_has(word):
    return lambda path: word in jax.tree_util.keystr(path)


def test_flax_nnx():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(7, 4, dtype=jnp.bfloat16, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
    )
    loss = lambda model: jnp.sin(model(jnp.array([3, 0, -1]))).sum()
    assert_matches_jax(loss, path_has("embedding"), model)
    graph, params = nnx.split(model)
    assert_matches_jax(lambda params: loss(nnx.merge(graph, params)), path_has("embedding"), params)


def test_flax_linen():
    model = nn.Sequential([nn.Embed(7, 4), nn.Dense(2)])
    params = model.init(jax.random.key(0), IDS[0])
    assert_matches_jax(
        lambda p: jnp.sin(model.apply(p, IDS[0])).sum(), path_has("embedding"), params
    )


def test_equinox():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Embedding(7, 4, key=key), eqx.nn.Linear(4, 2, key=key)])
    sparse = jax.tree.map(lambda x: x.shape == (7, 4), model)  # callable, like the model
    assert_matches_jax(lambda m: jnp.sin(jax.vmap(m)(IDS.ravel())).sum(), sparse, model)


def loss(table, ids):
    return jnp.sin(table[ids]).sum()


def test_argnums_aux_and_keywords(rng):
    def fun(ids, table, scale, *, name):
        return scale * loss(table, ids), {name: table, "count": 3, "label": "text"}

    args = IDS, normal(rng, (7, 2)), 2.0
    grads, aux = sparse_grad(fun, (True, False), (1, -1), has_aux=True)(*args, name="t")
    assert is_sparse(grads[0])
    assert (aux.pop("count"), aux.pop("label")) == (3, "text")
    right = jax.grad(fun, (1, 2), has_aux=True)(*args, name="t")[0]
    assert_close((densify(grads), aux), (right, {"t": args[1]}))


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)], ids=str)
def test_under_vmap(axes, rng):
    table = normal(rng, (7, 4) if axes[0] is None else (2, 7, 4))
    grads = jax.vmap(sparse_grad(loss, True), axes)(table, IDS)
    assert_close(grads.to_dense(), jax.vmap(jax.grad(loss), axes)(table, IDS))


def test_second_order(rng):
    table = normal(rng, (7, 4))
    ours = jax.grad(lambda t: jaxnorms.global_norm(sparse_grad(loss, True)(t, IDS[0])))(table)
    assert_close(ours, jax.grad(lambda t: jnp.linalg.norm(jax.grad(loss)(t, IDS[0])))(table))


@pytest.mark.parametrize(
    ("table_spec", "ids_spec"),
    [(P(), P("data")), (P("data"), P()), (P(None, "data"), P("data")), (P(), P())],
    ids=str,
)
def test_under_shard_map(table_spec, ids_spec, rng):
    def sharded(grad):
        def local(table, ids):
            weight = 1.0 + lax.axis_index("data")
            return densify(grad(lambda t: lax.pmean(loss(t, ids) * weight, "data"))(table))

        specs = (table_spec, ids_spec)
        return jax.jit(
            jax.shard_map(local, mesh=make_mesh((2,)), in_specs=specs, out_specs=table_spec)
        )

    args = jnp.asarray(normal(rng, (8, 4))), IDS
    assert_close(sharded(lambda f: sparse_grad(f, True))(*args), sharded(jax.grad)(*args))


def test_tables_whose_paths_print_alike_keep_their_own_rows():
    class Pair(tuple):
        pass

    key = jax.tree_util.GetAttrKey("table")
    jax.tree_util.register_pytree_with_keys(
        Pair, lambda pair: ([(key, x) for x in pair], None), lambda _, xs: Pair(xs)
    )
    grads = sparse_grad(lambda p: p[0][0] + 2 * p[1][3], True)(Pair([jnp.ones(4)] * 2))
    assert_values(np.stack(densify(grads)), [[1, 0, 0, 0], [0, 0, 0, 2]])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_mesh(kind, rng):
    table, fun = normal(rng, (8, 4)), lambda t, i: jnp.sin(jaxnorms.embedding_lookup(t, i)).sum()
    right = jax.grad(fun)(table, IDS)
    with jax.set_mesh(make_mesh((2,), kind=kind)):
        for table_spec, ids_spec in [(P(), P("data")), (P("data"), P()), (P(None, "data"), P())]:
            args = jax.device_put(table, table_spec), jax.device_put(IDS, ids_spec)
            assert_close(jax.jit(lambda t, i: 0 * t + sparse_grad(fun, True)(t, i))(*args), right)


@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda t: jnp.ones(4) @ t.T, "transpose"),
        (lambda t: t @ jnp.ones(4), "dot_general"),
        (lambda t: (2 * t)[IDS], "mul"),
        (lambda t: t[IDS, 0], "gather"),
        (lambda t: t[:, IDS], "gather"),
        (lambda t: t[1, :2], "slice"),
        (jaxnorms.l1_norm, "custom_jvp_call"),
        (lambda t: lax.cond(True, lambda: t[0], lambda: t[1]), "cond"),
        (lambda t: lax.map(jnp.sum, t), "scan"),
        (lambda t: lax.scan(lambda c, _: (t, c[0]), jnp.zeros_like(t), length=2)[1], "scan"),
    ],
)
def test_any_other_use_is_an_error(use, operation):
    with pytest.raises(
        ValueError, match=rf"`\['table'\]` is used by `\w*{operation}`.*Leave this leaf out"
    ):
        sparse_grad(lambda p: loss(p["table"], IDS) + use(p["table"]).sum(), True)(
            {"table": jnp.ones((7, 4))}
        )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nothing_is_as_large_as_the_table(dtype):
    def fun(table, ids):
        return sum(
            jnp.sum(lax.map(lambda i, k=k: table.astype(dtype)[i + k], ids) ** 2) for k in (0, 1)
        )

    table = jax.ShapeDtypeStruct((1_000_000, 64), np.float32)
    compiled = jax.jit(sparse_grad(fun, True)).lower(table, IDS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6


def test_embedding_lookup():
    table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    assert_values(
        jaxnorms.embedding_lookup(table, np.array([[1, -1], [2, 0]])),
        [[[3, 4], [0, 0]], [[0, 0], [1, 2]]],
    )
    assert_values(jaxnorms.embedding_lookup(table, 1), [3, 4])
    assert_values(jaxnorms.embedding_lookup(table[:0], np.array([0])), [[0, 0]])
    gradient = jax.grad(lambda t: jaxnorms.embedding_lookup(t, np.array([-1, 0, 0])).sum())(table)
    assert_values(gradient, [[2, 2], [0, 0]])


@pytest.mark.parametrize(
    ("max_rows", "lengths"),
    [
        ("auto", [4, 12]),
        ({"small": 3, "tall": "auto", "scale": None}, [3, 12]),
        ({"small": None, "tall": np.int64(5), "scale": 1}, [6, 5]),
        (lambda path: "auto", [4, 12]),
    ],
    ids=["auto", "tree", "tree with None", "function"],
)
def test_max_rows_for_each_table(max_rows, lengths):
    params = {"small": jnp.ones((4, 2)), "tall": jnp.ones((100, 2)), "scale": jnp.float32(2)}
    ids = np.array([[0, 1, 1], [2, 2, 0]])

    def loss(p):
        bags = jaxnorms.embedding_bag(p["tall"], 9 * ids)
        return p["scale"] * (p["small"][ids].sum() + bags.sum() + p["tall"][ids].sum())

    sparse = {"small": True, "tall": True, "scale": False}
    grads, right = (
        jaxnorms.sparse_grad(loss, sparse, max_rows=max_rows)(params),
        jax.grad(loss)(params),
    )
    for name, length in zip(["small", "tall"], lengths, strict=True):
        assert len(grads[name].rows) == length
        np.testing.assert_array_equal(grads[name].to_dense(), right[name])


@pytest.mark.parametrize(
    ("max_rows", "message"),
    [
        ("all", "is 'all'"),
        ({"other": 3}, "not a prefix"),
        ({"table": 0}, "is 0"),
        ([3], "not a prefix"),
    ],
)
def test_a_max_rows_that_does_not_fit(max_rows, message):
    with pytest.raises((TypeError, ValueError), match=f"^sparse_grad: `max_rows`.* {message}"):
        jaxnorms.sparse_grad(lambda p: p["table"][0], True, max_rows=max_rows)(
            {"table": jnp.ones(3)}
        )
