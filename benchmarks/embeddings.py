"""A whole training step on an embedding table: sparse, against dense and against one by hand."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import Row, against, check, check_relative, installed, normal, race, stepping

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


def _lazy(inner: Any) -> Any:
    return optax.chain(jaxnorms.optim.clip_by_global_norm(1.0), jaxnorms.optim.lazy(inner))


def lookup_step() -> Iterator[Row]:
    """Gradient, global clip and Adam for 4096 Zipf ids and 64 float32 features, with donation."""
    inner = optax.adam(1e-2)
    dense = optax.chain(optax.clip_by_global_norm(1.0), inner)
    steps = {
        "ours": functools.partial(_step, jaxnorms.sparse_grad(_loss, True), _lazy(inner)),
        "dense": functools.partial(_step, jax.grad(_loss), dense),
        "a step by hand": functools.partial(_by_hand, inner),
    }
    for height in (1_000_000, 10_000, 3000):
        rng, table = np.random.default_rng(0), normal((height, WIDTH))
        ids = rng.permutation(height)[(rng.zipf(1.1, BATCH) - 1) % height]
        args = (table, dense.init(table)), jnp.asarray(ids), normal((BATCH, WIDTH), seed=1)
        # On the first step, lazy and dense Adam agree too.
        moved = [jax.jit(step)(*args)[0] - table for step in steps.values()]
        check(moved[::2], [moved[1]] * 2, np.float32)
        times = race({key: stepping(step, *args) for key, step in steps.items()})
        yield {"step": f"lookup in {height:,} rows, Adam"} | against(times)


BAGS, SLOTS, MAX_ROWS = 4096, 50, 16_384


def bags(height: int) -> np.ndarray:
    """About 40,000 real ids, of which about 9,000 are distinct in a table of a million rows."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(height)[(rng.zipf(1.21, (BAGS, SLOTS)) - 1) % height]
    lengths = np.minimum(rng.geometric(0.1, (BAGS, 1)), SLOTS)
    return np.where(np.arange(SLOTS) < lengths, ids, -1).astype(np.int32)


def _bag_loss(table: Any, ids: Any, targets: Any) -> Any:
    return jnp.mean((jaxnorms.embedding_bag(table, ids) - targets) ** 2)


def _torch_loss(ids: np.ndarray, targets: Any) -> Callable[[Any], Any]:
    """PyTorch gets the real ids and their offsets ready made."""
    import torch

    flat, targets = torch.tensor(ids[ids >= 0]).long(), torch.tensor(np.array(targets))
    offsets = torch.tensor(np.cumsum([0, *(ids >= 0).sum(1)]))
    return lambda bag: ((bag(flat, offsets) - targets) ** 2).mean()


def _torch_step(name: str, table: Any, loss: Any) -> Callable[[], Any]:
    import torch

    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(np.array(table)), False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = (torch.optim.SparseAdam if name == "Adam" else torch.optim.Adagrad)(
        [bag.weight], 0.01
    )

    def step() -> Any:
        optimizer.zero_grad()
        loss(bag).backward()
        bag.weight.grad = bag.weight.grad.coalesce()
        values = bag.weight.grad._values()
        values *= (1 / values.norm()).clamp(max=1)
        optimizer.step()
        return bag.weight.detach().numpy()

    return step


def _fbgemm_step(table: Any, loss: Any) -> Callable[[], Any]:
    """Its backward pass applies row-wise Adagrad, so it holds no gradient and cannot clip one."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    bag = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-10,
    )
    (weights,) = bag.split_embedding_weights()
    weights.copy_(torch.tensor(np.array(table)))

    def step() -> Any:
        loss(bag).backward()
        return weights.numpy()

    return step


INNERS = {
    "Adam": optax.adam(0.01, eps=1e-8 / 0.001**0.5),  # as PyTorch's first step adds it
    "Adagrad": optax.adagrad(0.01, 0.0, 1e-20),
    "row-wise Adagrad": jaxnorms.optim.rowwise_adagrad(0.01),
}


def bag_step() -> Iterator[Row]:
    """The same step for 4096 bags of up to 50 ids on a table of 1,000,000 rows."""
    table, ids, targets = normal((1_000_000, WIDTH)), bags(1_000_000), normal((BAGS, WIDTH), seed=1)
    grad, hit = jaxnorms.sparse_grad(_bag_loss, True, max_rows=MAX_ROWS), np.unique(ids[ids >= 0])
    for name, inner in INNERS.items():
        args = (table, _lazy(inner).init(table)), jnp.asarray(ids), targets
        contenders = {
            key: stepping(functools.partial(_step, own, _lazy(inner)), *args)
            for key, own in [("ours", grad), ("dense", jax.grad(_bag_loss))]
        }
        if installed("torch") and not name.startswith("row"):
            contenders["PyTorch"] = _torch_step(name, table, _torch_loss(ids, targets))
        if installed("fbgemm_gpu") and name.startswith("row"):
            contenders["FBGEMM"] = _fbgemm_step(table, _torch_loss(ids, targets))
        moved = [np.asarray(step()[hit] - table[hit]) for step in contenders.values()]
        check_relative(moved[1:], moved[:1] * (len(moved) - 1), np.float32)
        yield {"step": f"bags, {name}"} | against(race(contenders))
