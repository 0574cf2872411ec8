"""A whole training step on an embedding table: sparse, against dense and against one by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import Row, check, normal, race, stepping, temporary_bytes

import jaxnorms
import jaxnorms.optim

WIDTH, BATCH = 64, 4096


def _loss(table: Any, ids: Any, targets: Any) -> Any:
    return jnp.mean(jnp.sum((table[ids] - targets) ** 2, 1))


def _step(grad: Any, optimizer: Any, state: Any, *batch: Any) -> Any:
    updates, inner = optimizer.update(grad(state[0], *batch), state[1], state[0])
    return optax.apply_updates(state[0], updates), inner


def _by_hand(inner: Any, state: Any, ids: Any, targets: Any) -> Any:
    """Gathers the rows, merges those that repeat, and scatters what the optimizer makes of them."""
    table, slots = state
    rows, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=len(table))
    take = lambda x: x.at[rows].get(mode="clip") if x.ndim else x
    put = lambda x, new: x.at[rows].set(new, mode="drop") if x.ndim else new
    grads = jax.grad(_loss)(take(table), places, targets)
    grads *= jnp.minimum(1, 1 / jnp.linalg.norm(grads))
    updates, new = inner.update(grads, jax.tree.map(take, slots[1]))
    return table.at[rows].add(updates, mode="drop"), (slots[0], jax.tree.map(put, slots[1], new))


def sparse_step() -> Iterator[Row]:
    """Gradient, global clip and update for 4096 Zipf ids and 64 float32 features, with donation."""
    for name, inner in {"SGD": optax.sgd(0.1), "Adam": optax.adam(1e-2)}.items():
        lazy = optax.chain(jaxnorms.optim.clip_by_global_norm(1.0), jaxnorms.optim.lazy(inner))
        dense = optax.chain(optax.clip_by_global_norm(1.0), inner)
        steps = {
            "sparse": functools.partial(_step, jaxnorms.sparse_grad(_loss, True), lazy),
            "dense": functools.partial(_step, jax.grad(_loss), dense),
            "by hand": functools.partial(_by_hand, inner),
        }
        for height in (1_000_000, 10_000, 3000):
            rng = np.random.default_rng(0)
            ids = rng.permutation(height)[(rng.zipf(1.1, BATCH) - 1) % height]
            table, batch = (
                normal((height, WIDTH)),
                (jnp.asarray(ids), normal((BATCH, WIDTH), seed=1)),
            )
            state = table, dense.init(table)
            # On the first step, lazy and dense Adam agree too.
            moved = [jax.jit(step)(state, *batch)[0] - table for step in steps.values()]
            check(moved[::2], [moved[1]] * 2, np.float32)
            times = race({key: stepping(step, state, *batch) for key, step in steps.items()})
            yield {
                "optimizer": name,
                "height": height,
                "sparse ms": times["sparse"] * 1e3,
                "over dense": times["dense"] / times["sparse"],
                "ratio": times["by hand"] / times["sparse"],
                "temporaries MB": temporary_bytes(steps["sparse"], state, *batch, donate_argnums=0)
                / 1e6,
            }
