"""The norms, distances and means, against NumPy in float64."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_close, assert_values, isas, normal, wide
from jax.test_util import check_grads

import jaxnorms

pytestmark = pytest.mark.usefixtures("beyond_tiny")


def _l2(x, axis, keepdims=True):
    return np.sqrt(np.sum(abs(x) ** 2, axis, keepdims=keepdims))


def _over(a, b):
    return np.divide(a, b, out=np.zeros_like(a), where=b != 0)


# Each op's value with kept axes, and its gradient for a cotangent of one. A distance is to zero.
REFERENCE = {
    "l1_norm": lambda x, a: (np.sum(abs(x), a, keepdims=True), _over(x.conj(), abs(x))),
    "squared_l2_norm": lambda x, a: (_l2(x, a) ** 2, 2 * x.conj()),
    "l2_norm": lambda x, a: (_l2(x, a), _over(x.conj(), _l2(x, a))),
    "reduce_mean": lambda x, a: (
        (mean := np.mean(x, a, keepdims=True)),
        np.full_like(x, mean.size / x.size),
    ),
}
NORM_OF = {"squared_l2_distance": "squared_l2_norm", "l2_distance": "l2_norm"}
NAMES = [*REFERENCE, *NORM_OF]


def check(name, rng, shapes_and_axes, dtype):
    """Compares values and gradients, for all the shapes in one program."""
    op, arity = getattr(jaxnorms, name), 1 + (name in NORM_OF)
    # The offset keeps means away from zero, where they have no relative precision.
    inputs = [
        [(normal(rng, shape, dtype) + 3 - i).astype(dtype) for i in range(arity)]
        for shape, _ in shapes_and_axes
    ]

    def run(inputs):
        for args, (_, axis) in zip(inputs, shapes_and_axes, strict=True):
            out, pullback = jax.vjp(lambda *xs, axis=axis: op(*xs, axis, keepdims=True), *args)
            yield out, pullback(jnp.ones_like(out))

    results = jax.jit(lambda inputs: list(run(inputs)))(inputs)
    for args, (_, axis), (out, grads) in zip(inputs, shapes_and_axes, results, strict=True):
        x = wide(args[0]) - (wide(args[1]) if arity == 2 else 0)
        value, gradient = REFERENCE[NORM_OF.get(name, name)](np.asarray(x), axis)
        assert out.dtype == (dtype if name == "reduce_mean" else jnp.finfo(dtype).dtype)
        assert all(g.dtype == dtype for g in grads)
        assert_close((out, grads), (value, [gradient, -gradient][:arity]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_dtypes_and_axes(name, dtype, rng, x64):
    axes = [None, 0, 1, -1, (0, 1), (1, 2), (0, 2), ()]
    check(name, rng, [((), None), *(((5, 19, 35), axis) for axis in axes)], dtype)


@pytest.mark.parametrize("name", NAMES)
def test_awkward_sizes(name, rng):
    # Either side of a vector, an unrolled loop, a run, a tile and a slab.
    sizes = [1, 7, 8, 9, 17, 31, 33, 199, 1128, 2047, 2049]
    cases = [((size,), None) for size in [*sizes, 65535, 131071, 131073]]
    cases += [((size, 3), 0) for size in sizes] + [((515, size), 0) for size in sizes[1::2]]
    check(name, rng, [*cases, ((2049, 9), 1), ((513, 2049), 0)], np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_empty(name):
    op = getattr(jaxnorms, name)
    fun = (lambda x, axis: op(x, x, axis)) if name in NORM_OF else op
    x = jnp.zeros((0, 3))
    assert_values(fun(x, 0), [np.nan if name == "reduce_mean" else 0] * 3)
    assert fun(x, 1).shape == (0,)
    assert jax.grad(lambda x: fun(x, 0).sum())(x).shape == (0, 3)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", [*NAMES, "clip_by_norm", "l2_normalize"])
@pytest.mark.slow
def test_two_orders_against_finite_differences(name, dtype, rng, x64):
    args = [normal(rng, (3, 199), dtype)]
    args += [normal(rng, (1, 199), dtype)] if name in NORM_OF else []
    args += [np.float64(2)] if name == "clip_by_norm" else []
    check_grads(jax.jit(lambda *xs: getattr(jaxnorms, name)(*xs, axis=1)), args, order=2, eps=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((30_000_000,), 0), ((15_000_000, 2), 0), ((2, 15_000_000), 1), ((300_000, 100), 0)],
)
def test_long_sums_do_not_drift(shape, axis, dtype):
    x = jnp.full(shape, 0.1, dtype)
    value, count = float(np.asarray(0.1, dtype)), shape[axis]
    for op, right in [
        (jaxnorms.reduce_mean, value),
        (jaxnorms.l1_norm, value * count),
        (jaxnorms.l2_norm, value * count**0.5),
    ]:
        np.testing.assert_allclose(op(x, axis, dtype=np.float32), right, rtol=2e-6)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis", "axes"),
    [
        ((9,), (9,), "row", 0),
        ((), (), "row", None),
        ((4, 3, 9), (4, 3, 9), "row", (1, 2)),
        ((4, 3, 9), (1, 3, 9), "row", (1, 2)),
        ((4, 3, 9), (3, 9), "row", (1, 2)),
        ((4, 3, 9), (), "row", (1, 2)),
        ((1, 9), (4, 9), "row", 1),
        ((4, 1, 9), (1, 3, 9), -1, 2),
        ((4, 3, 9), (4, 1, 9), -1, 2),
        ((4, 3, 9), (1, 3, 9), -1, 2),
        ((2, 4, 3, 5, 9), (2, 1, 3, 5, 9), 3, 3),
        ((2, 4, 3, 9), (1, 4, 1, 9), 3, 3),
        ((4, 9), (1, 9), 0, 0),
        ((4, 9), (4, 1), None, None),
    ],
)
def test_distances_broadcast(x_shape, y_shape, axis, axes, rng):
    x, y = normal(rng, x_shape), normal(rng, y_shape)
    assert_close(jaxnorms.l2_distance(x, y, axis), _l2(wide(x) - y, axes, keepdims=False))
    out, pullback = jax.vjp(lambda x, y: jaxnorms.squared_l2_distance(x, y, axis), x, y)
    assert_close(out, np.sum((wide(x) - y) ** 2, axes))
    with jax.numpy_rank_promotion("allow"):
        plain = jax.vjp(lambda x, y: jnp.sum((x - y) ** 2, axes), x, y)[1]
        assert_close(pullback(out), plain(out))


def test_gradients_at_zero():
    gradient = jax.grad(jaxnorms.l1_norm)(jnp.array([-2.0, 0.0, -0.0, 3.0]))
    np.testing.assert_array_equal(gradient, [-1, 0, 0, 1])
    np.testing.assert_array_equal(jax.grad(jaxnorms.l1_norm)(jnp.zeros(2, np.complex64)), [0, 0])
    np.testing.assert_array_equal(jax.grad(jaxnorms.l2_norm)(jnp.zeros(2)), [0, 0])
    np.testing.assert_array_equal(jax.grad(jaxnorms.l2_distance)(jnp.ones(2), jnp.ones(2)), [0, 0])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float16, 100), (jnp.bfloat16, 2.0**100)]
    + [(np.float32, size) for size in (1e-37, 1e-20, 1e-11, 1e15, 1e20, 6e37)]
    + [(np.float64, size) for size in (1e-305, 1e-170, 1e170, 3e307)],
)
def test_l2_range(dtype, size, x64):
    x = (np.array([3.0, 4.0]) * size).astype(dtype)
    assert_values(jaxnorms.l2_norm(x), 5 * size)
    assert_values(jaxnorms.l2_distance(x, np.zeros_like(x)), 5 * size)
    assert_values(jaxnorms.l2_normalize(x), [0.6, 0.8])
    assert_values(jax.grad(jaxnorms.l2_norm)(x), [0.6, 0.8])
    assert_values(jax.jacfwd(jaxnorms.l2_norm)(x), [0.6, 0.8])


@pytest.mark.parametrize("axis", [0, 1])
def test_slices_of_very_different_size(axis, rng):
    sizes = np.array([0, 1e-30, 1e-12, 1, 1e18, 1e33] * 3)
    x = rng.standard_normal((18, 140_000)) * sizes[:, None]
    x[:, :70_000] *= 1e-3
    x = (x if axis else x.T).astype(np.float32)
    np.testing.assert_allclose(jaxnorms.l2_norm(x, axis), _l2(wide(x), axis, False), rtol=2e-6)


def test_l2_normalize(rng):
    x = np.array([[3, 4], [0.03, 0.04], [0, 0]], np.float32)
    assert_values(jaxnorms.l2_normalize(x), [[0.6, 0.8], [0.6, 0.8], [0, 0]])
    assert_values(jaxnorms.l2_normalize(x, eps=0.1), [[0.6, 0.8], [0.3, 0.4], [0, 0]])
    assert_values(jax.jacrev(jaxnorms.l2_normalize)(x[2]), np.zeros((2, 2)))
    assert_values(jax.jacrev(lambda x: jaxnorms.l2_normalize(x, eps=0.1))(x[2]), 10 * np.eye(2))
    assert_values(jaxnorms.l2_normalize(np.float32([3e38, 3e38])), [0.5**0.5] * 2)


@pytest.mark.parametrize("name", REFERENCE)
def test_sums_of_a_broadcast(name):
    """XLA's CPU backend had a data race here before jaxlib 0.12."""
    fun = jax.jit(lambda x: getattr(jaxnorms, name)(jnp.broadcast_to(x, (2, 1024, 1024))))
    right = {"reduce_mean": 1, "l2_norm": 2**10.5}.get(name, 2**21)
    for _ in range(5):
        assert_values(fun(jnp.ones((1024, 1))), right)


