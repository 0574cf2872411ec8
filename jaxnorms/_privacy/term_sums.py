"""A value on its way to a weight's gradient, held as a sum of terms in factors.

A model that takes a block of a weight, such as one of its stacked layers, has a gradient that puts
that block in place. So a term may lie in a `Box`. In the end the weight is cut along a `Grid` into
pieces that do not overlap. Their squared norms add, so each can be held as a leaf of its own.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxnorms._core import floats, meshes
from jaxnorms._core.jaxprs import name_of
from jaxnorms._privacy.factors import Factored, Outer, Shape, whole


class Box(NamedTuple):
    """The block of `shape` that begins at `start` in an array of the shape `within`."""

    start: Shape
    shape: Shape
    within: Shape

    @staticmethod
    def between(start: Sequence[int], stop: Sequence[int], within: Sequence[int]) -> "Box":
        shape = (int(b - a) for a, b in zip(start, stop, strict=True))
        return Box(tuple(map(int, start)), tuple(shape), tuple(within))

    @staticmethod
    def along(within: Shape, axis: int, start: int, stop: int) -> "Box":
        replaced = lambda values, value: (*values[:axis], value, *values[axis + 1 :])
        return Box.between(replaced((0,) * len(within), start), replaced(within, stop), within)

    @property
    def stop(self) -> Shape:
        return tuple(a + size for a, size in zip(self.start, self.shape, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def transposed(self, permutation: Sequence[int]) -> "Box":
        return Box(*(tuple(values[axis] for axis in permutation) for values in self))

    def stacked(self, count: int) -> "Box":
        return Box((0, *self.start), (count, *self.shape), (count, *self.within))

    def overlap(self, other: "Box") -> "Box | None":
        start, stop = map(max, self.start, other.start), map(min, self.stop, other.stop)
        box = Box.between(list(start), list(stop), self.within)
        return box if all(size > 0 for size in box.shape) else None

    def inside(self, outer: "Box") -> "Box":
        """The same elements, as a block of the block `outer`."""
        start = tuple(a - b for a, b in zip(self.start, outer.start, strict=True))
        return Box(start, self.shape, outer.shape)

    def outside(self, outer: "Box") -> "Box":
        """The inverse of `inside`."""
        start = tuple(a + b for a, b in zip(self.start, outer.start, strict=True))
        return Box(start, self.shape, outer.within)

    def reshaped(self, within: Shape) -> "Box | None":
        """The same elements after the array is reshaped, if they are still a block."""
        start, shape = [0] * len(within), [1] * len(within)
        for old, new in _matching_axes(self.within, within):
            first = _flat([self.start[axis] for axis in old], self.within, old)
            last = _flat([self.stop[axis] - 1 for axis in old], self.within, old)
            count = math.prod(self.shape[axis] for axis in old)
            if last - first + 1 != count:
                return None
            for axis in reversed(new):
                first, start[axis] = divmod(first, within[axis])
                last, end = divmod(last, within[axis])
                shape[axis] = end - start[axis] + 1
            if min(shape) < 1 or math.prod(shape[axis] for axis in new) != count:
                return None
        return Box(tuple(start), tuple(shape), tuple(within))


def _flat(index: Sequence[int], shape: Shape, axes: range) -> int:
    flat = 0
    for i, axis in zip(index, axes, strict=True):
        flat = flat * shape[axis] + i
    return flat


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that a reshape turns into each other."""
    # For each product of a shape's first sizes, how many sizes that is.
    ends = [{math.prod(shape[:k]): k for k in range(len(shape) + 1)} for shape in (old, new)]
    for before, after in itertools.pairwise(sorted(ends[0].keys() & ends[1].keys())):
        yield range(ends[0][before], ends[0][after]), range(ends[1][before], ends[1][after])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placed:
    """A term in one block of an array that is otherwise zero. The array may since be reshaped."""

    term: Any
    box: Box = dataclasses.field(metadata={"static": True})

    def dense(self, shape: Shape) -> Array:
        edges = zip(self.box.start, self.box.stop, self.box.within, strict=True)
        padding = [(start, size - stop) for start, stop, size in edges]
        return jnp.pad(self.term.dense(self.box.shape), padding).reshape(shape)

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Placed | None":
        box = self.box.reshaped(shape)
        term = box and self.term.transposed(box.shape, permutation)
        return Placed(term, box.transposed(permutation)) if box and term else None

    def times(self, shape: Shape, factor: Array) -> "Placed | None":
        box = self.box.reshaped(shape) if factor.size > 1 else self.box
        if box and factor.size > 1:
            sizes = zip(box.slices, factor.shape, strict=True)
            factor = whole(factor)[tuple(part if size > 1 else slice(None) for part, size in sizes)]
        term = box and self.term.times(box.shape, factor)
        return Placed(term, box) if box and term else None

    def stacked(self) -> "Placed":
        return Placed(self.term.stacked(), self.box.stacked(len(self.term.a)))

    def summed(self) -> "Placed":
        return Placed(self.term.summed(), self.box)


