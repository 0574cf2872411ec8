"""Inputs that stand for a kind of silently wrong number, each with its right value."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import accelerator_form, assert_close, assert_values, make_mesh, normal
from jax import lax
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms import SelectedRows, optim
from jaxnorms._core import floats

pytestmark = pytest.mark.usefixtures("default_promotion")
sizes = pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
f32 = np.float32


def everywhere(fun, *args, accelerator=True):
    """The results of a jitted, an exported, an accelerator's and a partitioned program."""
    replicated = NamedSharding(make_mesh((2,)), P())
    yield jax.jit(lambda *xs: fun(*xs))(*args)
    yield jax.export.export(jax.jit(fun))(*args).call(*args)
    if accelerator:
        yield accelerator_form(fun)(*args)
    yield jax.jit(fun)(*jax.device_put(args, replicated))


@sizes
def test_range(planned_as):
    def run(x, y, z, w):
        clips = [
            jn.clip_by_norm(x, 10),
            jn.clip_by_norm(x[None], 10, 1)[0],
            jn.clip_by_global_norm(x, 10)[0],
            jn.clipped_sum(x[None], 10)[0],
            jax.vjp(lambda v: jn.clip_gradient(v, 10), x)[1](x)[0],
        ]
        jacobians = [
            jax.jacfwd(op)(y)[0] * 1e22 for op in (jn.l2_normalize, lambda v: jn.clip_by_norm(v, 1))
        ]
        means = [jn.reduce_mean(z), jn.reduce_mean(z, where=z > 0)]
        return clips, jacobians, means, jn.pairwise_squared_l2_distance(w, method="matmul")

    args = f32([3e32, 4e32]), f32([3e22, 4e22]), f32([3e38, 3e38]), f32([[2e19]])
    for found in everywhere(run, *args):
        assert_close(
            found, ([f32([6, 8])] * 5, [f32([0.128, -0.096])] * 2, [3e38] * 2, np.zeros((1, 1)))
        )


@pytest.mark.parametrize(("dtype", "size"), [(f32, 1e20), (f32, 1e-25), (np.float64, 1e-200)])
@pytest.mark.parametrize("method", ["exact", "matmul"])
def test_nearest_out_of_range(dtype, size, method, x64):
    assert jn.nearest(dtype([[size]]), dtype([[-3 * size], [2 * size]]), method=method)[0] == 1


def test_other_ends_of_the_range(x64):
    assert_values(jn.reduce_mean(np.full(300_000, 1.5e308)), 1.5e308, 1e-13)
    assert_values(jn.reduce_mean(np.tile(f32([3e38, 3e38, -3e38]), 100_000)), 1e38)
    assert_values(jax.grad(jn.l1_norm)(np.complex64([3e38 + 3e38j])), [(1 - 1j) * 0.5**0.5])


@sizes
def test_constants(planned_as):
    table = jnp.array([[0.0, 0.0], [3.0, 4.0]])

    def run(x):
        unused = jax.grad(lambda p: jnp.sum(p[0] ** 2))([x * 0, x])
        at_zero = jax.grad(lambda v: jn.l2_norm(v * 1e15))(x - 1)
        return x @ jn.l2_normalize(table).T, jn.clip_by_global_norm(unused, 1.0)[0], at_zero

    for found in everywhere(run, jnp.ones(2)):
        assert_close(found, (f32([0, 1.4]), [np.zeros(2)] * 2, np.zeros(2)))


def test_examples_that_were_summed_across_devices_are_an_error():
    def private_sum(vary):
        def local(w, x, where):
            grads = jax.vmap(jax.grad(jnp.dot), (None, 0))(vary(w), x)
            return lax.psum(jn.clipped_sum(grads, 1.0, where=where)[0], "data")

        specs = P(), P("data"), P("data")
        sharded = jax.shard_map(local, mesh=make_mesh(), in_specs=specs, out_specs=P())
        return jax.jit(sharded)(jnp.ones(1), f32([[10], [0], [0], [0.5]]), np.arange(4) > 0)

    with pytest.raises(ValueError, match=r"clipped_sum: `where` varies.*clipped_grad.*pcast"):
        private_sum(lambda w: w)
    assert private_sum(lambda w: lax.pcast(w, "data", to="varying")) == 0.5


