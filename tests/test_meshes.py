"""On a mesh, each op, module and optimizer works wherever its plain form does, and is placed alike.

Each operand is drawn apart: split along any axes, replicated, made outside the mesh, or by NumPy.
`JAXNORMS_TEST_ALL=1` draws more.
"""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import mesh_steps
import numpy as np
import optax
import pytest
from cards import collective_bytes, collectives
from flax import linen
from helpers import TEST_ALL, assert_close, make_mesh, normal, run_python, seeded
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from ops_table import OPS, Op

import jaxnorms.linen
from jaxnorms import optim

pytestmark = pytest.mark.usefixtures("default_promotion", "beyond_tiny", "on_cpu")

ROWS, COLUMNS = 64, 32
IMAGES, CHANNELS = (16, 12, 8), (8,)


def module(name, masked=False, **options):
    def call(side, x, scale, bias, *others):
        variables = {"params": {"scale": scale, "bias": bias}}
        if name == "BatchNorm":
            variables["batch_stats"] = dict(zip(("mean", "var"), others[-2:], strict=True))
        mask = others[0] > -1 if masked else None
        layer = getattr(side, name)(**options)
        return jax.tree.leaves(layer.apply(variables, x, mask=mask, mutable="batch_stats"))

    shapes = (
        IMAGES,
        CHANNELS,
        CHANNELS,
        *[IMAGES] * masked,
        *[CHANNELS] * 2 * (name == "BatchNorm"),
    )
    ours = lambda m, *xs: call(m.linen, *xs)
    return Op(f"{'masked_' * masked}{name}", ours, lambda *xs: call(linen, *xs), shapes)


def optimizer(name, ours, plain):
    def step(rule, *xs):
        params, grads = list(xs[:4]), list(xs[4:])
        return optax.apply_updates(params, rule.update(grads, rule.init(params), params)[0])

    shapes = ((COLUMNS,),) * 3 + ((ROWS, COLUMNS),)
    return Op(name, lambda _, *xs: step(ours, *xs), lambda *xs: step(plain, *xs), shapes * 2)


def _rowwise(grads, _):
    size = lambda g: jnp.sqrt(jnp.mean(g * g, range(1, g.ndim), keepdims=True) + 1)
    return [-0.1 * g / size(g) for g in grads]


MOMENTUM, CLIP = optax.sgd(0.1, 0.9), optax.clip_by_global_norm(1.0)
LAYERS = {"LayerNorm": {}, "RMSNorm": {}, "InstanceNorm": {}, "GroupNorm": {"num_groups": 4}}
LAYERS["BatchNorm"] = {"use_running_average": False}
SUBJECTS = [
    *(op.resized(ROWS, COLUMNS) for op in OPS),
    Op(
        "mean_with_weights",
        lambda m, x, w: m.reduce_mean(x, 1, weights=w * w),
        lambda x, w: (x * w * w).sum(1) / (w * w).sum(1),
        ((ROWS, COLUMNS),) * 2,
    ),
    *(module(name, masked, **LAYERS[name]) for name in LAYERS for masked in (False, True)),
    optimizer("optim_clip", optim.clip_by_global_norm(1.0), CLIP),
    optimizer("guard", optim.guard(MOMENTUM, 1.0), optax.chain(CLIP, MOMENTUM)),
    optimizer("lazy", optim.lazy(MOMENTUM), MOMENTUM),
    optimizer("rowwise", optim.rowwise_adagrad(0.1, initial=1, eps=0), optax.stateless(_rowwise)),
    optimizer("rounding", optim.stochastic_rounding(0), optax.identity()),
]
MESHES = list(itertools.product([AxisType.Auto, AxisType.Explicit], [(4,), (2, 2)]))


def loss_of(fun):
    return lambda *xs: sum(jnp.log1p((x + 1) ** 2).sum() for x in jax.tree.leaves(fun(*xs)))


