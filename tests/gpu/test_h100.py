"""What XLA's GPU pipeline could undo, read from programs that it compiles for H100s with no GPU.

It drops a cast to 16 bits that is undone, cancels bitcasts, and adds by atomics in any order. No
run on a CPU shows any of that. These tests need the `h100` extra.
"""

import functools
import re

import jax
import jax.numpy as jnp
import mesh_steps
import numpy as np
import optax
import pytest
from cards import atomic_sums, cards, collective_bytes, compiled, cost
from formulas import with_vjp
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms import optim

pytest.importorskip("jax_cuda13_plugin")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]

array = lambda *shape, dtype=np.float32: jax.ShapeDtypeStruct(shape, dtype)
total = lambda fun: lambda *args: jnp.sin(fun(*args).astype(np.float32)).sum()


def roundings(fun, *args, dtype):
    """How often the program rounds a float32 to the digits of `dtype`, in either way."""
    text, name = compiled(fun, *args).as_text(), {"bfloat16": "bf16", "float16": "f16"}[dtype]
    explicit = re.findall(rf"reduce-precision\(.*mantissa_bits={jnp.finfo(dtype).nmant}\b", text)
    return len(explicit), len(re.findall(rf"= {name}\S* convert\(", text))


def rounded_update(weights, update):
    rounding = optim.stochastic_rounding(0)
    return rounding.update(update, rounding.init(weights), weights)[0]


def guarded(table):
    guard = optim.guard(optim.lazy(optax.sgd(1.0)), 1.0)
    grads = jn.SelectedRows(np.zeros(len(table), int), table, 9)
    return guard.update(grads, guard.init(table[:9]))[1].skipped


def guarded_densely(grads):
    guard = optim.guard(optax.sgd(1.0), 1.0)
    return guard.update(grads, guard.init(grads))[1].skipped


def private(x):
    loss = lambda w, x: jnp.sum((x @ w) * x)
    return jn.clipped_grad(loss, 1.0)(jnp.ones((64, 64), x.dtype), x[:, None])[0]


