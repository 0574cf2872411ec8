"""Every operation that `clipped_grad` batches keeps examples apart, and no other is batched."""

import gc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, import_nnx, make_mesh, normal, seeded
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ops_table import OPS, scalar

import jaxnorms
from jaxnorms._core import floats, older_jax
from jaxnorms._core.jaxprs import ELEMENTWISE, name_of
from jaxnorms._privacy import isolation
from jaxnorms._privacy.isolation import Use, dependent_uses

pytestmark = pytest.mark.usefixtures("default_promotion")

PRIMITIVES = {p.name: p for p in gc.get_objects() if isinstance(p, core.Primitive)}
# There are more examples than an 8-bit index can count.
EXAMPLES, SHAPE = 260, (4, 4)
KERNEL = np.cos(np.arange(8, dtype=np.float32)).reshape(4, 1, 2)

bits = lambda x: lax.bitcast_convert_type(x, np.uint32)
key_of = lambda x: jax.random.wrap_key_data(bits(x[0, :2]))
gamma = lambda x: jax.random.gamma(key_of(x), abs(x))
as_complex = lambda x: lax.complex(x, x.T)
pooled = lambda x, start, join: lax.reduce_window(x, start, join, (2, 2), (1, 1), "SAME")


def indices(x):
    """Some are out of range, by a little or a lot, and in each of these dtypes."""
    return [(8 * x[0]).astype(dtype) for dtype in (np.int8, np.uint8, np.int32)]


def scattered(method):
    modes = "drop", "clip", "promise_in_bounds"
    return lambda x: [getattr(x.at[i], method)(x, mode=m) for i in indices(x) for m in modes]


def in_shard_map(fun, check_vma=True, out=P("data")):  # noqa: B008
    specs = {"in_specs": P("data"), "out_specs": out, "check_vma": check_vma}
    return lambda x: jax.shard_map(fun, mesh=make_mesh(), **specs)(x)


def on_a_mesh(place, kind):
    return lambda x: place(x, NamedSharding(make_mesh(kind=kind), P("data")))


def closed_call(x):
    """Only JAX's own rules make one, such as that for a loop's residuals."""
    primitive = PRIMITIVES.get("closed_call") or PRIMITIVES["eval_jaxpr"]
    jaxpr = jax.make_jaxpr(jnp.sin)(x)
    return primitive.bind(x, **primitive.get_bind_params({"call_jaxpr": jaxpr}))


def with_backward_rule(x):
    fun = jax.custom_vjp(jnp.sin)
    fun.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    return fun(x)


def direct(name, make, arity):
    return lambda x: PRIMITIVES[name].bind(*[make(x), make(x.T)][:arity])


def convolutions(x):
    """`clipped_grad` takes the NaNs out where both operands are an example's."""
    convolve = lambda a, b, **groups: lax.conv_general_dilated(a, b, (1,), "SAME", **groups)
    image = np.ones((1, 4, 5), np.float32)
    return [
        convolve(x[None], KERNEL, feature_group_count=4),
        convolve(x[None], KERNEL.swapaxes(0, 1)),
        convolve(x[:, None], KERNEL, batch_group_count=4),
        convolve(image, x[:, None], feature_group_count=4),
        convolve(image.swapaxes(0, 1), x[:, None], batch_group_count=4),
        convolve(image, x[None]),
    ]


