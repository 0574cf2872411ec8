"""The dense gradients of lookups and bags, as a GPU or TPU takes them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import on_a_gpu
from helpers import assert_close, make_mesh, normal, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms._core import kernel
from jaxnorms._rows import row_sums

OPS = pytest.mark.parametrize("op", [jn.embedding_lookup, jn.embedding_bag])


@pytest.fixture
def routes(monkeypatch):
    """Plans as for a GPU, with small chunks, and lists the routes that the gradients take."""
    planned, taken = kernel.route_of, []

    def route_of(own, call):
        route = planned(own, on_a_gpu(call))
        taken.extend([route.name] * own.name.endswith("_backward"))
        return route

    monkeypatch.setattr(kernel, "route_of", route_of)
    monkeypatch.setattr(row_sums, "CHUNK_VALUES", 2100)
    return taken


def gradient(op):
    return lambda table, ids, dout: jax.vjp(lambda table: op(table, ids), table)[1](dout)[0]


def case(op, rng, height, row, dtype, shape=(300, 8)):
    """Half of the ids are one row's, and some are padding, whose gradient is NaN in a lookup."""
    ids = np.where(rng.random(shape) < 0.5, height // 2, rng.integers(-2, height + 2, shape))
    real = (ids >= 0) & (ids < height)
    dout = normal(rng, (shape if op is jn.embedding_lookup else shape[:1]) + row, dtype)
    if op is jn.embedding_lookup:
        dout[~real] = np.nan
    terms = wide(dout).reshape(shape[0], -1, *row) * np.ones(shape + row)
    right = np.zeros((height, *row), terms.dtype)
    np.add.at(right, ids[real], terms[real])
    return (np.zeros(right.shape, dtype), ids, dout), right


@pytest.mark.parametrize(
    ("op", "dtype", "height", "row", "route"),
    [
        (jn.embedding_bag, np.float32, 5000, (3,), "in_blocks"),
        (jn.embedding_bag, np.complex64, 5, (2, 3), "in_blocks"),
        (jn.embedding_bag, jnp.bfloat16, 5000, (3,), "in_chunks"),
        (jn.embedding_bag, np.float16, 5000, (), "in_chunks"),
        (jn.embedding_lookup, jnp.bfloat16, 5, (3,), "in_blocks"),
        (jn.embedding_lookup, jnp.bfloat16, 900, (3,), "in_chunks"),
        (jn.embedding_lookup, np.float16, 9, (50, 50), "in_chunks"),
    ],
)
def test_against_numpy(op, dtype, height, row, route, routes, rng):
    args, right = case(op, rng, height, row, dtype, (30, 8) if len(row) == 2 else (300, 8))
    assert_close(jax.jit(gradient(op))(*args), right)
    tables, *others = (np.stack([x, x]) for x in args)
    others[1][1] *= -1
    assert_close(jax.jit(jax.vmap(gradient(op)))(tables, *others), np.stack([right, -right]))
    assert set(routes) == {route}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_million_terms_of_one_row_do_not_drift(dtype, routes, monkeypatch):
    monkeypatch.setattr(row_sums, "CHUNK_VALUES", 400_000)
    ids, weights = np.full((2000, 500), 7, np.int32), np.full((2000, 500), 0.1, np.float32)
    loss = lambda table, ids, weights: jn.embedding_bag(table, ids, weights).sum()
    found = jax.jit(jax.grad(loss))(np.zeros(9_000_000, dtype), ids, weights)
    np.testing.assert_allclose(wide(found[7]), wide(dtype(1e5)), rtol=2e-5)
    assert np.count_nonzero(found) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(("spec", "height"), [(P(), 8), (P("data"), 8000), (P(None, "data"), 8000)])
@OPS
def test_on_a_mesh(op, spec, height, kind, routes, rng):
    (table, *others), right = case(op, rng, height, (4,), jnp.bfloat16)
    with jax.set_mesh(make_mesh(kind=kind)):
        args = jax.device_put(table, spec), *jax.device_put(others, P("data"))
        assert_close(jax.jit(gradient(op))(*args), right)
    # For a small table, each device takes its own ids, and that call is the last to be planned.
    # Otherwise all take the same sums.
    assert routes[-1] == "in_blocks" if height == 8 else set(routes) == {"in_chunks"}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@OPS
def test_no_float64_and_no_widened_table(op, dtype, platform):
    table, ids = (
        jax.ShapeDtypeStruct(*x) for x in [((3_000_000, 96), dtype), ((30_000, 50), "i4")]
    )
    exported = jax.export.export(jax.jit(gradient(op)), platforms=[platform])
    text = exported(table, ids, jax.eval_shape(op, table, ids)).mlir_module()
    assert "f64" not in text
    assert set(re.findall(r"<3000000x96x(\w+)>", text)) == {
        "f32" if dtype == np.float32 else "bf16"
    }


def test_a_symbolic_number_of_bags(routes, rng):
    (table, ids, dout), right = case(jn.embedding_bag, rng, 50, (3,), np.float32)
    specs = jax.export.symbolic_args_specs((table, ids, dout), ("h, _", "n, _", "n, _"))
    exported = jax.export.export(jax.jit(gradient(jn.embedding_bag)))(*specs)
    assert_close(exported.call(table, ids, dout), right)
    assert routes == ["in_blocks_by_slot"]


@pytest.mark.usefixtures("native_only")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_native_gradient_of_bags_holds_no_wide_table(dtype, rng):
    table, ids = jnp.zeros((20_000, 24), dtype), rng.integers(-1, 50, (300, 4), np.int32)
    dout = rng.standard_normal((300, 24)).astype(dtype)
    gradient = jax.jit(lambda table: jax.vjp(lambda t: jn.embedding_bag(t, ids), table)[1](dout)[0])
    assert gradient.lower(table).compile().memory_analysis().temp_size_in_bytes < table.nbytes / 4
    right = np.zeros(table.shape)
    np.add.at(right, ids, (ids >= 0)[..., None] * dout.astype(float)[:, None])
    np.testing.assert_allclose(np.asarray(gradient(table), float), right, rtol=2**-8, atol=1e-5)
