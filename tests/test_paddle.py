"""Paddle's recorded results, and the differences from them that are meant."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, assert_values, wide

import jaxnorms
from jaxnorms import SelectedRows, paddle

with np.load(ROOT / "tests/data/paddle_vectors.npz") as file:
    DATA = dict(file)
CASES = {case["name"]: case for case in json.loads(str(DATA["manifest"]))}

# Each has a test of its own below.
DIFFERENT = {
    "l1_norm.nan_v1",
    "l1_norm.subnormal",
    "reduce_mean.sum_overflow",
    "reduce_mean.i32_overflow_v1",
    "reduce_mean.i32_overflow_v3",
    "clip_by_norm.all_zero_v1",
    "clip_by_norm.squares_underflow_v1",
    "clip_by_norm.huge_1e20",
    "clip_by_norm.huge_1e30",
    "clip_by_norm_selected_rows.all_cancel_v1",
    "clip_by_global_norm.huge_1e20",
}

pytestmark = pytest.mark.usefixtures("x64", "beyond_tiny")


def recording(name):
    arrays = {k.removeprefix(name + "/"): v for k, v in DATA.items() if k.startswith(name + "/")}
    return CASES[name]["attrs"], arrays


def recordings(op):
    names = [name for name, case in CASES.items() if case["op"] == op and name not in DIFFERENT]
    return pytest.mark.parametrize("name", names)


def assert_recorded(actual, recorded):
    recorded = np.atleast_1d(recorded)  # Paddle 3 gives a full reduction shape ()
    assert (actual.shape, actual.dtype) == (recorded.shape, recorded.dtype)
    if recorded.dtype.kind == "i":
        np.testing.assert_array_equal(actual, recorded)
    else:
        assert_close(actual, recorded, 1e-13 if recorded.dtype == np.float64 else 3e-6)


@recordings("l1_norm")
def test_l1_norm(name):
    _, a = recording(name)
    out, pullback = jax.vjp(paddle.l1_norm, a["x"])
    assert_recorded(out, a["out"])
    assert_recorded(pullback(a["dout"])[0], a["dx"])


@recordings("squared_l2_distance")
def test_squared_l2_distance(name):
    _, a = recording(name)
    (difference, out), pullback = jax.vjp(paddle.squared_l2_distance, a["x"], a["y"])
    dx, dy = pullback((jnp.zeros_like(difference), a["dout"]))
    for key, actual in {"sub_result": difference, "out": out, "dx": dx, "dy": dy}.items():
        assert_recorded(actual, a[key])


@recordings("reduce_mean")
def test_reduce_mean(name):
    attrs, a = recording(name)
    dout = np.atleast_1d(a["dout"])
    assert_recorded(paddle.reduce_mean(a["x"], **attrs), a["out"])
    assert_recorded(paddle.reduce_mean_grad(a["x"], dout, **attrs), a["dx"])
    assert_recorded(paddle.reduce_mean(a["ddx"], **attrs), a["ddout"])
    if a["x"].dtype.kind == "f":
        pullback = jax.vjp(lambda x: paddle.reduce_mean(x, **attrs), a["x"])[1]
        (dx,), second = jax.vjp(pullback, dout)
        assert_recorded(dx, a["dx"])
        assert_recorded(second((a["ddx"],))[0], a["ddout"])


@recordings("clip_by_norm")
def test_clip_by_norm(name):
    attrs, a = recording(name)
    assert_recorded(paddle.clip_by_norm(a["x"], **attrs), a["out"])


@recordings("clip_by_norm_composed")
def test_clip_by_norm_gradient(name):
    attrs, a = recording(name)
    out, pullback = jax.vjp(lambda x: paddle.clip_by_norm(x, **attrs), a["x"])
    assert_recorded(out, a["out"])
    assert_recorded(pullback(a["dout"])[0], a["dx"])


@recordings("clip_by_norm_selected_rows")
def test_clip_selected_rows(name):
    attrs, a = recording(name)
    out = paddle.clip_by_norm(
        SelectedRows(a["rows"], a["values"], attrs["height"]), attrs["max_norm"]
    )
    order, count = np.argsort(a["out_rows"]), len(a["out_rows"])
    assert_recorded(out.rows[:count], a["out_rows"][order])
    assert_recorded(out.values[:count], a["out_values"][order])
    assert np.all(out.rows[count:] == attrs["height"])
    assert not out.values[count:].any()


def leaves(prefix, attrs, a):
    return [
        a[f"{prefix}{i}"]
        if height is None
        else SelectedRows(a[f"{prefix}{i}_rows"], a[f"{prefix}{i}_values"], height)
        for i, height in enumerate(attrs["heights"])
        if attrs["need_clip"][i]
    ]


@recordings("clip_by_global_norm")
def test_clip_by_global_norm(name):
    attrs, a = recording(name)
    clipped, norm = jaxnorms.clip_by_global_norm(leaves("g", attrs, a), attrs["clip_norm"])
    assert_recorded(norm[None], a["global_norm"])
    for pair in zip(clipped, leaves("out", attrs, a), strict=True):
        assert_recorded(*(x.to_dense() if isinstance(x, SelectedRows) else x for x in pair))


@pytest.mark.parametrize("label", ["all_zero_v1", "squares_underflow_v1", "huge_1e30"])
def test_a_norm_within_the_bound_changes_nothing(label):
    attrs, a = recording(f"clip_by_norm.{label}")
    np.testing.assert_array_equal(paddle.clip_by_norm(a["x"], **attrs), a["x"])
    np.testing.assert_array_equal(paddle.clip_by_norm(a["x"], np.inf), a["x"])


def test_rows_that_cancel_give_zeros():
    attrs, a = recording("clip_by_norm_selected_rows.all_cancel_v1")
    out = paddle.clip_by_norm(SelectedRows(a["rows"], a["values"], attrs["height"]), 1.0)
    np.testing.assert_array_equal(out.values, np.zeros((2, 4)))


def test_huge_values_are_clipped_not_zeroed():
    _, a = recording("clip_by_norm.huge_1e20")
    assert_close(paddle.clip_by_norm(a["x"], 1.0), wide(a["x"]) / np.linalg.norm(wide(a["x"])))

    grads = leaves("g", *recording("clip_by_global_norm.huge_1e20"))
    norm = np.sqrt(sum(np.sum(wide(g) ** 2) for g in grads))
    assert_close(jaxnorms.clip_by_global_norm(grads, 1.0), ([wide(g) / norm for g in grads], norm))


@pytest.mark.parametrize("version", ["v1", "v3"])
def test_an_integer_mean_does_not_wrap(version):
    attrs, a = recording(f"reduce_mean.i32_overflow_{version}")
    exact = a["x"].astype(np.int64).sum(0) // 3
    assert_recorded(paddle.reduce_mean(a["x"], **attrs), exact.astype(np.int32))
    assert_recorded(paddle.reduce_mean_grad(a["x"], a["dout"], **attrs), a["dx"])


def test_a_float_mean_does_not_overflow():
    attrs, a = recording("reduce_mean.sum_overflow")
    assert_close(paddle.reduce_mean(a["x"], **attrs), wide(a["x"]).mean(0))
    assert_recorded(paddle.reduce_mean_grad(a["x"], a["dout"], **attrs), a["dx"])


def test_the_l1_gradient_at_nan_is_nan():
    _, a = recording("l1_norm.nan_v1")
    (dx,) = jax.vjp(paddle.l1_norm, a["x"])[1](a["dout"])
    assert_recorded(dx, np.where(np.isnan(a["x"]), np.float32(np.nan), a["dx"]))


def test_subnormals_are_kept_or_flushed():
    _, a = recording("l1_norm.subnormal")
    assert 0 <= np.asarray(paddle.l1_norm(a["x"]))[0] <= a["out"][0]


def test_no_rows_give_an_empty_result():
    difference, out = paddle.squared_l2_distance(np.zeros((0, 3)), np.zeros((1, 3)))
    assert (difference.shape, out.shape) == ((0, 3), (0, 1))
    empty = SelectedRows(np.zeros(0, int), np.zeros((0, 3)), 5)
    assert paddle.clip_by_norm(empty, 1.0).values.shape == (0, 3)


def test_sub_result_has_a_gradient():
    loss = lambda x, y: paddle.squared_l2_distance(x, y)[0].sum()
    dx, dy = jax.grad(loss, (0, 1))(np.ones((3, 2)), np.ones((1, 2)))
    assert_values(dx, np.ones((3, 2)))
    assert_values(dy, [[-3, -3]])


def test_an_empty_dim_means_all():
    assert_values(paddle.reduce_mean(np.array([[1.0, 2.0], [3.0, 6.0]]), []), [3])