BINARY = ["add", "atan2", "complex", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne"]
BINARY += ["nextafter", "pow", "rem", "sub"]
ON_BITS = ["and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"]

# For each primitive, a function of one example that uses it.
SAMPLES = {name: lambda x, name=name: getattr(lax, name)(x) for name in ELEMENTWISE}
SAMPLES |= {name: lambda x, name=name: getattr(lax, name)(x, x.T) for name in BINARY}
SAMPLES |= {name: direct(name, bits, 2) for name in ON_BITS}
SAMPLES |= {name: direct(name, jnp.asarray, 2) for name in ("add_any", "le_to", "lt_to")}
SAMPLES |= {n: lambda x, n=n: getattr(lax, n)(as_complex(x)) for n in ("conj", "imag", "real")}
SAMPLES |= {
    name: lambda x, name=name: getattr(lax, name)(x, axis=1)
    for name in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
}
SAMPLES |= {f"reduce_{n}": lambda x, n=n: getattr(x, n)(0) for n in ("max", "min", "prod", "sum")}
SAMPLES |= {f"scatter-{n}": scattered(n) for n in ("add", "max", "min")}
SAMPLES |= {"scatter-mul": scattered("multiply"), "scatter-sub": scattered("subtract")}
SAMPLES |= {
    name: in_shard_map(lambda x, name=name: getattr(lax, name)(x, "data"), check_vma=False)
    for name in ("all_gather", "pmax", "pmin", "psum")
}
SAMPLES |= {n: lambda x, n=n: getattr(lax, n)(x, x.T, x) for n in ("fma", "fmuladd")}
SAMPLES |= {
    "Frexp": jnp.frexp,
    "Ldexp": lambda x: jnp.ldexp(x, indices(x)[0][None]),
    "Nonzero": lambda x: [jnp.nonzero(x > 0, size=9), jnp.unique(x.round(), size=3)],
    "approx_top_k": lambda x: lax.approx_max_k(x, 2),
    "jaxnorms_pullback": jax.grad(lambda x: jaxnorms.layer_norm(x)[0, 0]),
    "jaxnorms_results": jaxnorms.l2_norm,
    "jaxnorms_rounding": lambda x: floats.convert(x.astype(jnp.bfloat16), np.float32),
    "polygamma": lambda x: lax.polygamma(1.0, x),
    "random_clone": lambda x: jax.random.key_data(jax.random.clone(key_of(x))),
    "random_gamma": lambda x: [jax.random.beta(key_of(x), abs(x), 2.0), gamma(x)],
    "random_gamma_grad": jax.grad(lambda x: gamma(x).sum()),
    "random_poisson": lambda x: jax.random.poisson(key_of(x), 20 * abs(x)),
    "select_and_gather_add": lambda x: jax.jvp(lambda v: pooled(v, -np.inf, lax.max), [x], [x.T]),
    "SearchSorted": lambda x: [jnp.searchsorted(x[0], x, method=m) for m in ("scan", "sort")],
    "all_gather_invariant": in_shard_map(
        lambda x: lax.all_gather(x, "data", to="invarying"), out=P()
    ),
    "all_to_all": in_shard_map(lambda x: lax.all_to_all(x, "data", 1, 0, tiled=True)),
    "argmax": lambda x: x.argmax(0),
    "argmin": lambda x: x.argmin(1),
    "bitcast_convert_type": bits,
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x, (3, *SHAPE)),
    "checkpoint": jax.checkpoint(jnp.sin),
    "clamp": lambda x: lax.clamp(x - 1, x.T, x + 1),
    "closed_call": closed_call,
    "concatenate": lambda x: jnp.concatenate([x, x.T]),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, lambda x: x @ x, x),
    "conv_general_dilated": convolutions,
    "convert_element_type": lambda x: [x.astype(t) for t in (jnp.float8_e5m2, np.float16, bool)],
    "copy": jnp.copy,
    "custom_jvp_call": jax.nn.relu,
    "custom_vjp_call": with_backward_rule,
    "debug_callback": lambda x: (jax.debug.callback(len, x), x)[1],
    "debug_print": lambda x: (jax.debug.print("{0!s:.0}", x[0, 0]), x)[1],
    "device_put": jax.device_put,
    "dot_general": lambda x: [x @ x, x @ KERNEL[:, 0], KERNEL[:, 0].T @ x, jnp.vecdot(x, x)],
    "dynamic_slice": lambda x: [lax.dynamic_slice_in_dim(x, i[0], 2) for i in indices(x)],
    "dynamic_update_slice": lambda x: [
        lax.dynamic_update_slice_in_dim(x, x.T[:2], i[0], 0) for i in indices(x)
    ],
    "eval_jaxpr": closed_call,
    "gather": lambda x: [
        table.at[i].get(mode=mode)
        for table in (x, jnp.asarray(KERNEL))
        for i in indices(x)
        for mode in ("fill", "clip", "promise_in_bounds")
    ],
    "integer_pow": lambda x: x**3,
    "jaxnorms_linear_call": jaxnorms.reduce_mean,
    "jaxnorms_tangent": lambda x: jax.jvp(jaxnorms.layer_norm, (x, x[0]), (x.T, x[1])),
    "jit": jax.jit(jnp.sin),
    "name": lambda x: checkpoint_name(x, "x"),
    "not": direct("not", bits, 1),
    "one_minus_square": direct("one_minus_square", jnp.asarray, 1),
    "pad": lambda x: lax.pad(x, x[0, 0], [(1, -1, 1), (0, 2, 0)]),
    "polynomial": lambda x: lax.polynomial(x, [1.0, x.T, 2.0]),
    "ppermute": in_shard_map(lambda x: lax.ppermute(x, "data", [(0, 1), (1, 0)])),
    "psum_invariant": in_shard_map(lambda x: lax.psum(x, "data")),
    "pvary": in_shard_map(lambda x: lax.psum(x, "data") * x),
    "random_bits": lambda x: jax.random.bits(key_of(x), (5,)),
    "random_fold_in": lambda x: jax.random.key_data(jax.random.fold_in(key_of(x), bits(x[1, 1]))),
    "random_seed": lambda x: jax.random.key_data(jax.random.key(bits(x[0, 0]))),
    "random_split": lambda x: jax.random.key_data(jax.random.split(key_of(x))),
    "random_unwrap": lambda x: jax.random.key_data(key_of(x)),
    "random_wrap": lambda x: jax.random.key_data(key_of(x)),
    "reduce": lambda x: lax.reduce(
        (x, x.T), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,)
    ),
    "reduce_and": lambda x: (x > 0).all(0),
    "reduce_or": lambda x: (x > 0).any(0),
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 3),
    "reduce_scatter": in_shard_map(lambda x: lax.psum_scatter(x[0], "data", tiled=True)),
    "reduce_window_max": lambda x: pooled(x, -np.inf, lax.max),
    "reduce_window_min": lambda x: pooled(x, np.inf, lax.min),
    "reduce_window_sum": lambda x: pooled(x, 0.0, lax.add),
    "reshape": lambda x: lax.reshape(x, (2, 8), (1, 0)),
    "reshard": on_a_mesh(jax.reshard, AxisType.Explicit),
    "rev": jnp.flip,
    "scan": lambda x: lax.scan(lambda h, row: (h * row,) * 2, x[0], x),
    "scatter": lambda x: [
        x.at[i[0]].set(x[0], mode=m) for i in indices(x) for m in ("drop", "clip")
    ],
    "select_and_scatter_add": jax.grad(lambda x: jnp.vdot(pooled(x, -np.inf, lax.max), x)),
    "select_n": lambda x: lax.select(x > 0, x, x.T),
    "shard_map": in_shard_map(jnp.sin),
    "sharding_constraint": on_a_mesh(lax.with_sharding_constraint, AxisType.Auto),
    "slice": lambda x: lax.slice(x, (1, 0), (4, 4), (2, 1)),
    "sort": lambda x: jnp.argsort(x, 0),
    "split": lambda x: lax.split(x, (1, 3)),
    "squeeze": lambda x: lax.squeeze(x[:1], (0,)),
    "stack": lambda x: jnp.stack([x, x.T]),
    "tile": lambda x: lax.tile(x, (2, 1)),
    "top_k": lambda x: lax.top_k(x, 2),
    "transpose": jnp.transpose,
    "unstack": jnp.unstack,
    "while": lambda x: lax.fori_loop(0, indices(x)[2][0] % 4, lambda _, v: jnp.sin(v @ x), x),
}


