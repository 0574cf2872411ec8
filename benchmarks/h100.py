"""Compiles the ops for an H100, with no GPU, and counts kernels and bytes. Nothing is timed.

Counts of bytes say little of time, so they are only printed. It fails if an op waits for the host,
or beyond the limits on launches, memory, products and collectives. It needs the `h100` extra:

    python benchmarks/h100.py
"""

import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import layers
import mesh_steps
import models
import numpy as np
import optax
import private
from cards import (
    cards,
    collective_bytes,
    collectives,
    compiled,
    cost,
    for_devices,
    launched,
    product_seconds,
)
from flax import linen
from formulas import ROW_OPS, broadcast_distances, log_uniform, plain_bag, wide, with_vjp
from timing import Row, table
from whole_steps import UPDATES, update

import jaxnorms

SHAPE = (8192, 4096)
MOST_LAUNCHES = {"retrieval": 300, "vector": 100, "Chamfer": 30}

_best = lambda k: functools.partial(jaxnorms.k_nearest, k=k)
_chamfer = jax.vmap(lambda a, b: jaxnorms.nearest(a, b)[1] + jaxnorms.nearest(b, a)[1])
# A search, and the shapes of its queries and points.
SEARCHES = {
    "retrieval": (_best(10), (1024, 128), (1_000_000, 128)),
    "retrieval of wide vectors": (_best(10), (1024, 768), (100_000, 768)),
    "retrieval for one query": (_best(10), (1, 128), (1_000_000, 128)),
    "vector quantisation": (_best(1), (65_536, 64), (8192, 64)),
    "Chamfer": (_chamfer, (32, 2048, 3), (32, 2048, 3)),
}
# The shapes of a table and of its ids.
TABLE, IDS = (3_000_000, 96), (30_000, 50)
SPLIT_LAYERS = [
    layers.Case("LayerNorm", (32, 1024, 1024)),
    layers.Case("RMSNorm", (32, 1024, 4096)),
    layers.Case("BatchNorm", (256, 56, 56, 64)),
    layers.Case("GroupNorm", (32, 64, 64, 320), 32),
]


def _drawn_retrievals() -> Iterator[tuple[str, tuple[Any, ...], Any]]:
    """The largest one that the limits are for, and others that are drawn below it."""
    rng, metrics = np.random.default_rng(0), ["cosine", "l2", "squared_l2"]
    drawn = [(1024, 1_200_000, 1024, 100, "cosine", "bfloat16")]
    for metric, dtype in itertools.product(metrics, ["bfloat16", "float32"]):
        sizes = (16, 2048), (800_000, 1_200_000), (64, 1024), (1, 100)
        drawn.append((*(log_uniform(rng, *limits) for limits in sizes), metric, dtype))
    for queries, points, features, k, metric, dtype in drawn:
        search = functools.partial(jaxnorms.k_nearest, k=k, metric=metric)
        name = f"retrieval of {k} by {metric}, {queries} x {points} x {features} in {dtype}"
        yield name, (search, (queries, features), (points, features)), dtype


def _searches() -> Iterator[tuple[Row, bool]]:
    """Each search's launches, with every trip of a loop, and whether it is within its limits."""
    named = ((name, search, "float32") for name, search in SEARCHES.items())
    for name, (search, *sets), dtype in itertools.chain(named, _drawn_retrievals()):
        program = compiled(search, *(jax.ShapeDtypeStruct(shape, dtype) for shape in sets))
        kernels = list(launched(program.as_text()))
        launches = sum(count for count, _ in kernels)
        products = sum(count for count, step in kernels if re.search("cublas|gemm", step[4]))
        megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
        row = {"search": name, "launches": launches, "products": products, "MB": megabytes}
        fits = launches <= MOST_LAUNCHES[name.split()[0]] and megabytes <= 1200
        yield row, fits and (products > 0 or sets[0][-1] < 8 or sets[0][0] < 8)


def _plain_distances(x: Any, y: Any) -> Any:
    return broadcast_distances(x, y) ** 0.5


