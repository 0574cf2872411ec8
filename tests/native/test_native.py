"""The native library under misuse, many threads, one core and very large arrays."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, isas, run_python

import jaxnorms

pytestmark = pytest.mark.usefixtures("native_only")


def array(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def view(**changes):
    sizes = {"leading": 1, "trailing": 0, "repeats": 1, "period": 1, "term": 2} | changes
    return {k: np.int64(v) for k, v in sizes.items()} | {
        "paired": np.bool_(sizes.get("paired")),
        "divisor": np.float64(1),
        "scaled": np.array(changes.get("scaled", []), np.int64),
        "unit": np.False_,
        "root": np.False_,
    }


def channels(numbers=0, rows=4, group=1, row_cuts=1):
    attributes = {"view": np.array([1, rows, 3, 1, group, row_cuts, 1], np.int64)}
    return attributes | ({"repeats": np.ones(numbers, np.int64)} if numbers else {})


ONE, X, ROWS = array(), array(4, 3), array(4)
CHANNELS, SUMS = array(3), array(2, 3)
COLUMNS = {"columns": np.int64(3)}
PAIRS = {"term": np.int64(2), "root": False}
SEARCH, FOUND = PAIRS | {"unit": False}, array(4, 3, dtype=np.int32)
MASK, IDS = array(1, 4, dtype=bool), array(4, dtype=np.int32)
LABELS = [np.zeros((4, 1), np.int64), np.zeros((1, 4), np.int64)]


@pytest.mark.parametrize(
    ("handler", "operands", "results", "attributes", "message"),
    [
        ("sum", [X], [array(5)], view(), "wrong size"),
        ("norm", [X], [ROWS, array(4, dtype=np.float16)], view(), "wrong dtype"),
        ("clip_factors", [ONE, X], [ROWS, ROWS], view(), "result is missing"),
        ("clip_factors", [ROWS, X], [ROWS] * 4, view(), "wrong size"),
        ("clip_factors", [ONE, X], [*[ROWS] * 4, X], view(scaled=[0]), "only whole arrays"),
        ("clip_factors", [ONE, X], [*[ONE] * 4, ROWS], view(leading=0, scaled=[0]), "wrong size"),
        ("clip_factors", [ONE, X], [*[ONE] * 4, X], view(leading=0, scaled=[-1]), "is missing"),
        ("scale_rows", [ONE, X], [ROWS] * 3, view(), "wrong size"),
        ("scale_rows", [ONE, X, X], [ROWS, ROWS, X], view(), "one array"),
        ("sum", [IDS], [ROWS], view(), "dtype must be"),
        ("leaf_sums", [X, X], [ROWS], view(), "result is missing"),
        ("leaf_sums", [X], [ONE], view(), "wrong size"),
        ("mean", [X], [array(5)], view(), "wrong size"),
        ("dot_with_direction", [ROWS, X, X], [ROWS], view(paired=True), "wrong dtype"),
        ("dot_with_direction", [ROWS, X], [ROWS], view(), "two operands"),
        ("weighted_sums", [X, X], [ROWS, ONE], view(paired=True), "wrong size"),
        ("power_sum", [X], [ROWS, ROWS], view() | {"order": 0.5}, "1 or more"),
        ("power_sum", [X], [ROWS, ONE], view() | {"order": 3.0}, "wrong size"),
        ("statistics", [ONE, X], [SUMS, *[CHANNELS] * 3], channels(), "wrong dtype"),
        ("statistics", [ONE, X], [SUMS], channels(rows=5), "does not fit"),
        ("statistics", [ONE, X], [SUMS], channels(group=2), "does not fit"),
        ("statistics", [ONE, X], [SUMS], channels(row_cuts=0), "does not fit"),
        ("normalize", [X, *[CHANNELS] * 6], [ROWS], channels(6), "wrong size"),
        ("normalize", [X, *[CHANNELS] * 5], [X], channels(6), "operand is missing"),
        ("gradient", [X, ROWS, *[CHANNELS] * 9], [X], channels(9), "wrong size"),
        ("gradient", [X, X, *[CHANNELS] * 8, array(0)], [X], channels(9), "do not fit"),
        ("gradient_sums", [X, X, *[CHANNELS] * 4], [SUMS], channels(3), "attribute is missing"),
        ("sum", [], [ROWS], view(), "operand is missing"),
        ("sum", [X], [ROWS], {}, "attribute is missing"),
        ("sum", [X], [ROWS], view(term=7), "unknown term"),
        ("sum", [X], [ROWS], view(leading=3), "too few axes"),
        ("sum", [X], [ROWS], view(trailing=-1), "too few axes"),
        ("sum", [X], [X], view(leading=2, trailing=1), "too few axes"),
        ("sum", [X, array(4, 2)], [ROWS], view(paired=True), "wrong size"),
        ("sum", [X, array(1, 3)], [ROWS], view(paired=True, repeats=3), "does not broadcast"),
        ("sum", [X, X], [ROWS], view(paired=True, period=0), "does not broadcast"),
        ("norm", [X, array(5, 3)], [ROWS, ROWS], view(), "shapes differ"),
        ("norm", [X], [ROWS, array(3)], view(), "wrong size"),
        ("clipped_sum", [ONE, MASK, array(1, 5, 3)], [ROWS, ROWS, X], {}, "example axes differ"),
        ("clipped_sum", [ONE, MASK, array(2, 4, 3)], [ROWS, ROWS, X], {}, "batches differ"),
        ("clipped_sum", [ONE, MASK, X[None]], [ROWS, ROWS, X[None], array(2)], {}, "wrong size"),
        ("clipped_sum", [ONE, MASK, X[None]], [ROWS, ROWS, X, array(3)], {}, "wrong size"),
        ("layer", [ONE, X, array(3)], [X], {"columns": np.int64(0)}, "no rows"),
        ("layer", [ONE, X, array(3, 3)], [X], COLUMNS, "do not fit"),
        ("layer", [ONE, X, array(3), array(2, 3)], [X], COLUMNS, "shapes differ"),
        (
            "layer_backward",
            [X, X, array(3), ROWS, ROWS],
            [X, ROWS, array(3, 1, 3)],
            COLUMNS,
            "do not fit",
        ),
        ("rescale_backward", [X, X, ROWS, ROWS], [X, ROWS], COLUMNS, "operand is missing"),
        ("merge", [IDS, array(5, 3)], [IDS, X], {"height": np.int64(9)}, "wrong size"),
        ("merge", [ROWS, X], [ROWS, X], {"height": np.int64(9)}, "int32 or int64"),
        ("merge", [IDS, X], [IDS, X], {"height": np.int64(2**40)}, "height does not fit"),
        ("merge", [IDS, X, X], [IDS, X], {"height": np.int64(9)}, "wrong size"),
        ("bag_backward", [IDS, X, ROWS], [X], {}, "wrong size"),
        ("bag", [X, IDS, ROWS], [X], {}, "wrong size"),
        ("set_rows", [X, IDS, array(4, 2)], [X], {}, "wrong size"),
        ("set_rows", [X, IDS, X], [X], {}, "must alias"),
        ("pairwise", [X, array(4, 2)], [array(4, 4)], PAIRS, "wrong size"),
        ("pairwise", [ROWS, ROWS], [array(4, 4)], PAIRS, "too few axes"),
        (
            "pairwise_backward",
            [X, X, X],
            [X],
            {"term": np.int64(2), "transposed": False},
            "wrong size",
        ),
        ("nearest", [X, X, MASK[:, :3], *LABELS], [FOUND, X], SEARCH, "wrong size"),
        ("nearest", [X, X, MASK, *LABELS[::-1]], [FOUND, X], SEARCH, "wrong size"),
        ("nearest", [X, X, MASK, *LABELS], [FOUND, ROWS], SEARCH, "wrong size"),
        ("nearest", [X, X, IDS[None], *LABELS], [FOUND, X], SEARCH, "wrong dtype"),
        ("nearest", [X, X[None], MASK, *LABELS], [FOUND, X], SEARCH, "ranks differ"),
    ],
)
def test_handlers_check_what_they_are_given(handler, operands, results, attributes, message):
    call = jax.ffi.ffi_call(f"jaxnorms_{handler}", results)
    with jax.enable_x64(True), pytest.raises(Exception, match=f"jaxnorms: .*{message}"):
        jax.block_until_ready(jax.jit(lambda *xs: call(*xs, **attributes))(*operands))


def test_every_instruction_set_of_the_processor_is_found():
    has = np._core._multiarray_umath.__cpu_features__
    levels = has["AVX2"] + has["AVX512_SKX"] + has["AVX512_CLX"]
    assert list(isas()) == ["avx2", "avx512", "avx512vnni"][:levels]


@jax.jit
def _every_kernel(x, ids):
    points = x[:300, :100]
    return (
        jaxnorms.l1_norm(x),
        jaxnorms.reduce_mean(x, 0),
        jaxnorms.l2_norm(x, 1),
        jaxnorms.lp_norm(x, np.inf, 0),
        jaxnorms.lp_norm(x, 3),
        jax.value_and_grad(jaxnorms.lp_norm)(x, 1.5),
        jaxnorms.reduce_mean(x, weights=x),
        jax.vjp(jaxnorms.layer_norm, x.reshape(10, -1))[1](x.reshape(10, -1)),
        jaxnorms.leaf_norms(jax.lax.optimization_barrier([jnp.tile(x, 2), *jnp.split(x, 10)])),
        jaxnorms.squared_l2_distance(x, x[0]),
        jaxnorms.clip_by_global_norm([x, points], 1.0),
        jaxnorms.clip_by_norm(x.reshape(-1, 8), 2.0, 1),
        [jaxnorms.clip_by_norm(part, 1.0) for part in jnp.split(x, 10)],
        jaxnorms.clipped_sum(x, 1.0),
        jaxnorms.clipped_sum(x.reshape(6, -1), 1.0),
        jax.vmap(jaxnorms.clipped_sum, (0, None))(x.reshape(6, -1, x.shape[1]), 1.0),
        jax.vjp(jaxnorms.l2_normalize, x)[1](x),
        jax.vjp(jaxnorms.layer_norm, x, x[0], x[1])[1](x),
        jaxnorms.SelectedRows(ids, x, 500).merge(),
        jax.vjp(jaxnorms.pairwise_squared_l2_distance, points)[1](x[:300, :300]),
        jax.vjp(lambda x: jaxnorms.embedding_bag(x, ids.reshape(-1, 5)), x)[1](x[:300]),
        jaxnorms.k_nearest(points[:40], x.reshape(-1, 100), 3),
        jaxnorms.nearest(points, points + 1),
    )


def digest():
    """A hash of the bits that every kernel gives on arrays large enough to share out."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1500, 1128), np.float32)
    x[::7] *= 1e-20  # these squares are subnormal, which every thread must treat alike
    results = jax.tree.leaves(_every_kernel(x, rng.integers(0, 500, 1500)))
    return hashlib.sha256(b"".join(np.asarray(r).tobytes() for r in results)).hexdigest()


@pytest.mark.slow
def test_many_threads_get_the_same_bits():
    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(digest) for _ in range(48)]
        assert {future.result(timeout=120) for future in futures} == {digest()}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_one_core_gets_the_same_bits():
    code = """
import os, sys
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
sys.path[:0] = sys.argv[1:]
from test_native import digest
print(digest())
"""
    assert run_python(code, ROOT / "tests", ROOT / "tests/native").strip() == digest()


@pytest.mark.skipif(not os.environ.get("JAXNORMS_TEST_HUGE"), reason="needs 10 GB of memory")
def test_more_than_2_to_the_31_elements():
    rows = 2**15 + 1
    x = jax.jit(lambda: jnp.ones((rows, 2**16), jnp.float16))()
    assert x.size > 2**31
    assert jaxnorms.l1_norm(x, dtype=np.float32) == np.float32(x.size)
    assert np.all(jaxnorms.l1_norm(x, 0, dtype=np.float32) == rows)
    assert np.all(jaxnorms.l2_norm(x, 1) == 2**8)
    assert np.all(jaxnorms.clipped_sum(x, 2**7)[0] == rows / 2)
    assert jaxnorms.reduce_mean(x, where=x > 0) == 1
