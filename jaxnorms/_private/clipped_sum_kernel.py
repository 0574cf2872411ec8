"""The sum over examples, each first scaled down to a bound on its norm over several arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import joint_norm
from jaxnorms._reductions.shards import Shards


def sum_clipped(
    shards: Shards, xs: Sequence[Array], others: Sequence[Array], max_norm: Array, where: Array
) -> tuple[list[Array], Norm]:
    """Returns the wide sums of `xs`, and each example's norm over both `xs` and `others`."""
    if shards.axis_names:  # A collective comes between the norms and the sums.
        norm = shards.joint_norm([*xs, *others], leading=1)
        weights = clip_weights(norm, max_norm, where)
        return [sum_weighted(x, *weights) for x in xs], norm
    root, scale, *sums = kernel.bind(max_norm, where, *xs, *others, summed=len(xs))
    return sums, Norm(root, scale)


def clipped_examples(x: Array, counts: Array, a: Array, b: Array) -> Array:
    """Scales each example by its two factors. One that does not count is zero, even from NaN."""
    counts, a, b = (lax.expand_dims(v, range(1, x.ndim)) for v in (counts, a, b))
    return floats.times(jnp.where(counts, floats.widen(x), 0), a, b)


def clip_weights(norm: Norm, max_norm: Array, where: Array) -> tuple[Array, Array, Array]:
    """The arguments of `clipped_examples` that clip to `max_norm`."""
    counts = where & jnp.isfinite(norm.root)
    a, b = norm.clip_factors(max_norm, unless=~counts)
    return counts, a, b


def sum_weighted(x: Array, *weights: Array) -> Array:
    return clipped_examples(x, *weights).sum(0)


def _reference(
    max_norm: Array, where: Array, *xs: Array, summed: int, add: Callable[..., Array] = sum_weighted
) -> list[Array]:
    norm = joint_norm(xs, leading=1)
    weights = clip_weights(norm, max_norm, where)
    return [*norm, *(add(x, *weights) for x in xs[:summed])]


def _types(max_norm: Array, where: Array, *xs: Array, summed: int) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    root, scale, *sums = _reference(max_norm, where, *distinct.values(), summed=len(distinct))
    by_type = dict(zip(distinct, sums, strict=True))
    return [root, scale, *(by_type[jax.typeof(x)] for x in xs[:summed])]


def _batch(args: Sequence[Array], dims: BatchAxes, *, summed: int) -> tuple[list[Array], list[int]]:
    moved = (x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True))
    results = batched_kernel.bind(*moved, batched=tuple(d is not None for d in dims), summed=summed)
    return results, [0] * len(results)


def _batched(*operands: Array, batched: tuple[bool, ...], summed: int) -> list[Array]:
    dims = tuple(0 if b else None for b in batched)
    return jax.vmap(functools.partial(_reference, summed=summed), dims)(*operands)


def _cpu_route(call: Call, max_norm: Any, where: Any, *xs: Any, summed: int) -> str:
    if call.native and cpu_costs.native_in_precision_of(max_norm, xs) and not cpu_costs.is_tiny(xs):
        return "native"
    return "in_pieces" if call.local else "reference"


def _batched_cpu_route(call: Call, *xs: Any, batched: Sequence[bool], summed: int) -> str:
    if not call.local:
        return "reference"
    values = sum(math.prod(x.shape[b:]) for x, b in zip(xs, batched, strict=True))
    return "one_by_one" if values >= cpu_costs.CALL_OPERATIONS else "reference"


kernel = Kernel("clipped_sum", _reference, _types, _batch, cpu=_cpu_route)
batched_kernel = Kernel("batch_of_clipped_sums", _batched, cpu=_batched_cpu_route)


@kernel.route("native")
def _native(max_norm: Array, where: Array, *xs: Array, summed: int) -> list[Array]:
    """The examples are cut into groups, and all groups but the first need scratch for their sum."""
    examples, values = where.size, sum(math.prod(x.shape[1:]) for x in xs[:summed])
    groups = min(examples // 16, examples * values * 4 // cpu_costs.ROW_BYTES)
    # Where cutting up the values gives more tasks, there is one group.
    groups = max(1, -(-examples // 1024), min(groups, 256)) if groups >= values // 4096 else 1
    shapes = [where.shape, where.shape, (groups - 1, values), *(x.shape[1:] for x in xs[:summed])]
    types = [jax.ShapeDtypeStruct(shape, max_norm.dtype) for shape in shapes]
    root, scale, _, *totals = calls.call("clipped_sum", types, max_norm, where, *xs)
    return [root, scale, *totals]


@jax.jit
def _sum_in_pieces(*arrays: Array) -> Array:
    """As `sum_weighted`, for which XLA's CPU backend writes out a clipped copy of the batch."""
    examples = len(arrays[0])
    if arrays[0].nbytes <= cpu_costs.CACHED_BYTES or examples == 1:
        return sum_weighted(*arrays)
    size = max(1, examples // 16)

    def add_piece(i: Array, total: Array) -> Array:
        return total + sum_weighted(*(lax.dynamic_slice_in_dim(x, i * size, size) for x in arrays))

    rest = sum_weighted(*(x[examples - examples % size :] for x in arrays))
    return lax.fori_loop(0, examples // size, add_piece, rest)


kernel.route("in_pieces")(functools.partial(_reference, add=_sum_in_pieces))


@batched_kernel.route("one_by_one")
def _one_by_one(*operands: Array, batched: tuple[bool, ...], summed: int) -> Sequence[Array]:
    """XLA's CPU backend would write out a clipped copy of the whole batch."""

    def one(members: list[Array | None]) -> list[Array]:
        own = (x if m is None else m for x, m in zip(operands, members, strict=True))
        return kernel.bind(*own, summed=summed)

    return lax.map(one, [x if b else None for x, b in zip(operands, batched, strict=True)])
