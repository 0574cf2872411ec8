"""Each native handler on its own, for every dtype and instruction set, against NumPy in float64.

XLA has nothing to compile for these calls, so they are quick enough to run under emulation.
"""

import ctypes
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, assert_close, isas, normal, wide
from searches import hard_data

from jaxnorms._core import floats
from jaxnorms._core.sums import Term
from jaxnorms._layers import channels
from jaxnorms._native import calls, library

pytestmark = pytest.mark.usefixtures("native_only", "x64")
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=lambda d: np.dtype(d).name)
below_float64 = pytest.mark.parametrize("dtype", FLOATS[:3], ids=lambda d: np.dtype(d).name)
every_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["f32", "f64"])

# Each is (outer, reduced, inner). Rows and columns are shorter than a vector, ragged, and long.
VIEWS = [(7, 3, 1), (9, 199, 1), (1, 140_003, 1), (2, 9, 3), (2, 300, 5), (3, 70, 131)]
# Rows that go across the lanes, ragged ones, and ones that are cut into pieces.
ROWS = [(37, 3), (19, 7), (9, 199), (3, 70_001)]


def test_every_handler_has_a_test():
    assert [name for name in library.HANDLERS if f"test_{name}" not in globals()] == []


def results_of(handler, types, *operands, **attributes):
    """The handler's results at each instruction set. `types` are pairs of a shape and a dtype."""
    types = [jax.ShapeDtypeStruct(*pair) for pair in types]
    program = jax.jit(lambda *xs: calls.call(handler, types, *xs, **attributes))
    return [jax.device_get(program(*operands)) for _ in isas()]


def like(x, dtype=None):
    return x.shape, dtype or x.dtype


def middle(*operands):
    return calls.reduction_view(operands, (1,), paired=len(operands) == 2)


def at_every_size(rng, shape, dtype):
    """Slices along axis 0 whose squares overflow or underflow, and what each was multiplied by."""
    exponent = {np.float16: 2, np.float64: 600}.get(np.dtype(dtype).type, 80)
    sizes = 2.0 ** (exponent * (np.arange(shape[0]) % 3 - 1.0))
    sizes = sizes.reshape(-1, *[1] * (len(shape) - 1))
    return (wide(normal(rng, shape, dtype)) * sizes).astype(dtype), sizes


def norms(x, sizes):
    return np.linalg.norm(wide(x) / sizes, axis=1, keepdims=True) * sizes


@every_float
@pytest.mark.parametrize("shape", VIEWS, ids=str)
def test_sum(shape, dtype, rng):
    x, y = normal(rng, shape, dtype), normal(rng, shape, dtype)
    for term, operands, right in [
        (Term.ABS, [x], abs(wide(x)).sum(1)),
        (Term.SQUARE, [x], (wide(x) ** 2).sum(1)),
        (Term.SQUARE, [x, y], ((wide(x) - wide(y)) ** 2).sum(1)),
        (Term.LARGEST, [x], abs(wide(x)).max(1)),
    ]:
        result = like(right, floats.wide_dtype(dtype))
        for found in results_of("sum", [result], *operands, term=int(term), **middle(*operands)):
            assert_close(found, [right])


@every_float
def test_leaf_sums(dtype, rng):
    leaves = [normal(rng, size, dtype) for size in (1, 199, 5000)]
    types = [((), floats.wide_dtype(dtype))] * 3
    options = {"term": int(Term.SQUARE), "root": True, "leading": 0}
    for found in results_of("leaf_sums", types, *leaves, **options):
        assert_close(found, [np.linalg.norm(wide(x)) for x in leaves])


@every_float
@pytest.mark.parametrize("shape", VIEWS[1::2], ids=str)
def test_mean(shape, dtype, rng):
    shares = rng.uniform(0.5, 1, shape)
    x = (shares * float(jnp.finfo(dtype).max)).astype(dtype)
    right = (wide(x) / shape[1]).sum(1)
    for found in results_of("mean", [like(right, dtype)], x, divisor=float(shape[1]), **middle(x)):
        assert_close(found, [right])


