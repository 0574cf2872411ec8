"""Clipping whole trees and single examples, against optax."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
from timing import Row, check, jitted, normal, race, stepping, temporary_bytes, wide

import jaxnorms
import jaxnorms.optim

CLIPS = {"ours": jaxnorms.optim.clip_by_global_norm, "optax": optax.clip_by_global_norm}
OPTIMIZERS = {"alone": None, "SGD": optax.sgd(0.01), "Adam": optax.adam(1e-3)}


def random_tree(leaves: list[shapes.Shape], dtype: Any, seed: int = 0) -> list[jax.Array]:
    return [normal(shape, dtype, seed + i) for i, shape in enumerate(leaves)]


def clip_tree(name: str, tree: Any) -> Any:
    return CLIPS[name](1.0).update(tree, optax.EmptyState())[0]


def update(optimizer: Any, state: Any, grads: Any) -> Any:
    updates, inner = optimizer.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), inner


def _check_clip(clipped: Any, tree: Any, dtype: Any) -> None:
    norm = np.sqrt(sum(np.sum(wide(x) ** 2) for x in tree))
    for found, x in zip(clipped, tree, strict=True):
        check(found, wide(x) / norm, dtype)


def _row(times: dict[str, float], **labels: Any) -> Row:
    milliseconds = {f"{name} ms": seconds * 1e3 for name, seconds in times.items()}
    return labels | milliseconds | {"ratio": times["optax"] / times["ours"]}


def _updates(leaves: list[shapes.Shape]) -> Iterator[Row]:
    for dtype in (jnp.float32, jnp.bfloat16):
        grads, params = random_tree(leaves, dtype), random_tree(leaves, dtype, seed=500)
        _check_clip(jax.jit(functools.partial(clip_tree, "ours"))(grads), grads, dtype)
        for work, inner in OPTIMIZERS.items():
            contenders = {}
            for name, clip in CLIPS.items():
                if inner is None:
                    # The result is fed back, so a bound that keeps falling keeps it clipping.
                    step = lambda state, clip=clip: (
                        clip(state[1].astype(dtype)).update(state[0], ())[0],  # noqa: B023
                        state[1] * 0.98,
                    )
                    contenders[name] = stepping(step, (grads, jnp.float32(1000)))
                else:
                    optimizer = optax.chain(clip(1.0), inner)
                    state = params, optimizer.init(params)
                    contenders[name] = stepping(functools.partial(update, optimizer), state, grads)
            yield _row(race(contenders), work=work, dtype=np.dtype(dtype).name)


def global_clip() -> Iterator[Row]:
    """148 leaves, half vectors and half matrices near 192 x 192, with donation."""
    return _updates(shapes.mixed(148))


def gpt2() -> Iterator[Row]:
    """GPT-2's real shapes, with donation."""
    return _updates(shapes.gpt2())


def _compile(name: str, tree: Any) -> tuple[float, Any]:
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(functools.partial(clip_tree, name)).lower(tree).compile()
    return time.perf_counter() - start, compiled


def compile_tree() -> Iterator[Row]:
    """Tracing and compiling the clip of 1000 leaves, from cold caches."""
    tree = random_tree(shapes.mixed(1000), jnp.float32)
    turns = [{name: _compile(name, tree)[0] for name in CLIPS} for _ in range(3)]
    yield _row({name: float(np.median([t[name] for t in turns])) for name in CLIPS}, leaves=1000)


def compile_examples() -> Iterator[Row]:
    """Tracing and compiling `clipped_sum` of 8 examples and 400 leaves."""
    tree = random_tree([(8, *shape) for shape in shapes.mixed(400, near=32)], jnp.float32)
    times = {}
    for name, clip in {
        "ours": jaxnorms.clipped_sum,
        "optax": optax.per_example_global_norm_clip,
    }.items():
        start = time.perf_counter()
        jax.jit(lambda tree, clip=clip: clip(tree, 1.0)[0]).lower(tree).compile()
        times[name] = time.perf_counter() - start
    yield _row(times, leaves=400)


def leaf_scaling() -> Iterator[Row]:
    """Our clip of more and more leaves near 32 x 32, beside a bare scaling of each leaf."""
    for count in (100, 1000, 3000, 10_000):
        tree = random_tree(shapes.mixed(count, near=32), jnp.float32)
        seconds, compiled = _compile("ours", tree)
        _check_clip(compiled(tree), tree, np.float32)
        start = time.perf_counter()
        bare = jax.jit(lambda tree: [x * tree[0][0] for x in tree]).lower(tree).compile()
        bare_seconds = time.perf_counter() - start
        run = race(
            {"ours": functools.partial(compiled, tree), "bare": functools.partial(bare, tree)}
        )
        yield {
            "leaves": count,
            "compile ms a leaf": seconds / count * 1e3,
            "bare compile": bare_seconds / count * 1e3,
            "run us a leaf": run["ours"] / count * 1e6,
            "bare run": run["bare"] / count * 1e6,
        }


def clipped_sum() -> Iterator[Row]:
    """128 examples of 101,770 values in 3 leaves, against optax's per-example clip."""
    batch = random_tree([(128, 784, 128), (128, 138), (128, 128, 10)], jnp.float32)
    ours = lambda batch: jaxnorms.clipped_sum(batch, 1.0)[0]
    theirs = lambda batch: optax.per_example_global_norm_clip(batch, 1.0)[0]
    norms = np.sqrt(sum(np.sum(x.reshape(128, -1) ** 2, 1) for x in wide(batch)))
    check(jax.jit(ours)(batch), [np.tensordot(1 / norms, x, 1) for x in wide(batch)], np.float32)
    times = race({"ours": jitted(ours, batch), "optax": jitted(theirs, batch)})
    yield _row(times) | {"XLA temporaries MB": temporary_bytes(ours, batch) / 1e6}
