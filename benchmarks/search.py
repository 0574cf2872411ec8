"""Exact nearest neighbours, against the matrix-product form, FAISS and scikit-learn."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check, jitted, native_scratch, normal, race, temporary_bytes, wide

import jaxnorms

CELLS = [
    (1000, 200_000, 128),
    (20_000, 20_000, 3),
    (16, 500_000, 64),
    (1, 500_000, 64),
    (256, 100_000, 768),
]


def _top_k(k: int, x: Any, points: Any) -> Any:
    """A query's own square changes no order, so it is added to the best alone."""
    scores, indices = jax.lax.top_k(2 * x @ points.T - jnp.sum(points * points, 1), k)
    return indices, jnp.sum(x * x, 1, keepdims=True) - scores


def _other_libraries(k: int, x: Any, points: Any) -> dict[str, Callable[[], Any]]:
    """Each gives squared distances second. Building an index is not timed."""
    from sklearn.neighbors import NearestNeighbors

    x, points = np.array(x), np.array(points)
    brute = NearestNeighbors(n_neighbors=k, algorithm="brute", metric="sqeuclidean").fit(points)
    peers = {"scikit-learn": lambda: brute.kneighbors(x)[::-1]}
    if importlib.util.find_spec("faiss"):
        import faiss

        index = faiss.IndexFlatL2(x.shape[1])
        index.add(points)
        peers["FAISS"] = lambda: index.search(x, k)[::-1]
    return peers


def _cells(k: int) -> Iterator[Row]:
    for n, m, depth in CELLS:
        x, points = normal((n, depth)), normal((m, depth), seed=1)
        ours = functools.partial(jaxnorms.k_nearest, k=k)
        contenders = {"ours": jitted(ours, x, points)}
        contenders["top_k"] = jitted(functools.partial(_top_k, k), x, points)
        contenders |= _other_libraries(k, x, points)
        right = np.sort([np.sum((wide(points) - row) ** 2, 1) for row in wide(x[:2])])[:, :k]
        native_scratch()
        for contender in contenders.values():
            check(contender()[1][:2], right, np.float32)
        held = native_scratch() + temporary_bytes(ours, x, points)
        times = race(contenders)
        seconds = times.pop("ours")
        yield (
            {"queries": n, "points": m, "D": depth, "ms": seconds * 1e3, "MB": held / 1e6}
            | {f"over {name}": peer / seconds for name, peer in times.items()}
            | {"ratio": min(t for name, t in times.items() if name != "top_k") / seconds}
        )


def k_nearest() -> Iterator[Row]:
    """The 10 nearest in float32. The ratio is to the faster of FAISS and scikit-learn."""
    return _cells(10)


def hundred_nearest() -> Iterator[Row]:
    """The same for the 100 nearest."""
    return _cells(100)


def blas() -> Iterator[Row]:
    """The libraries that FAISS and scikit-learn multiply matrices with."""
    from threadpoolctl import threadpool_info

    _other_libraries(1, np.ones((1, 1), np.float32), np.ones((1, 1), np.float32))
    for found in (x for x in threadpool_info() if x["user_api"] == "blas"):
        owner = {"of": found["filepath"].split("/")[-2]}
        yield owner | {key: found.get(key) for key in ("version", "architecture", "num_threads")}