def test_integer_examples_never_come_back():
    assert_values(jn.clipped_sum(np.int32([[300, 400], [3, 4]]), 1)[0], [1.2, 1.6])
    tree = [f32([[0], [0]]), np.array([[True], [False]]), np.arange(3), np.int32(7)]
    sums, norms = jn.clipped_sum(tree, 0.5)
    assert_close((sums[:2], norms), ([f32([0]), f32([0.5])], f32([1, 0])))
    assert sums[2] is tree[2] and sums[3] is tree[3]


def test_the_norm_and_the_sum_see_the_same_rounding():
    run = lambda x: jn.clipped_sum(x.astype(jnp.float16), 1)[0]
    for found in everywhere(run, f32([[7e4], [0.5]])):
        assert found == 0.5
    text = jax.export.export(jax.jit(run), platforms=["cuda"])(f32([[1]])).mlir_module()
    assert "optimization_barrier" in text


def test_changed_ids_give_nan_sums():
    grads = jax.vmap(jn.sparse_grad(lambda t, i: t[i].sum(), True), (None, 0))(
        jnp.ones((5, 2)), jnp.arange(3)
    )
    (rows, dense), _ = jn.clipped_sum((jax.tree.map(lambda g: 2 * g, grads), jnp.ones(3)), 1.0)
    assert np.isnan(rows.to_dense()).any() and np.isnan(dense)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dropout:
    rate: float


def test_python_numbers_count_as_they_do_under_jit():
    pair = collections.namedtuple("Pair", "a b")(3.0, 4.0)
    for tree in ([3.0, 4.0], {"a": 3.0, "b": (4j,)}, 5.0, pair, [f32(3), None, 4.0, 7]):
        assert jn.global_norm(tree) == jax.jit(jn.global_norm)(tree) == 5
    (clipped, layer), norm = jn.clip_by_global_norm([4.0, Dropout(0.5)], 2)
    assert (clipped, layer, norm) == (2, Dropout(0.5), 4)


def test_a_count_beyond_int32():
    def mean():
        mask = lax.broadcasted_iota(np.int32, (65537, 32768), 0) >= 0
        return jn.reduce_mean(jnp.ones(mask.shape), where=mask)

    # Running it takes 10 GB, as test_native.py does when asked to.
    text = jax.export.export(jax.jit(mean))().mlir_module()
    sums = [line for line in text.splitlines() if "stablehlo.reduce(" in line]
    assert sums and not any("i32>" in line for line in sums)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_row_that_is_read_many_times(dtype):
    table, ids = jnp.ones((2, 1), dtype), np.zeros(3000, int)
    loss = lambda t: jax.vmap(jn.embedding_lookup, (None, 0))(t, ids).astype(f32).sum()
    right = np.array([[3000], [0]], dtype)
    assert_close(jax.grad(loss)(table), right, 0)
    assert_close(jax.vmap(jax.grad(loss))(table[None])[0], right, 0)
    assert_close(jn.sparse_grad(loss, True)(table).to_dense(), right, 0)
    assert jax.jvp(loss, (table,), (table,))[1] == 3000


def test_a_million_equal_rows():
    def run(values):
        merged = SelectedRows(jnp.zeros(len(values), int), values, 2).merge().values[0]
        pull = jax.grad(lambda codes: jn.nearest(values, codes)[1].sum())(jnp.zeros((1, 1)))
        return merged, pull[0]

    # JAX's GPU form of a long `cumsum` does not compile for the CPU.
    for found in everywhere(run, np.full((1_000_000, 1), 0.1, f32), accelerator=False):
        assert_close(found, (f32([1e5]), f32([-2e5])), 2e-5)


def step(optimizer, params, grads):
    return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params), params)[0])


def test_apply_if_finite_inside_lazy_sees_merged_rows():
    grads = SelectedRows(np.array([1, 1]), np.float16([4e4, 4e4]), 2)
    optimizer = optim.lazy(optax.apply_if_finite(optax.sgd(0.1), 3))
    assert_values(step(optimizer, jnp.ones(2, np.float16), grads), [1, 1], 0)