@every_float
@pytest.mark.parametrize("shape", VIEWS[1::2], ids=str)
def test_norm(shape, dtype, rng):
    (x, sizes), (y, _) = at_every_size(rng, shape, dtype), at_every_size(rng, shape, dtype)
    for operands, right in [([x], norms(x, sizes)), ([x, y], norms(wide(x) - wide(y), sizes))]:
        part = like(right[:, 0], floats.wide_dtype(dtype))
        for root, scale in results_of("norm", [part] * 2, *operands, **middle(*operands)):
            assert_close(wide(root) / wide(scale) / right[:, 0], np.ones(part[0]), _close(dtype))


@below_float64
@pytest.mark.parametrize("shape", VIEWS[1:], ids=str)
def test_weighted_sums(shape, dtype, rng):
    x = normal(rng, shape, dtype) + dtype(2)
    for weights in abs(normal(rng, shape, dtype)), abs(normal(rng, (1, *shape[1:]), dtype)):
        right = [(wide(x) * wide(weights)).sum(1), (0 * wide(x) + wide(weights)).sum(1)]
        types = [like(right[0], np.float32)] * 2
        for found in results_of("weighted_sums", types, x, weights, **middle(x, weights)):
            assert_close(found, right)


@below_float64
@pytest.mark.parametrize("shape", VIEWS, ids=str)
def test_power_sum(shape, dtype, rng):
    x, _ = at_every_size(rng, shape, dtype)
    x[:, : shape[1] // 2] = 0  # A long row then starts with a slab of zeros.
    largest = abs(wide(x)).max(1, keepdims=True)
    for order in (1.01, 3.0, 6.0, 9.5, 1e7):
        right = largest[:, 0] * np.sum((abs(wide(x)) / largest) ** order, 1) ** (1 / order)
        types = [like(right, np.float32)] * 2
        for unit, total in results_of("power_sum", types, x, order=order, **middle(x)):
            np.testing.assert_allclose(wide(unit) * wide(total) ** (1 / order), right, 1e-6)


def _close(dtype):
    """The tolerance of what is computed from `dtype`, and is not rounded to it."""
    return 16 * float(np.finfo(floats.wide_dtype(dtype)).eps)


@every_float
@pytest.mark.parametrize("shape", VIEWS[1::4], ids=str)
def test_dot_with_direction(shape, dtype, rng):
    x, y = normal(rng, shape, dtype), normal(rng, shape, dtype)
    factors = rng.uniform(1, 2, shape[::2])
    right = factors**2 * (wide(x) * wide(y)).sum(1)
    result = like(right, floats.wide_dtype(dtype))
    for found in results_of("dot_with_direction", [result], factors, x, y, **middle(x, y)):
        assert_close(found, [right])


@every_float
def test_clip_factors(dtype, rng):
    leaves = [normal(rng, size, dtype) for size in (199, 3, 70_001)]
    # `np.linalg.norm` calls BLAS, whose sum on Arm is further off than the tolerance.
    norm = np.sqrt(math.fsum(wide(np.concatenate(leaves)) ** 2))
    bound = floats.wide_dtype(dtype).type(100)
    types = [like(bound)] * 4 + [like(leaves[0]), like(leaves[2])]
    options = calls.reduction_view(leaves, (0,)) | {"scaled": np.int64([0, 2])}
    for found in results_of("clip_factors", types, bound, *leaves, **options):
        assert_close(found, [norm, 1, 100 / norm, 1, *(wide(x) * 100 / norm for x in leaves[::2])])


@every_float
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_scale_rows(shape, dtype, rng):
    x, sizes = at_every_size(rng, shape, dtype)
    zero = floats.wide_dtype(dtype).type(0)
    types = [(shape[:1], zero.dtype)] * 2 + [like(x)]
    for *_, out in results_of("scale_rows", types, zero, x, unit=True, **middle(x)):
        assert_close(out, wide(x) / norms(x, sizes))
    for *_, out in results_of("scale_rows", types, zero + 1, x, unit=False, **middle(x)):
        assert_close(out, wide(x) / np.maximum(norms(x, sizes), 1))


@every_float
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_rescale_backward(shape, dtype, rng):
    x, dout = normal(rng, shape, dtype), normal(rng, shape, dtype)
    inverse, projected = 1 / norms(x, 1), np.arange(shape[0])[:, None] % 2
    dot = (wide(x) * inverse * wide(dout)).sum(1, keepdims=True)
    right = (wide(dout) - projected * wide(x) * inverse * dot) * 6
    parts = [(v + 0 * dot).astype(floats.wide_dtype(dtype)) for v in (1, inverse, projected, 2, 3)]
    types = [like(x), like(parts[0])]
    for found in results_of("rescale_backward", types, x, dout, *parts, columns=shape[1]):
        assert_close(found, [right, dot])


# No route gives the native layers a float64 row of over 128 KB.
every_layer = pytest.mark.parametrize(
    ("shape", "dtype"),
    [(shape, dtype) for shape in ROWS[:-1] for dtype in FLOATS]
    + [(ROWS[-1], dtype) for dtype in FLOATS[:3]]
    + [((2, 4099), np.float64)],
    ids=lambda v: getattr(v, "__name__", str(v)),
)


def _layer_case(rng, shape, dtype, centred):
    """An input, its weights, its exact deviation and normalised values, and the layer's results."""
    x, sizes = at_every_size(rng, shape, dtype)
    weights = [normal(rng, shape[1], floats.wide_dtype(dtype)) for _ in range(1 + centred)]
    offsets = wide(x) - centred * wide(x).mean(1, keepdims=True)
    deviation = norms(offsets, sizes) / np.sqrt(shape[1])
    types = [like(x)] + [(shape[:1], weights[0].dtype)] * 2 * len(weights)
    eps = weights[0].dtype.type(0)
    found = results_of("layer", types, eps, x, *weights, columns=shape[1])
    return x, weights, deviation, offsets / deviation, found


@every_layer
@pytest.mark.parametrize("centred", [False, True], ids=["rms", "centred"])
def test_layer(shape, centred, dtype, rng):
    _, (scale, *bias), _, normalized, found = _layer_case(rng, shape, dtype, centred)
    for out, *_ in found:
        assert_close(out, normalized * scale + sum(bias))


@below_float64
@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("axis", [0, 1], ids=["across", "along"])
def test_statistics(axis, eps, dtype, rng):
    """The channels are tiny, huge, constant, far from zero, with an outlier, and with a step."""
    x, size = normal(rng, (6, 70_001)), 1e3 if dtype == np.float16 else 1e37
    x[0], x[1], x[2], x[3] = x[0] / size * 1e4, x[1] * size, 7, x[3] + 100
    x[4, 0], x[5, 40_000:] = 1e4, x[5, 40_000:] * size
    x = np.moveaxis(x, 1, axis).astype(dtype)
    offsets = wide(x) - wide(x).mean(axis, keepdims=True)
    variance = np.mean(offsets**2, axis, keepdims=True)
    right = offsets / np.where(variance + eps == 0, 1, np.sqrt(variance + eps))
    view = channels.view_of(x.shape, (axis,))
    types = [like(view.block_sums()), *[like(variance, np.float32)] * 5]
    for _, *found in results_of("statistics", types, np.float32(eps), x, view=np.array(view)):
        scaled_variance, scale, inverse, pivot, mean = map(wide, found)
        np.testing.assert_allclose(((wide(x) - pivot) * scale - mean) * inverse, right, 1e-6, 3e-7)
        # A variance that is lost beside `eps` need not fit a float.
        np.testing.assert_allclose(scaled_variance / scale**2, variance, 1e-6, eps * 1e-30)


# A shape and the axes of one channel. The channels are few, ragged, many, grouped and long.
every_channel_view = pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 301, 3), (1,)),
        ((19, 37), (0,)),
        ((9, 1100), (0,)),
        ((2, 9, 5, 7), (1, 3)),
        ((3, 5, 199), (0, 2)),
        ((2, 40_001), (1,)),
    ],
    ids=str,
)


