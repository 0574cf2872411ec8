"""Which route a kernel's call takes on a GPU or TPU. None of the common ones has a branch."""

from typing import Any

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.call import Call
from jaxnorms._core.cpu_costs import adds_many, averages_in_one_read, sums_fit_int64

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
            return "one_kernel" if _holds_rows(operands[1], params["axes"]) else "reference"
        case "layer":
            alone = not params["saved"] and _holds_rows(operands[1], params["axes"])
            return "one_kernel" if alone else "three_scales"
        case "layer_backward":
            return "three_scales" if len(operands) == 5 else "reference"
        case "along":
            return "three_scales"
        case "weighted_mean":
            return "one_read" if averages_in_one_read(call) else "reference"
        case "integer_mean":
            return "int64" if has_64_bits and sums_fit_int64(operands[0]) else "reference"
        case "bag" | "bag_dot":
            return "reference" if call.local else "by_slot"
        case "spread":
            wide = has_64_bits and adds_many(*operands[:2])
            if call.local:
                return "float64" if wide else "reference"
            return "float64_by_slot" if wide else "by_slot"
    return "reference"


def _holds_rows(x: Any, axes: Axes) -> bool:
    if axes != (x.ndim - 1,) or floats.is_complex(x.dtype):
        return False
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= LONGEST_HELD_ROW
