"""The four source ops, against every library that has them."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from formulas import log_uniform, with_vjp
from timing import Row, against, check, installed, jitted, normal, race, wide

import jaxnorms

# Ours, and the plain form for `m`, which is jax.numpy or NumPy.
OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "l1_norm": (lambda x, y: jaxnorms.l1_norm(x), lambda m, x, y: m.sum(m.abs(x))),
    "squared_l2_distance": (jaxnorms.squared_l2_distance, lambda m, x, y: m.sum((x - y) ** 2, 1)),
    "reduce_mean": (lambda x, y: jaxnorms.reduce_mean(x, 1), lambda m, x, y: m.mean(x, 1)),
    "clip_by_norm": (
        lambda x, y: jaxnorms.clip_by_norm(x, 1.0),
        lambda m, x, y: x * m.minimum(1, 1 / m.linalg.norm(x)),
    ),
}


def _torch(name: str, backward: bool, *arrays: np.ndarray) -> Callable[[], Any]:
    import torch

    x, y, dout = map(torch.from_numpy, arrays)
    op = {
        "l1_norm": lambda: torch.linalg.vector_norm(x, 1),
        "squared_l2_distance": lambda: (x - y).square().sum(1),
        "reduce_mean": lambda: x.mean(1),
        "clip_by_norm": lambda: x * (1 / torch.linalg.vector_norm(x)).clamp(max=1),
    }[name]
    x.requires_grad_(backward)
    # A gradient may come back as a broadcast view, where the others write it out.
    return (lambda: torch.autograd.grad(op(), x, dout)[0].contiguous()) if backward else op


def _paddle(name: str, backward: bool, *arrays: np.ndarray) -> Callable[[], Any]:
    import paddle

    paddle.base.core.set_num_threads(os.cpu_count())
    x, y, dout = map(paddle.to_tensor, arrays)
    op = {
        "l1_norm": lambda: paddle._C_ops.l1_norm(x),
        "squared_l2_distance": lambda: (x - y).square().sum(1),
        "reduce_mean": lambda: x.mean(1),
        "clip_by_norm": lambda: paddle._C_ops.clip_by_norm(x, 1.0),
    }[name]
    if backward and name == "clip_by_norm":  # Paddle's own clip has no gradient.
        op = lambda: x / x.square().sum().sqrt().clip(min=1)
    x.stop_gradient = not backward
    return (lambda: paddle.grad(op(), x, dout)[0]) if backward else op


def _with_gradient(op: Callable[..., Any], x: Any, y: Any, dout: Any) -> Any:
    return with_vjp(lambda x: op(x, y), dout, x)


def source_ops(seed: int = 1) -> Iterator[Row]:
    """Drawn float32 matrices of 3e5 to 3e7 values, already in memory."""
    rng = np.random.default_rng(seed)
    for (name, (ours, formula)), _ in itertools.product(OPS.items(), range(6)):
        columns, plain = log_uniform(rng, 16, 4096), functools.partial(formula, jnp)
        shape = log_uniform(rng, 3e5, 3e7) // columns, columns
        # No value is zero, where the gradients of an L1 norm differ.
        x, y = normal(shape) + 8, normal(shape, seed=1)
        right = formula(np, *wide((x, y)))
        args = x, y, normal(right.shape, seed=2)
        host = [np.array(a) for a in args]
        for backward in (False, True):
            forms = {"ours": ours, "jax.numpy": plain}
            if backward:
                contenders = {
                    key: jitted(functools.partial(_with_gradient, form), *args)
                    for key, form in forms.items()
                }
                right = contenders["jax.numpy"]()
            else:
                contenders = {key: jitted(form, x, y) for key, form in forms.items()}
                contenders["NumPy"] = functools.partial(formula, np, *host[:2])
            check(contenders["ours"](), right, np.float32)
            for key, package, peer in [("PyTorch", "torch", _torch), ("Paddle", "paddle", _paddle)]:
                if installed(package):
                    contenders[key] = peer(name, backward, *host)
            labels = {"op": name, "shape": f"{len(x)} x {columns}", "gradient": backward}
            yield labels | against(race(contenders, rounds=11))
