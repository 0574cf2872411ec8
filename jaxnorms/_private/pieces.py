"""Cuts a gradient whose terms cover different blocks of a weight into pieces that do not overlap.

The squared norms of such pieces add, so each can be held as if it were a leaf of its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorms._core import meshes
from jaxnorms._private.boxes import Box, Shape
from jaxnorms._private.term_sums import Placed, Sum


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
                edges.index(stop) - edges.index(start) for edges, start, stop in stretches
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
