"""A weight's gradient for one example, held as the factors that it is a sum of products of."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes

Shape = tuple[int, ...]

# The array's flat index, from its slowest digit to its fastest. Each digit has a size, and is part
# of the index into `a` ("i"), into `b` ("j"), or into both ("g").
Pattern = tuple[tuple[str, int], ...]

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def tidy(pattern: Sequence[tuple[str, int]]) -> Pattern:
    """Drops digits of size 1 and joins neighbours of one kind, so that equal layouts are equal."""
    runs = itertools.groupby((digit for digit in pattern if digit[1] != 1), lambda digit: digit[0])
    return tuple((kind, math.prod(size for _, size in run)) for kind, run in runs)


def by_axis(pattern: Pattern, shape: Shape) -> list[list[tuple[str, int]]] | None:
    """The digits of each axis of `shape`, or None if one would have to be cut unevenly."""
    axes: list[list[tuple[str, int]]] = []
    rest = list(pattern)
    for left in shape:
        axes.append([])
        while left > 1:
            kind, size = rest.pop(0)
            taken = min(size, left)
            if max(size, left) % taken:
                return None
            rest[:0] = [(kind, size // taken)] * (size > taken)
            axes[-1].append((kind, taken))
            left //= taken
    return axes


def lay_out(array: Array, pattern: Pattern, shape: Shape) -> Array:
    """Turns an array that is indexed by `[g, i, j]` into one of `shape`."""
    order = sorted(range(len(pattern)), key=lambda k: pattern[k][0])
    digits = array.reshape([pattern[k][1] for k in order])
    return digits.transpose([order.index(k) for k in range(len(order))]).reshape(shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outer:
    """`sum(a[g, t, i] * b[g, t, j])` over the positions `t`, laid out by `pattern`."""

    a: Array
    b: Array
    pattern: Pattern = dataclasses.field(metadata={"static": True})

    @property
    def pays(self) -> bool:
        """Whether its norm takes less memory and work than the product would."""
        return pays(self.a.shape[-2], self.a.shape[-1], self.b.shape[-1])

    def dense(self, shape: Shape) -> Array:
        product = einsum("gti,gtj->gij", floats.widen(self.a), floats.widen(self.b))
        return lay_out(product, self.pattern, shape)

    def upright(self) -> "Outer":
        """The same product, with the slower of its two indices as `i`."""
        if next((kind for kind, _ in self.pattern if kind != "g"), "i") == "i":
            return self
        swap = {"g": "g", "i": "j", "j": "i"}
        return Outer(self.b, self.a, tuple((swap[kind], size) for kind, size in self.pattern))

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Outer | None":
        axes = by_axis(self.pattern, shape)
        if axes is None:
            return None
        numbers = itertools.count()
        numbered = [[(*digit, next(numbers)) for digit in axis] for axis in axes]
        moved = [digit for axis in permutation for digit in numbered[axis]]

        def reorder(factor: Array, own: str) -> Array:
            groups, mine = ([d for d in moved if d[0] == kind] for kind in ("g", own))
            after = [*groups, ("t", factor.shape[1], 0), *mine]
            before = sorted(after, key=lambda d: (("g", "t", own).index(d[0]), d[2]))
            split = factor.reshape([size for _, size, _ in before])
            return split.transpose([before.index(d) for d in after]).reshape(factor.shape)

        return Outer(reorder(self.a, "i"), reorder(self.b, "j"), tidy([d[:2] for d in moved]))

    def times(self, shape: Shape, factor: Array) -> "Outer | None":
        """The product with an array that broadcasts to `shape`, if one factor can take it."""
        if factor.size == 1:
            return Outer(self.a, floats.times(self.b, factor.reshape(())), self.pattern)
        axes = by_axis(self.pattern, shape)
        if axes is None:
            return None
        digits = [
            (*d, size > 1) for axis, size in zip(axes, factor.shape, strict=True) for d in axis
        ]
        varied = {kind for kind, _, varies in digits if varies}
        if {"i", "j"} <= varied:
            return None
        own = "i" if "i" in varied else "j"
        sizes = [size if varies else 1 for _, size, varies in digits]
        full = [size if kind in ("g", own) else 1 for kind, size, _ in digits]
        order = sorted(range(len(digits)), key=lambda k: digits[k][0])
        spread = jnp.broadcast_to(whole(factor).reshape(sizes), full).transpose(order)
        scaled = floats.times(self.a if own == "i" else self.b, spread.reshape(len(self.a), 1, -1))
        return Outer(*((scaled, self.b) if own == "i" else (self.a, scaled)), self.pattern)

    def sliced(self, shape: Shape, axis: int, start: int, stop: int) -> "Outer | None":
        """A stretch of an axis that lies within one factor, as one gate of joined weights does."""
        axes = by_axis(self.pattern, shape)
        if axes is None or len(axes[axis]) != 1 or (own := axes[axis][0][0]) == "g":
            return None
        slower = math.prod(size for digits in axes[:axis] for kind, size in digits if kind == own)
        factor = self.a if own == "i" else self.b
        part = factor.reshape(*factor.shape[:2], slower, shape[axis], -1)[:, :, :, start:stop]
        part, axes[axis] = lax.collapse(part, 2), [(own, stop - start)]
        pattern = tidy([digit for digits in axes for digit in digits])
        return Outer(*((part, self.b) if own == "i" else (self.a, part)), pattern)

    def stacked(self) -> "Outer":
        """For factors that `scan` has stacked: the array of the steps' products."""
        a, b = (lax.collapse(x, 0, 2) for x in (self.a, self.b))
        return Outer(a, b, tidy([("g", len(self.a)), *self.pattern]))

    def summed(self) -> "Outer":
        """For factors that `scan` has stacked: the sum of the steps' products."""
        a, b = (lax.collapse(x.swapaxes(0, 1), 1, 3) for x in (self.a, self.b))
        return Outer(a, b, self.pattern)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """`values[t]` added to row `ids[t]` of `height` rows. The values of padding are zeros."""

    ids: Array
    values: Array
    height: int = dataclasses.field(metadata={"static": True})

    @property
    def pattern(self) -> Pattern:
        return tidy([("i", self.height), ("j", self.values.shape[-1])])

    def dense(self, shape: Shape) -> Array:
        values = floats.widen(self.values)
        zeros = jnp.zeros_like(values, shape=(self.height, values.shape[-1]))
        add = lambda zeros, ids, values: zeros.at[ids].add(values, mode="drop")
        return meshes.auto_sharded(add, zeros)(zeros, self.ids, values).reshape(shape)

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Rows | None":
        moved = [axis for axis in permutation if shape[axis] > 1]
        return self if moved == sorted(moved) else None

    def times(self, shape: Shape, factor: Array) -> "Rows | None":
        if factor.size > 1:
            return None
        return rows(self.ids, floats.times(self.values, factor.reshape(())), self.height)

    def summed(self) -> "Rows":
        return Rows(self.ids.ravel(), lax.collapse(self.values, 0, 2), self.height)