MODES = {
    "value": lambda fun: fun,
    "gradient": lambda fun: lambda *xs: jax.grad(loss_of(fun), range(len(xs)))(*xs),
    "tangent": lambda fun: lambda *xs: jax.jvp(fun, xs, tuple(x * x for x in xs)),
}


SEARCHES = "nearest|similar"
SUMS_PLAINLY = "l1_norm|squared_l2|max_norm|lazy|rounding|rowwise"


def limit(op, plain):
    """The bytes that an op's collectives may move, where those of its plain form move `plain`."""
    sizes = [4 * math.prod(shape) for shape in op.shapes]
    if re.match(SUMS_PLAINLY, op.name):
        return plain
    # To keep its range, a sum goes at three scales, and a centred one has a pivot too.
    allowed = 4 * plain + 32
    if re.search(f"pairwise|{SEARCHES}|selected_rows|bag", op.name):
        # These take whole points, rows or bags, which they gather for each pass and metric.
        return allowed + 12 * sum(sizes)
    # Split weights are gathered, and so may a mask be. A mean joins its sums after its first axis.
    vectors = sum(size for size in sizes if size <= 4 * ROWS)
    return allowed + 4 * vectors + 8 * ROWS + max(sizes) // 2 * ("masked" in op.name)


# These draws give the right values, and move more than their limit.
OVER_THE_LIMIT = {
    ("masked_LayerNorm", "gradient", 2): "XLA splits the rows, and gathers them three more times",
    ("rowwise", "gradient", 3): "XLA gathers one more vector",
}


def drawn_spec(rng, shape, mesh):
    """Each mesh axis splits one axis of the array, or none."""
    spec = [()] * len(shape)
    for name, axis in zip(mesh.axis_names, rng.integers(len(shape) + 1, size=2), strict=False):
        if axis < len(shape) and shape[axis] % mesh.size == 0:
            spec[axis] += (name,)
    return P(*(names or None for names in spec))


def placed(rng, args, mesh):
    """Arrays of one shape are often split alike, or few would fit on an Explicit mesh."""
    specs = {x.shape: drawn_spec(rng, x.shape, mesh) for x in args}
    on_mesh = lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec))
    ways = [
        lambda x: on_mesh(x, specs[x.shape]),
        lambda x: on_mesh(x, drawn_spec(rng, x.shape, mesh)),
        lambda x: on_mesh(x, P()),
        jnp.asarray,
        np.asarray,
    ]
    chances = lambda x: [0.6, 0.1, 0.1, 0.1, 0.1] if x.ndim > 1 else [0.15, 0.15, 0.3, 0.2, 0.2]
    return [ways[rng.choice(len(ways), p=chances(x))](np.asarray(x)) for x in args]


def draws():
    for (i, op), (j, mode) in itertools.product(enumerate(SUBJECTS), enumerate(MODES)):
        if (op.name, mode) == ("clip_gradient", "tangent"):  # Its plain form has no tangent.
            continue
        for seed in range(8) if TEST_ALL else [i + j]:
            kind, shape = MESHES[seed % 4]
            name = f"{op.name}-{mode}-{kind.name}-{len(shape)}-{seed}"
            yield pytest.param(op, mode, kind, shape, seed, id=name)


