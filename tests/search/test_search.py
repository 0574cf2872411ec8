"""`pairwise_distance` and `k_nearest`, against SciPy and scikit-learn in float64."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    FLOATS,
    accelerator_form,
    assert_close,
    assert_values,
    isas,
    make_mesh,
    normal,
    search_memory,
    wide,
)
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from scipy.spatial.distance import cdist
from searches import METRICS, SCIPY, assert_nearest, keys, searcher
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

import jaxnorms as jn
from jaxnorms._core import cpu_costs
from jaxnorms._search import blocks

pytestmark = pytest.mark.usefixtures("beyond_tiny")
# Few and many queries, points and features, so that every way through the kernels is taken.
SHAPES = [(1, 9000, 40), (3, 50, 3), (37, 700, 5), (70, 5, 33), (9, 130, 300), (300, 6000, 2)]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("n", "m", "depth"), SHAPES)
def test_against_scipy(n, m, depth, metric, rng):
    x, y = normal(rng, (n, depth)), normal(rng, (m, depth), jnp.bfloat16 if m % 100 else np.float32)
    searches = [searcher(k, metric) for k in (1, 5)]
    pairs = jax.jit(functools.partial(jn.pairwise_distance, metric=metric))
    for _ in isas():
        for search in searches:
            assert_nearest(search(x, y), x, y, metric)
        if metric in SCIPY:
            assert_close(pairs(x, y), cdist(wide(x), wide(y), SCIPY[metric]))


@pytest.mark.parametrize("method", ["exact", "matmul"])
@pytest.mark.parametrize("metric", ["l2", "l1", "cosine"])
def test_against_scikit_learn(metric, method, rng, monkeypatch):
    monkeypatch.setattr(blocks.Plan, "length", lambda self, values, least=1: max(least, 7))
    method = "exact" if metric == "l1" else method
    x, y = normal(rng, (40, 8)), normal(rng, (503, 8))
    peer = NearestNeighbors(n_neighbors=30, algorithm="brute", metric=metric).fit(wide(y))
    distances, indices = peer.kneighbors(wide(x))
    search = searcher(30, metric, method=method)
    for found in search(x, y), accelerator_form(search)(x, y):
        np.testing.assert_array_equal(found[0], indices)
        assert_close(found[1], distances)
    ours = jax.grad(lambda *xs: jnp.sin(search(*xs)[1]).sum(), (0, 1))(x, y)
    chosen = lambda *xs: jnp.take_along_axis(
        jn.pairwise_distance(*xs, metric=metric, method=method), indices, 1
    )
    assert_close(ours, jax.grad(lambda *xs: jnp.sin(chosen(*xs)).sum(), (0, 1))(x, y), 2e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "place", [jax.jit, lambda f: jax.jit(accelerator_form(f))], ids=["cpu", "gpu"]
)
def test_sizes_and_close_points_far_from_the_origin(place, metric, rng):
    search = place(searcher(4, metric))
    pairs = place(functools.partial(jn.pairwise_distance, metric=metric))
    points = normal(rng, (90, 5))
    mixed = points * np.float32(10.0 ** rng.choice([-25, 0, 25], (90, 1)))
    sets = [points * np.float32(size) for size in (1e-25, 1e-12, 1e12, 1e25)] + [points + 10_000]
    for y in sets + [mixed] * (metric != "inner_product"):
        assert_nearest(search(y[:20], y[10:]), y[:20], y[10:], metric)
        if metric in ("l2", "l1"):
            np.testing.assert_allclose(pairs(y[:20], y[10:]), keys(y[:20], y[10:], metric), 2e-6)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
@pytest.mark.parametrize("method", ["exact", "matmul"])
def test_self_distances_have_finite_gradients(method, size, rng):
    x = normal(rng, (20, 4))
    total = lambda x: jn.pairwise_distance(x, method=method).sum()
    offsets = wide(x)[:, None] - wide(x)
    right = 2 * (offsets / (keys(x, x, "l2") + np.eye(20))[..., None]).sum(1)
    found = jax.jit(jax.value_and_grad(total))(x * np.float32(size))
    assert_close(found, [size * keys(x, x, "l2").sum(), right], 1e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("depth", [2, 20])
def test_ties_masks_and_nan(depth, metric, rng):
    # Few distinct points, whose distances are exact, so that the order is the stable one.
    kinds = np.pad(np.float32([[1, 0], [0, 1], [-1, 0], [2, 0], [0, 0]]), ((0, 0), (0, depth - 2)))
    y, where = kinds[rng.integers(5, size=3000)], rng.random(3000) < 0.5
    y[::7, 0] = np.nan
    with np.errstate(invalid="ignore"):
        every = np.nan_to_num(keys(kinds, y, metric), nan=1)
    every[:, ~where | np.isnan(y[:, 0])] = np.nan
    order, usable = np.argsort(every, 1, kind="stable"), np.isfinite(every[0]).sum()
    for k, x in [(1, kinds), (9, kinds), (9, kinds[4:]), (3005, kinds)]:
        indices, distances = searcher(k, metric)(x, y, where)
        np.testing.assert_array_equal(indices[:, :usable], order[-len(x) :, : min(k, usable)])
        assert (indices[:, usable:] == -1).all()
        assert (distances[:, usable:] == (-np.inf if metric == "inner_product" else np.inf)).all()


@pytest.mark.parametrize("metric", ["l1", "l2", "squared_l2"])
def test_an_infinite_query_passes_over_a_point_at_the_same_infinity(metric):
    x, y = np.float32([[0, -np.inf]]), np.float32([[1, -np.inf], [1, np.inf], [3, 3]])
    indices, distances = jn.k_nearest(x, y, 3, metric=metric)
    assert indices.tolist() == [[1, 2, -1]]
    assert np.isposinf(distances).all()


@pytest.mark.parametrize("metric", METRICS)
def test_what_is_left_out_has_no_gradient(metric):
    x, y = jnp.array([[1.0, 2.0], [np.nan, 1.0]]), jnp.array([[np.nan, 0.0], [3.0, 1.0]])
    (indices, distances), pullback = jax.vjp(searcher(3, metric), x, y)
    assert indices.tolist() == [[1, -1, -1]] * 2
    assert np.isnan(distances[:, 0]).tolist() == [False, True]
    dx, dy = pullback((np.zeros((2, 3), jax.dtypes.float0), jnp.array([[1.0, 1, 1], [0, 1, 1]])))
    right = jax.grad(lambda *xs: searcher(1, metric)(*xs)[1].sum(), (0, 1))(x[:1], y[1:])
    assert_close([dx, dy], [np.pad(right[0], ((0, 1), (0, 0))), np.pad(right[1], ((1, 0), (0, 0)))])


@pytest.mark.parametrize("metric", ["l1", "l2", "squared_l2"])
@pytest.mark.parametrize("operations", [0, 4096], ids=["in tiles", "at once"])
def test_a_small_search(operations, metric, monkeypatch):
    monkeypatch.setattr(cpu_costs, "CALL_OPERATIONS", operations)
    y = np.float32([[np.nan], [5], [4e25], [3e25], [2e-25], [1e-25], [1e-25], [np.inf]])
    x, where = np.float32([[0], [2.9e25], [np.nan]]), np.arange(8) != 1
    for k in (1, 2, 7):
        indices, distances = searcher(k, metric)(x, y, where)
        assert indices[0].tolist() == [5, 6, 4, 3, 2, 7, -1][:k]
        assert indices[1, :2].tolist() == [3, 2][:k]
        assert indices[2].tolist() == [2, 3, 4, 5, 6, 7, -1][:k]
        assert np.isnan(distances[2]).tolist() == [*[True] * 6, False][:k]
        assert_values(distances[0, 0], 0 if metric == "squared_l2" else 1e-25)


def test_edges():
    x = jnp.ones((2, 3))
    assert jn.k_nearest(x, x[:0], 2)[0].tolist() == [[-1, -1]] * 2
    assert jn.k_nearest(x[:0], x, np.int64(2))[1].shape == (0, 2)
    assert jn.k_nearest(x[:, :0], x[:, :0], 2)[0].tolist() == [[0, 1]] * 2
    assert_values(
        jn.pairwise_distance(np.array([[0, 0], [3, 4]]), metric="cosine"), [[1, 1], [1, 0]]
    )
    assert_values(jn.k_nearest(np.array([3j]), np.array([[4], [9]]), 1, metric="l2")[1], [5])
    far = jnp.array([[np.inf], [np.nan], [1.0]])
    assert jn.k_nearest(jnp.zeros(1), far, 3)[0].tolist() == [2, 0, -1]


@pytest.mark.parametrize("dtype", FLOATS)
def test_points_of_any_dtype_with_float64_queries(dtype, rng, x64):
    size = 1e200 if dtype == np.float64 else 1
    x, y = normal(rng, (9, 20), np.float64), normal(rng, (70, 20), dtype)
    indices, distances = searcher(3, "l2")(x * size, y * size)
    assert_nearest((indices, distances / size), x, y, "l2", 1e-13)
    assert_close(jn.pairwise_distance(x * size, y * size) / size, keys(x, y, "l2"))


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (0, None, 0), (None, 0, None), (None, None, 0)], ids=str
)
def test_padded_batches_of_point_clouds(axes, rng):
    clouds, where = normal(rng, (4, 30, 3)), np.arange(30) < np.array([[30], [2], [0], [17]])
    clouds[~where] = np.nan
    queries = normal(rng, (4, 11, 3))
    args = [
        v if axis == 0 else v[0] for v, axis in zip((queries, clouds, where), axes, strict=True)
    ]
    search = searcher(3, "l2")
    loss = lambda f: lambda *xs: jnp.exp(-f(*xs)[1]).sum()
    members = [[v[i] if a == 0 else v for v, a in zip(args, axes, strict=True)] for i in range(4)]
    batched = jax.vmap(search, axes)
    np.testing.assert_array_equal(batched(*args)[0], [search(*member)[0] for member in members])
    each = zip(*(jax.grad(loss(search), (0, 1))(*member) for member in members), strict=True)
    right = [np.stack(g) if a == 0 else sum(g) for g, a in zip(each, axes, strict=False)]
    assert_close(jax.grad(loss(batched), (0, 1))(*args), right)


def _total(fun):
    return jax.grad(lambda x, y: jnp.sin(fun(x, y)).sum())


PROGRAMS = {
    **{metric: lambda x, y, metric=metric: searcher(10, metric)(x, y) for metric in METRICS},
    "gradient": _total(lambda x, y: searcher(10, "l2")(x, y)[1]),
    "vmap": jax.vmap(searcher(10, "l2"), (0, None)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_16_bit_database_is_never_widened_whole(name, fused):
    points = 1_000_000 if jax.default_backend() == "cpu" else 3_000_000
    assert points * 128 * 4 > search_memory()
    args = [jax.ShapeDtypeStruct((n, 128), jnp.bfloat16) for n in (500, points)]
    compiled = jax.jit(PROGRAMS[name]).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < search_memory()


@pytest.mark.parametrize("metric", SCIPY)
def test_no_array_has_every_difference(metric, fused):
    args = [jax.ShapeDtypeStruct((3, 300, 256), np.float32)] * 2
    every = lambda x, y: jn.pairwise_distance(x, y, metric=metric) + searcher(300, metric)(x, y)[1]
    compiled = jax.jit(_total(jax.vmap(every))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 300 * 300 * 256 * 4 / 2


def moved_bytes(compiled):
    found = re.findall(r" = (.*?) (?:all-|reduce-scatter|collective-)[\w-]*\(", compiled.as_text())
    shapes = re.findall(r"\w+\[([\d,]*)\]", " ".join(found))
    return sum(4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("queries", [P(), P("data")], ids=["whole", "split"])
@pytest.mark.parametrize("metric", ["squared_l2", "inner_product"])
def test_a_split_database_stays_where_it_is(metric, queries, kind, rng):
    x, y, where = normal(rng, (8, 32)), normal(rng, (4000, 32)), rng.random(4000) < 0.9
    x[0] = np.round(4 * x[0]) / 4  # Its products then tie, in whatever order they are added.
    y[[5, 1005, 3999]] = 3 * x[0]
    search = searcher(5, metric)
    both = lambda x, y, where: (search(x, y, where), jn.nearest(x, y))
    gradient = jax.grad(lambda *xs: search(*xs)[1].sum(), (0, 1))
    for size in (2.0**-83, 1):
        given = x * np.float32(size), y * np.float32(size), where
        right = jax.tree.map(np.float32, (both(*given), gradient(*given)))
        with jax.set_mesh(make_mesh(kind=kind)):
            args = jax.device_put(given, (queries, P("data"), P("data")))
            programs = [jax.jit(f).lower(*args).compile() for f in (both, gradient)]
            assert_close(jax.tree.map(np.float32, [f(*args) for f in programs]), right)
        assert max(map(moved_bytes, programs)) < y.nbytes / 20


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("batch", [(), (4,)], ids=["points", "batch"])
def test_no_pair_crosses_a_mesh(batch, kind, rng):
    x = normal(rng, (*batch, 512, 16))
    gradient = jax.grad(
        lambda x: jnp.sin(jn.pairwise_distance(x)).sum() + jn.k_nearest(x, x, 2)[1].sum()
    )
    gradient = jax.jit(jax.vmap(gradient) if batch else gradient)
    right = gradient(x)
    with jax.set_mesh(make_mesh(kind=kind)):
        split = jax.device_put(x, P("data"))
        assert_close(gradient(split), right, 1e-5)
        assert moved_bytes(gradient.lower(split).compile()) <= (0 if batch else 8 * x.nbytes)


def test_a_batch_hard_triplet_loss_trains_on_the_digits(default_promotion, rng):
    images, labels = load_digits(return_X_y=True)
    images, optimizer = np.float32(images / 16), optax.adam(0.01)

    def loss(w, x, y):
        distances, same = jn.pairwise_distance(jn.l2_normalize(x @ w)), y[:, None] == y
        hardest = jnp.where(same, distances, 0).max(1) - jnp.where(same, np.inf, distances).min(1)
        return jax.nn.softplus(hardest).mean()

    @jax.jit
    def step(w, state, x, y):
        grads = jax.grad(loss)(w, x, y)
        updates, state = optimizer.update(grads, state)
        return w + updates, state, jnp.isfinite(grads).all()

    def accuracy(w):
        found = jn.k_nearest(images[1500:] @ w, images[:1500] @ w, 1, metric="cosine")[0]
        return np.mean(labels[found[:, 0]] == labels[1500:])

    start = w = normal(rng, (64, 8)) / 8
    state = optimizer.init(w)
    for batch in rng.integers(1500, size=(400, 32)):  # with repeats, whose distance is zero
        w, state, finite = step(w, state, images[batch], labels[batch])
        assert finite
    assert accuracy(w) > max(0.85, accuracy(start) + 0.05)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("n, m, d", [(8, 4, 3), (0, 8, 3), (8, 0, 3), (8, 4, 0)])
def test_empty_operands_on_a_mesh(n, m, d, kind, rng):
    def run(x, y):
        total = lambda x, y: jn.pairwise_distance(x, y).sum()
        return jn.k_nearest(x, y, 2), jax.value_and_grad(total, (0, 1))(x, y)

    x, y = (rng.normal(size=(size, d)).astype(np.float32) for size in (n, m))
    right = jax.tree.map(np.asarray, jax.jit(run)(x, y))
    with jax.set_mesh(make_mesh(kind=kind)):
        found = jax.jit(run)(jax.device_put(x, P("data")), jax.device_put(y, P()))
    chex.assert_trees_all_close(found, right, rtol=1e-5, atol=1e-5)


SIZES = pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
RUNS = pytest.mark.parametrize("run", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])


@RUNS
@pytest.mark.parametrize(
    ("x", "points", "indices", "products"),
    [
        ([1e-30, 1e-30], [[1e38, 1e38], [3e38, 3e38]], [1, 0], [6e8, 2e8]),
        ([3e38, 3e38], [[1e-30, 1e-30], [2e-38, 2e-38]], [0, 1], [6e8, 12]),
        ([1e30, 1e-30], [[1.5e-30, 0], [1e-30, 1e30]], [1, 0], [2, 1.5]),
        ([1e30, 1e30], [[1e30, 1e30], [2e30, 1e30]], [1, 0], [np.inf, np.inf]),
        ([1e-30, 1e-30], [[1e-30, 1e-30], [2e-30, 1e-30]], [1, 0], [0, 0]),
        ([4, 4], [[-1, 0], [3e38, -3e38]], [1, 0], [0, -4]),
    ],
)
def test_inner_products_at_the_ends_of_the_range(x, points, indices, products, run):
    search = run(functools.partial(jn.k_nearest, k=2, metric="inner_product"))
    found = search(np.float32(x), np.float32(points))
    assert found[0].tolist() == indices
    np.testing.assert_allclose(found[1], products, rtol=1e-6)


@SIZES
@pytest.mark.parametrize("metric", ["squared_l2", "l2", "l1", "cosine", "inner_product"])
def test_a_larger_k_only_adds_to_the_result(metric, planned_as, rng):
    """The distances are so close that rounding decides their order, or makes them equal."""
    saturated = np.float32([[255] * 259 + [1], [255] * 259 + [0]])
    shuffled = rng.permuted(np.tile(normal(rng, 40), (30, 1)), axis=1)
    for x, points in [(np.zeros(260, np.float32), saturated), (np.ones(40, np.float32), shuffled)]:
        indices, distances = map(np.asarray, jn.k_nearest(x, points, 31, metric=metric))
        for k in (1, 2):
            fewer = jn.k_nearest(x, points, k, metric=metric)
            assert [v.tolist() for v in fewer] == [v[:k].tolist() for v in (indices, distances)]
        ties = (np.diff(distances[: len(points)]) == 0).nonzero()
        assert np.all(np.diff(indices)[ties] > 0)


@SIZES
@RUNS
def test_padding_of_infinities_comes_after_distances_that_overflow(run, planned_as):
    points = np.full((50, 2), np.inf, np.float32)
    points[[20, 30, 40]] = [[3e30, 0], [1, 0], [2e30, 0]]
    for k in (2, 5):
        search = run(functools.partial(jn.k_nearest, k=k, metric="l2"))
        indices, distances = search(np.zeros(2, np.float32), points)
        assert indices.tolist() == [30, 40, 20, 0, 1][:k]
        np.testing.assert_allclose(distances, [1, 2e30, 3e30, np.inf, np.inf][:k], rtol=1e-6)


@SIZES
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_no_gradient_where_a_computed_point_equals_a_stored_one(dtype, planned_as, rng):
    def loss(x, y):
        ops = [jn.l2_distance]
        for metric in ("l1", "l2"):
            ops.append(lambda a, b, metric=metric: jn.k_nearest(a, b, 1, metric=metric)[1])
            ops.append(
                lambda a, b, metric=metric: jn.pairwise_distance(a, b, metric=metric).trace()
            )
        return [op(1.1 * x, y).sum() + op(y, 1.1 * x).sum() for op in ops]

    x = jnp.asarray(normal(rng, (9, 20), dtype))
    assert not np.any(jax.jit(jax.jacrev(loss))(x, 1.1 * x))


@pytest.mark.parametrize("metric", ["squared_l2", "l2", "l1", "cosine", "inner_product"])
def test_the_gradient_of_a_search_among_no_points(metric):
    loss = lambda x, points: jn.k_nearest(x, points, 2, metric=metric)[1].sum()
    dx, dpoints = jax.grad(loss, (0, 1))(jnp.ones((2, 3)), jnp.ones((0, 3)))
    assert not dx.any() and dpoints.shape == (0, 3)
    with pytest.raises(ValueError, match=r"^k_nearest: `k` is \d+. Pass an int of \d+ or less"):
        jn.k_nearest(dx, dpoints, 2**63 - 1)


@SIZES
@pytest.mark.parametrize("k", [1, 2])
def test_squares_with_one_root_tie(k, planned_as):
    points = np.full((20, 3), 5000, np.float32)
    points[[3, 11]] = [[4000, 1, 1], [4000, 1, 0]]
    indices, distances = jn.k_nearest(np.zeros((40, 3), np.float32), points, k, metric="l2")
    if jax.default_backend() == "cpu":
        assert np.all(indices == np.array([[3, 11][:k]])) and np.all(distances == 4000 + 2**-12)
    # A GPU's root is not correctly rounded, so there the two may differ, and then do not tie.
    roots = jn.k_nearest(np.zeros((40, 3), np.float32), points, 2, metric="l2")[1][0]
    assert np.all(indices == np.array([[3, 11] if roots[0] == roots[1] else [11, 3]])[:, :k])
    np.testing.assert_array_max_ulp(distances, np.full((40, k), 4000 + 2**-12, np.float32), 1)


@pytest.mark.parametrize("k", [1, 2])
def test_squares_whose_terms_would_be_flushed(k):
    points = np.float32([[1e-19] * 8, [2e-19] + [0] * 7])
    indices, distances = jn.k_nearest(np.zeros(8, np.float32), points, k)
    assert indices.tolist() == [1, 0][:k]
    np.testing.assert_allclose(distances, [4e-38, 8e-38][:k], rtol=1e-6)


@pytest.mark.parametrize("metric", ["squared_l2", "l2", "l1"])
@pytest.mark.parametrize("k", [1, 4, 11])
def test_a_handful_of_points(k, metric, rng, on_cpu, monkeypatch):
    """Such a search is spelled out. The values tie, leave the range, and are not finite."""
    monkeypatch.setattr(cpu_costs, "CALL_OPERATIONS", 1 << 12)
    search = jax.jit(
        lambda x, y, where, labels: jn.k_nearest(
            x, y, k, metric=metric, where=where, exclude=labels
        )
    )
    for size in [1, 2.0**-80, 2.0**100] * 20:
        x, y = (np.float32(rng.integers(-2, 3, (n, 2)) * size) for n in (7, 9))
        x[0, 0], x[1, 1], y[rng.integers(9), 0], y[rng.integers(9), 1] = [np.nan, np.inf] * 2
        where, labels = rng.random((7, 9)) < 0.8, (np.arange(7), rng.integers(0, 7, 9))
        with np.errstate(all="ignore"):
            offsets = abs(np.where(np.isnan(x).any(1, keepdims=True), 0, wide(x))[:, None] - y)
            right = (offsets if metric == "l1" else offsets**2).sum(2)
            right[~where | (labels[0][:, None] == labels[1])] = np.nan
            right[0] = np.where(np.isnan(right[0]), np.nan, 0)
            right = np.pad(right, [(0, 0), (0, 2)], constant_values=np.nan)
            order = np.argsort(right, 1, kind="stable")[:, :k]
            right = np.take_along_axis(right, order, 1) ** (0.5 if metric == "l2" else 1)
            empty, right[0] = np.isnan(right), np.nan
            right = np.where(empty, np.inf, np.float32(right))
        indices, distances = search(x, y, where, labels)
        np.testing.assert_array_equal(indices, np.where(empty, -1, order))
        np.testing.assert_allclose(distances, right, 2e-7)
    text = search.lower(x, y, where, labels).as_text()
    assert not re.search("jaxnorms_nearest|top_k|sort|while", text)
