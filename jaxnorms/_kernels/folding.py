"""Sums the result of an elementwise expression natively, without having XLA write all of it out.

XLA cannot fuse `a - b` into a native call, as in `l1_norm(a - b)`. It can fuse it into the sum of
a few slices, which is elementwise too. The native call then finishes a much smaller array.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._common.axes import Axes
from jaxnorms._kernels.primitive import Site

_SLICES = 8

# Below this many elements, an array costs next to nothing to write out.
_SMALL = 1 << 15

# Above this many, rows come from memory, and XLA's single pass along each beats slices of them.
_BEYOND_CACHE = 1 << 21

# A call hides what it computes, but `jnp.where` and the activations are calls.
_ELEMENTWISE = {"func.call", "chlo.square"} | {
    f"stablehlo.{name}"
    for name in (
        "abs", "add", "broadcast_in_dim", "clamp", "convert", "divide", "exponential", "log",
        "logistic", "maximum", "minimum", "multiply", "negate", "power", "rsqrt", "select", "sqrt",
        "subtract", "tanh",
    )
}  # fmt: skip


def would_be_written_out(site: Site) -> bool:
    """Whether a large operand is computed elementwise by the program, not already stored."""
    return any(
        operand.size >= _SMALL and getattr(value.owner, "name", None) in _ELEMENTWISE
        for operand, value in zip(site.operands, site.values, strict=True)
    )


def axis_to_fold(x: jax.core.ShapedArray, axes: Axes) -> int | None:
    """The reduced axis to cut into slices, or None if XLA's own sum is faster."""
    axis = next((axis for axis in axes if x.shape[axis] >= _SLICES**2), None)
    rows = axis == x.ndim - 1 and x.size > x.shape[axis]
    return None if rows and x.size > _BEYOND_CACHE else axis


def fold(x: Array, axis: int) -> Array:
    """A shorter array with the same sum along `axis`."""
    length = x.shape[axis]
    size = -(-length // _SLICES)
    # The last slice ends where the axis does, and drops what the one before it holds.
    total = lax.slice_in_dim(x, length - size, length, axis=axis)
    if overlap := size * _SLICES - length:
        total = jnp.where(lax.broadcasted_iota(np.int32, total.shape, axis) < overlap, 0, total)
    for start in range(0, (_SLICES - 1) * size, size):
        total += lax.slice_in_dim(x, start, start + size, axis=axis)
    return total
