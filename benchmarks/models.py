"""The models that are timed. Each gives parameters, a batch, and one example's loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from formulas import plain_layer_norm
from jax import lax
from timing import normal

Model = tuple[Any, tuple[Any, ...], Callable[..., Any]]


def _weights(*shape: int, seed: int) -> Any:
    return normal(shape, seed=seed) * float(np.prod(shape[:-1])) ** -0.5


def _labels(classes: int, *shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(0).integers(0, classes, shape), jnp.int32)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def mlp() -> Model:
    widths = [784, 1024, 1024, 1024, 10]
    params = [(_weights(*widths[i : i + 2], seed=i), jnp.zeros(widths[i + 1])) for i in range(4)]

    def loss(params: Any, x: Any, label: Any) -> Any:
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        return _cross_entropy(x @ params[-1][0] + params[-1][1], label)

    return params, (normal((256, 784)), _labels(10, 256)), loss


def cnn(norm: Any = lambda x: x) -> Model:
    widths = [3, 32, 64, 128, 256]
    layers = [
        (_weights(3, 3, *widths[i : i + 2], seed=i), jnp.zeros(widths[i + 1])) for i in range(4)
    ]

    def loss(params: Any, x: Any, label: Any) -> Any:
        x = x[None]
        for i, (w, b) in enumerate(params["layers"]):
            x = lax.conv_general_dilated(
                x, w, [2 if i else 1] * 2, "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(norm(x + b))
        return _cross_entropy(x.mean((0, 1, 2)) @ params["head"], label)

    params = {"layers": layers, "head": _weights(256, 10, seed=9)}
    return params, (normal((64, 32, 32, 3)), _labels(10, 64)), loss


def transformer(
    length: int = 64, batch: int = 32, *, scan: bool = False, norm: Any = plain_layer_norm
) -> Model:
    """Width 384, 4 layers and 8192 words, with the output layer tied to the embedding."""
    width, heads = 384, 6
    gain = lambda: (jnp.ones(width), jnp.zeros(width))
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {
            name: _weights(m * width, n * width, seed=10 * i + m + n)
            for name, (m, n) in sizes.items()
        }
        | {"first": gain(), "second": gain()}
        for i in range(4)
    ]
    params = {
        "words": normal((8192, width)) * 0.02,
        "places": normal((length, width), seed=1) * 0.02,
        "layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers) if scan else layers,
        "last": gain(),
    }

    def block(x: Any, p: Any) -> tuple[Any, None]:
        q, k, v = jnp.unstack(
            (norm(x, *p["first"]) @ p["qkv"]).reshape(length, 3, heads, -1), axis=1
        )
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(norm(x, *p["second"]) @ p["up"]) @ p["down"], None

    def loss(params: Any, tokens: Any) -> Any:
        x = params["words"][tokens[:-1]] + params["places"]
        if scan:
            x, _ = lax.scan(block, x, params["layers"])
        else:
            for layer in params["layers"]:
                x, _ = block(x, layer)
        return _cross_entropy(norm(x, *params["last"]) @ params["words"].T, tokens[1:])

    return params, (_labels(8192, batch, length + 1),), loss
