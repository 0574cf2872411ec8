"""What things cost on a CPU, for the kernels that choose a route there.

XLA cannot fuse through a native call, so a call must gain more than writing out its operands costs.
No route for a GPU or TPU reads these numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, are_last, is_static
from jaxnorms._core.origins import Origin
from jaxnorms._core.routes import Call
from jaxnorms._native import calls

# A native call costs about as much as this many operations, and keeps XLA from compiling a small
# loop as one kernel.
CALL_OPERATIONS = 1 << 12

# XLA compiles a loop over about this many values as one kernel, however many arrays hold them.
SMALL_LOOP_VALUES = 1 << 8

# Scaling an array by its norm takes about this many operations for each value, and a sum takes one.
SCALING_OPERATIONS = 4

# An operand of up to this many bytes costs little to write out, since it stays in cache.
CACHED_BYTES = 1 << 19

# An operand that cannot be seen is most often stored. Up to this many bytes, it is taken to be so
# where the other choice is a sum in float64. A larger one might cost too much memory to write out.
UNSEEN_BYTES = 1 << 24

# A row of up to this many bytes is still in cache when a native call reads it a second time.
ROW_BYTES = 1 << 17

# An allocator takes a block of this many bytes from the system anew each time. XLA then faults it
# in 4 KB at a time, which takes longer than filling it, where a native call asks for huge pages.
FRESH_BYTES = 1 << 25

# A sum of up to this many terms is spelled out, since a reduction costs more for each result.
# At 16 terms, XLA's loop takes two to four times as long.
UNROLLED_TERMS = 15

# XLA vectorises only the innermost axis of a loop, and only if that has 16 elements. A loop with no
# vectors is slow to widen 16-bit floats, so it should spell out fewer terms.
VECTOR_LANES = 16
UNROLLED_SCALAR_TERMS = 4


def total_bytes(xs: Sequence[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in xs)


def is_tiny(xs: Sequence[Any], operations: int = 1) -> bool:
    """Whether all of `xs` together are too small to pay for a native call or a branch."""
    if not is_static(*xs):
        return False
    values = sum(x.size for x in xs)
    if len(xs) > 4:  # In XLA each array takes a kernel, where one native call serves them all.
        return values <= SMALL_LOOP_VALUES
    return operations * values < CALL_OPERATIONS


def has_short_sums(xs: Sequence[Any], axes: Axes) -> bool:
    """Whether a reduction is many sums of few terms, which are best spelled out."""
    if not is_static(*xs) or is_tiny(xs):
        return False
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    kept = [size for axis, size in enumerate(shape) if axis not in axes and size > 1]
    widens_scalars = kept and kept[-1] < VECTOR_LANES and any(x.dtype.itemsize == 2 for x in xs)
    most = UNROLLED_SCALAR_TERMS if widens_scalars else UNROLLED_TERMS
    return 0 < math.prod(shape[axis] for axis in axes) <= most


def can_reduce_natively(xs: Sequence[Any], axes: Axes, paired: bool = False) -> bool:
    usable = all(x.dtype in calls.DTYPES for x in xs)
    return usable and calls.reduction_view(xs, axes, paired) is not None


def native_sum_pays(call: Call) -> bool:
    """Whether a native sum gains more than the call costs, and than writing out its operands."""
    return not is_tiny(call.operands) and _origin(call) == Origin.STORED


def native_safe_sum_pays(call: Call) -> bool:
    """`native_sum_pays` for a sum that must stay in range, which XLA may take in float64."""
    if _origin(call) == Origin.UNKNOWN:
        return max(total_bytes([x]) for x in call.operands) <= UNSEEN_BYTES
    return native_sum_pays(call)


def is_worth_scaling(xs: Sequence[Any]) -> bool:
    """Whether `xs` are large enough to pay for a native call that scales them by their norm."""
    return not is_tiny(xs, SCALING_OPERATIONS)


def has_native_rows(x: Any, axes: Axes) -> bool:
    """Whether the slices of `x` are rows that the native loops take."""
    return x.dtype in calls.DTYPES and are_last(x, axes) and x.size > 0


def has_long_rows(x: Any, axes: Axes) -> bool:
    return math.prod(x.shape[axis] for axis in axes) * x.dtype.itemsize > ROW_BYTES


def native_scaling_pays(call: Call, operand: int, axes: Axes) -> bool:
    """Whether to scale each slice of an operand natively, where XLA would fuse that with its uses.

    It pays if a slice is still in cache, or if the result must go to a large block of new memory.
    """
    x = call.operands[operand]
    return is_worth_scaling([x]) and (
        needs_fresh_memory(call, operand) or not has_long_rows(x, axes)
    )


def needs_fresh_memory(call: Call, operand: int) -> bool:
    """Whether a result as large as this operand must go to a large block of new memory."""
    return call.borrowed[operand] and total_bytes([call.operands[operand]]) >= FRESH_BYTES


def native_in_precision_of(scalar: Any, xs: Sequence[Any]) -> bool:
    """Whether the native loops take `xs`, and compute on them in the dtype of `scalar`."""
    return all(x.dtype in calls.DTYPES and floats.wide_dtype(x.dtype) == scalar.dtype for x in xs)


def prefers_float64(call: Call) -> bool:
    """Whether XLA should keep a sum in range by float64, and not by a branch that takes it again.

    The branch needs static shapes, and operands that it can make again. Float16 needs neither.
    """
    if not is_static(*call.operands):
        return True
    if all(x.dtype == np.float16 for x in call.operands):
        return False
    return _origin(call) == Origin.UNKNOWN or all(is_tiny([x]) for x in call.operands)


def _origin(call: Call) -> Origin:
    """The origin of the operands that are too large to write out for nothing."""
    nbytes = dict.fromkeys(Origin, 0)
    # XLA copies a slice before it sums, and also a transpose that it pairs with another array.
    is_pair = len(call.operands) == 2
    for x, origin, order in zip(call.operands, call.origins, call.orders, strict=True):
        is_copied = origin == Origin.SLICED or (is_pair and order is not None)
        nbytes[Origin.STORED if is_copied else origin] += total_bytes([x])
    not_stored = nbytes[Origin.COMPUTED] + nbytes[Origin.UNKNOWN]
    if not_stored <= max(CACHED_BYTES, nbytes[Origin.STORED] / 4):
        return Origin.STORED
    if nbytes[Origin.UNKNOWN] > CACHED_BYTES:
        # The leaves of a tree that is passed to a function are parameters or gradients.
        return Origin.UNKNOWN if len(call.operands) <= 2 else Origin.STORED
    return Origin.COMPUTED
