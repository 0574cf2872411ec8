"""A whole training step on an embedding table: sparse, against `jax.grad` and optax."""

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


def sparse_step() -> Iterator[Row]:
    """Gradient, global clip and update for 4096 Zipf ids and 64 float32 features, with donation."""
    for name, inner in {"SGD": optax.sgd(0.1), "Adam": optax.adam(1e-2)}.items():
        lazy = optax.chain(jaxnorms.optim.clip_by_global_norm(1.0), jaxnorms.optim.lazy(inner))
        dense = optax.chain(optax.clip_by_global_norm(1.0), inner)
        steps = {
            "sparse": functools.partial(_step, jaxnorms.sparse_grad(_loss, True), lazy),
            "dense": functools.partial(_step, jax.grad(_loss), dense),
        }
        for height in (1_000_000, 100_000, 10_000, 3000, 1000):
            rng = np.random.default_rng(0)
            ids = rng.permutation(height)[(rng.zipf(1.1, BATCH) - 1) % height]
            table, batch = (
                normal((height, WIDTH)),
                (jnp.asarray(ids), normal((BATCH, WIDTH), seed=1)),
            )
            state = table, dense.init(table)
            # On the first step, lazy and dense Adam agree too.
            moved = [jax.jit(step)(state, *batch)[0] - table for step in steps.values()]
            check(*moved, np.float32)
            times = race({key: stepping(step, state, *batch) for key, step in steps.items()})
            yield {
                "optimizer": name,
                "height": height,
                "sparse ms": times["sparse"] * 1e3,
                "dense ms": times["dense"] * 1e3,
                "ratio": times["dense"] / times["sparse"],
                "temporaries MB": temporary_bytes(steps["sparse"], state, *batch, donate_argnums=0)
                / 1e6,
            }
