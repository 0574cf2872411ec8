"""Runs the benchmarks and prints tables. A ratio is the peer's time over ours: above 1 we win.

python benchmarks/run.py                              the drawn programs
python benchmarks/run.py all --out docs/results.json  every one for the CPU, stored for report.py
"""

import argparse
import importlib
import inspect
from pathlib import Path

import jax
from report import machine, store
from timing import keep_freed_memory, summary, table

# The benchmarks of each file.
FILES = {
    "drawn": ["drawn", "small_steps", "fusible_operands"],
    "peers": ["source_ops"],
    "whole_steps": ["whole_step", "converted_step", "clipped_update"],
    "layers": ["normalisation", "forward_mode", "masks_and_evaluation"],
    "private": ["private_gradient"],
    "embeddings": ["lookup_step", "bag_step"],
    "search": ["k_nearest", "hard_searches", "few_features", "distance_gradient"],
}


def main() -> None:
    file_of = {name: file for file, names in FILES.items() for name in names}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default="drawn", choices=["all", *file_of])
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    parser.add_argument("--label", default="", help="what to add to their names there")
    args = parser.parse_args()

    print(machine())
    keep_freed_memory()
    for name, file in file_of.items():
        if name in args.names or "all" in args.names:
            benchmark = getattr(importlib.import_module(file), name)
            rows = list(benchmark())
            print(f"\n## {name}\n\n{inspect.getdoc(benchmark)}\n\n{table(rows)}", flush=True)
            if rows and "ratio" in rows[0]:
                print(f"\n{table([summary(rows)])}")
            if args.out and rows:
                store(args.out, f"{name} {args.label}".strip(), rows)
            jax.clear_caches()


if __name__ == "__main__":
    main()