def bare(term: Factored | Placed) -> Factored:
    return term.term if isinstance(term, Placed) else term


def _placed(term: Factored | Placed, box: Box) -> Factored | Placed | None:
    if not isinstance(term, Placed):
        return term if box.shape == box.within else Placed(term, box)
    inner = term.box.reshaped(box.shape)
    return inner and Placed(term.term, inner.outside(box))


def _cut(term: Any, box: Box) -> Any:
    """The block `box` of a term that covers the whole array, or None if it cannot be cut so."""
    shape = list(box.within)
    for axis, (start, stop) in enumerate(zip(box.start, box.stop, strict=True)):
        if term and stop - start < shape[axis]:
            term, shape[axis] = term.sliced(tuple(shape), axis, start, stop), stop - start
    return term


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """An array, as a sum of `terms` and of `rest`. With neither, it is zero.

    In the body of a `scan` it may also hold, once each, what came in at the places `carried`.
    """

    terms: tuple[Any, ...] = ()
    rest: Array | None = None
    carried: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __add__(self, other: "Sum") -> "Sum":
        rests = [x for x in (self.rest, other.rest) if x is not None]
        rest = functools.reduce(lambda a, b: a + b.astype(a.dtype), rests) if rests else None
        return Sum(self.terms + other.terms, rest, self.carried + other.carried)

    @property
    def only_terms(self) -> bool:
        return self.rest is None and not self.carried

    def placed(self, box: Box) -> "Sum | None":
        """For a sum of `only_terms`: an array that has it in `box`, and zeros around it."""
        terms = [_placed(term, box) for term in self.terms]
        return Sum(tuple(terms)) if all(terms) else None

    def cut(self, box: Box) -> "Sum | None":
        """For a sum of `only_terms`: its block `box`."""
        terms = []
        for term in self.terms:
            if not isinstance(term, Placed):
                terms.append(_cut(term, box))
            elif not (own := term.box.reshaped(box.within)):
                return None
            elif shared := own.overlap(box):
                part = _cut(term.term, shared.inside(own))
                terms.append(part and _placed(part, shared.inside(box)))
        return Sum(tuple(terms)) if all(terms) else None

    def joined(self) -> list[Any]:
        """One term for each kind, layout and block, with the positions of all that have those."""
        kinds: dict[Any, list[Any]] = {}
        for term in self.terms:
            box, term = term.box if isinstance(term, Placed) else None, bare(term)
            term = term.upright() if isinstance(term, Outer) else term
            key = type(term), term.pattern, box
            kinds.setdefault(key, []).append(Placed(term, box) if box else term)

        def join(axis: int, *parts: Array) -> Array:
            if len({part.dtype for part in parts}) > 1:
                widest = functools.reduce(jnp.promote_types, [floats.widen(p).dtype for p in parts])
                parts = tuple(part.astype(widest) for part in parts)
            return jnp.concatenate(meshes.vary_together(parts), axis)

        return [
            jax.tree.map(functools.partial(join, int(kind is Outer)), *terms)
            for (kind, *_), terms in kinds.items()
        ]

    def dense(self, like: Any) -> Array:
        """The array itself, with the type `like`."""
        parts = [term.dense(like.shape) for term in self.joined()]
        parts += [] if self.rest is None else [self.rest]
        parts = parts or [jnp.zeros(like.shape, like.dtype)]
        parts = [meshes.typed_like(part.astype(like.dtype), like) for part in parts]
        return sum(parts[1:], parts[0])


# For each such primitive, how many of its first operands are arrays that it moves.
MOVED_OPERANDS = {
    "concatenate": None,
    "stack": None,
    "split": 1,
    "unstack": 1,
    "slice": 1,
    "pad": 1,
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
}


