"""Runs the benchmarks and prints tables. A ratio is the peer's time over ours: above 1 we win.

python benchmarks/run.py                      the grid
python benchmarks/run.py all --out DIRECTORY  everything, with results.json and speed.png
"""

import argparse
import importlib
import importlib.metadata
import inspect
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
from timing import Row, geometric_mean, keep_freed_memory, progress, table

from jaxnorms._kernels.cpu import library

SUITES = {
    "grid": ["ops", "after_a_producer", "steps"],
    "trees": ["global_clip", "gpt2", "compile_tree", "leaf_scaling", "clipped_sum"],
    "embeddings": ["sparse_step"],
    "distances": ["pairwise", "pairwise_gradient", "nearest"],
    "peers": ["bandwidth", "sizes", "rows", "eager"],
}


def machine() -> dict[str, Any]:
    wanted = {"jax", "numpy", "optax", "paddlepaddle", "scipy", "torch"}
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return {
        "device": jax.devices()[0].device_kind,
        "processor": f"{os.cpu_count()} x {platform.machine()}",
        "CPU backend": library.status,
        "Python": platform.python_version(),
    } | dict(sorted(versions.items()))


def plot(results: dict[str, list[Row]], path: Path) -> None:
    """One dot for each cell that has a ratio, and a bar at the geometric mean."""
    from matplotlib.figure import Figure

    ratios = {
        name: [r["ratio"] for r in rows] for name, rows in results.items() if "ratio" in rows[0]
    }
    figure = Figure(figsize=(7.5, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for y, values in enumerate(ratios.values()):
        axes.scatter(values, [y] * len(values), s=18, alpha=0.55, color="tab:blue", linewidths=0)
        axes.scatter(geometric_mean(values), y, s=160, marker="|", color="black")
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_yticks(range(len(ratios)), [name.replace("_", " ") for name in ratios])
    axes.set(xscale="log", xlabel="the peer's time over ours (dots: cells, bar: geometric mean)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    names = [name for suite in SUITES.values() for name in suite]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="*", help=f"all, {', '.join([*SUITES, *names])}")
    parser.add_argument("--out", type=Path, help="a directory for results.json and speed.png")
    args = parser.parse_args()
    chosen = set(args.what or ["grid"])
    if unknown := chosen - {"all", *SUITES, *names}:
        parser.error(f"there is no benchmark called {', '.join(unknown)}")

    print(", ".join(f"{key} {value}" for key, value in machine().items()))
    keep_freed_memory()
    results: dict[str, list[Row]] = {}
    for suite, members in SUITES.items():
        for name in (name for name in members if chosen & {"all", suite, name}):
            benchmark = getattr(importlib.import_module(suite), name)
            print(f"{name}:", file=sys.stderr, flush=True)
            rows = results[name] = []
            for row in benchmark():
                progress(row)
                rows.append(row)
            print(f"\n## {name}\n\n{inspect.getdoc(benchmark)}\n\n{table(rows)}", flush=True)
            if len(rows) > 1 and "ratio" in rows[0]:
                ratios = [row["ratio"] for row in rows]
                print(f"\nGeometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}.")
            jax.clear_caches()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "results.json").write_text(
            json.dumps({"machine": machine()} | results, indent=1)
        )
        plot(results, args.out / "speed.png")


if __name__ == "__main__":
    main()
