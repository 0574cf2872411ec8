"""The privacy bound: one example moves the sum of `clipped_grad` by no more than `max_norm`.

The models are drawn from a seed. `JAXNORMS_TEST_ALL=1` draws more of them.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TEST_ALL,
    assert_close,
    assert_values,
    import_nnx,
    make_mesh,
    normal,
    seeded,
    wide,
)
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from manual import nnx_recipe
from weight_uses import BASE, NOT_IN_SHARD_MAP, USES, W, batch_of

import jaxnorms
from jaxnorms import clipped_grad, linen

pytestmark = pytest.mark.usefixtures("default_promotion")

BOUND = 1.002
EXAMPLES = 12

# This has no float64 reference to meet, since in 16 bits XLA rounds it as it pleases.
UNSTABLE = {
    "offset": (W, lambda w, x, i: ((x[0] @ (16 * BASE).astype(x.dtype) + 3000 - 3000) * x[1]) @ w)
}
COLLECTIVES = {
    name: (W, lambda w, x, i, mix=mix: mix(x, "data") @ w)
    for name, mix in {"all_gather": lax.all_gather, "pmax": lax.pmax, "psum": lax.psum}.items()
}


def _frozen_convolution(x):
    image, kernel = jnp.resize(x, (1, 4, 4, 8)), BASE[:4, :8].reshape(2, 2, 1, 8).astype(x.dtype)
    layout = "NHWC", "HWIO", "NHWC"
    # The kernel is an operand of the control flow, which `vmap` may batch.
    kernel = lax.optimization_barrier(jnp.asarray(kernel))
    return image, lambda v: lax.conv_general_dilated(
        v, kernel, (1, 1), "SAME", None, None, layout, 8
    )


def _in_control_flow(flow):
    def layer(w, x, i):
        image, convolve = _frozen_convolution(lax.stop_gradient(x))
        return jnp.resize(flow(convolve, image, i.astype(int)), x.shape) @ w

    return W, layer


CONVOLUTIONS = {
    "convolution_in_cond": _in_control_flow(lambda f, v, i: lax.cond(i[0] < 4, f, jnp.sin, v)),
    "convolution_in_while": _in_control_flow(
        lambda f, v, i: lax.fori_loop(0, i[0] % 3, lambda _, u: f(u), v)
    ),
    "convolution_in_scan": _in_control_flow(
        lambda f, v, i: lax.fori_loop(0, 2, lambda _, u: f(u), v)
    ),
}


def _running_maximum(make_ref):
    def layer(w, x, i):
        ref, x = make_ref(), lax.stop_gradient(x)

        def raise_it():
            ref[...] = jnp.fmax(ref[...], abs(x).max().astype(np.float32))

        lax.cond(i[0] < 99, raise_it, lambda: None)
        return (x * jnp.sin(ref[...]).astype(x.dtype)) @ w

    return W, layer


@functools.cache
def _outer_ref():
    with jax.core.eval_context():
        return jax.new_ref(np.float32(1))


REFS = {
    "own_ref": _running_maximum(lambda: jax.new_ref(np.float32(1))),
    "outer_ref_read": (W, lambda w, x, i: (x * _outer_ref()[...].astype(x.dtype)) @ w),
    "outer_ref_written": _running_maximum(_outer_ref),
}
REFUSED = {name: f"`{name}`" for name in COLLECTIVES} | {"outer_ref_written": "WriteEffect"}
LAYERS = {
    name: use[:2] for name, use in (USES | UNSTABLE | COLLECTIVES | CONVOLUTIONS | REFS).items()
}

# JAX promotes no 8-bit float, so those go only with layers that mix in no other array.
EIGHT_BITS = [
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e4m3",
    "float8_e3m4",
    "float8_e4m3b11fnuz",
]
PLAIN_USES = ["dense", "embedding", "tied", "convolution", "fused", "experts"]
FLOATS = ["float32", "bfloat16", "float16", "float32", "float64"]
INDICES = ["int32", "int8", "uint8", "int16", "uint16", "uint32"]
KEYS = [None, "threefry2x32", "rbg", "unsafe_rbg"]


def _in_shard_map(fun):
    local = lambda *args: lax.psum(fun(*args), "data")
    specs = P(), *[P("data")] * 4
    return jax.jit(jax.shard_map(local, mesh=make_mesh(), in_specs=specs, out_specs=P()))


def _on_an_auto_mesh(fun):
    compiled, split = jax.jit(fun), NamedSharding(make_mesh(), P("data"))
    return lambda params, *batch: compiled(params, *jax.device_put(batch, split))


PLACES = {"one_device": jax.jit, "shard_map": _in_shard_map, "auto_mesh": _on_an_auto_mesh}


def model(layers, dtype="float32", place="one_device", plan="tiny", indices="int32", key=None):
    drawn = dtype, indices, key, place, plan
    return pytest.param(layers, *drawn, id="-".join(map(str, [*layers, *drawn])))


def models():
    """Each round deals all the layers out, three to a model."""
    for number in range(6 if TEST_ALL else 1):
        rng = seeded("models", number)
        names = list(rng.permutation([*USES, *UNSTABLE, *CONVOLUTIONS]))
        for k in range(0, len(names), 3):
            layers, turn = names[k : k + 3], k // 3 + number
            place = "one_device" if NOT_IN_SHARD_MAP & {*layers} else list(PLACES)[turn % 3]
            plan, key = (
                rng.choice(["tiny", "cached", "long"]),
                rng.choice(KEYS, p=[0.4, 0.4, 0.1, 0.1]),
            )
            indices = "int32" if "ragged" in layers else rng.choice(INDICES)
            yield model(layers, FLOATS[turn % 5], place, plan, indices, key)
        for dtype in EIGHT_BITS if TEST_ALL else EIGHT_BITS[:2]:
            yield model([rng.choice(PLAIN_USES), "vector"], dtype, indices=rng.choice(INDICES))
    # Alone, a layer has the whole bound to itself, so that a small excess shows.
    yield from (model(["vector"], dtype) for dtype in EIGHT_BITS[:2] + FLOATS[1:3])
    yield from (model(["dense"], key=key) for key in KEYS[1:])
    yield from (model([name], "float64") for name in CONVOLUTIONS)
    yield from (model([name]) for name in [*REFS, "small_groups"])
    yield from (model([name], place="shard_map") for name in COLLECTIVES)
    yield model(["offset"], "bfloat16", plan="long")


def distance(a, b):
    return np.sqrt(sum(np.sum((wide(x) - wide(y)) ** 2) for x, y in zip(a, b, strict=True)))


@pytest.mark.parametrize(
    ("layers", "dtype", "indices", "key", "place", "planned_as"),
    list(models()),
    indirect=["planned_as"],
)
def test_one_example_moves_the_sum_by_at_most_the_bound(
    layers, dtype, indices, key, place, planned_as, request
):
    if dtype == "float64":
        request.getfixturevalue("x64")
    rng, dtype = seeded(*layers, dtype), jnp.dtype(getattr(jnp, dtype))
    params = [(normal(rng, LAYERS[name][0]) / 4).astype(dtype) for name in layers]
    between = dtype if dtype.itemsize > 1 else np.float32

    def loss(params, x, i, key_data):
        if key:
            kept = jax.random.bernoulli(jax.random.wrap_key_data(key_data, impl=key), 0.5, x.shape)
            x = jnp.where(kept, 2 * x, 0)
        # The input is added to each layer's, so that a huge one reaches them all.
        h = x
        for w, name in zip(params, layers, strict=True):
            out = LAYERS[name][1](w, h.astype(dtype), i).astype(between)
            h = x + jnp.sin(jnp.resize(out, x.shape))
        return jnp.sum(h.astype(np.float32) ** 2)

    size = [None, 2][rng.integers(2)]
    private = clipped_grad(loss, 1.0, batch_argnums=(1, 2, 3), microbatch_size=size)
    program = PLACES[place](lambda params, *batch: private(params, *batch[:3], where=batch[3])[0])
    x, ids = batch_of(rng, EXAMPLES)
    x, ids, everyone = x.astype(between), ids.astype(indices), np.ones(EXAMPLES, bool)
    keys = rng.integers(2**32, size=(EXAMPLES, 4 if "rbg" in str(key) else 2), dtype=np.uint32)
    try:
        whole = program(params, x, ids, keys, everyone)
    except ValueError as error:
        assert REFUSED[layers[0]] in str(error)
        return
    assert distance(whole, jax.tree.map(np.zeros_like, whole)) > 1

    for value in (0, 1e-30, 9, 1e15, 3e38, np.inf, np.nan):
        index = rng.integers(EXAMPLES)
        others = np.arange(EXAMPLES) != index
        without = program(params, x, ids, keys, others)
        assert distance(whole, without) <= BOUND
        for part in [(index,), (index, 0, 0)]:
            changed = x.copy()
            with np.errstate(over="ignore"):
                changed[part] = value
            assert distance(program(params, changed, ids, keys, everyone), without) <= BOUND, value
            assert distance(program(params, changed, ids, keys, others), without) == 0, value

    # An example that is removed moves the others to other places, and perhaps to other devices.
    moved = np.roll(np.arange(EXAMPLES), -1)
    removed = program(params, x[moved], ids[moved], keys[moved], moved != 0)
    assert distance(whole, removed) <= BOUND
    if size and place == "one_device":
        assert distance(whole, program(params, x[1:], ids[1:], keys[1:], everyone[1:])) <= BOUND


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("size", [14, 50])
def test_a_row_of_ones_in_8_bits(size, dtype):
    loss = lambda w, x: (x.astype(dtype) @ w.astype(dtype)).astype(np.float32).sum()
    sums, _ = jax.jit(clipped_grad(loss, 1.0))(jnp.zeros((size, size)), jnp.ones((1, 1, size)))
    assert_close(sums, np.full((size, size), 1 / size))


def test_forgotten_examples_are_an_error():
    loss = lambda w, x, y: (w @ x - y) ** 2
    w, x, y = np.zeros(2, np.float32), np.ones((64, 2), np.float32), np.ones(64, np.float32)
    for args, kwargs in [((w, x, y), {}), ((w, x), {"y": y}), ((w, x, {"y": [y]}), {})]:
        with pytest.raises(
            ValueError, match=r"^clipped_grad: `(args\[2\]|y)` .*\(64,\).*=\(1, 2\)"
        ):
            clipped_grad(loss, 1.0)(*args, **kwargs)
    assert_values(clipped_grad(loss, 2**0.5, batch_argnums=(1, 2))(w, x, y)[0], [-64, -64])
    shared = lambda w, x, y: (w @ x - y.mean()) ** 2
    assert_values(clipped_grad(shared, 2**0.5, batch_argnums=1)(w, x, y)[0], [-64, -64])
    assert_values(clipped_grad(shared, 2**0.5)(w, x, y[:3])[0], [-64, -64])


def test_effects_that_outlive_an_example_are_errors():
    w, x, total = jnp.ones(1), jnp.array([[3.0], [4.0]]), jax.new_ref(jnp.zeros(1))
    writes = [lambda x: jax.ref.addupdate(total, ..., x), lambda x: io_callback(len, None, x)]
    for write in writes:
        loss = lambda w, x, write=write: (jax.jit(write)(x), w @ x)[1]
        with pytest.raises(ValueError, match=r"^clipped_grad: .*outlives an example.*`has_aux`"):
            clipped_grad(loss, 1.0)(w, x)
    sums, examples = clipped_grad(lambda w, x: (w @ x, x), 1.0, has_aux=True)(w, x)
    writes[0](examples.aux.sum(0))
    assert sums == 2 and total[...] == 7


def test_a_rule_of_custom_vmap_is_never_used():
    same = jax.custom_batching.custom_vmap(lambda x: x)
    same.def_vmap(lambda size, batched, x: (x + lax.psum(x, "data") - x, True))
    assert_values(over_devices("unchecked", lambda w, x: w @ same(x)), [1])


@pytest.mark.parametrize(("platform", "narrow"), [("cuda", True), ("rocm", False), ("tpu", False)])
def test_only_nvidia_multiplies_float16(platform, narrow):
    """The sums do not need the model's own product, so any that is left is of the factors."""
    loss = lambda w, a, b: jnp.sum((a @ w) * b)
    args = jnp.zeros((600, 40), np.float16), *(jnp.ones((3, 2, n), np.float16) for n in (600, 40))
    program = jax.jit(lambda *xs: clipped_grad(loss, 1.0, batch_argnums=(1, 2))(*xs)[0])
    text = jax.export.export(program, platforms=[platform])(*args).mlir_module()
    assert bool(re.search(r"dot_general.* : \(tensor<\S*xf16>", text)) == narrow


