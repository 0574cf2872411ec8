"""A small model that predicts the next byte of Python's own reference manual.

python notebooks/language_model.py
"""

import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnorms

CONTEXT, WIDTH, HIDDEN, BATCH = 4, 16, 64, 128
NAN, SPIKE, RISE = 30, 45, 60  # the steps at which `disturbance` strikes


@functools.cache
def text():
    return np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)


def batch(step):
    starts = np.random.default_rng(step).integers(len(text()) - CONTEXT, size=(BATCH, 1))
    return text()[starts + np.arange(CONTEXT + 1)].astype(np.int32)


def initial_params():
    rng = np.random.default_rng(0)
    shapes = {"table": (256, WIDTH), "hidden": (CONTEXT * WIDTH, HIDDEN), "head": (HIDDEN, 256)}
    return {key: jnp.float32(rng.standard_normal(shape) / 8) for key, shape in shapes.items()}


def loss(params, tokens, dtype=jnp.float32):
    """Bytes that are spaces do not count."""
    x = jaxnorms.embedding_lookup(params["table"], tokens[:, :-1]).reshape(len(tokens), -1)
    x = jaxnorms.rms_norm(jax.nn.gelu(x.astype(dtype) @ params["hidden"].astype(dtype)))
    logits = (x @ params["head"].astype(dtype)).astype(jnp.float32)
    losses = jax.nn.logsumexp(logits, -1) - (logits * jax.nn.one_hot(tokens[:, -1], 256)).sum(-1)
    return jaxnorms.reduce_mean(losses, weights=tokens[:, -1] != ord(" "))


def disturbance(step):
    """What the loss is multiplied by: a NaN, a spike, and then a rise that lasts."""
    return np.float32({NAN: np.nan, SPIKE: 1000}.get(step, 50 if step >= RISE else 1))


def make_step(optimizer, grad=jax.grad):
    @jax.jit
    def step(params, state, tokens, factor):
        grads = grad(lambda params: factor * loss(params, tokens))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(step, params, state, steps):
    """Yields the parameters and the state after each step."""
    for i in steps:
        params, state = step(params, state, batch(i), disturbance(i))
        yield params, state


if __name__ == "__main__":
    optimizer, start = jaxnorms.optim.guard(optax.adamw(1e-2), 1.0, spike=5), initial_params()
    *_, (end, state) = train(make_step(optimizer), start, optimizer.init(start), range(300))
    print(f"loss {loss(start, batch(999)):.2f} to {loss(end, batch(999)):.2f}")
    print(f"{state.total_skipped} steps skipped")
