"""Which route a kernel's call takes on the CPU. It is a pure function, with every threshold.

A native call is a wall that XLA cannot fuse through, so it must earn its place.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnorms._common import floats
from jaxnorms._common.axes import Axes
from jaxnorms._kernels.call import Call, Origin
from jaxnorms._kernels.cpu.layout import NATIVE_DTYPES, native_view, weight_groups

# A native call costs about as much as this many operations, and keeps XLA from compiling a small
# loop as one kernel.
CALL_OPERATIONS = 1 << 12

# An operand of up to this many bytes costs little to write out, since it stays in cache.
CACHED_BYTES = 1 << 19

# A native clip scales up to this many bytes itself, and so any leaf of up to `LEAF_BYTES`. A kernel
# of XLA's for each would cost more to compile and to start than fusing with the next step saves.
SCALED_BYTES = 1 << 17
LEAF_BYTES = 1 << 12

# The loops over pairs of points fill a vector with points. With fewer, most of it is padding.
PANEL_POINTS = 8

# How many distances, or clipped values of a batch, an XLA form holds at once.
HELD_VALUES = 1 << 21

# This many additions one by one err by 1.5e-5 at most in float32.
SERIAL_ADDITIONS = 256


def route(call: Call) -> str:
    operands, params = call.operands, call.params
    match call.kernel:
        case "sum":
            how = params["how"]
            fits = _fits(call, operands, how.axes, len(operands) == 2) and _is_native(how.dtype)
            return "native" if fits and _pays(call) else "by_axis"
        case "mean":
            if (
                _fits(call, operands[:1], params["axes"])
                and _is_native(params["dtype"])
                and _pays(call)
            ):
                return "native"
            # Unlike a norm's squares, a sum is too seldom out of range to pay twice the time for.
            unseen = _known(operands) and _origin(call) == Origin.UNKNOWN
            return "by_axis" if unseen else _in_range(call)
        case "norm":
            fits = _fits(call, operands, params["axes"][0], params["subtract"])
            return "native" if fits and _pays(call) else _in_range(call)
        case "along":
            x, dout, *parts = operands
            spans = all(a in (1, b) for a, b in zip(parts[0].shape, x.shape, strict=True))
            fits = x.dtype == dout.dtype and _fits(call, [x, dout], params["axes"], subtract=True)
            # The backward rule reads both again, so they are written out in any case.
            if is_tiny([x]):
                return "reference"
            return "native" if fits and spans else "checked"
        case "across":
            x, dout, *parts = operands
            alike = (x.shape, x.dtype) == (dout.shape, dout.dtype) and _share_precision(
                parts[0], [x]
            )
            return "native" if alike and _has_rows(call, x) and not is_tiny([x]) else "reference"
        case "layer":
            x = operands[1]
            if (
                _has_rows(call, x)
                and weight_groups(x, operands[2].shape, params["axes"])
                and not is_tiny([x])
            ):
                return "native"
            return "float64" if _below_float64([x]) else "reference"
        case "layer_backward":
            x, _, scale, *_ = operands
            summed = [1 if i in params["shared"] else size for i, size in enumerate(x.shape)]
            fits = _has_rows(call, x) and all(
                weight_groups(x, shape, params["axes"]) for shape in (scale.shape, summed)
            )
            return "native" if fits and not is_tiny([x]) else "reference"
        case "count":
            fits = call.native and native_view(operands, params["axes"]) is not None
            return "native" if fits and not is_tiny(operands) else "reference"
        case "integer_mean":
            if not sums_fit_int64(operands[0]):
                return "reference"
            if is_tiny(operands):
                return "int64"
            return "native" if call.native and native_view(operands, params["axes"]) else "float64"
        case "clip" | "normalize":
            return _scaling(call)
        case "clipped_sum":
            xs = operands[2:]
            if call.native and _share_precision(operands[0], xs) and not is_tiny(xs):
                return "native"
            return "in_pieces" if call.local else "reference"
        case "pairwise" | "pull":
            x, y = operands[-2:]
            if _known(operands) and min(x.shape[-2], y.shape[-2]) < PANEL_POINTS:
                # Short rows of features do not fill a vector either.
                panels = (y if call.kernel == "pairwise" else x).shape[-2] >= PANEL_POINTS
                if not (call.native and panels and x.shape[-1] < 4 * PANEL_POINTS):
                    return "reference"
            if _known(operands) and x.size * y.shape[-2] < CALL_OPERATIONS:
                return "reference"
            return "native" if call.native else "by_feature"
        case "nearest":
            return "native" if call.native and params["exact"] else "reference"
        case "merge":
            return "native" if call.native and _is_native(operands[1].dtype) else "reference"
        case "scatter":
            # To scatter 16-bit floats, jaxlib 0.10 converts the whole table to float32 and back.
            table, rows, _ = operands
            narrow = _is_native(table.dtype) and table.dtype.itemsize == 2
            return (
                "native"
                if call.native and narrow and rows.ndim == 1 and table.size
                else "reference"
            )
        case "sum_by_id":
            return "reference" if is_serial(operands[1].size) else "float64"
    return "reference"


def _has_rows(call: Call, x: Any) -> bool:
    """Whether the native loops can finish each slice of `x` while it is in cache."""
    axes = call.params["axes"]
    if not (
        call.native
        and _is_native(x.dtype)
        and x.size
        and axes == tuple(range(x.ndim))[x.ndim - len(axes) :]
    ):
        return False
    return math.prod(x.shape[axis] for axis in axes) * x.dtype.itemsize <= SCALED_BYTES


def _scaling(call: Call) -> str:
    bound, *xs = call.operands
    axes = tuple(range(xs[0].ndim)) if call.params["axes"] is None else call.params["axes"]
    if is_tiny(xs):
        return "float64" if _below_float64(xs) and len(xs) == 1 else "reference"
    if not (_fits(call, xs, axes) and _share_precision(bound, xs)):
        return "stored" if _origin(call) == Origin.UNKNOWN else "reference"
    # Rows are scaled while they are in cache. XLA scales the rest, fused with what follows.
    row = math.prod(xs[0].shape[axis] for axis in axes) * xs[0].dtype.itemsize
    if len(xs) == 1 and (not axes or axes[-1] == xs[0].ndim - 1) and row <= SCALED_BYTES:
        return "native_rows"
    return "native_factors" if call.kernel == "clip" else "stored"


def _in_range(call: Call) -> str:
    """How XLA keeps a sum in range: by its dtype, or by a check and seldom a second sum."""
    if not _below_float64(call.operands) or all(x.dtype == np.float16 for x in call.operands):
        return "checked"
    unseen = _origin(call) == Origin.UNKNOWN
    return "float64" if unseen or all(is_tiny([x]) for x in call.operands) else "checked"


def _pays(call: Call) -> bool:
    """Whether a native sum gains more than the call costs, and than writing out its operands."""
    return not is_tiny(call.operands) and _origin(call) == Origin.STORED


def _origin(call: Call) -> Origin:
    """The origin of the operands that are too large to write out for nothing."""
    if not _known(call.operands):
        return Origin.UNKNOWN
    sizes = dict.fromkeys(Origin, 0)
    for x, origin in zip(call.operands, call.origins, strict=True):
        sizes[origin] += _bytes([x])
    if sizes[Origin.COMPUTED] + sizes[Origin.UNKNOWN] <= max(
        CACHED_BYTES, sizes[Origin.STORED] / 4
    ):
        return Origin.STORED
    # The leaves of a tree that is passed to a function are parameters or gradients.
    if sizes[Origin.UNKNOWN] > CACHED_BYTES:
        return Origin.UNKNOWN if len(call.operands) <= 2 else Origin.STORED
    return Origin.COMPUTED


def _fits(call: Call, xs: Sequence[Any], axes: Axes, subtract: bool = False) -> bool:
    """Whether the native loops can reduce these."""
    usable = call.native and all(_is_native(x.dtype) for x in xs)
    return usable and native_view(xs, axes, subtract) is not None


def _is_native(dtype: np.dtype | None) -> bool:
    return dtype is None or dtype in NATIVE_DTYPES


def _share_precision(bound: Any, xs: Sequence[Any]) -> bool:
    return all(_is_native(x.dtype) and floats.wide_dtype(x.dtype) == bound.dtype for x in xs)


def _below_float64(xs: Sequence[Any]) -> bool:
    return floats.wide_dtype(*(x.dtype for x in xs)) == np.float32


def _known(xs: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for x in xs for size in x.shape)


def _bytes(xs: Sequence[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in xs)


def is_tiny(xs: Sequence[Any]) -> bool:
    """Whether all of `xs` together are too small to pay for a native call or a branch."""
    return _known(xs) and len(xs) <= 4 and sum(x.size for x in xs) < CALL_OPERATIONS


def sums_fit_int64(x: Any) -> bool:
    return _known([x]) and x.size << (8 * x.dtype.itemsize) <= 2**63


def is_serial(additions: Any) -> bool:
    return isinstance(additions, int) and additions <= SERIAL_ADDITIONS


def natively_scaled(xs: Sequence[Any]) -> list[int]:
    """The positions of the leaves that a native clip of a whole tree scales itself."""
    limit = SCALED_BYTES if _bytes(xs) <= SCALED_BYTES else LEAF_BYTES
    return [i for i, x in enumerate(xs) if _bytes([x]) <= limit]


def codes_at_once(points: Any) -> int:
    return max(16, HELD_VALUES // max(1, points) if isinstance(points, int) else 0)


def examples_at_once(x: Any) -> int:
    """How many examples to clip at a time: a small share, unless all of them stay in cache."""
    return len(x) if _bytes([x]) <= CACHED_BYTES else max(1, len(x) // 16)


def example_groups(examples: int, values: int) -> int:
    """How many groups the native `clipped_sum` cuts its examples of `values` each into.

    Each needs a sum of its own. Where cutting up the values gives more tasks, there is one group.
    """
    groups = min(examples // 16, examples * values * 4 // SCALED_BYTES)
    return max(1, -(-examples // 1024), min(groups, 256)) if groups >= values // 4096 else 1


def rows_per_task(row_bytes: int) -> int:
    """A task's sums for the weights are then small beside its rows, and keep their digits."""
    return min(max(32, SCALED_BYTES // row_bytes), 2 * SERIAL_ADDITIONS)
