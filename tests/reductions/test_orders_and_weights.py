"""What a training loop needs: norms of any order and of each leaf, bounds, and weighted means."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force
from helpers import (
    DTYPES,
    accelerator_form,
    assert_close,
    assert_values,
    isas,
    make_mesh,
    normal,
    wide,
)
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms._reductions import lp_norm

pytestmark = pytest.mark.usefixtures("beyond_tiny")
ORDERS = [1, 2, np.inf]


def lp(x, order, axis=None):
    x = abs(wide(x))
    top = x.max(axis, keepdims=True, initial=1e-300)
    if order == np.inf:
        return x.max(axis, initial=0)
    return top.squeeze(axis) * ((x / top) ** order).sum(axis) ** (1 / order)


@pytest.mark.parametrize("order", [1, 1.01, 1.5, 2, 3, 7.5, 100, 1e7, 1e30, np.inf])
def test_orders_at_every_size(order, rng):
    x = normal(rng, (13, 70)) * np.float32(10.0 ** np.arange(-30, 31, 5))[:, None]
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda row: jn.lp_norm(row, order))))
    value, gradient = both(x)
    np.testing.assert_allclose(value, lp(x, order, 1), rtol=2e-6)
    ratio = abs(wide(x)) / lp(x, order, 1)[:, None]
    slope = ratio ** (order - 1) if order < 1e6 else ratio > 1 - 1e-9
    assert_close(gradient, np.sign(x) * slope, 2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_orders_in_every_dtype(dtype, rng, x64):
    x = normal(rng, (5, 40), dtype)
    norms = jax.jit(lambda x: [jn.lp_norm(x, p, [-1]) for p in (np.int64(3), np.inf)])(x)
    assert_close(norms, [lp(x, 3, 1), lp(x, np.inf, 1)])
    gradient = jax.jit(jax.grad(lambda x: jn.lp_norm(x, 3)))(x)
    assert_close(gradient, wide(x).conj() * abs(wide(x)) / lp(x, 3) ** 2)


@pytest.mark.parametrize("shape", [(3, 5), (2, 9000), (70_000, 3), (300, 130), (1, 300_000)])
def test_the_maximum_finds_each_place_and_every_nan(shape, rng):
    largest = jax.jit(lambda x: [jn.lp_norm(x, np.inf, axis) for axis in (0, 1, None)])
    for _ in isas():
        for place in (0, -1, rng.integers(np.prod(shape))):
            for value in (-9, np.inf, -np.nan):
                x = normal(rng, shape)
                x.flat[place] = value
                for found, axis in zip(largest(x), (0, 1, None), strict=True):
                    np.testing.assert_array_equal(found, abs(x).max(axis))


@pytest.mark.parametrize("order", [1.5, 3, 50, np.inf])
def test_edges_of_an_order(order):
    x = np.float32([[0, 0], [np.inf, 1], [np.nan, 1], [3e38, 1e-30]])
    assert_values(jn.lp_norm(x, order, 1), [0, np.inf, np.nan, 3e38])
    assert_values(jn.lp_norm(x[:, :0], order, 1), [0] * 4)
    assert jn.lp_norm(-3, order) == pytest.approx(3)


@pytest.mark.parametrize("order", [3, 7])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(600, 7, 3), (200, 5, 14), (40, 20, 14)])
def test_whole_orders_of_short_rows_keep_their_range(shape, dtype, order, rng):
    sizes = 10.0 ** rng.integers(-30, 37, (*shape[:-1], 1))
    x = (normal(rng, shape) * sizes).astype(dtype)
    x[0] = 0
    norms = jax.jit(lambda x: jn.lp_norm(x, order, -1, dtype=np.float32))(x)
    np.testing.assert_allclose(norms, lp(x, order, -1), rtol=2e-6)


def test_a_ratio_that_underflows_keeps_its_gradient():
    gradient = jax.grad(jn.lp_norm)(jnp.array([1e30, 1e-30]), 1.01)
    assert_values(gradient, [1, 1e-60**0.01], 1e-5)


def tree_of(rng):
    rows = jn.SelectedRows(np.array([3, -1, 3, 0]), normal(rng, (4, 2)), 5)
    tree = {"a": normal(rng, (40, 50)) * np.float32(1e25), "b": normal(rng, 7, jnp.float16)}
    return tree | {"empty": np.zeros((0, 2), "f4"), "rows": rows, "step": np.int32(3)}


@pytest.mark.parametrize("order", ORDERS)
def test_norms_of_trees(order, rng):
    tree = tree_of(rng)
    dense = {k: x.to_dense() if k == "rows" else x for k, x in tree.items() if k != "step"}
    for _ in isas():
        norms = jax.jit(functools.partial(jn.leaf_norms, ord=order))(tree)
        assert norms.pop("step") is None
        assert {x.dtype for x in norms.values()} == {np.dtype(np.float32)}
        assert_close(norms, {key: lp(x, order) for key, x in dense.items()})
    del tree["a"], dense["a"]
    right = lp(np.concatenate([wide(x).ravel() for x in dense.values()]), order)
    assert_close([jn.global_norm(tree, ord=order, squared=s) for s in (0, 1)], [right, right**2])
    assert jn.leaf_norms({"name": "x"}, ord=order) == {"name": None}


def test_leaves_of_every_precision_take_one_native_call(backend, rng, x64):
    tree = [normal(rng, (30, 20), dtype) for dtype in DTYPES]
    assert_close(jn.leaf_norms(tree), [lp(x, 2) for x in tree], 1e-6)
    assert [x.dtype.itemsize for x in jn.leaf_norms(tree)] == [4, 4, 4, 8, 4, 8]
    text = jax.jit(jn.leaf_norms).lower(tree[:4]).as_text()
    assert text.count("custom_call @jaxnorms") == (backend == "native")


def test_the_square_has_the_true_hessian_at_zero():
    assert_values(
        jax.hessian(lambda x: jn.global_norm(x, squared=True))(jnp.zeros(2)), 2 * np.eye(2)
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("op", [jn.leaf_norms, jn.global_norm])
def test_shards_count_once_and_share_their_ties(op, order, rng):
    tree = {"split": normal(rng, (8, 3)), "whole": normal(rng, 5)}
    tree["split"][[0, 1, 7], 0], tree["whole"][2] = [9, -9, 9], 9
    specs = {"split": P("data"), "whole": P()}
    local = functools.partial(op, ord=order, axis_name="data")
    sharded = jax.shard_map(local, mesh=make_mesh(), in_specs=(specs,), out_specs=P())
    both = lambda f: (f(tree), jax.grad(lambda t: sum(map(jnp.sin, jax.tree.leaves(f(t)))))(tree))
    assert_close(jax.jit(lambda: both(sharded))(), both(functools.partial(op, ord=order)), 1e-5)
    text = jax.jit(sharded).lower(tree).as_text()
    assert len(re.findall(r"stablehlo\.all_(reduce|gather)", text)) == 1
    tree["split"][5, 1] = np.nan
    assert np.isnan(jax.tree.leaves(jax.jit(sharded)(tree))[0])


def test_stages_clip_by_the_whole_norm(rng):
    tree = tree_of(rng) | {"a": normal(rng, (4, 3))}
    right, norm = jn.clip_by_global_norm(tree, 0.5)
    stages = {
        key: jn.clip_by_global_norm([x, 0.0], 0.5, norm=norm)[0][0] for key, x in tree.items()
    }
    assert_close(stages, right, 1e-3)
    found, norms = jn.clip_by_global_norm([6.0, 6.0], [1, 2], norm=[3, 1])
    assert_close((found, norms), [2, 6, 3, 1])
    assert_values(jn.clip_by_global_norm(jnp.float32(3e38), 1.0, norm=3e38)[0], 1)

    specs = P("data"), P()
    clip = lambda *xs: jn.clip_by_global_norm(xs, 1.0, norm=4.0)[0]
    sharded = jax.shard_map(clip, mesh=make_mesh(), in_specs=specs, out_specs=specs)
    assert_close(jax.jit(sharded)(np.ones(4), np.ones(2)), [np.full(4, 0.25), np.full(2, 0.25)])


def test_a_bound_for_each_slice(rng):
    x = np.float32([[3e30, 4e30], [3, 4], [3, 4], [3, 4], [0, 0]])
    bounds = jnp.array([[5.0], [np.inf], [0], [-1], [0]])
    assert_values(jn.clip_by_norm(x, bounds, 1), [[3, 4], [3, 4], [0, 0], [np.nan] * 2, [0, 0]])
    rows = tree_of(rng)["rows"]
    for bounds, axis in [(np.arange(1, 6)[:, None] / 9, 1), (np.array([0.1, 7]), 0)]:
        right = jn.clip_by_norm(rows.to_dense(), bounds, axis)
        assert_close(jn.clip_by_norm(rows, bounds, axis).to_dense(), right)


@pytest.mark.parametrize("size", [1e-36, 1, 1e37])
@pytest.mark.parametrize("length", [200, 2000])
def test_weighted_means_at_every_size(size, length, rng):
    mean = lambda x, w: jn.reduce_mean(x, 1, weights=w)
    both = lambda x, w: (mean(x, w), jax.grad(lambda *xs: mean(*xs).sum(), (0, 1))(x, w))
    for program in jax.jit(both), jax.jit(accelerator_form(both)):
        for weight in (1e-36, 1, 1e37):
            x, w = (np.float32(rng.uniform(1, 3, (3, length)) * s) for s in (size, weight))
            w[:, 0] = 0
            right, total = np.average(wide(x), 1, wide(w)), wide(w).sum(1, keepdims=True)
            value, (dx, dw) = program(x, w)
            assert_close([value, dx], [right, w / total])
            if size >= 1 and 1e-30 < size / weight < 1e38:  # its differences are in range
                assert_close(dw + right[:, None] / total, x / total)
            x[:, 0] = np.nan
            assert_close(program(x, w)[0], right)


def test_a_weight_of_zero_masks():
    x, w = jnp.array([1.0, np.nan, 4.0, 7.0]), jnp.array([1.0, 0.0, 2.0, 0.0])
    value, gradients = jax.value_and_grad(lambda x, w: jn.reduce_mean(x, weights=w), (0, 1))(x, w)
    assert_close([value, gradients[0]], [3, np.array([1, 0, 2, 0]) / 3])
    assert_values(gradients[1][::3], [-2 / 3, 4 / 3])
    assert np.isfinite(gradients[1]).all()
    assert_values(jn.reduce_mean(x, weights=2, where=w > 0), 2.5)
    assert_values(jn.reduce_mean(np.array([1, 2]), weights=np.array([3, 1])), 1.25)
    assert_values(jn.reduce_mean(jnp.array([1j, 3]), weights=np.array([1, 1])), 1.5 + 0.5j)
    assert jn.reduce_mean(x.astype(jnp.bfloat16), weights=w).dtype == jnp.bfloat16


def test_a_mean_of_nothing():
    x, none = jnp.array([[np.nan, 1.0], [2.0, 4.0]]), np.array([[False] * 2, [True] * 2])
    assert_values(jn.reduce_mean(x, 1, weights=none), [np.nan, 3])
    assert_values(jn.reduce_mean(x, 1, where=none, empty=-1), [-1, 3])
    assert_values(jn.reduce_mean(x[:0], 0, empty=np.array([5, 6])), [5, 6])
    for empty in (None, 0):
        gradient = jax.grad(lambda x, e=empty: jn.reduce_mean(x, 1, weights=none, empty=e).sum())(x)
        assert_values(gradient, [[0, 0], [0.5, 0.5]])
    whole = np.array([[1, 1], [2, 5]])
    assert jn.reduce_mean(whole, 1, where=none, empty=-1).tolist() == [-1, 3]
    assert jn.reduce_mean(whole[:0], empty=7) == 7


@pytest.mark.parametrize("how", ["shard_map", "unchecked", "vmap"])
def test_a_mean_over_uneven_shards(how, rng):
    x, w = normal(rng, (4, 6)) + 2, np.float32(rng.uniform(1, 9, (4, 6)))
    w *= np.arange(6) < np.array([[6], [0], [1], [3]])
    x[3, 5] = np.nan

    def over_shards(**options):
        def local(x, w):
            found = {key: w if key == "weights" else w > 0 for key in options}
            return jn.reduce_mean(x, axis_name="data", empty=0, **found)

        if how == "vmap":
            return lambda x, w: jax.vmap(local, axis_name="data")(x, w)[2]
        checked = {"mesh": make_mesh(), "check_vma": how == "shard_map"}
        return jax.shard_map(local, in_specs=P("data"), out_specs=P(), **checked)

    clean = np.nan_to_num(wide(x))
    right = np.average(clean, weights=w)
    found = jax.jit(jax.value_and_grad(over_shards(weights=True), (0, 1)))(x, w)
    assert_close(found, [right, w / w.sum(), (clean - right) / w.sum()])
    assert_close(jax.jit(over_shards(where=True))(x, w), clean[w > 0].mean())
    whole = np.int32(2**31 - 1 - np.arange(24).reshape(4, 6))
    assert jax.jit(over_shards(where=True))(whole, w) == whole[w > 0].sum(dtype="i8") // 10


def test_weights_that_sum_to_zero_count_as_empty():
    table, ids = np.float32([1, 2, 3, 4]), np.arange(4)
    bag = lambda table, weights: jn.embedding_bag(table, ids, weights, mode="mean")
    mean = functools.partial(jn.reduce_mean, empty=0.0)
    whole = lambda x, weights: mean(x, weights=weights)
    split = lambda x, weights: mean(x, weights=weights, axis_name="data")
    programs = [
        bag,
        whole,
        jax.shard_map(split, mesh=make_mesh(), in_specs=P("data"), out_specs=P()),
    ]
    for weights in np.float32([[2, 3, 6, -11], [1, -6, 2, 3]]) * np.float32([[1], [2.0**100]]):
        shards = jax.device_put((table, weights), jax.NamedSharding(make_mesh(), P("data")))
        assert jax.jit(whole)(*shards) == 0
        for program in programs:
            value, gradients = jax.jit(jax.value_and_grad(program, (0, 1)))(table, weights)
            assert value == 0 and not np.any(gradients)


@pytest.mark.parametrize("run", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_the_gradient_of_weights_near_overflow(run):
    x = np.float32([3e38, -3e38])
    of_bag = run(jax.grad(lambda w: jn.embedding_bag(x, np.arange(2), w, mode="mean")))
    assert_values(of_bag(np.float32([3, 1])), [3.75e37, -1.125e38])
    gradient = run(jax.grad(lambda w, dout: dout * jn.reduce_mean(x, weights=w)))
    assert_values(gradient(np.float32([3, 1]), np.float32(1)), [3.75e37, -1.125e38])
    assert_values(gradient(np.float32([3e30, 1e30]), np.float32(100)), [3.75e9, -1.125e10])
    assert_values(gradient(np.float32([3e-9, 1e-9]), np.float32(1e-9)), [3.75e37, -1.125e38])
    assert_values(gradient(np.float32([3e-9, 1e-9]), np.float32(0)), [0, 0])


def test_a_vector_of_weights_lies_along_the_reduced_axis(rng):
    x, weights = np.float32([[1, 2], [3, 4]]), np.float32([1, 3])
    assert_values(jn.reduce_mean(x, 0, weights=weights), [2.5, 3.5])
    assert_values(jn.reduce_mean(x, 0, weights=weights.reshape(2, 1)), [2.5, 3.5])
    assert_values(jn.reduce_mean(x, 0, weights=2.0), [2, 3])
    assert_values(jn.reduce_mean(x[:1], 0, weights=weights), [1, 2])
    cube = normal(rng, (3, 2, 4))
    assert_close(jn.reduce_mean(cube, -2, weights=weights), np.average(wide(cube), 1, weights))


def test_weights_that_would_cancel_are_an_error():
    x = np.float32([[1, 2], [3, 4], [5, 9]])
    with pytest.raises(ValueError, match=r"would cancel.* Reshape them to \(3, 1\).* \(1, 2\)"):
        jn.reduce_mean(x, 0, weights=np.float32([1, 0]))
    assert_values(jn.reduce_mean(x, 0, weights=np.float32([[1], [0], [1]])), [3, 5.5])
    assert_values(jn.reduce_mean(x, 0, weights=np.float32([[1, 0]]), empty=0.0), [3, 0])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("split", [False, True])
def test_the_maximum_of_a_computed_or_split_array_keeps_a_nan(split, axis):
    norms = jax.jit(lambda x: (jn.lp_norm(2 * x, np.inf, axis), jn.global_norm([x], ord=np.inf)))
    for place in [(0, 0), (200, 7), (511, 511)]:
        x = np.ones((512, 512), np.float32)
        x[place] = np.nan
        right = (2 * x).max(axis), np.nan
        x = jax.device_put(x, jax.NamedSharding(make_mesh(), P("data"))) if split else x
        assert_close(norms(x), right)


@pytest.mark.parametrize("order", [1.01, 1.3, 3, 7, 100])
@pytest.mark.parametrize("route", ["reference", "checked", "one_read", "native"])
def test_each_route_of_an_order_at_every_size(route, order, backend, monkeypatch, rng, request):
    if route == "checked":
        request.getfixturevalue("on_cpu")
    if route == "native" and backend != "native":
        pytest.skip("a route of the native library")
    if route == "checked" and order > lp_norm.HIGHEST_PLAIN_ORDER:
        pytest.skip("such powers do not fit float64")
    force(monkeypatch, "power_sum", route)
    x = normal(rng, (75, 70)) * np.float32(10.0 ** np.linspace(-33, 37.3, 75))[:, None]
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda row: jn.lp_norm(row, order))))
    value, gradient = both(x)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(value, np.float32(lp(x, order, 1)), rtol=1e-6)
    slope = (abs(wide(x)) / lp(x, order, 1)[:, None]) ** (order - 1)
    assert_close(gradient, np.sign(x) * np.where(abs(x) < 1.2e-38, 0, slope), 2e-5)
    x[:5] = 0
    x[1, 9], x[2, 9], x[3, [9, 20]], x[4, 9] = np.inf, np.nan, [np.nan, np.inf], -3e38
    value, gradient = both(x)
    np.testing.assert_allclose(value[:5], [0, np.inf, np.nan, np.nan, 3e38], rtol=1e-6)
    assert not gradient[0].any()
