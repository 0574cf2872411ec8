"""Layers, clips and unit vectors of rows that fit in registers. Each rule reads its operands once.

The arrays are `ROWS` by `COLUMNS`, and a tile holds whole rows.
"""

import triton
import triton.language as tl

from jaxnorms._triton.src import ranges
from jaxnorms._triton.src.ranges import (
    HIGH,
    RATIO,
    ROOT_OF_RATIO,
    any_of,
    choose_scale,
    inverse_or_zero,
    is_finite,
    masked,
    scale_power,
    scaled_difference,
)


@triton.jit
def _tile(
    number: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's rows and columns, each element's place in the array, and which of those exist."""
    row = (number.to(tl.int64) * TALL + tl.arange(0, TALL))[:, None]
    column = tl.arange(0, WIDE)[None, :]
    return row, column, row * COLUMNS + column, (row < ROWS) & (column < COLUMNS)


@triton.jit
def _load(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer, inside, other=0.0).to(tl.float32)


@triton.jit
def _load_weight(
    pointer: tl.tensor, tile: tl.tensor, column: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, SHARING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The row of weights for a tile. Each run of `SHARING` rows of `x` has one."""
    if SHARING < ROWS:
        pointer += tile.to(tl.int64) * TALL // SHARING * COLUMNS
    return _load(pointer + column, column < COLUMNS)


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _moments(
    x: tl.tensor, first: tl.tensor, inside: tl.tensor, scale: tl.tensor,
    COLUMNS: tl.constexpr, CENTRED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each row's pivot, and the mean and variance of its scaled deviations, as in statistics.py."""
    pivot, mean = first, tl.zeros_like(first)
    if CENTRED:
        step = _sum(tl.where(inside, scaled_difference(x, first, scale), 0.0)) * (1 / COLUMNS)
        down, step = tl.minimum(scale, 1.0), tl.where(scale > 1, step * (1 / RATIO), step)
        # After a smaller step, the differences from the pivot could be subnormal.
        step = tl.where(tl.abs(step) < 2.0**-103, 0.0, step)
        pivot = (first * down + step) * scale_power(down, 1 / RATIO)
    deviations = tl.where(inside, scaled_difference(x, pivot, scale), 0.0)
    variance = _sum(deviations * deviations) * (1 / COLUMNS)
    if CENTRED:
        mean = _sum(deviations) * (1 / COLUMNS)
        variance -= mean * mean
    return pivot, mean, tl.where(variance < 0, 0.0, variance)


@triton.jit
def layer(
    eps_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor, inverse_ptr: tl.tensor, pivot_ptr: tl.tensor, mean_ptr: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    SHARING: tl.constexpr,
) -> None:  # fmt: skip
    """`out = ((x - pivot) * scale - mean) * inverse * weight + bias`.

    A layer with no bias is not centred. Each moment is written if it has a pointer.
    """
    CENTRED: tl.constexpr = bias_ptr is not None
    tile = tl.program_id(0)
    row, column, at, inside = _tile(tile, ROWS, COLUMNS, TALL, WIDE)
    x, eps = _load(x_ptr + at, inside), tl.load(eps_ptr)
    first = tl.zeros((TALL, 1), tl.float32)
    if CENTRED:
        first = _load(x_ptr + row * COLUMNS, row < ROWS)
    one = tl.full((TALL, 1), 1, tl.float32)
    pivot, mean, variance = _moments(x, first, inside, one, COLUMNS, CENTRED)
    scale = tl.where(variance <= HIGH, tl.maximum(choose_scale(variance + eps), 1.0), 1 / RATIO)
    if any_of(scale != 1):
        # A row that was in range keeps its first result, whatever the others hold.
        again = _moments(x, first, inside, scale, COLUMNS, CENTRED)
        pivot = tl.where(scale == 1, pivot, again[0])
        mean = tl.where(scale == 1, mean, again[1])
        variance = tl.where(scale == 1, variance, again[2])
    inverse = inverse_or_zero(tl.sqrt_rn(variance + eps * scale * scale))
    weight = _load_weight(weight_ptr, tile, column, ROWS, COLUMNS, TALL, SHARING)
    if CENTRED:
        bias = _load_weight(bias_ptr, tile, column, ROWS, COLUMNS, TALL, SHARING)
        out = (scaled_difference(x, pivot, scale) - mean) * inverse * weight + bias
    else:
        out = x * scale * inverse * weight
    tl.store(out_ptr + at, out, inside)
    if scale_ptr is not None:
        tl.store(scale_ptr + row, scale, row < ROWS)
        tl.store(inverse_ptr + row, inverse, row < ROWS)
    if pivot_ptr is not None:
        tl.store(pivot_ptr + row, pivot, row < ROWS)
        tl.store(mean_ptr + row, mean, row < ROWS)


@triton.jit
def layer_backward(
    x_ptr: tl.tensor, dout_ptr: tl.tensor, weight_ptr: tl.tensor,
    scale_ptr: tl.tensor, inverse_ptr: tl.tensor, pivot_ptr: tl.tensor, mean_ptr: tl.tensor,
    dx_ptr: tl.tensor, dot_ptr: tl.tensor, dweight_ptr: tl.tensor, dbias_ptr: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    SHARING: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`dx = (g - mean(g) - normalized * dot) / deviation`, for `dot = mean(normalized * g)`.

    Here `g = dout * weight`. A program takes `STEPS` tiles, and writes one row of partial sums for
    the weights. With no pointers for those, it gives the layer's tangent along `dout`, which is
    the same map with the weight applied last.
    """
    CENTRED: tl.constexpr = pivot_ptr is not None
    TANGENT: tl.constexpr = dweight_ptr is None
    program, column = tl.program_id(0), tl.arange(0, WIDE)[None, :]
    weight = _load_weight(weight_ptr, program * STEPS, column, ROWS, COLUMNS, TALL, SHARING)
    dweight, dbias = tl.zeros((TALL, WIDE), tl.float32), tl.zeros((TALL, WIDE), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        row, _, at, inside = _tile(program * STEPS + step, ROWS, COLUMNS, TALL, WIDE)
        x, dout = _load(x_ptr + at, inside), _load(dout_ptr + at, inside)
        scale, inverse = _load(scale_ptr + row, row < ROWS), _load(inverse_ptr + row, row < ROWS)
        if CENTRED:
            pivot, mean = _load(pivot_ptr + row, row < ROWS), _load(mean_ptr + row, row < ROWS)
            normalized = masked((scaled_difference(x, pivot, scale) - mean) * inverse, dout)
        else:
            normalized = masked(x * scale * inverse, dout)
        g = dout if TANGENT else masked(weight, dout) * dout
        dot = _sum(normalized * g) * (1 / COLUMNS)
        across = g - normalized * dot
        if CENTRED:
            across -= _sum(g) * (1 / COLUMNS)
            dbias += dout
        if TANGENT:
            across *= weight
        half = scale_power(scale, ROOT_OF_RATIO)
        dx = across * (inverse * half) * half
        gone = (dot == 0) & (dout == 0) & ~is_finite(dx)
        tl.store(dx_ptr + at, tl.where(gone, 0.0, dx), inside)
        if not TANGENT:
            tl.store(dot_ptr + row, dot, row < ROWS)
            dweight += dout * normalized
    own = program.to(tl.int64) * COLUMNS + column
    if not TANGENT:
        tl.store(dweight_ptr + own, tl.sum(dweight, 0, keep_dims=True), column < COLUMNS)
    if dbias_ptr is not None:
        tl.store(dbias_ptr + own, tl.sum(dbias, 0, keep_dims=True), column < COLUMNS)


@triton.jit
def rescale(
    threshold_ptr: tl.tensor, x_ptr: tl.tensor,
    out_ptr: tl.tensor, root_ptr: tl.tensor, scale_ptr: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """`out = x * min(1, threshold / norm)`, or with `UNIT`, `out = x / max(norm, threshold)`."""
    row, _, at, inside = _tile(tl.program_id(0), ROWS, COLUMNS, TALL, WIDE)
    x, threshold = _load(x_ptr + at, inside), tl.load(threshold_ptr)
    squares = _sum(x * x)
    scale = choose_scale(squares)
    if any_of(scale != 1):
        squares = tl.where(scale == 1, squares, _sum((x * scale) * (x * scale)))
    root = tl.sqrt_rn(squares)
    if UNIT:
        divisor = ranges.at_least(root, scale, threshold)
        first, second = ranges.inverse(divisor[0], divisor[1])
    else:
        first, second = ranges.clip_factors(root, scale, threshold)
    tl.store(out_ptr + at, x * first * second, inside)
    if root_ptr is not None:
        tl.store(root_ptr + row, root, row < ROWS)
        tl.store(scale_ptr + row, scale, row < ROWS)


@triton.jit
def rescale_backward(
    x_ptr: tl.tensor, dout_ptr: tl.tensor, root_ptr: tl.tensor, scale_ptr: tl.tensor,
    threshold_ptr: tl.tensor, dx_ptr: tl.tensor, dthreshold_ptr: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """`dx = (dout - direction * dot) * factor`, for `dot = sum(direction * dout)`.

    The factor is that of the forward rule. Within the threshold, that rule is linear in `x`.
    """
    row, _, at, inside = _tile(tl.program_id(0), ROWS, COLUMNS, TALL, WIDE)
    x, dout = _load(x_ptr + at, inside), _load(dout_ptr + at, inside)
    root, scale = _load(root_ptr + row, row < ROWS), _load(scale_ptr + row, row < ROWS)
    threshold = tl.load(threshold_ptr)
    linear = root <= threshold * scale
    if UNIT:
        root, scale = ranges.at_least(root, scale, threshold)
        second = scale_power(scale, ROOT_OF_RATIO)
        first = inverse_or_zero(root) * second
    else:
        first, second = ranges.clip_factors(root, scale, threshold)
    inverse = ranges.inverse(root, scale)
    direction = x * inverse[0] * inverse[1]
    dot = _sum(masked(direction, dout) * dout)
    if UNIT:
        tl.store(dthreshold_ptr + row, tl.where(linear, -(dot * first * second), 0.0), row < ROWS)
    else:
        tl.store(dthreshold_ptr + row, tl.where(linear, 0.0, dot), row < ROWS)
    # Of a row that is not finite, `dot` is zero only if it is masked.
    gone = (dot == 0) & ~is_finite(root)
    across = tl.where(linear | gone, dout, dout - direction * dot)
    tl.store(dx_ptr + at, across * tl.where(gone, 0.0, first) * tl.where(gone, 0.0, second), inside)