def test_the_double_gradient_of_a_mean_sums_a_broadcast():
    pullback = jax.vjp(jaxnorms.reduce_mean, jnp.zeros((2, 1024, 1024)))[1]
    second = jax.vjp(pullback, jnp.float32(1))[1]
    fun = jax.jit(lambda x: second((jnp.broadcast_to(x, (2, 1024, 1024)),))[0])
    for _ in range(5):
        assert_values(fun(jnp.ones((1024, 1))), 1)


def test_result_dtypes(x64, default_promotion):
    half = np.full(4, 60000, np.float16)
    assert_values(jaxnorms.reduce_mean(half), 60000)
    assert_values(jaxnorms.l1_norm(half, dtype=np.float32), 240000)
    assert jaxnorms.l1_norm(np.float32([1, 2**-40]), dtype=np.float64) == 1 + 2**-40
    assert jaxnorms.l1_norm(np.array([True, True])) == 2
    assert jaxnorms.squared_l2_distance(np.uint8([0]), np.uint8([200])) == 40000
    assert jaxnorms.squared_l2_distance(half, 1.0).dtype == np.float16
    assert jaxnorms.reduce_mean(np.float32([1, 2]), dtype=np.complex64) == 1.5
    dx, dy = jax.grad(jaxnorms.squared_l2_distance, (0, 1))(half, np.ones(4, np.float32))
    assert (dx.dtype, dy.dtype) == (np.float16, np.float32)