@pytest.mark.parametrize("pixel", [np.nan, 3e38])
@pytest.mark.parametrize("masked", [False, True])
def test_one_pixel_does_not_reach_the_other_examples(pixel, masked, rng):
    def loss(w, x):
        out = lax.conv_general_dilated(x[None], w, (1, 1), "SAME", feature_group_count=2)
        return jnp.sum(out**2)

    w, x = normal(rng, (4, 2, 3, 3)), normal(rng, (32, 4, 8, 8))
    grads = wide(jax.jit(lambda x: lax.map(functools.partial(jax.grad(loss), w), x))(x[1:]))
    right = np.tensordot(1 / np.linalg.norm(grads.reshape(31, -1), axis=1), grads, 1)
    x[0, 1, 2, 3] = pixel
    where = np.arange(32) >= masked
    assert_close(jax.jit(clipped_grad(loss, 1.0))(w, x, where=where)[0], right)


def test_a_masked_example_of_zeros_changes_nothing(rng):
    loss = lambda p, x: jnp.sum(((x @ p[0] + 3000) - 3000) @ p[1])
    params = [normal(rng, shape, jnp.bfloat16) for shape in [(16, 2048), (2048, 8)]]
    x, where = 2 * normal(rng, (256, 16), jnp.bfloat16), np.arange(256) > 0
    private = jax.jit(clipped_grad(loss, 1.0))
    before = jax.device_get(private(params, x, where=where)[0])
    x[0] = 0
    assert distance(private(params, x, where=where)[0], before) == 0


