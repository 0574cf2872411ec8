"""The sums down an image's channels, for batch and group norms whose channels come last."""

import triton
import triton.language as tl

from jaxnorms._triton.src.ranges import (
    HIGH,
    RATIO,
    ROOT_OF_RATIO,
    any_of,
    choose_scale,
    scale_power,
    scaled_difference,
)


@triton.jit
def _sums(
    x_ptr: tl.tensor, start: tl.tensor, column: tl.tensor, pivot: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    STEPS: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    total, squares = tl.zeros((TALL, WIDE), tl.float32), tl.zeros((TALL, WIDE), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=UNROLL):
        row = (start + step * TALL + tl.arange(0, TALL))[:, None]
        inside = (row < ROWS) & (column < COLUMNS)
        x = tl.load(x_ptr + row * COLUMNS + column, inside).to(tl.float32)
        deviations = tl.where(inside, scaled_difference(x, pivot, scale), 0.0)
        total += deviations
        squares += deviations * deviations
    return tl.sum(total, 0, keep_dims=True), tl.sum(squares, 0, keep_dims=True)


@triton.jit
def column_sums(
    x_ptr: tl.tensor, pivot_ptr: tl.tensor, out_ptr: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    STEPS: tl.constexpr, BLOCKS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """For `(outer, ROWS, COLUMNS)`, the sums of `x - pivot` and of its squares over a block's rows.

    A block is `STEPS` tiles. It sums at the one scale that it needs, and converts that to all
    three, so the result is `(outer, BLOCKS, 2, 3, COLUMNS)`.
    """
    program = tl.program_id(0).to(tl.int64)
    outer, start = program // BLOCKS, program % BLOCKS * (STEPS * TALL)
    column = (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    exists = column < COLUMNS
    x_ptr += outer * ROWS * COLUMNS
    pivot = tl.load(pivot_ptr + outer * COLUMNS + column, exists, other=0.0)
    one = tl.full((1, WIDE), 1, tl.float32)
    total, squares = _sums(
        x_ptr, start, column, pivot, one, ROWS, COLUMNS, TALL, WIDE, STEPS, UNROLL
    )
    scale = tl.where(squares <= HIGH, choose_scale(squares), 1 / RATIO)
    if any_of(exists & (scale != 1)):
        again = _sums(x_ptr, start, column, pivot, scale, ROWS, COLUMNS, TALL, WIDE, STEPS, 1)
        total = tl.where(scale == 1, total, again[0])
        squares = tl.where(scale == 1, squares, again[1])
    out_ptr += program * 6 * COLUMNS + column
    for i in tl.static_range(3):
        # The ratio of two scales may not fit a float32, but its root does.
        root = 2.0 ** (42 * (i - 1)) * scale_power(scale, 1 / ROOT_OF_RATIO)
        tl.store(out_ptr + i * COLUMNS, total * root * root, exists)
        tl.store(out_ptr + (3 + i) * COLUMNS, squares * root * root * root * root, exists)
