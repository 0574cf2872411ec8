"""`exclude`, a `where` for each query, and 8-bit points."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, isas, make_mesh, normal
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from searches import METRICS, keys

import jaxnorms as jn

SHAPES = [(2, 3000, 20), (9, 40, 3), (1100, 4200, 3), (260, 4500, 40)]


def best_allowed(x, y, allowed, k, metric="squared_l2"):
    every = keys(x.reshape(-1, x.shape[-1]), y, metric).reshape(*x.shape[:-1], len(y))
    every = np.where(allowed, every, np.inf)
    order = np.argsort(every, -1, kind="stable")[..., :k]
    return np.where(np.take_along_axis(every, order, -1) < np.inf, order, -1)


def whole(rng, shape, dtype=np.float32):
    """Small integers, whose distances are exact in any order."""
    return rng.integers(0, 100, shape).astype(dtype)


@jax.jit
def search(x, y, where=None, exclude=None):
    return jn.k_nearest(x, y, 4, where=where, exclude=exclude)


@pytest.mark.parametrize(("n", "m", "depth"), SHAPES)
@pytest.mark.parametrize("masked", [False, True])
def test_labels_and_masks(n, m, depth, masked, rng):
    x, y = whole(rng, (n, depth)), whole(rng, (m, depth))
    where = rng.random((n, m)) < rng.random((n, 1)) ** 4 if masked else None
    # The last labels follow the first feature, so a query's nearest points all share its label.
    for labels in [
        (np.arange(n), np.arange(m)),
        (rng.integers(2, size=n), rng.integers(2, size=m)),
        (np.zeros(n, int), np.zeros(m, int)),
        tuple(v[:, 0].astype(int) // 60 for v in (x, y)),
    ]:
        allowed = (labels[0][:, None] != labels[1]) & (where if masked else True)
        right = best_allowed(x, y, allowed, 4)
        for _ in isas():
            np.testing.assert_array_equal(search(x, y, where, labels)[0], right)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("place", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_each_point_among_the_others(place, metric, rng):
    x, own = normal(rng, (600, 16)), np.arange(600)
    found = place(lambda x: jn.k_nearest(x, x, 2, metric=metric, exclude=(own, own)))(x)
    np.testing.assert_array_equal(found[0], best_allowed(x, x, own[:, None] != own, 2, metric))


@pytest.mark.parametrize(
    "shape", [(), (30,), (3, 1), (3, 30), (2, 1, 30), (1, 3, 30), (2, 3, 30), (2, 3, 1)], ids=str
)
def test_a_mask_of_any_shape_that_broadcasts(shape, rng):
    x, y, where = whole(rng, (2, 3, 5)), whole(rng, (30, 5)), rng.random(shape) < 0.5
    indices, distances = search(x, y, where)
    np.testing.assert_array_equal(indices, best_allowed(x, y, where, 4))
    np.testing.assert_array_equal(np.isposinf(distances), indices < 0)


@pytest.mark.parametrize("axes", ["x", "y", "w", "q", "p", "xq", "xwq", "yp", "xywqp"])
def test_vmap_over_any_of_the_operands(axes, rng):
    args = [whole(rng, (3, 9, 4)), whole(rng, (3, 20, 4)), rng.random((3, 9, 20)) < 0.7]
    args += [rng.integers(3, size=(3, 9)), rng.integers(3, size=(3, 20))]
    dims = [0 if name in axes else None for name in "xywqp"]
    member = lambda i: [v[i if dim == 0 else 0] for v, dim in zip(args, dims, strict=True)]
    one = lambda x, y, where, *labels: search(x, y, where, labels)
    given = [v if dim == 0 else v[0] for v, dim in zip(args, dims, strict=True)]
    right = [
        best_allowed(x, y, where & (own[:, None] != labels), 4)
        for x, y, where, own, labels in map(member, range(3))
    ]
    np.testing.assert_array_equal(jax.vmap(one, dims)(*given)[0], right)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("split", ["points", "queries"])
def test_on_a_mesh(split, kind, rng):
    n, m = (40, 8000) if split == "points" else (400, 100)
    x, y, where = whole(rng, (n, 16)), whole(rng, (m, 16), np.uint8), rng.random((n, m)) < 0.5
    labels = rng.integers(3, size=n), rng.integers(3, size=m)
    rows, columns = (None, "data") if split == "points" else ("data", None)
    specs = P(rows), P(columns), P(rows, columns), (P(rows), P(columns))
    with jax.set_mesh(make_mesh(kind=kind)):
        found = search(*jax.device_put((x, y, where, labels), specs))[0]
    allowed = where & (labels[0][:, None] != labels[1])
    np.testing.assert_array_equal(found, best_allowed(x, y, allowed, 4))


@pytest.mark.parametrize(
    ("own", "labels", "right"),
    [
        (np.int8(-1), np.uint8([255, 1]), [0, 1]),
        (np.int32(-1), np.uint32([2**32 - 1, 1]), [0, 1]),
        (np.uint32(2**32 - 1), np.int32([-1, -2]), [0, 1]),
        (np.uint32(2**32 - 1), np.uint32([2**32 - 1, 2**32 - 2]), [1, -1]),
        (np.int64(2**40), np.int64([0, 2**40]), [0, -1]),
        (1, np.uint16([1, 2]), [1, -1]),
    ],
)
def test_labels_are_compared_as_numbers(own, labels, right, x64):
    found = jn.k_nearest(np.zeros(1), np.array([[1.0], [2.0]]), 2, exclude=[own, labels])
    assert found[0].tolist() == right


def test_a_query_that_holds_nan_or_is_far_away_keeps_to_its_filter():
    x, y = np.float32([[np.nan], [1e25]]), np.float32([[1], [2e24], [3e24], [4e24], [5e24], [0]])
    where = np.array([[0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0]], bool)
    found = search(x, y, where, (np.array([2, 3]), np.arange(6)))[0]
    assert found.tolist() == [[1, 3, 4, -1], [2, 1, 0, -1]]


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "Pass a pair", {"exclude": np.arange(3)}),
        (TypeError, r"exclude\[0\]. is .*float32", {"exclude": (np.ones(2, "f"), np.arange(3))}),
        (TypeError, r"exclude\[1\]. is .*bool", {"exclude": (np.arange(2), np.ones(3, bool))}),
        (TypeError, "must be a numeric array", {"exclude": ([0, 1], np.arange(3))}),
        (ValueError, r"each query, of shape \(2,\)", {"exclude": (np.arange(3), np.arange(3))}),
        (ValueError, r"each point, of shape \(3,\)", {"exclude": (np.arange(2), np.arange(2))}),
        (ValueError, "do not fit int32", {"exclude": (np.arange(2) << 40, np.arange(3))}),
        (ValueError, r"does not broadcast .*\(2, 3\)", {"where": np.ones((3, 2), bool)}),
        (ValueError, "does not broadcast", {"where": np.ones((1, 2, 3), bool)}),
    ],
)
def test_bad_filters(error, message, options):
    with pytest.raises(error, match=f"^k_nearest: .*{message}"):
        jn.k_nearest(np.ones((2, 4)), np.ones((3, 4)), 1, **options)


@pytest.mark.parametrize(("n", "m", "depth"), SHAPES)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_8_bit_points(dtype, n, m, depth, rng):
    x, y = (rng.integers(256, size=(count, depth)).astype(dtype) for count in (n, m))
    right = best_allowed(x, y, True, 4)
    for _ in isas():
        indices, distances = search(x, y)
        np.testing.assert_array_equal(indices, right)
        assert distances.dtype == np.float32


@pytest.mark.parametrize("metric", METRICS)
def test_derivatives_among_8_bit_points(metric, rng):
    x, y = 50 * normal(rng, (9, 5)), whole(rng, (30, 5), np.int8)

    def derivatives(y):
        loss = lambda op: lambda x: op(x, y, 3, metric=metric)[1].sum()
        return jax.grad(loss(jn.k_nearest))(x), jax.jacfwd(loss(jn.k_nearest))(x)

    assert_close(derivatives(y), derivatives(np.float32(y)))
    chex.assert_trees_all_equal(jn.nearest(x, y), jn.nearest(x, np.float32(y)))


def test_neither_labels_nor_8_bit_points_are_spread_out(fused):
    n, m = 2000, 1_000_000
    shapes = [(n, 128), (m, 128), (n,), (m,)]
    args = list(map(jax.ShapeDtypeStruct, shapes, (jnp.float32, jnp.uint8, jnp.int32, jnp.int32)))
    compiled = search.lower(*args[:2], None, args[2:]).compile()
    limit = 64e6 if jax.default_backend() == "cpu" else 1.2e9
    assert compiled.memory_analysis().temp_size_in_bytes < limit
