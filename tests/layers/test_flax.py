"""The modules for Linen and NNX, each against Flax's own with the same options."""

import inspect
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from helpers import assert_close, assert_values, import_nnx, make_mesh, normal, run_python, seeded
from jax.sharding import PartitionSpec as P

import jaxnorms

pytestmark = pytest.mark.usefixtures("default_promotion", "beyond_tiny")

SHAPE = (4, 6, 5, 8)
RANDOM = jax.nn.initializers.normal(1.0)
COMMON = [
    {},
    {"epsilon": 0.5},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.float16},
    {"use_scale": False},
    {"use_fast_variance": False},
    {"force_float32_reductions": False},
    {"promote_dtype": lambda args, dtype: [v if v is None else 2 * v for v in args]},
    {"scale_metadata": {"role": "gain"}},
]
CENTRED = [*COMMON, {"use_bias": False}, {"bias_metadata": {"role": "shift"}}]
AXES = [{"reduction_axes": (1, 2, -1)}, {"reduction_axes": 1}, {"feature_axes": 1}]
AXES += [{"reduction_axes": frozenset({1, 2})}, {"epsilon": np.float32([0.5])}]
OPTIONS = {
    "LayerNorm": [*CENTRED, *AXES, {"use_scale": False, "use_bias": False}],
    "RMSNorm": [*COMMON, *AXES],
    "InstanceNorm": [*CENTRED, {"feature_axes": 2}],
    "GroupNorm": [
        *CENTRED,
        {"num_groups": None, "group_size": 4},
        {"reduction_axes": (1, 2, 3)},
    ],
    "BatchNorm": [*CENTRED, {"axis": 1}, {"momentum": 0.5}, {"use_running_average": True}],
}
# The tests of named axes pass the first two, and every layer is given the others.
ELSEWHERE = {"axis_name", "axis_index_groups", "scale_init", "bias_init", "num_features", "rngs"}
every_layer = pytest.mark.parametrize("name", OPTIONS)


class Linen:
    """Makes a layer a pure function of its variables, which returns the new running statistics."""

    def __init__(self):
        self.theirs, self.ours = linen, jaxnorms.linen

    def build(self, layer_class, options):
        layer = layer_class(**options)
        frozen = (
            {"use_running_average": True} if options.get("use_running_average", 0) is None else {}
        )
        variables = layer.clone(axis_name=None, **frozen).init(jax.random.key(0), jnp.ones(SHAPE))
        return variables, lambda variables, x, **call: layer.apply(
            variables, x, mutable="batch_stats", **call
        )


class Nnx:
    def __init__(self):
        self.theirs, self.ours = import_nnx(), jaxnorms.nnx

    def build(self, layer_class, options):
        nnx, features = self.theirs, SHAPE[options.get("feature_axes", options.get("axis", -1))]
        graph, variables = nnx.split(layer_class(features, rngs=nnx.Rngs(0), **options))

        def apply(variables, x, **call):
            layer = nnx.merge(graph, variables, copy=True)
            return layer(x, **call), nnx.state(layer, nnx.BatchStat)

        return variables, apply


@pytest.fixture(params=[Linen, Nnx], ids=["linen", "nnx"])
def flax(request):
    return request.param()


def parameters_of(flax, name):
    return set(inspect.signature(getattr(flax.theirs, name).__init__).parameters)


def pair(flax, name, options):
    """Flax's variables and function, and then ours."""
    defaults = {"scale_init": RANDOM, "bias_init": RANDOM, "num_groups": 2}
    defaults |= {"use_running_average": False}
    known = {key: value for key, value in defaults.items() if key in parameters_of(flax, name)}
    return [flax.build(getattr(side, name), known | options) for side in (flax.theirs, flax.ours)]


def results(apply, variables, x):
    """The output, the running statistics, and the gradients."""
    out, pullback, state = jax.vjp(apply, variables, x, has_aux=True)
    return out, state, pullback(normal(seeded("cotangent"), out.shape, out.dtype))


def assert_same(ours, theirs, dtype=np.float32):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    # Flax rounds several times in 16 bits.
    assert_close(ours, theirs, 1e-5 if dtype == np.float32 else 4 * float(jnp.finfo(dtype).eps))


