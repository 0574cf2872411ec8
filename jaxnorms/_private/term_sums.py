"""A value on its way to a weight's gradient, held as a sum of terms in factors."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import floats, meshes
from jaxnorms._private.boxes import Box, Shape
from jaxnorms._private.factors import Outer, Term, whole


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placed:
    """A term in one block of an array that is otherwise zero. The array may since be reshaped."""

    term: Any
    box: Box = dataclasses.field(metadata={"static": True})

    def dense(self, shape: Shape) -> Array:
        block, box = self.term.dense(self.box.shape), self.box
        padding = [
            (a, size - b) for a, b, size in zip(box.start, box.stop, box.within, strict=True)
        ]
        return jnp.pad(block, padding).reshape(shape)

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


def bare(term: Term | Placed) -> Term:
    return term.term if isinstance(term, Placed) else term


def _placed(term: Term | Placed, box: Box) -> Term | Placed | None:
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
