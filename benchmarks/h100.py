"""Compiles the ops for an H100, with no GPU, and counts kernels and bytes. Nothing is timed.

It fails if an op moves more bytes than its plain formula. It needs `jax[cuda13]` and Flax:

    python benchmarks/h100.py [--out results.json]
"""

import argparse
import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import accelerator
import images
import jax
import jax.numpy as jnp
import models
import private
import shapes
from flax import linen
from formulas import ROW_OPS, plain_bag, wide, with_vjp
from jax.experimental import topologies
from report import store
from timing import Row, table
from training import GUARDS
from trees import clip_tree, update

import jaxnorms

SHAPE = (8192, 4096)
SLACK = 1.01  # a safe norm keeps a few more numbers for each row
# These miss that limit, and are held to what they move today.
EXCEPTIONS = {
    "pairwise_distance": 2.5,  # the sums at three scales are written out
    "pairwise_distance and VJP": 1.6,
    "group_norm": 1.02,  # a sample of the image is read first
    "embedding_bag and VJP": 1.5,  # the sums of rows that are hit often take a second scatter
}
PEAKS = {"16 bits": 800e12, "TF32": 400e12, "float32": 60e12}  # operations a second
MOST_LAUNCHES = {"retrieval": 300, "vector quantisation": 100, "Chamfer": 30}
_NAME = re.compile(r"%[\w.-]+")
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_NOT_KERNELS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


class Cost(NamedTuple):
    kernels: int
    megabytes: float
    branches: int

    def __str__(self) -> str:
        return f"{self.kernels} / {self.megabytes:.0f}"


@functools.cache
def _sharding() -> Any:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=config)
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, "gpu"), jax.P())


def _bytes(types: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def _sliced_bytes(module: str, attributes: str) -> dict[int, float]:
    """What a fusion reads of each operand, by position. That is infinite unless it only slices."""
    steps = _body(module, _called(attributes, "calls"))

    def read(name: str) -> float:
        users = [step for step in steps if name in _NAME.findall(step[3])]
        each = (
            _bytes(types) if kind == "slice" else read(user) if kind == "bitcast" else math.inf
            for user, types, kind, *_ in users
        )
        return sum(each) if users else math.inf

    return {int(number): read(name) for name, _, kind, number, _ in steps if kind == "parameter"}


def compiled(fun: Callable[..., Any], *args: Any, **options: Any) -> Any:
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding()), args
    )
    return jax.jit(fun, **options).lower(*abstract).compile()


def _body(module: str, name: str) -> list[tuple[str, ...]]:
    start = re.search(rf"\n(ENTRY )?{re.escape(name)} \(", module).start()
    return _INSTRUCTION.findall(module[start : module.index("\n}", start)])


def _called(attributes: str, key: str) -> str:
    return _NAME.findall(attributes.partition(f"{key}=")[2])[0]


def launched(module: str, name: str | None = None) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each kernel of the usual path, after the number of times that it runs.

    That path takes a branch's shortest side, and no trip of a loop whose length depends on data.
    """
    for step in _body(module, name or _NAME.findall(module.partition("\nENTRY")[2])[0]):
        kind, rest = step[2], step[4]
        if kind == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            inner = launched(module, _called(rest, "body" if trips else "condition"))
            yield from ((count * int(trips[1] if trips else 1), x) for count, x in inner)
        elif kind == "conditional":
            sides = _NAME.findall(rest)
            yield from min((list(launched(module, side)) for side in sides), key=len)
        elif kind == "call":
            yield from launched(module, _called(rest, "to_apply"))
        elif kind not in _NOT_KERNELS:
            yield 1, step


def cost(fun: Callable[..., Any], *args: Any) -> Cost:
    """A kernel is taken to move all of its results, and of each operand all or a fixed slice."""
    text = compiled(fun, *args).as_text()
    # A library call's last result is its workspace.
    sizes = {
        name: _bytes(re.sub(r"s8\[\d+\]", "", types) if kind == "custom-call" else types)
        for name, types, kind, *_ in _INSTRUCTION.findall(text)
    }
    kernels, moved = 0, 0
    for count, (name, _, kind, operands, rest) in launched(text):
        sliced = _sliced_bytes(text, rest) if kind == "fusion" else {}
        reads = {x: sliced.get(i, sizes[x]) for i, x in enumerate(_NAME.findall(operands))}
        kernels += count
        moved += count * (sizes[name] + sum(min(read, sizes[x]) for x, read in reads.items()))
    return Cost(kernels, moved / 1e6, len(re.findall(r" (?:conditional|while)\(", text)))


def _searches() -> Iterator[tuple[Row, bool]]:
    """Each search's launches, with every trip of a loop, and whether it is within its limits."""
    for name, (search, *sets) in accelerator.SEARCHES.items():
        program = compiled(search, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in sets))
        kernels = list(launched(program.as_text()))
        launches = sum(count for count, _ in kernels)
        products = sum(count for count, step in kernels if re.search("cublas|gemm", step[4]))
        megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
        row = {"search": name, "launches": launches, "products": products, "MB": megabytes}
        fits = launches <= MOST_LAUNCHES.get(name, math.inf) and megabytes <= 1200
        yield row, fits and (products > 0 or sets[0][-1] < 8 or sets[0][0] < 8)


def _table_gradients() -> Iterator[Row]:
    """The temporaries of a table's dense gradient, and the widest floats of the table's shape."""
    ids = jax.ShapeDtypeStruct(accelerator.IDS, jnp.int32)
    shape = ",".join(map(str, accelerator.TABLE))
    for read, dtype in itertools.product(
        (jaxnorms.embedding_bag, jaxnorms.embedding_lookup), ("float32", "bfloat16")
    ):
        args = jax.ShapeDtypeStruct(accelerator.TABLE, dtype), ids
        gradient = functools.partial(accelerator.table_gradient, read)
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


