"""Pairwise distances, in float32."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check, jitted, normal, race, temporary_bytes, wide

import jaxnorms

N, M = 2048, 1024

FORMS = {
    "exact": jaxnorms.pairwise_squared_l2_distance,
    "broadcast": lambda x, y: jnp.sum((x[:, None] - y) ** 2, -1),
    "matmul": lambda x, y: jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T,
}


def _true_distances(x: Any, y: Any) -> Any:
    x, y = wide((x, y))  # float64 has digits to spare for the matrix-product form
    return np.sum(x * x, 1)[:, None] + np.sum(y * y, 1) - 2 * x @ y.T


def _with_gradients(form: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda x, y, weights: jnp.sum(weights * form(x, y) ** 2), (0, 1))


def _row(depth: int, times: dict[str, float]) -> Row:
    peers = {f"over {name}": t / times["exact"] for name, t in times.items() if name != "exact"}
    ratio = min(times["broadcast"], times["matmul"]) / times["exact"]
    return {"D": depth, "ms": times["exact"] * 1e3} | peers | {"ratio": ratio}


def pairwise() -> Iterator[Row]:
    """2048 x 1024 distances. The ratio is to the faster of the two plain forms."""
    for depth in (3, 128, 768):
        x, y = normal((N, depth)), normal((M, depth), seed=1)
        contenders = {name: jitted(form, x, y) for name, form in FORMS.items()}
        for name in ("exact", "matmul"):
            check(contenders[name](), _true_distances(x, y), np.float32)
        times = race(contenders)
        # A subtraction, a multiplication and an addition for each pair of features.
        yield _row(depth, times) | {"GFLOP/s": 3 * N * M * depth / times["exact"] / 1e9}


def pairwise_gradient() -> Iterator[Row]:
    """The same, with the value and both gradients of a weighted sum of their squares."""
    for depth in (3, 128, 768):
        args = normal((N, depth)), normal((M, depth), seed=1), abs(normal((N, M), seed=2))
        x, y, weights = wide(args)
        distances = _true_distances(x, y)
        pull = 4 * weights * distances
        dx, dy = x * pull.sum(1)[:, None] - pull @ y, y * pull.sum(0)[:, None] - pull.T @ x
        contenders = {name: jitted(_with_gradients(form), *args) for name, form in FORMS.items()}
        for name in ("exact", "matmul"):
            check(contenders[name](), (np.sum(weights * distances**2), dx, dy), np.float32)
        temporaries = temporary_bytes(_with_gradients(FORMS["exact"]), *args)
        yield _row(depth, race(contenders)) | {"temporary bytes a pair": temporaries / (N * M)}


def cdist() -> Iterator[Row]:
    """2048 x 1024 distances against `torch.cdist`, by default and with exact differences."""
    if not importlib.util.find_spec("torch"):
        return
    import torch

    for metric, order in {"l2": 2, "l1": 1}.items():
        for depth in (3, 128, 768):
            x, y = normal((N, depth)), normal((M, depth), seed=1)
            peer = functools.partial(
                torch.cdist, *(torch.tensor(np.array(v)) for v in (x, y)), order
            )
            ours = jitted(functools.partial(jaxnorms.pairwise_distance, metric=metric), x, y)
            exact = functools.partial(peer, compute_mode="donot_use_mm_for_euclid_dist")
            check(ours(), exact().numpy(), np.float32)
            seconds, *peers = race({"ours": ours, "default": peer, "exact": exact}).values()
            yield {"metric": metric, "D": depth, "ms": seconds * 1e3} | {
                "over exact": peers[1] / seconds,
                "ratio": peers[0] / seconds,
            }
