"""`clipped_grad`, against per-example gradients that are clipped by NumPy in float64."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_values, import_nnx, make_mesh, normal, wide
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from weight_uses import NOT_IN_SHARD_MAP, USES, B, D, F, M, R, T, V, W, batch_of

import jaxnorms
from jaxnorms import SelectedRows, clipped_grad

pytestmark = pytest.mark.usefixtures("default_promotion")


def reference(grads, bound=None, where=True):
    """The sums, the norms, and the bound, which by default clips half of the examples."""
    leaves = [wide(x) for x in jax.tree.leaves(grads)]
    norms = np.sqrt(sum(np.sum(abs(x) ** 2, tuple(range(1, x.ndim))) for x in leaves))
    bound = float(np.median(norms)) if bound is None else bound
    weights = where * np.minimum(1, bound / np.maximum(norms, 1e-300))
    return [np.tensordot(weights, x, 1) for x in leaves], norms, bound


def check(loss, params, *batch, tol=2e-3, **options):
    """Compares with `grad` of one example at a time, and returns each leaf's method."""
    each = lambda params: lax.map(lambda xs: eqx.filter_value_and_grad(loss)(params, *xs), batch)
    values, grads = eqx.filter_jit(each)(params)
    sums, norms, bound = reference(grads)
    ours = clipped_grad(loss, bound, batch_argnums=tuple(range(1, len(batch) + 1)), **options)
    found, examples = eqx.filter_jit(ours)(params, *batch)
    dense = [
        x.to_dense() if isinstance(x, SelectedRows) else x
        for x in jax.tree.leaves(found, lambda x: isinstance(x, SelectedRows))
    ]
    assert_close((dense, examples.values), (sums, values), tol)
    np.testing.assert_allclose(examples.norms, norms, rtol=tol)
    return re.findall(f"  ({F}|{R}|{M})  ", ours.explain(params, *batch))


@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_weight(name, rng):
    shape, use, method = USES[name]
    loss = lambda w, x, i: jnp.sin(use(w, x, i)).sum()
    assert check(loss, normal(rng, shape) / 4, *batch_of(rng), tol=1e-4) == [method]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    uses = [USES[name] for name in rng.choice(list(USES), 4)]
    params = [normal(rng, shape) / 4 for shape, *_ in uses] + [normal(rng, D)]

    def loss(params, x, i):
        for w, (_, use, _) in zip(params, uses, strict=False):
            x = jnp.tanh(x + jnp.resize(use(w, x, i), x.shape) + params[-1])
        return x.sum()

    methods = check(loss, params, *batch_of(rng), microbatch_size=[None, 4][seed % 2])
    assert methods == [method for *_, method in uses] + [M]


def test_bfloat16(rng):
    def loss(p, x, i):
        h = jaxnorms.embedding_lookup(p["table"], i) + x.astype(jnp.bfloat16)
        return jnp.sin(h @ p["w"].astype(jnp.bfloat16)).astype(float).sum()

    params = {"table": normal(rng, (V, D), jnp.bfloat16), "w": normal(rng, W) / 8}
    assert check(loss, params, *batch_of(rng), tol=3e-2) == [R, F]


def test_other_dtypes(rng, x64):
    loss = lambda p, x: jnp.sin(abs(x @ p[0] @ p[1] @ p[2])).sum()
    params = [normal(rng, W, dtype) / 4 for dtype in (np.float32, np.float64, np.complex128)]
    assert check(loss, params, normal(rng, (B, T, D)), tol=1e-4) == [F, F, M]


def test_flax_linen(rng):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(V, D)
            h = nn.Dropout(0.3, deterministic=False)(nn.LayerNorm()(embed(ids)))
            h = nn.Conv(D, 3)(h + nn.MultiHeadDotProductAttention(2)(h))
            return embed.attend(h)

    ids, keys = batch_of(rng)[1], jax.random.split(jax.random.key(0), B)
    params = jax.jit(Model().init)({"params": keys[0], "dropout": keys[1]}, ids[0])
    loss = lambda p, ids, key: jnp.sin(Model().apply(p, ids, rngs={"dropout": key})).sum()
    # The keys' bias has a gradient of zero, with no digits to compare.
    params["params"]["MultiHeadDotProductAttention_0"]["key"]["bias"] = np.zeros((2, 8), int)
    assert check(loss, params, ids, keys).count(F) == 6


