"""Compiles programs for H100s with no GPU, and reads what XLA made of them."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

PEAKS = {"16 bits": 800e12, "TF32": 400e12, "float32": 60e12}  # operations a second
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
def cards(count: int) -> jax.sharding.Mesh:
    """A mesh of H100s, whose one axis is called "cards"."""
    config = Path(__file__).with_name("h100.txtpb").read_text()
    options = {"platform": "cuda", "topology": f"1x1x{count}", "target_config": config}
    return jax.sharding.Mesh(topologies.get_topology_desc(**options).devices, "cards")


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


def compiled(fun: Callable[..., Any], *args: Any, count: int = 1, specs: Any = None) -> Any:
    """For that many cards, with one spec for each argument. By default none is split."""

    def placed(spec: Any, tree: Any) -> Any:
        sharding = jax.NamedSharding(cards(count), spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    return jax.jit(fun).lower(*map(placed, specs or [jax.P()] * len(args), args)).compile()


def for_devices(fun: Callable[..., Any], *args: Any) -> Any:
    """Compiles for the devices of the arguments' mesh, with no limit on what one all-reduce holds.

    By default XLA packs gradients into buckets of 30 MB, whose number depends on their order.
    """
    traced = jax.jit(fun).trace(*args)
    if jax.tree.leaves(args)[0].sharding.mesh.devices.flat[0].platform == "cpu":
        return traced.lower().compile()
    options = {"xla_gpu_all_reduce_combine_threshold_bytes": 1 << 31}
    # On an Explicit mesh, JAX would otherwise look for a real GPU.
    return traced.lower(lowering_platforms=("cuda",)).compile(options)


def _collectives(module: str) -> Iterator[tuple[str, str]]:
    """One that is asynchronous counts where it ends, since its start also lists its operands."""
    ends = re.compile(r"(all-\w+|all-to-all|collective-permute|reduce-scatter)(-done)?")
    for _, types, kind, *_ in _INSTRUCTION.findall(module):
        if found := ends.fullmatch(kind):
            yield found[1], types


def collectives(module: str) -> collections.Counter[str]:
    """How many there are of each kind."""
    return collections.Counter(kind for kind, _ in _collectives(module))


def collective_bytes(module: str) -> int:
    """The size of the results of all collectives."""
    return sum(_bytes(types) for _, types in _collectives(module))


def atomic_sums(module: str) -> int:
    """How many scatters add floats to places that may repeat, which a card does in any order."""
    scatters = re.findall(r"= (?:b?f|c)\d+\S* scatter\(.*", module)
    joins = [_called(x, "to_apply") for x in scatters if "unique_indices=true" not in x]
    return sum(step[2] == "add" for name in joins for step in _body(module, name))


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
