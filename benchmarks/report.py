"""Writes the manual's tables and its plot from one stored run.

    python benchmarks/report.py

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of `tables`.
"""

import json
import re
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


def load() -> dict[str, list[Row]]:
    """The stored benchmarks, and the selections of their cells that the manual reports."""
    results = json.loads(RESULTS.read_text())
    where = lambda name, keep: [row for row in results[name] if keep(row)]
    ratios = lambda name, key: [{"ratio": row[key]} for row in results[name] if key in row]
    large = lambda row: row["jax.numpy us"] >= 100
    return results | {
        "drawn large": where("drawn", large),
        "stored": where(
            "drawn", lambda row: large(row) and row["operand"] in ("nothing", "reshape")
        ),
        "drawn layers": where("drawn", lambda row: row["op"] in ("rms_norm", "layer_norm")),
        "layers over PyTorch": ratios("normalisation beside PyTorch", "PyTorch"),
        "images": results["image_norms"],
        "images in float32": where("image_norms", lambda row: row["dtype"] == "float32"),
        "drawn images": where("image_norms", lambda row: row["source"] == "drawn"),
        "images over PyTorch": ratios("image_norms on the oldest JAX", "PyTorch"),
        "masked": where("masks_and_evaluation", lambda row: "evaluation" not in row["layer"]),
        "evaluation": where("masks_and_evaluation", lambda row: "evaluation" in row["layer"]),
        "converted": results["converted_step on the oldest JAX"],
        "over apply_if_finite": ratios("guard", "over apply_if_finite"),
        "bags": ratios("bag_step beside PyTorch", "over PyTorch"),
        **{row["model"]: [row] for row in results["whole_step"]},
    }


HEADLINES = {
    "transformer": "a transformer's whole step, against plain JAX and optax",
    "CNN": "a CNN's whole step",
    "recommender": "a recommender's whole step, against a sparse step by hand",
    "drawn": "single ops in programs drawn at random, against `jax.numpy`",
    "ops": "the four core ops on large arrays in memory",
    "after_a_producer": "the four core ops on `1.5 * x + y`",
    "drawn layers": "`rms_norm` and `layer_norm` in drawn programs",
    "normalisation": "the two layers alone with their VJPs, on chosen shapes",
    "images": "`batch_norm` and `group_norm` alone with their VJPs, against Flax",
    "converted": "a Flax ResNet's whole step after `convert`",
    "guard": "a guarded step of AdamW, against a skip by `jnp.where`",
    "bags": "a training step on bags of ids, against PyTorch",
    "k_nearest": "the 10 nearest points, against the faster of two flat FAISS indices",
    "few_features": "the same in 2 to 6 dimensions, against SciPy's `KDTree`",
}
# Each of these tables has a row for each selection of cells.
SUMMARIES = {
    "drawn": {
        "drawn": "all drawn programs",
        "drawn large": "those that take 100 us or more",
        "stored": "those of them on a stored operand",
        "drawn on xla": "all, with `JAXNORMS_BACKEND=xla`",
        "ops": "the four core ops on arguments of 250 x 260 to 3000 x 2100",
        "after_a_producer": "the same on `1.5 * x + y`",
    },
    "clipping": {
        "guard": "`guard`, on 148 small leaves and on GPT-2's",
        "over apply_if_finite": "the same against `apply_if_finite`",
        "global_clip": "the global clip of 148 leaves near 192 x 192",
        "gpt2": "the same of GPT-2's leaves",
        "leaf_norms": "`leaf_norms`, against `jax.tree.map(jnp.linalg.norm, tree)`",
        "clipped_sum": "`clipped_sum` of 128 examples",
        "compile_tree": "compiling the clip of 1000 leaves",
        "compile_tree on xla": "the same with `JAXNORMS_BACKEND=xla`",
    },
    "layers": {
        "drawn layers": "in drawn programs, against `jax.numpy`",
        "normalisation": "alone on chosen shapes, against `jax.numpy`",
        "layers over PyTorch": "the same against PyTorch",
        "transformer_step": "a transformer's gradient, against Flax's layer",
    },
    "images": {
        "images": "against Flax's layer",
        "images in float32": "those in float32",
        "drawn images": "those on drawn shapes",
        "images over PyTorch": "all, against PyTorch in its faster memory format",
    },
    "modes": {
        "forward_mode": "`jax.jvp`, against `jax.numpy` or Flax",
        "masked": "the modules with a mask, against Flax",
        "evaluation": "`BatchNorm` in evaluation, against Flax",
    },
}
BANDWIDTH_COLUMNS = ("work", "GB/s", "share %", "share % in reused memory", "jax.numpy")
# The H100 programs that miss the limit on bytes, and those of whole trees.
H100_ROWS = re.compile("pairwise_distance|embedding_bag and|batch_|group_|GPT-2|clipped_grad")


def tables(results: dict[str, list[Row]]) -> dict[str, list[Row]]:
    summaries = lambda labels: [
        {"work": label} | summary(results[name]) for name, label in labels.items()
    ]
    columns = lambda rows, *keys: [{key: row.get(key, "") for key in keys} for row in rows]
    private = results["private_gradient"]
    longer = [
        {"model": f"transformer, length {row['length']}"} | row
        for row in results["sequence_length"]
    ]
    lookups = [
        {"step": f"lookup, {row['optimizer']}", "ms": row["sparse ms"]} | row
        for row in results["sparse_step"]
        if row["height"] > 3000
    ]
    bags = [
        {"step": f"bags, {row['optimizer']}", "height": 1_000_000}
        | row
        | {"ratio": row.get("over PyTorch") or row["over FBGEMM"]}
        for row in results["bag_step beside PyTorch"]
    ]
    searches = zip(
        results["k_nearest"] + results["hard_searches"],
        results["k_nearest on xla"] + results["hard_searches on xla"],
        strict=True,
    )
    return {name: summaries(labels) for name, labels in SUMMARIES.items()} | {
        "headlines": columns(summaries(HEADLINES), "work", "geometric mean", "worst"),
        "private headlines": [
            {
                "model": row["model"],
                "optax's time over ours": row["ratio"],
                "our time over that of an ordinary gradient": row["time over ordinary"],
            }
            for row in private
        ],
        "whole_step": results["whole_step"] + results["converted"],
        "large": results["large"],
        "bandwidth": columns(results["bandwidth"], *BANDWIDTH_COLUMNS),
        "private_gradient": columns(private + longer, *private[0]),
        "sparse": columns(
            lookups + bags, "step", "height", "ms", "temporaries MB", "over dense", "ratio"
        ),
        "k_nearest": [
            {key: value for key, value in native.items() if key != "ratio"}
            | {"XLA backend over top_k": xla["over top_k"]}
            for native, xla in searches
        ],
        "few_features": results["few_features"],
        "h100_private": results["h100_private"],
        "h100_search": results["h100_search"],
        "h100_distances": results["h100_distances"],
        "h100_tables": results["h100_tables"],
        "rounded_step": results["rounded_step"],
        "h100": [row for row in results["h100"] if H100_ROWS.search(row["program"])],
    }


def plot(results: dict[str, list[Row]], path: Path) -> None:
    """One dot for each cell, and a bar at the geometric mean."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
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
