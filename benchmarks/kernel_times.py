"""Times programs on a card by the sum of their kernels, which leaves the host's time out."""

import contextlib
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check_relative

from jaxnorms._triton import support

ROUNDS = 3
# This many cells are compiled in parallel, and then timed one by one with nothing else running.
BATCH = 16


@dataclasses.dataclass(frozen=True)
class Arg:
    """Normal values, or with `below` ids that are uniform or follow Zipf's law."""

    shape: tuple[int, ...]
    dtype: Any = np.float32
    scale: float = 1.0
    shift: float = 0.0
    below: int = 0
    zipf: bool = False

    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, np.int32 if self.below else jnp.dtype(self.dtype))

    def make(self, seed: int) -> jax.Array:
        rng = np.random.default_rng(seed)
        if self.below:
            ids = rng.zipf(1.2, self.shape) if self.zipf else rng.integers(2**31, size=self.shape)
            return jnp.asarray(ids % self.below, np.int32)
        # A key of this kind draws the largest arrays in a fraction of the default's time.
        normal = jax.random.normal(jax.random.key(seed, impl="rbg"), self.shape)
        return (normal * self.scale + self.shift).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Cell:
    """One piece of work.

    Attributes:
        family: The row of the summary that it counts in.
        name: What tells it from the others of its family.
        args: Trees of `Arg`.
        forms: JAX functions by name, among them "ours" and "plain".
        torch: Maps `torch` and the arguments as tensors to a function of nothing.
        states: For a training step, maps each form's name to a function from the first argument to
            a state. The form then takes that in the argument's place, and returns the next one.
        checked: Whether "ours" and "plain" give the same values.
    """

    family: str
    name: str
    args: tuple[Any, ...]
    forms: Mapping[str, Callable[..., Any]]
    torch: Callable[..., Callable[[], Any]] | None = None
    states: Mapping[str, Callable[..., Any]] | None = None
    checked: bool = True


def _lowered(cell: Cell) -> Iterator[tuple[str, Any]]:
    """The form "xla" is ours with the Triton kernels off."""
    first, *rest = jax.tree.map(Arg.type, cell.args)
    for name in [*cell.forms, "xla"]:
        own = "ours" if name == "xla" else name
        state = jax.eval_shape(cell.states[own], first) if cell.states else first
        program = jax.jit(
            functools.partial(cell.forms[own]), donate_argnums=[0] * bool(cell.states)
        )
        off = mock.patch.object(support, "obstacle", lambda _: "they are timed without")
        with off if name == "xla" else contextlib.nullcontext():
            lowered = program.lower(state, *rest)
        yield name, lowered


def _kernels(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel. On a CPU, the whole call stands for one."""
    if jax.default_backend() == "cpu":
        start = time.perf_counter()
        call()
        return [("call", 1e6 * (time.perf_counter() - start))]
    # JAX's public profiler of kernels takes only functions that it can jit, so not PyTorch's.
    from jax._src.lib import mosaic_gpu

    mosaic_gpu._mosaic_gpu_ext._cupti_init()
    try:
        call()
    finally:
        found = mosaic_gpu._mosaic_gpu_ext._cupti_get_timings(False)
    return [(name[:48], round(1e3 * milliseconds, 1)) for name, milliseconds in found]


def _runner(cell: Cell, name: str, program: Any, args: Sequence[Any]) -> Callable[[], Any]:
    if not cell.states:
        return lambda: jax.block_until_ready(program(*args))
    state = jax.jit(cell.states["ours" if name == "xla" else name])(jax.tree.map(jnp.copy, args[0]))

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(program(state, *args[1:]))

    return step


def _in_torch(cell: Cell, args: Sequence[Any]) -> Callable[[], Any] | None:
    if not (cell.torch and importlib.util.find_spec("torch")):
        return None
    import torch

    if jax.default_backend() != "cpu" and not torch.cuda.is_available():
        return None
    call = cell.torch(torch, *jax.tree.map(torch.from_dlpack, args))
    return lambda: (call(), torch.cuda.is_available() and torch.cuda.synchronize())


def _timed(cell: Cell, programs: Mapping[str, Any]) -> Row:
    leaves, tree = jax.tree.flatten(cell.args)
    args = tree.unflatten([arg.make(seed) for seed, arg in enumerate(leaves)])
    calls = {name: _runner(cell, name, program, args) for name, program in programs.items()}
    if cell.checked:
        some = lambda name: [x.ravel()[:1_000_000] for x in jax.tree.leaves(calls[name]())]
        for name in ("ours", "xla"):
            check_relative(some(name), some("plain"), jnp.bfloat16)
    if peer := _in_torch(cell, args):
        calls["PyTorch"] = peer
    # The contenders take turns, and the first turn only warms up.
    _, *turns = ({name: _kernels(call) for name, call in calls.items()} for _ in range(ROUNDS + 1))
    times = {name: np.median([sum(t for _, t in turn[name]) for turn in turns]) for name in calls}
    ratios = {f"over {name}": t / times["ours"] for name, t in times.items() if name != "ours"}
    return {"us": times["ours"]} | ratios | {"kernels": turns[-1]}


def measure(cells: Sequence[Cell]) -> Iterator[Row]:
    """A cell that fails gives its error, so that one fault does not cost a run on a card."""
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(cells), BATCH):
            batch = cells[start : start + BATCH]
            jobs = [{name: pool.submit(x.compile) for name, x in _lowered(cell)} for cell in batch]
            for job in (job for forms in jobs for job in forms.values()):
                job.exception()
            for cell, forms in zip(batch, jobs, strict=True):
                try:
                    row = _timed(cell, {name: job.result() for name, job in forms.items()})
                except Exception as error:
                    row = {"failed": repr(error)[:500]}
                yield {"family": cell.family, "cell": cell.name} | row
