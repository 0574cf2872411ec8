"""Mistakes get an error while tracing that names the op, the argument and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnorms as jn
from jaxnorms import optim, paddle

X, IDS = np.ones((3, 2), np.float32), np.arange(3)
SPARSE, SGD = jn.SelectedRows(IDS, X, 5), optax.sgd(0.1)

# Each takes the array and then `axis`.
WITH_AXIS = {
    "l1_norm": jn.l1_norm,
    "l2_norm": jn.l2_norm,
    "lp_norm": lambda x, axis: jn.lp_norm(x, 3, axis),
    "squared_l2_norm": jn.squared_l2_norm,
    "l2_normalize": jn.l2_normalize,
    "reduce_mean": jn.reduce_mean,
    "rms_norm": lambda x, axis: jn.rms_norm(x, axis=axis),
    "layer_norm": lambda x, axis: jn.layer_norm(x, axis=axis),
    "squared_l2_distance": lambda x, axis: jn.squared_l2_distance(x, X, axis),
    "l2_distance": lambda x, axis: jn.l2_distance(x, X, axis),
    "clip_by_norm": lambda x, axis: jn.clip_by_norm(x, 1.0, axis),
}
CLIPS = {
    "clip_by_norm": lambda bound: jn.clip_by_norm(X, bound),
    "clip_by_global_norm": lambda bound: jn.clip_by_global_norm([X], bound),
    "clipped_sum": lambda bound: jn.clipped_sum([X], bound),
    "clip_gradient": lambda bound: jn.clip_gradient([X], bound),
    "optim.clip_by_global_norm": optim.clip_by_global_norm,
    "optim.guard": lambda bound: optim.guard(SGD, bound),
}


def assert_raises(error, pattern, fun):
    with pytest.raises(error, match=pattern):
        jax.eval_shape(fun)


@pytest.mark.parametrize("op", WITH_AXIS)
def test_bad_arrays(op):
    for x, remedy in [
        ([1.0, 2.0], "a list. Convert it with jnp.asarray"),
        ("abc", "'abc'. Pass a JAX or NumPy array"),
        (None, "None. Pass a JAX or NumPy array"),
        ({"w": X}, "a dict. Pass one array"),
        (np.array(["a"]), "Pass a JAX or NumPy array of numbers"),
        (jax.random.key(0), "Pass a JAX or NumPy array of numbers"),
    ]:
        assert_raises(TypeError, f"^{op}: `x` must be.*{remedy}", lambda x=x: WITH_AXIS[op](x, 0))


@pytest.mark.parametrize("op", WITH_AXIS)
def test_bad_axes(op):
    for axis, error, remedy in [
        (2, ValueError, r"out of range for shape \(3, 2\). Use axes from -2 to 1"),
        ((0, -3), ValueError, "out of range"),
        ([1, -1], ValueError, "repeats an axis"),
        (1.0, TypeError, "Pass an int"),
        (True, TypeError, "Pass an int"),
        ("rows", TypeError, "Pass an int"),
    ]:
        assert_raises(
            error, f"^{op}: `axis` is .*{remedy}", lambda axis=axis: WITH_AXIS[op](X, axis)
        )
    with pytest.raises(TypeError, match=f"^{op}: `axis` must be known.*static_argnames"):
        jax.jit(WITH_AXIS[op])(X, 0)


@pytest.mark.parametrize("op", CLIPS)
def test_bad_thresholds(op):
    for bound in (0, -1.0, np.nan, np.float32(-1), np.array(0.0), -np.inf):
        assert_raises(ValueError, f"^{op}: `max_norm` is .*above 0", lambda b=bound: CLIPS[op](b))
    takes_prefix = op in ("clip_by_global_norm", "clipped_sum")
    for bound in (None, "1", True, 1j, ["1"] if takes_prefix else [1.0]):
        assert_raises(
            TypeError, f"^{op}: `max_norm` is .*real number", lambda b=bound: CLIPS[op](b)
        )
    shape = "of shape .* does not broadcast" if op == "clip_by_norm" else "must be a scalar"
    assert_raises(ValueError, f"^{op}: `max_norm` {shape}", lambda: CLIPS[op](jnp.ones(2)))


def first_row(table):
    return table["t"][0].sum()


@pytest.mark.parametrize(
    ("error", "pattern", "fun"),
    [
        (
            ValueError,
            r"squared_l2_distance: `x` of shape \(3, 1\) and `y` of shape \(3,\)",
            lambda: jn.squared_l2_distance(X[:, :1], X[:, 0]),
        ),
        (ValueError, "l2_distance: .* do not fit", lambda: jn.l2_distance(X, X[:2])),
        (ValueError, "l2_distance: .* do not fit", lambda: jn.l2_distance(X[0], X)),
        (TypeError, "l2_distance: `y` must be", lambda: jn.l2_distance(X, None)),
        (TypeError, "l1_norm: `dtype`", lambda: jn.l1_norm(X, dtype=int)),
        (TypeError, "l1_norm: `dtype`", lambda: jn.l1_norm(X, dtype="nonsense")),
        (TypeError, r"l1_norm: .*\.to_dense", lambda: jn.l1_norm(SPARSE)),
        (
            TypeError,
            "l1_norm: `keepdims` must be known",
            lambda: jn.l1_norm(X, keepdims=jnp.ones((), bool)),
        ),
        (ValueError, "l2_normalize: `eps` is -1", lambda: jn.l2_normalize(X, eps=-1)),
        (ValueError, "rms_norm: `eps` is -1", lambda: jn.rms_norm(X, eps=-1)),
        (
            ValueError,
            r"rms_norm: `scale` of shape \(3,\).*shape \(2,\)",
            lambda: jn.rms_norm(X, X[:, 0]),
        ),
        (ValueError, "layer_norm: `bias` of shape", lambda: jn.layer_norm(X, None, X.T)),
        (TypeError, "layer_norm: `x` is complex", lambda: jn.layer_norm(X * 1j)),
        (ValueError, "group_norm: `num_groups` is 3.* 2 channels", lambda: jn.group_norm(X, 3)),
        (ValueError, "group_norm: `num_groups`", lambda: jn.group_norm(X, 0)),
        (TypeError, "group_norm: `num_groups`", lambda: jn.group_norm(X, X[0])),
        (ValueError, r"group_norm: `scale` has shape \(3,\)", lambda: jn.group_norm(X, 1, X[:, 0])),
        (ValueError, "group_norm: .*a batch axis", lambda: jn.group_norm(X, 1, channel_axis=0)),
        (ValueError, "group_norm: .*`batch_dims=0`", lambda: jn.group_norm(X[0], 1)),
        (
            ValueError,
            r"batch_norm: `bias` has shape \(1, 2\)",
            lambda: jn.batch_norm(X, None, X[:1]),
        ),
        (ValueError, "batch_norm: `channel_axis`", lambda: jn.batch_norm(X, channel_axis=2)),
        (ValueError, "batch_norm: `x` is a scalar", lambda: jn.batch_norm(1.0)),
        (ValueError, "batch_norm: `eps`", lambda: jn.batch_norm(X, eps=-1)),
        (ValueError, "batch_norm: `axis_name`", lambda: jn.batch_norm(X, axis_name="batch")),
        (TypeError, "batch_norm: `x` is complex", lambda: jn.batch_norm(X * 1j)),
        (TypeError, "reduce_mean: `dtype`", lambda: jn.reduce_mean(X, dtype=int)),
        (TypeError, "reduce_mean: `dtype`", lambda: jn.reduce_mean(X * 1j, dtype=float)),
        (ValueError, "reduce_mean: .*no elements", lambda: jn.reduce_mean(IDS[:0])),
        (ValueError, "reduce_mean: .*jax_enable_x64", lambda: jn.reduce_mean(IDS * 2**40)),
        (
            ValueError,
            "reduce_mean: .*jax_enable_x64",
            lambda: jn.reduce_mean(jnp.zeros((2**16, 2**15), "int8")),
        ),
        (TypeError, "reduce_mean: `where` must be boolean", lambda: jn.reduce_mean(X, where=X)),
        (ValueError, "reduce_mean: `where` of shape", lambda: jn.reduce_mean(X, where=IDS > 0)),
        (
            ValueError,
            r"clipped_sum: `tree\['b'\]` has 2 examples, but `tree\['a'\]` has 3",
            lambda: jn.clipped_sum({"a": X, "b": X.T}, 1),
        ),
        (
            ValueError,
            r"clipped_sum: `tree\[0\]` .* example axis",
            lambda: jn.clipped_sum([X[0, 0]], 1),
        ),
        (ValueError, r"clipped_sum: `tree\[0\]` .* jax.vmap", lambda: jn.clipped_sum([SPARSE], 1)),
        (
            ValueError,
            "clipped_sum: `where` has shape",
            lambda: jn.clipped_sum(X, 1, where=X[0] > 0),
        ),
        (
            ValueError,
            "pairwise.*: .*numbers of features",
            lambda: jn.pairwise_squared_l2_distance(X, X.T),
        ),
        (ValueError, r"pairwise.*: .*\(N, D\)", lambda: jn.pairwise_squared_l2_distance(X[0], X)),
        (
            ValueError,
            "pairwise.*: `method`",
            lambda: jn.pairwise_squared_l2_distance(X, method="fast"),
        ),
        (ValueError, "nearest: `codebook` .* is empty", lambda: jn.nearest(X, X[:0])),
        (ValueError, r"nearest: .*\(M, D\)", lambda: jn.nearest(X, X[0])),
        (
            TypeError,
            "SelectedRows: `rows` must hold integer ids",
            lambda: jn.SelectedRows(X[:, 0], X, 5),
        ),
        (ValueError, "SelectedRows: `rows` has shape", lambda: jn.SelectedRows(IDS[:2], X, 5)),
        (ValueError, "SelectedRows: `height` is -1", lambda: jn.SelectedRows(IDS, X, -1)),
        (TypeError, "SelectedRows: `height` is 5.0", lambda: jn.SelectedRows(IDS, X, 5.0)),
        (
            TypeError,
            "SelectedRows: `height` must be known",
            lambda: jn.SelectedRows(IDS, X, jnp.ones((), int)),
        ),
        (ValueError, "SelectedRows: .*jax_enable_x64", lambda: jn.SelectedRows(IDS, X, 2**31)),
        (ValueError, "SelectedRows: cannot add shapes", lambda: X + SPARSE),
        (ValueError, "SelectedRows: .*by a scalar", lambda: SPARSE * X[0]),
        (TypeError, "embedding_lookup: `ids` must hold integer", lambda: jn.embedding_lookup(X, X)),
        (
            ValueError,
            "sparse_grad: `sparse` chooses no leaf",
            lambda: jn.sparse_grad(first_row, False)({"t": X}),
        ),
        (
            ValueError,
            "sparse_grad: `sparse` is not a prefix",
            lambda: jn.sparse_grad(first_row, {"u": True})({"t": X}),
        ),
        (
            TypeError,
            "sparse_grad: `sparse` gives 't'",
            lambda: jn.sparse_grad(first_row, "t")({"t": X}),
        ),
        (
            TypeError,
            "sparse_grad: .*not a float table",
            lambda: jn.sparse_grad(first_row, True)({"t": IDS}),
        ),
        (
            ValueError,
            "sparse_grad: `argnums` is 1",
            lambda: jn.sparse_grad(first_row, True, 1)({"t": X}),
        ),
        (ValueError, "lp_norm: `ord` is 0.5.*1 or more", lambda: jn.lp_norm(X, 0.5)),
        (ValueError, "lp_norm: `ord` is nan", lambda: jn.lp_norm(X, np.nan)),
        (TypeError, "lp_norm: `ord` is 'fro'", lambda: jn.lp_norm(X, "fro")),
        (TypeError, "lp_norm: `ord` must be known", lambda: jn.lp_norm(X, jnp.ones(()))),
        (ValueError, "leaf_norms: `ord` is 3.*lp_norm", lambda: jn.leaf_norms(X, ord=3)),
        (ValueError, "global_norm: `ord` is -inf", lambda: jn.global_norm(X, ord=-np.inf)),
        (ValueError, "reduce_mean: `weights` of shape", lambda: jn.reduce_mean(X, weights=IDS)),
        (TypeError, "reduce_mean: `weights` is complex", lambda: jn.reduce_mean(X, weights=1j)),
        (ValueError, "reduce_mean: `empty` of shape", lambda: jn.reduce_mean(X, empty=X)),
        (TypeError, "reduce_mean: `empty` is .*int32", lambda: jn.reduce_mean(IDS, empty=np.nan)),
        (ValueError, "reduce_mean: `axis_name` 'i'", lambda: jn.reduce_mean(X, axis_name="i")),
        (ValueError, "clip_by_norm: `max_norm` holds -1", lambda: jn.clip_by_norm(X, -X[0], 0)),
        (
            ValueError,
            "clip_by_global_norm: `norm` is -1",
            lambda: jn.clip_by_global_norm(X, 1, norm=-1),
        ),
        (
            ValueError,
            "clip_by_global_norm: `norm` is not like",
            lambda: jn.clip_by_global_norm([X], [1], norm=2),
        ),
        (ValueError, "optim.guard: `spike` is 1.*above 1", lambda: optim.guard(SGD, 1, spike=1)),
        (ValueError, "optim.guard: `window` is 0", lambda: optim.guard(SGD, 1, window=0)),
        (TypeError, "optim.guard: `max_skips` is 1.5", lambda: optim.guard(SGD, 1, max_skips=1.5)),
        (TypeError, "embedding_bag: `ids` must hold integer", lambda: jn.embedding_bag(X, X)),
        (ValueError, "embedding_bag: `weights` has shape", lambda: jn.embedding_bag(X, IDS, X)),
        (
            ValueError,
            "embedding_bag: `mode` is 'max'",
            lambda: jn.embedding_bag(X, IDS, mode="max"),
        ),
        (ValueError, "embedding_bag: `ids` is a scalar", lambda: jn.embedding_bag(X, 0)),
        (ValueError, "SelectedRows.merge: `max_rows` is 0", lambda: SPARSE.merge(0)),
        (
            ValueError,
            "sparse_grad: `max_rows` is 0",
            lambda: jn.sparse_grad(first_row, True, max_rows=0),
        ),
        (TypeError, "accumulate: .*Start from a dense total", lambda: jn.accumulate(SPARSE, X)),
        (ValueError, r"accumulate: `total\[0\]` has shape", lambda: jn.accumulate([X], [SPARSE])),
        (
            TypeError,
            "optim.rowwise_adagrad: .*optim.lazy",
            lambda: optim.rowwise_adagrad(1).update(SPARSE, [0, 0]),
        ),
        (ValueError, "k_nearest: `k` is 0", lambda: jn.k_nearest(X, X, 0)),
        (TypeError, "k_nearest: `k` must be known", lambda: jn.k_nearest(X, X, jnp.ones((), int))),
        (ValueError, "k_nearest: `metric` is 'dot'", lambda: jn.k_nearest(X, X, 1, metric="dot")),
        (ValueError, "k_nearest: `where` of shape", lambda: jn.k_nearest(X, X, 1, where=X[0] > 0)),
        (ValueError, "k_nearest: .*numbers of features", lambda: jn.k_nearest(X, X.T, 1)),
        (TypeError, "k_nearest: .*complex", lambda: jn.k_nearest(X, X * 1j, 1, metric="l1")),
        (
            ValueError,
            "pairwise_distance: `metric`",
            lambda: jn.pairwise_distance(X, metric="inner_product"),
        ),
        (
            ValueError,
            "pairwise_distance: .*no 'l1'",
            lambda: jn.pairwise_distance(X, metric="l1", method="matmul"),
        ),
        (TypeError, "optim.lazy: `inner` is a function", lambda: optim.lazy(first_row)),
        (
            ValueError,
            "paddle.squared_l2_distance: .* do not fit",
            lambda: paddle.squared_l2_distance(X[0], X[0]),
        ),
        (
            ValueError,
            "paddle.squared_l2_distance: .* do not fit",
            lambda: paddle.squared_l2_distance(X[:1], X),
        ),
        (ValueError, "paddle.reduce_mean: `dim` .* repeats", lambda: paddle.reduce_mean(X, [0, 0])),
        (ValueError, "paddle.reduce_mean_grad: `dout`", lambda: paddle.reduce_mean_grad(X, X, 0)),
    ],
)
def test_other_mistakes(error, pattern, fun):
    assert_raises(error, "^" + pattern, fun)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "group_norm", "batch_norm"])
def test_a_mask_that_does_not_fit(name):
    op = lambda where: getattr(jn, name)(
        np.ones((3, 4)), *[2] * (name == "group_norm"), where=where
    )
    misfit = rf"{name}: `where` of shape \(3,\) does not broadcast to `x` of shape \(3, 4\)"
    assert_raises(ValueError, misfit, lambda: op(np.ones(3, bool)))
    assert_raises(TypeError, f"{name}: `where` must be boolean", lambda: op(np.ones(4)))
