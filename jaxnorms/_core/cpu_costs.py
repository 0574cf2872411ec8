"""Which route a kernel's call takes on the CPU. It is a pure function, with every threshold.

A native call is a wall that XLA cannot fuse through, so it must earn its place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.call import Call, Origin
from jaxnorms._native.calls import NATIVE_DTYPES, native_view, weight_groups

# A native call costs about as much as this many operations, and keeps XLA from compiling a small
# loop as one kernel.
CALL_OPERATIONS = 1 << 12
# A scaling takes about this many of them for each value, and a sum one.
SCALING_OPERATIONS = 4

# An operand of up to this many bytes costs little to write out, since it stays in cache.
CACHED_BYTES = 1 << 19

# A native call finishes a row, or a whole tree, of up to this many bytes while it is in cache. So
# it does a leaf of up to `LEAF_BYTES`, for which XLA's kernel would cost more than fusion saves.
SCALED_BYTES = 1 << 17
LEAF_BYTES = 1 << 12

# A sum of up to this many terms is spelled out, since a reduction costs more for each result.
UNROLLED_TERMS = 16
# The loops over pairs of points fill a vector with points. With fewer, most of it is padding.
PANEL_POINTS = 8

# How many distances, or clipped values of a batch, an XLA form holds at once.
HELD_VALUES = 1 << 21

# This many additions one by one err by 1.5e-5 at most in float32.
SERIAL_ADDITIONS = 256


def route(call: Call) -> str:
    decide = _DECIDERS.get(call.kernel)
    return decide(call, *call.operands, **call.params) if decide else "reference"


def _sum(call: Call, *xs: Any, how: Any) -> str:
    if _is_short(xs, how.axes):
        return "unrolled"
    fits = _fits(call, xs, how.axes, subtract=len(xs) == 2) and _is_native(how.dtype)
    if fits and _pays(call):
        return "native"
    # A reduction of a pair is slow across rows, and on a mesh XLA would gather its partial results.
    along_rows = call.local and xs[0].ndim - 1 in how.axes
    return "nan_flag" if how.term.name == "LARGEST" and along_rows else "by_axis"


def _stored(call: Call, *xs: Any) -> str:
    """Before jaxlib 0.11.2, the CPU backend removes barriers and then fuses across them."""
    return "branch" if jax.__version_info__ < (0, 11, 2) else "reference"


def _each(call: Call, *xs: Any, **_: Any) -> str:
    return "native" if _fits(call, xs, ()) and _pays(call) else "reference"


def _mean(call: Call, x: Any, *_: Any, axes: Axes, dtype: np.dtype) -> str:
    if _is_short([x], axes):
        return "unrolled"
    if _fits(call, [x], axes) and _is_native(dtype) and _pays(call):
        return "native"
    return _in_range(call)


def _weighted_mean(call: Call, x: Any, weights: Any, *, axes: Axes) -> str:
    if not averages_in_one_read(call):
        return "reference"
    return "float64" if is_tiny([x]) else "unrolled" if _is_short([x], axes) else "checked"


def _norm(call: Call, *xs: Any, axes: Sequence[Axes], subtract: bool) -> str:
    if len(axes) == 1 and _is_short(xs, axes[0]) and _below_float64(xs):
        return "unrolled"
    return "native" if _fits(call, xs, axes[0], subtract) and _pays(call) else _in_range(call)


def _count(call: Call, mask: Any, *, axes: Axes, **_: Any) -> str:
    fits = call.native and native_view([mask], axes)
    return "native" if fits and not is_tiny([mask]) else "reference"


def _integer_mean(call: Call, x: Any, *_: Any, axes: Axes, word: np.dtype) -> str:
    if not sums_fit_int64(x):
        return "reference"
    if is_tiny([x]):
        return "int64"
    if _is_short([x], axes):
        return "unrolled"
    return "native" if call.native and native_view([x], axes) else "float64"


# From here on an operand is read twice, so it is written out whatever the route.


def _scaling(call: Call, threshold: Any, *xs: Any, axes: Axes | None) -> str:
    axes = tuple(range(xs[0].ndim)) if axes is None else axes
    if is_tiny(xs, SCALING_OPERATIONS):
        return "float64" if _below_float64(xs) and len(xs) == 1 else "reference"
    if not (_fits(call, xs, axes) and _share_precision(threshold, xs)):
        return "stored" if _origin(call) == Origin.UNKNOWN else "reference"
    if len(xs) == 1 and _has_rows(call, xs[0], axes):
        return "native_rows"
    return "native_factors" if call.kernel == "clip" else "stored"


def _along(call: Call, x: Any, dout: Any, *parts: Any, axes: Axes) -> str:
    if is_tiny([x]) or not _known(call.operands):
        return "reference"
    fits = x.dtype == dout.dtype and _fits(call, [x, dout], axes, subtract=True)
    return "native" if fits and _spans(x, parts) else "checked"


def _across(call: Call, x: Any, dout: Any, *parts: Any, axes: Axes) -> str:
    alike = (x.shape, x.dtype) == (dout.shape, dout.dtype) and _share_precision(parts[0], [x])
    return (
        _gradient(call) if alike and _spans(x, parts) and _has_rows(call, x, axes) else "reference"
    )


def _layer(call: Call, eps: Any, x: Any, scale: Any, *_: Any, axes: Axes, saved: bool) -> str:
    if _has_rows(call, x, axes) and weight_groups(x, scale.shape, axes):
        return "native"
    return "float64" if _below_float64([x]) and _known([x]) else "reference"


def _layer_backward(
    call: Call, x: Any, dout: Any, scale: Any, *_: Any, axes: Axes, shared: Axes
) -> str:
    shapes = scale.shape, [1 if i in shared else size for i, size in enumerate(x.shape)]
    fits = _has_rows(call, x, axes) and all(weight_groups(x, shape, axes) for shape in shapes)
    return _gradient(call) if fits else "reference"


def _gradient(call: Call) -> str:
    """A cotangent that is written out for this call alone can give its place to the gradient."""
    return "native_in_place" if call.origins[1] == Origin.COMPUTED else "native"


def _clipped_sum(call: Call, max_norm: Any, where: Any, *xs: Any, summed: int) -> str:
    if call.native and _share_precision(max_norm, xs) and not is_tiny(xs):
        return "native"
    return "in_pieces" if call.local else "reference"


def _clipped_sums(call: Call, *xs: Any, batched: Sequence[bool], summed: int) -> str:
    """XLA would write out a clipped copy of the whole batch."""
    if not (call.local and _known(xs)):
        return "reference"
    values = sum(math.prod(x.shape[b:]) for x, b in zip(xs, batched, strict=True))
    return "one_by_one" if values >= CALL_OPERATIONS else "reference"


def _pairwise(call: Call, x: Any, y: Any, *, metric: str) -> str:
    if not _known([x, y]):
        return "by_feature"
    if x.size * y.shape[-2] < CALL_OPERATIONS:
        return "float64" if metric == "l2" and _below_float64([x, y]) else "reference"
    sizes = x.shape[-2], y.shape[-2]
    if call.native and _takes_points(x, y) and (max(sizes) >= PANEL_POINTS or metric == "l2"):
        return "native"
    return "by_feature" if min(sizes) >= PANEL_POINTS else "reference"


def _pull(call: Call, weights: Any, x: Any, y: Any, **_: Any) -> str:
    if not _known([x, y]):
        return "by_feature"
    if x.size * y.shape[-2] < CALL_OPERATIONS:
        return "reference"
    if min(x.shape[-2], y.shape[-2]) >= PANEL_POINTS:
        return "native" if call.native else "by_feature"
    # With few points XLA's vectors run along the features, unless those are few too.
    panels = x.shape[-2] >= PANEL_POINTS and x.shape[-1] < 4 * PANEL_POINTS
    return "native" if call.native and panels else "reference"


def _nearest(call: Call, x: Any, points: Any, mask: Any, *, how: Any) -> str:
    """The native search is exact, and no slower than one by a matrix product."""
    native = call.native and _takes_points(points)
    if _known([x, points]) and _below_float64([x]) and how.metric in ("l1", "l2", "squared_l2"):
        few = 0 < x.size * math.prod(points.shape[:-1]) < CALL_OPERATIONS
        # Routes round differently. If `k` chose one, the best two might not start with the best.
        if few and (how.only_best or not native):
            return "float64"
    return "native" if native else "reference"


def _takes_points(*sets: Any) -> bool:
    return all(_is_native(x.dtype) for x in sets)


def _merge(call: Call, rows: Any, values: Any, *, height: int) -> str:
    return "native" if call.native and _is_native(values.dtype) else "reference"


def _scatter(call: Call, table: Any, rows: Any, values: Any, *, add: bool) -> str:
    """To scatter 16-bit floats, jaxlib 0.10 converts the whole table to float32 and back."""
    narrow = _is_native(table.dtype) and table.dtype.itemsize == 2
    return "native" if call.native and narrow and rows.ndim == 1 and table.size else "reference"


def _bag(call: Call, table: Any, ids: Any, other: Any, *, shards: int) -> str:
    if shards == 1 and (_few_rows(table, ids) or _spares_table(call.origins[0], table, ids)):
        return "reference"
    return "native" if call.kernel == "bag" and _takes_bags(call, table, other) else "by_slot"


def _spread(call: Call, like: Any, ids: Any, values: Any, weights: Any) -> str:
    if _few_rows(like, ids) and not adds_many(like, ids):
        return "reference"
    if _takes_bags(call, values, weights):
        return "native"
    return "float64_by_slot" if adds_many(like, ids) else "by_slot"


def _bag_merge(call: Call, ids: Any, values: Any, weights: Any, **_: Any) -> str:
    return "native" if _takes_bags(call, values, weights) else "reference"


_DECIDERS: dict[str, Callable[..., str]] = {
    "sum": _sum,
    "stored": _stored,
    "each": _each,
    "mean": _mean,
    "weighted_mean": _weighted_mean,
    "norm": _norm,
    "count": _count,
    "integer_mean": _integer_mean,
    "clip": _scaling,
    "normalize": _scaling,
    "along": _along,
    "across": _across,
    "layer": _layer,
    "layer_backward": _layer_backward,
    "clipped_sum": _clipped_sum,
    "clipped_sums": _clipped_sums,
    "pairwise": _pairwise,
    "pull": _pull,
    "nearest": _nearest,
    "merge": _merge,
    "scatter": _scatter,
    "bag": _bag,
    "bag_dot": _bag,
    "spread": _spread,
    "bag_merge": _bag_merge,
}


def _has_rows(call: Call, x: Any, axes: Axes) -> bool:
    """Whether it pays to finish each slice of `x` natively, while it is in cache."""
    last = axes == tuple(range(x.ndim - len(axes), x.ndim))
    if not (call.native and _is_native(x.dtype) and last and x.size):
        return False
    if is_tiny([x], SCALING_OPERATIONS):
        return False
    return math.prod(x.shape[axis] for axis in axes) * x.dtype.itemsize <= SCALED_BYTES


def _few_rows(table: Any, ids: Any) -> bool:
    return _known([table, ids]) and ids.size * math.prod(table.shape[1:]) < CALL_OPERATIONS


def _spares_table(origin: Origin, table: Any, ids: Any) -> bool:
    """Whether to write out the rows that are read, where a call or a loop would need the table."""
    if origin == Origin.STORED or not _known([table, ids]) or _bytes([table]) <= CACHED_BYTES:
        return False
    # A table that is passed to a function is likely a parameter, so the risk must be greater.
    return ids.size * (16 if origin == Origin.UNKNOWN else 1) < table.shape[0]


def _takes_bags(call: Call, rows: Any, weights: Any) -> bool:
    return call.native and _share_precision(weights, [rows]) and weights.size > 0


def _spans(x: Any, parts: Sequence[Any]) -> bool:
    """Whether `parts` broadcast to `x`. Under `vmap` it may be the other way round."""
    return all(a in (1, b) for part in parts for a, b in zip(part.shape, x.shape, strict=True))


def _in_range(call: Call) -> str:
    """How XLA keeps a sum in range: by its dtype, or by a check and seldom a second sum."""
    if not _known(call.operands):
        return "float64" if _below_float64(call.operands) else "reference"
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


def is_tiny(xs: Sequence[Any], operations: int = 1) -> bool:
    """Whether all of `xs` together are too small to pay for a native call or a branch."""
    return _known(xs) and len(xs) <= 4 and operations * sum(x.size for x in xs) < CALL_OPERATIONS


def _is_short(xs: Sequence[Any], axes: Axes) -> bool:
    """Whether there are many sums of few terms."""
    if not _known(xs) or is_tiny(xs):
        return False
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    return 0 < math.prod(shape[axis] for axis in axes) <= UNROLLED_TERMS


def averages_in_one_read(call: Call) -> bool:
    """Whether a weighted mean is real and narrow. On a mesh, XLA would gather its partial sums."""
    x = call.operands[0]
    return call.local and _below_float64(call.operands) and not floats.is_complex(x.dtype)


def sums_fit_int64(x: Any) -> bool:
    return x.dtype.kind in "iu" and _known([x]) and x.size << (8 * x.dtype.itemsize) <= 2**63


def adds_many(table: Any, ids: Any) -> bool:
    """Whether to sum in float64. A table far taller than its list of ids would cost too much."""
    return not _known([table, ids]) or ids.size > max(SERIAL_ADDITIONS, table.shape[0] // 8)


def natively_scaled(xs: Sequence[Any]) -> list[int]:
    """The positions of the leaves that a native clip of a whole tree scales itself."""
    limit = SCALED_BYTES if _bytes(xs) <= SCALED_BYTES else LEAF_BYTES
    return [i for i, x in enumerate(xs) if _bytes([x]) <= limit]


def at_once(values: Any, least: int = 1) -> int:
    """How many items of that many values an XLA form takes at a time."""
    return max(least, HELD_VALUES // max(1, values) if isinstance(values, int) else 0)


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
