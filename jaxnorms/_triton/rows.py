"""Launches the layers, clips and unit vectors of rows. A row is the last `columns` values of `x`.

The tiles are those that won on an H200.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxnorms._triton import calls
from jaxnorms._triton.calls import ceil_div

# Rows of 3 were slower here than in XLA.
SHORTEST_ROW = 8
# A longer row does not fit the registers of one program.
LONGEST_ROW = 1 << 14
# A layer's backward rule also holds the weights' gradients, and lost to XLA on longer rows.
LONGEST_BACKWARD_ROW = 1 << 13
# A program adds up the weights' gradients over at most this many tiles, or its sums would drift.
MOST_STEPS = 256


class _Tiling(NamedTuple):
    """About how many values a tile has, and how many of them each thread holds."""

    values: int = 1024
    per_thread: int = 32

    def sizes(self, x: Any, columns: int, runs: int = 1) -> dict[str, int]:
        """If the rows fall into several equal `runs`, no tile lies in two of them."""
        rows, wide = x.size // columns, calls.power_of_two_above(columns)
        tall = max(1, self.values // wide)
        tall = math.gcd(tall, rows // runs) if runs > 1 else tall
        warps = min(32, max(1, tall * wide // (32 * self.per_thread)))
        return {"ROWS": rows, "COLUMNS": columns, "TALL": tall, "WIDE": wide, "warps": warps}


def _tiles(sizes: dict[str, int]) -> int:
    return ceil_div(sizes["ROWS"], sizes["TALL"])


def _padded(items: Sequence[Any], length: int) -> list[Any]:
    return [*items, *[None] * (length - len(items))]


def layer(
    eps: Array, x: Array, weights: Sequence[Array], moments: Sequence[Any], columns: int
) -> list[Array]:
    """The result, and as many of the moments as there are types in `moments`.

    The weights have one row for each of some equal runs of the rows of `x`.
    """
    runs = weights[0].size // columns
    sizes = _Tiling().sizes(x, columns, runs)
    operands, results = [eps, x, *_padded(weights, 2)], [x, *_padded(moments, 4)]
    return calls.call(
        "rows.layer", [_tiles(sizes)], operands, results, SHARING=sizes["ROWS"] // runs, **sizes
    )


def _backward_plan(x: Any, columns: int, runs: int) -> tuple[int, dict[str, int]]:
    """The number of programs, and the sizes for a kernel in which each takes several tiles."""
    if columns <= 128:
        tiling, programs, stages = _Tiling(2048, 8), 2 * calls.PROCESSORS, 3
    elif columns <= 4096:
        tiling, programs, stages = _Tiling(1024, 16), 8 * calls.PROCESSORS, 3
    else:
        tiling, programs, stages = _Tiling(2048, 8), 2 * calls.PROCESSORS, 1
    sizes = tiling.sizes(x, columns, runs)
    steps = min(ceil_div(_tiles(sizes), programs), MOST_STEPS)
    if runs > 1:
        steps = max(n for n in range(1, steps + 1) if _tiles(sizes) // runs % n == 0)
    # Each stage after the first holds a tile of `x` and one of `dout` in shared memory.
    stage_bytes = 2 * sizes["TALL"] * sizes["WIDE"] * x.dtype.itemsize
    stages = min(stages, 1 + (calls.SHARED_BYTES - 1024) // stage_bytes)
    return ceil_div(_tiles(sizes), steps), sizes | {"STEPS": steps, "STAGES": stages}


def layer_backward(
    x: Array, dout: Array, moments: Any, weight: Array, columns: int, runs: int
) -> list[Array]:
    """The gradient of `x`, each row's `dot`, and the weights' gradients for each of the `runs`."""
    programs, sizes = _backward_plan(x, columns, runs)
    partial = calls.float32s(runs, programs // runs, columns)
    results = [x, moments.scale, partial, None if moments.mean is None else partial]
    sizes["SHARING"] = x.size // weight.size
    dx, dot, *parts = calls.call(
        "rows.layer_backward", [programs], [x, dout, weight, *moments], results, **sizes
    )
    return [dx, dot, *(part.sum(1) for part in parts if part is not None)]


def layer_tangent(x: Array, dx: Array, moments: Any, weight: Array, columns: int) -> Array:
    programs, sizes = _backward_plan(x, columns, weight.size // columns)
    sizes["SHARING"] = x.size // weight.size
    operands = [x, dx, weight, *moments]
    return calls.call("rows.layer_backward", [programs], operands, _padded([x], 4), **sizes)[0]


def rescale(
    threshold: Array, x: Array, norm: Sequence[Any], columns: int, unit: bool
) -> list[Array]:
    """The result, and each row's root and scale if `norm` has their types."""
    sizes, results = _Tiling().sizes(x, columns), [x, *_padded(norm, 2)]
    return calls.call("rows.rescale", [_tiles(sizes)], [threshold, x], results, UNIT=unit, **sizes)


def rescale_backward(
    x: Array, dout: Array, norm: Any, threshold: Array, columns: int, unit: bool
) -> list[Array]:
    """The gradient of `x`, and each row's for the threshold."""
    sizes, operands = _Tiling().sizes(x, columns), [x, dout, *norm, threshold]
    return calls.call(
        "rows.rescale_backward", [_tiles(sizes)], operands, [x, norm.root], UNIT=unit, **sizes
    )