def moved_blocks(eqn: Any, operands: Sequence[Any]) -> list[Sum] | None:
    """The equation's results, or None unless they are sums of terms as its operands are."""
    name, params = name_of(eqn), eqn.params
    sums = operands[: MOVED_OPERANDS[name]]
    shapes = [x.aval.shape for x in eqn.invars]
    if not all(isinstance(x, Sum) and x.only_terms for x in sums):
        return None
    if not all(x.aval.size for x in eqn.outvars):
        return None
    x, out = sums[0], eqn.outvars[0].aval.shape
    results: list[Sum | None] = [None]
    if name in ("concatenate", "stack"):
        axis = params["axis" if name == "stack" else "dimension"]
        sizes = [1 if name == "stack" else shape[axis] for shape in shapes]
        parts = list(map(Sum.placed, sums, _side_by_side(out, axis, sizes)))
        results = [sum(filter(None, parts), Sum()) if all(parts) else None]
    elif name in ("split", "unstack"):
        sizes = params.get("sizes", [1] * len(eqn.outvars))
        results = list(map(x.cut, _side_by_side(shapes[0], params["axis"], sizes)))
    elif name == "slice" and all(step == 1 for step in params["strides"] or ()):
        results = [x.cut(Box.between(params["start_indices"], params["limit_indices"], shapes[0]))]
    elif name == "pad" and is_zero(eqn.invars[1]):
        results = [_padded(x, shapes[0], params["padding_config"], out)]
    elif name == "dynamic_slice" and (box := _fixed_box(eqn.invars[1:], out, shapes[0])):
        results = [x.cut(box)]
    elif name == "dynamic_update_slice" and not x.terms:
        box = _fixed_box(eqn.invars[2:], shapes[1], out)
        results = [box and sums[1].placed(box)]
    return list(filter(None, results)) if all(results) else None


def is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.shape(atom.val) and atom.val == 0


def _side_by_side(within: tuple[int, ...], axis: int, sizes: Sequence[int]) -> list[Box]:
    edges = itertools.accumulate(map(int, sizes), initial=0)
    return [Box.along(within, axis, *stretch) for stretch in itertools.pairwise(edges)]


def _padded(x: Sum, shape: tuple[int, ...], config: Any, out: tuple[int, ...]) -> Sum | None:
    """Padding that is negative cuts."""
    if any(between for _, _, between in config):
        return None
    block = Box(tuple(int(low) for low, _, _ in config), shape, out)
    kept = block.overlap(Box((0,) * len(out), out, out))
    part = kept and x.cut(kept.inside(block))
    return part.placed(kept) if part and kept else None


def _fixed_box(
    starts: Sequence[Any], shape: tuple[int, ...], within: tuple[int, ...]
) -> Box | None:
    """The block of a dynamic slice, if it is known. One that would stick out is moved in."""
    axes = [(x, full - size) for x, size, full in zip(starts, shape, within, strict=True)]
    if any(room and not isinstance(x, Literal) for x, room in axes):
        return None
    return Box(tuple(room and min(max(int(x.val), 0), room) for x, room in axes), shape, within)


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where each axis of an array of the shape `within` is cut."""

    within: Shape
    edges: tuple[Shape, ...]

    @staticmethod
    def around(gradient: Sum) -> "Grid | None":
        """The coarsest grid that has each term's block as whole pieces, if there is one."""
        boxes = [term.box for term in gradient.terms if isinstance(term, Placed)]
        for within in dict.fromkeys(box.within for box in boxes):
            found = [box.reshaped(within) for box in boxes]
            if None not in found:
                corners = [corner for box in found if box for corner in (box.start, box.stop)]
                edges = zip((0,) * len(within), within, *corners, strict=True)
                return Grid(within, tuple(tuple(sorted(set(each))) for each in edges))
        return None

    @property
    def boxes(self) -> list[Box]:
        stretches = itertools.product(*map(itertools.pairwise, self.edges))
        return [Box.between([a for a, _ in s], [b for _, b in s], self.within) for s in stretches]

    def cuts(self, gradient: Sum) -> int:
        """How many pieces the terms are cut into, or the whole array if that is more."""
        total = math.prod(len(edges) - 1 for edges in self.edges)

        def pieces(term: Any) -> int:
            box = term.box.reshaped(self.within) if isinstance(term, Placed) else None
            if box is None:
                return total
            stretches = zip(self.edges, box.start, box.stop, strict=True)
            return math.prod(
                cuts.index(stop) - cuts.index(start) for cuts, start, stop in stretches
            )

        return max(total, sum(map(pieces, gradient.terms)))

    def join(self, pieces: Sequence[Array]) -> Array:
        """The array that has one of `pieces` in each of the `boxes`."""
        pieces = meshes.vary_together(list(pieces))
        for axis, edges in reversed(list(enumerate(self.edges))):
            count = len(edges) - 1
            runs = (pieces[i : i + count] for i in range(0, len(pieces), count))
            pieces = [jnp.concatenate(run, axis) for run in runs]
        return pieces[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pieces:
    """A gradient, as one for each box of a grid."""

    gradients: list[Any]
    grid: Grid = dataclasses.field(metadata={"static": True})
