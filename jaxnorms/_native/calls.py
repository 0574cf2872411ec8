"""How the native loops see the axes of a reduction."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnorms._core.axes import Axes

NATIVE_DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def native_view(
    operands: Sequence[Any], axes: Axes, subtract: bool = False
) -> dict[str, Any] | None:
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
        first, last = _span(
            [i for i, size in enumerate(shape) if size != other[i]], default=leading
        )
        if last > leading or math.prod(other[first:last]) != 1:
            return None
        repeats, period = math.prod(shape[first:last]), math.prod(shape[last:leading])
    sizes = {
        "leading": leading,
        "trailing": len(shape) - stop,
        "repeats": repeats,
        "period": period,
    }
    return {"subtract": np.bool_(subtract)} | {key: np.int64(size) for key, size in sizes.items()}


def _span(axes: Sequence[int], default: int) -> tuple[int, int]:
    return (axes[0], axes[-1] + 1) if axes else (default, default)


def weight_groups(x: Any, shape: Sequence[int], axes: Axes) -> int:
    """How many runs of the rows of `x` have a row each in weights of `shape`, or 0 if not so."""
    leading = x.ndim - len(axes)
    own = max((i + 1 for i in range(leading) if shape[i] != 1), default=0)
    fits = tuple(shape[:own]) == x.shape[:own] and tuple(shape[leading:]) == x.shape[leading:]
    return math.prod(shape[:own]) if fits else 0
