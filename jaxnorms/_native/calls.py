"""Calls the native library's handlers, and describes a reduction's axes to them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def call(
    handler: str, results: Any, *operands: Any, in_place: bool = False, **attributes: Any
) -> Any:
    """Gives a tree with the shapes and dtypes of `results`. The operands may be trees too.

    With `in_place`, the first result overwrites the first operand.
    """
    found, tree = jax.tree.flatten(results)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in found]
    aliases = {0: 0} if in_place else {}
    handle = jax.ffi.ffi_call(f"jaxnorms_{handler}", types, input_output_aliases=aliases)
    # A Python int or float would otherwise take its width from `jax_enable_x64`.
    attributes = {name: np.asarray(value)[()] for name, value in attributes.items()}
    return jax.tree.unflatten(tree, handle(*jax.tree.leaves(operands), **attributes))


def reduction_view(operands: Sequence[Any], axes: Sequence[int], paired: bool = False) -> Any:
    """The handlers' attributes for a reduction of the first operand, or None if they cannot do it.

    They reduce one run of adjacent axes, and keep the `leading` and `trailing` ones. A `paired`
    operand, which they subtract or multiply by, may be broadcast along one run of the leading axes.
    """
    shape = operands[0].shape
    leading, stop = _span(axes, default=len(shape))
    if stop - leading != len(axes):
        return None
    repeats = period = 1
    if paired:
        other = operands[1].shape
        broadcast = [i for i, size in enumerate(shape) if size != other[i]]
        first, last = _span(broadcast, default=leading)
        if last > leading or math.prod(other[first:last]) != 1:
            return None
        repeats, period = math.prod(shape[first:last]), math.prod(shape[last:leading])
    kept = {"leading": leading, "trailing": len(shape) - stop}
    return kept | {"paired": paired, "repeats": repeats, "period": period}


def _span(axes: Sequence[int], default: int) -> tuple[int, int]:
    return (axes[0], axes[-1] + 1) if axes else (default, default)