Term = Outer | Rows


def pays(positions: int, rows: int, columns: int) -> bool:
    return min(rows, columns) > 1 and 0 < 2 * positions**2 < rows * columns


def whole(x: Array) -> Array:
    """An example's factors are small, so on an Explicit mesh every device gets all of them."""
    return meshes.unshard(jnp.asarray(x), *range(jnp.ndim(x)))


def rows(ids: Array, values: Array, height: int) -> Rows:
    ids, values = meshes.vary_together((ids, values))
    real = (ids >= 0) & (ids < height)
    return Rows(jnp.where(real, ids, height), jnp.where(real[:, None], values, 0), height)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """An array, as a sum of `terms` and of `rest`. With neither, it is zero.

    In the body of a `scan` it may also hold, once each, what came in at the places `carried`.
    """

    terms: tuple[Term, ...] = ()
    rest: Array | None = None
    carried: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __add__(self, other: "Sum") -> "Sum":
        rests = [x for x in (self.rest, other.rest) if x is not None]
        rest = functools.reduce(lambda a, b: a + b.astype(a.dtype), rests) if rests else None
        return Sum(self.terms + other.terms, rest, self.carried + other.carried)

    def joined(self) -> list[Term]:
        """One term for each kind and layout, with the positions of all the terms that have it."""
        kinds: dict[Any, list[Any]] = {}
        for term in self.terms:
            term = term.upright() if isinstance(term, Outer) else term
            kinds.setdefault((type(term), term.pattern), []).append(term)

        def join(axis: int, *parts: Array) -> Array:
            if len({part.dtype for part in parts}) > 1:
                widest = functools.reduce(jnp.promote_types, [floats.widen(p).dtype for p in parts])
                parts = tuple(part.astype(widest) for part in parts)
            return jnp.concatenate(meshes.vary_together(parts), axis)

        return [
            jax.tree.map(functools.partial(join, int(kind is Outer)), *terms)
            for (kind, _), terms in kinds.items()
        ]

    def dense(self, like: Any) -> Array:
        """The array itself, with the type `like`."""
        parts = [term.dense(like.shape) for term in self.joined()]
        parts += [] if self.rest is None else [self.rest]
        parts = parts or [jnp.zeros(like.shape, like.dtype)]
        parts = [meshes.typed_like(part.astype(like.dtype), like) for part in parts]
        return sum(parts[1:], parts[0])
