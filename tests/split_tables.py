"""A training step on a table that is split by rows, in each of the ways to write one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorms as jn
from jaxnorms import optim

HEIGHT, WIDTH, BAGS, SLOTS = 65_536, 48, 64, 8
KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit, "shard_map": AxisType.Explicit}


def loss(sums):
    return jnp.sin(sums.astype(np.float32)).sum()


def make_step(kind, inner, mesh=None, max_rows=500, rounding=False):
    """Returns the optimizer, and a step of the table and state."""
    local, count = kind == "shard_map", mesh.size if mesh else 1
    lazy = optim.lazy(inner, shards=count if kind == "auto" else None)
    if rounding:
        lazy = optax.chain(lazy, optim.stochastic_rounding(0))
    optimizer = optim.guard(lazy, 1.0, axis_name="data" if local else None)

    def of_table(table, ids):
        if not local:
            return loss(jn.embedding_bag(table, ids))
        ids = lax.all_gather(ids, "data", tiled=True) - lax.axis_index("data") * len(table)
        sums = lax.psum_scatter(jn.embedding_bag(table, ids), "data", tiled=True)
        return lax.psum(loss(sums), "data")

    def step(carry, ids):
        grads = jn.sparse_grad(of_table, True, max_rows=max_rows)(carry[0], ids)
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def sharded(carry, ids):
        specs = jax.tree.map(spec, carry)
        return jax.shard_map(step, in_specs=(specs, P("data")), out_specs=specs)(carry, ids)

    return optimizer, jax.jit(sharded if local else step, donate_argnums=0)


def spec(x):
    return P("data") if np.shape(x)[:1] in [(HEIGHT,), (BAGS,)] or np.ndim(x) == 2 else P()


def placed(mesh, tree):
    def put(x):
        sharding = NamedSharding(mesh, spec(x))
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(put if mesh else jnp.array, tree)


def train(kind=None, inner=None, devices=None, dtype=np.float32):
    """Three steps: of ids from all over, of ids that one device owns, and of too many ids.

    Returns the table and state, and the compiled step.
    """
    mesh = kind and jax.make_mesh((len(devices),), ("data",), (KINDS[kind],), devices=devices)
    optimizer, step = make_step(kind, inner or optax.adamw(0.1), mesh, rounding=dtype != np.float32)
    rng = np.random.default_rng(0)
    table, draw = (
        np.float32(rng.random((HEIGHT, WIDTH))).astype(dtype),
        functools.partial(rng.integers, size=(BAGS, SLOTS)),
    )
    batches = [draw(-HEIGHT // 4, HEIGHT), draw(-9, 300), np.arange(512).reshape(BAGS, SLOTS)]
    carry, batches = placed(mesh, ((table, optimizer.init(table)), list(map(np.int32, batches))))
    with jax.set_mesh(mesh):
        compiled = step.lower(carry, batches[0]).compile()
        for ids in batches:
            carry = step(carry, ids)
    return carry, compiled
