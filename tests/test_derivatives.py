"""Derivatives of every op: of higher order, over masked padding, transposed, and their memory.

Each op meets a drawn share of the orders of `jvp` and `grad`. `JAXNORMS_TEST_ALL=1` runs them all.
"""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEST_ALL, assert_close, assert_values, normal, seeded, slow_if, wide
from jax import lax
from ops_table import OPS, scalar

import jaxnorms as jn

pytestmark = pytest.mark.usefixtures("default_promotion")

# The pullback of `clip_gradient` is not linear, and no formula has its two modes.
SMOOTH = [op for op in OPS if op.name != "clip_gradient"]
every_op = pytest.mark.parametrize("op", SMOOTH, ids=lambda op: op.name)
# Each word lists modes from the innermost: "f" for forward and "r" for reverse.
SECOND, THIRD = (["".join(x) for x in itertools.product("fr", repeat=n)] for n in (2, 3))


def along(mode, fun, tangents):
    """The derivative of a scalar function along `tangents`, as a function of the same arguments."""
    if mode == "f":
        return lambda *xs: jax.jvp(fun, xs, tuple(tangents))[1]
    return lambda *xs: sum(map(jnp.vdot, jax.grad(fun, range(len(xs)))(*xs), tangents))


def derivative(word, fun, op):
    for seed, mode in enumerate(word, 1):
        fun = along(mode, fun, op.args(seed))
    return fun


def in_a_scan(fun):
    return lambda *xs: lax.map(lambda x: fun(x, *xs[1:]), jnp.stack([xs[0]] * 2)).mean()


def in_float64(order, fun, op, args):
    """All modes give the same derivative of the plain formula."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        options = {"xla_cpu_experimental_ynn_fusion_type": ""}
        program = jax.jit(derivative("f" * order, fun, op), compiler_options=options)
        return float(program(*map(wide, args)))


def drawn(ops, name, count):
    """Each op with some words. Over the ops, all the words come up."""
    for i, op in enumerate(ops):
        thirds = list(seeded(name, op.name).choice(THIRD, count, replace=False))
        for word in SECOND + THIRD if TEST_ALL else [*SECOND[i % 2 :: 2][:count], *thirds]:
            yield pytest.param(op, word, id=f"{op.name}-{word}", marks=slow_if(len(word) > 2))


@pytest.mark.parametrize(("op", "word"), list(drawn(SMOOTH, "scan", 1)))
def test_inside_and_outside_a_scan(op, word):
    args = op.args()
    right = in_float64(len(word), scalar(op.plain), op, args)
    forms = [scalar(op)] * TEST_ALL + [in_a_scan(scalar(op))]
    for form in forms:
        found = jax.jit(derivative(word, form, op))(*args)
        np.testing.assert_allclose(found, right, rtol=2e-3, atol=2e-4)


@every_op
def test_an_op_that_only_the_outer_derivative_reaches(op):
    """The inner derivative is by another argument, and still rewrites the scan's body."""
    x, *others = op.args()

    def mixed(fun):
        scanned = lambda a, x: lax.map(lambda x: a * scalar(fun)(x, *others), x[None]).sum()
        return jax.jit(jax.vmap(jax.grad(lambda x: jax.grad(scanned)(1.0, x))))(x[None])

    assert_close(mixed(op), mixed(op.plain), 2e-5)


def test_the_hessian_of_a_search_in_a_scan():
    least = lambda x: jn.nearest(x[None], np.float32([[0], [10]]))[1] ** 2
    assert_values(jax.hessian(lambda x: lax.map(least, x).sum())(jnp.ones(1)), [[12]])


# The rows of this op are added up before they are clipped, so none is a slice of its own.
MASKABLE = [op for op in SMOOTH if op.name != "clip_selected_rows"]


