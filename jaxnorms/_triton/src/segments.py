"""Sums of gathered rows, in a fixed order and with no atomic additions."""

import triton
import triton.language as tl


@triton.jit
def run_sums(
    runs_ptr: tl.tensor, sources_ptr: tl.tensor, weights_ptr: tl.tensor, values_ptr: tl.tensor,
    count_ptr: tl.tensor, out_ptr: tl.tensor, carry_ptr: tl.tensor,
    IDS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    LENGTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`out[runs] += values[sources] * weights`, and zeros in the rows from `count` on.

    The `runs` are sorted, with -1 for padding. Each row of the tile walks a stretch of `LENGTH` of
    them. What it adds to a run that began in an earlier stretch goes to `carry`, so an id that is
    hit a million times is shared among many threads.
    """
    stretch = (tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL))[:, None]
    column = (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    start, exists, count = stretch * LENGTH, column < COLUMNS, tl.load(count_ptr)
    before = tl.load(runs_ptr + start - 1, (start > 0) & (start < IDS), other=-1)
    run = tl.load(runs_ptr + start, start < IDS, other=-1)
    total, carry = tl.zeros((TALL, WIDE), tl.float32), tl.zeros((TALL, WIDE), tl.float32)
    for step in tl.range(LENGTH, loop_unroll_factor=4):
        place = start + step
        following = tl.load(runs_ptr + place + 1, place + 1 < IDS, other=-1)
        source = tl.load(sources_ptr + place, run >= 0, other=0).to(tl.int64)
        term = tl.load(values_ptr + source * COLUMNS + column, (run >= 0) & exists, other=0.0)
        term = term.to(tl.float32)
        if weights_ptr is not None:
            term *= tl.load(weights_ptr + place, run >= 0, other=0.0)
        total += term
        ends = (following != run) | (step == LENGTH - 1)
        own = ends & (run >= 0) & (run != before) & (run < SIZE)
        tl.store(out_ptr + run.to(tl.int64) * COLUMNS + column, total, own & exists)
        padding = (place >= count) & (place < SIZE) & exists
        tl.store(out_ptr + place * COLUMNS + column, tl.zeros_like(total), padding)
        carry = tl.where(run == before, total, carry)
        total, run = tl.where(ends, 0.0, total), following
    tl.store(carry_ptr + stretch * COLUMNS + column, carry, (start < IDS) & exists)


@triton.jit
def bag_sums(
    table_ptr: tl.tensor, ids_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, BAGS: tl.constexpr, SLOTS: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`out[bag] = sum(weights[bag] * table[ids[bag]])`. An id outside the table reads zeros."""
    bag = (tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL))[:, None]
    column = (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    total = tl.zeros((TALL, WIDE), tl.float32)
    for slot in tl.range(SLOTS, loop_unroll_factor=4):
        row = tl.load(ids_ptr + bag * SLOTS + slot, bag < BAGS, other=-1).to(tl.int64)
        weight = tl.load(weights_ptr + bag * SLOTS + slot, bag < BAGS, other=0.0)
        real = (row >= 0) & (row < HEIGHT) & (column < COLUMNS)
        term = tl.load(table_ptr + row * COLUMNS + column, real, other=0.0)
        total += weight * term.to(tl.float32)
    tl.store(out_ptr + bag * COLUMNS + column, total, (bag < BAGS) & (column < COLUMNS))
