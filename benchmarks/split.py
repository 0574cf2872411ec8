"""Each device's temporaries in the step on bags, as the table is split over more devices.

It only compiles, on simulated devices:

    python benchmarks/split.py [--out results.json]
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from embeddings import BAGS, MAX_ROWS, SLOTS, WIDTH
from report import ROOT, store
from timing import Row, table

sys.path.append(str(ROOT / "tests"))
from split_tables import KINDS, make_step, spec


def megabytes(kind: str, devices: int) -> float:
    mesh = jax.make_mesh((devices,), ("data",), (KINDS[kind],), devices=jax.devices()[:devices])
    # Inside shard_map, `max_rows` counts the rows of one shard.
    rows = MAX_ROWS // devices if kind == "shard_map" else MAX_ROWS
    optimizer, step = make_step(kind, optax.adam(0.01), mesh, rows)
    weights = jax.ShapeDtypeStruct((1_000_000, WIDTH), np.float32)
    args = (weights, jax.eval_shape(optimizer.init, weights)), np.zeros((BAGS, SLOTS), np.int32)
    place = lambda x: jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec(x))
    )
    with jax.set_mesh(mesh):
        compiled = step.lower(*jax.tree.map(place, args)).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    out = parser.parse_args().out
    jax.config.update("jax_num_cpu_devices", 8)
    rows: list[Row] = [
        {"mesh": kind} | {f"MB on {n}": megabytes(kind, n) for n in (1, 2, 4, 8)} for kind in KINDS
    ]
    print(table(rows))
    if out:
        store(out, "split", rows)
