"""What is masked is gone: a slice whose cotangent is zero adds zero, even if it is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, assert_values, isas, make_mesh, normal, seeded
from jax.sharding import PartitionSpec as P
from ops_table import OPS

import jaxnorms as jn

pytestmark = pytest.mark.usefixtures("default_promotion")

# The first has no result to mask, and the rows of the second are added up before they are clipped.
CASES = [op for op in OPS if op.name not in ("clip_gradient", "clip_selected_rows")]
PLACES = {"tiny": jax.jit, "cached": jax.jit, "long": jax.jit, "large": accelerator_form}


@pytest.mark.parametrize("planned_as", PLACES, indirect=True)
@pytest.mark.parametrize("op", CASES, ids=lambda op: op.name)
def test_a_masked_slice_adds_nothing(op, planned_as):
    """An op that keeps no axis gets one from `vmap`."""
    op, rng = op.resized(20, 37 if planned_as == "long" else 5), seeded(op.name)
    (at, axis), args = op.kept or (0, 0), [np.array(x) for x in op.args()]
    if not op.kept:
        args[0] = normal(rng, (3, *args[0].shape))
    fun = op if op.kept else jax.vmap(op, (0, *[None] * (len(args) - 1)))
    douts = jax.tree.map(lambda x: normal(rng, x.shape), jax.eval_shape(fun, *args))
    for dout in jax.tree.leaves(douts):
        dout[1] = 0
    gradients = jax.jit(PLACES[planned_as](lambda douts, *xs: jax.vjp(fun, *xs)[1](douts)))
    for _ in isas():
        right = gradients(douts, *args)
        assert not np.moveaxis(right[at], axis, 0)[1].any()
        for value in (np.nan, np.inf, -3e38):
            for part in (..., -1):
                changed = [x.copy() for x in args]
                np.moveaxis(changed[at], axis, 0)[1][part] = value
                assert_close(gradients(douts, *changed), right, 1e-6)


LOSSES = {
    "squared_l2_distance": (jn.squared_l2_distance, [2, 4]),
    "l2_distance": (jn.l2_distance, np.array([1, 2]) / 5**0.5),
    "squared_l2_norm": (lambda x, y: jn.squared_l2_norm(x - y, 1), [2, 4]),
    "l2_norm": (lambda x, y: jn.l2_norm(x - y, 1), np.array([1, 2]) / 5**0.5),
    "l1_norm": (lambda x, y: jn.l1_norm(x - y, 1), [1, 1]),
    "lp_norm": (lambda x, y: jn.lp_norm(x - y, 3, 1), np.array([1, 4]) / 9 ** (2 / 3)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_masked_over_missing_targets(name):
    distance, right = LOSSES[name]
    x, y = np.float32([[1, 2], [5, 5]]), np.float32([[0, 0], [np.nan, np.nan]])
    loss = lambda x, y: jn.reduce_mean(distance(x, y), where=np.array([True, False]))
    assert_values(jax.grad(loss)(x, y), [right, [0, 0]])

    # A step of meta-learning, or a gradient penalty, differentiates that gradient again.
    penalty = jax.grad(lambda x, y: jnp.sum(jax.grad(lambda x: loss(x, y) ** 2)(x) ** 3))
    assert_close(jax.jit(penalty)(x, y), jax.jit(penalty)(x, np.nan_to_num(y)))


def test_the_derivative_with_respect_to_a_zero_cotangent():
    x, y = np.float32([[1, 2], [5, 5]]), np.zeros((2, 2), np.float32)
    for distance, right in LOSSES.values():
        pullback = jax.vjp(lambda x, distance=distance: distance(x, y), x)[1]
        assert_values(jax.jacrev(pullback)(np.zeros(2, np.float32))[0][0, :, 0], right)


def test_a_slice_that_counts_still_shows_its_nan():
    x = np.float32([[1, np.inf, 2], [1, np.nan, 2]])
    ops = [
        lambda x: jn.l2_norm(x, 1),
        lambda x: jn.lp_norm(x, 2.5, 1),
        lambda x: jn.clip_by_norm(x, 1.0, 1),
        jn.l2_normalize,
        jn.layer_norm,
        lambda x: jn.pairwise_distance(x, np.ones((2, 3))),
        lambda x: jn.pairwise_squared_l2_distance(x, np.ones((2, 3)), method="matmul"),
    ]
    for op in ops:
        assert not np.isfinite(jax.grad(lambda x, op=op: op(x).sum())(x)).all(1).any()


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
@pytest.mark.parametrize("method", ["exact", "matmul"])
@pytest.mark.parametrize("padding", [np.inf, np.finfo(np.float32).max])
def test_points_that_pad(padding, method, planned_as):
    points = np.float32([[3, 4], [padding, padding]])

    def least(x, y):
        return jnp.nanmin(jn.pairwise_distance(x, y, method=method))

    gradients = jax.jit(jax.grad(least, (0, 1)))(np.zeros((1, 2), np.float32), points)
    assert_close(gradients, [np.array([[-0.6, -0.8]]), np.array([[0.6, 0.8], [0, 0]])])


@pytest.mark.usefixtures("beyond_tiny")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_rows_that_threads_share(dtype, rng):
    x, scale = normal(rng, (9, 70_000), dtype), normal(rng, 70_000)
    keep = np.arange(9)[:, None] != 4
    ops = [jn.layer_norm, jn.rms_norm, lambda x, s: jn.clip_by_norm(x, abs(s[0]), 1)]
    loss = lambda x, s: sum(jnp.where(keep, op(x, s), 0).astype(np.float32).sum() for op in ops)
    gradients = jax.jit(jax.grad(loss, (0, 1)))
    spoilt = x.copy()
    spoilt[4, 40_000] = np.nan
    for _ in isas():
        assert_close(gradients(spoilt, scale), gradients(x, scale), 0)


def test_a_masked_bag_may_read_a_nan():
    table, ids = np.float32([1, 2, np.nan]), np.array([[0, 1], [2, 0]])
    loss = lambda table, weights: jn.embedding_bag(table, ids, weights, mode="mean")[0]
    weights = np.float32([[1, 3], [np.nan, 1]])
    assert np.isnan(jn.embedding_bag(table, np.zeros_like(ids), weights)[1])
    right = [np.array([0.25, 0.75, 0]), np.array([[-3, 1], [0, 0]]) / 16]
    assert_close(jax.grad(loss, (0, 1))(table, weights), right)
    assert_close(jn.sparse_grad(loss, True)(table, weights).to_dense(), right[0])


def test_a_masked_mean_over_shards():
    def loss(x, weights):
        return jn.reduce_mean(x, 0, weights=weights, axis_name="data")[0]

    sharded = jax.shard_map(loss, mesh=make_mesh((2,)), in_specs=P("data"), out_specs=P())
    found = jax.jit(jax.grad(sharded, 1))(np.float32([[1, np.nan], [3, 0]]), np.ones((2, 1), "f4"))
    assert_values(found, [[-0.5], [0.5]])
