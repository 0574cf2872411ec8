"""Group and batch normalisation, against NumPy in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import plan_as_on_a_gpu
from helpers import (
    FLOATS,
    accelerator_form,
    assert_close,
    assert_values,
    isas,
    make_mesh,
    normal,
    seeded,
    wide,
)
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms

pytestmark = pytest.mark.usefixtures("beyond_tiny")
every_platform = pytest.mark.parametrize(
    "run", [jax.jit, lambda f: jax.jit(accelerator_form(f))], ids=["cpu", "accelerator"]
)
# With no groups it is batch normalisation.
both_layers = pytest.mark.parametrize("groups", [2, None], ids=["group_norm", "batch_norm"])


def layer(groups, **options):
    if groups is None:
        return lambda *args: jaxnorms.batch_norm(*args, **options)[0]
    return lambda x, *weights: jaxnorms.group_norm(x, groups, *weights, **options)


def with_vjp(op):
    def run(x, scale, bias, dout):
        out, pullback = jax.vjp(op, x, scale, bias)
        return out, *pullback(dout)

    return run


def reference(groups, x, scale, bias, dout, channel_axis=-1, eps=1e-6):
    """The value, and the gradients of `x`, `scale` and `bias`."""
    x, dout = (np.moveaxis(wide(v), channel_axis, -1) for v in (x, dout))
    pixels = tuple(range(x.ndim - 1))

    def mean(v):
        if groups is None:
            return v.mean(pixels)
        grouped = v.reshape(len(v), -1, groups, v.shape[-1] // groups)
        means = grouped.mean((1, 3), keepdims=True)
        return np.broadcast_to(means, grouped.shape).reshape(v.shape)

    size = np.sqrt(mean((x - mean(x)) ** 2) + eps)
    out, g = (x - mean(x)) / size, dout * wide(scale)
    dx = (g - mean(g) - out * mean(out * g)) / size
    arrays = (np.moveaxis(v, -1, channel_axis) for v in (out * wide(scale) + wide(bias), dx))
    return *arrays, (dout * out).sum(pixels), dout.sum(pixels)


def arguments(rng, shape, dtype=np.float32, channel_axis=-1):
    weights = normal(rng, (2, shape[channel_axis]), dtype if dtype == np.float64 else np.float32)
    return normal(rng, shape, dtype), *weights, normal(rng, shape, dtype)


@both_layers
@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((40, 12), -1),
        ((3, 7, 5, 6), -1),
        ((2, 1500, 74), -1),
        ((3, 9, 1030), -1),
        ((9, 6, 5, 5), 1),
        ((2, 4, 200, 171), 1),
        ((3, 11, 6, 70), 2),
    ],
    ids=str,
)
def test_values_and_gradients(groups, dtype, shape, channel_axis, rng, x64):
    args = arguments(rng, shape, dtype, channel_axis)
    right = reference(groups, *args, channel_axis)
    compiled = jax.jit(with_vjp(layer(groups, channel_axis=channel_axis)))
    for _ in isas():
        found = compiled(*args)
        assert [v.dtype for v in found] == [v.dtype for v in (args[0], *args[:3])]
        # NumPy's own sums over so many pixels lose some digits of a float64.
        assert_close(found, right, 1e-13 if dtype == np.float64 else None)


@both_layers
@every_platform
@pytest.mark.parametrize("channel_axis", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_channels_of_every_size(groups, run, channel_axis, eps, rng):
    sizes = np.repeat([1, 1, 1e-30, 1e-15, 1e15, 1e30, 1e24], 2)
    means = np.repeat([0, 30_000, 0, 0, 0, 0, 1e30], 2)
    x, scale, bias, dout = arguments(rng, (2, 600, 14))
    x, dout = (np.moveaxis(v, -1, channel_axis) for v in (np.float32(x * sizes + means), dout))
    groups = groups and 7
    found = run(with_vjp(layer(groups, channel_axis=channel_axis, eps=eps)))(x, scale, bias, dout)
    right = reference(groups, x, scale, bias, dout, channel_axis, eps)
    by_channel = lambda arrays: [list(np.moveaxis(v, channel_axis, 0)) for v in arrays[:2]]
    assert_close([by_channel(found), found[2:]], [by_channel(right), right[2:]])


@both_layers
@every_platform
@pytest.mark.parametrize("channel_axis", [1, -1], ids=["first", "last"])
def test_a_group_keeps_its_bits_beside_any_other(groups, run, channel_axis, rng):
    x, scale, bias, dout = arguments(rng, (3, 70, 70), channel_axis=channel_axis)
    compiled = run(with_vjp(layer(groups, channel_axis=channel_axis)))

    def first_half():
        found = compiled(x, scale, bias, dout)
        return [np.take(v, range(35), channel_axis if v.ndim > 1 else 0).tobytes() for v in found]

    before = first_half()
    for value in (0, 1e-30, 3e38, np.inf, np.nan):
        np.moveaxis(x, channel_axis, 0)[35:, :, ::2] = value
        assert first_half() == before


@every_platform
@pytest.mark.parametrize("planned_as", ["tiny", "cached"], indirect=True)
def test_known_values(run, planned_as):
    batch_norm = run(functools.partial(jaxnorms.batch_norm, eps=1e-5))
    for copies in (1, 16):
        column = lambda *values, copies=copies: np.tile(np.float32(values), copies)[:, None]
        out, _, variance = batch_norm(column(4096, 4096.5, 4097, 4097.5))
        assert_values(out[:4, 0], [-1.341619, -0.447206, 0.447206, 1.341619])
        assert_values(variance, [0.3125])
        assert_close(batch_norm(column(2, 4, 9))[1:], list(np.array([[5], [26 / 3]])))
        for x in (np.float16(column(-900, -300, 300, 900)), column(-3e30, -1e30, 1e30, 3e30)):
            out = run(layer(1, eps=1e-5))(x[None])
            assert_values(out[0, :4, 0], [-1.341641, -0.447214, 0.447214, 1.341641])


@every_platform
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_a_constant_channel_gives_the_bias(run, count, eps, rng):
    _, scale, bias, dout = arguments(rng, (count, 4))
    x = np.tile(np.float32([7, 0.1, -3e38, 1e-30]), (count, 1))
    out, dx, dscale, _ = run(with_vjp(layer(None, eps=eps)))(x, scale, bias, dout)
    assert np.all(np.asarray(out) == bias) and not dscale.any()
    assert dx.any() == (count > 1 and eps > 0)
    _, mean, variance = run(jaxnorms.batch_norm)(x)
    assert np.all(mean == x[0]) and not variance.any()


@both_layers
@pytest.mark.parametrize("run", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_the_place_of_an_outlier_does_not_matter(groups, run, rng):
    compiled = run(layer(groups and 1, eps=1e-5))
    for place in (0, 1000, 65_535):
        x = normal(rng, (1, 256, 256, 1))
        x.flat[place] = 1e4
        found, right = wide(compiled(x)).ravel(), reference(None, x, 1, 0, x, eps=1e-5)[0].ravel()
        if run is accelerator_form:  # See test_an_outlier_costs_the_others_no_digits.
            found *= right[place] / found[place]
        assert_close(np.delete(found, place), np.delete(right, place), 1e-6)


def test_pixels_that_are_unlike_the_first_ones(rng):
    """A GPU measures from the mean of the first pixels, which here is as far out as it can be."""
    x = normal(rng, (64, 64, 2)) + np.float32(500) * (np.arange(64) == 0)[:, None]
    _, mean, variance = accelerator_form(jaxnorms.batch_norm)(x)
    assert_close([mean, variance], [wide(x).mean((0, 1)), wide(x).var((0, 1))], 2e-4)


def test_the_statistics_can_be_differentiated(rng):
    x, dmean, dvariance, _ = arguments(rng, (50, 3, 20))
    x += 1000
    (dx,) = jax.vjp(lambda x: jaxnorms.batch_norm(x)[1:], x)[1]((dmean, dvariance))
    assert_close(dx, (dmean + 2 * dvariance * (wide(x) - wide(x).mean((0, 1)))) / 150)


def test_batch_dims_and_instance_normalisation(rng):
    x, scale, bias, _ = arguments(rng, (2, 3, 40, 4))
    right = reference(4, x.reshape(6, 40, 4), scale, bias, x.reshape(6, 40, 4))[0].reshape(x.shape)
    assert_close(jaxnorms.group_norm(x, np.int64(4), scale, bias, batch_dims=2), right)
    assert_close(jaxnorms.group_norm(x[0, 0], 4, scale, bias, batch_dims=0), right[0, 0])
    weights = (w.reshape(1, 1, 1, 4) for w in (scale, bias))
    assert_close(jaxnorms.layer_norm(x, *weights, axis=2), right)


@both_layers
def test_integers_and_empty_arrays(groups):
    x = np.array([[[1, 1], [3, 3]]])
    assert_values(layer(groups, eps=0)(x), [[[-1, -1], [1, 1]]])
    assert layer(groups, dtype=jnp.bfloat16)(x).dtype == jnp.bfloat16
    for shape in [(0, 3, 4), (3, 0, 4), (3, 4, 0)]:
        x, weights = jnp.zeros(shape), jnp.ones(shape[-1])
        out, dx, *dweights = with_vjp(layer(groups))(x, weights, weights, x)
        assert out.shape == dx.shape == shape and not np.any(dweights)
    assert np.isnan(jaxnorms.batch_norm(jnp.zeros((0, 2)))[1:]).all()


def _over_shards(fun, **options):
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": (P("data"), P(), P())}
    return jax.shard_map(fun, mesh=make_mesh(), **specs, **options)


def _over_two_axes(fun):
    specs = P(("data", "more")), P(), P()
    fun = functools.partial(fun, axis_name=["data", "more"])
    return jax.shard_map(
        fun, mesh=make_mesh((2, 2), ("data", "more")), in_specs=specs, out_specs=specs
    )


SPREADS = {
    "vmap": lambda fun: jax.vmap(fun, (0, None, None), (0, None, None), axis_name="data"),
    "shard_map": _over_shards,
    "unchecked": functools.partial(_over_shards, check_vma=False),
    "two_axes": _over_two_axes,
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("size", [1, 1e-30, 1e18])
def test_a_batch_along_a_named_axis(spread, size, rng):
    x, scale, bias, dout = arguments(rng, (4, 30, 6))
    x = np.float32((x + 3 * np.arange(4)[:, None, None] + [0, 0, 0, 0, 0, 30_000]) * size)
    op = SPREADS[spread](functools.partial(jaxnorms.batch_norm, eps=0, axis_name="data"))
    (out, mean, variance), pullback = jax.vjp(jax.jit(op), x, scale, bias)
    found = pullback((dout, 0 * mean, jnp.zeros_like(variance)))
    assert_close([out, *found], reference(None, x, scale, bias, dout, eps=0))
    offsets = wide(x) - wide(x).mean((0, 1))
    assert_close([mean, variance], [wide(x).mean((0, 1)), np.float32(wide(x).var((0, 1)))])
    dx = pullback((0 * dout, scale, bias))[0]
    assert_close(dx, (scale + 2 * bias * offsets) / 120)


@pytest.mark.parametrize("mapped", [(0, 0, 0), (0, None, 0), (None, 0, None), (None, None, None)])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"]
)
def test_members_of_a_named_vmap_with_their_own_weights(mapped, wrap, rng):
    def plain(x, scale, bias):
        mean = jax.lax.pmean(x.mean(0), "batch")[None]
        variance = jax.lax.pmean(((x - mean) ** 2).mean(0), "batch")[None]
        return (
            (x - mean) / jnp.sqrt(variance + 1e-6) * scale[None] + bias[None],
            mean[0],
            variance[0],
        )

    def run(op, *args):
        loss = lambda *args: sum(jnp.sin(v).sum() for v in wrap(op)(*args))
        members = lambda f: jax.vmap(f, mapped, axis_name="batch", axis_size=4)
        ensemble = jax.vmap(members(loss), (0, None, None))
        outside = jax.grad(lambda *args: ensemble(*args).sum(), (0, 1, 2))
        inside = members(jax.grad(loss, (0, 1, 2)))(*args) if mapped[0] == 0 else ()
        return outside(jnp.stack([args[0], args[0] ** 2]), *args[1:]), inside

    args = [normal(rng, shape) for shape in [(4, 30, 6), (4, 6), (4, 6)]]
    args = [x[0] if axis is None else x for x, axis in zip(args, mapped, strict=True)]
    ours = functools.partial(jaxnorms.batch_norm, axis_name="batch")
    assert_close(*(jax.jit(run, static_argnums=0)(op, *args) for op in (ours, plain)), 2e-5)


def test_gradients_inside_a_vmap_inside_a_shard_map(rng):
    x, scale, bias, dout = arguments(rng, (8, 30, 6))
    op = layer(None, axis_name=("batch", "data"))
    each = jax.vmap(lambda x, dout: with_vjp(op)(x, scale, bias, dout)[:2], axis_name="batch")
    # With its checks on, JAX has no collectives for the name of a `vmap`.
    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": False}
    found = jax.jit(jax.shard_map(each, mesh=make_mesh(), **specs))
    assert_close(found(x, dout), reference(None, x, scale, bias, dout)[:2])


def test_each_member_of_a_vmap_has_its_own_eps():
    op = lambda x, eps: jaxnorms.batch_norm(x, eps=eps, axis_name="batch")[0]
    out = jax.vmap(op, axis_name="batch")(np.float32([[1], [3]]), np.float32([0, 3]))
    assert_values(out, [[-1], [0.5]])


@both_layers
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "spec",
    [P("data", "model"), P("data", None, "model"), P(None, None, ("data", "model"))],
    ids=str,
)
def test_images_split_over_a_mesh(groups, kind, spec, rng):
    x, scale, bias, dout = args = arguments(rng, (4, 10, 8))
    with jax.set_mesh(make_mesh((2, 2), ("data", "model"), kind)):
        x, dout = jax.device_put([x, dout], spec)
        compiled = jax.jit(with_vjp(layer(groups))).lower(x, scale, bias, dout).compile()
        assert_close(compiled(x, scale, bias, dout), reference(groups, *args))
    if groups is None or spec[0]:  # Otherwise a group lies on two devices.
        assert not re.search(r",10,[\d,]+\]\S* all-gather", compiled.as_text())


@both_layers
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_batch_split_over_gpus_exchanges_only_sums(groups, kind, rng, monkeypatch):
    plan_as_on_a_gpu(monkeypatch)
    x, scale, bias, dout = args = arguments(rng, (8, 32, 32, 6))
    with jax.set_mesh(make_mesh(kind=kind)):
        x, dout = jax.device_put([x, dout], P("data"))
        compiled = jax.jit(with_vjp(layer(groups))).lower(x, scale, bias, dout).compile()
        assert_close(compiled(x, scale, bias, dout), reference(groups, *args), 1e-5)
    assert not re.search("all-gather|all-to-all", compiled.as_text())


@both_layers
def test_only_the_input_and_the_statistics_are_saved(groups):
    x, weights = jnp.ones((4, 500, 16), jnp.bfloat16), jnp.ones(16)
    saved = jax.tree.leaves(jax.vjp(layer(groups), x, weights, weights)[1])
    assert sum(v.nbytes for v in saved) <= x.nbytes + 6 * weights.nbytes


def test_private_gradients_through_group_norm():
    x, scale, bias, dout = arguments(seeded("private"), (5, 30, 8))
    loss = lambda weights, x, dout: jnp.sum(layer(2, batch_dims=0)(x, *weights) * dout)
    each = np.array([reference(2, x[[i]], scale, bias, dout[[i]])[2:] for i in range(5)])
    norms = np.linalg.norm(each.reshape(5, -1), axis=1)
    private = jax.jit(jaxnorms.clipped_grad(loss, 1.0, batch_argnums=(1, 2)))
    sums, examples = private([scale, bias], x, dout)
    assert_close([sums, examples.norms], [list(np.tensordot(1 / norms, each, 1)), norms])


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"]
)
def test_private_gradients_refuse_a_batch_norm_of_the_examples(wrap, rng):
    x, scale, *_ = arguments(rng, (5, 30, 8))
    op = wrap(lambda x, scale: jnp.sin(jaxnorms.batch_norm(x, scale)[0]).sum())
    with pytest.raises(ValueError, match=r"clipped_grad: .*batch_norm.*Use group_norm"):
        jaxnorms.clipped_grad(lambda scale, x: op(x, scale), 1.0)(scale, x)
    if wrap is jax.checkpoint and jax.config.values.get("jax_remat3"):
        return  # JAX then ties what it computes again to the cotangent, so this is refused too.
    public = jaxnorms.clipped_grad(lambda scale, own: op(x[0], scale) * own.sum(), 1.0)
    assert public(scale, x)[0].any()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(41, 60), (19, 3, 60), (24, 2, 2, 60), (25, 3, 3, 60)], ids=str)
@pytest.mark.parametrize("groups", [1, 3, 12])
def test_groups_with_few_pixels(groups, shape, dtype, rng):
    args = arguments(rng, shape, dtype)
    program = jax.jit(with_vjp(layer(groups)))
    for _ in isas():
        assert_close(program(*args), reference(groups, *args))
