"""Checks the arguments that the normalisation layers have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes
from jaxnorms._core.checks import Checks


def layer_operands(
    check: Checks,
    x: Array,
    weights: Mapping[str, Array | None],
    shape: Sequence[int],
    eps: Any,
    dtype: Any,
) -> tuple[list[Array], np.dtype]:
    """`eps`, `x` and the weights as the rules take them, and the result's dtype.

    The weights become wide and are broadcast to `shape`. A missing scale is 1, and a bias 0.
    """
    dtype = check.dtype(dtype, x.dtype)
    strong = [w.dtype for w in weights.values() if w is not None and not w.weak_type]
    wide = floats.wide_dtype(x.dtype, dtype, *strong)
    eps = jnp.asarray(check.threshold("eps", eps, wide, zero_ok=True))
    if dtype != x.dtype or wide != floats.wide_dtype(x.dtype):
        x = floats.convert(x, wide)  # The result is then rounded only once.

    def filled(name: str, w: Array | None) -> Array:
        if w is None:
            return jnp.full(shape, float(name == "scale"), wide)
        w = floats.convert(w, wide)
        return w + jnp.zeros(shape, wide) if w.shape != shape else w

    return [eps, x, *(filled(*pair) for pair in weights.items())], dtype


def valid_eps(eps: Array) -> Array:
    """A traced `eps` cannot be refused for its sign, so a negative one becomes NaN."""
    return floats.nan_unless(eps >= 0, eps)


def channel_axis_of(check: Checks, x: Array, channel_axis: Any) -> int:
    """The index of the axis, counted from the front."""
    if not x.ndim:
        raise check.value_error("`x` is a scalar. Pass an array with an axis of channels.")
    return check.count("channel_axis", channel_axis, least=-x.ndim, most=x.ndim - 1) % x.ndim


def channel_weights(check: Checks, x: Array, axis: int, **weights: Any) -> dict[str, Array | None]:
    """Each is None, or has one value for each channel."""
    found = {name: None if w is None else check.real(name, w) for name, w in weights.items()}
    for name, w in found.items():
        if w is not None and w.shape != (x.shape[axis],):
            raise check.value_error(
                f"`{name}` has shape {w.shape}, but `x` of shape {x.shape} has {x.shape[axis]} "
                f"channels on axis {axis}. Give it the shape {(x.shape[axis],)}, or pass the "
                "`channel_axis` that it is for."
            )
    return found


def along(axes: Axes, x: Array, weights: Mapping[str, Any]) -> dict[str, Array | None]:
    """Gives the rank of `x` to weights that have one value for each place along its `axes`."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return {name: None if w is None else jnp.reshape(w, shape) for name, w in weights.items()}
