"""Launches the sums of gathered rows. The tiles are those that won on an H200."""

import math
from typing import Any

from jax import Array

from jaxnorms._triton import calls
from jaxnorms._triton.calls import ceil_div

# One thread adds up this many neighbours of a sorted list.
STRETCH = 64

_TILE_VALUES = 512


def takes_rows_of(x: Any) -> bool:
    return calls.takes(x) and x.size // x.shape[0] <= _TILE_VALUES * calls.LONGEST_SECOND_AXIS


def _tiles(count: int, x: Any) -> tuple[list[int], dict[str, int]]:
    """The grid and the sizes for `count` sums of rows of `x`."""
    columns = math.prod(x.shape[1:])
    wide = min(calls.power_of_two_above(columns), _TILE_VALUES)
    tall = _TILE_VALUES // wide
    grid = [ceil_div(count, tall), ceil_div(columns, wide)]
    return grid, {"COLUMNS": columns, "TALL": tall, "WIDE": wide}


def bags_pay(table: Any, ids: Any) -> bool:
    """A program walks its bags' slots one by one, so there must be one for each multiprocessor."""
    return math.prod(_tiles(ids.size // ids.shape[-1], table)[0]) >= calls.PROCESSORS


def bag_sums(table: Array, ids: Array, weights: Array) -> Array:
    bags = ids.size // ids.shape[-1]
    grid, sizes = _tiles(bags, table)
    sizes |= {"HEIGHT": len(table), "BAGS": bags, "SLOTS": ids.shape[-1]}
    result = calls.float32s(*ids.shape[:-1], *table.shape[1:])
    return calls.call("segments.bag_sums", grid, [table, ids, weights], [result], **sizes)[0]


def run_sums(
    runs: Array, sources: Array, weights: Array | None, values: Array, size: int
) -> list[Array]:
    """Sums `values[sources] * weights` into the rows `runs`, which count up from 0 and end in -1s.

    It gives `size` sums, each of the part of its run that lies in the stretch where it starts. It
    also gives what each stretch adds to a run that started before it.
    """
    row, count = values.shape[1:], len(runs)
    grid, sizes = _tiles(ceil_div(max(size, count), STRETCH), values)
    sizes |= {"IDS": count, "SIZE": size, "LENGTH": STRETCH}
    operands = [runs, sources, weights, values, runs.max() + 1]
    results = [calls.float32s(size, *row), calls.float32s(ceil_div(count, STRETCH), *row)]
    return calls.call("segments.run_sums", grid, operands, results, **sizes)