def assert_apart(fun, name, shape=SHAPE, examples=EXAMPLES):
    """The first, the last and a drawn example each take every kind of value in turn."""
    rng, run = seeded(name), jax.jit(jax.vmap(fun))
    # A GPU's scatter adds in any order, so its last bits change even from run to run.
    scatters = name in ("scatter-add", "select_and_scatter_add", "embedding_bag", "nearest")
    in_any_order = scatters and jax.default_backend() != "cpu"
    batch = normal(rng, (examples, *shape))
    others = lambda xs, i: [np.delete(x, i, 0) for x in jax.tree.leaves(run(xs))]
    for index in (0, rng.integers(examples), examples - 1):
        before = others(batch, index)
        for value in (0, -7, 1e-30, 3e38, np.inf, np.nan):
            changed = batch.copy()
            changed[index] = value
            after = others(changed, index)
            if in_any_order:
                assert_close(after, before, 1e-6)
            else:
                assert [x.tobytes() for x in after] == [x.tobytes() for x in before], value


@pytest.mark.parametrize("name", sorted(isolation.KEEP_APART))
def test_a_listed_operation_keeps_examples_apart(name):
    sample = SAMPLES[name]
    name = "closed_call" if name == "eval_jaxpr" and "closed_call" in PRIMITIVES else name
    if name.islower() and name != "checkpoint" and name not in PRIMITIVES:
        pytest.skip("this JAX has no such primitive")
    if name == "jaxnorms_results" and not older_jax.DROPS_RULES_IN_SCANS:
        pytest.skip("only an older JAX needs it")
    mesh = make_mesh(kind=AxisType.Explicit) if name == "reshard" else None
    with jax.set_mesh(mesh):
        uses = dependent_uses(jax.make_jaxpr(sample)(np.ones(SHAPE, np.float32)), [True])
        # A name with capitals is that of a function that only a newer JAX keeps whole.
        is_older = not name.islower() and jax.__version_info__ < (0, 12, 2)
        assert is_older or name in {name_of(use.eqn) for use in uses}
        assert_apart(sample, name, examples=3 if name.startswith("debug") else EXAMPLES)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_our_ops_are_batched_and_keep_examples_apart(op):
    x, *others = op.args()
    both = jax.value_and_grad(lambda x: scalar(op)(x, *others))
    for fun in (both, lambda x: op(x, *others)):
        assert isolation.why_not_batched(dependent_uses(jax.make_jaxpr(fun)(x), [True])) is None
    assert_apart(both, op.name, x.shape, examples=5)