@every_layer
def test_every_option_is_tested(flax, name):
    tested = {key for options in OPTIONS[name] for key in options} | ELSEWHERE
    assert parameters_of(flax, name) - {"self", "parent", "name"} <= tested
    assert parameters_of(flax, name) == set(
        inspect.signature(getattr(flax.ours, name).__init__).parameters
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id="-".join([name, *options, str(i)]))
        for name, each in OPTIONS.items()
        for i, options in enumerate(each)
    ],
)
def test_options(flax, name, options, rng):
    if not set(options) <= parameters_of(flax, name):
        pytest.skip("only the other kind of module has this option")
    (variables, theirs), (own_variables, ours) = pair(flax, name, options)
    chex.assert_trees_all_equal(own_variables, variables)
    x, run = 2 * normal(rng, SHAPE) + 1, jax.jit(results, static_argnums=0)
    dtype = options.get("dtype", options.get("param_dtype", np.float32))
    assert_same(run(ours, variables, x), run(theirs, variables, x), dtype)
    assert "jaxnorms_" in str(run.trace(ours, variables, x).jaxpr)


@every_layer
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32, np.complex64])
def test_inputs_of_other_dtypes(flax, name, dtype, rng):
    if (type(flax), name, dtype) == (Nnx, "BatchNorm", np.complex64):
        pytest.skip("Flax's own layer cannot store a complex mean")
    (variables, theirs), (_, ours) = pair(flax, name, {})
    x = (10 * normal(rng, SHAPE)).astype(dtype)
    assert_same(ours(variables, x)[0], theirs(variables, x)[0])


@every_layer
@pytest.mark.parametrize("shape", [SHAPE, (4, 6, 1, 8)], ids=["whole", "broadcast"])
def test_a_mask(flax, name, shape, rng):
    (variables, theirs), (_, ours) = pair(flax, name, {"epsilon": 0.1})
    x, mask = normal(rng, SHAPE), rng.random(shape) < 0.8
    mask[:, 0] = mask[..., 0] = True
    run = lambda apply: jax.jit(lambda *a: results(lambda *a: apply(*a, mask=mask), *a))
    assert_same(run(ours)(variables, x), run(theirs)(variables, x))


@every_layer
@pytest.mark.parametrize("spread", ["vmap", "shard_map", "in_groups"])
def test_named_axes(flax, name, spread, rng):
    groups = {"axis_index_groups": [[0, 1], [2, 3]]} if spread == "in_groups" else {}
    (variables, theirs), (_, ours) = pair(flax, name, {"axis_name": "data"} | groups)

    def mapped(apply):
        each = jax.vmap(apply, (None, 0), axis_name="data" if spread == "vmap" else None)
        if spread == "vmap":
            return each
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data"), "check_vma": not groups}
        return jax.shard_map(each, mesh=make_mesh(), **specs)

    x = normal(rng, (4, *SHAPE)) + np.arange(4, dtype=np.float32).reshape(4, 1, 1, 1, 1)
    run = jax.jit(results, static_argnums=0)
    assert_same(run(mapped(ours), variables, x), run(mapped(theirs), variables, x))


def test_a_batch_with_a_large_mean(flax):
    options = {"use_scale": False, "use_bias": False, "momentum": 0}
    _, (variables, ours) = pair(flax, "BatchNorm", options)
    out, state = ours(variables, np.float32([[4096], [4096.5], [4097], [4097.5]]).repeat(8, 1))
    assert_values(out[:, 0], [-1.341619, -0.447206, 0.447206, 1.341619])
    assert [v[0] for v in jax.tree.leaves(state)] == [4096.75, 0.3125]


def bare_batch_norm(flax, **options):
    return pair(flax, "BatchNorm", {"use_scale": False, "use_bias": False} | options)[1]


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None].repeat(8, 1)


def with_state(variables, state):
    return (
        variables | state if isinstance(state, dict) else import_nnx().merge_state(variables, state)
    )


def test_a_masked_batch_with_a_large_mean_or_a_nan(flax):
    variables, ours = bare_batch_norm(flax, epsilon=0.0)
    picked = lambda x: ours(variables, x, mask=column(1, 1, 1, 0, dtype=bool))[0][:3, 0]
    assert_close(picked(column(4096, 4096.5, 4097.5, 0)), np.float32([-4, -1, 5]) / 14**0.5)
    assert_close(picked(column(1, 2, 6, np.nan)), np.float32([-2, -1, 3]) / (14 / 3) ** 0.5)
    assert np.isfinite(jax.grad(lambda x: picked(x)[0])(column(1, 2, 6, np.nan))).all()