def test_input_as_people_pass_it(rng):
    x = rng.standard_normal((3, 4, 5))
    clean = jaxnorms.l1_norm(jnp.asarray(x), (0, 2))
    for axis in ([2, 0], (np.int64(0), -1), np.array([0, 2]), range(0, 3, 2)):
        assert_close(jaxnorms.l1_norm(np.asfortranarray(x), axis, keepdims=np.False_), clean)
    assert jaxnorms.l1_norm(-2) == jaxnorms.l1_norm(np.float64(-2)) == 2
    assert jaxnorms.l1_norm(np.array([2**40])) == 2.0**40
    assert jaxnorms.reduce_mean(np.array([2**40]), dtype=float) == 2.0**40


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("enable_x64", [False, True])
def test_integer_means_are_exact(dtype, enable_x64, rng):
    info = np.iinfo(dtype)
    x = rng.integers(info.min, info.max, (6, 1128), dtype, endpoint=True)
    x[0], x[1], x[2, :600] = info.max, info.min, info.max
    where = rng.random(x.shape) < 0.5
    where[3] = False
    with jax.enable_x64(enable_x64 or info.bits == 64):
        whole, masked = jaxnorms.reduce_mean(x, 1), jaxnorms.reduce_mean(x, 1, where=where, empty=0)
        assert whole.dtype == dtype
        assert whole.tolist() == [int(Fraction(sum(row), 1128)) for row in x.tolist()]
        picked = [row[mask].tolist() for row, mask in zip(x, where, strict=True)]
        assert masked.tolist() == [int(Fraction(sum(row), len(row) or 1)) for row in picked]


