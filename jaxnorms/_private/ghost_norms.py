"""Each example's norm, and the clipped sum, of a gradient that is held in factors.

The squared norm of a sum of outer products `a[t] b[t]^T` is the sum, over all pairs of positions,
of `(a[s] . a[t]) (b[s] . b[t])`. Arrays here have a leading example axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._private.clipped_sum_kernel import clipped_examples
from jaxnorms._private.factors import Outer, Rows, Term, einsum, lay_out
from jaxnorms._reductions.norm_kernel import norm_of

# Dot products are summed in runs of at most this many terms, which bounds their error.
_RUN = 256


class Units(NamedTuple):
    """A term whose factors have unit length, so that no product of them leaves the range.

    A position that is not finite has zeros for factors, and only its norm shows it.
    """

    term: Term
    norms: Array  # Those of the outer products, by example, group and position.

    @staticmethod
    def of(term: Term) -> "Units":
        if isinstance(term, Rows):
            values, norms = _unit(term.values)
            return Units(Rows(term.ids, values, term.height), norms[:, None])
        (a, a_norms), (b, b_norms) = _unit(term.a), _unit(term.b)
        return Units(Outer(a, b, term.pattern), a_norms * b_norms)

    @property
    def b(self) -> Array:
        return self.term.values[:, None] if isinstance(self.term, Rows) else self.term.b


def _unit(x: Array) -> tuple[Array, Array]:
    norm = norm_of(x, None, (x.ndim - 1,))
    # Without the barrier, XLA would recompute these factors for each element.
    finite, *factors = (
        v[..., None] for v in lax.optimization_barrier((jnp.isfinite(norm.root), *norm.inverse()))
    )
    return jnp.where(finite, floats.times(x, *factors), 0), norm.value()


def _dots(x: Array, y: Array) -> tuple[Array, int]:
    """The dot products of all pairs of positions, and the most roundings that one goes through."""
    runs = -(-x.shape[-1] // _RUN)
    length = -(-x.shape[-1] // runs)

    def cut(v: Array) -> Array:
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, runs * length - v.shape[-1])])
        return v.reshape(*v.shape[:3], runs, length)

    return einsum("egsrk,egtrk->egrst", cut(x), cut(y)).sum(2), length + runs


def _a_dots(x: Term, y: Term) -> tuple[Array, int]:
    """As `_dots`. The first factor of `Rows` is one-hot."""
    if isinstance(x, Outer) and isinstance(y, Outer):
        return _dots(x.a, y.a)
    if isinstance(x, Outer) and isinstance(y, Rows):
        return jnp.take_along_axis(x.a, y.ids[:, None, None], -1, mode="clip"), 0
    assert isinstance(x, Rows) and isinstance(y, Rows)
    return (x.ids[:, None, :, None] == y.ids[:, None, None]).astype(x.values.dtype), 0


def example_norms(parts: Sequence[Units]) -> Array:
    """The norm of the sum of `parts`, `Rows` last. It errs up by all that rounding could hide."""
    if len(parts) == 1 and parts[0].norms.shape[2] == 1:  # One product cannot cancel.
        return norm_of(parts[0].norms, None, (1, 2)).value()
    largest = jnp.stack([part.norms.max((1, 2), initial=0) for part in parts]).max(0)
    divisor = jnp.where(largest == 0, 1, largest)[:, None, None]
    # This divides in two steps, since the inverse of a number near overflow would be flushed.
    shares = [floats.times(part.norms, *[lax.rsqrt(divisor)] * 2) for part in parts]
    rounding = jnp.finfo(largest.dtype).eps / 2
    squares = []
    for k, (x, x_share) in enumerate(zip(parts, shares, strict=True)):
        for y, y_share in zip(parts[k:], shares[k:], strict=True):
            (a, a_steps), (b, b_steps) = _a_dots(x.term, y.term), _dots(x.b, y.b)
            steps = 8 + sum(a.shape[1:])
            error = (
                a_steps * abs(b)
                + b_steps * abs(a)
                + steps * abs(a * b)
                + a_steps * b_steps * rounding
            )
            terms = (a * b + rounding * error) * x_share[..., :, None] * y_share[..., None, :]
            squares.append(terms.sum(3).sum(2).sum(1) * (1 if y is x else 2))
    return largest * jnp.sqrt(jnp.maximum(sum(squares[1:], squares[0]), 0))


def weighted_sum(parts: Sequence[Units], weights: Sequence[Array], like: Array) -> Array:
    """The sum over the examples, with the arguments `weights` of `clipped_examples`."""

    def add(parts: Sequence[Units], weights: Sequence[Array]) -> Array:
        totals = []
        for term, norms in parts:
            norms = clipped_examples(norms, *weights)[..., None]
            if isinstance(term, Rows):
                totals.append(
                    Rows(term.ids, term.values * norms[:, 0], term.height).dense(like.shape)
                )
                continue
            a, b = term.a, term.b  # The narrower factor is the cheaper one to scale.
            a, b = (a * norms, b) if a.shape[-1] < b.shape[-1] else (a, b * norms)
            totals.append(lay_out(einsum("egti,egtj->gij", a, b), term.pattern, like.shape))
        return sum(totals[1:], totals[0])

    return jax.jit(meshes.auto_sharded(add, like))(parts, weights)
