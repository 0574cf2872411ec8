"""Launches the sums down an image's channels. The tiles are those that won on an H200."""

from jax import Array

from jaxnorms._triton import calls
from jaxnorms._triton.calls import ceil_div, power_of_two_above

# With fewer channels or pixels, most of a tile would be padding.
FEWEST_COLUMNS = 8
FEWEST_ROWS = 16
# The tiles of this many columns still fit along the grid's second axis.
MOST_COLUMNS = 64 * calls.LONGEST_SECOND_AXIS

_PROGRAMS = 4 * calls.PROCESSORS
_TILE_VALUES = 2048
_UNROLL = 8
# A program adds up at most this many tiles, or its sums would drift.
_MOST_STEPS = 256


def column_sums(x: Array, pivot: Array) -> Array:
    """For `x` of shape `(outer, rows, columns)`, gives `(outer, 6, columns)`.

    Those are the sums of `x - pivot` at each of the three scales, and then those of its squares.
    """
    outer, rows, columns = x.shape
    # `columns & -columns` is the largest power of two that divides them, and so wastes no thread.
    wide = min(power_of_two_above(columns), max(64, columns & -columns), 256)
    tall = min(_TILE_VALUES // wide, power_of_two_above(rows))
    across, tiles = ceil_div(columns, wide), ceil_div(rows, tall)
    cuts = ceil_div(_PROGRAMS, outer * across)
    steps = min(max(ceil_div(tiles, cuts), min(_UNROLL, tiles)), _MOST_STEPS)
    blocks = ceil_div(tiles, steps)
    sizes = {"ROWS": rows, "COLUMNS": columns, "TALL": tall, "WIDE": wide}
    sizes |= {"STEPS": steps, "BLOCKS": blocks, "UNROLL": _UNROLL}
    results = [calls.float32s(outer, blocks, 6, columns)]
    grid = outer * blocks, across
    return calls.call("columns.column_sums", grid, [x, pivot], results, 8, **sizes)[0].sum(1)
