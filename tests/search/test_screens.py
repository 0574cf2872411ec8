"""Screens and trees leave out most of a search's arithmetic, and must change none of its bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, isas, normal, wide
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from searches import HARD_DATA, METRICS, assert_nearest, hard_data, searcher

import jaxnorms as jn
from jaxnorms._core import older_jax, stored
from jaxnorms._search import pairwise_kernels, search_kernel, xla_search
from jaxnorms._search.blocks import ACCELERATOR_PLAN
from jaxnorms._search.matmul_forms import centre_of, lower_bounds

K = 7
# The first has few features, and enough queries to pay for a tree.
SHAPES = {"tree": (1100, 4200, 3), "screen": (260, 4500, 40), "long rows": (260, 2500, 301)}


@functools.cache
def ranking(k, metric, accelerator=False):
    search = searcher(k, metric)
    # With its optimisations off, the CPU fuses a product and a sum in some loops and not in others.
    optimised = {"xla_backend_optimization_level": 2}
    return jax.jit(accelerator_form(search), compiler_options=optimised) if accelerator else search


def assert_as_plain(x, y, metric, where=None, accelerator=False):
    """A search for so many points prunes nothing, and a smaller `k` must give its first ones."""
    plain = ranking(len(y) // 8, metric, accelerator)(x[-260:], y, where)
    for k in (1, K):
        found = ranking(k, metric, accelerator)(x, y, where)
        indices, distances = (np.asarray(v)[-260:] for v in found)
        right_indices, right = (np.asarray(v)[:, :k] for v in plain)
        np.testing.assert_array_equal(indices, right_indices)
        # A distance near the end of the range is measured again, in an order that may depend on k.
        np.testing.assert_allclose(distances, right, rtol=1e-6)
        in_range = (abs(right) > 1e-9) & (abs(right) < 1e14)
        np.testing.assert_array_equal(distances[in_range], right[in_range])
    return found


@pytest.mark.parametrize(
    ("shape", "metric"),
    [(s, m) for s in SHAPES for m in METRICS if s != "tree" or m in ("l1", "l2", "squared_l2")],
)
def test_hard_data_gives_the_plain_result(shape, metric, rng):
    for kind in HARD_DATA:
        x, y = hard_data(kind, rng, *SHAPES[shape])
        if (metric, kind) == ("inner_product", "many decades"):
            x = np.clip(x, -1e9, 1e9)  # A sum that overflows both ways has no value to compare.
        for _ in isas():
            found = assert_as_plain(x[::-1], y, metric)
        # SciPy has no direction for a zero point, and rounds equal directions otherwise.
        unclear = metric == "cosine" and kind in ("a line", "signs", "duplicates", "a sphere")
        if kind not in ("NaN and inf", "many decades") and not unclear:
            assert_nearest([v[-40:] for v in found], x[::-1][-40:], y, metric, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_hard_data_in_the_accelerator_form(metric, rng, monkeypatch):
    if jax.default_backend() == "cpu" and older_jax.FUSES_ACROSS_BARRIERS:
        # A GPU respects a barrier. The CPU that stands in for it here needs a branch for that.
        monkeypatch.setattr(xla_search, "stored", stored._through_a_branch)
    for kind in HARD_DATA:
        assert_as_plain(*hard_data(kind, rng, *SHAPES["screen"]), metric, accelerator=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_nearly_everything_masked(shape, rng):
    x, y = hard_data("normal", rng, *SHAPES[shape])
    for kept in (0, 3, 30, 2000):
        where = rng.permutation(len(y)) < kept
        for _ in isas():
            indices = np.asarray(assert_as_plain(x, y, "squared_l2", where)[0])
        assert where[indices[:, :kept]].all() and (indices[:, kept:] == -1).all()


@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("depth", [8, 300])
def test_no_bound_is_above_its_distance(depth, narrow, rng):
    bound = jax.jit(lambda x, y: lower_bounds(x, centre_of(x), narrow)(y))
    plain = jax.jit(lambda x, y: pairwise_kernels.sums_in_order(x, y, "squared_l2"))
    for kind in HARD_DATA:
        x, y = hard_data(kind, rng, 100, 900, depth)
        x = x[np.isfinite(x).all(1)][:80]
        # The bound must not depend on the user's choice of precision, which may be TF32.
        with jax.default_matmul_precision("tensorfloat32"):
            bounds = np.asarray(bound(x, y))
        exact = cdist(wide(x), wide(y), "sqeuclidean")
        np.testing.assert_array_equal(np.isnan(bounds), np.isnan(exact))
        assert not (bounds > exact).any() and not (bounds > np.asarray(plain(x, y))).any()
        if kind in ("normal", "far from the origin"):
            assert (exact - bounds).max() < 1e-3 * exact.mean()


@pytest.mark.parametrize("kind", ["normal", "loose clusters", "far from the origin"])
def test_the_xla_screen_proves_ordinary_queries(kind, rng):
    x, y = map(jnp.asarray, hard_data(kind, rng, *SHAPES["screen"]))
    request = search_kernel.Search(K, "squared_l2", True)
    points, pairs = xla_search._Points(y, None), search_kernel.Filter.none(2)
    problem = xla_search._Problem(request, ACCELERATOR_PLAN, x, points, pairs, None)
    assert jax.jit(problem.screened)()[2].all()


@pytest.mark.parametrize("queries", [1, 1500])
def test_two_points_with_many_copies(queries):
    points = np.repeat(np.float32([[0, 0, 0], [4, 0, 0]]), 10_000, axis=0)
    indices, distances = jn.k_nearest(np.tile(np.float32([2, 0, 0]), (queries, 1)), points, 3)
    assert np.all(np.asarray(indices) == [0, 1, 2]) and np.all(distances == 4)


@pytest.mark.parametrize("shape", ["tree", "screen"])
def test_a_batch_of_sets(shape, rng):
    sets = [hard_data(kind, rng, *SHAPES[shape]) for kind in ("normal", "duplicates", "a line")]
    search = searcher(K, "l2")
    found = jax.vmap(search)(*map(np.stack, zip(*sets, strict=True)))
    for ours, right in zip(found, zip(*(search(*s) for s in sets), strict=True), strict=True):
        np.testing.assert_array_equal(ours, np.stack(right))


def test_a_set_too_large_for_one_tree(rng, native_only):
    x, y = (rng.integers(3000, size=(count, 2)).astype(np.float32) for count in (1024, 1_300_000))
    distances, _ = KDTree(y).query(x, 3)
    indices, found = jn.k_nearest(x, y, 3, metric="l2")
    np.testing.assert_allclose(found, distances, rtol=1e-6)
    np.testing.assert_array_equal(indices[:40], jn.k_nearest(x[:40], y, 3, metric="l2")[0])


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e17, 1e36])
@pytest.mark.parametrize(("queries", "features"), [(1100, 3), (70, 32), (5, 2)])
def test_a_set_that_is_tiny_or_huge_throughout(queries, features, size, rng):
    """Some queries and points are of other sizes, which the set's scale would not fit."""
    x, y = (np.float32(size) * normal(rng, (count, features)) for count in (queries, 3000))
    x[0], x[1], y[7], y[8], y[9] = 3e38, 1e-37, 3e38, 0, 1
    indices, distances = jax.jit(lambda x, y: jn.k_nearest(x, y, 2, metric="l2"))(x, y)
    exact = cdist(wide(x), wide(y))
    right = np.sort(exact, 1)[:, :2]
    np.testing.assert_allclose(np.take_along_axis(exact, np.asarray(indices), 1), right, rtol=1e-6)
    fits = right < 3e38
    np.testing.assert_allclose(distances[fits], right[fits], rtol=1e-6)
