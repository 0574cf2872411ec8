"""Describes an array to the native loops as channels, each with a few numbers of its own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.kernel import Call
from jaxnorms._native import calls

# A channel of fewer elements would spend more on its own numbers than on those.
SHORTEST_CHANNEL = 8
# Vectors go along a channel's adjacent elements if there are this many, and else across channels.
CPU_LONG_RUN = 64
# A task has about this many elements of one run, or of rows that are long enough.
CPU_TASK_ELEMENTS = 1 << 15
# A block of this many rows is large beside its two sums.
CPU_BLOCK_ROWS = 256


class View(NamedTuple):
    """The array as `(outer, rows, channels, inner)`. channels.h has the same fields.

    A sum is over `rows`, `inner` and a `group` of neighbouring channels. The cuts of those two axes
    make blocks, which are summed apart so that threads can share a channel.
    """

    outer: int
    rows: int
    channels: int
    inner: int
    group: int
    row_cuts: int
    inner_cuts: int

    def block_sums(self) -> jax.ShapeDtypeStruct:
        """The room that a sum needs. It is a result of the call, so that XLA counts it."""
        blocks = self.row_cuts * self.inner_cuts
        return jax.ShapeDtypeStruct((self.outer, blocks, 2, self.channels), np.float64)


def runs_of(shape: Sequence[int], axes: Axes) -> list[tuple[int, bool]]:
    """Joins neighbouring axes that are alike. Each run has a size, and is among `axes` or not."""
    longer = [axis for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(longer, lambda axis: axis in axes)
    return [(math.prod(shape[axis] for axis in run), summed) for summed, run in runs]


def view_of(shape: Sequence[int], axes: Axes) -> View | None:
    """The view in which a group of channels spans `axes`, or None if there is no useful one."""
    runs = runs_of(shape, axes)[::-1]
    sizes = [size for size, _ in runs]
    if runs and not runs[0][1]:
        sizes.insert(0, 1)
    if len(sizes) > 4:
        return None
    inner, channels, rows, outer = sizes + [1] * (4 - len(sizes))
    group = 1
    if inner < CPU_LONG_RUN and rows >= SHORTEST_CHANNEL:
        channels, group, inner = channels * inner, inner, 1
    elif inner < 2 * SHORTEST_CHANNEL:
        return None
    block_rows = CPU_TASK_ELEMENTS // inner if inner > 1 else CPU_TASK_ELEMENTS // channels
    row_cuts = -(-rows // max(block_rows, 1 if inner > 1 else CPU_BLOCK_ROWS))
    return View(outer, rows, channels, inner, group, row_cuts, -(-inner // CPU_TASK_ELEMENTS))


def has_native_channels(call: Call, x: Any, axes: Axes) -> bool:
    """The loops join blocks in float64, so that must be wider than `x`."""
    usable = call.native and x.dtype in calls.DTYPES and floats.below_float64(x)
    pays = usable and not cpu_costs.is_tiny([x], cpu_costs.SCALING_OPERATIONS)
    return pays and x.size > 0 and view_of(x.shape, axes) is not None


def describe(
    shape: Sequence[int], axes: Axes, parts: Sequence[Array]
) -> tuple[View, list[Array], dict[str, Any]]:
    """The view, the channels' numbers as the handlers take them, and the handlers' attributes.

    Each of the `parts` broadcasts against the array, and has size 1 on `axes`. The handlers can
    repeat its numbers, and then repeat the whole, but cannot skip an axis in between.
    """
    view = view_of(shape, axes)
    assert view is not None, "the route was chosen for a shape that has a view"
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    arrays, repeats = [], []
    for part in parts:
        own = [axis for axis, size in enumerate(part.shape) if size > 1] or [0]
        first, stop = own[0], own[-1] + 1
        span = (*part.shape[:first], *kept[first:stop], *part.shape[stop:])
        arrays.append(jnp.broadcast_to(part, span) if part.size > 1 else part)
        repeats.append(math.prod(kept[stop:]) * view.group)
    return view, arrays, {"view": np.array(view, np.int64), "repeats": np.array(repeats, np.int64)}