def _table_gradients() -> Iterator[Row]:
    """The temporaries of a table's dense gradient, and the widest floats of the table's shape."""
    ids = jax.ShapeDtypeStruct(IDS, jnp.int32)
    shape = ",".join(map(str, TABLE))
    for read, dtype in itertools.product(
        (jaxnorms.embedding_bag, jaxnorms.embedding_lookup), ("float32", "bfloat16")
    ):
        args = jax.ShapeDtypeStruct(TABLE, dtype), ids
        gradient = lambda table, ids, dout, read=read: jax.vjp(read, table, ids)[1](dout)[0]
        program = compiled(gradient, *args, jax.eval_shape(read, *args))
        yield {
            "gradient of": read.__name__,
            "dtype": dtype,
            "launches": sum(count for count, _ in launched(program.as_text())),
            "MB": program.memory_analysis().temp_size_in_bytes / 1e6,
            "bits of the widest table": max(
                map(int, re.findall(rf"f(\d+)\[{shape}\]", program.as_text()))
            ),
        }


def _private_row(name: str, model: Callable[[], models.Model]) -> Row:
    """The limit on temporaries is the ordinary ones and one and a half times the factors."""
    losses = []
    params, batch = jax.eval_shape(lambda: (losses.append((made := model())[2]), made[:2])[1])
    figures = []
    for form in (private.ours, private.ordinary):
        program = compiled(functools.partial(form, losses[0]), params, *batch)
        held = program.memory_analysis().temp_size_in_bytes / 1e6
        figures.append((product_seconds(program.as_text()), held))
    text = jaxnorms.clipped_grad(losses[0], 1.0, batch_argnums=1).explain(params, *batch)
    factors = int(re.search(r"([\d,]+) bytes$", text)[1].replace(",", "")) / 1e6
    (products, held), ordinary = figures
    return {
        "model": name,
        "products over ordinary": products / ordinary[0],
        "MB": held,
        "ordinary MB": ordinary[1],
        "limit MB": ordinary[1] + 1.5 * factors,
    }


Program = tuple[str, Any, Any, list[Any]]


def _with_and_without_vjp(name: str, ours: Any, plain: Any, args: list[Any]) -> Iterator[Program]:
    yield name, ours, plain, args
    forms = (functools.partial(with_vjp, f) for f in (ours, plain))
    yield f"{name} and VJP", *forms, [jax.eval_shape(ours, *args), *args]


def _programs() -> Iterator[Program]:
    array = lambda shape, dtype=jnp.bfloat16: jax.ShapeDtypeStruct(shape, dtype)
    for name, (ours, plain, others) in ROW_OPS.items():
        args = [array(SHAPE), *(array(SHAPE[-rank:]) for rank in others)]
        yield from _with_and_without_vjp(name, ours, plain, args)
    points = [array((2048, 128), jnp.float32), array((1024, 128), jnp.float32)]
    bags = [array((100_000, 64), jnp.float32), array((4096, 50), jnp.int32)]
    vector_norm = lambda x, ord: jnp.linalg.vector_norm(wide(x), ord=ord).astype(x.dtype)
    for name, ours, plain, args in [
        ("pairwise", jaxnorms.pairwise_squared_l2_distance, broadcast_distances, points),
        ("pairwise_distance", jaxnorms.pairwise_distance, _plain_distances, points),
        ("embedding_bag", jaxnorms.embedding_bag, plain_bag, bags),
        *(
            (
                f"lp_norm of order {order}",
                *(functools.partial(f, ord=order) for f in (jaxnorms.lp_norm, vector_norm)),
                [array(SHAPE)],
            )
            for order in (3, math.inf)
        ),
        (
            "weighted mean",
            lambda x, w: jaxnorms.reduce_mean(x, weights=w),
            lambda x, w: jnp.average(wide(x), weights=wide(w)).astype(x.dtype),
            [array(SHAPE)] * 2,
        ),
    ]:
        yield from _with_and_without_vjp(name, ours, plain, args)
    for name, case in [
        ("batch_norm", layers.Case("BatchNorm", (256, 56, 56, 64))),
        ("group_norm", layers.Case("GroupNorm", (32, 64, 64, 320), 32)),
    ]:
        forms = (functools.partial(case.apply, m, jnp.bfloat16) for m in (jaxnorms.linen, linen))
        weights = [array(case.shape[-1:], jnp.float32)] * 2
        yield from _with_and_without_vjp(name, *forms, [array(case.shape), *weights])
    tree = [array(shape, jnp.float32) for shape in models.gpt2_shapes()]
    for name, pair in UPDATES.items():
        steps = (
            lambda params, states, grads, i=i, own=own: update(own, (params, states[i]), grads)
            for i, own in enumerate(pair)
        )
        yield f"{name} on GPT-2", *steps, [tree, [jax.eval_shape(x.init, tree) for x in pair], tree]
    for name in ("MLP", "transformer"):
        params, batch, loss = private.MODELS[name]()
        forms = (functools.partial(f, loss) for f in (private.ours, private.all_at_once))
        yield f"clipped_grad of the {name}", *forms, [params, *batch]


