"""The models that are timed. Each gives parameters, a batch, and one example's loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Sizes(NamedTuple):
    width: int = 384
    layers: int = 4
    words: int = 8192
    dtype: Any = np.float32


def transformer(
    length: int = 64,
    batch: int = 32,
    *,
    scan: bool = False,
    checkpoint: bool = False,
    norm: Any = plain_layer_norm,
    sizes: Sizes = Sizes(),  # noqa: B008
    weights: Callable[..., Any] = _weights,
) -> Model:
    """The output layer is tied to the embedding, and a head has 64 features."""
    width = sizes.width
    gain = lambda: (jnp.ones(width), jnp.zeros(width))
    multiples = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {
            name: weights(m * width, n * width, seed=10 * i + m + n)
            for name, (m, n) in multiples.items()
        }
        | {"first": gain(), "second": gain()}
        for i in range(sizes.layers)
    ]
    params = {
        "words": weights(sizes.words, width, seed=0) * (0.02 * sizes.words**0.5),
        "places": weights(length, width, seed=1) * (0.02 * length**0.5),
        "layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers) if scan else layers,
        "last": gain(),
    }

    def block(x: Any, p: Any) -> tuple[Any, None]:
        mixed = norm(x, *p["first"]) @ p["qkv"]
        q, k, v = jnp.unstack(mixed.reshape(length, 3, -1, 64), axis=1)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(norm(x, *p["second"]) @ p["up"]) @ p["down"], None

    step = jax.checkpoint(block) if checkpoint else block

    def loss(params: Any, tokens: Any) -> Any:
        x = params["words"][tokens[:-1]] + params["places"]
        if scan:
            x, _ = lax.scan(step, x, params["layers"])
        else:
            for layer in params["layers"]:
                x, _ = step(x, layer)
        logits = norm(x, *params["last"]) @ params["words"].T
        return _cross_entropy(logits.astype(np.float32), tokens[1:])

    params = jax.tree.map(lambda x: x.astype(sizes.dtype), params)
    return params, (_labels(sizes.words, batch, length + 1),), loss


def _drawn_on_device(*shape: int, seed: int) -> Any:
    return jax.random.normal(jax.random.key(seed), shape) * shape[0] ** -0.5


def _large(length: int, sizes: Sizes, scan: bool) -> Callable[[], Model]:
    options = {"scan": scan, "checkpoint": scan, "sizes": sizes, "weights": _drawn_on_device}
    return functools.partial(transformer, length, 32, **options)


_WIDE, _GPT2 = Sizes(1024, 12, 32768, jnp.bfloat16), Sizes(768, 12, 50257, jnp.bfloat16)
# For an accelerator: 32 examples in bfloat16. Each layer under `scan` is also checkpointed.
LARGE = {
    "width 1024, 128 tokens": _large(128, _WIDE, scan=False),
    "the same under scan": _large(128, _WIDE, scan=True),
    "GPT-2, 256 tokens": _large(256, _GPT2, scan=False),
    "GPT-2 under scan": _large(256, _GPT2, scan=True),
}


def gpt2_shapes() -> list[tuple[int, ...]]:
    """GPT-2's 148 leaves, which hold 124 million values."""
    norm = [(768,), (768,)]
    attention = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp = [(768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), *(norm + attention + norm + mlp) * 12, *norm]
