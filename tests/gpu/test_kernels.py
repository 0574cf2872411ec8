"""Each Triton kernel at the edges of its tiles, against NumPy in float64. It needs `--triton`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force
from helpers import assert_close, normal, wide
from searches import HARD_DATA, assert_nearest, hard_data, keys

import jaxnorms as jn
from jaxnorms._core.norm import Norm
from jaxnorms._layers.statistics import Moments
from jaxnorms._rows import row_sums
from jaxnorms._triton import calls, columns, pairs, rows, segments

DTYPES = [np.float32, jnp.bfloat16, np.float16]
pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.fixture(autouse=True)
def launched(pytestconfig, monkeypatch):
    """The names of the kernels that have been lowered."""
    if not pytestconfig.getoption("triton"):
        pytest.skip("a test of the Triton kernels")
    names, run = set(), calls.run
    monkeypatch.setattr(calls, "run", lambda x, *rest: names.add(x.kernel) or run(x, *rest))
    # A few tiles then make several steps of a program.
    monkeypatch.setattr(calls, "PROCESSORS", 1)
    jax.clear_caches()
    return names


def with_vjp(fun, dout, *args):
    def both(dout, *args):
        out, pullback = jax.vjp(fun, *args)
        return out, pullback(dout)

    return jax.jit(both)(dout, *args)


def sizes(rng, count, dtype):
    """A column of factors, with rows in range beside rows that are not."""
    exponents = [0, 0, 0, 3] if dtype == np.float16 else [0, 0, 0, 0, -30, 30]
    return 10.0 ** rng.choice(exponents, (count, 1))


def assert_rows_close(found, right, tol):
    found, right = (wide(v).reshape(-1, np.shape(v)[-1]) for v in (found, right))
    assert np.all(abs(found - right) <= tol * abs(right).max(1, keepdims=True) + 1e-37)


def layer_in_numpy(x, weight, bias, dout, axes, centred=True):
    x, weight, bias, dout = map(wide, (x, weight, bias, dout))
    mean = lambda v: v.mean(axes, keepdims=True)
    x = x - mean(x) * centred
    deviation = np.sqrt(mean(x * x))
    unit = x / deviation
    across = lambda g: (g - unit * mean(unit * g) - mean(g) * centred) / deviation
    shared = tuple(i for i, size in enumerate(weight.shape) if size == 1)
    sums = [v.sum(shared, keepdims=True) for v in (unit * dout, dout * centred)]
    return unit * weight + bias * centred, across(dout * weight), sums, across(dout) * weight


def tolerance_of(dtype):
    return max(float(jnp.finfo(dtype).eps), 4e-6)


ROWS = [(129, 8), (70, 127), (33, 128), (17, 129), (19, 1025), (3, 8192), (2, 16384), (5, 3)]


@pytest.mark.parametrize("centred", [False, True], ids=["rms_norm", "layer_norm"])
@pytest.mark.parametrize(("shape", "dtype"), list(zip(ROWS, DTYPES * 3, strict=False)), ids=str)
def test_layers(shape, dtype, centred, launched, rng):
    x = ((normal(rng, shape) + 3) * sizes(rng, shape[0], dtype)).astype(dtype)
    dout, (weight, bias) = normal(rng, shape, dtype), normal(rng, (2, 1, shape[1]))
    layer = lambda x, w, b: jn.layer_norm(x, w, b, eps=0) if centred else jn.rms_norm(x, w, eps=0)
    out, (dx, *dweights) = with_vjp(layer, dout, x, weight, bias)
    tangent = jax.jit(lambda x, dx: jax.jvp(lambda x: layer(x, weight, bias), [x], [dx])[1])
    right, right_dx, sums, right_tangent = layer_in_numpy(x, weight, bias, dout, 1, centred)
    assert_rows_close(out, right, tolerance_of(dtype))
    assert_rows_close(jax.jit(layer)(x, weight, bias), right, tolerance_of(dtype))
    assert_rows_close(dx, right_dx, 8 * tolerance_of(dtype))
    assert_rows_close(tangent(x, dout), right_tangent, 8 * tolerance_of(dtype))
    assert_close(dweights, sums, 4e-6)
    assert launched == {"rows.layer", "rows.layer_backward"}


@pytest.mark.parametrize("length", [1, 6, 48])
@pytest.mark.parametrize("shared", [False, True], ids=["own_weights", "shared_weights"])
def test_the_gradients_of_each_member_of_a_vmap(shared, length, launched, rng):
    x, dout = normal(rng, (2, 3, length, 40))
    weight, bias = normal(rng, (2, 3, 1, 40))
    if shared:
        weight[:], bias[:] = weight[0], bias[0]
    one = functools.partial(with_vjp, functools.partial(jn.layer_norm, eps=0))
    weights = [w[0] if shared else w for w in (weight, bias)]
    out, (dx, *dweights) = jax.vmap(one, (0, 0, *[None if shared else 0] * 2))(dout, x, *weights)
    right, right_dx, sums, _ = layer_in_numpy(x, weight, bias, dout, 2)
    assert_close([out, dx, dweights], [right, right_dx, sums], 4e-6)
    assert launched == {"rows.layer", "rows.layer_backward"}


@pytest.mark.parametrize("unit", [False, True], ids=["clip_by_norm", "l2_normalize"])
@pytest.mark.parametrize(("shape", "dtype"), list(zip(ROWS, DTYPES * 3, strict=False)), ids=str)
def test_clips_and_unit_vectors(shape, dtype, unit, launched, rng):
    x = (normal(rng, shape) * sizes(rng, shape[0], dtype)).astype(dtype)
    dout, bound = normal(rng, shape, dtype), np.float32(shape[1] ** 0.5)
    fun = lambda x, t: jn.l2_normalize(x, eps=t) if unit else jn.clip_by_norm(x, t, 1)
    out, (dx, _) = with_vjp(fun, dout, x, bound)
    x, dout = wide(x), wide(dout)
    norm = np.linalg.norm(x, axis=1, keepdims=True)
    factor = 1 / np.maximum(norm, bound) if unit else np.minimum(1, bound / norm)
    along = (norm > bound) * x * np.sum(x * dout, 1, keepdims=True) / norm**2
    assert_rows_close(out, x * factor, tolerance_of(dtype))
    assert np.all(
        abs(wide(dx) - (dout - along) * factor)
        <= 8 * tolerance_of(dtype) * factor + 1e-7 * (dtype == np.float16)
    )
    assert launched == {"rows.rescale", "rows.rescale_backward"}


@pytest.mark.parametrize("groups", [None, 2], ids=["batch_norm", "group_norm"])
@pytest.mark.parametrize("shape", [(2, 16, 8), (1, 2049, 6), (3, 33, 66), (2, 70, 514)], ids=str)
def test_images(shape, groups, launched, rng):
    halves = np.repeat([[1, 1e30], [1e-30, 1]][shape[0] % 2], shape[2] // 2)
    x = np.float32((normal(rng, shape) + 100) * halves)
    dout, (weight, bias) = normal(rng, shape), normal(rng, (2, shape[2]))
    if groups:
        out, (dx, *_) = with_vjp(
            lambda x, *w: jn.group_norm(x, 2, *w, eps=0), dout, x, weight, bias
        )
    else:
        out, (dx, *_) = with_vjp(lambda *xs: jn.batch_norm(*xs, eps=0)[0], dout, x, weight, bias)
    split = lambda v: v.reshape(*v.shape[:2], 2, -1)
    operands = map(split, (x, weight[None, None], bias[None, None], dout))
    right, right_dx, *_ = layer_in_numpy(*operands, (1, 3) if groups else (0, 1))
    assert_close(out, right.reshape(shape), 4e-6)
    assert_close(dx * halves, right_dx.reshape(shape) * halves, 4e-6)
    assert launched == {"columns.column_sums"}


@pytest.mark.parametrize("metric", ["l2", "squared_l2", "l1"])
@pytest.mark.parametrize(
    ("n", "m", "features"), [(33, 129, 3), (31, 127, 8), (17, 513, 9), (18, 70, 129), (1, 1, 1)]
)
def test_distances(n, m, features, metric, launched, rng):
    x, y = (normal(rng, (2, count, features)) for count in (n, m))
    if metric == "l2":
        x[0, -1] *= 1e25
        x[1, 0], y[1, -1] = 1e-25 * x[1, 0], 1e-25 * y[1, -1]
    dout = normal(rng, (2, n, m))
    distances = jax.vmap(functools.partial(jn.pairwise_distance, metric=metric))
    out, gradients = with_vjp(distances, dout, x, y)
    right = np.stack([keys(*sets, metric) for sets in zip(x, y, strict=True)])
    np.testing.assert_allclose(out, right, rtol=2e-6)
    offsets = wide(x)[:, :, None] - wide(y)[:, None]
    slopes = {"l2": offsets / right[..., None], "squared_l2": 2 * offsets, "l1": np.sign(offsets)}
    terms = dout[..., None] * slopes[metric]
    assert_close(gradients, [terms.sum(2), -terms.sum(1)], 4e-6)
    assert launched == {"pairs.distances", "pairs.pulls" + "_of_few_features" * (features <= 8)}


@pytest.mark.parametrize("metric", ["squared_l2", "l2"])
@pytest.mark.parametrize(("n", "m", "features"), [(257, 161, 3), (40, 31, 7)])
def test_a_search_by_groups(n, m, features, metric, launched, rng):
    searches = {k: jax.jit(functools.partial(jn.k_nearest, k=k, metric=metric)) for k in (1, 3, 40)}
    for kind in HARD_DATA:
        x, y = hard_data(kind, rng, n, m, features)
        found = {k: [np.asarray(v) for v in search(x, y)] for k, search in searches.items()}
        for k in (1, 3):
            np.testing.assert_array_equal(found[k][0], found[40][0][:, :k], kind)
        if kind in ("a lattice", "signs", "duplicates"):
            order = np.argsort(keys(x, y, metric), axis=1, kind="stable")
            np.testing.assert_array_equal(found[3][0], order[:, :3], kind)
        if kind != "NaN and inf":
            assert_nearest(found[3], x, y, metric)
    assert "pairs.group_minima" in launched


@pytest.mark.parametrize("masks", [1, 300])
def test_the_filters_of_a_search_by_groups(masks, launched, rng):
    x, y = np.round(3 * normal(rng, (2, 300, 2))), np.round(3 * normal(rng, (2, 100, 2)))
    x[0, 5, 1], y[1, :40, 0], y[0, 7] = np.nan, np.nan, np.inf
    where = rng.random((2, masks, 100)) < np.array([0.5, 0.06])[:, None, None]
    own, others = rng.integers(3, size=(2, 300)), rng.integers(3, size=(2, 100))
    search = lambda x, y, where, *labels: jn.k_nearest(x, y, 4, where=where, exclude=labels)
    indices, distances = jax.jit(jax.vmap(search))(x, y, where, own, others)
    squares = np.square(np.nan_to_num(x)[:, :, None] - y[:, None]).sum(-1)
    usable = where & (own[..., None] != others[:, None]) & ~np.isnan(squares)
    squares[0, 5] = 0
    order = np.lexsort([squares, ~usable])[..., :4]
    usable, squares = (np.take_along_axis(v, order, 2) for v in (usable, squares))
    squares[0, 5] = np.nan
    np.testing.assert_array_equal(indices, np.where(usable, order, -1))
    np.testing.assert_array_equal(distances, np.where(usable, squares, np.inf))
    assert "pairs.group_minima" in launched


def drawn_ids(rng, shape, height):
    """Some are padding, and a third are one id, whose run spans several stretches."""
    return np.where(rng.random(shape) < 1 / 3, 2, rng.integers(-2, height + 2, shape))


def summed_in_numpy(ids, terms, height):
    table, real = np.zeros((height, *terms.shape[ids.ndim :])), (ids >= 0) & (ids < height)
    np.add.at(table, ids[real], wide(terms)[real])
    return table


@pytest.mark.parametrize(
    ("count", "row"), [(1, ()), (63, (3,)), (64, (2, 4)), (705, (513,))], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_merge(count, row, dtype, launched, rng):
    ids, values = drawn_ids(rng, count, 90), normal(rng, (count, *row), dtype)
    values[(ids < 0) | (ids >= 90)] = np.nan
    merged = jax.jit(lambda *xs: jn.SelectedRows(*xs, 90).merge())(ids, values)
    assert_close(merged.to_dense(), summed_in_numpy(ids, values, 90))
    assert not merged.values[merged.rows == 90].any()
    assert launched == {"segments.run_sums"}


@pytest.mark.parametrize(("bags", "row"), [((129, 5), (3,)), ((2, 3, 67), (513,))], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_bags_and_their_gradients(bags, row, dtype, launched, rng, monkeypatch):
    force(monkeypatch, "bag_backward", "in_chunks")
    monkeypatch.setattr(row_sums, "CHUNK_VALUES", 150 * row[0])
    table, ids, weights = (
        normal(rng, (50, *row), dtype),
        drawn_ids(rng, bags, 50),
        normal(rng, bags),
    )
    dout = normal(rng, (*bags[:-1], *row), dtype)
    bag = lambda table: jn.embedding_bag(table, ids, weights)
    out, (dense,) = with_vjp(bag, dout, table)
    sparse = jax.jit(jn.sparse_grad(lambda t: (bag(t) * dout).sum(), True, max_rows=50))(table)
    picked = wide(table)[ids % 50] * ((ids >= 0) & (ids < 50))[..., None]
    assert_close(out, np.sum(picked * weights[..., None], -2))
    right = summed_in_numpy(ids, wide(dout)[..., None, :] * weights[..., None], 50)
    assert_close([dense, sparse.to_dense()], [right, right])
    assert launched == {"segments.bag_sums", "segments.run_sums"}


array = lambda *shape, dtype=np.float32: jax.ShapeDtypeStruct(shape, dtype)
X, COLUMN, WEIGHT = array(2**22 + 1, 1024), array(2**22 + 1, 1), array(1, 1024)
FEW, PAIRS = array(2**16 + 1, 3), array(2**16 + 1, 2**16 + 1)
MOMENTS, NORM = Moments(*[COLUMN] * 4), Norm(COLUMN, COLUMN)
IDS = array(2**22 + 1, dtype=np.int32)
# Each has an array of over 2**32 values.
HUGE = {
    "layer": (lambda eps, x, w: rows.layer(eps, x, [w, w], MOMENTS, 1024), array(), X, WEIGHT),
    "layer_backward": (
        lambda x, m, w: rows.layer_backward(x, x, m, w, 1024, 1),
        X,
        MOMENTS,
        WEIGHT,
    ),
    "rescale": (lambda t, x: rows.rescale(t, x, NORM, 1024, True), array(), X),
    "rescale_backward": (
        lambda x, n, t: rows.rescale_backward(x, x, n, t, 1024, True),
        X,
        NORM,
        array(),
    ),
    "column_sums": (columns.column_sums, array(1, *X.shape), WEIGHT),
    "distances": (lambda x: pairs.distances(x, x, "l2"), FEW),
    "pulls": (
        lambda w, x, y: pairs.pulls(w, x, y, False, (1,)),
        array(3, 2**22 + 1),
        array(3, 1024),
        X,
    ),
    "pulls_of_few_features": (lambda w, x: pairs.pulls(w, x, x, False, (0,)), PAIRS, FEW),
    "group_minima": (
        lambda x: pairs.group_minima(x, x, None, None, None, group=32),
        array(2**19, 3),
    ),
    "run_sums": (lambda ids, x: segments.run_sums(ids, ids, None, x, len(x)), IDS, X),
    "bag_sums": (segments.bag_sums, WEIGHT, array(*COLUMN.shape, dtype=np.int32), COLUMN),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a test of the interpreter's addresses")
@pytest.mark.parametrize("name", HUGE)
def test_offsets_past_2_to_the_31(name, monkeypatch, tmp_path):
    """Runs only the last program, on sparse files. An offset that wrapped would miss their ends."""
    import interpreter

    found = []

    def record(launch, operands, types):
        found.append((launch, [jax.typeof(x) for x in operands], types))
        return [jnp.zeros(x.shape, x.dtype) for x in types]

    monkeypatch.setattr(calls, "run", record)
    monkeypatch.setattr(calls, "PROCESSORS", 1 << 20)
    jax.eval_shape(*HUGE[name])
    ((launch, operands, types),) = found
    assert max(x.size for x in (*operands, *types)) > 2**32
    buffers = [
        np.memmap(tmp_path / str(i), x.dtype, "w+", shape=x.shape or 1)
        for i, x in enumerate((*operands, *types))
    ]
    inputs, results = buffers[: len(operands)], buffers[len(operands) :]
    results[0].reshape(-1)[-1] = np.nan
    builder = interpreter.interpreter_builder
    set_sizes, set_place = builder.set_grid_dim, builder.set_grid_idx
    grid = (*launch.grid, 1, 1)[:3]
    monkeypatch.setattr(builder, "set_grid_dim", lambda *_: set_sizes(*grid))
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: set_place(*(n - 1 for n in grid)))
    interpreter.run_on_buffers(launch._replace(grid=(1,)), inputs, results)
    assert results[0].reshape(-1)[-1] == 0
