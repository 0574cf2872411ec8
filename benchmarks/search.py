"""Exact nearest neighbours, against the matrix-product form, FAISS and SciPy's k-d tree."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import (
    Row,
    against,
    check,
    installed,
    jitted,
    native_scratch,
    race,
    temporary_bytes,
    wide,
)

import jaxnorms
from jaxnorms._native import library

SHAPES = [(500, 150_000, 64), (1000, 200_000, 128), (300, 80_000, 384), (256, 100_000, 768)]
TOKEN_TABLES = {
    "MiniLM's tokens": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "embeddings.word_embeddings.weight",
    ),
    "GPT-2's tokens": ("distilbert/distilgpt2", "transformer.wte.weight"),
}


def _clusters(rng: Any, z: np.ndarray, count: int, spread: float) -> np.ndarray:
    return (
        rng.standard_normal((count, z.shape[1]), np.float32)[rng.integers(count, size=len(z))]
        + spread * z
    )


# Each maps a generator and normal points to other points.
DATA: dict[str, Callable[[Any, np.ndarray], np.ndarray]] = {
    "normal": lambda rng, z: z,
    "clustered": functools.partial(_clusters, count=200, spread=0.3),
    "decaying": lambda rng, z: z * np.exp(-6 * np.arange(z.shape[1]) / z.shape[1]),
    "tight clusters": functools.partial(_clusters, count=2, spread=1e-4),
    "one huge feature": lambda rng, z: z + 1e4 * (np.arange(z.shape[1]) == 0) * np.sign(z[:, 1:2]),
    "duplicates": lambda rng, z: z[rng.integers(3, size=len(z))],
    "a sphere's surface": lambda rng, z: z / np.linalg.norm(z, axis=1, keepdims=True),
}


def drawn(kind: str, n: int, m: int, depth: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    both = np.float32(DATA[kind](rng, rng.standard_normal((n + m, depth), np.float32)))
    return jnp.asarray(both[:n]), jnp.asarray(both[n:])


def _token_table(model: str, name: str) -> jax.Array:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as weights:
        return jnp.asarray(weights.get_tensor(name))


def top_k(k: int, x: Any, points: Any) -> Any:
    """A query's own square changes no order, so it is added to the best alone."""
    scores = 2 * x @ points.T - jnp.sum(points * points, 1)
    best = jax.lax.top_k(scores, k) if k > 1 else (scores.max(1, keepdims=True), scores.argmax(1))
    return best[1], jnp.sum(x * x, 1, keepdims=True) - best[0]


@functools.cache
def _faiss_with_its_best_blas() -> Any:
    """Its OpenBLAS takes a new processor for an older one, and an environment may name one too."""
    if "avx" in library.status:
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512" in library.status else "Haswell"
    import faiss
    import threadpoolctl

    own = (x for x in threadpoolctl.threadpool_info() if "faiss" in x["filepath"])
    print("FAISS's BLAS kernel:", *(x["architecture"] for x in own if "architecture" in x))
    return faiss


def _faiss(k: int, x: Any, points: Any) -> dict[str, Callable[[], Any]]:
    """Each gives squared distances second. Building an index is not timed."""
    if library.loaded is None or not installed("faiss"):
        return {}
    faiss = _faiss_with_its_best_blas()
    x, points = np.array(x), np.array(points)
    indices = {
        "FAISS": faiss.IndexFlatL2(x.shape[1]),
        "Panorama": faiss.IndexFlatL2Panorama(x.shape[1], 8, 512),
    }
    for index in indices.values():
        index.add(points)
    return {name: lambda index=index: index.search(x, k)[::-1] for name, index in indices.items()}


def _row(kind: str, x: Any, points: Any, exact_peers: bool = True, k: int = 10) -> Row:
    ours = functools.partial(jaxnorms.k_nearest, k=k)
    contenders = {"ours": jitted(ours, x, points)}
    contenders |= {"top_k": jitted(functools.partial(top_k, k), x, points)} | _faiss(k, x, points)
    every = np.array([np.sum((wide(points) - row) ** 2, 1) for row in wide(x[:2])])
    native_scratch()
    for name in contenders if exact_peers else ["ours"]:
        check(contenders[name]()[1][:2], np.sort(every)[:, :k], np.float32)
    held = native_scratch() + temporary_bytes(ours, x, points)
    # XLA frees the matrix of `top_k` in the background, which would slow whichever ran next.
    in_xla = race({"ours": contenders["ours"], "top_k": contenders.pop("top_k")})
    times = race(contenders)
    times["top_k"] = times["ours"] * in_xla["top_k"] / in_xla["ours"]
    shape = f"{len(x)} x {len(points)} x {x.shape[1]}"
    return {"data": kind, "shape": shape, "MB": held / 1e6} | against(times)


def k_nearest() -> Iterator[Row]:
    """The 10 nearest in float32, against `top_k` and two flat FAISS indices."""
    for kind in ("normal", "clustered", "decaying"):
        for shape in SHAPES:
            yield _row(kind, *drawn(kind, *shape))
    for kind, source in TOKEN_TABLES.items():
        table = _token_table(*source)
        own = np.random.default_rng(0).choice(len(table), 1000, replace=False)
        yield _row(kind, table[own], table)


def hard_searches() -> Iterator[Row]:
    """Few queries, and data that defeats a screen. On some of it the peers' results are wrong."""
    for n in (1, 16):
        yield _row("normal", *drawn("normal", n, 500_000, 64))
    for kind in ("tight clusters", "one huge feature", "duplicates"):
        yield _row(kind, *drawn(kind, 400, 50_000, 128), exact_peers=False)


def distance_gradient() -> Iterator[Row]:
    """Both gradients of exact L2 distances, from what the forward pass saved."""
    for n, m, depth in [(1500, 2200, 3), (1500, 2200, 40), (1800, 900, 128), (700, 1100, 768)]:
        x, y = drawn("normal", n, m, depth)
        dout, pullback = jax.vjp(jaxnorms.pairwise_distance, x, y)
        backward = jitted(lambda pullback, dout: pullback(dout), pullback, dout)
        check(backward()[0], m * wide(x) - wide(y).sum(0), np.float32)
        ahead, back = race({0: jitted(jaxnorms.pairwise_distance, x, y), 1: backward}).values()
        yield {"shape": f"{n} x {m} x {depth}", "ms": back * 1e3, "forward passes": back / ahead}


def few_features() -> Iterator[Row]:
    """The 10 nearest of 100,000 points, against SciPy's `KDTree` on all cores, with its build."""
    from scipy.spatial import KDTree

    cells = [
        ("normal", 2),
        ("normal", 3),
        ("clustered", 3),
        ("a sphere's surface", 3),
        ("normal", 6),
    ]
    for kind, depth in cells:
        points = drawn(kind, 0, 100_000, depth)[1]
        ours = lambda x: jaxnorms.k_nearest(x, x, 10, metric="l2")
        query = lambda x: KDTree(x).query(x, 10, workers=os.cpu_count())[::-1]
        contenders = {
            "ours": jitted(ours, points),
            "KDTree": functools.partial(query, wide(points)),
        }
        native_scratch()
        check(contenders["ours"]()[1], contenders["KDTree"]()[1], np.float32)
        held = native_scratch() + temporary_bytes(ours, points)
        yield {"data": kind, "D": depth, "MB": held / 1e6} | against(race(contenders))