# Each counts on at least that many roundings of a 16-bit array that the program computes.
ROUNDINGS = {
    "stochastic_rounding": (lambda x: rounded_update(x, x / 3), 4),
    "guard": (guarded, 1),
    "guard of a dense gradient": (guarded_densely, 1),
    "a clip and its norm": (lambda x: jn.clip_by_norm(x, 1.0, 0), 2),
    "a distance from a wider array": (lambda x: jn.squared_l2_distance(x, np.ones(64, "f4")), 1),
    "a wider result": (lambda x: jn.layer_norm(x.T, axis=0, dtype=np.float32), 1),
    "the gradient of a distance": (lambda x: jax.grad(total(jn.squared_l2_norm))(x), 2),
    "clipped_grad": (private, 1),
    "l2_distance": (lambda x: jax.grad(total(jn.l2_distance))(x, x[::-1]), 1),
    "pairwise_distance": (lambda x: jax.grad(total(jn.pairwise_distance))(x), 1),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounding_is_kept(name, dtype):
    fun, least = ROUNDINGS[name]
    assert (
        roundings(lambda x: fun(jnp.tanh(x).astype(dtype)), array(128, 64), dtype=dtype)[0] >= least
    )


def test_a_plain_rounding_is_dropped():
    def through_bits(x):
        bits = lax.bitcast_convert_type(x.astype(jnp.bfloat16), np.uint16)
        return x - lax.bitcast_convert_type(bits, jnp.bfloat16).astype(x.dtype)

    assert roundings(through_bits, array(128), dtype="bfloat16") == (0, 0)


def test_a_scale_is_not_merged_with_a_constant():
    text = compiled(lambda x: jn.l2_norm(x * 1e30), array(4096)).as_text()
    assert "exponent_bits=9" in text and "constant(inf)" not in text


def sparse_step(table, ids, read=jn.embedding_bag, **options):
    optimizer = optim.lazy(optax.adam(0.1))
    grads = jn.sparse_grad(total(read), True, **options)(table, ids)
    return optax.apply_updates(table, optimizer.update(grads, optimizer.init(table))[0])


def on_each_card(fun):
    specs = {"in_specs": (P(), P("cards")), "out_specs": P()}
    return lambda *args: jax.shard_map(fun, mesh=cards(2), **specs)(*args)


def least_distances(points, ids):
    return jn.k_nearest(ids[:, :4].astype(points.dtype), points, 3)[1]


REPLICATED = {
    "bags": jax.grad(total(jn.embedding_bag)),
    "lookups": jax.grad(total(jn.embedding_lookup)),
    "search": jax.grad(total(least_distances)),
    "sparse step": sparse_step,
    "merged bags": lambda *args: sparse_step(*args, max_rows=900),
    "sparse step in shard_map": on_each_card(sparse_step),
    "merged bags in shard_map": on_each_card(lambda *args: sparse_step(*args, max_rows=900)),
    "clipped_grad": lambda *args: jn.clipped_grad(total(lambda t, i: t[i]), 1.0)(*args)[0],
}


@pytest.mark.parametrize("name", REPLICATED)
def test_replicas_add_in_one_order(name):
    args = array(50_000, 4), array(256, 10, dtype=np.int32)
    program = compiled(REPLICATED[name], *args, count=2, specs=[P(), P("cards")])
    assert atomic_sums(program.as_text()) == 0


@pytest.mark.parametrize(("spec", "moved"), [(P(), 0), (P("cards"), 20 * 4 * 4)])
def test_a_small_table_moves_in_place_of_its_ids(spec, moved):
    args = array(20, 4), array(256, 10, dtype=np.int32)
    text = compiled(REPLICATED["bags"], *args, count=2, specs=[P(), spec]).as_text()
    # Cards may add by atomics only if they have ids of their own.
    assert bool(atomic_sums(text)) == bool(moved) and collective_bytes(text) == moved


@pytest.mark.parametrize("spec", [P("cards"), P(None, "cards"), P(None, None, "cards")], ids=str)
def test_batch_norm_exchanges_only_statistics(spec):
    gradient = jax.grad(total(lambda x: jn.batch_norm(x)[0]))
    program = compiled(gradient, array(32, 56, 56, 64, dtype=jnp.bfloat16), count=4, specs=[spec])
    assert collective_bytes(program.as_text()) <= 64 * 64 * 4


def test_a_depthwise_convolution_holds_no_patches():
    def loss(w, x):
        layout = "NHWC", "HWIO", "NHWC"
        return total(lax.conv_general_dilated)(x[None], w, (1, 1), "SAME", None, None, layout, 96)

    args = array(7, 7, 1, 96), array(64, 32, 32, 96)
    ours, plain = (
        compiled(fun, *args).memory_analysis().temp_size_in_bytes
        for fun in (jn.clipped_grad(loss, 1.0), jax.vmap(jax.grad(loss), (None, 0)))
    )
    assert ours <= 1.05 * plain


SHORT_ROWS = {
    "l2_norm": (lambda x: jn.l2_norm(x, 1), lambda x: jnp.linalg.norm(x, axis=1)),
    "reduce_mean": (lambda x: jn.reduce_mean(x, 1), lambda x: x.mean(1)),
    "clip_by_norm": (
        lambda x: jn.clip_by_norm(x, 2.0, 1),
        lambda x: x * jnp.minimum(1, 2 / jnp.linalg.norm(x, axis=1, keepdims=True)),
    ),
    "l2_normalize": (jn.l2_normalize, lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True)),
}


@pytest.mark.parametrize("length", [2, 3, 4, 7])
@pytest.mark.parametrize("name", SHORT_ROWS)
def test_short_rows_take_as_few_kernels_as_the_plain_formula(name, length):
    x = array(1_000_000, length)
    dout = jax.eval_shape(SHORT_ROWS[name][1], x)
    counts = lambda f: (cost(f, x).kernels, cost(functools.partial(with_vjp, f), dout, x).kernels)
    assert np.all(np.less_equal(*map(counts, SHORT_ROWS[name])))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_step_on_four_cards_has_our_kernels(kind):
    mesh = jax.sharding.Mesh(cards(4).devices.reshape(2, 2), ("data", "model"), (kind,) * 2)
    sides, sizes = (
        (mesh_steps.OURS, mesh_steps.PLAIN),
        mesh_steps.SMALL._replace(layers=1, width=256),
    )
    pair = [mesh_steps.Step(x, sizes, "FSDP and tensor-parallel").compiled(mesh) for x in sides]
    assert pair[0].as_text().count("xla.gpu.ptx") == 4
    assert not mesh_steps.shortfalls(*pair)


@pytest.mark.parametrize("layer", [jn.rms_norm, jn.layer_norm])
def test_the_gradient_of_a_layer_in_xla_writes_no_wide_copy(layer):
    """These rows are too long for our kernels. One float32 copy would add a third or more."""
    x, scale = array(2048, 20_000, dtype=jnp.bfloat16), array(20_000)
    passes = cost(functools.partial(with_vjp, layer), x, x, scale).megabytes / (2 * x.size / 1e6)
    assert passes < 12
