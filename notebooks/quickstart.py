"""Trains an autoencoder on scikit-learn's digits, with all four source ops in one jitted step."""

import itertools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxnorms

WIDTHS = (64, 48, 12, 48, 64)
BATCH, RATE = 64, 0.1


def digits():
    """1500 images to train on and 297 held out, as rows of 64 pixels from 0 to 1."""
    images = np.random.default_rng(0).permutation(load_digits().data / 16).astype(np.float32)
    return images[:1500], images[1500:]


def initial_layers():
    rng = np.random.default_rng(0)
    return [
        (jnp.asarray(rng.normal(0, m**-0.5, (m, n)), jnp.float32), jnp.zeros(n, jnp.float32))
        for m, n in itertools.pairwise(WIDTHS)
    ]


def reconstruct(layers, image):
    for weights, bias in layers[:-1]:
        image = jnp.tanh(image @ weights + bias)
    weights, bias = layers[-1]
    return jax.nn.sigmoid(image @ weights + bias)


@jax.jit
def mean_error(layers, images):
    def error(image):
        return jaxnorms.squared_l2_distance(reconstruct(layers, image), image)

    return jaxnorms.reduce_mean(jax.vmap(error)(images))


@jax.jit
def step(layers, images, penalty):
    def loss(layers):
        return mean_error(layers, images) + penalty * sum(jaxnorms.l1_norm(w) for w, _ in layers)

    value, grads = jax.value_and_grad(loss)(layers)
    return jax.tree.map(lambda p, g: p - RATE * jaxnorms.clip_by_norm(g, 1.0), layers, grads), value


def train(images, steps, penalty=1e-4, step=step):
    """Yields the layers and the loss after each step."""
    layers, rng = initial_layers(), np.random.default_rng(1)
    for _ in range(steps):
        layers, loss = step(layers, images[rng.integers(len(images), size=BATCH)], penalty)
        yield layers, loss


def main():
    runpy.run_module("jaxnorms", run_name="__main__")
    seen, held_out = digits()
    for i, (layers, loss) in enumerate(train(seen, 5001)):
        if i % 500 == 0:
            print(f"step {i:4}  loss {loss:6.3f}  held out {mean_error(layers, held_out):6.3f}")
    baseline = jaxnorms.reduce_mean(jaxnorms.squared_l2_distance(held_out, seen.mean(0)))
    print(f"Squared error of a held-out digit: {mean_error(layers, held_out):.3f}")
    print(f"The same for the mean image:       {baseline:.3f}")


if __name__ == "__main__":
    main()
