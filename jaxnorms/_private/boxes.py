"""The geometry of a block of an array, such as one layer of stacked weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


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
