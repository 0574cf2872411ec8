"""Launches the kernels on all pairs of points. The tiles are those that won on an H200.

Points are float32, of shapes `(..., n, d)` and `(..., m, d)` with equal leading axes.
"""

import math
from typing import Any, NamedTuple

from jax import Array

from jaxnorms._triton import calls
from jaxnorms._triton.calls import ceil_div, power_of_two_above

FEW_FEATURES = 8
# A point's place in its set is an int32, with room for the padding of a tile.
MOST_POINTS = 1 << 30
# With fewer pairs there are too few tiles for the card, and each walks its features alone.
FEWEST_PAIRS = 1 << 18

_UNROLL = 4
_PULLS_PROGRAMS = 2048


class _Tile(NamedTuple):
    tall: int
    wide: int
    warps: int

    def counts(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, self.tall), ceil_div(columns, self.wide)

    def fill(self, rows: int, columns: int) -> float:
        """The share of the tiles that is not padding."""
        return rows * columns / (math.prod(self.counts(rows, columns)) * self.tall * self.wide)

    def sizes(self, x: Any, y: Any) -> dict[str, int]:
        points = {"N": x.shape[-2], "M": y.shape[-2], "D": x.shape[-1]}
        return points | {"TALL": self.tall, "WIDE": self.wide, "warps": self.warps}


_FEW_PULLS_TILE = _Tile(32, 128, 1)


def _sets(x: Any) -> int:
    return math.prod(x.shape[:-2])


def _distances_tile(x: Any) -> _Tile:
    return _Tile(32, 128, 4) if x.shape[-1] <= FEW_FEATURES else _Tile(16, 512, 4)


def _pulls_tile(own: Any) -> _Tile:
    wide = min(128, power_of_two_above(own.shape[-1]))
    return _Tile(16 * 128 // wide, wide, 2)


def _fills_the_card(x: Any, y: Any) -> bool:
    return _sets(x) * x.shape[-2] * y.shape[-2] >= FEWEST_PAIRS


def distances_pay(x: Any, y: Any) -> bool:
    """On full tiles the kernel beat XLA 1.5 times for few features, and 10 to 20 times for many."""
    least = 2 / 3 if x.shape[-1] <= FEW_FEATURES else 1 / 8
    return _fills_the_card(x, y) and _distances_tile(x).fill(x.shape[-2], y.shape[-2]) >= least


def pulls_pay(x: Any, y: Any) -> bool:
    """On full tiles, both kernels beat XLA at least 3 times."""
    if x.shape[-1] <= FEW_FEATURES:
        fill = _FEW_PULLS_TILE.fill(x.shape[-2], y.shape[-2])
    else:
        fill = min(_pulls_tile(own).fill(*own.shape[-2:]) for own in (x, y))
    return _fills_the_card(x, y) and fill >= 1 / 3


def distances(x: Array, y: Array, metric: str) -> Array:
    tile, result = _distances_tile(x), calls.float32s(*x.shape[:-1], y.shape[-2])
    grid = [_sets(x) * math.prod(tile.counts(x.shape[-2], y.shape[-2]))]
    options: Any = {"METRIC": metric, "UNROLL": _UNROLL} | tile.sizes(x, y)
    return calls.call("pairs.distances", grid, [x.mT, y.mT], [result], **options)[0]


def pulls(
    weights: Array,
    x: Array,
    y: Array,
    l1: bool,
    sides: tuple[int, ...],
    scaling: tuple[Array | None, Array | None] = (None, None),
) -> list[Array]:
    """For each point of those `sides`, the sum over its pairs of `weights` times their slopes.

    A slope is the difference from the other point, or with `l1` its sign. `scaling` may have the
    distances, by whose scales the slopes are then multiplied, and whether any needs that.
    """
    if x.shape[-1] > FEW_FEATURES:
        return [_pulls(weights, (x, y), side, l1, scaling) for side in sides]
    down, across = _FEW_PULLS_TILE.counts(x.shape[-2], y.shape[-2])
    shares = [
        calls.float32s(*own.shape[:-2], count, own.shape[-1], own.shape[-2])
        for own, count in ((x, across), (y, down))
    ]
    grid, sizes = [_sets(x) * down * across], _FEW_PULLS_TILE.sizes(x, y)
    found = calls.call(
        "pairs.pulls_of_few_features", grid, [weights, x.mT, y.mT, *scaling], shares, L1=l1, **sizes
    )
    return [found[side].sum(-3).mT for side in sides]


def _pulls(weights: Array, sets: tuple[Array, Array], side: int, l1: bool, scaling: Any) -> Array:
    """The others are cut into runs, until there are enough programs to fill the card.

    A run has at least one point for each feature, so its share is no larger than its weights.
    """
    weights, own, others = weights if side else weights.mT, sets[side], sets[1 - side]
    tile, count, features = _pulls_tile(own), others.shape[-2], own.shape[-1]
    tiles = _sets(own) * math.prod(tile.counts(*own.shape[-2:]))
    run = power_of_two_above(max(64, features, ceil_div(count, ceil_div(_PULLS_PROGRAMS, tiles))))
    runs = ceil_div(count, run)
    shares = calls.float32s(*own.shape[:-2], runs, *own.shape[-2:])
    options: Any = {"L1": l1, "SIDE": side, "RUN": run, "UNROLL": _UNROLL} | tile.sizes(own, others)
    operands = [weights, own, others, *scaling]
    (found,) = calls.call("pairs.pulls", [tiles, runs], operands, [shares], **options)
    return found.sum(-3)


def group_minima(x: Array, y: Array, *pairs: Array | None, group: int) -> Array:
    """Each query's least squared distance to each `group` of points, as `(..., groups, n)`.

    `pairs` are the arrays of a search's filter, with None for one that is not in use.
    """
    tile, where = _Tile(group, 256, 2), pairs[0]
    groups, across = tile.counts(y.shape[-2], x.shape[-2])
    result = calls.float32s(*x.shape[:-2], groups, x.shape[-2])
    options = {"MASKS": 0 if where is None else where.shape[-2], "UNROLL": _UNROLL}
    grid, operands = [_sets(x) * groups * across], [x.mT, y.mT, *pairs]
    (found,) = calls.call(
        "pairs.group_minima", grid, operands, [result], **options, **tile.sizes(x, y)
    )
    return found