def test_running_statistics_are_not_narrowed(flax):
    variables, ours = bare_batch_norm(flax, momentum=0, dtype=np.float16, use_running_average=None)
    x = column(-600, -200, 200, 600, dtype=np.float16)
    variables = with_state(variables, ours(variables, x, use_running_average=False)[1])
    out, _ = ours(variables, x, use_running_average=True)
    assert_close(out[:, 0], np.float16([-1.342, -0.447, 0.447, 1.342]))


def test_a_bad_or_empty_channel_keeps_its_running_statistics(flax):
    variables, ours = bare_batch_norm(flax, momentum=0.5)
    x, mask = column(1, 5), np.arange(8) != 2
    x[0, :2] = np.nan, 1e30
    mean, variance = jax.tree.leaves(ours(variables, x, mask=mask)[1])
    assert mean[:4].tolist() == [0, 0, 0, 1.5] and variance[:4].tolist() == [1, 1, 1, 2.5]


UNCOMMON = {
    "vector_epsilon": {"epsilon": np.linspace(0, 0.5, SHAPE[-1], dtype=np.float32)},
    "complex": {"param_dtype": np.complex64, "epsilon": 0.0},
    "index_groups": {"axis_name": "data", "axis_index_groups": [[0, 1], [2, 3]], "epsilon": 0.0},
}


def on_four_devices(apply):
    local = lambda variables, x: jax.tree.map(jnp.atleast_1d, apply(variables, x))
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data"), "check_vma": False}
    return jax.shard_map(local, mesh=make_mesh(), **specs)


@every_layer
@pytest.mark.parametrize("kind", UNCOMMON)
def test_uncommon_options(flax, name, kind, rng):
    """They match Flax where it is right, and keep our range and our running statistics."""
    if (type(flax), name, kind) == (Nnx, "BatchNorm", "complex"):
        pytest.skip("Flax drops the imaginary part of this running mean")
    (variables, theirs), (_, ours) = pair(flax, name, UNCOMMON[kind])
    if kind == "index_groups":
        theirs, ours = map(on_four_devices, (theirs, ours))
    x = normal(rng, SHAPE, np.complex64 if kind == "complex" else np.float32)
    run, ours = jax.jit(results, static_argnums=0), jax.jit(ours)
    assert_close(run(ours, variables, x), run(theirs, variables, x), 1e-5)
    assert_close(ours(variables, 1e25 * x)[0], jax.jit(theirs)(variables, 1e9 * x)[0], 1e-5)
    if name != "RMSNorm":
        coarse = np.round(4 * x)
        assert_close(ours(variables, coarse + 2**20)[0], ours(variables, coarse)[0], 1e-5)
    assert all(np.isfinite(v).all() for v in jax.tree.leaves(ours(variables, x * np.nan)[1]))


@pytest.mark.parametrize("kind", ["vector_epsilon", "complex"])
def test_uncommon_options_in_evaluation(flax, kind, rng):
    options = UNCOMMON[kind] | {"use_running_average": True}
    (variables, theirs), (_, ours) = pair(flax, "BatchNorm", options)
    assert_same(ours(variables, x := normal(rng, SHAPE)), theirs(variables, x))


def test_groups_that_skip_an_axis(flax, rng):
    (variables, skipping), (_, whole) = (
        pair(flax, "GroupNorm", {"reduction_axes": axes})[1] for axes in [(1, 3), (2, 3)]
    )
    x = 1e20 * normal(rng, SHAPE)
    assert_close(
        skipping(variables, x)[0], whole(variables, x.swapaxes(1, 2))[0].swapaxes(1, 2), 1e-5
    )
    with pytest.raises(ValueError, match="must include the final dimension"):
        variables, apply = flax.build(flax.ours.GroupNorm, {"num_groups": 2, "reduction_axes": 1})
        apply(variables, x)


