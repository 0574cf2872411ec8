"""A weight's gradient for one example, held as the factors that it is a sum of products of."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, meshes
from jaxnorms._rows.merge import merge_rows
from jaxnorms._rows.scatter import fill_table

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


class _Digit(NamedTuple):
    kind: str
    size: int
    old_place: int


def _moved_digits(
    pattern: Pattern, shape: Shape, permutation: Sequence[int]
) -> list[_Digit] | None:
    """The digits after a transposition."""
    if (axes := by_axis(pattern, shape)) is None:
        return None
    places = itertools.count()
    numbered = [[_Digit(*digit, next(places)) for digit in axis] for axis in axes]
    return [digit for axis in permutation for digit in numbered[axis]]


def lay_out(array: Array, pattern: Pattern, shape: Shape) -> Array:
    """Turns an array that is indexed by `[g, i, j]` into one of `shape`."""
    order = sorted(range(len(pattern)), key=lambda k: pattern[k][0])
    digits = array.reshape([pattern[k][1] for k in order])
    return digits.transpose([order.index(k) for k in range(len(order))]).ravel().reshape(shape)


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
        slower = next((kind for kind, _ in self.pattern if kind != "g"), "i")
        return self if slower == "i" else self.swapped()

    def swapped(self) -> "Outer":
        swap = {"g": "g", "i": "j", "j": "i"}
        return Outer(self.b, self.a, tuple((swap[kind], size) for kind, size in self.pattern))

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Outer | None":
        moved = _moved_digits(self.pattern, shape, permutation)
        if moved is None:
            return None

        def reorder(factor: Array, own: str) -> Array:
            groups, mine = ([d for d in moved if d.kind == kind] for kind in ("g", own))
            after = [*groups, _Digit("t", factor.shape[1], 0), *mine]
            before = sorted(after, key=lambda d: (("g", "t", own).index(d.kind), d.old_place))
            split = factor.reshape([d.size for d in before])
            return split.transpose([before.index(d) for d in after]).reshape(factor.shape)

        pattern = tidy([(d.kind, d.size) for d in moved])
        return Outer(reorder(self.a, "i"), reorder(self.b, "j"), pattern)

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
        if axes is None or len(axes[axis]) != 1:
            return None
        own = axes[axis][0][0]
        slower = math.prod(size for digits in axes[:axis] for kind, size in digits if kind == own)

        def part(factor: Array, kind: str) -> Array:
            if own not in ("g", kind):
                return factor
            at = 0 if own == "g" else 2
            before, after = factor.shape[:at], factor.shape[at + 1 :]
            digits = factor.reshape(*before, slower, shape[axis], -1, *after)
            return lax.collapse(lax.slice_in_dim(digits, start, stop, axis=at + 1), at, at + 3)

        axes[axis] = [(own, stop - start)]
        pattern = tidy([digit for digits in axes for digit in digits])
        return Outer(part(self.a, "i"), part(self.b, "j"), pattern)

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
    """`values[t]` added to row `ids[t]` of `height` rows. The values of padding are zeros.

    If `flipped`, the array is the transpose of that, as for a table whose entries are columns.
    """

    ids: Array
    values: Array
    height: int = dataclasses.field(metadata={"static": True})
    flipped: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def pattern(self) -> Pattern:
        digits = [("i", self.height), ("j", self.values.shape[-1])]
        return tidy(digits[::-1] if self.flipped else digits)

    def dense(self, shape: Shape) -> Array:
        # Merging first leaves no sum to a GPU's atomic additions, whose order changes.
        ids, values = (lax.collapse(whole(x), 0, self.ids.ndim) for x in (self.ids, self.values))
        ids, values = merge_rows(ids, values, self.height)
        table = fill_table(ids, values, None, (self.height, values.shape[-1]))
        return (table.T if self.flipped else table).reshape(shape)

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Rows | None":
        if (moved := _moved_digits(self.pattern, shape, permutation)) is None:
            return None

        def ends_with(kind: str) -> bool:
            """Whether the digits of this kind come last, and each kind has kept its order."""
            return moved == sorted(moved, key=lambda d: (d.kind == kind, d.old_place))

        if not (ends_with("j") or ends_with("i")):
            return None
        return dataclasses.replace(self, flipped=not ends_with("j"))

    def times(self, shape: Shape, factor: Array) -> "Rows | None":
        if factor.size > 1:
            return None
        values = floats.times(self.values, factor.reshape(()))
        return rows(self.ids, values, self.height, self.flipped)

    def sliced(self, shape: Shape, axis: int, start: int, stop: int) -> "Rows | None":
        """Some of the rows, or some of the values of each."""
        axes = by_axis(self.pattern, shape)
        if axes and axes[axis] == [("i", self.height)]:
            return rows(self.ids - start, self.values, stop - start, self.flipped)
        if axes and axes[axis] == [("j", self.values.shape[-1])]:
            return dataclasses.replace(self, values=self.values[:, start:stop])
        return None

    def summed(self) -> "Rows":
        return Rows(self.ids.ravel(), lax.collapse(self.values, 0, 2), self.height, self.flipped)


Factored = Outer | Rows


def pays(positions: int, rows: int, columns: int) -> bool:
    return min(rows, columns) > 1 and 0 < 2 * positions**2 < rows * columns


def whole(x: Array) -> Array:
    """An example's factors are small, so on an Explicit mesh every device gets all of them."""
    return meshes.unshard(jnp.asarray(x), *range(jnp.ndim(x)))


def rows(ids: Array, values: Array, height: int, flipped: bool = False) -> Rows:
    ids, values = meshes.vary_together((ids, values))
    real = (ids >= 0) & (ids < height)
    return Rows(jnp.where(real, ids, height), jnp.where(real[:, None], values, 0), height, flipped)
