"""The modules for Equinox, each against Equinox's own with the same options."""

import functools
import inspect

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_mesh, normal, seeded
from jax.sharding import PartitionSpec as P

import jaxnorms

pytestmark = pytest.mark.usefixtures("default_promotion", "beyond_tiny")

SHAPE = (6, 40)
DEFAULTS = {
    "LayerNorm": {"shape": SHAPE},
    "RMSNorm": {"shape": SHAPE},
    "GroupNorm": {"groups": 2, "channels": 6},
    "BatchNorm": {"input_size": 6, "axis_name": "batch", "mode": "batch"},
}
COMMON = [{}, {"eps": 0.5}, {"dtype": jnp.bfloat16}]
ROWS = [*COMMON, {"use_weight": False}, {"use_bias": False}]
CHANNELS = [*COMMON, {"channelwise_affine": False}]
OPTIONS = {
    "LayerNorm": [*ROWS, {"elementwise_affine": False}],
    "RMSNorm": ROWS,
    "GroupNorm": CHANNELS,
    "BatchNorm": [*CHANNELS, {"momentum": 0.5}, {"inference": True}, {"mode": "ema"}],
}


def build(side, name, options):
    """A layer with random weights, and its state."""
    layer, state = eqx.nn.make_with_state(getattr(side, name))(**DEFAULTS[name] | options)
    draw = lambda w: jnp.asarray(normal(seeded(name), w.shape, w.dtype))
    return jax.tree.map(lambda w: draw(w) if eqx.is_inexact_array(w) else w, layer), state


def over_batch(layer, state, x, axis_name="batch"):
    return jax.vmap(layer, (0, None), (0, None), axis_name=axis_name)(x, state)


@eqx.filter_jit
def results(layer, state, x, apply=over_batch):
    """The leaves of the output, the state, and the gradients."""
    out, pullback, state = eqx.filter_vjp(
        lambda *a: apply(a[0], state, a[1]), layer, x, has_aux=True
    )
    return jax.tree.leaves((out, state, pullback(normal(seeded("dout"), out.shape, out.dtype))))


def assert_same(ours, theirs, narrow=False):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    assert_close(ours, theirs, 2**-5 if narrow else 1e-5)  # Equinox rounds often in 16 bits.


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_is_tested(name):
    tested = {key for options in [DEFAULTS[name], *OPTIONS[name]] for key in options}
    assert set(inspect.signature(getattr(eqx.nn, name).__init__).parameters) == {"self", *tested}


@pytest.mark.filterwarnings("ignore:LayerNorm")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id="-".join([name, *options]))
        for name, each in OPTIONS.items()
        for options in each
    ],
)
def test_options(name, options, dtype, rng):
    narrow_input, narrow_layer = dtype != np.float32, "dtype" in options
    if name == "BatchNorm" and (
        narrow_layer > narrow_input or (narrow_input and "mode" in options)
    ):
        pytest.skip("Equinox's own layer refuses an input that does not suit its state")
    ours, theirs = (build(side, name, options) for side in (jaxnorms.equinox, eqx.nn))
    x = jnp.asarray(2 * normal(rng, (4, *SHAPE)) + 1, dtype)
    found, right = results(*ours, x), results(*theirs, x)
    if name == "BatchNorm" and narrow_layer:  # Our running statistics are wide.
        assert [v.dtype for v in found[1:4]].count(np.float32) == 2
        found[1:4] = [v.astype(like.dtype) for v, like in zip(found[1:4], right[1:4], strict=True)]
    assert_same(found, right, narrow_input or narrow_layer)
    assert "jaxnorms_" in str(jax.make_jaxpr(lambda x: results(*ours, x))(x))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_a_variance_beyond_float16(mode):
    options = {"mode": mode, "momentum": 0.0, "dtype": np.float16, "channelwise_affine": False}
    layer, state = build(jaxnorms.equinox, "BatchNorm", options)
    x = np.float16([-600, -200, 200, 600])[:, None].repeat(6, 1)
    out, _ = over_batch(eqx.nn.inference_mode(layer), over_batch(layer, state, x)[1], x)
    assert_close(out[:, 0], np.float16([-1.342, -0.447, 0.447, 1.342]))


@pytest.mark.parametrize("mode", ["batch", "ema"])
@pytest.mark.parametrize("maker", [jaxnorms.equinox, eqx.nn], ids=["ours", "converted"])
def test_running_statistics_do_not_stall_in_16_bits(maker, mode):
    layer, state = eqx.nn.make_with_state(maker.BatchNorm)(
        1, "batch", dtype=jnp.bfloat16, mode=mode
    )
    layer, x = jaxnorms.equinox.convert(layer), jnp.array([[8], [12]], jnp.bfloat16)
    if maker is eqx.nn or mode == "ema":  # The first step widens the state, and sets an `ema`.
        state = over_batch(layer, state, x - 8)[1]
    state = jax.lax.fori_loop(0, 3000, lambda _, state: over_batch(layer, state, x)[1], state)
    out, _ = over_batch(eqx.nn.inference_mode(layer), state, x)
    assert out.dtype == jnp.bfloat16 and out.ravel().tolist() == [-1, 1]


