"""A subnormal is kept, as on a GPU, or taken for zero, as on a CPU. It gives no third answer."""

import jax
import numpy as np
import pytest
from helpers import accelerator_form, wide
from ops_table import OPS

import jaxnorms as jn

pytestmark = pytest.mark.usefixtures("default_promotion")
TINY = np.finfo(np.float32).tiny
PLACES = pytest.mark.parametrize("place", [jax.jit, accelerator_form], ids=["jit", "accelerator"])


def assert_one_of(found, *answers):
    for x, *choices in zip(*map(jax.tree.leaves, (found, *answers)), strict=True):
        close = [np.isclose(wide(x), wide(y), rtol=2e-3, atol=4 * TINY) for y in choices]
        assert np.any(close, 0).all(), (x, choices)


@PLACES
@pytest.mark.parametrize("size", [1e-40, 1e-44])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_a_subnormal_operand(op, size, place):
    op = op.resized(16, 12)
    x, *others = map(np.asarray, op.args())
    x = np.float32(size * wide(x))
    with jax.default_device(jax.devices("cpu")[0]):
        flushed = jax.jit(op)(np.zeros_like(x), *others)
        with jax.enable_x64(True):
            kept = jax.jit(op.plain)(wide(x), *map(wide, others))
    assert_one_of(place(op)(x, *others), kept, flushed)


@PLACES
def test_the_direction_of_subnormals(place):
    x, ones = np.float32([[3e-40, 4e-40]]), np.ones((2, 1), np.float32)
    assert_one_of(place(jn.l2_normalize)(x), np.array([[0.6, 0.8]]), np.zeros((1, 2)))
    cosine = lambda x: jn.pairwise_distance(x, np.float32([[0, 1]]), metric="cosine")
    assert_one_of(place(cosine)(x), 0.2, 1)
    bag = lambda x: jn.embedding_bag(ones, np.array([[0, 1]]), x, mode="sqrtn")
    assert_one_of(place(bag)(x), 1.4, 0)
    mean = lambda x: jn.embedding_bag(ones, np.array([[0, 1]]), x, mode="mean")
    assert_one_of(place(mean)(x), 1, 0)
    assert_one_of(place(lambda x: jn.layer_norm(x, eps=0))(x), np.array([[-1, 1]]), 0 * x)
    assert_one_of(place(lambda x: jn.rms_norm(x, eps=0))(x), np.array([[3, 4]]) / 12.5**0.5, 0 * x)


@pytest.mark.parametrize("rows", [1, 3000])
def test_a_subnormal_is_clipped_with_its_row(rows):
    x = np.tile(np.float32([[3e3, 4e3, 1e-39], [0.3, 0.4, 1e-39]]), (rows, 1))
    found = np.asarray(jax.jit(lambda x: jn.clip_by_norm(x, 5.0, 1))(x))
    assert wide(found[::2, 2]).max() <= 1.01e-42
    assert found[1::2].tobytes() == x[1::2].tobytes()


DISTANCES = {
    "pairwise": jn.pairwise_distance,
    "matmul": lambda x, y: jn.pairwise_distance(x, y, method="matmul"),
    "l2_distance": jn.l2_distance,
    "lp_norm": lambda x, y: jn.lp_norm(x - y, 2.5),
    "k_nearest": lambda x, y: jn.k_nearest(x, y, 1, metric="l2")[1],
    "clip_by_norm": lambda x, y: jn.clip_by_norm(x - y, 1.0),
}


@PLACES
@pytest.mark.parametrize("features", [3, 40])
@pytest.mark.parametrize("name", DISTANCES)
def test_points_that_are_a_subnormal_apart(name, features, place):
    logits = np.array([[[0] * (features - 2) + [-5, last]] for last in (-95, -99)])
    x, y = np.float32(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    gradients = place(jax.grad(lambda x, y: DISTANCES[name](x, y).sum(), (0, 1)))(x, y)
    assert np.all(abs(np.array(gradients)) <= 1.01)


@PLACES
def test_a_small_difference_beside_large_features(place):
    x, y = np.full((2, 1, 40), 1e30, np.float32)
    x[0, 7], y[0, 7] = 3e-37, 0
    np.testing.assert_allclose(place(jn.pairwise_distance)(x, y), [[3e-37]], rtol=1e-6)
