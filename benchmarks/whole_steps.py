"""Whole training steps, each written once with jaxnorms and once in plain JAX and optax.

Both sides compute the same numbers, donate their state, and skip a step that is not finite.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import embeddings
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from formulas import plain_bag, plain_layer_norm, plain_rms_norm
from timing import Row, check_relative, normal, race, stepping, temporary_bytes
from training import skipping_by_where
from trees import update

import jaxnorms
import jaxnorms.optim


class Step(NamedTuple):
    """`run` maps the parameters with the optimizer's state, and a batch, to the next such pair."""

    run: Callable[..., Any]
    optimizer: Any


def _dense_steps(ours: Any, plain: Any, inner: Any) -> dict[str, Step]:
    """From each side's loss of a whole batch."""

    def step(loss: Any, optimizer: Any) -> Step:
        run = lambda state, *batch: update(optimizer, state, jax.grad(loss)(state[0], *batch))
        return Step(run, optimizer)

    return {
        "ours": step(ours, jaxnorms.optim.guard(inner, 1.0)),
        "plain": step(plain, skipping_by_where(inner, 1.0)),
    }


def _over_batch(loss: Any, mean: Any) -> Any:
    return lambda params, *batch: mean(jax.vmap(functools.partial(loss, params))(*batch))


def transformer() -> tuple[Any, Any, dict[str, Step]]:
    """Layer norms, a clip and AdamW, on 8 sequences of 64 tokens."""
    params, batch, ours = models.transformer(batch=8, norm=jaxnorms.layer_norm)
    plain = models.transformer(batch=8, norm=plain_layer_norm)[2]
    losses = _over_batch(ours, jaxnorms.reduce_mean), _over_batch(plain, jnp.mean)
    return params, batch, _dense_steps(*losses, optax.adamw(1e-3, eps=1e-4))


def cnn() -> tuple[Any, Any, dict[str, Step]]:
    """An RMS norm of each pixel's channels, an L1 penalty, a clip and momentum."""

    def penalised(norm: Any, mean: Any, l1_norm: Any) -> Any:
        loss = _over_batch(models.cnn(norm)[2], mean)
        return lambda p, *batch: loss(p, *batch) + 1e-5 * sum(l1_norm(w) for w, _ in p["layers"])

    ours = penalised(jaxnorms.rms_norm, jaxnorms.reduce_mean, jaxnorms.l1_norm)
    plain = penalised(lambda x: plain_rms_norm(x, 1), jnp.mean, lambda w: jnp.abs(w).sum())
    return *models.cnn()[:2], _dense_steps(ours, plain, optax.sgd(0.01, 0.9))


def _two_towers(unit: Any, dense: Any, histories: Any, items: Any) -> Any:
    """The softmax loss of each user's own item among the batch's."""
    users = unit(jax.nn.relu(histories @ dense[0]) @ dense[1])
    return -jnp.diag(jax.nn.log_softmax(10 * users @ unit(items).T)).mean()


def recommender() -> tuple[Any, Any, dict[str, Step]]:
    """Two towers on one table of a million rows, with 1024 bags of up to 50 ids, a clip and Adam.

    The plain side is sparse too. It gathers the distinct rows, and scatters them back updated.
    """
    height, max_rows, inner = 1_000_000, 8192, optax.adam(1e-3, eps=1e-4)
    bags = embeddings.bags(height)[:1024]
    params = (
        normal((height, 64)) / 8,
        [normal(shape, seed=1) / 8 for shape in [(64, 128), (128, 64)]],
    )
    guard = jaxnorms.optim.guard(jaxnorms.optim.lazy(inner), 1.0)
    skipping = skipping_by_where(inner, 1.0)

    def our_loss(params: Any, bags: Any, items: Any) -> Any:
        table, dense = params
        rows = jaxnorms.embedding_bag(table, bags), jaxnorms.embedding_lookup(table, items)
        return _two_towers(jaxnorms.l2_normalize, dense, *rows)

    def ours(state: Any, *batch: Any) -> Any:
        grad = jaxnorms.sparse_grad(our_loss, (True, False), max_rows=max_rows)
        return update(guard, state, grad(state[0], *batch))

    def plain_loss(params: Any, ids: Any) -> Any:
        (rows, dense), unit = params, lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        return _two_towers(unit, dense, plain_bag(rows, ids[:, 1:]), rows[ids[:, 0]])

    def plain(state: Any, bags: Any, items: Any) -> Any:
        ids = jnp.concatenate([items[:, None], jnp.where(bags < 0, height, bags)], 1)
        rows, places = jnp.unique(ids, return_inverse=True, size=max_rows, fill_value=height)
        tall = lambda x: x.shape[:1] == (height,)
        hit = jax.tree.map(lambda x: x.at[rows].get(mode="clip") if tall(x) else x, state)
        grads = jax.grad(plain_loss)(hit[0], jnp.where(ids < height, places, -1))
        put = lambda x, new: (
            x.at[rows].set(new, mode="drop", indices_are_sorted=True) if tall(x) else new
        )
        return jax.tree.map(put, state, update(skipping, hit, grads))

    batch = jnp.asarray(bags), jnp.asarray(np.roll(bags[:, 0], 1))
    return params, batch, {"ours": Step(ours, guard), "plain": Step(plain, skipping)}


MODELS = {"transformer": transformer, "CNN": cnn, "recommender": recommender}


def _moves(step: Step, state: Any, batch: Any) -> np.ndarray:
    """How far one step moves each parameter."""
    moves = jax.tree.map(np.subtract, jax.jit(step.run)(state, *batch)[0], state[0])
    return np.concatenate([x.ravel() for x in jax.tree.leaves(moves)])


def whole_step() -> Iterator[Row]:
    """The gradient and the update in float32, against the same step in plain JAX and optax."""
    for name, model in MODELS.items():
        params, batch, steps = model()
        states = {key: (params, step.optimizer.init(params)) for key, step in steps.items()}
        ours, plain = (_moves(steps[key], states[key], batch) for key in ("ours", "plain"))
        check_relative(ours[plain != 0], plain[plain != 0], np.float32)
        megabytes = {
            key: temporary_bytes(step.run, states[key], *batch, donate_argnums=0) / 1e6
            for key, step in steps.items()
        }
        times = race(
            {key: stepping(step.run, states.pop(key), *batch) for key, step in steps.items()}
        )
        yield {
            "model": name,
            "ms": times["ours"] * 1e3,
            "ratio": times["plain"] / times["ours"],
            "temporaries MB": megabytes["ours"],
            "plain MB": megabytes["plain"],
        }
