"""`SelectedRows`, against dense NumPy arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import DTYPES, assert_close, assert_values, isas, make_mesh, normal, wide
from jax.sharding import PartitionSpec as P

import jaxnorms
from jaxnorms import SelectedRows


def dense(rows, values, height):
    out, valid = (
        np.zeros((height, *values.shape[1:]), wide(values).dtype),
        (rows >= 0) & (rows < height),
    )
    np.add.at(out, rows[valid], wide(values)[valid])
    return out


@pytest.fixture
def a():
    return SelectedRows(np.array([2, 0, 2]), np.float32([[1, 2], [3, 4], [5, 6]]), 4)


@pytest.fixture
def b():
    return SelectedRows(np.array([1, 1, 0]), np.float32([[7, 8], [9, 1], [2, 3]]), 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "row", "height"), [(0, (3,), 5), (9, (), 4), (1128, (3, 7), 700)]
)
def test_merge_and_to_dense(count, row, height, dtype, rng, x64):
    rows, values = rng.integers(-2, height + 2, count), normal(rng, (count, *row), dtype)
    valid = (rows >= 0) & (rows < height)
    values[~valid] = np.nan
    distinct, right = np.unique(rows[valid]), dense(rows, values, height)
    x = SelectedRows(rows, values, height)
    assert (x.shape, x.dtype, x.height) == (right.shape, dtype, height)
    for _ in isas():
        merged = jax.jit(SelectedRows.merge)(x)
        assert merged.dtype == dtype
        assert merged.rows.tolist() == [*distinct, *[height] * (count - len(distinct))]
        assert_close(merged.values[: len(distinct)], right[distinct])
        assert not merged.values[len(distinct) :].any()
        assert_close(x.to_dense(), right)


def test_merge_does_not_depend_on_the_height(rng, x64):
    rows = np.tile(rng.integers(0, 2**62, 100), 2)
    merged = SelectedRows(rows, np.ones(200), 2**62).merge()
    assert merged.rows[:100].tolist() == sorted(rows[:100])
    assert merged.values.tolist() == [2] * 100 + [0] * 100


def test_cases():
    hit = SelectedRows(np.zeros(1000, int), jnp.ones(1000, jnp.bfloat16), 2)
    assert_values(hit.to_dense(), [1000, 0], 0)
    assert_values(jnp.zeros(2, jnp.bfloat16) + hit, [1000, 0], 0)
    clipped = jaxnorms.clip_by_norm(SelectedRows(np.array([1, 1]), np.array([[3], [4]]), 3), 5)
    assert_values(clipped.to_dense(), [[0], [5], [0]])
    overflowing = SelectedRows(np.array([1, 1]), np.float16([60000, 60000]), 2)
    assert_values(jaxnorms.clip_by_norm(overflowing, 1).to_dense(), [0, 1])


@pytest.mark.parametrize(
    "rows",
    [
        np.int32([-1, 1]),
        np.int64([2**32 + 2, 1]),
        np.uint64([2**63, 1]),
        jnp.uint32([2**32 - 1, 1]),
        np.int8([-1, 1]),
    ],
    ids=str,
)
def test_ids_never_wrap(rows):
    x = SelectedRows(rows, np.float32([5, 7]), 300)
    assert x.merge().rows.tolist() == [1, 300]
    assert x.to_dense().sum() == (jnp.zeros(300) + x)[1] == 7
    assert jaxnorms.embedding_lookup(jnp.arange(1, 301), rows).tolist() == [0, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_clip_along_an_axis(a, axis):
    assert_close(
        jaxnorms.clip_by_norm(a, 6, axis).to_dense(), jaxnorms.clip_by_norm(a.to_dense(), 6, axis)
    )


def test_arithmetic(a, b):
    A, B = np.asarray(a.to_dense()), np.asarray(b.to_dense())
    half = a.astype(jnp.float16)
    assert half.dtype == np.float16
    for sparse, right in [
        (a + b, A + B),
        (a - b, A - B),
        (sum([a, b]), A + B),
        (a * 2, A * 2),
        (np.float32(2) * a, A * 2),
        (jnp.float32(2) * a, A * 2),
        (a / 4, A / 4),
        (-a, -A),
        (half, A),
        (jax.jit(lambda a, b, s: a * s + b)(a, b, 3.0), A * 3 + B),
    ]:
        assert_close(sparse.to_dense(), right)
    for result, right in [(B + a, A + B), (a + B, A + B), (jnp.asarray(B) - a, B - A)]:
        assert isinstance(result, jax.Array)
        assert_close(result, right)


def test_adding_to_a_donated_table_is_in_place(table_dtype):
    table = jax.ShapeDtypeStruct((100_000, 64), table_dtype)
    update = SelectedRows(np.arange(16), jnp.ones((16, 64), table_dtype), 100_000)
    compiled = jax.jit(optax.apply_updates, donate_argnums=0).lower(table, update).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6


def test_out_of_vmap(rng):
    rows, values = rng.integers(-1, 5, (3, 6)), normal(rng, (3, 6, 2))
    batch = jax.vmap(lambda r, v: SelectedRows(r, v, 5))(rows, values)
    right = np.stack([dense(r, v, 5) for r, v in zip(rows, values, strict=True)])
    assert batch.shape == (3, 5, 2)
    assert_close([batch.to_dense(), (batch + batch).merge().to_dense()], [right, 2 * right])
    assert_close(jax.vmap(SelectedRows.to_dense)(batch), right)
    assert_close(jax.vmap(jaxnorms.global_norm)(batch), np.linalg.norm(right, axis=(1, 2)))


@pytest.mark.parametrize(
    "leafwise",
    [
        jnp.add,
        jnp.subtract,
        jnp.multiply,
        lambda x, y: x + y - x // 2,
        lambda x, y: -x,
        lambda x, y: 100 * x,
        lambda x, y: x + 1,
    ],
)
def test_leafwise_arithmetic_gives_nan(a, b, leafwise):
    broken = jax.tree.map(leafwise, a, b)
    assert np.isnan(broken.values).all()
    assert np.isnan(jaxnorms.global_norm(broken))
    for use in (broken, broken.merge(), broken * 2, broken + a, jaxnorms.clip_by_norm(broken, 1)):
        assert np.isnan(jnp.zeros((4, 2)) + use).any()


def test_adding_to_row_zero_leafwise_is_caught_too(b):
    zero = SelectedRows(np.zeros(3, int), np.ones((3, 2)), 4)
    assert np.isnan(jax.tree.map(jnp.add, zero, b).to_dense()).any()
    assert np.isnan(jax.tree.map(jnp.subtract, b * 2, b).to_dense()).any()


def test_psum_gives_nan_and_all_gather_is_right(a):
    def across(collective):
        fun = lambda x: collective(x, "data")
        return jax.shard_map(fun, mesh=make_mesh((3,)), in_specs=P("data"), out_specs=P())(a)

    assert np.isnan(across(jax.lax.psum).to_dense()).any()
    joined = across(lambda x, name: jax.lax.all_gather(x, name, tiled=True, to="invarying"))
    assert_close(joined.to_dense(), a.to_dense())


def test_leafwise_scaling_is_a_type_error(a, default_promotion):
    scaled, _ = optax.scale(0.5).update(a, ())
    for use in (SelectedRows.to_dense, jaxnorms.global_norm, lambda x: jnp.zeros((4, 2)) + x):
        with pytest.raises(TypeError, match=r"changed one by one.*optim\.lazy"):
            use(scaled)


def test_zeros_like_is_zero(a):
    zero = jax.tree.map(jnp.zeros_like, a)
    assert not zero.to_dense().any()
    assert zero.merge().rows.tolist() == [4, 4, 4]
    assert_close(
        [(zero + a).to_dense(), jax.tree.map(jnp.add, zero, a).to_dense()], [a.to_dense()] * 2
    )


def test_the_stored_layout_is_fixed(a):
    """Checkpoints hold these leaves. A change here needs a migration."""
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(a)}
    assert list(leaves) == [".values", ".rows", ".seal"]
    assert leaves[".seal"].tolist() == [1434182727, 1554324481, 1434182727]
    assert b"_sparse" not in pickle.dumps(a)
    assert_close(pickle.loads(pickle.dumps(a)).to_dense(), a.to_dense())
    blob = jax.export.export(jax.jit(SelectedRows.merge))(a).serialize()
    assert jax.export.deserialize(blob).call(a).rows.tolist() == [0, 2, 4]
