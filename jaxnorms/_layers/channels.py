"""Lays an array out as channels, for the native loops and for a GPU's sums down its columns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, is_static, kept_shape, slice_length
from jaxnorms._native import calls

# A channel of fewer elements would spend more on its own numbers than on those.
SHORTEST_CHANNEL = 4
# XLA writes out each channel's sums, so it needs more elements to gain by them.
XLA_SHORTEST_CHANNEL = 8
# Vectors go along a channel's adjacent elements if there are this many, and else across channels.
CPU_LONG_RUN = 64
# A task has about this many elements of one run, or of rows that are long enough.
CPU_TASK_ELEMENTS = 1 << 15
# A block of this many rows is large beside its two sums.
CPU_BLOCK_ROWS = 256

# A GPU's sums are cut into parts until there are about this many. With too few to fill the card,
# XLA would write out the terms first.
GPU_SUMS = 1 << 14
# A part has at least this many terms, so that its sum is small beside them.
GPU_SHORTEST_PART = 1 << 8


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
    elif inner < 4 * SHORTEST_CHANNEL:
        return None
    block_rows = CPU_TASK_ELEMENTS // inner if inner > 1 else CPU_TASK_ELEMENTS // channels
    row_cuts = -(-rows // max(block_rows, 1 if inner > 1 else CPU_BLOCK_ROWS))
    return View(outer, rows, channels, inner, group, row_cuts, -(-inner // CPU_TASK_ELEMENTS))


def has_native_channels(x: Any, axes: Axes) -> bool:
    """The loops join blocks in float64, so that must be wider than `x`."""
    usable = x.dtype in calls.DTYPES and floats.below_float64(x)
    return usable and x.size > 0 and view_of(x.shape, axes) is not None


def pixels_of(x: Any, weight: Any, axes: Axes, least: int = SHORTEST_CHANNEL) -> Axes:
    """The axes of a slice that share each weight, if they hold as many elements as an image's."""
    pixels = tuple(axis for axis in axes if weight.shape[axis] == 1)
    return pixels if is_static(x) and slice_length(x, pixels) >= least else ()


def whole_slices(shape: Sequence[int], axes: Axes, pixels: Axes) -> dict[str, Any] | None:
    """The attributes of a handler that takes a layer through both steps, if the layer fits one.

    A slice must be some `members` of the view's groups that are neighbours.
    """
    view, runs = view_of(shape, pixels), runs_of(kept_shape(shape, pixels, keepdims=True), axes)
    if view is None or any(summed for _, summed in runs[:-1]):
        return None
    members = math.prod(size for size, summed in runs if summed)
    if view.rows == 1 and view.channels % members == 0:  # Each slice is then an example of its own.
        view = view._replace(outer=view.outer * view.channels // members, channels=members)
    return (
        {"view": view, "members": members} if view.channels % (members * view.group) == 0 else None
    )


def call(handler: str, results: Any, *operands: Any, **attributes: Any) -> Any:
    """Calls a handler on flat arrays, since XLA may copy one that has gained an axis of size 1."""
    types = jax.tree.map(lambda v: jax.ShapeDtypeStruct((v.size,), v.dtype), results)
    found = calls.call(handler, types, jax.tree.map(jnp.ravel, operands), **attributes)
    return jax.tree.map(lambda v, like: v.reshape(like.shape), found, results)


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
    return view, arrays, {"view": view, "repeats": np.array(repeats, np.int64)}


def column_sums(
    terms: Callable[..., Sequence[Array]],
    arrays: Sequence[Array],
    numbers: Sequence[Array],
    axes: Axes,
) -> list[Array]:
    """The sums over `axes`, which keep size 1, of each of `terms(*arrays, *numbers)`.

    The `arrays` have one shape, and the `numbers` broadcast against it with size 1 on `axes`.
    `terms` works on each element alone, and may add axes at the end. XLA fits two into a kernel.
    That fusion is fragile, so run benchmarks/h100.py after any change here.
    """
    kept = kept_shape(arrays[0].shape, axes, keepdims=True)
    runs, parts = runs_of(arrays[0].shape, axes), 1
    # XLA itself cuts a sum over the leading axis, along which a mesh may also split the batch.
    if len(runs) > 2 and not runs[-1][1]:
        rows = runs[-2][0]
        most = min(-(-GPU_SUMS // math.prod(kept)), rows // GPU_SHORTEST_PART)
        parts = max((n for n in range(1, most + 1) if rows % n == 0), default=1)
        runs[-2:-1] = [(parts, True), (rows // parts, True)]
    if parts == 1:  # Joining axes that a mesh splits would gather the images.
        runs = [(size, axis in axes) for axis, size in enumerate(arrays[0].shape)]
    shape, summed = [size for size, _ in runs], [i for i, run in enumerate(runs) if run[1]]
    small = kept_shape(shape, tuple(summed), keepdims=True)
    # The barrier keeps XLA from sharing terms with the forward rule, and so from saving them.
    numbers = lax.optimization_barrier([jnp.broadcast_to(v, kept).reshape(small) for v in numbers])

    def total(term: Array) -> Array:
        # Without the pins, XLA would join each sum with the next.
        for some in (summed[-1:], summed[:-1]) if parts > 1 else [summed]:
            term = floats.pin(term.sum(some, keepdims=True))
        return term.reshape(*kept, *term.shape[len(shape) :])

    return list(map(total, terms(*(x.reshape(shape) for x in arrays), *numbers)))
