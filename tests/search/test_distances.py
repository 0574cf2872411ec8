"""Pairwise distances and nearest codes, against SciPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    DTYPES,
    accelerator_form,
    assert_close,
    assert_values,
    isas,
    normal,
    search_memory,
    wide,
)
from jax.test_util import check_grads
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from jaxnorms import nearest
from jaxnorms import pairwise_squared_l2_distance as pairwise

pytestmark = pytest.mark.usefixtures("beyond_tiny")
methods = pytest.mark.parametrize("method", ["exact", "matmul"])
SHAPES = [(1, 1, 1), (7, 17, 3), (97, 33, 199), (199, 300, 128), (13, 65, 515), (5, 4, 0)]


def true_gradients(x, y, dout):
    pulls = 2 * wide(dout)[..., None] * (wide(x)[:, None] - wide(y))
    return pulls.sum(1), -pulls.sum(0)


def value_and_gradients(x, y, dout, method="exact"):
    out, pullback = jax.vjp(lambda x, y: pairwise(x, y, method=method), x, y)
    return out, pullback(dout)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "m", "d"), [*SHAPES, (0, 3, 2), (3, 0, 2)])
def test_exact_values_and_gradients(n, m, d, dtype, rng, x64):
    x, y, dout = (normal(rng, shape, dtype) for shape in [(n, d), (m, d), (n, m)])
    right = cdist(wide(x), wide(y), "sqeuclidean"), true_gradients(x, y, dout)
    for _ in isas():
        assert_close(value_and_gradients(x, y, dout), right)


@methods
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype, method, rng, x64):
    x, y = normal(rng, (9, 5), dtype), normal(rng, (4, 5), dtype)
    right = np.sum(abs(wide(x)[:, None] - wide(y)) ** 2, -1)
    out, (indices, distances) = pairwise(x, y, method=method), nearest(x, y, method=method)
    assert out.dtype == distances.dtype == jnp.finfo(dtype).dtype
    assert indices.dtype == np.int32
    np.testing.assert_array_equal(indices, right.argmin(1))
    assert_close((out, distances), (right, right.min(1)))
    if dtype == np.complex128:
        both = jax.jit(
            lambda x, y: (pairwise(x, y, method=method), nearest(x, y, method=method)[1])
        )
        check_grads(both, (x, y), order=2, modes=["rev"], eps=1e-6)


def test_close_points_far_from_the_origin(rng):
    x, y = (np.float32(4000 + 0.01 * rng.standard_normal((n, 32))) for n in (50, 40))
    dout = np.abs(normal(rng, (50, 40)))
    for run in (value_and_gradients, accelerator_form(value_and_gradients)):
        out, gradients = run(x, y, dout)
        np.testing.assert_allclose(out, cdist(wide(x), wide(y), "sqeuclidean"), rtol=1e-5)
        assert_close(gradients, true_gradients(x, y, dout), 1e-5)
    assert not np.diag(pairwise(x)).any()
    assert pairwise(np.float32([[512695]]), np.float32([[512804]])) == 11881


@pytest.mark.parametrize("offset", [0, 4000])
@pytest.mark.parametrize("d", [1, 3, 768])
def test_matmul_stays_within_its_bound(offset, d, rng):
    x, y = normal(rng, (60, d)) + offset, normal(rng, (50, d)) + offset
    out = wide(pairwise(x, y, method="matmul"))
    squares = np.sum(wide(x) ** 2, 1)[:, None] + np.sum(wide(y) ** 2, 1)
    error = abs(out - cdist(wide(x), wide(y), "sqeuclidean"))
    assert np.all(error <= (d + 2) * np.finfo(np.float32).eps * squares)
    assert np.all(out >= 0)


@methods
@pytest.mark.parametrize(("n", "m", "d"), [*SHAPES[:-1], (70_000, 100, 4)])
def test_nearest_agrees_with_scipy(n, m, d, method, rng, x64):
    dtype = np.float32 if n < 1000 else np.float64  # among many points, float32 has near ties
    x, codes = normal(rng, (n, d), dtype), normal(rng, (m, d), dtype)
    indices, distances = vq(wide(x), wide(codes))
    for _ in isas():
        found = nearest(x, codes, method=method)
        np.testing.assert_array_equal(found[0], indices)
        assert_close(found[1], distances**2, 2e-6)


@methods
def test_nearest_with_ties_nan_and_infinity(method):
    codes = np.float32([[np.nan], [5], [1], [1], [-np.nan]] * 5)
    for _ in isas():
        indices, distances = nearest(np.float32([[0], [3], [np.nan], [3e30]]), codes, method=method)
        assert indices.tolist() == [2, 1, 0, 1]
        assert_values(distances, [1, 4, np.nan, np.inf])


def test_nearest_of_any_leading_shape(rng):
    x, codes = normal(rng, (2, 3, 4)), normal(rng, (5, 4))
    flat = nearest(x.reshape(6, 4), codes)
    assert_close([v.ravel() for v in nearest(x, codes)], flat, 0)
    assert_close(nearest(x[0, 0], codes), [v[0] for v in flat], 0)
    assert nearest(x[:0], codes)[0].shape == (0, 3)


def test_nearest_gradients():
    loss = lambda x, codes: nearest(x, codes)[1].sum()
    codes = jnp.array([[1.0, 2.0], [9.0, 9.0]], jnp.bfloat16)
    assert not any(g.any() for g in jax.grad(loss, (0, 1))(codes, codes))
    many = jnp.tile(codes[0] - 0.5, (1000, 1))
    assert_values(jax.grad(loss, 1)(many, codes), [[1000, 1000], [0, 0]], 0)


def test_k_means_ends_where_scikit_learn_does():
    digits = load_digits().data
    # Integer pixels put some images exactly between two of the first centres.
    start = digits[:10] + np.random.default_rng(0).uniform(-0.1, 0.1, (10, 64))
    reference = KMeans(10, init=start, n_init=1, tol=0, algorithm="lloyd").fit(digits)
    x, centres = jnp.asarray(digits), jnp.asarray(start)
    for _ in range(reference.n_iter_):
        labels, distances = nearest(x, centres)
        members = jax.nn.one_hot(labels, 10)
        centres = members.T @ x / members.sum(0)[:, None]
    np.testing.assert_array_equal(labels, reference.labels_)
    assert_close((centres, distances.sum()), (reference.cluster_centers_, reference.inertia_))


def temporaries(fun, *shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


@methods
def test_no_array_of_all_differences(method, fused):
    def loss(x, y):
        return jnp.sum(jnp.exp(-pairwise(x, y, method=method)))

    shapes = (2048, 128), (1024, 128)
    assert temporaries(jax.value_and_grad(loss, (0, 1)), *shapes) <= 16 * 2048 * 1024
    second = jax.grad(lambda x, y: jnp.sum(jax.grad(loss)(x, y) ** 2))
    assert temporaries(second, *shapes) <= 64 * 2048 * 1024
    search = lambda x, codes: nearest(x, codes, method=method)
    assert temporaries(search, (100_000, 32), (8192, 32)) <= search_memory()


@pytest.mark.parametrize(("wanted", "results"), [((0,), 1), ((1,), 1), ((0, 1), 2)])
@pytest.mark.parametrize("counts", [(1300, 9), (9, 1300), (600, 700)], ids=str)
def test_one_call_gives_the_gradients_that_are_used(counts, wanted, results, rng, backend):
    x, y, weights = normal(rng, (counts[0], 5)), normal(rng, (counts[1], 5)), normal(rng, counts)
    gradient = jax.jit(jax.grad(lambda x, y: jnp.sum(weights * pairwise(x, y)), wanted))
    terms = 2 * wide(weights)[..., None] * (wide(x)[:, None] - wide(y))
    assert_close(gradient(x, y), [[terms.sum(1), -terms.sum(0)][side] for side in wanted])
    if backend == "native":
        lines = gradient.lower(x, y).as_text().splitlines()
        (call,) = (line for line in lines if "@jaxnorms_pairwise_backward" in line)
        assert call.rpartition("->")[2].count("tensor") == results