@pytest.mark.parametrize(("op", "word"), list(drawn(MASKABLE, "padding", 2)))
def test_over_masked_padding(op, word):
    """An op that keeps no axis gets one from `vmap`. The padding's results are left out."""
    (at, axis), args = op.kept or (0, 0), [np.array(x) for x in op.args()]

    def loss(padding, *args):
        x = args[at] if op.kept else args[at][None]
        first = lax.slice_in_dim(x, 0, 1, axis=axis)
        x = jnp.concatenate([x, first + padding], axis)
        if op.name in ("l2_distance", "clip_by_bounds"):  # These have a second row for each.
            args = args[0], jnp.concatenate([args[1], args[1][:1]])
        call = lambda x: op(*args[:at], x, *args[at + 1 :])
        return scalar(
            lambda: jax.tree.map(lambda v: v[:-1], (call if op.kept else jax.vmap(call))(x))
        )()

    program = jax.jit(lambda padding: derivative(word, functools.partial(loss, padding), op)(*args))
    right = in_float64(len(word), scalar(op.plain), op, args)
    for padding in (0, np.nan, np.inf, -3e38, 1e20):
        found = program(np.float32(padding))
        np.testing.assert_allclose(found, right, rtol=2e-3, atol=2e-4, err_msg=str(padding))


@pytest.mark.parametrize("word", SECOND)
@pytest.mark.parametrize("padding", [np.nan, np.inf])
def test_elements_that_where_leaves_out(padding, word):
    picked = np.array([[True], [True], [True], [False]])

    def loss(x, scale):
        out, mean, variance = jn.batch_norm(x, scale, where=picked)
        rows = jn.layer_norm(jn.rms_norm(x.T, where=picked.T), where=picked.T).T
        chained = jn.reduce_mean(jn.l2_norm(out * 1, 1, keepdims=True), where=picked)
        return jnp.sin(jnp.where(picked, out + rows, 0)).sum() + (mean * variance).sum() + chained

    tangents = [np.float32([[1], [-2], [3], [1]]), np.float32([0.5])]
    second = jax.jit(along(word[1], along(word[0], loss, tangents), tangents))
    found, right = (
        second(np.float32([[1], [2], [4], [last]]), np.float32([2])) for last in (padding, 0)
    )
    assert abs(right) > 0.1
    assert_close(found, right, 1e-5)


def test_the_hessian_beside_a_missing_target():
    distance = lambda w: jn.l2_distance(np.float32([[0, 0], [np.nan, np.nan]]), w)[0]
    for inner, outer in itertools.product([jax.jacfwd, jax.jacrev], repeat=2):
        assert_values(
            outer(inner(distance))(np.float32([3, 4])), [[0.128, -0.096], [-0.096, 0.072]]
        )


@pytest.mark.parametrize("word", SECOND)
def test_a_nan_that_counts_still_shows(word):
    x, tangents = np.float32([[1, np.nan, 2]]), [np.float32([[1, 2, -3]])]
    for op in (jn.l2_norm, jn.layer_norm, jn.l2_normalize, lambda x: jn.lp_norm(x, 3)):
        loss = lambda x, op=op: jnp.sum(op(x) * np.float32([1, 2, 4]))
        assert np.isnan(along(word[1], along(word[0], loss, tangents), tangents)(x))


@every_op
def test_a_pullback_can_be_transposed(op):
    args, tangents = op.args(), op.args(seed=1)

    @jax.jit
    def pushed(args, tangents):
        out, pullback = jax.vjp(op, *args)
        first_alone = jax.linear_transpose(lambda dout: pullback(dout)[0], out)(tangents[0])
        return jax.linear_transpose(pullback, out)(tangents), first_alone

    first = lambda x: op.plain(x, *args[1:])
    right = jax.jit(
        lambda: (jax.jvp(op.plain, args, tangents)[1], jax.jvp(first, args[:1], tangents[:1])[1])
    )()
    assert_close(pushed(args, tangents), right, 2e-5)


def test_a_pullback_in_a_linear_solver():
    x = np.float32([3, 4])
    back = jax.vjp(lambda x: 0.05 * x * jn.l2_norm(x), x)[1]
    assert_values(jax.scipy.sparse.linalg.gmres(lambda v: v - back(v)[0], x)[0], [6, 8], 1e-5)
    with pytest.raises((AssertionError, NotImplementedError)):
        jax.linear_transpose(jax.vjp(lambda x: jn.clip_gradient(x, 1.0), x)[1], x)((x,))


