"""Compiles the ops for an H100, with no GPU, and checks what their kernels read. Nothing is timed.

It needs `jax[cuda13]` and optax:  python benchmarks/h100.py
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import shapes
from jax.experimental import topologies
from timing import Row, table

import jaxnorms

SHAPE = (8192, 4096)
_NOT_KERNELS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


def inspect(fun: Callable[..., Any], leaves: list[shapes.Shape], device: Any) -> Row:
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "gpu"), jax.P())
    args = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in leaves]
    compiled = jax.jit(fun).lower(*args).compile()
    text = compiled.as_text()
    entry = text[text.index("\nENTRY") :]
    inputs, kernels, reads = set(), 0, 0
    for name, kind, operands in re.findall(r"(%\S+) = .*? ([a-z-]+)\((.*?)\)", entry):
        uses = len(inputs & set(re.findall(r"%[\w.-]+", operands)))
        if kind == "parameter" or (kind == "bitcast" and uses):
            inputs.add(name)
        elif kind not in _NOT_KERNELS:
            kernels, reads = kernels + 1, reads + uses
    return {
        "kernels": kernels,
        "reads of each input": reads / len(leaves),
        "branches": len(re.findall(r" (?:conditional|while)\(", text)),
        "temporaries MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    config = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=config)
    pairwise = lambda x, y: jnp.sum(jaxnorms.pairwise_squared_l2_distance(x, y) ** 2)
    theirs = lambda *xs: optax.clip_by_global_norm(1.0).update(xs, ())[0]
    once, twice = {"reads of each input": 1}, {"reads of each input": 2}
    programs = {
        "l1_norm": (jaxnorms.l1_norm, [SHAPE], once),
        "reduce_mean": (jaxnorms.reduce_mean, [SHAPE], once),
        "l2_norm": (jaxnorms.l2_norm, [SHAPE], once),
        "l2_norm of each row": (lambda x: jaxnorms.l2_norm(x, 1), [SHAPE], once),
        "squared_l2_distance": (jaxnorms.squared_l2_distance, [SHAPE] * 2, once),
        "clip_by_norm": (lambda x: jaxnorms.clip_by_norm(x, 1.0), [SHAPE], twice),
        "clip of each row": (lambda x: jaxnorms.clip_by_norm(x, 1.0, 1), [SHAPE], twice),
        "clipped_sum": (lambda x: jaxnorms.clipped_sum(x, 1.0), [SHAPE], twice),
        "pairwise with gradients": (
            jax.value_and_grad(pairwise, (0, 1)),
            [(2048, 128), (1024, 128)],
            {},
        ),
        "global clip of GPT-2": (
            lambda *xs: jaxnorms.clip_by_global_norm(xs, 1.0),
            shapes.gpt2(),
            {"kernels": 220},
        ),
        "the same in optax": (theirs, shapes.gpt2(), {}),
    }
    rows, missed = [], []
    for name, (fun, leaves, limits) in programs.items():
        row = inspect(fun, leaves, topology.devices[0])
        limits = limits | {"branches": 0, "temporaries MB": 16 * 2048 * 1024 / 1e6}
        missed += [f"{name}: {key} above {most}" for key, most in limits.items() if row[key] > most]
        rows.append({"program": name} | row)
    print(table(rows))
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
