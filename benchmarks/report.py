"""Writes the manual's tables and its plot from one stored run.

    python benchmarks/report.py

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of `tables`.
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from timing import Row, geometric_mean, summary, table

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "docs/results.json"


def store(path: Path, name: str, rows: Any) -> None:
    """Adds one benchmark's rows to a JSON file, in place of its earlier ones."""
    short = lambda x: float(f"{x:.4g}") if isinstance(x, float) else x
    results = json.loads(path.read_text()) if path.exists() else {}
    results[name] = [{key: short(x) for key, x in row.items()} for row in rows]
    parts = (
        f'"{key}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for key, rows in results.items()
    )
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def _groups(results: dict[str, list[Row]], names: dict[str, str]) -> list[Row]:
    return [{"work": label} | summary(results[name]) for name, label in names.items()]


HEADLINES = {
    "drawn": "programs drawn at random, against `jax.numpy`",
    "normalisation": "`rms_norm` and `layer_norm` with their VJPs, against `jax.numpy`",
    "private_gradient": "`clipped_grad`, against optax at its best microbatch size",
    "guard": "a guarded step of AdamW, against optax",
    "sparse_step": "a sparse training step, against a gather and scatter by hand",
    "bags": "a training step on bags of ids, against PyTorch",
    "k_nearest": "the 10 nearest points, against the faster of FAISS and scikit-learn",
}


def load() -> dict[str, list[Row]]:
    results = json.loads(RESULTS.read_text())
    bags = [row for row in results["bag_step beside PyTorch"] if "over PyTorch" in row]
    return results | {"bags": [{"ratio": row["over PyTorch"]} for row in bags]}


def tables(results: dict[str, list[Row]]) -> dict[str, list[Row]]:
    drawn, steps = results["drawn"], results["steps"]
    results = results | {
        kind: [row for row in steps if row["work"] == kind] for kind in ("MLP", "points")
    }
    columns = lambda name, *keys: [{key: row.get(key, "") for key in keys} for row in results[name]]
    large = [row for row in drawn if row["jax.numpy us"] >= 100]
    return results | {
        "headlines": [
            {key: row[key] for key in ("work", "geometric mean", "worst")}
            for row in _groups(results, HEADLINES)
        ],
        "drawn": [
            {"programs": label} | summary(rows)
            for label, rows in {
                "all": drawn,
                "those that take 100 us or more": large,
                "those of them on a stored operand": [
                    row for row in large if row["operand"] in ("nothing", "reshape")
                ],
                "all, with `JAXNORMS_BACKEND=xla`": results["drawn on xla"],
            }.items()
        ],
        "grid": _groups(
            results,
            {
                "ops": "the four source ops on arguments",
                "after_a_producer": "the same on `1.5 * x + y`",
                "points": "steps with no matrix product",
                "MLP": "steps of an MLP",
                "global_clip": "the global clip of 148 leaves near 192 x 192, against optax",
                "gpt2": "the same of GPT-2's leaves",
                "clipped_sum": "`clipped_sum` of 128 examples, against optax",
                "compile_tree": "compiling the clip of 1000 leaves, against optax",
                "compile_tree on xla": "the same with `JAXNORMS_BACKEND=xla`",
                "compile_examples": "compiling `clipped_sum` of 400 leaves, against optax",
            },
        ),
        "normalisation": [
            {"op": op, "dtype": dtype}
            | summary(
                rows := [
                    r for r in results["normalisation"] if (r["op"], r["dtype"]) == (op, dtype)
                ]
            )
            | {"share of floor %": statistics.median(r["share of floor %"] for r in rows)}
            | {
                "least over PyTorch": min(
                    r["PyTorch"]
                    for r in results["normalisation beside PyTorch"]
                    if (r["op"], r["dtype"]) == (op, dtype)
                )
            }
            for op in ("rms_norm", "layer_norm")
            for dtype in ("float32", "bfloat16")
        ],
        "private_gradient": results["private_gradient"]
        + [
            {"model": f"transformer, length {row['length']}"}
            | {k: v for k, v in row.items() if k != "length"}
            for row in results["sequence_length"]
        ],
        "training": [
            {"work": f"`{name}`"} | row for name in ("guard", "leaf_norms") for row in results[name]
        ],
        "bag_step": columns(
            "bag_step beside PyTorch",
            *("optimizer", "ms", "temporaries MB", "over padded", "over PyTorch", "over FBGEMM"),
        ),
        "bag_heights": [
            {"rows": "over dense"}
            | {f"{row['height']:,}": row["over dense"] for row in results["bag_heights"]}
        ],
        "k_nearest": [
            {key: value for key, value in ten.items() if key != "ratio"}
            | {"k = 100, over the faster": hundred["ratio"]}
            | {"XLA backend: over top_k": xla["over top_k"], "its MB": xla["MB"]}
            for ten, hundred, xla in zip(
                *(results[name] for name in ("k_nearest", "hundred_nearest", "k_nearest on xla")),
                strict=True,
            )
        ],
        "pairwise": [
            {"work": label} | row
            for name, label in [("pairwise", "distances"), ("pairwise_gradient", "with gradients")]
            for row in columns(name, "D", "ms", "over broadcast", "over matmul")
        ],
    }


def plot(results: dict[str, list[Row]], path: Path) -> None:
    """One dot for each cell, and a bar at the geometric mean."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 3.3), layout="constrained")
    axes = figure.subplots()
    for y, name in enumerate(HEADLINES):
        ratios = [row["ratio"] for row in results[name]]
        axes.scatter(ratios, [y] * len(ratios), s=18, alpha=0.4, color="tab:blue", linewidths=0)
        axes.scatter(geometric_mean(ratios), y, s=200, marker="|", color="black")
    axes.axvline(1, color="tab:red", linewidth=1)
    labels = [label.replace("`", "").split(", against")[0] for label in HEADLINES.values()]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xscale="log", xlabel="the peer's time over ours (bar: geometric mean)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    results = load()
    found = tables(results)
    fill = lambda match: f"<!-- {match[1]} -->\n\n{table(found[match[1]])}\n\n<!-- end -->"
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        page.write_text(
            re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S)
        )
    plot(results, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