def test_a_flax_lstm(rng):
    model, x = nn.RNN(nn.OptimizedLSTMCell(D)), batch_of(rng)[0]
    params = jax.jit(model.init)(jax.random.key(0), x[0])
    assert check(lambda p, x: jnp.sin(model.apply(p, x)).sum(), params, x).count(F) == 8


def test_flax_nnx(rng):
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.List([nnx.Embed(V, D, rngs=rngs), nnx.Dropout(0.3), nnx.Linear(D, D, rngs=rngs)])

    def loss(model, ids, key):
        return jnp.sin(model[2](model[1](model[0](ids), rngs=nnx.Rngs(dropout=key)))).sum()

    assert check(loss, model, batch_of(rng)[1], jax.random.split(jax.random.key(0), B)) == [R, M, F]


def test_equinox(rng):
    keys = jax.random.split(jax.random.key(0), B)
    conv, mlp = eqx.nn.Conv1d(D, D, 2, key=keys[0]), eqx.nn.MLP(D, 4, D, 1, key=keys[1])
    model = eqx.nn.Sequential([conv, eqx.nn.Dropout(0.3), eqx.nn.Lambda(lambda h: h[:, 0]), mlp])
    loss = lambda model, x, key: jnp.sin(model(x.T, key=key)).sum()
    assert check(loss, model, batch_of(rng)[0], keys) == [F, M] * 3
    sums, _ = clipped_grad(loss, 1.0, batch_argnums=(1, 2))(model, batch_of(rng)[0], keys)
    assert sums.layers[3].activation is None and sums.layers[1].p is None


def bilinear(w, a, b):
    """Its gradient is the sum of the outer products of the rows of `a` and `b`."""
    return jnp.sum((a @ w).astype(np.float32) * b)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(2, 4, 4), (4, 4099, 9)], ids=str)
def test_the_bound_holds(shape, dtype, rng):
    positions, rows, columns = shape
    one = clipped_grad(bilinear, 1.0, batch_argnums=(1, 2))
    w = jnp.zeros((rows, columns), dtype)
    run = jax.jit(jax.vmap(lambda a, b: one(w, a[None], b[None])))
    a, b = (
        rng.standard_normal((300, positions, rows)),
        rng.standard_normal((300, positions, columns)),
    )
    a[::2] = 1 + rng.random((150, 1, 1))  # equal terms make rounding errors add up
    closeness = 10.0 ** rng.uniform(-9, 0, (300, 1, 1))
    a[:, 1::2] = a[:, ::2] * (1 + closeness * rng.standard_normal(a[:, ::2].shape))
    b[:, 1::2] = -b[:, ::2]
    exponent = rng.uniform(-30, 30, (300, 1, 1))
    a = (a * 10**exponent).astype(dtype)
    b = (b * 10 ** np.clip(rng.uniform(-5, 30, exponent.shape) - exponent, -30, 30)).astype(dtype)
    assert F in one.explain(w, a, b)
    sums, examples = run(a, b)
    true = np.linalg.norm(np.einsum("eti,etj->eij", wide(a), wide(b)), axis=(1, 2))
    assert np.all(np.linalg.norm(wide(sums), axis=(1, 2)) <= 1.002)
    assert np.all(examples.norms[:, 0] >= true * (1 - 1e-5))
    sizes = np.sum(np.linalg.norm(wide(a), axis=2) * np.linalg.norm(wide(b), axis=2), 1)
    assert np.all(examples.norms[:, 0] <= true + 0.01 * sizes)


def test_positions_that_cancel():
    a, b = np.zeros((2, 1, 2, 4), np.float32)
    a[0, :, 0], b[0, :, 0] = [131072, 131080], [1, -1]
    sums, examples = clipped_grad(bilinear, 1.0, batch_argnums=(1, 2))(jnp.zeros((4, 4)), a, b)
    assert examples.norms[0] >= 8
    assert 0 < np.linalg.norm(sums) <= 1


