"""Stores a benchmark's rows, and writes the manual's tables from them.

    python benchmarks/report.py

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of `tables`.
"""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import jax
from timing import Row, cell, geometric_mean, summary, table

from jaxnorms._native import library

ROOT = Path(__file__).parent.parent
PEERS = re.compile("faiss.*|fbgemm.*|flax|jax|numpy|opacus|optax|paddlepaddle|scipy|torch")
# These repeat docs/gpu.md, in the order of the README's rows.
GPU_HEADLINES = [
    *["0.93 (0.44) for the four together"] + ["the same"] * 3,
    "1.2 (0.98) on the tuned shapes, and 0.97 (0.50) on others",
    "3.0 for the bags alone",
    "3.4 (1.0)",
]


def machine() -> str:
    found = (d for d in importlib.metadata.distributions() if PEERS.fullmatch(d.name))
    parts = [jax.devices()[0].device_kind, f"{os.cpu_count()} x {platform.machine()}"]
    parts += [library.status, f"Python {platform.python_version()}"]
    return ", ".join(parts + sorted(f"{d.name} {d.version}" for d in found))


def store(path: Path, name: str, rows: list[Row]) -> None:
    """Adds one benchmark to a JSON file, in place of its earlier run, with a row on each line."""
    short = lambda x: float(f"{x:.4g}") if isinstance(x, float) else x
    results = json.loads(path.read_text()) if path.exists() else {}
    rows = [{key: short(x) for key, x in row.items()} for row in rows]
    results[name] = {"machine": machine(), "rows": rows}
    path.write_text(re.sub(r'(\[|\},) ?(?=[{"])', "\\1\n", json.dumps(results)) + "\n")


def _by(key: str, rows: list[Row]) -> dict[str, list[Row]]:
    return {name: [row for row in rows if row[key] == name] for name in (r[key] for r in rows)}


def _over_each_peer(groups: dict[str, list[Row]]) -> list[Row]:
    """For each group, the geometric mean over each peer, and over the fastest of each cell."""
    lines = []
    for work, rows in groups.items():
        peers = [key for key in rows[0] if key.startswith("over ")]
        means = {peer: geometric_mean(row[peer] for row in rows) for peer in peers}
        lines.append({"work": work} | means | {"over the fastest (worst)": _figure(rows)})
    return lines


def _figure(rows: list[Row]) -> str:
    found = summary(rows)
    return f"{cell(found['geometric mean'])} ({cell(found['worst'])})"


def tables(results: dict[str, list[Row]]) -> dict[str, list[Row]]:
    where = lambda name, keep: [row for row in results[name] if keep(row)]
    ops = _by("op", results["source_ops"])
    drawn = {
        "all": results["drawn"],
        "those of 100 µs or more": where("drawn", lambda row: row["jax.numpy us"] >= 100),
        "all, with `JAXNORMS_BACKEND=xla`": results["drawn on xla"],
        "reductions of operands that XLA can fuse": results["fusible_operands"],
        "small steps of a `scan`": results["small_steps"],
    }
    modes = {
        "`jax.jvp` of the layers and the source ops": results["forward_mode"],
        "with a mask": where("masks_and_evaluation", lambda row: "eval" not in row["op"]),
        "`BatchNorm` in evaluation": where("masks_and_evaluation", lambda row: "eval" in row["op"]),
    }
    searches = {
        "64 to 768 features": results["k_nearest"],
        "the same on the XLA backend": results["k_nearest on xla"],
        "few queries, or data on which no work is skipped": results["hard_searches"],
        "those on the XLA backend": results["hard_searches on xla"],
        "2 to 6 features": results["few_features"],
    }
    headlines = {f"`{op}`": rows for op, rows in ops.items()} | {
        "`rms_norm` and `layer_norm`, with the VJP": where(
            "normalisation", lambda row: row["op"] in ("RMSNorm", "LayerNorm")
        ),
        "a training step on bags of ids": results["bag_step"],
        "the 10 nearest points": results["k_nearest"],
    }
    return results | {
        "headlines": [
            {"work": work, "CPU, over the fastest peer": _figure(rows), "GPU, over plain JAX": gpu}
            for (work, rows), gpu in zip(headlines.items(), GPU_HEADLINES, strict=True)
        ],
        "source_ops": _over_each_peer(
            {
                f"`{op}`{' and gradient' if gradient else ''}": rows
                for op in ops
                for gradient, rows in _by("gradient", ops[op]).items()
            }
        ),
        "drawn": [{"programs": name} | summary(rows) for name, rows in drawn.items()],
        "steps": results["whole_step"] + results["converted_step"] + results["clipped_update"],
        "layers": _over_each_peer(_by("op", results["normalisation"]) | modes),
        "sparse": results["lookup_step"] + results["bag_step"],
        "search": _over_each_peer(searches),
    }


def main() -> None:
    stored = json.loads((ROOT / "docs/results.json").read_text())
    found = tables({name: run["rows"] for name, run in stored.items()})
    fill = lambda match: f"<!-- {match[1]} -->\n\n{table(found[match[1]])}\n\n<!-- end -->"
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        page.write_text(
            re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S)
        )


if __name__ == "__main__":
    main()