def test_the_check_sees_examples_that_meet():
    rbg_bits = lambda x: jax.random.bits(jax.random.wrap_key_data(bits(x[0]), impl="rbg"), (5,))
    with pytest.raises(AssertionError):
        assert_apart(rbg_bits, "rbg")


def test_no_other_primitive_is_batched():
    (eqn,) = jax.make_jaxpr(lax.neg)(1.0).eqns
    everything = PRIMITIVES | {"new": core.Primitive("new")}
    skipped = isolation.KEEP_APART | {"remat2", "call_hi_primitive"}
    unlisted = [
        p for name, p in everything.items() if name not in skipped and "jaxnorms" not in name
    ]
    assert len(unlisted) > 100
    for primitive in unlisted:
        use = Use(eqn.replace(primitive=primitive), [True], ())
        assert isolation.why_not_batched([use]).startswith(f"`{primitive.name}`")


def mixing(x):
    fun = jax.custom_batching.custom_vmap(lambda x: x)
    fun.def_vmap(lambda size, batched, x: (x * 0 + x.sum(0), True))
    return fun(x)


def mixing_callback(x):
    mix = lambda v: np.broadcast_to(v.reshape(-1, 4).sum(0), v.shape)
    return jax.pure_callback(mix, jax.typeof(x), x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("custom_vmap_call", mixing),
        ("pure_callback", mixing_callback),
        ("fft", lambda x: jnp.fft.fft(x).real),
        ("new_ref", lambda x: jax.new_ref(x)[...]),
    ],
)
def test_an_unlisted_operation_runs_one_example_at_a_time(name, use, rng):
    x = normal(rng, (5, 4))
    hidden = jax.jit(lambda x: lax.scan(lambda h, _: (use(h), None), x, length=1)[0])
    private = jaxnorms.clipped_grad(lambda w, x: w @ hidden(x), np.inf)
    assert f"one at a time, because of `{name}` at test_isolation.py" in private.explain(x[0], x)
    assert_close(jax.jit(private)(x[0], x)[0], sum(use(jnp.asarray(row)) for row in x))


def routed(h, scores, experts):
    """A mixture of experts in each of the usual ways: gathered, masked, and sent to slots."""
    gates, chosen = lax.top_k(jax.nn.softmax(scores), 2)
    picks = jax.nn.one_hot(chosen, len(experts))
    gathered = jnp.einsum("tk,td,tkdf->tf", gates, h, experts[chosen])
    masked = jnp.einsum("tk,tke,td,edf->tf", gates, picks, h, experts)
    places = (jnp.cumsum(picks[:, 0], 0) * picks[:, 0]).sum(1).astype(int) - 1
    slots = jnp.zeros((len(experts), 3, h.shape[1])).at[chosen[:, 0], places].set(h, mode="drop")
    order = jnp.argsort(chosen[:, 0])
    counts = jnp.searchsorted(chosen[order, 0], jnp.arange(len(experts))) + jnp.bincount(
        chosen[:, 0], length=len(experts)
    )
    return gathered + masked + (slots @ experts)[chosen[:, 0], places][order] * counts[0]


def attended(h):
    heads = h.reshape(len(h), 2, -1)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(h.shape)


def activated(h):
    names = "celu elu gelu glu hard_swish leaky_relu log_sigmoid mish relu6 selu silu softplus tanh"
    others = jax.nn.gelu(h, approximate=False), jax.nn.standardize(h), jnp.clip(h, -1, 1) ** 1.5
    return jnp.concatenate([*(getattr(jax.nn, name)(h) for name in names.split()), *others], -1)


def linen_cnn(x):
    h = nn.GroupNorm(2)(nn.Conv(8, (3, 3))(x[None, ..., None]))
    h = nn.avg_pool(nn.max_pool(nn.relu(h), (2, 2)), (2, 2))
    h = nn.ConvTranspose(4, (2, 2), (2, 2))(nn.Conv(8, (3, 3), feature_group_count=8)(h))
    return jax.image.resize(h, (1, 4, 4, 4), "bilinear")