def test_padding_holds_zeros():
    loss = lambda t: jnp.sqrt(jn.embedding_lookup(t, np.array([1, -1]))).sum()
    grads = jn.sparse_grad(loss, True)(jnp.ones(2))
    assert_values(
        step(optax.apply_if_finite(optim.lazy(optax.sgd(1.0)), 3), jnp.ones(2), grads), [1, 0.5]
    )


def test_optimizers_that_revisit_rows_are_errors():
    params = {"table": jnp.ones(3), "w": jnp.ones(3)}
    grads = {"table": SelectedRows(np.array([1]), np.ones(1), 3), "w": jnp.ones(3)}
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1))
    for inner in (sam, optax.contrib.schedule_free_adamw(0.1)):
        with pytest.raises(ValueError, match=r"^optim.lazy: .*every row of .*'table'.*partition"):
            step(optim.lazy(inner), params, grads)
        dense = grads | {"table": grads["table"].to_dense()}
        assert_close(step(optim.lazy(inner), params, dense), step(inner, params, dense), 0)
        parts = optax.partition({"table": optax.sgd(1.0), "w": inner}, {"table": "table", "w": "w"})
        assert_values(step(optim.lazy(parts), params, grads)["table"], [1, 0, 1])


def test_an_optimizer_that_reads_the_height_is_an_error():
    table, grads = jnp.ones(8), SelectedRows(np.array([1]), np.ones(1), 8)
    with pytest.raises(ValueError, match=r"^optim.lazy: .*computes with the height.*beforehand"):
        step(optim.lazy(optax.stateless(lambda g, p: g / len(p))), table, grads)
    assert step(optim.lazy(optax.stateless(lambda g, p: g / len(table))), table, grads)[1] == 1.125


