"""The clips of one array, of a tree, and of each example."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import DTYPES, FLOATS, assert_close, assert_values, isas, make_mesh, normal, wide
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxnorms
from jaxnorms import SelectedRows

pytestmark = pytest.mark.usefixtures("beyond_tiny")


def true_norm(tree):
    return np.sqrt(sum(np.sum(abs(wide(x)) ** 2) for x in jax.tree.leaves(tree)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2), (1, 2)])
def test_clip_by_norm(dtype, axis, rng, x64):
    x = normal(rng, (5, 7, 199), dtype)
    norm = np.sqrt(np.sum(abs(wide(x)) ** 2, axis, keepdims=True))
    bound = 0.99 * float(np.median(norm))
    out = jaxnorms.clip_by_norm(x, bound, axis)
    assert out.dtype == dtype
    assert_close(out, wide(x) * np.minimum(1, bound / norm))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [1, 3, 16, 17, 64, 65, 1128])
def test_rows_within_the_bound_keep_their_bits_among_clipped_ones(dtype, length, rng, x64):
    x = normal(rng, (1301, length), dtype)
    kept = rng.random(len(x)) < 0.5
    x[kept] = np.where(x[kept] > 0, jnp.finfo(dtype).smallest_subnormal, x[kept] / 256)
    x[~kept, 0] = 2
    norm = np.linalg.norm(wide(x[~kept]), axis=1, keepdims=True)
    for _ in isas():
        out = np.asarray(jaxnorms.clip_by_norm(x, 1, 1))
        assert out[kept].tobytes() == x[kept].tobytes()
        assert_close(out[~kept], wide(x[~kept]) / norm)


# The native backend scales a small array itself, and leaves a large one to XLA.
small_and_large = pytest.mark.parametrize("zeros", [0, 40_000], ids=["small", "large"])


@small_and_large
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32, np.complex64])
def test_nothing_changes_within_the_bound(dtype, zeros):
    x = np.pad([3, -0.0, -4, 1e-39], (0, zeros)).astype(dtype)
    for bound in (5, 10**30, 1e300, np.inf, jnp.float32(5)):
        out, pullback = jax.vjp(lambda x, bound=bound: jaxnorms.clip_by_norm(x, bound), x)
        assert np.asarray(out).tobytes() == x.tobytes()
        np.testing.assert_array_equal(pullback(jnp.ones_like(x))[0], np.ones_like(x))


@pytest.mark.parametrize(
    ("dtype", "size", "bound"),
    [
        (np.float16, 100, 1),
        (np.float32, 1e20, 1),
        (np.float32, 8e37, 1),  # the norm overflows
        (np.float32, 8e37, 1e-30),
        (np.float32, 1e12, 1e-30),
        (np.float32, 1e-20, 1e-36),
        (np.float32, 1e30, 1e30),
        (jnp.bfloat16, 2.0**125, 1),
        (np.float64, 4e307, 1e-300),
    ],
)
@small_and_large
def test_clip_range(dtype, size, bound, zeros, x64):
    x = (np.pad([3.0, 4.0], (0, zeros)) * size).astype(dtype)
    right = np.pad([0.6, 0.8], (0, zeros)) * bound
    assert_close(jaxnorms.clip_by_norm(x, bound), right)
    assert_close(jax.jit(lambda x: jaxnorms.clip_by_global_norm(x, bound)[0])(x), right)
    for count in (1, 32):
        assert_close(jaxnorms.clipped_sum(np.tile(x, (count, 1)), bound)[0], count * right)


def test_small_elements_survive_beside_a_huge_one():
    out = jaxnorms.clip_by_norm(np.float32([1e30, 1e-20]), 1e29)
    np.testing.assert_allclose(out, [1e29, 1e-21], rtol=1e-6)


def test_traced_thresholds():
    x = jnp.array([3.0, 4.0], jnp.bfloat16)
    clip = jax.jit(jaxnorms.clip_by_norm)
    for bound in (jnp.float32(1), jnp.float16(1), jnp.int32(1), 1.0):
        assert clip(x, bound).dtype == jnp.bfloat16
        assert_values(clip(x, bound), [0.6, 0.8])
    assert_values(clip(x, 0.0), [0, 0])
    assert_values(clip(0 * x, 0.0), [0, 0])
    for bound in (-1.0, np.nan):
        assert np.isnan(wide(clip(x, bound))).all()
        assert np.isnan(jax.jit(jaxnorms.clipped_sum)(jnp.tile(x, (32, 1)), bound)[0]).all()
    assert jax.grad(lambda c: clip(x, c)[0])(jnp.float16(1)).dtype == np.float16


def test_the_gradient_without_clipping_is_the_identity_even_at_infinity():
    gradient = jax.grad(lambda x: jaxnorms.clip_by_norm(x, np.inf).sum())
    assert_values(gradient(jnp.array([3.0, 4.0])), [1, 1])
    assert_values(gradient(jnp.array([3.0, np.inf])), [1, 1])
    assert_values(gradient(jnp.zeros(2)), [1, 1])


def test_a_tree_of_mixed_leaves(rng, x64):
    counted = {np.dtype(d).name: normal(rng, (3, 5), d) for d in DTYPES}
    sparse = SelectedRows(np.array([1, 9, 1]), np.array([[3.0], [np.nan], [4.0]], np.float16), 3)
    others = [np.arange(3), jax.random.key(0), np.zeros(2, jax.dtypes.float0), 2, len, None, "a"]
    norm = np.hypot(true_norm(counted), 7)

    (clipped, rows, passed), found = jaxnorms.clip_by_global_norm((counted, sparse, others), 2)
    assert found.dtype == np.float64
    assert_close([found, jaxnorms.global_norm((counted, sparse, others))], [norm, norm], 1e-6)
    assert [x.dtype.name for x in clipped.values()] == list(clipped)
    assert_close(clipped, {k: wide(x) * 2 / norm for k, x in counted.items()}, 1e-2)
    assert_close(clipped["float32"], wide(counted["float32"]) * 2 / norm)
    assert (rows.dtype, rows.rows.tolist()) == (np.float16, [1, 3, 3])
    assert_values(rows.values, [[14 / norm], [0], [0]])
    assert all(a is b for a, b in zip(passed, others, strict=True))


def test_mixed_leaves_against_finite_differences(rng, x64):
    tree = [normal(rng, (4, 3), np.float64), normal(rng, (4,), np.complex128)]
    for fun in (
        jaxnorms.clip_by_global_norm,
        jaxnorms.clipped_sum,
        lambda t, _: jaxnorms.global_norm(t),
    ):
        check_grads(jax.jit(fun), (tree, np.float64(2)), order=2, modes=["rev"], eps=1e-6)


def test_low_precision_leaves_are_summed_wide():
    tree = [jnp.array([16], jnp.bfloat16)] + [jnp.ones(1, jnp.bfloat16)] * 144
    norm = jaxnorms.global_norm(tree)
    assert (norm, norm.dtype) == (20, np.float32)


def test_a_tree_is_one_native_call(rng, native_only):
    shapes = [(0,), (), (7,), (300, 301), (3,), (1, 200_001), *[(199,)] * 400]
    tree = [normal(rng, s, [jnp.float32, jnp.bfloat16][i % 2]) for i, s in enumerate(shapes)]
    assert jax.jit(jaxnorms.global_norm).lower(tree).as_text().count("@jaxnorms_norm") == 1
    assert_close(jaxnorms.global_norm(tree), true_norm(tree))


@pytest.mark.parametrize("dtype", FLOATS)
def test_leaves_of_every_size_are_scaled_alike(dtype, rng, x64):
    tree = [normal(rng, size, dtype) for size in (1025, 0, 199, 40_000, 1, 1024)]
    for _ in isas():
        for leaves in (tree, tree[:3]):
            clipped = jaxnorms.clip_by_global_norm(leaves, 10)[0]
            assert_close(clipped, [wide(x) * 10 / true_norm(leaves) for x in leaves])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(250, 260), (511, 512)])  # some of these use two threads
def test_many_clips_in_one_program(rng, x64, shape, dtype):
    xs = [normal(rng, shape, dtype) for _ in range(4)]

    @jax.jit
    def clip_twice(xs):
        def step(_, xs):
            return [jaxnorms.clip_by_norm(x + 1, 2) for x in xs]

        return jax.lax.fori_loop(0, 2, step, xs)

    right = [wide(x) for x in xs]
    for _ in range(2):
        right = [2 * (x + 1) / true_norm(x + 1) for x in right]
    assert_close(clip_twice(xs), right)


def test_empty_trees_and_leaves():
    for tree in ({}, None, [np.arange(2), jnp.zeros((0, 3))]):
        clipped, norm = jaxnorms.clip_by_global_norm(tree, 1.0)
        assert norm == jaxnorms.global_norm(tree) == 0
        for out in (clipped, jaxnorms.clip_gradient(tree, 1.0)):
            assert jax.tree.map(np.shape, out) == jax.tree.map(np.shape, tree)
    assert jaxnorms.clipped_sum({}, 1.0)[1].shape == (0,)
    assert_close(jaxnorms.clipped_sum(jnp.zeros((0, 3)), 1.0), (np.zeros(3), np.zeros(0)))
    assert_close(jaxnorms.clipped_sum(jnp.zeros((40, 0)), 1.0), (np.zeros(0), np.zeros(40)))


def test_one_cotangent_for_many_bounds(rng):
    x, dout = normal(rng, (2, 5, 40))
    gradient = lambda bound: jax.vjp(lambda x: jaxnorms.clip_by_norm(x, bound, 1), x)[1](dout)[0]
    norm = np.linalg.norm(wide(x), axis=1, keepdims=True)
    across = dout - x * np.sum(x * dout, 1, keepdims=True) / norm**2
    assert_close(jax.vmap(gradient)(jnp.array([1.0, 99.0])), np.stack([across / norm, dout]))


def test_clip_gradient(rng):
    tree = {"a": normal(rng, 3), "b": normal(rng, (2, 2), jnp.bfloat16)}
    out, pullback = jax.vjp(lambda t: jaxnorms.clip_gradient(t, 0.5), tree)
    assert_close(out, tree, 0)
    assert_close(pullback(tree), jax.tree.map(lambda x: wide(x) * 0.5 / true_norm(tree), tree))


def in_shards(fun, specs, mesh=None, **options):
    out_specs = (specs, P())
    return jax.shard_map(
        fun, mesh=mesh or make_mesh((2,)), in_specs=(specs,), out_specs=out_specs, **options
    )


def clip_shards(tree):
    return jaxnorms.clip_by_global_norm(tree, 1.0, axis_name="data")


@pytest.mark.parametrize("size", [1, 1e25, 1e-25])
def test_shards_and_replicas_count_once(size):
    x, y = np.float32([3 * size, 4 * size]), np.float32([12 * size])
    assert_close(in_shards(clip_shards, P("data"))(x), (x / max(1, 5 * size), 5 * size))
    clipped, norm = jax.jit(in_shards(clip_shards, [P("data"), P()]))([x, y])
    assert_close((clipped, norm), ([v / max(1, 13 * size) for v in (x, y)], 13 * size))


def test_shards_of_very_different_size():
    for x in (
        [1.2e15, 1e15],
        [6e-11, 5e-11],
        [1e30, 1e-30],
        [0, 1e-30],
        [1, np.inf],
        [np.nan, 1e30],
    ):
        assert_values(jax.jit(in_shards(clip_shards, P("data")))(np.float32(x))[1], np.hypot(*x))


def test_a_two_axis_mesh_takes_one_collective(rng):
    mesh, names = make_mesh((2, 2), ("data", "model")), ("data", "model")
    specs = [P(*names), P("data"), P(None, "model"), P()]
    tree = [normal(rng, (4, 6), dtype) for dtype in (np.float32, jnp.bfloat16) * 2]
    clip = in_shards(lambda t: jaxnorms.clip_by_global_norm(t, 1.0, axis_name=names), specs, mesh)
    assert jax.jit(clip).lower(tree).as_text().count("stablehlo.all_reduce") == 1
    norm = true_norm(tree)
    assert_close(jax.jit(clip)(tree), ([wide(x) / norm for x in tree], norm))

    def gradient(clip):
        loss = lambda t: sum(jnp.sin(x.astype(float)).sum() for x in jax.tree.leaves(clip(t)))
        # Both run on the CPU, since platforms skip different roundings to bfloat16.
        return jax.jit(jax.grad(loss))(jax.device_put(tree, jax.NamedSharding(mesh, P())))

    assert_close(gradient(clip), gradient(lambda t: jaxnorms.clip_by_global_norm(t, 1.0)))
    norm_of = jax.shard_map(
        lambda t: jaxnorms.global_norm(t, axis_name=names),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P(),
    )
    assert_close(jax.jit(jax.grad(norm_of))(tree), [wide(x) / norm for x in tree])


def test_axis_name_errors():
    x = jnp.ones(2)
    with pytest.raises(ValueError, match="`axis_name` 'data' is not an axis"):
        clip_shards(x)
    with pytest.raises(ValueError, match="check_vma=True"):
        in_shards(clip_shards, P("data"), check_vma=False)(x)
    with pytest.raises(ValueError, match="vmap"):
        jax.vmap(clip_shards, axis_name="data")(x)


@pytest.mark.parametrize("examples", [1, 5, 199])
@pytest.mark.parametrize("dtype", DTYPES[:5])
def test_clipped_sum(examples, dtype, rng, x64):
    sizes = 10.0 ** rng.uniform(-3, 2, examples)
    tree = [
        (normal(rng, (examples, *shape), dtype).T * sizes).T.astype(dtype)
        for shape in [(), (33, 35), (0,), (7,)]
    ]
    where = rng.random(examples) < 0.8
    tree[1][3:4, 0, 0], tree[3][4:5, -1] = np.nan, np.inf
    norms = np.array([true_norm([x[i] for x in tree]) for i in range(examples)])
    keep = where & np.isfinite(norms)
    right = [np.tensordot(np.minimum(1, 2 / norms[keep]), wide(x[keep]), 1) for x in tree]
    for _ in isas():
        sums, found = jaxnorms.clipped_sum(tree, 2.0, where=where)
        assert {x.dtype for x in sums} == {np.dtype(dtype if jnp.finfo(dtype).bits > 16 else "f4")}
        assert_close((sums, found), (right, norms), 1e-13 if dtype == np.float64 else 3e-6)


@pytest.mark.parametrize("size", [60_001, 120_001])
def test_clipped_sum_of_examples_that_fill_the_cache(size, rng):
    x, where = normal(rng, (19, size)), np.arange(19) % 5 > 0
    norms = np.linalg.norm(wide(x), axis=1)
    right = (where * 2 / norms) @ wide(x)
    assert_close(jaxnorms.clipped_sum(x, 2.0, where=where), (right, norms), 3e-6)


@pytest.mark.parametrize("shape", [(7, 9, 40), (3, 1100, 70), (2, 5, 220_000), (0, 9, 400)])
@pytest.mark.parametrize("mapped", ["abcw", "a", "b", "c", "w"])
def test_clipped_sum_of_a_batch_that_shares_operands(shape, mapped, rng):
    def total(a, b, c, w):
        return jaxnorms.clipped_sum([a, b], c, where=w)

    members = shape[0]
    drawn = lambda name, *rest: normal(rng, (members if name in mapped else 1, *rest))
    a, b = drawn("a", *shape[1:]), drawn("b", shape[1], 3)
    c, w = abs(drawn("c")) + 1, drawn("w", shape[1]) > -1
    norms = np.sqrt(np.sum(wide(a) ** 2, 2) + np.sum(wide(b) ** 2, 2))
    weights = (w * np.minimum(1, c[:, None] / norms))[..., None]
    right = [np.sum(weights * x, 1) for x in (a, b)], np.broadcast_to(norms, shape[:2])
    args = [x if name in mapped else x[0] for name, x in zip("abcw", (a, b, c, w), strict=True)]
    axes = tuple(0 if name in mapped else None for name in "abcw")
    assert_close(jax.jit(jax.vmap(total, axes))(*args), right, 3e-6)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_clipped_sum_holds_no_copy_of_a_batch_of_batches(axes):
    shapes = [(64, 500), ()]
    args = [np.ones((40,) * (a == 0) + s, np.float32) for a, s in zip(axes, shapes, strict=True)]
    compiled = jax.jit(jax.vmap(jaxnorms.clipped_sum, axes)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * 64 * 500 * 4 / 4


def test_clipped_sum_cases():
    x = jnp.array([[3, 4], [jnp.nan, 100]])
    assert_close(jaxnorms.clipped_sum(x, 1.0), (np.array([0.6, 0.8]), np.array([5, np.nan])))
    gradient = jax.grad(lambda x: jaxnorms.clipped_sum(x, 1.0)[0][0])(x)
    assert_values(gradient, [[0.128, -0.096], [0, 0]])
    small = jnp.full((1, 10_000), 1e-4, jnp.float16)
    assert_values(jaxnorms.l2_norm(jaxnorms.clipped_sum(small, 1e-3)[0]), 1e-3)
    assert jaxnorms.clipped_sum(small, 1e-3, dtype=jnp.float16)[0].dtype == np.float16


def test_clipped_sum_agrees_with_optax(rng, default_promotion):
    tree = [normal(rng, (64, 50)), normal(rng, (64, 3, 4))]
    assert_close(
        jaxnorms.clipped_sum(tree, 8.0)[0], optax.per_example_global_norm_clip(tree, 8.0)[0]
    )


def test_clipped_sum_of_sparse_examples(rng):
    ids = rng.integers(-1, 6, (40, 4))
    sparse = jax.vmap(lambda i, v: SelectedRows(i, v, 6))(ids, normal(rng, (40, 4, 3)))
    bias = normal(rng, (40, 2))
    (summed, bias_sum), norms = jaxnorms.clipped_sum((sparse, bias), 3.0)
    assert (summed.shape, summed.rows.shape) == ((6, 3), (160,))
    right = jaxnorms.clipped_sum((sparse.to_dense(), bias), 3.0)
    assert_close((summed.to_dense(), bias_sum, norms), right)


@pytest.mark.parametrize("examples", [16, 128])
def test_clipped_sum_holds_no_copy_of_the_batch(examples):
    batch = [jax.ShapeDtypeStruct((examples, size), np.float32) for size in (90_000, 10_000)]
    compiled = jax.jit(jaxnorms.clipped_sum).lower(batch, 1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < examples * 100_000 * 4 / 4
