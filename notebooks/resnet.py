"""A small residual network for scikit-learn's digits, written with Flax's own layers.

The digits are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

SIDE, BATCH, WIDTHS = 32, 64, (16, 32, 64)
NORMS: dict[str, Callable[..., nnx.Module]] = {
    "batch": lambda width, rngs: nnx.BatchNorm(width, momentum=0.9, rngs=rngs),
    "group": lambda width, rngs: nnx.GroupNorm(width, 8, rngs=rngs),
}


class Block(nnx.Module):
    """Two convolutions beside a shortcut. A block that widens also halves the image."""

    def __init__(self, before: int, after: int, norm: str, rngs: nnx.Rngs) -> None:
        stride, options = after // before, {"use_bias": False, "rngs": rngs}
        self.residual = nnx.Sequential(
            nnx.Conv(before, after, (3, 3), stride, **options),
            NORMS[norm](after, rngs),
            nnx.relu,
            nnx.Conv(after, after, (3, 3), **options),
            NORMS[norm](after, rngs),
        )
        self.shortcut = nnx.Conv(before, after, (1, 1), stride, **options) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.residual(x) + (self.shortcut(x) if self.shortcut else x))


def resnet(norm: str = "batch") -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(1, WIDTHS[0], (3, 3), use_bias=False, rngs=rngs),
        NORMS[norm](WIDTHS[0], rngs),
        nnx.relu,
        *(Block(*widths, norm, rngs) for widths in itertools.pairwise((WIDTHS[0], *WIDTHS))),
        lambda x: x.mean((1, 2)),
        nnx.Linear(WIDTHS[-1], 10, rngs=rngs),
    )


def batches() -> Iterator[tuple[jax.Array, jax.Array]]:
    """Images, enlarged from 8 x 8, with their labels."""
    digits, rng = load_digits(), np.random.default_rng(0)
    shape = (len(digits.images), SIDE, SIDE, 1)
    images = np.asarray(jax.image.resize(digits.images[..., None] / 16, shape, "cubic"))
    while True:
        chosen = rng.choice(len(images), BATCH, replace=False)
        yield jax.device_put((images[chosen], digits.target[chosen]))


def training(model: nnx.Module) -> tuple[Any, Callable[..., tuple[Any, jax.Array]]]:
    """The first state, and a function from a state and a batch to the next state and the loss."""
    graph, params, statistics = nnx.split(model, nnx.Param, nnx.BatchStat)
    optimizer = optax.sgd(0.02, 0.9)

    def loss(params: Any, statistics: Any, images: jax.Array, labels: jax.Array) -> Any:
        model = nnx.merge(graph, params, statistics, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(images), labels)
        return losses.mean(), nnx.state(model, nnx.BatchStat)

    def step(state: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments, statistics = state
        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(
            params, statistics, *batch
        )
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, statistics), value

    return (params, optimizer.init(params), statistics), step
