"""The rule for the norms of a tree's leaves, each on its own or all together."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, sums
from jaxnorms._core.checks import Checks
from jaxnorms._core.norm import Norm, join
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._core.sums import Term
from jaxnorms._reductions.leaf_sums_kernel import leaf_sums
from jaxnorms._reductions.norm_kernel import joint_norm
from jaxnorms._reductions.shards import Shards


def check_term(check: Checks, ord: Any) -> Term:
    terms = {1: Term.ABS, 2: Term.SQUARE, math.inf: Term.LARGEST}
    if (order := check.order(ord)) not in terms:
        raise check.value_error(
            f"`ord` is {ord}. Pass 1, 2 or math.inf, or map lp_norm over the leaves."
        )
    return terms[order]


class LeafNorms(NamedTuple):
    """With `joint`, there is one result for all the leaves, and squares are summed with no root."""

    term: Term
    shards: Shards
    joint: bool

    @property
    def root(self) -> bool:
        return self.term == Term.SQUARE and not self.joint

    def stack(self, parts: list[Array]) -> Array:
        dtype = floats.wide_dtype(*(part.dtype for part in parts))
        return jnp.stack([self.shards.once(part).astype(dtype) for part in parts])

    def combine(self, parts: list[Array], term: Term) -> list[Array]:
        """The results, from a sum or maximum of each leaf's shard. It takes one collective."""
        names = self.shards.axis_names
        if not (names or self.joint):
            return parts
        stack = self.stack(parts)
        if term == Term.LARGEST:  # `pmax` may drop a NaN.
            stack = lax.all_gather(stack, names, to="invarying") if names else stack[None]
            stack = sums.largest(stack, (0, 1) if self.joint else (0,))
        else:
            stack = lax.psum(stack.sum() if self.joint else stack, names)
        return [stack] if self.joint else _unstack(stack, parts)

    def combine_norms(self, parts: list[Norm]) -> list[Norm]:
        if not self.shards.axis_names:
            return parts
        parts = [part.astype(floats.wide_dtype(*(p.root.dtype for p in parts))) for part in parts]
        stack = Norm(self.stack([p.root for p in parts]), jnp.stack([p.scale for p in parts]))
        return list(map(Norm, *map(jnp.unstack, join([stack], self.shards.add))))


def _unstack(stack: Array, like: list[Array]) -> list[Array]:
    return [x.astype(part.dtype) for x, part in zip(jnp.unstack(stack), like, strict=True)]


def _values(norms: list[Norm], xs: list[Array]) -> list[Array]:
    return [n.value().astype(floats.wide_dtype(x.dtype)) for n, x in zip(norms, xs, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def leaf_rule(request: LeafNorms, xs: list[Array]) -> list[Array]:
    parts = leaf_sums(xs, request.term, root=request.root)
    if request.root and request.shards.axis_names:
        return _values(request.combine_norms(list(map(Norm.of, parts))), xs)
    return request.combine(parts, request.term)


def _forward(request: LeafNorms, xs: list[Array]) -> tuple[list[Array], Any]:
    if request.root:  # A `Norm` keeps the gradient right even where the norm overflows.
        norms = request.combine_norms([joint_norm([x]) for x in xs])
        return _values(norms, xs), (xs, norms)
    if request.term == Term.LARGEST:  # Computed twice, a leaf might not equal its own maximum.
        xs = stored(xs)
    results = leaf_rule.fun(request, xs)
    return results, (xs, results)


def _backward(request: LeafNorms, saved: Any, douts: list[Array]) -> tuple[list[Array]]:
    xs, results = saved
    repeats = len(xs) if request.joint else 1
    results, douts, wide = results * repeats, douts * repeats, [floats.widen(x.conj()) for x in xs]
    if request.root:
        slopes = list(map(Norm.direction, results, wide))
    elif request.term == Term.SQUARE:
        slopes, douts = wide, [2 * dout for dout in douts]
    else:
        slopes = list(map(floats.sign, wide))
    slopes = list(map(floats.masked, slopes, douts))
    if request.term == Term.LARGEST:
        tied = list(map(sums.ties, xs, results))
        counts = request.combine([t.sum() for t in tied], Term.ABS) * repeats
        douts = [t * g / jnp.maximum(n, 1) for t, g, n in zip(tied, douts, counts, strict=True)]
    return (list(map(cotangent, map(floats.times, slopes, douts), xs)),)


defvjp(leaf_rule, _forward, _backward)
