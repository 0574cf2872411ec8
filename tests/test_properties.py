"""Random shapes, axes, dtypes and magnitudes, at every instruction set, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, accelerator_form, isas, tolerance, wide
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxnorms

pytestmark = pytest.mark.usefixtures("x64", "beyond_tiny")

seeded = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
sizes = st.sampled_from([0, 1, 2, 3, 7, 8, 9, 16, 17, 33, 65, 130, 300])
TINY = float(np.finfo(np.float32).tiny)


@st.composite
def arrays(draw, shape, dtype):
    """Magnitudes from part of 1e-38 to 3e38, with some zeros, NaN or infinities."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    limits = (-7, 4.8) if dtype == np.float16 else (-37.9, 38.5)
    low, high = sorted(draw(st.floats(*limits)) for _ in range(2))
    x = np.array(rng.choice([-1, 1], shape) * 10 ** rng.uniform(low, high, shape))
    for special in draw(st.sampled_from([[], [], [0], [0, np.inf, -np.inf], [np.nan]])):
        x[rng.random(shape) < (0.3 if special == 0 else 2 / (x.size + 1))] = special
    return x.astype(dtype)


@st.composite
def reductions(draw):
    shape = tuple(draw(st.lists(sizes, max_size=4).filter(lambda s: np.prod(s) < 3e5)))
    axes = tuple(i for i in range(len(shape)) if draw(st.booleans()))
    other = tuple(draw(st.sampled_from([size, size, 1])) for size in shape)
    dtype = draw(st.sampled_from(FLOATS))
    return draw(arrays(shape, dtype)), draw(arrays(other, dtype)), axes


def assert_rounded(actual, right, *, scale=None, floor=TINY):
    """Elementwise, within rounding of `scale`. What is beyond the dtype may be infinite."""
    info, actual = jnp.finfo(actual.dtype), wide(actual)
    error = tolerance(info.dtype) * (abs(right) if scale is None else scale)
    error = error + max(floor, float(info.smallest_subnormal))
    overflowed = np.isinf(actual) & (abs(right) + error > float(info.max))
    same = (actual == right) | (np.isnan(actual) & np.isnan(right))
    assert np.all(same | overflowed | (np.isfinite(right) & (abs(actual - right) <= error)))


@seeded
@given(reductions(), st.floats(-30, 30))
def test_reductions(backend, case, exponent):
    x, y, axes = case
    bound = float(np.float32(10**exponent))

    def run(x, y):
        return (
            jaxnorms.l1_norm(x, axes, keepdims=True),
            jaxnorms.reduce_mean(x, axes, keepdims=True),
            jaxnorms.l2_norm(x, axes, keepdims=True),
            jaxnorms.clip_by_norm(x, bound, axes),
            jaxnorms.squared_l2_distance(x, y, axes, keepdims=True),
            jaxnorms.l2_distance(x, y, axes, keepdims=True),
        )

    compiled = jax.jit(run)
    results = [jax.device_get(compiled(x, y)) for _ in isas()]
    if backend == "xla":
        results.append(jax.device_get(accelerator_form(run)(x, y)))

    total = lambda v: np.sum(v, axes, keepdims=True)
    count = np.prod([x.shape[a] for a in axes])
    with np.errstate(all="ignore"):
        x, y = wide(x), wide(y)
        sizes, norm, squares = total(abs(x)), np.sqrt(total(x * x)), total((x - y) ** 2)
        for l1, mean, l2, clipped, squared_distance, distance in results:
            assert_rounded(l1, sizes)
            assert_rounded(mean, total(x) / count, scale=sizes / count, floor=2 * TINY)
            assert_rounded(l2, norm)
            assert_rounded(clipped, np.where(norm <= bound, x, x * (bound / norm)))
            assert_rounded(squared_distance, squares, floor=count * TINY)
            assert_rounded(distance, np.sqrt(squares), floor=count**0.5 * TINY)


@seeded
@given(st.data(), st.sampled_from([0, 1, 31, 32, 50]), st.floats(-30, 30))
def test_trees(data, examples, exponent):
    bound = float(np.float32(10**exponent))
    leaf = st.tuples(sizes, st.sampled_from(FLOATS[:3])).flatmap(
        lambda k: arrays((examples, k[0]), k[1])
    )
    tree = data.draw(st.lists(leaf, min_size=1, max_size=4))
    run = jax.jit(lambda tree: (jaxnorms.global_norm(tree), *jaxnorms.clipped_sum(tree, bound)))
    with np.errstate(all="ignore"):
        squares = sum(np.sum(wide(x) ** 2, 1) for x in tree)
        finite = np.isfinite(squares)
        factors = np.minimum(1, bound / np.sqrt(squares[finite]))[:, None]
        for _ in isas():
            norm, sums, norms = run(tree)
            assert_rounded(norm, np.sqrt(squares.sum()))
            assert_rounded(norms, np.sqrt(squares))
            for found, x in zip(sums, tree, strict=True):
                clipped = wide(x[finite]) * factors
                assert_rounded(
                    found, clipped.sum(0), scale=abs(clipped).sum(0), floor=examples * TINY
                )


@seeded
@given(st.data(), sizes, sizes.filter(bool), sizes, st.sampled_from(FLOATS[2:]))
def test_pairs(data, n, m, d, dtype):
    x, y = data.draw(arrays((n, d), dtype)), data.draw(arrays((m, d), dtype))
    run = jax.jit(
        lambda x, y: (jaxnorms.pairwise_squared_l2_distance(x, y), *jaxnorms.nearest(x, y))
    )
    with np.errstate(all="ignore"):
        right = np.sum((wide(x)[:, None] - wide(y)) ** 2, -1)
        for _ in isas():
            distances, indices, least = run(x, y)
            assert np.all((indices >= 0) & (indices < m))
            assert_rounded(distances, right, floor=d * TINY)
            assert_rounded(least, np.fmin.reduce(right, 1), floor=2 * d * TINY)
