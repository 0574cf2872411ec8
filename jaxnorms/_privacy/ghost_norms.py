"""Each example's norm, and the clipped sum, of a gradient that is held in factors.

The squared norm of a sum of outer products `a[t] b[t]^T` is the sum, over all pairs of positions,
of `(a[s] . a[t]) (b[s] . b[t])`. Arrays here have a leading example axis. Factors of 16 bits stay
so, since an accelerator multiplies those many times faster. docs/private.md proves the bound.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._core.norm import Norm
from jaxnorms._core.older_jax import inline_jit, unfused
from jaxnorms._privacy.clipped_sum import clipped_examples
from jaxnorms._privacy.factors import Factored, Outer, Rows, einsum, lay_out
from jaxnorms._privacy.few_at_a_time import few_at_a_time
from jaxnorms._reductions.norm_kernel import norm_of

# Dot products are summed in runs of at most this many terms, which bounds their error.
_RUN = 256
_NARROW_RUN = 512
# `_split_product` is off by at most this share of each product's size.
SPLIT_ERROR = 2.0**-15 * 1.01


class Units(NamedTuple):
    """A term whose factors have been scaled, so that no product of them leaves the range.

    A position that is not finite has zeros for factors, and only its norm shows it. The other
    fields have a number for each example, group and position.

    Attributes:
        term: Each row of its factors has length 1, or if it has 16 bits, from 1 to 2.
        norms: Those of the outer products before scaling.
        a_inverses: One over the lengths of the scaled rows of `a`.
        b_inverses: The same for `b`.
    """

    term: Factored
    norms: Array
    a_inverses: Array
    b_inverses: Array

    @staticmethod
    @inline_jit
    def of(term: Factored) -> "Units":
        if isinstance(term, Rows):
            values, norms, inverses = _unit(term.values[:, None])
            term = dataclasses.replace(term, values=values[:, 0])
            return Units(term, norms, jnp.ones_like(inverses), inverses)
        (a, a_norms, a_inverses), (b, b_norms, b_inverses) = _unit(term.a), _unit(term.b)
        return Units(Outer(a, b, term.pattern), a_norms * b_norms, a_inverses, b_inverses)

    @property
    def b(self) -> Array:
        return self.term.values[:, None] if isinstance(self.term, Rows) else self.term.b

    @property
    def is_split(self) -> bool:
        """Whether an accelerator takes its sum from bfloat16 parts."""
        return isinstance(self.term, Outer) and _can_split(self.term.a, self.term.b)


def _unit(x: Array) -> tuple[Array, Array, Array]:
    """The scaled rows of `x`, their norms before, and one over their norms after."""
    x = x if floats.is_narrow(x) else floats.widen(x)  # The proof covers no other dtype.
    norm = divisor = norm_of(x, None, (x.ndim - 1,))
    finite, inverses = jnp.isfinite(norm.root), jnp.ones_like(norm.root)
    if floats.is_narrow(x):  # A power of two rounds nothing.
        divisor = Norm(floats.power_of_two_below(norm.root), norm.scale)
        inverses = divisor.root / jnp.where(finite & (norm.root > 0), norm.root, 1)
        inverses = jnp.where(finite, inverses, 0)
    finite, *factors = (v[..., None] for v in unfused((finite, *divisor.inverse())))
    units = jnp.where(finite, floats.times(x, *factors), 0).astype(x.dtype)
    return floats.rounded(units), norm.value(), inverses


def _dots(x: Array, y: Array) -> tuple[Array, int]:
    """The dot products of all pairs of positions, and how many roundings one may be off by."""
    on_tensor_cores = floats.is_narrow(x) and x.dtype == y.dtype
    runs = -(-x.shape[-1] // (_NARROW_RUN if on_tensor_cores else _RUN))
    length = -(-x.shape[-1] // runs)

    def cut(v: Array) -> Array:
        v = jnp.pad(v, [(0, 0), (0, 0), (0, runs * length - v.shape[-1])])
        v = jnp.broadcast_to(v, (x.shape[1], *v.shape[1:]))
        return v.reshape(*v.shape[:2], runs, length)

    def of_example(*factors: Array) -> Array:
        product = _narrow_product if on_tensor_cores else wide_product
        return product("gsrk,gtrk->grst", cut(factors[0]), cut(factors[-1])).sum(1)

    # XLA's CPU backend copies each factor twice to bring the runs to the front.
    in_steps = functools.partial(few_at_a_time, of_example, 2 * math.prod(x.shape[1:]))
    dots = jax.vmap(in_steps)(*([x] if x is y else [x, y]))
    return dots, (floats.TENSOR_CORE_ROUNDINGS if on_tensor_cores else 1) * length + runs


def _a_dots(x: Factored, y: Factored) -> tuple[Array, int]:
    """`_dots` of the terms' first factors. For `Rows` that is one-hot, over all groups' rows."""
    if isinstance(x, Outer) and isinstance(y, Outer):
        return _dots(x.a, y.a)
    if isinstance(x, Outer) and isinstance(y, Rows):
        groups, height = x.a.shape[1], x.a.shape[3]
        places = y.ids[:, None, None] - height * jnp.arange(groups)[None, :, None, None]
        found = floats.widen(jnp.take_along_axis(x.a, places, -1, mode="clip"))
        return jnp.where((places >= 0) & (places < height), found, 0), 0
    assert isinstance(x, Rows) and isinstance(y, Rows)
    same = x.ids[:, None, :, None] == y.ids[:, None, None]
    return same.astype(floats.wide_dtype(x.values.dtype)), 0


@inline_jit
def example_norms(parts: Sequence[Units]) -> Array:
    """The norm of the sum of `parts`, `Rows` last. It errs up by all that rounding could hide."""
    if len(parts) == 1 and parts[0].norms.shape[2] == 1:  # One product cannot cancel.
        return norm_of(parts[0].norms, None, (1, 2)).value()
    largest = jnp.stack([part.norms.max((1, 2), initial=0) for part in parts]).max(0)
    divisor = jnp.where(largest == 0, 1, largest)[:, None, None]
    # This divides in two steps, since the inverse of a number near overflow would be flushed.
    share = lambda values: floats.times(values, *[lax.rsqrt(divisor)] * 2)
    pairs = lambda x, y: x[..., :, None] * y[..., None, :]
    rounding = jnp.finfo(largest.dtype).eps / 2
    squares = []
    for k, x in enumerate(parts):
        for y in parts[k:]:
            (a, a_steps), (b, b_steps) = _a_dots(x.term, y.term), _dots(x.b, y.b)
            steps = 16 + sum(a.shape[1:])
            a, b = a * pairs(x.a_inverses, y.a_inverses), b * pairs(x.b_inverses, y.b_inverses)
            error = a_steps * abs(b) + b_steps * abs(a) + steps * abs(a * b)
            error += a_steps * b_steps * rounding
            terms = (a * b + rounding * error) * pairs(share(x.norms), share(y.norms))
            squares.append(terms.sum(3).sum(2).sum(1) * (1 if y is x else 2))
    root = jnp.sqrt(jnp.maximum(sum(squares[1:], squares[0]), 0))
    for part in (part for part in parts if part.is_split):
        # Groups do not overlap, so their errors add as the sides of a box do.
        root += SPLIT_ERROR * jnp.sqrt(jnp.square(share(part.norms).sum(2)).sum(1))
    return largest * root


@inline_jit
def weighted_sum(parts: Sequence[Units], weights: Sequence[Array], like: Array) -> Array:
    """The sum over the examples, with the arguments `weights` of `clipped_examples`."""

    def add(parts: Sequence[Units], weights: Sequence[Array]) -> Array:
        totals = []
        for part in parts:
            term, norms = part.term, clipped_examples(part.norms, *weights)
            # The weights are float64 if any other leaf is.
            scales = (norms.astype(part.norms.dtype) * part.a_inverses * part.b_inverses)[..., None]
            if isinstance(term, Rows):
                values = floats.times(term.values, scales[:, 0])
                totals.append(dataclasses.replace(term, values=values).dense(like.shape))
                continue
            # A factor that is float32 already is the cheaper one to scale, and else the narrower.
            cost = lambda x: (-x.dtype.itemsize, x.shape[-1])
            if cost(term.a) < cost(term.b):
                a, b = floats.times(term.a, scales), term.b
            else:
                a, b = term.a, floats.times(term.b, scales)
            product = _split_product if part.is_split else wide_product
            totals.append(lay_out(product("egti,egtj->gij", a, b), term.pattern, like.shape))
        return sum(totals[1:], totals[0])

    return jax.jit(meshes.auto_sharded(add, like))(parts, weights)


def _can_split(a: Array, b: Array) -> bool:
    return (floats.is_narrow(a) or floats.is_narrow(b)) and floats.below_float64(a, b)


def wide_product(spec: str, x: Array, y: Array) -> Array:
    return einsum(spec, floats.widen(x, y.dtype), floats.widen(y, x.dtype))


def _on_tensor_cores(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(
        spec, x, y, precision=lax.Precision.DEFAULT, preferred_element_type=np.float32
    )


def _narrow_product(spec: str, x: Array, y: Array) -> Array:
    """In float32, of two arrays of one 16-bit dtype. A CPU is faster if it widens them first.

    Only NVIDIA's cards are known to multiply float16 exactly. An AMD MI200 flushes its subnormals,
    and a TPU may round it to bfloat16.
    """
    narrow, wide = (functools.partial(f, spec) for f in (_on_tensor_cores, wide_product))
    elsewhere = narrow if x.dtype == jnp.bfloat16 else wide
    return lax.platform_dependent(x, y, cpu=wide, cuda=narrow, default=elsewhere)


def _in_parts(spec: str, x: Array, y: Array) -> Array:
    """This leaves out the product of the two low parts, which only float16 and float32 have."""
    xs, ys = ([v] if v.dtype == jnp.bfloat16 else floats.bfloat16_parts(v) for v in (x, y))
    pairs = [(xs[0], part) for part in ys] + [(low, ys[0]) for low in xs[1:]]
    return functools.reduce(jnp.add, (_on_tensor_cores(spec, *pair) for pair in pairs))


def _split_product(spec: str, x: Array, y: Array) -> Array:
    """Of a 16-bit array and a float32 one, which an accelerator splits into bfloat16 parts."""
    forms = {"cpu": wide_product, "default": _in_parts}
    return lax.platform_dependent(x, y, **{k: functools.partial(f, spec) for k, f in forms.items()})