@pytest.mark.parametrize(("op", "mode", "kind", "shape", "seed"), list(draws()))
def test_as_the_plain_form(op, mode, kind, shape, seed, request):
    rng, mesh = seeded(op.name, mode, seed), make_mesh(shape, ("data", "model")[: len(shape)], kind)
    for _ in range(20):
        args = placed(rng, op.args(), mesh)
        # A step needs each gradient where its argument is, which JAX's own need not be.
        homes = tuple(
            jax.NamedSharding(mesh, getattr(getattr(x, "sharding", x), "spec", P())) for x in args
        )
        options = {"out_shardings": homes} if mode == "gradient" else {}
        ours, plain = (jax.jit(MODES[mode](fun), **options) for fun in (op, op.plain))
        try:
            with jax.set_mesh(mesh):
                theirs = plain.lower(*args).compile()
            break
        except Exception:  # JAX raises many kinds for shardings that do not fit.
            continue
    else:
        pytest.skip("the plain form takes none of these shardings")
    with jax.set_mesh(mesh):
        program = ours.lower(*args).compile()
        found, right = (jax.tree.leaves(run(*args)) for run in (program, theirs))
    assert_close(found, right, 1e-4)
    if (op.name, mode, seed) in OVER_THE_LIMIT:
        request.applymarker(pytest.mark.xfail(reason=OVER_THE_LIMIT[op.name, mode, seed]))
    assert collective_bytes(program.as_text()) <= limit(op, collective_bytes(theirs.as_text()))
    # On an Auto mesh, XLA may place a tangent as it likes, and a search splits its own work.
    if kind == AxisType.Explicit or not (mode == "tangent" or re.search(SEARCHES, op.name)):
        for x, y in zip(found, right, strict=True):
            assert x.sharding.is_equivalent_to(y.sharding, x.ndim), (x.sharding, y.sharding)


