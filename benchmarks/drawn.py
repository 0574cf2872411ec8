"""Programs drawn from a seed, so that nothing can be fitted to them.

    python benchmarks/drawn.py SEED [NUMBER or OP ...]   some or all of one seed's programs

Seeds below 135 are for tuning. Report on others.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from formulas import OPS, Case, Shape, draw_shape, log_uniform, wide
from timing import Row, check_relative, keep_freed_memory, native_scratch, race, summary, table

import jaxnorms

PROGRAMS = 150
SEEDS = (135, 136, 137)
DTYPES = [jnp.float32] * 6 + [jnp.bfloat16] * 3 + [jnp.float16]
SETTINGS = ["alone", "grad", "vmap", "scan", "helper"]
DEPTH = 24

# The shapes of the arguments that give an operand of shape `s`, and what is done with them.
PRODUCERS: dict[str, Callable[[Shape], tuple[list[Shape], Callable[..., Any]]]] = {
    "nothing": lambda s: ([s], lambda a: a),
    "arithmetic": lambda s: ([s, s], lambda a, b: 1.5 * a - b),
    "slice": lambda s: ([(*s[:-1], s[-1] + 3)], lambda a: a[..., 1:-2]),
    "transpose": lambda s: ([s[::-1]], lambda a: a.T),
    "reshape": lambda s: ([(math.prod(s),)], lambda a: a.reshape(s)),
    "broadcast": lambda s: ([(*s[:-1], 1), s[-1:]], lambda a, b: abs(a - b)),
    "product": lambda s: ([(*s[:-1], DEPTH), (DEPTH, s[-1])], lambda a, b: a @ b),
}
# Only `fusible_operands` has the last, which needs a shape of rank 3.
ALL_PRODUCERS = PRODUCERS | {
    "outer difference": lambda s: ([(s[0], s[2]), s[1:]], lambda a, b: a[:, None] - b)
}


@dataclasses.dataclass(frozen=True)
class Program:
    op: str
    case: Case
    dtype: Any
    producer: str
    setting: str
    batch: tuple[int, ...]

    def shapes(self) -> tuple[list[Shape], list[Shape]]:
        made_from = ALL_PRODUCERS[self.producer](self.case.shape)[0]
        return [self.batch + shape for shape in made_from], list(self.case.others)

    def around(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """The whole program. A batch shares the other operands."""
        produce = ALL_PRODUCERS[self.producer](self.case.shape)[1]
        op = jax.jit(op) if self.setting == "helper" else op
        one = lambda parts, others: op(produce(*parts), *others)

        def loss(parts: Any, others: Any) -> Any:
            return sum(
                jnp.sum(jnp.square(wide(x) - 1)) for x in jax.tree.leaves(one(parts, others))
            )

        return {
            "grad": jax.value_and_grad(loss),
            "vmap": jax.vmap(one, (0, None)),
            "scan": lambda parts, others: jax.lax.map(lambda p: one(p, others), parts),
        }.get(self.setting, one)


def draw(seed: int, number: int) -> Program:
    rng = np.random.default_rng([seed, number])
    op = list(OPS)[(seed + number) % len(OPS)]
    size, setting = log_uniform(rng, 10, 3e7), str(rng.choice(SETTINGS))
    setting = "grad" if op == "clip_gradient" else setting  # it does nothing otherwise
    batch = (log_uniform(rng, 2, min(1000, size / 8)),) if setting in ("vmap", "scan") else ()
    case = OPS[op](rng, max(8, size // math.prod(batch)))
    producer = str(rng.choice(list(PRODUCERS)))
    if producer == "product" and min(math.prod(case.shape[:-1]), case.shape[-1]) < DEPTH // 4:
        producer = "nothing"  # the factors would be many times the size of their product
    dtype = DTYPES[rng.integers(len(DTYPES))]
    if dtype == jnp.float16 and setting == "grad" and size > 2000:
        dtype = jnp.bfloat16  # the loss or its gradient would overflow
    return Program(op, case, dtype, producer, setting, batch)


@functools.cache
def _numbers() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32) + np.float32(0.3)


def _check(program: Program, args: Any, found: Any) -> None:
    """Stops the benchmark unless `found` is what the plain formula gives in float64."""
    plain = program.case.peers[0]
    with jax.enable_x64(True):
        # Before jaxlib 0.12, YNNPACK's sum of a broadcast has a data race.
        right = jax.jit(
            lambda args: program.around(plain)(*jax.tree.map(jnp.float64, args)),
            compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""},
        )(args)
        right = jax.device_get(right)
    if program.op == "l2_normalize" and program.setting == "grad" and abs(right[1][0]).max() < 1e-9:
        # Slices of one element have a gradient of zero, which gives rounding no size to be held to.
        found, right = found[0], right[0]
    try:
        check_relative(found, right, program.dtype)
    except AssertionError:
        if program.setting != "grad":
            raise
        if np.dtype(program.dtype).itemsize == 2:
            # Whichever op follows a 16-bit producer, its gradient may be summed in 16 bits, and
            # its rounding may tie two maxima or change the nearest point. XLA skips that rounding
            # where it fuses the two, so the barrier gives the peer the rounded operand.
            peer = lambda x, *others: plain(jax.lax.optimization_barrier(x), *others)
        elif program.op == "nearest":
            # Two points can be equally near in float32, and the gradient follows the one chosen.
            check_relative(found[0], right[0], program.dtype)
            peer = lambda x, y: jnp.square(x - y[jaxnorms.nearest(x, y)[0]]).sum(-1)
        else:
            raise
        check_relative(found, jax.jit(program.around(peer))(*args), program.dtype)


def measure(program: Program, rounds: int = 5) -> Row:
    made_from, others = program.shapes()
    arrays = [
        jnp.asarray(np.resize(np.roll(_numbers(), 7919 * i), shape).astype(program.dtype))
        for i, shape in enumerate(made_from + others)
    ]
    args = arrays[: len(made_from)], arrays[len(made_from) :]
    forms = [program.case.ours, *program.case.peers]
    compiled = [jax.jit(program.around(form)).lower(*args).compile() for form in forms]
    native_scratch()
    found = jax.block_until_ready(compiled[0](*args))
    scratch = native_scratch()
    _check(program, args, found)

    ours, *peers = race(
        {i: functools.partial(f, *args) for i, f in enumerate(compiled)}, rounds
    ).values()
    held = [f.memory_analysis().temp_size_in_bytes for f in compiled]
    allowed = held[1 + np.argmin(peers)] + max(1e6, sum(x.nbytes for x in arrays) / 4)
    return {
        "op": program.op,
        "shape": " x ".join(map(str, program.batch + program.case.shape)),
        "detail": program.case.detail,
        "dtype": np.dtype(program.dtype).name,
        "operand": program.producer,
        "setting": program.setting,
        "jax.numpy us": min(peers) * 1e6,
        "ratio": min(peers) / ours,
        "excess MB": max(0.0, (held[0] + scratch - allowed) / 1e6),
    }


def run(seed: int, numbers: list[int]) -> Iterator[Row]:
    rows = []
    for number in numbers:
        rows.append({"seed": seed, "number": number} | measure(draw(seed, number)))
        jax.clear_caches()
    for row in sorted(rows, key=lambda row: row["ratio"])[: len(rows) // 30]:
        row["timed again"] = measure(draw(seed, row["number"]), rounds=21)["ratio"]
    return iter(rows)


def drawn() -> Iterator[Row]:
    """Programs drawn from seeds that nothing was tuned on, against the best plain formula."""
    for seed in SEEDS:
        yield from run(seed, list(range(PROGRAMS)))


def small_steps(seed: int = 1) -> Iterator[Row]:
    """500 steps of a `scan`, each on up to 300 rows of 2 to 12 features."""
    rng = np.random.default_rng(seed)
    along_rows = ["l2_norm", "l2_distance", "l2_normalize", "clip_by_norm", "squared_l2_distance"]
    for op in [*along_rows, "pairwise_distance", "nearest"] * 6:
        rows, features = log_uniform(rng, 1, 300), log_uniform(rng, 2, 12)
        size = (rows, features) if op in along_rows else (rows, log_uniform(rng, 2, 30), features)
        yield measure(Program(op, OPS[op](rng, size), jnp.float32, "nothing", "scan", (500,)), 11)


def fusible_programs(seed: int) -> Iterator[Program]:
    rng = np.random.default_rng(seed)
    ops = ["l1_norm", "squared_l2_norm", "l2_norm", "lp_norm", "l2_distance", "reduce_mean"]
    for op in [*ops, "masked mean", "weighted mean"] * 3:
        for producer in ("transpose", "broadcast", "outer difference"):
            size: Any = log_uniform(rng, 3e5, 2e7)
            if producer == "outer difference":
                features = log_uniform(rng, 2, 256)
                size = *draw_shape(rng, size // features, 2), features
            dtype, setting = DTYPES[rng.integers(9)], str(rng.choice(["alone", "grad", "helper"]))
            yield Program(op, OPS[op](rng, size), dtype, producer, setting, ())


def fusible_operands(seed: int = SEEDS[0]) -> Iterator[Row]:
    """Reductions of operands that plain JAX never writes out, of 3e5 to 2e7 values."""
    for program in fusible_programs(seed):
        yield measure(program)
        jax.clear_caches()


if __name__ == "__main__":
    keep_freed_memory()
    seed, wanted = int(sys.argv[1]), set(sys.argv[2:])
    chosen = [n for n in range(PROGRAMS) if not wanted or wanted & {str(n), draw(seed, n).op}]
    rows = list(run(seed, chosen))
    print(table(rows), table([summary(rows)]), sep="\n\n")
