"""Whole training steps, each written once with jaxnorms and once in plain JAX and optax.

Both sides compute the same numbers, donate their state, and skip a step that is not finite.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import embeddings
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from formulas import plain_bag, plain_layer_norm, plain_rms_norm
from timing import Row, check_relative, normal, race, stepping, temporary_bytes

import jaxnorms
import jaxnorms.optim


class Step(NamedTuple):
    """`run` maps the parameters with the optimizer's state, and a batch, to the next such pair."""

    run: Callable[..., Any]
    init: Callable[[Any], Any]


def update(optimizer: Any, state: Any, grads: Any) -> Any:
    updates, inner = optimizer.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), inner


def skipping_by_where(inner: Any, max_norm: float) -> Any:
    """A clip, and a skip of what is not finite. This is faster than `optax.apply_if_finite`."""

    def update(grads: Any, state: Any, params: Any) -> Any:
        norm = optax.tree.norm(grads)
        factor, finite = jnp.minimum(1, max_norm / norm), jnp.isfinite(norm)
        updates, new = inner.update(jax.tree.map(lambda g: g * factor, grads), state, params)
        keep = lambda new, old=0: jnp.where(finite, new, old)
        return jax.tree.map(keep, updates), jax.tree.map(keep, new, state)

    return optax.GradientTransformation(inner.init, update)


def _dense_steps(ours: Any, plain: Any, inner: Any) -> dict[str, Step]:
    """From each side's loss of a whole batch."""

    def step(loss: Any, optimizer: Any) -> Step:
        run = lambda state, *batch: update(optimizer, state, jax.grad(loss)(state[0], *batch))
        return Step(run, optimizer.init)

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
    return params, batch, {"ours": Step(ours, guard.init), "plain": Step(plain, skipping.init)}


def _raced(runs: dict[str, Any], states: dict[str, Any], batch: Any) -> Row:
    """Both sides must move the state alike."""
    moves, megabytes = {}, {}
    for side, run in runs.items():
        moved = jax.tree.map(np.subtract, jax.jit(run)(states[side], *batch)[0], states[side][0])
        moves[side] = np.concatenate([x.ravel() for x in jax.tree.leaves(moved)])
        megabytes[side] = temporary_bytes(run, states[side], *batch, donate_argnums=0) / 1e6
    moved = moves["plain"] != 0
    check_relative(moves["ours"][moved], moves["plain"][moved], np.float32)
    contenders = {side: stepping(run, states.pop(side), *batch) for side, run in runs.items()}
    races = [race(contenders) for _ in range(3)]  # One race of such slow steps has few turns.
    ours, plain = (float(np.median([times[side] for times in races])) for side in ("ours", "plain"))
    return {
        "ms": ours * 1e3,
        "ratio": plain / ours,
        "MB": megabytes["ours"],
        "plain MB": megabytes["plain"],
    }


def _from(params: Any, batch: Any, steps: dict[str, Step]) -> Row:
    states = {side: (params, step.init(params)) for side, step in steps.items()}
    return _raced({side: step.run for side, step in steps.items()}, states, batch)


def whole_step() -> Iterator[Row]:
    """The gradient and the update in float32, against the same step in plain JAX and optax."""
    for name, model in {"transformer": transformer, "CNN": cnn, "recommender": recommender}.items():
        yield {"step": name} | _from(*model())


def converted_step() -> Iterator[Row]:
    """The step of the notebook's residual network, before and after `nnx.convert`."""
    sys.path.append(str(Path(__file__).parent.parent / "notebooks"))
    try:
        import resnet
    except ImportError:  # `flax.nnx` lags behind the newest JAX.
        return
    for norm in resnet.NORMS:
        model, runs, states = resnet.resnet(norm), {}, {}
        for side, own in [("ours", jaxnorms.nnx.convert(model)), ("plain", model)]:
            states[side], step = resnet.training(own)
            runs[side] = lambda *args, step=step: step(*args)[0]
        yield {"step": f"ResNet with {norm} norms"} | _raced(runs, states, next(resnet.batches()))


_clipped = lambda module: optax.chain(module.clip_by_global_norm(1.0), optax.sgd(100.0))
# Each has our optimizer and the plain one.
UPDATES = {
    "a global clip and SGD": (_clipped(jaxnorms.optim), _clipped(optax)),
    "`guard` and AdamW": (
        jaxnorms.optim.guard(optax.adamw(1e-2), 1.0, spike=5),
        skipping_by_where(optax.adamw(1e-2), 1.0),
    ),
}


def clipped_update() -> Iterator[Row]:
    """The update alone, of parameters with GPT-2's shapes."""
    leaves = [normal(shape, seed=i) for i, shape in enumerate(models.gpt2_shapes())]
    for name, pair in UPDATES.items():
        ours, plain = (Step(functools.partial(update, x), x.init) for x in pair)
        yield {"step": f"{name} on GPT-2"} | _from(leaves, [leaves], {"ours": ours, "plain": plain})
