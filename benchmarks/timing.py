"""Times contenders side by side, checks their values, and prints tables."""

import ctypes
import importlib.util
import math
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxnorms._native import library

Row = dict[str, Any]

ROUNDS = 21
BURST_SECONDS = 0.006
# PyTorch's idle threads spin for about 7 ms, which would take a core from the next contender.
REST_SECONDS = 0.012


def keep_freed_memory() -> None:
    """Stops glibc from giving freed memory back between calls, for every contender alike.

    Otherwise whichever has its results at the top of the heap spends most of its time in page
    faults, and the ratio of a clip swings between 0.6 and 2.2 from run to run.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def race(contenders: Mapping[Any, Callable[[], Any]], rounds: int = ROUNDS) -> dict[Any, float]:
    """Median seconds a call. The contenders take turns, so that noise falls on all alike.

    A turn is a rest, one untimed call that gives each the same warm caches, and a burst of calls.
    """

    def seconds(fun: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(fun())
        return time.perf_counter() - start

    first = {name: min(seconds(fun), seconds(fun)) for name, fun in contenders.items()}
    # Beside a slow contender there are few turns, so the bursts are longer.
    rounds, burst = (min(rounds, 5), 0.05) if max(first.values()) > 0.1 else (rounds, BURST_SECONDS)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, fun in list(contenders.items())[:: 1 if turn % 2 else -1]:
            time.sleep(REST_SECONDS)
            if first[name] < 0.1:
                seconds(fun)
            calls = min(100, math.ceil(burst / first[name]))
            samples[name].append(float(np.median([seconds(fun) for _ in range(calls)])))
    return {name: float(np.median(times)) for name, times in samples.items()}


def against(times: Mapping[str, float]) -> Row:
    """Our time, each peer's over ours, and as the ratio the fastest peer's."""
    over = {f"over {name}": t / times["ours"] for name, t in times.items() if name != "ours"}
    return {"ms": times["ours"] * 1e3} | over | {"ratio": min(over.values())}


def installed(package: str) -> bool:
    """Whether a peer that runs only on the CPU can take part."""
    return jax.default_backend() == "cpu" and bool(importlib.util.find_spec(package))


def jitted(fun: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    compiled = jax.jit(fun)
    return lambda: compiled(*args)


def stepping(step: Callable[..., Any], state: Any, *args: Any) -> Callable[[], Any]:
    """Calls `state = step(state, *args)` on a donated copy of `state`."""
    compiled, current = jax.jit(step, donate_argnums=0), jax.tree.map(jax.numpy.copy, state)

    def call() -> Any:
        nonlocal current
        current = compiled(current, *args)
        return jax.tree.leaves(current)[0]

    return call


def temporary_bytes(fun: Callable[..., Any], *args: Any, **options: Any) -> int:
    return jax.jit(fun, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


def wide(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def check(found: Any, right: Any, dtype: Any) -> None:
    """Stops the benchmark unless `found` is `right`, to the precision of `dtype`."""
    tolerance = 2e-2 if np.dtype(dtype).itemsize == 2 else 1e-4
    for a, b in zip(jax.tree.leaves(wide(found)), jax.tree.leaves(wide(right)), strict=True):
        if not np.abs(a - b).max() <= tolerance * np.abs(b).max():
            raise AssertionError(f"wrong values: off by {np.abs(a - b).max()} of {np.abs(b).max()}")


def check_relative(found: Any, right: Any, dtype: Any) -> None:
    """As `check`, by the norm of the error: a rounded operand can flip a sign or break a tie."""
    tolerance = 6e-2 if np.dtype(dtype).itemsize == 2 else 2e-3
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        info = jax.numpy.finfo(a.dtype)
        a, b = (
            np.clip(np.ravel(x)[:1_000_000].astype("f8"), -float(info.max), float(info.max))
            for x in (a, b)
        )
        floor = float(info.smallest_subnormal) * math.sqrt(b.size)
        if not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + floor:
            raise AssertionError(
                f"wrong values: off by {np.linalg.norm(a - b)} of {np.linalg.norm(b)}"
            )


def native_scratch() -> int:
    """The most bytes that the native library held, unseen by XLA, since the last call."""
    if library.loaded is None:
        return 0
    library.loaded.jaxnorms_scratch_peak.restype = ctypes.c_int64
    return library.loaded.jaxnorms_scratch_peak()


def normal(shape: Sequence[int], dtype: Any = np.float32, seed: int = 0) -> jax.Array:
    return jax.numpy.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def summary(rows: Sequence[Row]) -> Row:
    ratios = [row["ratio"] for row in rows]
    figures: Row = {"cells": len(rows), "geometric mean": geometric_mean(ratios)}
    if "excess MB" in rows[0]:
        figures["19 in 20 reach"] = float(np.quantile(ratios, 0.05))
        figures["over the memory limit"] = sum(row["excess MB"] > 0 for row in rows)
    return figures | {"worst": min(row.get("timed again", row["ratio"]) for row in rows)}


def cell(value: Any) -> str:
    """A measurement has two significant digits."""
    if not isinstance(value, float):
        return str(value)
    rounded = float(f"{value:.2g}")
    return f"{rounded:.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def table(rows: Sequence[Row]) -> str:
    """A Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([cell(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