@pytest.mark.parametrize("run", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("last", [optax.identity(), optim.stochastic_rounding(0)])
def test_a_schedule_outside_lazy_reaches_every_row(last, run):
    rate = optax.scale_by_learning_rate(optax.linear_schedule(1e-2, 0, 100))
    lazy = optim.lazy(optax.scale_by_adam())
    optimizer = optim.guard(optax.chain(lazy, rate, last), 1.0)
    table, ids = jnp.ones((50, 2), jnp.bfloat16), np.arange(1, 50)

    @run
    def train(table, state):
        grads = jn.sparse_grad(lambda table: jnp.sum(table[ids] ** 2), True)(table)
        updates, state = optimizer.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    spoiled, state = train(table, optimizer.init(table))
    assert jnp.isnan(spoiled).all()
    assert train(spoiled, state)[1].total_skipped == 1


def test_changed_ids_are_never_sealed_again():
    good = SelectedRows(np.array([1, 2]), np.ones(2), 4)
    bad, table = jax.tree.map(jnp.add, good, good), jnp.ones(4)
    lazy, guard = optim.lazy(optax.sgd(1.0)), optim.guard(optim.lazy(optax.sgd(1.0)), 1.0)
    uses = [lambda a: a, lambda a: 0 * a + good, lambda a: jn.clip_by_norm(a, 1.0).merge(3)]
    for use in [*uses, lambda a: lazy.update(a, lazy.init(table))[0]]:
        assert jnp.isnan(jax.jit(use)(bad).to_dense()).all()
        assert jnp.isnan(table + use(bad)).all()
        assert jnp.isfinite(table + jax.jit(use)(good)).all()
    assert_values(step(guard, table, bad), np.ones(4), 0)
    assert_values(jax.grad(lambda t: jnp.sum(t + jax.jit(lambda a: a)(good)))(table), np.ones(4))


def test_an_update_from_another_program_is_added_in_place(table_dtype):
    table = jax.ShapeDtypeStruct((1_000_000, 8), table_dtype)
    update = SelectedRows(np.array([1, 2]), np.ones((2, 8), table_dtype), 1_000_000)
    compiled = jax.jit(optax.apply_updates, donate_argnums=0).lower(table, update).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6


@pytest.mark.parametrize("run", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_the_norm_of_optax_refuses_a_sparse_gradient(run):
    grads = {"table": SelectedRows(np.array([7, 90, 3, 8]), np.ones(4), 100)}
    clip = lambda grads: optax.clip_by_global_norm(1.0).update(grads, ())
    for fun in (optax.tree.norm, clip, lambda grads: optax.tree.vdot(grads, grads)):
        with pytest.raises(TypeError, match=r"^SelectedRows: .*jaxnorms.global_norm"):
            run(fun)(grads)
    assert run(jn.global_norm)(grads) == 2


@dataclasses.dataclass
class Unregistered:
    held: object


TREE_OPS = {
    "global_norm": jn.global_norm,
    "leaf_norms": jn.leaf_norms,
    "clip_by_global_norm": lambda tree: jn.clip_by_global_norm(tree, 1.0),
    "clip_gradient": lambda tree: jn.clip_gradient(tree, 1.0),
}


@pytest.mark.parametrize("name", TREE_OPS)
def test_numbers_are_never_left_out_of_a_tree(name):
    op, floats = TREE_OPS[name], np.float32([30, 40])
    for integers in (np.array([30, 40]), [30, 40], {"w": jnp.array([30, 40]), "f": abs}):
        with pytest.raises(TypeError, match=f"^{name}: .*all integers.*astype"):
            op(integers)
    hidden = [floats, [30.0, 40.0], 30.0, Unregistered({"w": jnp.asarray(floats)})]
    for leaf in [*map(Unregistered, hidden), pd.Series(floats), pd.DataFrame({"w": floats}), {3.0}]:
        for tree in (leaf, {"a": floats, "b": leaf}):
            with pytest.raises(TypeError, match=f"^{name}: the leaf `tree.*holds floats"):
                op(tree)
    key, slope = jax.random.key(0), functools.partial(jax.nn.leaky_relu, negative_slope=0.1)
    others = [7, np.arange(3), key, jax.nn.relu, slope, "name", Unregistered("name"), jnp.float32]
    op([jnp.asarray(pd.Series(floats)), *others])
    assert jn.global_norm([np.array([30, 40]).astype(float), *others]) == 50


def test_a_part_of_a_tree_may_hold_only_counters():
    tree, bounds = {"step": np.array([3]), "w": np.float32([[6, 8]])}, {"step": 1.0, "w": 5.0}
    assert_close(jn.clip_by_global_norm(tree, bounds)[0], [np.array([3]), np.array([[3, 4]])], 1e-6)
    with pytest.raises(TypeError, match=r"^clipped_sum: the leaf `tree\[1\]`"):
        jn.clipped_sum([tree["w"], Unregistered(tree["w"])], 1.0)


def test_integers_are_not_narrowed_to_meet_floats():
    zero, points = jnp.zeros(1, jnp.bfloat16), np.int16([[257], [256]])
    assert_close(
        jn.k_nearest(zero, points, 2, metric="l1", dtype=f32),
        [np.array([1, 0]), np.array([256, 257])],
        0,
    )
    assert_values(jn.pairwise_distance(points, zero[None], dtype=f32), [[257], [256]], 0)
    assert_values(jn.l2_distance(points, zero + 256), [1, 0], 0)
    assert jn.squared_l2_distance(points, zero).dtype == jnp.bfloat16
    with jax.enable_x64(True):
        odd = np.int32([2**24 + 1, 2**24])
        assert jn.l1_norm(odd[:1], dtype=np.float64) == 2**24 + 1
        assert jn.squared_l2_distance(odd[:1], odd[1:], dtype=np.float64) == 1
        assert_values(jn.layer_norm(odd, eps=0, dtype=np.float64), [1, -1])


@pytest.mark.parametrize("height", [8, 9_000_000])
def test_a_lookup_of_a_million_equal_ids_does_not_drift(height):
    loss = lambda table, ids: (0.1 * jn.embedding_lookup(table, ids)).sum()
    for found in everywhere(jax.grad(loss), np.zeros(height, f32), np.full(10**6, 7, np.int32)):
        np.testing.assert_allclose(found[7], 1e5, rtol=1e-4)


def test_a_k_far_beyond_the_points_is_refused():
    points = np.ones((6, 2), f32)
    with pytest.raises(ValueError, match=r"^k_nearest: `k` is 2147483647.*min\(k, len\(points"):
        jn.k_nearest(points, points, 2**31 - 1)
    assert jn.k_nearest(points, points, min(2**31 - 1, len(points)))[0].shape == (6, 6)


def test_lazy_names_what_it_cannot_wrap():
    table, grads = jnp.ones((3, 2)), SelectedRows(np.array([1]), np.ones((1, 2)), 3)
    with pytest.raises(ValueError, match=r"optim.lazy: .*joined or reshaped the sparse table"):
        step(optim.lazy(optax.flatten(optax.adam(0.1))), table, grads)
    with pytest.raises(ValueError, match=r"optim.lazy: .*mixes rows"):
        step(optim.lazy(optax.flatten(optax.sgd(0.1))), table, grads)
    with pytest.raises(ValueError, match=r"optim.lazy: lookahead"):
        step(
            optim.lazy(optax.lookahead(optax.sgd(0.1), 2, 0.5)),
            optax.LookaheadParams.init_synced(table),
            grads,
        )
    with pytest.raises(TypeError, match=r"optim.lazy: .*BCOO.*todense"):
        optim.lazy(optax.sgd(0.1)).update([sparse.BCOO.fromdense(table)], ())


def test_a_table_split_by_rows():
    def local(table, ids):
        grads = jn.sparse_grad(lambda t: 3 * jn.embedding_lookup(t, ids).sum(), True)(table)
        return table - jn.clip_by_global_norm(grads, 1.0, axis_name="data")[0]

    sharded = jax.shard_map(local, mesh=make_mesh((2,)), in_specs=P("data"), out_specs=P("data"))
    moved = jax.jit(sharded)(jnp.zeros(4), np.array([0, 0, 1, -1]))
    assert_values(moved, np.array([-2, 0, 0, -1]) / 5**0.5)


@pytest.mark.parametrize("kind", ["BCOO", "batched", "BCSR"])
def test_repeated_indices_of_jax_sparse_arrays_are_summed(kind):
    data, indices = jnp.array([3.0, 9.0, 4.0, 5.0]), jnp.array([[0, 1], [0, 0], [0, 1], [1, 2]])
    leaf = {
        "BCOO": lambda: sparse.BCOO((data, indices), shape=(1, 2)),
        "batched": lambda: sparse.BCOO((data[None], indices[None, :, 1:]), shape=(1, 2)),
        "BCSR": lambda: sparse.BCSR((data[:3], indices[:3, 1], jnp.array([0, 3])), shape=(1, 2)),
    }[kind]()
    (clipped,), norm = jax.jit(jn.clip_by_global_norm)([leaf], 1.0)
    assert_close((norm, clipped.todense()), (130**0.5, f32([[9, 7]]) / 130**0.5))
    np.testing.assert_array_equal(clipped.indices, leaf.indices)
    assert_values(jn.clipped_sum([leaf], 1.0)[0][0], f32([9, 7]) / 130**0.5)


def test_a_point_that_the_loss_leaves_out():
    x, codes = f32([[np.nan], [np.inf], [3]]), f32([[0], [2]])
    loss = lambda x, c: jnp.where(jnp.isfinite(x[:, 0]), jn.nearest(x, c)[1], 0).sum()
    assert_close(jax.grad(loss, (0, 1))(x, codes), (f32([[0], [0], [2]]), f32([[0], [-2]])))


def test_the_squared_ops_have_the_true_hessian_at_zero():
    assert_values(jax.hessian(jn.squared_l2_norm)(jnp.zeros(2)), 2 * np.eye(2))


@pytest.mark.parametrize(
    "name", ["l1_norm", "l2_norm", "squared_l2_norm", "reduce_mean", "global_norm"]
)
def test_scalars_as_residuals(name):
    assert jax.grad(getattr(jn, name))(3.0) == (6 if name == "squared_l2_norm" else 1)


def test_python_scalars_as_second_operands():
    def loss(x):
        return (
            jn.squared_l2_distance(x[0], 1.0)
            + jn.l2_distance(2.0, x[1])
            + jn.clip_by_norm(5.0, x[2])
        )

    assert_values(jax.grad(jax.jit(loss))(jnp.full(3, 3.0)), [4, 1, 1])


def test_clip_gradient_under_a_vmap_over_bounds():
    clips = jax.jit(jax.vmap(jn.clip_gradient, (None, 0)))
    loss = lambda x: (clips(x, f32([5, 1])) * f32([[6, 8], [0, 3]])).sum()
    assert_values(jax.grad(loss)(jnp.ones(2)), [3, 5])


def test_a_mean_is_linear(rng):
    b = normal(rng, 5)
    for where in (None, np.arange(5) > 1):
        operator = lambda v, where=where: 2 * v - jn.reduce_mean(v, where=where)
        assert_close(operator(jax.scipy.sparse.linalg.gmres(operator, b)[0]), b, 1e-5)
    (spread,) = jax.linear_transpose(jn.reduce_mean, b)(f32(5))
    assert_values(spread, np.ones(5))
    (spread,) = jax.linear_transpose(jax.vmap(jn.reduce_mean), b[None])(f32([5]))
    assert_values(spread, np.ones((1, 5)))


def test_the_twin_of_clip_gradient_clips_only_cotangents():
    x, g = jnp.ones((2, 2)), f32([[6, 8], [0, 1]])
    rows = jax.vmap(lambda v: jn.clip_gradient(v, 5.0))
    assert_close(jax.jvp(rows, (x,), (g,)), (x, g), 0)
    assert_values(jax.vjp(rows, x)[1](g)[0], [[3, 4], [0, 1]])
    assert_values(
        jax.vmap(lambda c: jax.vjp(lambda v: jn.clip_gradient(v, 5.0), x[0])[1](c)[0])(g),
        [[3, 4], [0, 1]],
    )


@pytest.mark.parametrize("dtype", [f32, jnp.bfloat16])
def test_a_table_and_its_ids_split_along_one_axis(dtype, rng):
    table, ids = normal(rng, (3, 4), dtype), np.array([2, 0, 2, 1])
    loss = lambda t, i: jn.embedding_lookup(t, i).sum()
    with jax.set_mesh(make_mesh(kind=AxisType.Explicit)):
        args = jax.device_put(table, P(None, "data")), jax.device_put(ids, P("data"))
        found = jax.jit(jn.embedding_lookup)(*args), jax.jit(jax.grad(loss))(*args)
    assert_close(found, (table[ids], np.repeat([[1], [1], [2]], 4, 1)), 0)


def test_a_penalty_on_a_sparse_table_blames_the_users_line():
    with pytest.raises(ValueError, match=r"test_cases.py:\d+.*optax.add_decayed_weights"):
        jn.sparse_grad(lambda t: t[0] + jn.squared_l2_norm(t), True)(jnp.ones(2))
    advised = optim.lazy(optax.chain(optax.add_decayed_weights(2.0), optax.sgd(0.1)))
    grads = jn.sparse_grad(lambda t: t[0], True)(jnp.ones(2))
    assert_values(step(advised, jnp.ones(2), grads), [0.7, 1])


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_upgrade_flags(flag):
    def loss(t):
        rows = jax.checkpoint(lambda t: jnp.sin(t[np.array([1, 1])]))(t)
        if flag == "jax_scan3":  # JAX cannot differentiate such a scan yet
            return rows.sum() + t[0] + t[2]
        return lax.scan(lambda c, i: (c + t[i], None), rows.sum(), jnp.array([0, 2]))[0]

    rectify = optax.stateless(lambda g, _: jax.checkpoint(jax.nn.relu)(g))
    if flag not in jax.config.values:
        pytest.skip("a flag of a newer JAX")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        moved = step(optim.lazy(rectify), jnp.zeros(4), jn.sparse_grad(loss, True)(jnp.zeros(4)))
    finally:
        jax.config.update(flag, before)
    assert_values(moved, [1, 2, 1, 0])


@pytest.mark.parametrize("place", [jax.jit, accelerator_form], ids=["jit", "accelerator"])
@pytest.mark.parametrize("length", [41, 47, 797, 200_003])
def test_the_mean_of_ones_is_one(length, place):
    def means(errors):
        right = errors == 0
        masked = jn.reduce_mean(right, where=errors < 1)
        return jn.reduce_mean(right), masked, jn.reduce_mean(right, weights=errors + 1)

    assert np.array(place(means)(np.zeros(length, np.float32))).tolist() == [1, 1, 1]


def test_a_quotient_that_fits_is_exact(rng):
    right, counts = np.float32(rng.integers(-4000, 4000, 9999) / 8), np.float32([3, 41, 797, 4001])
    for count in counts:
        found = jax.jit(lambda total, count=count: floats.quotient(total, jnp.asarray(count)))
        np.testing.assert_array_equal(found(right * count), right)
