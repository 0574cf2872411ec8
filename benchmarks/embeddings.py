"""A whole training step on an embedding table: sparse, against dense and against one by hand."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import (
    Row,
    check,
    check_relative,
    native_scratch,
    normal,
    race,
    stepping,
    temporary_bytes,
)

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


def rounded_step() -> Iterator[Row]:
    """The same step on a bfloat16 table of a million rows, with stochastic rounding and without."""
    rng, height = np.random.default_rng(0), 1_000_000
    ids = jnp.asarray(rng.permutation(height)[(rng.zipf(1.1, BATCH) - 1) % height])
    table, targets = normal((height, WIDTH), jnp.bfloat16), normal((BATCH, WIDTH), seed=1)
    inners = {"row-wise Adagrad": jaxnorms.optim.rowwise_adagrad(0.1), "Adam": optax.adam(1e-2)}
    for name, inner in inners.items():
        plain = optax.chain(jaxnorms.optim.clip_by_global_norm(1.0), jaxnorms.optim.lazy(inner))
        optimizers = plain, optax.chain(plain, jaxnorms.optim.stochastic_rounding(0))
        steps = [functools.partial(_step, jaxnorms.sparse_grad(_loss, True), x) for x in optimizers]
        args = [((table, x.init(table.astype(np.float32))), ids, targets) for x in optimizers]
        check(*(jax.jit(f)(*xs)[0][ids] for f, xs in zip(steps, args, strict=True)), jnp.bfloat16)
        times = race({i: stepping(steps[i], *args[i]) for i in (0, 1)})
        yield {
            "optimizer": name,
            "ms": times[1] * 1e3,
            "time over that without rounding": times[1] / times[0],
            "temporaries MB": temporary_bytes(steps[1], *args[1], donate_argnums=0) / 1e6,
        }


BAGS, SLOTS, MAX_ROWS = 4096, 50, 16_384


def bags(height: int) -> np.ndarray:
    """About 40,000 real ids, of which about 9,000 are distinct in a table of a million rows."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(height)[(rng.zipf(1.21, (BAGS, SLOTS)) - 1) % height]
    lengths = np.minimum(rng.geometric(0.1, (BAGS, 1)), SLOTS)
    return np.where(np.arange(SLOTS) < lengths, ids, -1).astype(np.int32)


def _bag_loss(table: Any, ids: Any, targets: Any) -> Any:
    return jnp.mean((jaxnorms.embedding_bag(table, ids) - targets) ** 2)


def _padded_loss(table: Any, ids: Any, targets: Any) -> Any:
    return jnp.mean((jaxnorms.embedding_lookup(table, ids).sum(1) - targets) ** 2)


def _bag_steps(inner: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    clip = jaxnorms.optim.clip_by_global_norm(1.0)
    lazy = optax.chain(clip, jaxnorms.optim.lazy(inner, **options))
    grads = {
        "ours": jaxnorms.sparse_grad(_bag_loss, True, max_rows=MAX_ROWS),
        "padded": jaxnorms.sparse_grad(_padded_loss, True),
        "dense": jax.grad(_bag_loss),
    }
    return lazy, {name: functools.partial(_step, grad, lazy) for name, grad in grads.items()}


def _torch_step(name: str, table: Any, ids: np.ndarray, targets: Any) -> Callable[[], Any]:
    """PyTorch gets the real ids and their offsets ready made."""
    import torch

    flat, targets = torch.tensor(ids[ids >= 0]).long(), torch.tensor(np.array(targets))
    offsets = torch.tensor(np.cumsum([0, *(ids >= 0).sum(1)]))
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(np.array(table)), False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = (torch.optim.SparseAdam if name == "Adam" else torch.optim.Adagrad)(
        [bag.weight], 0.01
    )

    def step() -> Any:
        optimizer.zero_grad()
        ((bag(flat, offsets) - targets) ** 2).mean().backward()
        bag.weight.grad = bag.weight.grad.coalesce()
        values = bag.weight.grad._values()
        values *= (1 / values.norm()).clamp(max=1)
        optimizer.step()
        return bag.weight.detach().numpy()

    return step


def _fbgemm_step(table: Any, ids: np.ndarray, targets: Any) -> Callable[[], Any]:
    """Its backward pass applies row-wise Adagrad, so it holds no gradient and cannot clip one."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    flat, targets = torch.tensor(ids[ids >= 0]).long(), torch.tensor(np.array(targets))
    offsets = torch.tensor(np.cumsum([0, *(ids >= 0).sum(1)]))
    bag = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-10,
    )
    (weights,) = bag.split_embedding_weights()
    weights.copy_(torch.tensor(np.array(table)))

    def step() -> Any:
        ((bag(flat, offsets) - targets) ** 2).mean().backward()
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
    batch, hit = (jnp.asarray(ids), targets), np.unique(ids[ids >= 0])
    for name, inner in INNERS.items():
        optimizer, steps = _bag_steps(inner)
        state = table, optimizer.init(table)
        contenders = {key: stepping(steps[key], state, *batch) for key in ("ours", "padded")}
        if importlib.util.find_spec("torch") and not name.startswith("row"):
            contenders["PyTorch"] = _torch_step(name, table, ids, targets)
        if importlib.util.find_spec("fbgemm_gpu") and name.startswith("row"):
            contenders["FBGEMM"] = _fbgemm_step(table, ids, targets)
        native_scratch()
        moved = [np.asarray(step()[hit] - table[hit]) for step in contenders.values()]
        check_relative(moved[1:], moved[:1] * (len(moved) - 1), np.float32)
        contenders["ours"]().block_until_ready()
        held = native_scratch() + temporary_bytes(steps["ours"], state, *batch, donate_argnums=0)
        times = race(contenders)
        ours = times.pop("ours")
        yield (
            {"optimizer": name, "real ids": int((ids >= 0).sum()), "distinct": len(hit)}
            | {"ms": ours * 1e3, "temporaries MB": held / 1e6}
            | {f"over {key}": seconds / ours for key, seconds in times.items()}
        )


def bag_heights() -> Iterator[Row]:
    """The step with Adam, against the same bags with a dense gradient."""
    optimizer, steps = _bag_steps(INNERS["Adam"])
    for height in (10_000, 30_000, 100_000, 300_000):
        table, batch = normal((height, WIDTH)), (jnp.asarray(bags(height)), normal((BAGS, WIDTH)))
        state = table, optimizer.init(table)
        times = race({key: stepping(steps[key], state, *batch) for key in ("ours", "dense")})
        yield {"height": height, "over dense": times["dense"] / times["ours"]}