def small_model(p, x, i):
    h = jnp.tanh((jaxnorms.embedding_lookup(p["table"], i) + x) @ p["w"] + p["b"])
    return jnp.sum(
        jnp.sin(h @ p["tied"].T) * jaxnorms.embedding_lookup(p["tied"], i).sum(1, keepdims=True)
    )


def small_params(rng):
    shapes = {"b": (D,), "table": (V, D), "tied": (V, D), "w": W}
    return {name: normal(rng, shape) / 4 for name, shape in shapes.items()}


def small_grads(params, *batch):
    return jax.jit(jax.vmap(jax.grad(small_model), (None, 0, 0)))(params, *batch)


@pytest.mark.parametrize("microbatch_size", [None, 4])
def test_masked_and_broken_examples_add_nothing(microbatch_size, rng):
    params, (x, i) = small_params(rng), batch_of(rng, 7)
    where = np.arange(7) != 1
    right, norms, _ = reference(small_grads(params, x, i), 2.0, np.arange(7) > 2)
    x[0, 0, 0], x[1, 1, 1], x[2, 2, 2] = np.nan, np.nan, np.inf
    sparse = {name: name == "table" for name in params}
    ours = clipped_grad(
        small_model, 2.0, batch_argnums=(1, 2), sparse=sparse, microbatch_size=microbatch_size
    )
    sums, examples = jax.jit(ours)(params, x, i, where=where)
    sums["table"] = sums["table"].to_dense()
    assert_close((sums, examples.norms[3:]), (right, norms[3:]), 1e-4)
    assert not np.isfinite(examples.norms[:3]).any()
    empty, none = jax.jit(ours)(params, x[:0], i[:0])
    assert none.norms.shape == (0,) and jaxnorms.global_norm(empty) == 0


def test_a_cpu_cuts_a_large_batch_itself(rng, on_cpu, monkeypatch):
    loss = lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w).sum()
    w, x, where = normal(rng, (16, 16)) / 4, normal(rng, (203, 40, 16)), np.arange(203) > 1
    right, norms, bound = reference(jax.vmap(jax.grad(loss), (None, 0))(w, x), 2.0, where)
    x[0] = np.nan
    compiled = lambda: jax.jit(clipped_grad(loss, bound)).lower(w, x, where=where).compile()
    whole = compiled()
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr("jaxnorms._privacy.clipped_grad.CPU_MICROBATCH_BYTES", 1 << 14)
    cut = compiled()
    sums, examples = cut(w, x, where=where)
    assert_close((sums, examples.norms[2:]), (right, norms[2:]), 1e-4)
    held = [program.memory_analysis().temp_size_in_bytes for program in (cut, whole)]
    assert held[0] < 0.6 * held[1]


def test_a_bound_for_each_part(rng):
    params, batch = small_params(rng), batch_of(rng)
    bounds, grads = {"b": 0.1, "table": 0.2, "tied": 0.3, "w": np.inf}, small_grads(params, *batch)
    sums, norms, _ = zip(*(reference(grads[k], bounds[k]) for k in bounds), strict=True)
    found, examples = jax.jit(clipped_grad(small_model, bounds, batch_argnums=(1, 2)))(
        params, *batch
    )
    assert list(examples.norms) == list(bounds)
    assert_close((found, examples.norms), (sums, norms), 1e-4)
    assert_close(jaxnorms.clipped_sum(grads, bounds), (sums, norms))
    tree = [[np.float32(3), np.float32(4)], np.float32([6, 8])]
    assert_close(
        jaxnorms.clip_by_global_norm(tree, [1, 5]), ([0.6, 0.8, np.float32([3, 4])], [5, 10])
    )


