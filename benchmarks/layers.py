"""RMS and layer normalisation: the value and the VJP, and a transformer's step."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
from formulas import plain_layer_norm, plain_rms_norm, with_vjp
from private import ordinary
from timing import Row, check_relative, jitted, normal, race, wide

import jaxnorms

SHAPES = [(30000, 48), (16384, 64), (6000, 250), (2048, 768), (1024, 4096)]
LAYERS = {
    "rms_norm": (jaxnorms.rms_norm, plain_rms_norm, 1),
    "layer_norm": (jaxnorms.layer_norm, plain_layer_norm, 2),
}


def _floor(dout: Any, x: Any) -> Any:
    """Moves the same bytes, and computes next to nothing."""
    bits = lambda v: v.view(f"u{v.dtype.itemsize}")
    return ~bits(x), bits(x) ^ bits(dout)


def _pytorch(dout: Any, x: Any, weights: list[Any]) -> dict[str, Callable[[], Any]]:
    if not importlib.util.find_spec("torch") or jax.default_backend() != "cpu":
        return {}
    import torch

    dtype, functions = getattr(torch, x.dtype.name), torch.nn.functional
    dout, *args = (
        torch.tensor(np.array(v, np.float32), dtype=dtype).requires_grad_()
        for v in (dout, x, *weights)
    )

    def run(op: Any, args: list[Any]) -> Any:
        return torch.autograd.grad(op(args[0], x.shape[-1:], *args[1:], eps=1e-6), args, dout)

    return {
        "torch rms": lambda: run(functions.rms_norm, args[:2]),
        "torch layer": lambda: run(functions.layer_norm, args),
    }


def normalisation() -> Iterator[Row]:
    """The value and the VJP. PyTorch's time is that of the faster of its two layers."""
    scale = 1 if jax.default_backend() == "cpu" else 32
    for dtype, (rows, columns) in itertools.product([jnp.float32, jnp.bfloat16], SHAPES):
        dout, x = (normal((rows * scale, columns), dtype, seed) for seed in (0, 1))
        weights = [normal((columns,), seed=seed) for seed in (2, 3)]
        contenders = {"floor": jitted(_floor, dout, x)} | _pytorch(dout, x, weights)
        for name, (ours, plain, count) in LAYERS.items():
            args = dout, x, *weights[:count]
            contenders[name] = jitted(functools.partial(with_vjp, ours), *args)
            contenders[name, "plain"] = jitted(functools.partial(with_vjp, plain), *args)
            with jax.enable_x64(True):
                right = jax.device_get(jax.jit(functools.partial(with_vjp, plain))(*wide(args)))
            check_relative(contenders[name](), right, dtype)
        times = race(contenders, rounds=11)
        torch = [seconds for key, seconds in times.items() if "torch" in key[:5]]
        for name in LAYERS:
            yield {
                "op": name,
                "shape": f"{len(x)} x {columns}",
                "dtype": np.dtype(dtype).name,
                "ms": times[name] * 1e3,
                "ratio": times[name, "plain"] / times[name],
                "share of floor %": 100 * times["floor"] / times[name],
            } | ({"PyTorch": min(torch) / times[name]} if torch else {})


def transformer_step() -> Iterator[Row]:
    """The transformer's gradient with `layer_norm`, against the plain layer and against Flax's."""
    norms = {"ours": jaxnorms.layer_norm, "plain": plain_layer_norm}
    if importlib.util.find_spec("flax"):
        from flax import linen

        norms["Flax"] = lambda x, s, b: linen.LayerNorm().apply(
            {"params": {"scale": s, "bias": b}}, x
        )
    contenders = {}
    for name, norm in norms.items():
        params, batch, loss = models.transformer(norm=norm)
        contenders[name] = jitted(functools.partial(ordinary, loss), params, *batch)
    check_relative(contenders["ours"](), contenders["plain"](), np.float32)
    times = race(contenders, rounds=9)
    ours = times.pop("ours")
    yield (
        {"ms": ours * 1e3}
        | {name: t / ours for name, t in times.items()}
        | {"ratio": min(times.values()) / ours}
    )
