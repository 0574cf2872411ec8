"""Guarding an optimizer's step, and the norm of each leaf."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
from timing import Row, check, jitted, race, stepping, temporary_bytes
from trees import random_tree, update

import jaxnorms
import jaxnorms.optim

TREES = {"148 leaves": shapes.mixed(148), "GPT-2": shapes.gpt2()}


def skipping_by_where(inner: Any, max_norm: float) -> Any:
    """A clip, and a skip of what is not finite, as training codes write them."""

    def update(grads: Any, state: Any, params: Any) -> Any:
        norm = optax.tree.norm(grads)
        factor, finite = jnp.minimum(1, max_norm / norm), jnp.isfinite(norm)
        updates, new = inner.update(jax.tree.map(lambda g: g * factor, grads), state, params)
        keep = lambda new, old=0: jnp.where(finite, new, old)
        return jax.tree.map(keep, updates), jax.tree.map(keep, new, state)

    return optax.GradientTransformation(inner.init, update)


GUARDS = {
    "ours": jaxnorms.optim.guard(optax.adamw(1e-3), 1.0, spike=5),
    "where": skipping_by_where(optax.adamw(1e-3), 1.0),
    "optax": optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)), 10
    ),
}


def guard() -> Iterator[Row]:
    """A donated step of AdamW in float32, against a skip by `jnp.where` and `apply_if_finite`."""
    for name, leaves in TREES.items():
        grads, params = random_tree(leaves, np.float32), random_tree(leaves, np.float32, seed=500)
        steps = {key: functools.partial(update, optimizer) for key, optimizer in GUARDS.items()}
        states = {key: (params, optimizer.init(params)) for key, optimizer in GUARDS.items()}
        ours, *peers = (jax.jit(steps[k])(states[k], grads)[0][-3] - params[-3] for k in GUARDS)
        check([ours] * len(peers), peers, "f2")
        held = {k: temporary_bytes(steps[k], states[k], grads, donate_argnums=0) for k in GUARDS}
        times = race({key: stepping(steps[key], states.pop(key), grads) for key in GUARDS})
        yield {
            "tree": name,
            "ms": times["ours"] * 1e3,
            "ratio": times["where"] / times["ours"],
            "over apply_if_finite": times["optax"] / times["ours"],
            "temporaries MB": held["ours"] / 1e6,
            "plain MB": held["where"] / 1e6,
        }


def _compile_seconds(fun: Any, tree: Any) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(fun).lower(tree).compile()
    return time.perf_counter() - start


def leaf_norms() -> Iterator[Row]:
    """In float32, against `jax.tree.map(jnp.linalg.norm, tree)`."""
    forms = [jaxnorms.leaf_norms, functools.partial(jax.tree.map, jnp.linalg.norm)]
    for name, leaves in TREES.items():
        tree = random_tree(leaves, np.float32)
        compiling = np.median([[_compile_seconds(f, tree) for f in forms] for _ in range(5)], 0)
        check(jax.jit(forms[0])(tree), [np.linalg.norm(np.float64(x)) for x in tree], np.float32)
        ours, plain = race({f: jitted(f, tree) for f in forms}).values()
        yield {
            "tree": name,
            "ms": ours * 1e3,
            "ratio": plain / ours,
            "to compile": compiling[1] / compiling[0],
        }