def test_argnums_aux_and_keywords():
    def loss(x, a, unused, b, *, scale):
        return scale * (a @ x + b), {"x": x, "label": "text"}

    ours = clipped_grad(loss, 10.0, (1, 2, -1), batch_argnums=0, has_aux=True)
    x = np.float32([[1, 0], [0, 2]])
    sums, examples = ours(x, jnp.ones(2), [jnp.ones((3, 3)), np.arange(2)], 1.0, scale=2)
    assert sums[1][1] is None and examples.aux.pop("label") == "text"
    assert_close(
        (sums, examples),
        ([np.float32([2, 4]), np.zeros((3, 3)), 4], [np.float32([4, 6]), np.sqrt([8, 20]), x]),
    )


@pytest.mark.parametrize(
    "name", ["dense", "tied", "embedding", "stacked", "recurrent", "convolution"]
)
def test_no_gradient_is_held_for_each_example(name):
    shape, use = {
        "dense": ((512, 512), lambda w, x, i: x @ w.astype(jnp.bfloat16).T),
        "tied": ((2000, 512), USES["tied"][1]),
        "embedding": ((2000, 512), USES["embedding"][1]),
        "stacked": ((2, 512, 512), USES["stacked_checkpoint"][1]),
        "recurrent": ((512, 512), USES["recurrent"][1]),
        "convolution": ((3, 512, 512), lambda w, x, i: lax.conv(x.T[None], w.T, (1,), "SAME")),
    }[name]
    loss = lambda w, x, i: jnp.sin(use(w, x, i)).sum()
    args = np.zeros(shape, np.float32), np.zeros((64, T, 512), np.float32), np.zeros((64, T), int)
    compiled = jax.jit(clipped_grad(loss, 1.0, batch_argnums=(1, 2))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * args[0].nbytes / 8


@pytest.mark.parametrize("microbatch_size", [None, 6])
@pytest.mark.parametrize("axis", [None, "model", "data"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.slow
def test_on_a_mesh(kind, axis, microbatch_size, rng):
    def loss(p, x, i):
        h = jnp.tanh(x @ p["w"] + p["b"])
        return (
            jnp.sum(h * jaxnorms.embedding_lookup(p["tied"], i))
            + jnp.sin(jaxnorms.embedding_lookup(p["table"], i)).sum()
        )

    params, batch = small_params(rng), batch_of(rng, 14)
    right, norms, bound = reference(jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, *batch))
    specs = {name: P(*[None] * (x.ndim - 1), axis) for name, x in params.items()}
    ours = clipped_grad(loss, bound, batch_argnums=(1, 2), microbatch_size=microbatch_size)
    with jax.set_mesh(make_mesh((2, 2), ("data", "model"), kind)):
        args = jax.device_put(params, specs), *jax.device_put(batch, P("data"))
        compiled = jax.jit(ours).lower(*args).compile()
        sums, examples = compiled(*args)
    assert_close((sums, examples.norms), (right, norms), 1e-4)
    assert not any(f"[{count},{D},{D}]" in compiled.as_text() for count in (14, 7))


@pytest.mark.parametrize("name", [name for name in USES if name not in NOT_IN_SHARD_MAP])
def test_each_use_of_a_weight_in_shard_map(name, rng):
    shape, use, _ = USES[name]
    loss = lambda w, x, i: jnp.sin(use(w, x, i)).sum()
    w, batch = normal(rng, shape) / 4, batch_of(rng, 8)
    each = jax.jit(lambda w: lax.map(lambda xs: jax.grad(loss)(w, *xs), batch))
    (right,), _, bound = reference(each(w))
    ours = clipped_grad(loss, bound, batch_argnums=(1, 2))
    local = lambda w, batch: lax.psum(ours(w, *batch)[0], "data")
    sharded = jax.shard_map(local, mesh=make_mesh(), in_specs=(P(), P("data")), out_specs=P())
    assert_close(jax.jit(sharded)(w, batch), right, 1e-4)


def test_in_shard_map():
    def local(w, x):
        return lax.psum(clipped_grad(jnp.dot, 1.0)(w, x)[0], "data")

    sharded = jax.shard_map(local, mesh=make_mesh(), in_specs=(P(), P("data")), out_specs=P())
    assert_values(jax.jit(sharded)(jnp.ones(1), np.float32([[10], [0], [0], [0]])), [1])


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_shards_of_the_parameters(microbatch_size, rng):
    def loss(p, x, psum=lambda x: x):
        return jnp.sin(psum(jnp.tanh(x @ p["up"]) @ p["down"]) + p["b"]).sum()

    def local(p, x):
        own = lambda p, x: loss(p, x, lambda y: lax.psum(y, "model"))
        sums, examples = clipped_grad(own, 3.0, axis_name="model", microbatch_size=microbatch_size)(
            p, x
        )
        grads = jax.vmap(jax.grad(own), (None, 0))(lax.pcast(p, "data", to="varying"), x)
        again, _ = jaxnorms.clipped_sum(grads, 3.0, axis_name="model")
        return lax.psum((sums, again), "data"), examples.norms

    params, x = (
        {"up": normal(rng, W), "down": normal(rng, W), "b": normal(rng, D)},
        batch_of(rng)[0],
    )
    specs = {"up": P(None, "model"), "down": P("model"), "b": P()}
    mesh = make_mesh((2, 2), ("data", "model"))
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(specs, P("data")), out_specs=((specs, specs), P("data"))
    )
    right, norms, _ = reference(jax.vmap(jax.grad(loss), (None, 0))(params, x), 3.0)
    assert_close(jax.jit(sharded)(params, x), (right, right, norms), 1e-4)


def test_a_gradient_that_sums_over_devices_is_an_error():
    gather = lambda w: lax.all_gather(w, "data", tiled=True)
    sharded = lambda f: jax.jit(
        jax.shard_map(f, mesh=make_mesh((2,)), in_specs=P("data"), out_specs=P())
    )
    args = jnp.ones(2), jnp.eye(2) * 5
    with pytest.raises(ValueError, match="sums along the mesh axis 'data'"):
        sharded(lambda w, x: clipped_grad(lambda w, x: gather(w) @ x, 1.0)(w, x)[0])(*args)
    advised = lambda w, x: lax.psum(clipped_grad(jnp.dot, 1.0)(gather(w), x)[0], "data")
    assert_values(sharded(advised)(*args), [1, 1])


X = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        (
            r"`args\[2\]` has 2 examples, but `args\[1\]` has 3",
            lambda: clipped_grad(bilinear, 1, batch_argnums=(1, 2))(X, X, X.T),
        ),
        (
            r"`args\[1\]\['y'\]` is 2.0, with no example axis",
            lambda: clipped_grad(jnp.dot, 1)(X, {"x": X, "y": 2.0}),
        ),
        (r"`fun` returned .* shape \(3,\)", lambda: clipped_grad(jnp.dot, 1)(X, X)),
        ("`fun` must return a pair", lambda: clipped_grad(jnp.dot, 1, has_aux=True)(X[0], X)),
        ("`where` has shape", lambda: clipped_grad(jnp.dot, 1)(X[0], X, where=X[0] > 0)),
        ("`microbatch_size` is 0", lambda: clipped_grad(jnp.dot, 1, microbatch_size=0)),
        ("`microbatch_size` is 2.0", lambda: clipped_grad(jnp.dot, 1, microbatch_size=2.0)),
        ("`max_norm` is -1", lambda: clipped_grad(jnp.dot, -1)),
        ("`max_norm` is not a prefix", lambda: clipped_grad(jnp.dot, [1, 2])(X[0], X)),
        ("`batch_argnums` is 2", lambda: clipped_grad(jnp.dot, 1, batch_argnums=2)(X[0], X)),
        ("overlap", lambda: clipped_grad(jnp.dot, 1, batch_argnums=0)(X[0], X)),
        ("out of `sparse`", lambda: clipped_grad(lambda w, x: (w @ x).sum(), 1, sparse=True)(X, X)),
        (
            "cannot be differentiated",
            lambda: jax.grad(lambda w: clipped_grad(lambda w, x: (w @ x) ** 2, 1)(w, X)[0].sum())(
                X[0]
            ),
        ),
    ],
)
def test_mistakes(pattern, call):
    with pytest.raises((TypeError, ValueError), match=f"^clipped_grad: .*{pattern}"):
        jax.eval_shape(call)
