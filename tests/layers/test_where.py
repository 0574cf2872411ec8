"""The four layers with a mask, against their formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, make_mesh, normal, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms as jn

pytestmark = pytest.mark.usefixtures("default_promotion", "beyond_tiny")

SHAPE = (8, 12, 16)
LAYERS = {
    "rms_norm": lambda x, scale, bias, **options: jn.rms_norm(x, scale, **options),
    "layer_norm": jn.layer_norm,
    "group_norm": lambda x, *weights, **options: jn.group_norm(x, 4, *weights, **options),
    "batch_norm": lambda *args, **options: jn.batch_norm(*args, **options)[0],
}
AXES = {"rms_norm": (2, 3), "layer_norm": (2, 3), "group_norm": (1, 3), "batch_norm": (0, 1)}
every_layer = pytest.mark.parametrize("name", LAYERS)


def formula(name, x, scale, bias, where, eps=1e-6):
    grouped = lambda v: jnp.broadcast_to(v, x.shape).reshape(*x.shape[:2], 4, -1)
    picked, values = grouped(where), grouped(x)
    count = jnp.maximum(picked.sum(AXES[name], keepdims=True), 1)
    mean = lambda v: jnp.where(picked, v, 0).sum(AXES[name], keepdims=True) / count
    values = values if name == "rms_norm" else values - mean(values)
    out = (values / jnp.sqrt(mean(values**2) + eps)).reshape(x.shape) * scale
    return out if name == "rms_norm" else out + bias


def derivatives(fun, args, dout):
    out, pullback = jax.vjp(fun, *args)
    return out, pullback(dout), jax.jvp(fun, args, (dout, *args[1:]))[1]


def right(name, args, dout, where, **options):
    with jax.enable_x64(True):
        fun = lambda *args: formula(name, *args, where, **options)
        run = jax.jit(
            lambda *args: derivatives(fun, args[:3], args[3]),
            compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""},
        )
        return jax.tree.map(np.asarray, run(*map(wide, (*args, dout))))


def operands(rng, dtype=np.float32, offset=0):
    weights = (normal(rng, SHAPE[-1:]) for _ in range(2))
    return ((normal(rng, SHAPE) + offset).astype(dtype), *weights), normal(rng, SHAPE, dtype)


@every_layer
@pytest.mark.parametrize("shape", [SHAPE, (8, 12, 1), (16,), ()], ids=str)
@pytest.mark.parametrize("form", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_values_and_derivatives(name, shape, form, rng):
    (args, dout), where = operands(rng, offset=4096), rng.random(shape) < 0.7
    fun = lambda *args: LAYERS[name](*args, where=where, eps=0.01)
    found = form(lambda *args: derivatives(fun, args[:3], args[3]))(*args, dout)
    assert_close(found, right(name, args, dout, where, eps=0.01), 1e-5)


@every_layer
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_16_bits(name, dtype, rng):
    (args, dout), where = operands(rng, dtype, 20), rng.random(SHAPE) < 0.7
    out = jax.jit(LAYERS[name])(*args, where=where)
    assert out.dtype == dtype
    assert_close(out, right(name, args, dout, where)[0])


@every_layer
@pytest.mark.parametrize("size", [1e-30, 1e37])
@pytest.mark.parametrize("form", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_any_magnitude(name, size, form, rng):
    ((x, *weights), dout), where = operands(rng), rng.random(SHAPE) < 0.7
    out = form(lambda x: LAYERS[name](x, *weights, where=where, eps=0))(x * np.float32(size))
    assert_close(out, right(name, (x, *weights), dout, where, eps=0)[0], 1e-5)


@pytest.mark.parametrize("form", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_constant_empty_and_sparse_channels(form, rng):
    x, where = normal(rng, (100_000, 3)) + np.float32([0, 0, 500]), np.zeros((100_000, 3), bool)
    x[5::7, 0], where[5::7, 0], where[::10_000, 2] = 1.2345e30, True, True
    out, mean, variance = form(lambda x: jn.batch_norm(x, where=where, eps=0))(x)
    assert not np.asarray(out)[5::7, 0].any() and not np.asarray(out)[:, 1].any()
    few = wide(x[::10_000, 2])
    np.testing.assert_allclose(mean, [1.2345e30, 0, few.mean()], 1e-7)
    np.testing.assert_allclose(variance, [0, 0, few.var()], 1e-5)


@every_layer
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_masked_is_gone(name, bad, rng):
    ((x, *weights), dout), where = operands(rng), rng.random(SHAPE) < 0.7
    fun = lambda *args: jnp.where(where, LAYERS[name](*args, where=where), 0)
    run = jax.jit(lambda x: derivatives(fun, (x, *weights), dout))
    assert_close(run(np.where(where, x, np.float32(bad))), run(x), 0)


@every_layer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P(None, None, "data")], ids=str)
def test_on_a_mesh(name, kind, spec, rng):
    ((x, *weights), dout), where = operands(rng), rng.random(SHAPE) < 0.7
    expected = right(name, (x, *weights), dout, where)

    @jax.jit
    def run(x, dout, where):
        return derivatives(lambda *args: LAYERS[name](*args, where=where), (x, *weights), dout)

    with jax.set_mesh(make_mesh(kind=kind)):
        assert_close(run(*jax.device_put((x, dout, where), spec)), expected, 1e-5)


@pytest.mark.parametrize("spread", ["vmap", "shard_map", "both"])
def test_shards_count_by_what_they_picked(spread, rng):
    (args, dout), where = operands(rng, offset=4096), rng.random((8, 12, 1)) < 0.7
    where[:2], where[2, 1:] = False, False
    names = {"vmap": "batch", "shard_map": "data", "both": ("data", "batch")}[spread]
    fun = lambda x, where, *weights: jn.batch_norm(x, *weights, where=where, axis_name=names)[0]
    if spread != "shard_map":
        fun = jax.vmap(jax.jit(fun), (0, 0, None, None), axis_name="batch")
    if spread != "vmap":
        specs = {"in_specs": (P("data"), P("data"), P(), P()), "out_specs": P("data")}
        fun = jax.shard_map(fun, mesh=make_mesh(), **specs)
    run = jax.jit(lambda args, dout: derivatives(lambda x, *w: fun(x, where, *w), args, dout))
    assert_close(run(args, dout), right("batch_norm", args, dout, where), 1e-5)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "group_norm"])
def test_a_masked_layer_in_clipped_grad(name, rng):
    ((x, *weights), _), where = operands(rng), rng.random(SHAPE) < 0.7
    loss = lambda weights, x, where: jnp.sin(LAYERS[name](x[None], *weights, where=where)).sum()
    private = jn.clipped_grad(loss, np.inf, batch_argnums=(1, 2))
    assert "one at a time" not in private.explain(weights, x, where)
    plain = jax.grad(lambda weights: jnp.sin(formula(name, x, *weights, where)).sum())
    assert_close(private(weights, x, where)[0], plain(weights), 1e-5)


def test_clipped_grad_refuses_a_masked_batch():
    loss = lambda scale, x: jn.batch_norm(x, scale, where=x > 0)[0].sum()
    with pytest.raises(ValueError, match="applies batch_norm"):
        jn.clipped_grad(loss, 1.0)(np.ones(3), np.ones((5, 4, 3)))