def test_no_operand_is_made_again(rng, on_cpu):
    model = jax.jit(lambda w, x: jaxnorms.l2_norm(jnp.tanh(x) * 3) * jnp.sum(w))
    args = np.ones(2, np.float32), normal(rng, (8, 100_000))
    count = lambda fun: jax.jit(fun).lower(*args).as_text().count("stablehlo.tanh")
    assert count(jax.vmap(model, (None, 0))) == 2
    assert count(clipped_grad(model, 1.0)) == 1


@pytest.mark.parametrize("planned_as", ["tiny", "long"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_clipped_sum_of_a_rounding_error(dtype, planned_as, rng):
    """The example is zero or huge, by whether XLA rounds the product before it subtracts."""
    x = (1e20 * normal(rng, (1, 40))).astype(dtype)
    rounded = np.asarray(1.1 * jnp.asarray(x))
    total = jax.jit(lambda x, y: jaxnorms.clipped_sum(1.1 * x - y, 1.0)[0])(x, rounded)
    assert np.linalg.norm(total) <= BOUND


ONE_LARGE = np.float32([[10], [0], [0], [0]])
MIXES = {
    "all_gather": lambda x: lax.all_gather(x, "data").sum(0),
    "pmax": lambda x: lax.pmax(x, "data"),
    "pmin": lambda x: -lax.pmin(-x, "data"),
    "psum": lambda x: jax.jit(lambda x: lax.psum(x, "data"))(x),
    "ppermute": lambda x: lax.ppermute(x, "data", [(0, 1)]),
    "all_to_all": lambda x: lax.all_to_all(jnp.tile(x, 4), "data", 0, 0, tiled=True)[:1],
}


def over_devices(how, loss, **options):
    local = lambda w, x: lax.psum(clipped_grad(loss, 1.0, **options)(w, x)[0], "data")
    if how in ("pmap", "vmap"):
        devices = {"devices": jax.devices("cpu")} if how == "pmap" else {}
        mapped = getattr(jax, how)(local, axis_name="data", in_axes=(None, 0), **devices)
        return mapped(jnp.ones(1), ONE_LARGE[:, None])[0]
    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": how == "checked"}
    return jax.jit(jax.shard_map(local, mesh=make_mesh(), **specs))(jnp.ones(1), ONE_LARGE)


@pytest.mark.parametrize("how", ["checked", "unchecked", "pmap", "vmap"])
@pytest.mark.parametrize("name", MIXES)
def test_a_collective_of_the_examples_is_an_error(name, how):
    with pytest.raises(ValueError, match=rf"^clipped_grad: .*'data', by `{name}` at .*test_bound"):
        over_devices(how, lambda w, x: w @ MIXES[name](x))


def _on_the_second_turn(x):
    """The example reaches the collective only through the carry."""
    turn = lambda carry, _: ((x, carry[1] + lax.pmax(carry[0], "data")), None)
    return lax.scan(turn, (jnp.zeros(1), jnp.zeros(1)), length=2)[0][1]


def _count_of_turns(x):
    return lax.while_loop(lambda n: n[0] < x[0], lambda n: n + 1, jnp.zeros(1))


@pytest.mark.parametrize(
    "mix",
    [
        _on_the_second_turn,
        lambda x: lax.pmax(_count_of_turns(x), "data"),
        lambda x: lax.pmax(lax.cond(x[0] > 0, lambda: jnp.ones(1), lambda: jnp.zeros(1)), "data"),
        jax.checkpoint(lambda x: jaxnorms.reduce_mean(x, keepdims=True, axis_name="data")),
    ],
)
def test_a_collective_is_found_behind_control_flow(mix):
    with pytest.raises(ValueError, match="depends on the examples"):
        over_devices("unchecked", lambda w, x: w @ mix(x))


def test_naming_the_axis_of_the_examples_does_not_allow_a_collective():
    with pytest.raises(ValueError, match="depends on the examples"):
        over_devices("checked", lambda w, x: w @ MIXES["all_gather"](x), axis_name="data")


ONE = np.ones(1, np.float32)
OVER_DATA = {
    "batch_norm": lambda x: jaxnorms.batch_norm(x[None], axis_name="data")[0][0],
    "clip_by_global_norm": lambda x: jaxnorms.clip_by_global_norm(x, 1.0, axis_name="data")[0],
    "clipped_sum": lambda x: jaxnorms.clipped_sum(x[None], 1.0, axis_name="data")[0],
    "global_norm": lambda x: jaxnorms.global_norm(x, axis_name="data"),
    "leaf_norms": lambda x: jaxnorms.leaf_norms(x, axis_name="data"),
    "reduce_mean": lambda x: jaxnorms.reduce_mean(x, axis_name="data"),
    "weighted_mean": lambda x: jaxnorms.reduce_mean(x, weights=ONE, axis_name="data"),
    "LayerNorm": lambda x: linen.LayerNorm(axis_name="data", use_scale=False, use_bias=False).apply(
        {}, x
    ),
    "RMSNorm": lambda x: linen.RMSNorm(axis_name="data", use_scale=False).apply({}, x),
}


# The tangent is taken at a point that varies over the devices, and does not depend on the example.
REACHED_BY = {
    "value": lambda op, x: op(x),
    "tangent": lambda op, x: jax.jvp(op, [ONE + lax.axis_index("data")], [x])[1],
}


@pytest.mark.parametrize("how", ["checked", "unchecked", "pmap", "vmap"])
@pytest.mark.parametrize("way", REACHED_BY)
@pytest.mark.parametrize("name", OVER_DATA)
def test_our_own_collectives_are_errors(name, way, how):
    """Some ops refuse such an axis themselves. None may pass an example along it."""
    causes = "depends on the examples|does not track|applies batch_norm"
    with pytest.raises(ValueError, match=causes):
        over_devices(how, lambda w, x: jnp.sum(w * REACHED_BY[way](OVER_DATA[name], x)))


def test_our_own_collectives_may_split_one_example():
    norm = linen.RMSNorm(axis_name="data", use_scale=False, epsilon=0.0)
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    split = jax.shard_map(lambda x: norm.apply({}, x), mesh=make_mesh(), **specs)
    private = jax.jit(clipped_grad(lambda w, x: w @ split(x), 1.0))
    assert_values(private(jnp.ones(4), np.float32([[6, 0, 8, 0]]))[0], [0.6, 0, 0.8, 0])


def test_shards_of_the_parameters_must_be_named():
    def sums(**options):
        local = lambda w, x: clipped_grad(jnp.dot, 1.0, **options)(w, x)[0]
        specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
        return jax.shard_map(local, mesh=make_mesh(), **specs)(jnp.ones(4), ONE_LARGE)

    with pytest.raises(ValueError, match=r"^clipped_grad: .*vary along .*'data'.*`axis_name`"):
        sums()
    assert_values(sums(axis_name="data"), [0.5] * 4)


@pytest.mark.parametrize("how", ["checked", "unchecked", "pmap", "vmap"])
def test_an_unknown_primitive_may_hold_a_collective(how):
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    mlir.register_lowering(unknown, mlir.lower_fun(lambda x: lax.psum(x, "data"), False))
    with pytest.raises(ValueError, match=r"^clipped_grad: .*`unknown` at test_bound.*not known"):
        over_devices(how, lambda w, x: w @ unknown.bind(x))
    assert_values(over_devices(how, lambda w, x: w @ jnp.fft.fft(x).real), [1])


def test_a_vmap_around_the_call_never_uses_a_rule_that_mixes():
    mixing = jax.custom_batching.custom_vmap(lambda x: x)
    mixing.def_vmap(lambda size, batched, x: (x * 0 + x.sum(0), True))
    private = jax.jit(lambda x: clipped_grad(lambda w, x: w @ mixing(x), 1.0)(ONE, x)[0])
    with pytest.raises(ValueError, match=r"`custom_vmap_call`.*jax.lax.map"):
        jax.vmap(private)(ONE_LARGE[:, None])
    assert_values(lax.map(private, ONE_LARGE[:, None]), ONE_LARGE / 10)


def test_a_shard_map_in_the_loss_along_the_axis_of_the_examples():
    specs = {"in_specs": P(), "out_specs": P(), "check_vma": False}
    mean = jax.shard_map(lambda x: lax.pmean(x, "data"), mesh=make_mesh(), **specs)
    private = lambda x: clipped_grad(lambda w, x: w @ mean(x), 1.0)(ONE, x)[0]
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match="'data', which also splits"):
        jax.jit(jax.vmap(private, spmd_axis_name="data"))(ONE_LARGE[:, None])


def test_a_complex_number_whose_parts_overflow_when_added(x64, rng):
    def loss(w, x):
        return abs(lax.conv(x[None], w, (1,), "SAME")).sum()

    w, x = normal(rng, (2, 2, 3), np.complex128), normal(rng, (24, 2, 8), np.complex128)
    private = jax.jit(lambda x, where: clipped_grad(loss, 1.0)(w, x, where=where)[0])
    without = private(x, np.arange(24) > 0)
    x[0] = 1.7e308 * (1 + 1j)
    assert np.linalg.norm(private(x, np.ones(24, bool)) - without) <= BOUND


@pytest.mark.parametrize("size", [16, 64])
def test_a_microbatch_keeps_its_size(size, rng):
    """This model is chaotic, so another shape's rounding would give another gradient."""

    def loss(params, xs):
        step = lambda h, x: (jnp.tanh(jaxnorms.layer_norm(h @ params[0] + x @ params[1])), None)
        return lax.scan(step, jnp.zeros(64), xs)[0].sum()

    params, x = [normal(rng, (64, 64)), normal(rng, (4, 64))], normal(rng, (49, 500, 4))
    private = jax.jit(clipped_grad(loss, 1.0, microbatch_size=size))
    assert distance(private(params, x)[0], private(params, x[1:])[0]) <= BOUND
    assert f"f32[{size},500,4]" in str(private.trace(params, x).jaxpr)


@pytest.mark.parametrize("how", ["checked", "unchecked", "pmap"])
def test_collectives_of_other_values_work(how):
    def loss(w, x):
        one = lambda: lax.psum(lax.axis_index("data").astype(float), "data") / 6
        return w @ lax.scan(lambda h, _: (h * one(), None), x, length=2)[0]

    assert_values(over_devices(how, loss), [1])


def test_devices_may_share_one_example():
    """Both the features and the weights are split, under `clipped_grad` or inside the loss."""
    w, x, mesh = np.ones(4, np.float32), np.float32([[6, 0, 8, 0]]), make_mesh()
    product = lambda w, x: lax.psum(w @ x, "data")
    outside = jax.shard_map(
        lambda w, x: clipped_grad(product, 5.0, axis_name="data")(w, x)[0],
        mesh=mesh,
        in_specs=(P("data"), P(None, "data")),
        out_specs=P("data"),
    )
    inside = jax.shard_map(product, mesh=mesh, in_specs=P("data"), out_specs=P())
    assert_values(jax.jit(outside)(w, x), [3, 0, 4, 0])
    assert_values(jax.jit(clipped_grad(inside, 5.0))(w, x)[0], [3, 0, 4, 0])


def test_an_operation_that_cannot_be_batched_on_an_explicit_mesh(rng):
    def loss(w, x):
        sort = lambda v: np.sort(v)
        return w @ jax.pure_callback(sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    x = normal(rng, (8, 3))
    right = np.sum(np.sort(x) / np.linalg.norm(x, axis=1, keepdims=True), 0) * 0.01
    with jax.set_mesh(make_mesh(kind=AxisType.Explicit)):
        found = jax.jit(clipped_grad(loss, 0.01))(jnp.ones(3), jax.device_put(x, P("data")))[0]
    assert_close(found, right)


def test_a_model_that_changes_its_own_state():
    nnx = import_nnx()
    rngs, x = nnx.Rngs(0), np.ones((3, 4, 8), np.float32)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    with pytest.raises(ValueError, match=r"^clipped_grad: `fun` changes .* a key of its own"):
        clipped_grad(lambda model, x: model(x).sum(), 1.0)(model, x)

    names = {"jax": jax, "jaxnorms": jaxnorms, "nnx": nnx}
    names |= {"model": model, "key": jax.random.key(0)}
    sums, records = [], normal(seeded("records"), (1024, 4, 8))
    for ids in (np.arange(1024), np.arange(1, 1024)):
        exec(nnx_recipe("private.md"), found := names | {"ids": ids, "x": records[ids]})
        sums.append(jax.tree.leaves(found["sums"]))
    assert distance(*sums) <= BOUND + 1e-3  # Each sum is of a thousand terms, and is rounded.
    exec(nnx_recipe("private.md"), found := names | {"ids": np.arange(3), "x": x})
    assert len({*found["examples"].values.tolist()}) == 3

    with pytest.raises(ValueError, match=r"changes .*mean.* in place.*nnx.split"):
        clipped_grad(lambda model, x: model(x).sum(), 1.0)(nnx.BatchNorm(8, rngs=rngs), x)


def test_explain_shows_what_is_not_split():
    loss = lambda w, x, y, scale, frozen: scale * jnp.mean((w @ x - y) ** 2)
    args = np.ones(2), np.ones((32, 2)), np.ones(32), 2.0
    text = clipped_grad(loss, 1.0, batch_argnums=1).explain(*args, frozen=[np.ones(3)] * 2)
    assert text.endswith("not private: args[2] of shape (32,), frozen of 2 arrays")
    split = clipped_grad(loss, 1.0, batch_argnums=(1, 2))
    assert "not private" not in split.explain(*args, frozen=None)
