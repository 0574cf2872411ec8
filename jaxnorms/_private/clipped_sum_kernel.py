"""The sum over examples, each first scaled down to a bound on its norm over several arrays."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._reductions.norm_kernel import joint_norm


def sum_clipped(
    xs: Sequence[Array], others: Sequence[Array], max_norm: Array, where: Array
) -> tuple[list[Array], Norm]:
    """Returns the wide sums of `xs`, and each example's norm over both `xs` and `others`."""
    root, scale, *sums = kernel.bind(max_norm, where, *xs, *others, summed=len(xs))
    return sums, Norm(root, scale)


def counted(norm: Norm, where: Array) -> Array:
    """Which examples add to the sum."""
    return where & jnp.isfinite(norm.root)


def clipped_examples(x: Array, counts: Array, a: Array, b: Array) -> Array:
    """Scales each example by its two factors. One that does not count is zero, even from NaN."""
    counts, a, b = (lax.expand_dims(v, range(1, x.ndim)) for v in (counts, a, b))
    return floats.times(jnp.where(counts, floats.widen(x), 0), a, b)


def clip_weights(norm: Norm, max_norm: Array, where: Array) -> tuple[Array, Array, Array]:
    """The arguments of `clipped_examples` that clip to `max_norm`."""
    counts = counted(norm, where)
    a, b = norm.clip_factors(max_norm, unless=~counts)
    return counts, a, b


def sum_weighted(x: Array, *weights: Array) -> Array:
    return clipped_examples(x, *weights).sum(0)


def reference(
    max_norm: Array, where: Array, *xs: Array, summed: int, add: Callable[..., Array] = sum_weighted
) -> list[Array]:
    norm = joint_norm(xs, leading=1)
    weights = clip_weights(norm, max_norm, where)
    return [*norm, *(add(x, *weights) for x in xs[:summed])]


def _types(max_norm: Array, where: Array, *xs: Array, summed: int) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    root, scale, *sums = reference(max_norm, where, *distinct.values(), summed=len(distinct))
    by_type = dict(zip(distinct, sums, strict=True))
    return [root, scale, *(by_type[jax.typeof(x)] for x in xs[:summed])]


def _batch(args: Sequence[Array], dims: BatchAxes, *, summed: int) -> tuple[list[Array], list[int]]:
    moved = (x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True))
    results = batched_kernel.bind(*moved, batched=tuple(d is not None for d in dims), summed=summed)
    return results, [0] * len(results)


def _batched(*operands: Array, batched: tuple[bool, ...], summed: int) -> list[Array]:
    dims = tuple(0 if b else None for b in batched)
    return jax.vmap(functools.partial(reference, summed=summed), dims)(*operands)


kernel = Kernel("clipped_sum", reference, types=_types, batch=_batch)
batched_kernel = Kernel("clipped_sums", _batched)