def compiled_on(mesh, fun, args, specs):
    args = [
        jax.device_put(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(args, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        program = jax.jit(fun).lower(*args).compile()
        return program.as_text(), program(*args)


every_kind = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
IDS = np.arange(16 * 40).reshape(16, 40) * 7 % 9 - 1
# An op of a batch and a shared operand, the latter's shape, and the collectives of its VJP.
BY_ROWS = {
    "layer_norm": (lambda x, w: jaxnorms.layer_norm(x, w, w), (32,), 1),
    "rms_norm": (jaxnorms.rms_norm, (32,), 1),
    "group_norm": (lambda x, w: jaxnorms.group_norm(x, 4, w, w), (32,), 1),
    "batch_norm": (lambda x, w: jaxnorms.batch_norm(x, w, w)[0], (32,), 3),
    "clip_by_norm": (lambda x, w: jaxnorms.clip_by_norm(x, 1.0, -1), (), 0),
    "l2_normalize": (lambda x, w: jaxnorms.l2_normalize(x), (), 0),
    "l2_distance": (lambda x, y: jaxnorms.l2_distance(x, y, -1), (32,), 1),
    "pairwise_distance": (lambda x, y: jaxnorms.pairwise_distance(x[:, 0], y), (40, 32), 1),
    "embedding_bag": (
        lambda x, t: jaxnorms.embedding_bag(t, IDS + (x[..., 0] > 9), x[..., 0]),
        (8, 32),
        1,
    ),
}


@every_kind
@pytest.mark.parametrize("size", [1, 1e25])
@pytest.mark.parametrize("name", BY_ROWS)
def test_our_loops_run_on_each_device(name, size, kind, native_only, rng):
    op, shape, most = BY_ROWS[name]
    args = np.float32(size) * (normal(rng, (16, 40, 32)) + 3), normal(rng, shape)

    def both(*args):
        out, pullback = jax.vjp(op, *args)
        return out, pullback(jnp.cos(jnp.minimum(abs(out), 1)))

    text, found = compiled_on(make_mesh(kind=kind), both, args, [P("data"), P()])
    assert_close(found, jax.jit(both)(*args), 2e-5)
    assert 'custom_call_target="jaxnorms' in text
    assert collectives(text).keys() <= {"all-reduce"}
    assert collectives(text).total() <= most


@every_kind
@pytest.mark.parametrize("offset", [0, 3e4, 1e30])
def test_the_statistics_of_a_split_batch_keep_their_range(offset, kind, rng):
    spreads = np.array([1, 1e-30, 1e9, 0] * 8) * (1 + offset / 1e4)
    x = np.float32(offset * (spreads >= 1) + normal(rng, (16, 40, 32)) * spreads)
    x[:4, :, 4] += 100 * spreads[4]  # The first shard is unlike the others.
    layer = lambda x: jaxnorms.batch_norm(x, eps=0)[0]
    centred = np.float64(x) - np.float64(x).mean((0, 1))
    right = centred / np.maximum(centred.std((0, 1)), 1e-300)
    assert_close(compiled_on(make_mesh(kind=kind), layer, [x], [P("data")])[1], right, 1e-5)


@every_kind
def test_a_tree_is_clipped_with_one_collective(kind, rng):
    tree = [1e20 * normal(rng, shape) for shape in [(64,), (64,), (64,), (64, 128), (6,)]]
    specs = [P("data"), P("model"), P(("model", "data")), P("data", "model"), P()]
    clip = lambda *tree: jaxnorms.clip_by_global_norm(tree, 1.0)
    text, found = compiled_on(make_mesh((2, 2), ("data", "model"), kind), clip, tree, specs)
    assert_close(found, clip(*tree))
    assert collectives(text) == {"all-reduce": 1} and collective_bytes(text) == 12


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("plan", mesh_steps.PLANS)
def test_a_whole_step(plan, kind, rng):
    mesh, sizes = make_mesh((2, 2), ("data", "model"), kind), mesh_steps.SMALL
    steps = [mesh_steps.Step(side, sizes, plan) for side in (mesh_steps.OURS, mesh_steps.PLAIN)]
    ours, plain = (step.compiled(mesh) for step in steps)
    assert not mesh_steps.shortfalls(ours, plain)
    params = jax.tree.map(lambda x: normal(rng, x.shape) / 4, steps[0].types()[0])
    args = (
        params,
        steps[0].optimizer.init(params),
        np.int32(rng.integers(9, size=steps[0].types()[2].shape)),
    )
    on_one_device = jax.jit(steps[0])(*args)
    with jax.set_mesh(mesh):
        assert_close(
            ours(*jax.device_put(args, jax.tree.map(lambda x: x.sharding, steps[0].types(mesh)))),
            on_one_device,
            1e-4,
        )


def test_groups_that_straddle_devices(rng):
    """XLA then splits the groups by a part of a mesh axis, which no spec describes."""
    x, layer = normal(rng, (2, 300, 16)), lambda x: jaxnorms.group_norm(x, 2)
    assert_close(compiled_on(make_mesh(), layer, [x], [P(None, None, "data")])[1], layer(x), 1e-5)


def test_a_mesh_with_no_devices_or_with_shuffled_ones(rng):
    x, fun = normal(rng, (64, 32)), jax.jit(lambda x: jaxnorms.rms_norm(x) / jaxnorms.l2_norm(x))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[2, 0, 3, 1]], "data")
    split = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    assert "CustomSPMDPartitioning" in fun.lower(split).as_text()
    assert_close(fun(split), fun(x))
    abstract = jax.NamedSharding(mesh.abstract_mesh, P("data"))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=abstract)
    fun.trace(shape).lower(lowering_platforms=("cpu",))
    assert_close(jax.export.export(fun, platforms=["cpu"])(shape).call(split), fun(x))


def test_a_persistent_cache_still_finds_a_program(tmp_path):
    program = f"""
import jax, jaxnorms, numpy as np
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
x = jax.device_put(np.ones((64, 512), np.float32), jax.NamedSharding(mesh, jax.P("data")))
jax.jit(lambda x: jaxnorms.rms_norm(x) / jaxnorms.l2_norm(x))(x)
"""
    counts = [(run_python(program), len([*tmp_path.iterdir()]))[1] for _ in range(2)]
    assert counts[0] == counts[1] > 0


def test_the_gradient_of_a_sum_of_split_and_replicated_examples(rng):
    args = normal(rng, (8, 3)), normal(rng, (8, 5))
    gradient = jax.grad(loss_of(lambda *xs: jaxnorms.clipped_sum(xs, 1.0)), (0, 1))
    found = compiled_on(make_mesh(kind=AxisType.Explicit), gradient, args, [P("data"), P()])[1]
    assert_close(found, gradient(*args), 1e-5)