@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e15, 1e30])
@every_op
def test_the_range_of_tangents_and_gradients(op, size):
    """The data and its tangents are scaled alike, and the cotangents are far from 1."""
    count = 2 if re.search("distance|pairwise|near|similar", op.name) else 1
    scaled = lambda xs: [np.float32(size ** (i < count) * wide(x)) for i, x in enumerate(xs)]
    args, tangents = scaled(op.args()), scaled(op.args(seed=1))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        right = jax.device_get(_both_modes(op.plain)(*jax.tree.map(wide, (args, tangents))))
    fits = lambda x: 1e-34 < abs(x).max() < 1e37
    if not all(map(fits, jax.tree.leaves(right[0]))):
        return
    for found, exact in zip(
        *map(jax.tree.leaves, (_both_modes(op)(args, tangents), right)), strict=True
    ):
        if fits(exact):
            assert_close(found, exact, 1e-4)


@functools.cache
def _both_modes(fun):
    def run(args, tangents):
        out, pullback = jax.vjp(fun, *args)
        douts = jax.tree.map(lambda x: 1e-8 * normal(seeded(x.shape), x.shape).astype(x.dtype), out)
        return out, jax.jvp(fun, args, tangents)[1], pullback(douts)[0]

    return jax.jit(run)


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
@pytest.mark.parametrize("features", [2, 12])
def test_distances_at_the_ends_of_the_range(features, planned_as):
    point = np.pad(np.float32([3, 4]), (0, features - 2))
    x = np.float32(point * np.array([[1e30], [1e-30], [3e37], [1], [0]]))
    distances = lambda x: jn.pairwise_distance(x, np.zeros((1, features), np.float32))[:, 0]
    np.testing.assert_allclose(
        jax.jvp(distances, [x], [x])[1], [5e30, 5e-30, 1.5e38, 5, 0], rtol=1e-6
    )
    for dout in (1e-8, 1, 1e12):
        (found,) = jax.jit(jax.vjp(distances, x)[1])(np.full(5, dout, np.float32))
        assert_close(found, dout * point / 5 * np.array([[1], [1], [1], [1], [0]]))


def temporaries(fun, *args):
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


def assert_lean(ours, plain, *args, beside=1e6):
    """The tangent holds at most twice what the gradient does, or what the plain tangent does."""
    push = lambda fun: lambda xs, tangents: jax.jvp(fun, xs, tangents)
    pull = lambda xs, douts: (lambda out, pullback: (out, pullback(douts)))(*jax.vjp(ours, *xs))
    allowed = 2 * temporaries(pull, args, jax.eval_shape(ours, *args))
    allowed = max(allowed, temporaries(push(plain), args, args) if plain else 0)
    assert temporaries(push(ours), args, args) <= allowed + beside


array = lambda *shape: jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.slow
@every_op
def test_the_temporaries_of_a_tangent(op, on_cpu, fused):
    op = op.resized(3000, 200)
    args = [array(*shape) for shape in op.shapes]
    assert_lean(op, op.plain, *args)
    for i in {0, len(args) - 1}:
        axes = [0 if j == i else None for j in range(len(args))]
        batched = [array(20, *x.shape) if j == i else x for j, x in enumerate(args)]
        # The gradient of a clipped sum holds no copy of the examples, so its tangent is held to the
        # plain one. Beside that it has ten numbers for each of the 60,000 examples.
        beside = 40 * 60_000 if op.name == "clipped_sum" else 1e6
        assert_lean(jax.vmap(op, axes), jax.vmap(op.plain, axes), *batched, beside=beside)


def test_tangents_that_hold_no_row_for_each_pair(on_cpu, fused):
    assert_lean(lambda *xs: jn.k_nearest(*xs, 1000)[1], None, array(4000, 256), array(20_000, 256))
    each = jax.vmap(jn.squared_l2_distance, (None, 0))
    assert_lean(each, None, array(100_000, 128), array(100, 128))
    ids = np.zeros((4096, 200), np.int32)
    assert_lean(lambda table: jn.embedding_bag(table, ids), None, array(50_000, 128))
