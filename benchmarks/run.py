"""Runs the benchmarks and prints tables. A ratio is the peer's time over ours: above 1 we win.

python benchmarks/run.py                              the drawn programs
python benchmarks/run.py all --out docs/results.json  everything, stored for report.py
"""

import argparse
import importlib
import importlib.metadata
import inspect
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
from report import store
from timing import keep_freed_memory, progress, summary, table

from jaxnorms._native import library

SUITES = {
    "drawn": ["drawn"],
    "whole_steps": ["whole_step"],
    "corners": ["corners"],
    "large": ["large"],
    "layers": ["normalisation", "transformer_step"],
    "images": ["image_norms", "converted_step"],
    "modes": ["forward_mode", "masks_and_evaluation"],
    "private": ["private_gradient", "sequence_length", "device_private", "opacus"],
    "accelerator": ["copy_share", "device_search", "device_tables"],
    "grid": ["ops", "after_a_producer", "steps"],
    "trees": [
        "global_clip",
        "gpt2",
        "compile_tree",
        "compile_examples",
        "leaf_scaling",
        "clipped_sum",
    ],
    "training": ["guard", "leaf_norms"],
    "embeddings": ["sparse_step", "rounded_step", "bag_step", "bag_heights"],
    "distances": ["pairwise", "pairwise_gradient", "cdist"],
    "search": ["k_nearest", "hard_searches", "few_features", "hundred_nearest", "blas"],
    "peers": ["bandwidth", "sizes", "rows", "eager"],
}


def machine() -> dict[str, Any]:
    wanted = {
        "faiss-cpu",
        "fbgemm_gpu_cpu",
        "flax",
        "jax",
        "numpy",
        "optax",
        "paddlepaddle",
        "scikit-learn",
        "scipy",
        "torch",
    }
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return {
        "device": jax.devices()[0].device_kind,
        "processor": f"{os.cpu_count()} x {platform.machine()}",
        "CPU backend": library.status,
        "Python": platform.python_version(),
    } | dict(sorted(versions.items()))


def main() -> None:
    names = [name for suite in SUITES.values() for name in suite]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="*", help=f"all, {', '.join([*SUITES, *names])}")
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    parser.add_argument("--label", default="", help="what to add to their names there")
    args = parser.parse_args()
    chosen = set(args.what or ["drawn"])
    if unknown := chosen - {"all", *SUITES, *names}:
        parser.error(f"there is no benchmark called {', '.join(unknown)}")

    print(", ".join(f"{key} {value}" for key, value in machine().items()))
    keep_freed_memory()
    for suite, members in SUITES.items():
        for name in (name for name in members if chosen & {"all", suite, name}):
            benchmark = getattr(importlib.import_module(suite), name)
            print(f"{name}:", file=sys.stderr, flush=True)
            rows = []
            for row in benchmark():
                progress(row)
                rows.append(row)
            print(f"\n## {name}\n\n{inspect.getdoc(benchmark)}\n\n{table(rows)}", flush=True)
            if rows and "ratio" in rows[0]:
                print(f"\n{table([summary(rows)])}")
            if args.out and rows:
                store(args.out, f"{name} {args.label}".strip(), rows)
                store(args.out, f"machine {args.label}".strip(), [machine()])
            jax.clear_caches()


if __name__ == "__main__":
    main()
