"""Which route a kernel's call takes on a GPU or TPU. None of the common ones has a branch."""

import math

from jaxnorms._common import floats
from jaxnorms._kernels.call import Call
from jaxnorms._kernels.cpu.plan import is_serial, sums_fit_int64

# Leaves of up to this many values are joined into one array, and so share a kernel.
JOINED_VALUES = 1 << 14

# A row that keeps a group of threads busy.
SHORTEST_ROW = 128

# A longer row does not fit the registers of one kernel, and taking its maximum costs a read.
LONGEST_HELD_ROW = 1 << 14


def route(call: Call) -> str:
    operands, params = call.operands, call.params
    has_64_bits = call.platform == "gpu"  # a TPU emulates them
    match call.kernel:
        case "norm":
            axes = params["axes"]
            whole_tree = len(axes) > 1 and len(axes[0]) == operands[0].ndim
            return "few_kernels" if call.local and whole_tree else "reference"
        case "scaled_only":
            x, axes = operands[1], params["axes"]
            row = math.prod(x.shape[axis] for axis in axes)
            held = isinstance(row, int) and 0 < row <= LONGEST_HELD_ROW
            rows = axes == (x.ndim - 1,) and not floats.is_complex(x.dtype)
            return "one_kernel" if rows and held else "reference"
        case "along":
            return "three_scales"
        case "integer_mean":
            return "int64" if has_64_bits and sums_fit_int64(operands[0]) else "reference"
        case "sum_by_id":
            return "float64" if has_64_bits and not is_serial(operands[1].size) else "reference"
    return "reference"