def linen_transformer(x):
    h = nn.LayerNorm()(nn.Embed(9, 8)(x.argmax(1)))
    attention = nn.remat(nn.MultiHeadDotProductAttention)(2, dropout_rate=0.1, deterministic=False)
    h += attention(h, mask=nn.make_causal_mask(x[:, 0]))
    return nn.Dropout(0.1, deterministic=False)(nn.RMSNorm()(attended(h)))


def linen_experts(x):
    experts = nn.Dense(64)(np.eye(4, dtype=np.float32))
    return routed(x, nn.Dense(4)(x), experts.reshape(4, 8, 8))


def linen(body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(x)

    def make(key, x):
        params = jax.eval_shape(Model().init, {"params": key, "dropout": key}, x)
        return params, lambda params, x, key: Model().apply(params, x, rngs={"dropout": key})

    return make


def equinox(build, apply):
    return lambda key, x: (eqx.filter_eval_shape(build, key), apply)


def nnx_transformer(key, x):
    nnx = import_nnx()

    def build(rngs):
        attention = nnx.MultiHeadAttention(
            2, 8, dropout_rate=0.1, decode=False, keep_rngs=False, rngs=rngs
        )
        return nnx.List([attention, nnx.LayerNorm(8, rngs=rngs), nnx.Dropout(0.1)])

    def apply(model, x, key):
        rngs = nnx.Rngs(dropout=key)
        return model[2](model[1](model[0](x, deterministic=False, rngs=rngs)), rngs=rngs)

    return build(nnx.Rngs(0)), apply


def equinox_rnn(cells, x, key):
    step = lambda h, row: (cells[1](cells[0](row, h[0]), h), h[0])
    return lax.scan(step, (x[0], x[0]), x)[1]


def equinox_transformer(layers, x, key):
    table, rope, attention, norm, dropout = layers
    h = rope(jax.vmap(table)(x.argmax(1)))
    return dropout(jax.vmap(norm)(attention(h, h, h, key=key)), key=key)


ORDINARY = {
    "linen_mlp": linen(lambda x: nn.Dense(4)(activated(nn.Dense(8)(x)))),
    "linen_cnn": linen(linen_cnn),
    "linen_rnn": linen(
        lambda x: nn.Bidirectional(nn.RNN(nn.GRUCell(8)), nn.RNN(nn.LSTMCell(8)))(
            x, seq_lengths=x[0].argmax()
        )
    ),
    "linen_transformer": linen(linen_transformer),
    "linen_experts": linen(linen_experts),
    "nnx_transformer": nnx_transformer,
    "equinox_mlp": equinox(lambda k: eqx.nn.MLP(8, 4, 8, 2, key=k), lambda m, x, k: jax.vmap(m)(x)),
    "equinox_cnn": equinox(
        lambda k: eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(1, 4, 3, key=k),
                eqx.nn.GroupNorm(2, 4),
                eqx.nn.MaxPool2d(2),
                eqx.nn.AdaptiveAvgPool2d(2),
            ]
        ),
        lambda m, x, k: m(x[None]),
    ),
    "equinox_rnn": equinox(
        lambda k: [eqx.nn.GRUCell(8, 8, key=k), eqx.nn.LSTMCell(8, 8, key=k)], equinox_rnn
    ),
    "equinox_transformer": equinox(
        lambda k: [
            eqx.nn.Embedding(9, 8, key=k),
            eqx.nn.RotaryPositionalEmbedding(8),
            eqx.nn.MultiheadAttention(2, 8, dropout_p=0.1, key=k),
            eqx.nn.LayerNorm(8),
            eqx.nn.Dropout(0.1),
        ],
        equinox_transformer,
    ),
    "equinox_experts": equinox(
        lambda k: [eqx.nn.Linear(8, 4, key=k), jnp.ones((4, 8, 8))],
        lambda m, x, k: routed(x, jax.vmap(m[0])(x), m[1]),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_are_batched(name):
    x, keys = np.ones((3, 6, 8), np.float32), jax.random.split(jax.random.key(0), 3)
    params, apply = ORDINARY[name](keys[0], x[0])

    def loss(params, x, key):
        logits = apply(params, x, key).ravel()
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), x.argmin()[None], 0)[
            0
        ] + jax.nn.logsumexp(logits)

    text = jaxnorms.clipped_grad(loss, 1.0, batch_argnums=(1, 2)).explain(params, x, keys)
    assert "total for 3 examples" in text and "one at a time" not in text, text.splitlines()[-1]
