"""The privacy bound: one example moves the sum of `clipped_grad` by no more than `max_norm`.

The models are drawn from a seed. `JAXNORMS_TEST_ALL=1` draws more of them.
"""

import functools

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
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from manual import nnx_recipe
from weight_uses import BASE, NOT_IN_SHARD_MAP, USES, W, batch_of

import jaxnorms
from jaxnorms import clipped_grad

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
LAYERS = {name: use[:2] for name, use in (USES | UNSTABLE | COLLECTIVES).items()}


def _in_shard_map(fun):
    local = lambda *args: lax.psum(fun(*args), "data")
    specs = P(), P("data"), P("data"), P("data")
    return jax.jit(jax.shard_map(local, mesh=make_mesh(), in_specs=specs, out_specs=P()))


def _on_an_auto_mesh(fun):
    compiled, split = jax.jit(fun), NamedSharding(make_mesh(), P("data"))
    return lambda params, *batch: compiled(params, *jax.device_put(batch, split))


PLACES = {"one_device": jax.jit, "shard_map": _in_shard_map, "auto_mesh": _on_an_auto_mesh}


def models():
    """Each round deals all the layers out, three to a model."""
    for number in range(6 if TEST_ALL else 1):
        rng = seeded("models", number)
        names = list(rng.permutation([*USES, *UNSTABLE]))
        for k in range(0, len(names), 3):
            layers, turn = names[k : k + 3], k // 3 + number
            place = "one_device" if NOT_IN_SHARD_MAP & {*layers} else list(PLACES)[turn % 3]
            drawn = ["float32", "bfloat16"][turn % 2], place, rng.choice(["tiny", "cached", "long"])
            yield pytest.param(layers, *drawn, id="-".join([*layers, *drawn]))
    yield pytest.param(["offset"], "bfloat16", "one_device", "long", id="offset")
    yield pytest.param(["small_groups"], "float32", "one_device", "tiny", id="small_groups")
    for name in COLLECTIVES:
        yield pytest.param([name], "float32", "shard_map", "tiny", id=name)


def distance(a, b):
    return np.sqrt(sum(np.sum((wide(x) - wide(y)) ** 2) for x, y in zip(a, b, strict=True)))


@pytest.mark.parametrize(
    ("layers", "dtype", "place", "planned_as"), list(models()), indirect=["planned_as"]
)
def test_one_example_moves_the_sum_by_at_most_the_bound(layers, dtype, place, planned_as):
    rng = seeded(*layers, dtype)
    params = [(normal(rng, LAYERS[name][0]) / 4).astype(dtype) for name in layers]

    def loss(params, x, i):
        # The input is added to each layer's, so that a huge one reaches them all.
        h = x
        for w, name in zip(params, layers, strict=True):
            h = x + jnp.sin(jnp.resize(LAYERS[name][1](w, h, i), x.shape)).astype(dtype)
        return jnp.sum(h.astype(np.float32) ** 2)

    size = [None, 2][rng.integers(2)]
    private = clipped_grad(loss, 1.0, batch_argnums=(1, 2), microbatch_size=size)
    program = PLACES[place](lambda params, x, i, where: private(params, x, i, where=where)[0])
    x, ids = batch_of(rng, EXAMPLES)
    x, everyone = x.astype(dtype), np.ones(EXAMPLES, bool)
    try:
        whole = program(params, x, ids, everyone)
    except ValueError as error:
        assert layers[0] in COLLECTIVES and f"`{layers[0]}`" in str(error)
        return
    assert distance(whole, jax.tree.map(np.zeros_like, whole)) > 1

    for value in (0, 1e-30, 9, 1e15, 3e38, np.inf, np.nan):
        index = rng.integers(EXAMPLES)
        others = np.arange(EXAMPLES) != index
        without = program(params, x, ids, others)
        assert distance(whole, without) <= BOUND
        for part in [(index,), (index, 0, 0)]:
            changed = x.copy()
            changed[part] = value
            assert distance(program(params, changed, ids, everyone), without) <= BOUND, value
            assert distance(program(params, changed, ids, others), without) == 0, value

    # An example that is removed moves the others to other places, and perhaps to other devices.
    moved = np.roll(np.arange(EXAMPLES), -1)
    removed = program(params, x[moved], ids[moved], moved != 0)
    assert distance(whole, removed) <= BOUND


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


def test_no_operand_is_made_again(rng):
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
        mapped = getattr(jax, how)(local, axis_name="data", in_axes=(None, 0))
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
    names |= {"model": model, "x": x, "key": jax.random.key(0)}
    exec(nnx_recipe("private.md"), names)
    assert len({*names["examples"].values.tolist()}) == 3

    with pytest.warns(UserWarning, match="changes .*in place"):
        clipped_grad(lambda model, x: model(x).sum(), 1.0)(nnx.BatchNorm(8, rngs=rngs), x)


def test_explain_shows_what_is_not_split():
    loss = lambda w, x, y, scale, frozen: scale * jnp.mean((w @ x - y) ** 2)
    args = np.ones(2), np.ones((32, 2)), np.ones(32), 2.0
    text = clipped_grad(loss, 1.0).explain(*args, frozen=[np.ones(3)] * 2)
    assert text.endswith("not private: args[2] of shape (32,), frozen of 2 arrays")
    split = clipped_grad(loss, 1.0, batch_argnums=(1, 2))
    assert "not private" not in split.explain(*args, frozen=None)