@pytest.mark.parametrize("name", OPTIONS)
def test_complex_numbers_of_any_size(name, rng):
    x, options = normal(rng, (4, *SHAPE), np.complex64), {"eps": 0.0, "dtype": np.complex64}
    ours, theirs = (build(side, name, options) for side in (jaxnorms.equinox, eqx.nn))
    # A newer JAX cannot differentiate the maximum that Equinox takes of a complex variance.
    run = (lambda *args: jax.tree.leaves(over_batch(*args))) if name == "BatchNorm" else results
    assert_same(run(*ours, x), run(*theirs, x))
    assert_same(over_batch(*ours, 1e25 * x)[0], over_batch(*ours, x)[0])


@pytest.mark.parametrize("mode", ["batch", "ema"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_nan_stays_out_of_the_running_statistics(mode, place, rng):
    layer, start = build(jaxnorms.equinox, "BatchNorm", {"mode": mode, "momentum": 0.5})
    good = list(normal(rng, (3, 4, *SHAPE)) + 2)

    def evaluated(batches):
        state = functools.reduce(lambda s, x: over_batch(layer, s, x)[1], batches, start)
        return over_batch(eqx.nn.inference_mode(layer), state, good[0])[0]

    assert_same(evaluated([*good[:place], good[0] * np.nan, *good[place:]]), evaluated(good))
    partly = np.where(np.arange(6)[:, None] == 0, np.nan, good[1]).astype(np.float32)
    assert_same(evaluated([good[0], partly])[:, 0], evaluated(good[:1])[:, 0])


def test_an_axis_name_that_no_vmap_has():
    layer, state = build(jaxnorms.equinox, "BatchNorm", {})
    with pytest.raises(ValueError, match="give vmap that `axis_name`"):
        over_batch(layer, state, np.ones((2, *SHAPE), np.float32), None)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.complex64])
def test_a_call_with_no_state(name, dtype, rng):
    x = jnp.asarray(10 * normal(rng, SHAPE), dtype)
    assert_same(*(build(side, name, {})[0](x) for side in (jaxnorms.equinox, eqx.nn)))


def test_a_batch_over_devices_and_a_vmap(rng):
    def apply(layer, state, x, check_vma=False):
        specs = {"in_specs": (P(), P(), P("data")), "out_specs": (P("data"), P())}
        arrays, rest = eqx.partition(layer, eqx.is_array)
        local = lambda arrays, *args: over_batch(eqx.combine(arrays, rest), *args)
        return jax.shard_map(local, mesh=make_mesh(), check_vma=check_vma, **specs)(
            arrays, state, x
        )

    x, options = normal(rng, (8, *SHAPE)) + 1, {"axis_name": ("data", "batch")}
    ours, theirs = (build(side, "BatchNorm", options) for side in (jaxnorms.equinox, eqx.nn))
    right = results(*theirs, x, apply)  # It runs only without the checks.
    assert_same(results(*ours, x, apply), right)
    assert_same(results(*ours, x, lambda *args: apply(*args, check_vma=True)), right)


def test_a_converted_model_trains_and_restores_with_either_import(rng, tmp_path):
    class Own(eqx.nn.LayerNorm):
        pass

    def make():
        layers = [getattr(eqx.nn, name)(**options) for name, options in DEFAULTS.items()]
        return eqx.nn.Sequential([*layers, Own(SHAPE)])

    blank, first_state = eqx.nn.make_with_state(make)()
    theirs = jax.tree.map(lambda w: w + 0.5 if eqx.is_inexact_array(w) else w, blank)
    ours, x = jaxnorms.equinox.convert(theirs), normal(rng, (4, *SHAPE)) + 2
    assert list(map(type, ours)) == [*(getattr(jaxnorms.equinox, name) for name in DEFAULTS), Own]

    for model, other in [(theirs, jaxnorms.equinox.convert(blank)), (ours, blank)]:
        state = jax.tree.map(jnp.copy, first_state)
        for step in range(1, 3):
            state = over_batch(model, state, x**step)[1]
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", (model, state))
        restored = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", (other, first_state))
        sides = eqx.nn.inference_mode([restored, (model, state)])
        assert_same(*(over_batch(*side, x)[0] for side in sides))
