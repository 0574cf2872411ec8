"""Each route, forced on small arrays at the edges of vectors, and the choice among them."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force, untried_routes
from formulas import matmul_distances
from helpers import assert_close, isas, make_mesh, normal, slow_if, wide
from jax.sharding import PartitionSpec as P
from ops_table import OPS, N, Op, scalar

import jaxnorms as jn
from jaxnorms._core import kernel as primitive
from jaxnorms._core import older_jax
from jaxnorms._core.routes import Backend

_counted = lambda x: (1000 * jax.lax.stop_gradient(x)).astype(np.float32).astype(np.int32)
_of_bags = lambda bag: lambda x: jnp.sin(bag(x, np.array([[5, -1, 2], [2, 2, 0]]))).sum()
_standardised = lambda x: jax.nn.standardize(x, epsilon=0.1, algorithm="stable")
MORE = [
    Op(
        "integer_mean",
        lambda m, x: x[:, 0] + m.reduce_mean(_counted(x), 1).astype(x.dtype),
        lambda x: (
            x[:, 0] + jnp.trunc(_counted(x).sum(1).astype(x.dtype) / x.shape[1] * (1 + 1e-12))
        ),
        ((N, 3),),
    ),
    Op(
        "tangent_of_a_layer",
        lambda m, x, s: jax.jvp(lambda x: m.layer_norm(x, s, eps=0.1), [x], [x * x])[1],
        lambda x, s: jax.jvp(lambda x: _standardised(x) * s[None], [x], [x * x])[1],
        ((N, 3), (3,)),
    ),
    Op("mean_of_rows", lambda m, x: m.reduce_mean(x, 1), lambda x: x.mean(1), ((N, 3),)),
    Op(
        "groups_of_no_pixels",
        lambda m, x, s: m.group_norm(jnp.tile(x, (1, 2)), 2, jnp.append(s, 2 * s), eps=0.1),
        lambda x, s: jnp.hstack([_standardised(x) * s[None] * k for k in (1, 2)]),
        ((N, 3), (3,)),
    ),
    Op(
        "cubic_norm",
        lambda m, x: m.lp_norm(x, 3, 1),
        lambda x: (abs(x) ** 3).sum(1) ** (1 / 3),
        ((N, 3),),
    ),
    Op(
        "mean_with_full_weights",
        lambda m, x, w: m.reduce_mean(x, 1, weights=1 + w * w),
        lambda x, w: jnp.average(x, 1, 1 + w * w),
        ((N, 3), (N, 3)),
    ),
    Op(
        "reductions_of_a_transpose",
        lambda m, x: (
            m.l1_norm(x.T, 0)
            + m.l2_norm(x.T, 0)
            + m.lp_norm(x.T, 3, 0)
            + m.reduce_mean(x.T, 0)
            + m.reduce_mean(x.T, 0, weights=np.ones(x.shape[1], np.float32))
        ),
        lambda x: (
            abs(x).sum(1) + (x**2).sum(1) ** 0.5 + (abs(x) ** 3).sum(1) ** (1 / 3) + 2 * x.mean(1)
        ),
        ((N, 3),),
    ),
    Op(
        "sparse_bags",
        lambda m, x: jn.sparse_grad(_of_bags(m.embedding_bag), True, max_rows=4)(x).to_dense(),
        jax.grad(_of_bags(lambda x, ids: jn.embedding_lookup(x, ids).sum(1))),
        ((N, 3),),
    ),
]


def results(fun, args, batch):
    both = lambda *xs: (fun(*xs), jax.grad(scalar(fun), range(len(xs)))(*xs))
    return both(*args), jax.vmap(both, (0, *[None] * (len(args) - 1)))(batch, *args[1:])


def arguments(op):
    args = [np.asarray(x) / (4 if x.ndim else 1) for x in op.args()]
    return args, np.asarray(op.args(1, (2,))[0]) / 4


# These lie just past a vector's end and just before it. The second has rows to spell out.
SHAPES = [(17, 33), (9, 7)]


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        pytest.param(op, shape, marks=slow_if(i % 2 != j), id=f"{op.name}-{shape[1]}")
        for i, op in enumerate(OPS + MORE)
        for j, shape in enumerate(SHAPES)
    ],
)
def test_every_route_that_an_op_can_take(op, shape, pytestconfig, monkeypatch):
    op = op.resized(*shape)
    args = arguments(op)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.tree.map(np.float64, args)
        right = jax.device_get(jax.jit(lambda *args: results(op.plain, *args))(*exact))
    lower = lambda: jax.jit(lambda *args: results(op, *args)).lower(*args)
    for lowered, routes in untried_routes(lower, monkeypatch):
        wanted = [backend for backend in ("triton", "native") if pytestconfig.getoption(backend)]
        if not all(any(backend in name for _, name in routes) for backend in wanted):
            continue  # A run without that option has these.
        print(sorted(routes))
        program = lowered.compile()
        for _ in isas() if any("native" in name for _, name in routes) else [None]:
            # The loss's derivative is a cosine, so its error is that of results up to 300.
            assert_close(program(*args), right, 1e-4)


@pytest.mark.slow
def test_some_op_can_take_each_route(backend, monkeypatch):
    own = {"native": {Backend.NATIVE}, "triton": {Backend.TRITON}, "xla": set()}[backend]
    own |= {Backend.XLA} if backend == "triton" else {Backend.XLA, Backend.CPU}
    if jax.default_backend() != "cpu":
        own -= {Backend.CPU}
    kernels = [x for x in gc.get_objects() if type(x) is primitive.Kernel]
    defined = {(k.name, route.name) for k in kernels for route in k.routes if route.backend in own}
    # Only `clipped_grad` has this one, which tests/privacy/test_at_scale.py runs in steps.
    tried = {("few_at_a_time", "in_steps")}
    for op, shape in itertools.product(OPS + MORE, SHAPES):
        op = op.resized(*shape)
        lower = lambda op=op: jax.jit(lambda *args: results(op, *args)).lower(*arguments(op))
        list(untried_routes(lower, monkeypatch, tried))
    assert defined <= tried


def temporaries(fun, *shapes, dtype=np.float32):
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


BIG, POINTS, CODES, TABLE = (3000, 2100), (4096, 64), (1024, 64), (100_000, 64)
_norm = lambda x, axis=None: jnp.sqrt(jnp.sum(x * x, axis))
_least = lambda x, codes: jax.vmap(jn.nearest, (0, None))(x, codes)[1].sum()
_pairwise = lambda point, y: jn.pairwise_squared_l2_distance(point[None], y)
_BAGS = np.arange(200).reshape(20, 10) * 7
_bags = lambda table: table[_BAGS].sum(1)
CORNERS = {
    "difference": (lambda a, b: jn.l2_norm(a - b), lambda a, b: _norm(a - b), BIG, BIG),
    "ravel": (lambda a, b: jn.l1_norm((a - b).ravel()), lambda a, b: abs(a - b).sum(), BIG, BIG),
    "log1p": (lambda a: jn.l1_norm(jnp.log1p(a)), lambda a: abs(jnp.log1p(a)).sum(), BIG),
    "helper": (lambda a, b: jax.jit(jn.l2_norm)(a - b), lambda a, b: _norm(a - b), BIG, BIG),
    "helper_mean": (
        lambda a, b: jax.jit(jn.reduce_mean)(a - b),
        lambda a, b: (a - b).mean(),
        BIG,
        BIG,
    ),
    "helper_cubes": (
        lambda a, b: jax.jit(lambda x: jn.lp_norm(x, 3, 1))(a - b),
        lambda a, b: (abs(a - b) ** 3).sum(1),
        BIG,
        BIG,
    ),
    "computed_weights": (
        lambda a, b: jn.reduce_mean(a, 1, weights=abs(b)),
        lambda a, b: (a * abs(b)).sum(1),
        (3000, 3000),
        (3000, 3000),
    ),
    "transpose": (lambda a: jn.l2_norm(a.T, 1), lambda a: _norm(a, 0), BIG),
    "outer": (
        lambda x, y: jn.l2_norm(x[:, None] - y[None], -1),
        lambda x, y: _norm(x[:, None] - y[None], -1),
        POINTS,
        CODES,
    ),
    "cast_table": (lambda a: jn.embedding_bag(a.astype(jnp.bfloat16), _BAGS), _bags, TABLE),
    "helper_table": (lambda a: jax.jit(jn.embedding_bag)(a.T, _BAGS), _bags, TABLE[::-1]),
    "bag_weights": (
        jax.grad(lambda w, a: jn.embedding_bag(2 * a, _BAGS, weights=w).sum()),
        lambda w, a: _bags(a),
        _BAGS.shape,
        TABLE,
    ),
    "shared_codes": (jax.grad(_least, (0, 1)), lambda x, y: x, POINTS, CODES),
    "shared_gradient": (
        jax.grad(lambda x, y: jnp.sin(jax.vmap(_pairwise, (0, None))(x, y)).sum(), (0, 1)),
        jax.grad(lambda x, y: jnp.sin(jnp.sin(x @ y.T)).sum(), (0, 1)),
        POINTS,
        CODES,
    ),
    "few_centres": (
        jax.grad(lambda x, y: jnp.sin(jn.pairwise_squared_l2_distance(x, y)).sum(), 1),
        jax.grad(lambda x, y: jnp.sin(matmul_distances(x, y)).sum(), 1),
        (40_000, 128),
        (5, 128),
    ),
    "shared_points": (
        jax.vmap(_pairwise, (0, None)),
        lambda x, y: x,
        POINTS,
        CODES,
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_an_operand_is_not_written_out(name, backend, on_cpu, fused, request):
    ours, plain, *shapes = CORNERS[name]
    if name == "transpose" and backend != "native":
        pytest.skip("XLA copies a transpose before it sums")
    if name == "few_centres" and backend == "xla" and older_jax.FUSES_ACROSS_BARRIERS:
        reason = "fully optimised, the branch that stores the transposed points copies them again"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=False))
    # A few arrays the size of the result are allowed for, such as a norm's root and scale.
    result = jax.eval_shape(ours, *(np.empty(shape, np.float32) for shape in shapes))
    allowed = 1e6 + 5 * sum(4 * x.size for x in jax.tree.leaves(result))
    if backend == "xla" and "shared" in name:  # its search and its loops hold the distances
        allowed += 4 * POINTS[0] * CODES[0]
    assert temporaries(ours, *shapes) <= temporaries(plain, *shapes) + allowed


@pytest.mark.parametrize("axes", [(), (0,), (2,), (3, 1), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("order", [(3, 2, 1, 0), (1, 2, 3, 0), (2, 0, 3, 1)], ids=str)
def test_reductions_of_a_transpose_in_any_order(order, axes, rng):
    stored = normal(rng, (7, 8, 9, 17)) * np.float32(1e25)
    x = wide(stored).transpose(order)
    y = normal(rng, (1, 1, 1, x.shape[3])) * np.float32(1e25)
    mask = y > 0

    @jax.jit
    def ours(stored, y):
        x = stored.transpose(order)
        norms = [jn.lp_norm(x, p, axes) for p in (1, 2, 3, np.inf)]
        means = [jn.reduce_mean(x, axes, weights=w) for w in (None, 1 + mask.astype(np.float32))]
        return norms, means, jn.l2_distance(x, y, axes), jn.global_norm([x, y])

    norm = lambda v, p=2: np.sum(abs(v) ** p, axes) ** (1 / p)
    norms = [norm(x, 1), norm(x), norm(x, 3), abs(x).max(axes)]
    weights = np.broadcast_to(1.0 + mask, x.shape)
    means = [x.mean(axes), np.sum(x * weights, axes) / weights.sum(axes)]
    whole = np.hypot(np.linalg.norm(x), np.linalg.norm(wide(y)))
    assert_close(ours(stored, y), (norms, means, norm(x - y), whole), 1e-5)


def test_a_route_does_not_depend_on_earlier_calls(backend, rng):
    mesh, x = make_mesh((2,)), normal(rng, (32, 600))
    total = lambda x: jn.clipped_sum(x, 1.0)[0]
    local = jax.shard_map(total, mesh=mesh, in_specs=P(), out_specs=P())
    for first, second in [(local, total), (total, local)]:
        program = jax.jit(lambda x, a=first, b=second: (a(x), b(x)))
        text = program.lower(jax.device_put(x, jax.NamedSharding(mesh, P()))).as_text()
        assert text.count("@jaxnorms_clipped_sum") == (backend == "native")


def test_equal_calls_give_the_same_bits(rng):
    arrays = [normal(rng, size) for size in (130, 70_000, 300_000)]
    each = lambda xs: [(jn.l1_norm(x), jn.clip_by_norm(x, 1.0), jn.l2_norm(x + 1)) for x in xs]
    first, second = jax.jit(lambda xs, ys: (each(xs), each(ys)))(arrays, arrays)
    assert_close(first, second, 0)


def test_an_operand_is_made_again_from_calls_and_loops(rng):
    x = normal(rng, (400, 400))

    def run(x, size):
        first, second = jax.jit(lambda x: (jax.nn.relu(x) * size, x @ x))(x)
        carried = jax.lax.fori_loop(0, 2, lambda _, v: jnp.where(v > 0, v, -v), x)
        chain = x
        for _ in range(100):
            chain = jnp.maximum(chain, -chain)
        return [jn.l2_norm(v) for v in (first, second * size, carried * size, chain * size)]

    wide = x.astype(float)
    for size in (1, 1e25, 1e-25):
        right = [size * np.linalg.norm(v) for v in (np.maximum(wide, 0), wide @ wide, wide, wide)]
        assert_close(jax.jit(run)(x, np.float32(size)), right)


@pytest.mark.parametrize("route", ["float64", "checked", "one_read"])
def test_weighted_means_of_elements_and_weights_of_any_size(route, on_cpu, monkeypatch, rng):
    force(monkeypatch, "weighted_mean", route)

    def draw(shape=(5000, 5)):
        spread = rng.integers(3, size=shape) * rng.choice([0, 1, 30, -100], (shape[0], 1))
        exponents = rng.integers(-126, 127, (shape[0], 1)) + spread
        return np.float32(rng.uniform(1, 2, shape) * 2.0 ** np.clip(exponents, -125, 126))

    x, weights = draw(), draw()
    weights[::2, 0] = 0
    found, pullback = jax.vjp(jax.jit(lambda x: jn.reduce_mean(x, 1, weights=weights)), x)
    shares = wide(weights) / wide(weights).sum(1, keepdims=True)
    np.testing.assert_allclose(found, np.sum(x * shares, 1), rtol=2e-6)
    assert_close(pullback(jnp.ones_like(found)), shares)


@pytest.mark.parametrize("unit", [False, True], ids=["clip_by_norm", "l2_normalize"])
@pytest.mark.parametrize("threshold", [0, -0.0, 1e-30, 1, 1e30, np.inf])
def test_short_slices_of_any_size(unit, threshold, rng):
    x, dout = normal(rng, (2, 2000, 3))
    x *= np.float32(10.0 ** rng.integers(-30, 37, (2000, 1)))
    x[0], x[1, 0], x[2, 1], x[3, 2], dout[1:3] = 0, np.nan, np.inf, np.nan, 0

    @jax.jit
    def both(x, threshold):
        fun = lambda x, t: jn.l2_normalize(x, eps=t) if unit else jn.clip_by_norm(x, t, 1)
        out, pullback = jax.vjp(fun, x, threshold)
        return out, pullback(dout)[0]

    out, dx = map(wide, both(x, np.float32(threshold)))
    assert not out[0].any() and not dx[1:3].any() and np.isnan(out[3]).all()
    slope_at_zero = 1 if not unit else 1 / threshold if threshold else 0
    np.testing.assert_allclose(dx[0], dout[0] * slope_at_zero, rtol=1e-6)

    x, dout, out, dx = (wide(v)[4:] for v in (x, dout, out, dx))
    norm = np.linalg.norm(x, axis=1, keepdims=True)
    factor = 1 / np.maximum(norm, threshold) if unit else np.minimum(1, threshold / norm)
    along = (norm > threshold) * x * np.sum(x * dout, 1, keepdims=True) / norm**2
    np.testing.assert_allclose(out, x * factor, rtol=2e-6, atol=2e-38)
    assert np.all(abs(dx - (dout - along) * factor) <= 1e-5 * factor + 2e-38)