@pytest.mark.parametrize("dtype", [np.int32, jnp.bfloat16])
def test_running_statistics_are_wide_whatever_is_asked(dtype):
    options = {"force_float32_reductions": False, "param_dtype": jnp.bfloat16}
    layer, x = (
        jaxnorms.linen.BatchNorm(False, momentum=0.0, **options),
        jnp.array([[0], [1]], dtype),
    )
    variables = layer.init(jax.random.key(0), x)
    stats = layer.apply(variables, x, mutable="batch_stats")[1]["batch_stats"]
    assert_same(stats, {"mean": np.float32([0.5]), "var": np.float32([0.25])})
    assert variables["batch_stats"]["mean"].dtype == np.float32


def test_a_constant_channel_with_no_epsilon_in_evaluation():
    layer, x = jaxnorms.linen.BatchNorm(momentum=0.0, epsilon=0.0), jnp.full((3, 1), 7.0)
    variables = layer.init(jax.random.key(0), x, False)
    out, stats = layer.apply(variables, x, False, mutable="batch_stats")
    assert not out.any() and not layer.apply(variables | stats, x, True).any()


def test_nested_jvp(flax):
    options = {"use_scale": False, "use_bias": False, "epsilon": 1.0}
    variables, ours = pair(flax, "LayerNorm", options)[1]
    fun = lambda s: ours(variables, jnp.stack([s, -s]))[0] @ np.float32([3, 1])
    derivative = lambda f: lambda s: jax.jvp(f, [s], [1.0])[1]
    assert_close(derivative(derivative(fun))(0.75), np.float32(-1.47456), 1e-5)


def doubled(call, args, kwargs, context):
    return 2 * call(*args, **kwargs) if context.method_name == "__call__" else call(*args, **kwargs)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("way", ["imported", "hook outside", "hook inside"])
def test_linen_hooks_see_each_call_once(way, dtype):
    side, x = jaxnorms.linen if way == "imported" else linen, np.array([[1], [3]], dtype)
    layer = side.BatchNorm(use_running_average=True, epsilon=0.0)
    variables, convert = layer.init(jax.random.key(0), x), jaxnorms.linen.convert

    def hooked(apply):
        return linen.intercept_methods(doubled)(apply)

    apply = hooked(convert(layer.apply)) if way == "hook outside" else convert(hooked(layer.apply))
    out, found = apply(variables, x, capture_intermediates=True)
    assert out.tolist() == [[2], [6]] and len(found["intermediates"]["__call__"]) == 1


@pytest.mark.parametrize(
    "lift", [lambda layer: layer, linen.remat, linen.jit], ids=["", "remat", "jit"]
)
def test_linen_convert(lift, caplog):
    class Own(linen.RMSNorm):
        pass

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return lift(linen.LayerNorm)(name="norm")(x), Own()(x)

    x, model = np.float32([29999, 30001]), Model()
    variables, apply = model.init(jax.random.key(0), x), jax.jit(model.apply)
    chex.assert_trees_all_equal(jaxnorms.linen.convert(model.init)(jax.random.key(0), x), variables)
    before = apply(variables, x)
    with caplog.at_level("INFO", "jaxnorms"):
        assert_close(jaxnorms.linen.convert(apply)(variables, x)[0], np.float32([-1, 1]), 1e-5)
    assert "exchanged 1 layers: norm (LayerNorm)" in caplog.text
    assert "left Own_0 (Own): it is a subclass" in caplog.text
    assert abs(before[0][0]) != pytest.approx(1, 0.1)
    chex.assert_trees_all_equal(apply(variables, x), before)


def test_convert_leaves_a_layer_that_computes_something_else(rng, caplog):
    nnx = import_nnx()
    layer, x = nnx.GroupNorm(8, 2, reduction_axes=-1, rngs=nnx.Rngs(0)), normal(rng, (2, 5, 8))
    with caplog.at_level("INFO", "jaxnorms"):
        converted = jaxnorms.nnx.convert({"odd": layer, "plain": nnx.RMSNorm(8, rngs=nnx.Rngs(0))})
    chex.assert_trees_all_equal(converted["odd"](x), layer(x))
    assert "exchanged 1 layers: plain (RMSNorm)" in caplog.text
    assert "left odd (GroupNorm): with these `reduction_axes`" in caplog.text


