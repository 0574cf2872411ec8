"""Every row of the migration guide, beside the library that it names or its recorded results."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from helpers import assert_close, make_mesh
from jax.sharding import PartitionSpec as P
from manual import RECORDED, inputs, layer_rows, migration_rows
from test_paddle import recording

import jaxnorms
from jaxnorms import optim

pytestmark = pytest.mark.usefixtures("default_promotion")


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[row.label for row in rows])


@pytest.fixture
def names():
    arrays = {k: jnp.asarray(v) if isinstance(v, np.ndarray) else v for k, v in inputs().items()}
    modules = {"jax": jax, "jnp": jnp, "lax": jax.lax, "optax": optax, "linen": linen, "eqx": eqx}
    return vars(jaxnorms) | modules | arrays | {"optim": optim}


def recorded(key):
    with np.load(RECORDED) as file:
        found = [file[name] for name in file.files if name.rpartition(" ")[0] == key]
    assert found, "Run tests/record_pytorch.py, to record this row."
    return found


def test_no_row_is_left_out():
    owners = "Flax", "Equinox", "PyTorch", "transformers"
    assert layer_rows(*owners) == migration_rows("Normalisation layers")


@each(migration_rows("From jax.numpy"))
def test_from_jax_numpy(row, names):
    x, y = names["x"], names["y"]
    names |= {"mask": y > -1, "weights": abs(y), "row_weights": abs(y[:, 0]), "tree": [x, y[0]]}
    names["distances"] = ((x[:, None] - y) ** 2).sum(-1)
    theirs, ours = (eval(code, names) for code in (row.theirs, row.ours))
    assert_close(*jax.tree.map(lambda v: v.astype(np.float32), (ours, theirs)))


def trained(optimizer, params, gradients):
    state = optimizer.init(params)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


@each(migration_rows("From optax"))
def test_from_optax(row, names):
    x, y = names["x"], names["y"]
    names |= {"tree": [x, y[0]], "grads": [x, y], "params": [y[0]], "inner": optax.adam(0.1)}
    names["loss"] = lambda params, x: jnp.sin(params[0] @ x)
    theirs, ours = (eval(code, names) for code in (row.theirs, row.ours))
    if not hasattr(ours, "update"):
        return assert_close(ours, theirs)
    gradients = [y, x, x * np.nan, x * y] if "guard" in row.ours else [y, x, x * y]
    right = trained(theirs, x, gradients)
    if "lazy" in row.ours:  # Every row is hit, so none stands still.
        gradients = [jaxnorms.SelectedRows(np.arange(len(x)), g, len(x)) for g in gradients]
    run = lambda params, gradients: trained(ours, params, gradients)
    if "shard_map" in row.label:
        run = jax.shard_map(run, mesh=make_mesh(), in_specs=P("data"), out_specs=P("data"))
    assert_close(jax.jit(run)(x, gradients), right)


@each(layer_rows("Flax", "Equinox"))
def test_layers_of_flax_and_equinox(row, names):
    layer, x, scale, bias = eval(row.theirs, names), *map(names.get, ("small", "weight", "bias"))
    if isinstance(layer, linen.Module):
        right = layer.apply({"params": {"scale": scale, "bias": bias}}, x)
    else:
        x, layer = x[0], jax.tree.map(lambda start: start + scale, layer)
        right = layer(x)
    assert_close(eval(row.ours, names | {"x": x, "scale": scale, "layer": layer}), right)


@each(layer_rows("Equinox"))
def test_layers_of_equinox_keep_bfloat16(row, names):
    x = names["x"][0].astype(jnp.bfloat16)
    layer = jax.tree.map(lambda start: start + names["weight"], eval(row.theirs, names))
    found, right = eval(row.ours, names | {"x": x, "layer": layer}), layer(x)
    assert found.dtype == right.dtype
    assert_close(found, right)


@each(layer_rows("PyTorch", "transformers"))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layers_of_pytorch(row, dtype, names):
    names |= {key: names[key].astype(dtype) for key in ("small", "weight", "bias")}
    found = eval(row.ours, names | {"x": names["small"]})
    assert_close(found, recorded(f"{row.theirs} {dtype}"))


@each(migration_rows("From PyTorch"))
def test_from_pytorch(row, names):
    x, table = names["x"], names["table"]
    fun = lambda x, table: eval(row.ours, names | {"x": x, "table": table, "grads": [x, table]})
    found = fun(x, table)
    if hasattr(found, "update"):
        optimizer, state = found, found.init(table)
        for ids in names["ids"]:
            gradient = jaxnorms.sparse_grad(lambda t, ids: jnp.sin(t[ids]).sum(), True)(table, ids)
            updates, state = optimizer.update(gradient, state, table)
            found = table = optax.apply_updates(table, updates)
    elif isinstance(found, jax.Array):
        found = found, jax.grad(lambda *xs: jnp.sin(fun(*xs)).sum(), (0, 1))(x, table)
    # PyTorch adds up to 1e-6 to some differences and norms.
    assert_close(found, recorded(row.theirs), 1e-5)


def test_a_negative_padding_index_counts_from_the_end(names):
    (row,) = (row for row in migration_rows("From PyTorch") if "padding_idx" in row.theirs)
    found = eval(row.ours, names | {"i": names["i"] - len(names["table"])})
    assert_close(found, recorded(row.theirs)[0], 1e-5)


# For each of our calls, a recording, and the names of its results there.
PADDLE = {
    "paddle.l1_norm": ("l1_norm.vector", ["out"]),
    "paddle.squared_l2_distance": ("squared_l2_distance.matrix", ["sub_result", "out"]),
    "paddle.reduce_mean": ("reduce_mean.unsorted_negative_keep", ["out"]),
    "paddle.reduce_mean_grad": ("reduce_mean.i32", ["dx"]),
    "paddle.clip_by_norm": ("clip_by_norm.vector", ["out"]),
    "optim.clip_by_global_norm": ("clip_by_global_norm.need_clip", ["out0", "out1", "out2"]),
}


@each(migration_rows("From Paddle"))
def test_from_paddle(row, names):
    name, results = PADDLE[row.ours.partition("(")[0]]
    attrs, arrays = recording(name)
    names |= attrs | arrays | {"input": arrays.get("x"), "c": attrs.get("clip_norm")}
    found = eval(row.ours, names)
    if hasattr(found, "update"):
        clip, grads = optax.masked(found, attrs["need_clip"]), [arrays[f"g{i}"] for i in range(3)]
        found, _ = clip.update(grads, clip.init(grads))
    assert_close(found, [arrays[key] for key in results], 3e-6)