def _channel_case(rng, shape, axes, dtype, count):
    """`x`, its deviations, and `count` numbers for each channel, of which four are the moments."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    x, numbers = normal(rng, shape, dtype), [np.ones(kept, "f4"), *normal(rng, (count - 1, *kept))]
    return x, wide(x) - numbers[2] - numbers[3], numbers


@below_float64
@every_channel_view
def test_normalize(shape, axes, dtype, rng):
    x, deviations, numbers = _channel_case(rng, shape, axes, dtype, 6)
    attributes = channels.describe(shape, axes, numbers)[2]
    for found in results_of("normalize", [like(x)], x, *numbers, **attributes):
        assert_close(found, [deviations * numbers[1] * numbers[4] + numbers[5]])


@below_float64
@every_channel_view
def test_gradient_sums(shape, axes, dtype, rng):
    x, deviations, numbers = _channel_case(rng, shape, axes, dtype, 4)
    dout = abs(normal(rng, shape, dtype))
    view, _, attributes = channels.describe(shape, axes, numbers)
    types = [like(view.block_sums()), like(numbers[0]), like(numbers[0])]
    terms = deviations * numbers[1] * wide(dout), wide(dout)
    for _, *found in results_of("gradient_sums", types, x, dout, *numbers, **attributes):
        assert_close(found, [term.sum(axes, keepdims=True) for term in terms])


@below_float64
@every_channel_view
def test_gradient(shape, axes, dtype, rng):
    x, deviations, numbers = _channel_case(rng, shape, axes, dtype, 9)
    dout, (_, inverse, _, _, weight, along, common, slope, shift) = (
        normal(rng, shape, dtype),
        numbers,
    )
    across = wide(dout) * weight - deviations * inverse * along - common
    attributes = channels.describe(shape, axes, numbers)[2]
    for found in results_of("gradient", [like(x)], x, dout, *numbers, **attributes):
        assert_close(found, [across * inverse + deviations * slope + shift])


# A shape, the axes of one slice, and those of them that share a weight. The examples are many, or
# too few to share out, or have their channels first.
every_image = pytest.mark.parametrize(
    ("shape", "axes", "pixels"),
    [
        ((24, 9, 3, 7), (1, 3), (1,)),
        ((1, 700, 2, 301), (1, 3), (1,)),
        ((5, 301, 3, 1), (1, 3), (1, 3)),
        ((3, 4, 5, 67), (2, 3), (3,)),
    ],
    ids=str,
)


def _image_case(rng, shape, axes, pixels, dtype):
    """As `_layer_case`, and a function that calls a handler on numbers for each channel."""
    x, sizes = at_every_size(rng, shape, dtype)
    weights = normal(rng, (2, 1, *(1 if i in pixels else shape[i] for i in (1, 2, 3))))
    offsets = wide(x) - wide(x).mean(axes, keepdims=True)
    deviation = (offsets / sizes).std(axes, keepdims=True) * sizes

    def call(handler, types, operands, parts):
        _, numbers, attributes = channels.describe(shape, pixels, parts)
        attributes |= channels.whole_slices(shape, axes, pixels)
        types = [like(x), like(attributes["view"].block_sums()), *types]
        return results_of(handler, types, *operands, *numbers, **attributes)

    found = call("image_layer", [like(deviation, np.float32)] * 4, (np.float32(0), x), weights)
    return x, weights, deviation, offsets / deviation, found, call


@below_float64
@every_image
def test_image_layer(shape, axes, pixels, dtype, rng):
    _, (scale, bias), _, normalized, found, _ = _image_case(rng, shape, axes, pixels, dtype)
    for out, *_ in found:
        assert_close(out, normalized * scale + bias)


@below_float64
@every_image
def test_image_layer_backward(shape, axes, pixels, dtype, rng):
    x, (scale, _), deviation, normalized, found, call = _image_case(rng, shape, axes, pixels, dtype)
    dout = normal(rng, shape, dtype)
    scaled = wide(dout) * scale
    along, common = (v.mean(axes, keepdims=True) for v in (normalized * scaled, scaled))
    sums = [v.sum(pixels, keepdims=True) for v in (normalized * wide(dout), wide(dout))]
    types = [like(v, np.float32) for v in (along, common, *sums)]
    for dx, _, *small in call("image_layer_backward", types, (x, dout), [*found[0][2:], scale]):
        tolerance = max(_close(dtype), float(jnp.finfo(dtype).eps))
        assert_close(wide(dx) * deviation, scaled - normalized * along - common, tolerance)
        assert_close(small, [along, common, *sums])


@every_layer
@pytest.mark.parametrize("centred", [False, True], ids=["rms", "centred"])
def test_layer_backward(shape, centred, dtype, rng):
    x, weights, deviation, normalized, found = _layer_case(rng, shape, dtype, centred)
    moments, dout = found[0][1:], normal(rng, shape, dtype)
    scaled = wide(dout) * weights[0]
    dot = (normalized * scaled).mean(1, keepdims=True)
    across = scaled - normalized * dot - centred * scaled.mean(1, keepdims=True)
    dweights = [(wide(dout) * normalized).sum(0), wide(dout).sum(0)][: len(weights)]
    types = [like(x), like(dot, weights[0].dtype)]
    types += [((1, 2, shape[1]), weights[0].dtype)] * len(weights)
    operands = x, dout, weights[0], *moments
    for dx, found_dot, *parts in results_of("layer_backward", types, *operands, columns=shape[1]):
        assert_close(wide(dx) * deviation, across, max(_close(dtype), float(jnp.finfo(dtype).eps)))
        assert_close([found_dot, *(part.sum((0, 1)) for part in parts)], [dot, *dweights])


@every_float
@pytest.mark.parametrize("groups", [1, 3])
def test_clipped_sum(groups, dtype, rng):
    x, sizes = at_every_size(rng, (23, 199), dtype)
    bounds, where = np.array([2, 3], floats.wide_dtype(dtype)), np.arange(23) != [[5], [7]]
    clipped = wide(x) / np.maximum(norms(x, sizes) / wide(bounds)[:, None, None], 1)
    right = np.sum(clipped * where[..., None], 1)
    shapes = [(2, 23), (2, 23), (2, groups - 1, 199), (2, 199)]
    types = [(shape, bounds.dtype) for shape in shapes]
    for members in (x[None], np.stack([x, x])):
        for *_, total in results_of("clipped_sum", types, bounds, where, members):
            assert_close(total, right)


def _bags(rng, dtype):
    """Bags of ids with repeats and padding, their weights, and the matrix that they stand for."""
    ids = rng.integers(-1, 5, (40, 9), np.int32)
    weights = normal(rng, ids.shape, floats.wide_dtype(dtype))
    return ids, weights, np.sum((ids[..., None] == np.arange(6)) * wide(weights)[..., None], 1)


@every_float
def test_bag(dtype, rng):
    (ids, weights, matrix), table = _bags(rng, dtype), normal(rng, (6, 299), dtype)
    for found in results_of("bag", [((40, 299), weights.dtype)], table, ids, weights):
        assert_close(found, [matrix @ wide(table)])


@every_float
def test_bag_backward(dtype, rng):
    (ids, weights, matrix), dout = _bags(rng, dtype), normal(rng, (40, 299), dtype)
    for result_dtype in {weights.dtype, dout.dtype}:
        for found in results_of("bag_backward", [((6, 299), result_dtype)], ids, dout, weights):
            assert_close(found, [matrix.T @ wide(dout)])


@every_float
def test_merge(dtype, rng):
    ids, values = rng.choice([700, -1, 3, 260], 300), normal(rng, (300, 19), dtype)
    right = [wide(values)[ids == i].sum(0) for i in (3, 260, 700, 999)]
    types = [((4,), ids.dtype), ((4, 19), floats.wide_dtype(dtype))]
    for merged, sums in results_of("merge", types, ids, values, height=999):
        assert merged.tolist() == [3, 260, 700, 999]
        assert_close(sums, np.stack(right))


@every_float
def test_set_rows(dtype, rng):
    table, values = normal(rng, (5, 7), dtype), normal(rng, (3, 7), dtype)
    right = table.copy()
    right[[4, 1]] = values[::2]
    operands = table, np.int32([4, 5, 1]), values
    for found in results_of("set_rows", [like(table)], *operands, in_place=True):
        assert_close(found, [right], 0)


def _distances(x, y, term):
    offsets = wide(x)[:, None] - wide(y)
    if term == Term.PRODUCT:
        return -wide(x) @ wide(y).T
    return np.sum(offsets**2 if term == Term.SQUARE else abs(offsets), -1)


POINTS = [(13, 37, 3), (9, 50, 300), (2, 70, 33)]


@every_float
@pytest.mark.parametrize(("n", "m", "depth"), POINTS)
def test_pairwise(n, m, depth, dtype, rng):
    x, y = normal(rng, (n, depth), dtype), normal(rng, (m, depth), dtype)
    types = [((n, m), floats.wide_dtype(dtype))]
    for term, root in [(Term.SQUARE, True), (Term.ABS, False)]:
        for found in results_of("pairwise", types, x, y, term=int(term), root=root):
            assert_close(found, [_distances(x, y, term) ** (0.5 if root else 1)])


@every_precision
@pytest.mark.parametrize("term", [Term.SQUARE, Term.ABS], ids=["l2", "l1"])
@pytest.mark.parametrize(("n", "depth"), [(1100, 7), (37, 300)])  # long rows are copied, in runs
def test_pairwise_backward(n, depth, term, dtype, rng):
    """Two points have no weight, and on the second pass are not finite."""
    x, y, weights = (normal(rng, shape, dtype) for shape in [(n, depth), (70, depth), (n, 70)])
    weights[5] = weights[:, 6] = 0
    offsets = wide(x)[:, None] - wide(y)
    terms = wide(weights)[..., None] * (np.sign(offsets) if term == Term.ABS else offsets)
    options = {"term": int(term), "transposed": False}
    shares = (2, *y.shape), dtype
    for masked in [(0, 0), (np.nan, np.inf)]:
        x[5, 0], y[6, 1] = masked
        for found in results_of("pairwise_backward", [like(x)], weights, x, y, **options):
            assert_close(found, [terms.sum(1)])
        for dx, dy in results_of("pairwise_backward", [like(x), shares], weights, x, y, **options):
            assert_close([dx, dy.sum(0)], [terms.sum(1), -terms.sum(0)])


# Each thread needs 64 queries to use the screen. XLA has a thread for each simulated device too.
SCREENED_QUERIES = 64 * max(os.cpu_count(), 4) + 3


def _search(x, y, k, term=Term.SQUARE, root=False, where=None):
    types = [((len(x), k), np.int32), ((len(x), k), x.dtype)]
    options = {"term": int(term), "root": root, "unit": False}
    where = np.zeros((1, 0), bool) if where is None else where
    with jax.enable_x64(True):
        return results_of(
            "nearest", types, x, y, where, *[np.zeros((1, 0), np.int64)] * 2, **options
        )


def _measured_pairs():
    library.loaded.jaxnorms_measured_pairs.restype = ctypes.c_int64
    return library.loaded.jaxnorms_measured_pairs()


@every_precision
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize(("n", "m", "depth"), POINTS)
def test_nearest(n, m, depth, k, dtype, rng):
    x, y = normal(rng, (n, depth), dtype), normal(rng, (3 * m, depth), dtype)
    y[1] = np.nan
    for term in (Term.SQUARE, Term.ABS, Term.PRODUCT):
        right = _distances(x, y, term)
        for indices, distances in _search(x, y, k, term):
            np.testing.assert_array_equal(indices, np.argsort(right, 1)[:, :k])
            assert_close(distances, np.sort(right, 1)[:, :k])


@pytest.mark.parametrize(
    ("n", "m", "depth", "dtype"),
    [
        (SCREENED_QUERIES, 2000, 37, np.float32),
        (1024, 2100, 2, np.float32),
        (1024, 2100, 3, np.float64),
    ],
    ids=["screen", "tree", "tree in float64"],
)
def test_nearest_skips_most_pairs(n, m, depth, dtype, rng):
    x, y = normal(rng, (n, depth), dtype), normal(rng, (m, depth), dtype)
    _measured_pairs()
    results = _search(x, y, 2)
    assert _measured_pairs() < 0.3 * n * m * len(results)
    for indices, _ in results:
        np.testing.assert_array_equal(
            indices[:99], np.argsort(_distances(x[:99], y, Term.SQUARE))[:, :2]
        )


@pytest.mark.parametrize("term", [Term.SQUARE, Term.PRODUCT], ids=["square", "product"])
@pytest.mark.parametrize("depth", [19, 259])
def test_the_screen_rules_out_no_pair_that_is_nearer(depth, term, rng):
    """Each query may choose a decoy and then its own point, which is only just nearer."""
    n, m = SCREENED_QUERIES, 2 * SCREENED_QUERIES + 2500
    kinds = ["normal", "tight clusters", "one huge feature", "many decades", "signs"]
    sets = [hard_data(kind, rng, n, n, depth) for kind in kinds]
    # Equal and opposite signs give the largest products that the sums of bytes must hold.
    signs = np.sign(sets[0][0])
    sets += [(signs, 1.5 * signs), (signs, -signs)]
    own = np.arange(n)
    where = np.zeros((n, m), bool)
    where[own, own] = where[own, m - n + own] = True
    for x, targets in sets:
        x, targets = (np.clip(v, -1e15, 1e15) for v in (x, targets))
        away = (targets - x) if term == Term.SQUARE else -x * abs(targets).max(1, keepdims=True)
        away = away if term == Term.SQUARE else away / (1e-30 + abs(x).max(1, keepdims=True))
        y = np.concatenate([targets + 2e-6 * away, np.zeros((m - 2 * n, depth), "f"), targets])
        plain = _search(x, y, 40, term, where=where)
        _measured_pairs()
        screened = _search(x, y, 1, term, where=where)
        assert _measured_pairs() < 0.2 * n * m * len(screened)
        for found, right in zip(screened, plain, strict=True):
            np.testing.assert_array_equal(found[0], right[0][:, :1])


@every_precision
@pytest.mark.parametrize("root", [True, False])
def test_nearest_among_squares_beyond_the_range(root, dtype, rng):
    """No wider type holds such squares of float64: `long double` is `double` on Apple silicon."""
    top = np.finfo(dtype).maxexp - 4
    sizes = np.concatenate([[0], 2.0 ** np.linspace(-top + 30, top, 41), [np.inf]]).astype(dtype)
    order = rng.permutation(len(sizes))
    points = np.concatenate([sizes[order, None] * dtype([3, 4]), dtype([[np.nan, 0]])])
    with np.errstate(over="ignore", under="ignore"):
        right = 5 * sizes if root else (5 * sizes) ** 2
    for k in (3, 30, len(sizes)):
        for indices, distances in _search(np.zeros((1, 2), dtype), points, k, root=root):
            np.testing.assert_array_equal(indices[0], np.argsort(order)[:k])
            np.testing.assert_allclose(distances[0], right[:k], _close(dtype), np.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 64], ids=["scalars", "vectors"])
def test_sixteen_bit_floats_are_converted_exactly(width, dtype):
    """Every value is read and multiplied, and the product is rounded to even."""
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, width)
        for factor in np.float32([1, 1.5, 1.0003, 0.3]):
            right = x.astype(np.float32) * factor
            flushed = np.minimum(abs(right), abs(right / factor)) < np.finfo(np.float32).tiny
            right = np.where(flushed, 0, right).astype(dtype).astype(np.float32)
            parts = [np.full(len(x), v, np.float32) for v in (1, 1, 0, factor, 1)]
            types = [like(x), like(parts[0])]
            for out, _ in results_of("rescale_backward", types, x, x, *parts, columns=width):
                np.testing.assert_array_equal(out.astype(np.float32), right)