@pytest.mark.parametrize("to", ["nnx", "linen", "equinox"])
@pytest.mark.parametrize("of", ["nnx", "linen", "equinox"])
def test_a_model_of_another_framework(of, to):
    nnx = import_nnx() if "nnx" in (of, to) else None
    make = {"nnx": lambda: nnx.LayerNorm(2, rngs=nnx.Rngs(0)), "linen": linen.LayerNorm}
    model = make.get(of, lambda: eqx.nn.LayerNorm(2))()
    if of == to != "linen":
        assert type(getattr(jaxnorms, to).convert([model])[0]) is getattr(jaxnorms, to).LayerNorm
    else:
        with pytest.raises(TypeError, match=rf"{to}.convert: .* Use jaxnorms.{of}.convert\(model"):
            getattr(jaxnorms, to).convert(model)


def test_a_linen_model_trains_and_restores_with_either_import(rng):
    class Model(linen.Module):
        layers: object

        @linen.compact
        def __call__(self, x, training):
            x = self.layers.BatchNorm(momentum=0.5)(x, use_running_average=not training)
            x = self.layers.InstanceNorm()(x) * self.layers.GroupNorm(2)(x)
            return self.layers.LayerNorm()(x) + self.layers.RMSNorm()(x)

    x, models, saved = normal(rng, SHAPE) + 2, [Model(linen), Model(jaxnorms.linen)], []
    for model in models:
        variables = model.init(jax.random.key(0), x, True)
        for step in range(3):
            variables |= model.apply(variables, x * step, True, mutable="batch_stats")[1]
        saved.append(serialization.to_bytes(variables))
    outputs = [
        model.apply(serialization.from_bytes(variables, checkpoint), x, False)
        for model, checkpoint in zip(models, saved[::-1], strict=True)
    ]
    assert_same(*outputs)


def test_a_converted_model_trains_and_restores_with_either_import(rng, tmp_path):
    nnx = import_nnx()

    class Own(nnx.LayerNorm):
        pass

    def make(seed):
        options = {"rngs": nnx.Rngs(seed), "scale_init": RANDOM}
        shared = nnx.RMSNorm(8, **options)
        inner = nnx.Sequential(nnx.GroupNorm(8, 2, **options), nnx.InstanceNorm(8, **options))
        ends = nnx.BatchNorm(8, momentum=0.5, **options), nnx.LayerNorm(8, **options)
        return nnx.Sequential(ends[0], shared, inner, shared, ends[1], Own(8, **options))

    theirs, x = make(0), normal(rng, SHAPE) + 2
    ours = jaxnorms.nnx.convert(theirs)
    kinds = lambda model: [type(m) for _, m in nnx.iter_modules(model) if hasattr(m, "epsilon")]
    assert {*kinds(ours)} == {Own, *(getattr(jaxnorms.nnx, name) for name in OPTIONS)}
    assert {*kinds(theirs)} == {Own, *(getattr(nnx, name) for name in OPTIONS)}
    assert ours.layers[1] is ours.layers[3]
    for step in range(1, 3):
        assert_same(*(nnx.jit(lambda m, x: m(x))(model, x * step) for model in (ours, theirs)))
    assert_same(nnx.state(ours), nnx.state(theirs))

    for i, (model, blank) in enumerate([(theirs, jaxnorms.nnx.convert(make(1))), (ours, make(1))]):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / str(i), nnx.state(model))
            nnx.update(blank, checkpointer.restore(tmp_path / str(i), nnx.state(blank)))
        model.eval(), blank.eval()
        assert_same(blank(x), model(x))


def test_the_classes_pickle_by_their_public_names(flax):
    assert flax.ours.__name__.encode() in pickle.dumps(flax.ours.LayerNorm)


def test_a_missing_framework_names_its_extra():
    printed = run_python("""
import importlib, sys, jaxnorms
assert not {"flax", "equinox"} & set(sys.modules)
sys.modules.update(flax=None, equinox=None)
for name in ("nnx", "linen", "equinox"):
    try:
        importlib.import_module(f"jaxnorms.{name}")
    except ImportError as error:
        print(str(error).split()[-1])
""")
    assert printed.split() == ["jaxnorms[flax].", "jaxnorms[flax].", "jaxnorms[equinox]."]
