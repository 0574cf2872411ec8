"""Exact nearest neighbours, against the matrix-product form, FAISS and SciPy's k-d tree."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check, jitted, measured_pairs, native_scratch, race, temporary_bytes, wide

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


def _faiss(k: int, x: Any, points: Any) -> dict[str, Callable[[], Any]]:
    """Each gives squared distances second. Building an index is not timed."""
    if library.loaded is None or not importlib.util.find_spec("faiss"):
        return {}
    import faiss

    x, points = np.array(x), np.array(points)
    indices = {
        "FAISS": faiss.IndexFlatL2(x.shape[1]),
        "Panorama": faiss.IndexFlatL2Panorama(x.shape[1], 8, 512),
    }
    for index in indices.values():
        index.add(points)
    return {name: lambda index=index: index.search(x, k)[::-1] for name, index in indices.items()}


def _row(kind: str, k: int, x: Any, points: Any, own: Any = None, exact_peers: bool = True) -> Row:
    """`own` has each query's place among the points, if it is one of them."""
    (n, depth), m = x.shape, len(points)
    labels = (np.arange(n) % 10, np.arange(m) % 10) if own is None else (own, np.arange(m))
    ours = functools.partial(jaxnorms.k_nearest, k=k)
    excluding = lambda x, points, *labels: ours(x, points, exclude=labels)
    contenders = {"ours": jitted(ours, x, points)}
    contenders |= {"top_k": jitted(functools.partial(top_k, k), x, points)} | _faiss(k, x, points)
    every = np.array([np.sum((wide(points) - row) ** 2, 1) for row in wide(x[:2])])
    native_scratch()
    for name in contenders if exact_peers else ["ours"]:
        check(contenders[name]()[1][:2], np.sort(every)[:, :k], np.float32)
    held = native_scratch() + temporary_bytes(ours, x, points)
    contenders["exclude"] = jitted(excluding, x, points, *map(jnp.asarray, labels))
    allowed = np.where(labels[0][:2, None] == labels[1], np.inf, every)
    measured_pairs()
    check(contenders["exclude"]()[1][:2], np.sort(allowed)[:, :k], np.float32)
    share = measured_pairs() / (n * m)
    # XLA frees the matrix of `top_k` in the background, which would slow whichever ran next.
    in_xla = race({"ours": contenders["ours"], "top_k": contenders.pop("top_k")})
    over_top_k, times = in_xla["top_k"] / in_xla["ours"], race(contenders)
    seconds, others = times.pop("ours"), times.pop("exclude")
    return (
        {"data": kind, "queries": n, "points": m, "D": depth, "ms": seconds * 1e3, "MB": held / 1e6}
        | ({"measured %": 100 * share} if library.loaded else {})
        | {"with exclude": seconds / others, "over top_k": over_top_k}
        | {f"over {name}": peer / seconds for name, peer in times.items()}
        | {"ratio": min(times.values()) / seconds if times else over_top_k}
    )


def k_nearest() -> Iterator[Row]:
    """The 10 nearest in float32. The ratio is to the faster FAISS index, or on XLA to `top_k`.

    `exclude` has ten classes, or for a table of tokens leaves each out of its own neighbours. The
    share of pairs that were measured in floats is from that search.
    """
    for kind in ("normal", "clustered", "decaying"):
        for shape in SHAPES:
            yield _row(kind, 10, *drawn(kind, *shape))
    for kind, source in TOKEN_TABLES.items():
        table = _token_table(*source)
        own = np.random.default_rng(0).choice(len(table), 1000, replace=False)
        yield _row(kind, 10, table[own], table, own)


def hard_searches() -> Iterator[Row]:
    """Few queries, and data that defeats a screen. On some of it the peers' results are wrong."""
    for n in (1, 16):
        yield _row("normal", 10, *drawn("normal", n, 500_000, 64))
    for kind in ("tight clusters", "one huge feature", "duplicates"):
        yield _row(kind, 10, *drawn(kind, 400, 50_000, 128), exact_peers=False)


def hundred_nearest() -> Iterator[Row]:
    """The 100 nearest."""
    for shape in SHAPES[1::2]:
        yield _row("normal", 100, *drawn("normal", *shape))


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
        times = race(contenders)
        yield {"data": kind, "D": depth, "ms": times["ours"] * 1e3, "MB": held / 1e6} | {
            "ratio": times["KDTree"] / times["ours"]
        }


def blas() -> Iterator[Row]:
    """The libraries that FAISS and NumPy multiply matrices with."""
    from threadpoolctl import threadpool_info

    _faiss(1, np.ones((1, 8), np.float32), np.ones((1, 8), np.float32))
    for found in (x for x in threadpool_info() if x["user_api"] == "blas"):
        owner = {"of": found["filepath"].split("/")[-2]}
        yield owner | {key: found.get(key) for key in ("version", "architecture", "num_threads")}