def product_seconds(module: str) -> float:
    """How long the matrix products would take at the card's peak for their operands."""
    types = {name: kind for name, kind, *_ in _INSTRUCTION.findall(module)}
    shape = lambda kind: list(map(int, re.findall(r"\d+", re.search(r"\[(.*?)\]", kind)[1])))
    seconds = 0.0
    for count, step in launched(module):
        inner = _body(module, _called(step[4], "calls")) if step[2] == "fusion" else [step]
        for _, result, _, operands, rest in inner:
            if summed := re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)(.*?)[}\]]', rest):
                left = types[_NAME.findall(operands)[0]]
                depth = math.prod(shape(left)[int(axis)] for axis in re.findall(r"\d+", summed[1]))
                exact = "highest" in rest.lower()
                peak = PEAKS["16 bits" if "16[" in left else "float32" if exact else "TF32"]
                seconds += count * 2 * math.prod(shape(result)) * depth / peak
    return seconds


def _private_row(name: str, model: Callable[[], models.Model]) -> Row:
    """The limit on temporaries is the ordinary ones and one and a half times the factors."""
    losses = []
    params, batch = jax.eval_shape(lambda: (losses.append((made := model())[2]), made[:2])[1])
    figures = []
    for form in (private.ours, private.ordinary):
        start = time.perf_counter()
        program = compiled(functools.partial(form, losses[0]), params, *batch)
        seconds = time.perf_counter() - start
        held = program.memory_analysis().temp_size_in_bytes / 1e6
        figures.append((product_seconds(program.as_text()), held, seconds))
    text = jaxnorms.clipped_grad(losses[0], 1.0).explain(params, *batch)
    factors = int(re.search(r"([\d,]+) bytes$", text)[1].replace(",", "")) / 1e6
    (products, held, seconds), ordinary = figures
    return {
        "model": name,
        "products over ordinary": products / ordinary[0],
        "MB": held,
        "ordinary MB": ordinary[1],
        "limit MB": ordinary[1] + 1.5 * factors,
        "compile over ordinary": seconds / ordinary[2],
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
    distances = lambda x, y: jnp.sum(jnp.square(x[:, None] - y), -1)
    points = [array((2048, 128), jnp.float32), array((1024, 128), jnp.float32)]
    bags = [array((100_000, 64), jnp.float32), array((4096, 50), jnp.int32)]
    vector_norm = lambda x, ord: jnp.linalg.vector_norm(wide(x), ord=ord).astype(x.dtype)
    for name, ours, plain, args in [
        ("pairwise", jaxnorms.pairwise_squared_l2_distance, distances, points),
        (
            "pairwise_distance",
            jaxnorms.pairwise_distance,
            lambda *xs: distances(*xs) ** 0.5,
            points,
        ),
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
    for name, shape, groups in [
        ("batch_norm", (256, 56, 56, 64), None),
        ("group_norm", (32, 64, 64, 320), 32),
    ]:
        forms = (images.flax_layer(m, groups, jnp.bfloat16) for m in (jaxnorms.linen, linen))
        weights = [array(shape[-1:], jnp.float32)] * 2
        yield from _with_and_without_vjp(name, *forms, [array(shape), *weights])
    tree = [array(shape, jnp.float32) for shape in shapes.gpt2()]
    yield (
        "global clip of GPT-2",
        *(functools.partial(clip_tree, name) for name in ("ours", "optax")),
        [tree],
    )
    guards = GUARDS["ours"], GUARDS["where"]
    states = [jax.eval_shape(optimizer.init, tree) for optimizer in guards]
    steps = (
        lambda params, states, grads, i=i, guard=guard: update(guard, (params, states[i]), grads)
        for i, guard in enumerate(guards)
    )
    yield "guard of AdamW on GPT-2", *steps, [tree, states, tree]
    for name in ("MLP", "transformer"):
        params, batch, loss = private.MODELS[name]()
        forms = (functools.partial(f, loss) for f in (private.ours, private.all_at_once))
        yield f"clipped_grad of the {name}", *forms, [params, *batch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    out = parser.parse_args().out
    jax.config.update("jax_platforms", "cpu")
    rows: list[Row] = []
    missed = []
    for name, ours, plain, args in _programs():
        found, limit = cost(ours, *args), cost(plain, *args)
        rows.append({"program": name, "ours": str(found), "plain": str(limit)})
        if found.megabytes > EXCEPTIONS.get(name, SLACK) * limit.megabytes or found.branches:
            missed.append(f"{name}: {found!r}, against {limit!r}")
        if name in ("rms_norm", "layer_norm", "l2_normalize", "clip of rows") and found.kernels > 1:
            missed.append(f"{name} is not one kernel")
    searches = list(_searches())
    missed += [str(row) for row, fits in searches if not fits]
    gradients = [_private_row(*model) for model in models.LARGE.items()]
    missed += [
        str(r) for r in gradients if r["products over ordinary"] > 1.6 or r["MB"] > r["limit MB"]
    ]
    dense = list(_table_gradients())
    missed += [str(row) for row in dense if row["MB"] > 100]
    tables = {
        "h100": rows,
        "h100_search": [row for row, _ in searches],
        "h100_private": gradients,
        "h100_tables": dense,
    }
    for name, found in tables.items():
        print(table(found), end="\n\n")
        if out:
            store(out, name, found)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
