"""Calls the native library's handlers, and describes a reduction's axes to them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def call(
    handler: str,
    results: Sequence[Any],
    *operands: Array,
    in_place: bool = False,
    **attributes: Any,
) -> list[Array]:
    """`results` gives their shapes and dtypes. With `in_place`, the first overwrites an operand."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    aliases = {0: 0} if in_place else {}
    handle = jax.ffi.ffi_call(f"jaxnorms_{handler}", types, input_output_aliases=aliases)
    return list(handle(*operands, **attributes))


def reduction_view(operands: Sequence[Any], axes: Sequence[int], subtract: bool = False) -> Any:
    """The handlers' attributes for a reduction of the first operand, or None if they cannot do it.

    They reduce one run of adjacent axes, and keep the `leading` and `trailing` ones. What they
    subtract may be broadcast along one run of the leading axes.
    """
    shape = operands[0].shape
    leading, stop = _span(axes, default=len(shape))
    if stop - leading != len(axes):
        return None
    repeats = period = 1
    if subtract:
        other = operands[1].shape
        broadcast = [i for i, size in enumerate(shape) if size != other[i]]
        first, last = _span(broadcast, default=leading)
        if last > leading or math.prod(other[first:last]) != 1:
            return None
        repeats, period = math.prod(shape[first:last]), math.prod(shape[last:leading])
    return {
        "subtract": np.bool_(subtract),
        "leading": np.int64(leading),
        "trailing": np.int64(len(shape) - stop),
        "repeats": np.int64(repeats),
        "period": np.int64(period),
    }


def _span(axes: Sequence[int], default: int) -> tuple[int, int]:
    return (axes[0], axes[-1] + 1) if axes else (default, default)
