"""Tables that are split by rows, with batches that are split too."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from split_tables import BAGS, HEIGHT, KINDS, WIDTH, train

import jaxnorms as jn
from jaxnorms import optim

pytestmark = pytest.mark.usefixtures("default_promotion")
INNERS = {"sgd": optax.sgd(0.1), "adamw": optax.adamw(0.1), "rowwise": optim.rowwise_adagrad(0.1)}


def collectives(compiled):
    """The shape of each array of floats that crosses the mesh."""
    results = re.findall(
        r" = (.*?) (?:all-|reduce-scatter|collective-)[\w-]*\(", compiled.as_text()
    )
    shapes = re.findall(r"f\d+\[([\d,]*)\]", " ".join(results))
    return [tuple(map(int, re.findall(r"\d+", shape))) for shape in shapes]


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_one_devices_and_the_state_stays_put(kind, inner):
    found, compiled = train(kind, INNERS[inner], jax.devices("cpu"))
    assert found[1].total_skipped == 1
    assert_close(jax.tree.map(np.float32, found), train(inner=INNERS[inner])[0], 1e-4)
    assert all(x.sharding.spec[0] == "data" for x in jax.tree.leaves(found) if x.size >= HEIGHT)
    assert compiled.memory_analysis().temp_size_in_bytes < HEIGHT * WIDTH / 2
    # Beside what has a row for each bag, only the updates travel.
    large = [s for s in collectives(compiled) if math.prod(s) > 3 and BAGS not in s and 16 not in s]
    assert len(large) <= (kind != "shard_map"), large
    assert all(math.prod(shape) <= 500 * WIDTH for shape in large)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("op", [jn.embedding_lookup, jn.embedding_bag])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(("x", "y")), P("y", "x")], ids=str)
def test_out_sharding_and_dense_gradients(op, spec, kind, rng):
    table, ids = np.float32(rng.random((8, 4))), rng.integers(-1, 8, (4, 2))
    both = lambda op: jax.jit(lambda t, i: (op(t, i), jax.grad(lambda t: op(t, i).var())(t)))
    right = both(op)(table, ids)
    with jax.set_mesh(make_mesh((2, 2), ("x", "y"), kind)):
        args = jax.device_put(table, spec), jax.device_put(ids, P("x"))
        found = both(lambda *args: op(*args, out_sharding=P("y")))(*args)
        sparse = jax.jit(jn.sparse_grad(lambda t, i: op(t, i).var(), True, max_rows=8))(*args)
        assert_close([*found, sparse.to_dense()], [*right, right[1]], 1e-5)
    assert found[0].sharding.spec[0] == "y"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("bags, length, width", [(0, 3, 4), (8, 0, 4), (8, 3, 0)])
def test_empty_bags_on_a_mesh(bags, length, width, kind):
    table, ids = np.ones((64, width), np.float32), np.ones((bags, length), np.int32)
    grad = jax.jit(jn.sparse_grad(lambda t, i: jn.embedding_bag(t, i).sum(), True, max_rows=8))
    with jax.set_mesh(make_mesh(kind=kind)):
        found = grad(jax.device_put(table, P()), jax.device_put(ids, P("data")))
        assert_close(found.to_dense(), np.zeros(table.shape))
    assert set(found.rows.tolist()) & set(range(64)) == set(ids.ravel().tolist())


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_an_eager_step_on_shards_compiles_once(kind, caplog, rng):
    table = np.float32(rng.random((16, 3)))
    grad = jn.SelectedRows(np.array([9, 2, 9, -1, 15]), np.float32(rng.random((5, 3))), 16)

    def steps(optimizer, table, state, count):
        for _ in range(count):
            updates, state = optimizer.update(grad, state, table)
            table = optax.apply_updates(table, updates)
        return table, state

    whole, sharded = (optim.lazy(optax.adamw(0.1), shards=n) for n in (None, 4))
    right = jax.device_get(steps(whole, table, whole.init(table), 4))
    with jax.set_mesh(kind and make_mesh(kind=kind)):
        table = jax.device_put(table, kind and P("data"))
        found = steps(sharded, table, sharded.init(table), 2)
        with jax.log_compiles():
            found = steps(sharded, *found, 2)
    assert "Compiling" not in caplog.text
    assert_close(jax.tree.map(np.float32, found), right)


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_on_split_tables(kind):
    """A step moves a weight by a small part of its last place, so only rounding changes any."""
    options = {"inner": optax.sgd(0.01), "dtype": jnp.bfloat16}
    (found, _), compiled = train(kind, devices=jax.devices("cpu"), **options)
    exact, start = (train(inner=optax.sgd(rate))[0][0] for rate in (0.01, 0.0))
    rounded = np.float32(np.asarray(start).astype(jnp.bfloat16))
    change, right = np.float32(found) - rounded, np.asarray(exact - start)
    assert not change[np.all(right == 0, 1)].any()
    assert abs(np.vdot(change, right) / np.vdot(right, right) - 1) < 0.1
    assert all(math.prod(shape) <= 500 * WIDTH for shape in collectives(compiled))