def test_integer_mean_cases():
    assert jaxnorms.reduce_mean(np.int32([2**31 - 1] * 2)) == 2**31 - 1
    assert jaxnorms.reduce_mean(jnp.full(20_000_001, -(2**31) + 1)) == -(2**31) + 1
    assert jaxnorms.reduce_mean(np.int32([-7, 0])) == -3
    assert jaxnorms.reduce_mean(jnp.full(9000, -3, jnp.int4)).astype(int) == -3
    assert jaxnorms.reduce_mean(np.int32([-7, 0]), dtype=np.float32) == -3.5
    assert jaxnorms.reduce_mean(np.array([True, False])) == 0.5
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    assert jax.export.export(jax.jit(jaxnorms.reduce_mean))(shape).call(np.int32([-7, 0])) == -3


def test_masked_mean():
    x = jnp.array([[1, jnp.nan, 4], [jnp.nan, 2, 3]])
    where = np.array([[True, False, True], [False] * 3])
    out, pullback = jax.vjp(lambda x: jaxnorms.reduce_mean(x, 1, where=where), x)
    assert_values(out, [2.5, np.nan])
    assert_values(pullback(jnp.ones(2))[0], [[0.5, 0, 0.5], [0, 0, 0]])
    assert_values(jaxnorms.reduce_mean(x, where=np.array([False, False, True])), 3.5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x, y: jaxnorms.l1_norm(x), lambda x, y: abs(x).sum()),
        (lambda x, y: jaxnorms.l1_norm(x - y), lambda x, y: abs(x - y).sum()),
        (lambda x, y: jaxnorms.reduce_mean(x, 0), lambda x, y: x.mean(0)),
        (lambda x, y: jaxnorms.reduce_mean(x * y, 1), lambda x, y: (x * y).mean(1)),
        (jaxnorms.squared_l2_distance, lambda x, y: ((x - y) ** 2).sum(1)),
        (jaxnorms.l2_distance, lambda x, y: jnp.linalg.norm(x - y, axis=1)),
        (lambda x, y: jaxnorms.clip_by_norm(x, 1.0), lambda x, y: x / jnp.linalg.norm(x)),
    ],
    ids=["l1", "l1_of_difference", "mean", "mean_of_product", "distance", "l2_distance", "clip"],
)
def test_no_temporary_that_jax_numpy_would_not_hold(ours, plain, dtype, fused):
    x = jax.ShapeDtypeStruct((3000, 2100), dtype)
    ours, plain = (
        jax.jit(f).lower(x, x).compile().memory_analysis().temp_size_in_bytes for f in (ours, plain)
    )
    assert ours < plain + x.size * x.dtype.itemsize / 2


def test_sixteen_bit_floats_are_read_exactly():
    for dtype in (jnp.float16, jnp.bfloat16):
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):
            right = x.astype(np.float32)
        right[abs(right) < np.finfo(np.float32).tiny] = 0
        for shape in [(1, -1), (-1, 1)]:
            for _ in isas():
                out = jaxnorms.reduce_mean(x.reshape(shape), shape.index(1), dtype=np.float32)
                np.testing.assert_allclose(out, right, rtol=0, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_sixteen_bit_results_are_rounded_to_even(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        x = x.astype(np.float32)
        x = np.concatenate(
            [x, x[:-1] / 2 + x[1:] / 2, x * 1.0003, np.float32([65519, 65520, 3.4e38])]
        )
        x[abs(x) < np.finfo(np.float32).tiny] = 0
        right = x.astype(dtype).astype(np.float32)
    for _ in isas():
        out = jaxnorms.reduce_mean(x[:, None], 1, dtype=dtype)
        np.testing.assert_array_equal(np.asarray(out).astype(np.float32), right)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(64, 513), (199, 1128), (3, 65, 199), (40_001,), (33, 33, 33)])
def test_operands_that_the_program_computes(shape, dtype, rng):
    x, y = normal(rng, shape, dtype), normal(rng, shape[1:], dtype)
    axes = [None, *range(len(shape))]

    @jax.jit
    def run(x, y):
        ops = jaxnorms.l1_norm, jaxnorms.reduce_mean
        results = [[op(abs(x), axis, dtype=np.float32) for op in ops] for axis in axes]
        return results, jaxnorms.squared_l2_distance(-x, y, dtype=np.float32)

    sums = [[op(abs(wide(x)), axis) for op in (np.sum, np.mean)] for axis in axes]
    distance = np.sum((wide(x) + wide(y)) ** 2, tuple(range(1, x.ndim)) or None)
    assert_close(run(x, y), (sums, distance))