def _traffic(name: str, ours: Any, plain: Any) -> Row:
    row: Row = {"on four cards": name, "our kernels": ours.as_text().count("xla.gpu.ptx")}
    for side, program in {"ours": ours, "plain": plain}.items():
        kinds = sorted(collectives(program.as_text()).items())
        row[side] = ", ".join(f"{count} {kind}" for kind, count in kinds)
        row[f"{side}, bytes"] = collective_bytes(program.as_text())
    return row


def _on_four_cards() -> Iterator[tuple[Row, list[str]]]:
    """The collectives of each program beside plain JAX's, and where it falls short."""
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.sharding.Mesh(cards(4).devices.reshape(2, 2), ("data", "model"), (kind,) * 2)
        for plan in mesh_steps.PLANS:
            sides = mesh_steps.OURS, mesh_steps.PLAIN
            pair = [mesh_steps.Step(x, mesh_steps.LARGE, plan).compiled(mesh) for x in sides]
            yield _traffic(f"{plan} step, {kind.name}", *pair), mesh_steps.shortfalls(*pair)

        def array(shape: Any, dtype: Any, *spec: Any, mesh: Any = mesh) -> Any:
            return jax.ShapeDtypeStruct(
                shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec))
            )

        for case in SPLIT_LAYERS:
            x, weight = (
                array(case.shape, jnp.bfloat16, mesh.axis_names),
                array(case.shape[-1:], "float32"),
            )
            forms = (
                functools.partial(case.apply, m, jnp.bfloat16) for m in (jaxnorms.linen, linen)
            )
            pair = [
                for_devices(functools.partial(with_vjp, f), x, x, weight, weight) for f in forms
            ]
            row = _traffic(f"{case.layer} and VJP, {kind.name}", *pair)
            fits = row["our kernels"] and collectives(pair[0].as_text()).keys() == {"all-reduce"}
            yield row, [] if fits else ["it has a gather, or no kernel of ours"]

        last = lambda shape: (*[None] * (len(shape) - 1), ("data", "model"))
        tree = [array(shape, "float32", *last(shape)) for shape in models.gpt2_shapes()]
        clips = jaxnorms.optim.clip_by_global_norm(1.0), optax.clip_by_global_norm(1.0)
        pair = [for_devices(x.update, tree, optax.EmptyState()) for x in clips]
        row = _traffic(f"clip of GPT-2's tree, {kind.name}", *pair)
        yield row, [] if row["ours"] == "1 all-reduce" else ["it has more than one all-reduce"]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    rows: list[Row] = []
    missed = []
    for name, ours, plain, args in _programs():
        found, limit = cost(ours, *args), cost(plain, *args)
        rows.append({"program": name, "ours": str(found), "plain": str(limit)})
        if found.branches:
            missed.append(f"{name} has a branch or a loop")
    searches = list(_searches())
    missed += [str(row) for row, fits in searches if not fits]
    gradients = [_private_row(*model) for model in models.LARGE.items()]
    missed += [
        str(r) for r in gradients if r["products over ordinary"] > 1.6 or r["MB"] > r["limit MB"]
    ]
    dense = list(_table_gradients())
    missed += [str(row) for row in dense if row["MB"] > 100]
    split = list(_on_four_cards())
    missed += [f"{row['on four cards']}: {reason}" for row, reasons in split for reason in reasons]
    for found in (rows, [row for row, _ in searches], gradients, dense, [row for row, _ in split]):
        print(table(found), end="\n\n")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
