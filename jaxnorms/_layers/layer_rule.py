"""The rule that RMS and layer normalisation share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes
from jaxnorms._core.checks import Checks
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._core.sums import total
from jaxnorms._layers import layer_kernels as layers
from jaxnorms._layers.moments import inverse_length


def apply_layer(
    check: Checks, x: Any, weights: dict[str, Any], axis: Any, eps: Any, dtype: Any
) -> Array:
    """`weights` has a scale, and for a centred layer a bias too. Either may be None."""
    x = check.real("x", x)
    axes, dtype = check.axes(axis, x.shape), check.dtype(dtype, x.dtype)
    given = {
        name: _weight(check, name, w, x.shape, axes) for name, w in weights.items() if w is not None
    }
    wide = floats.wide_dtype(x.dtype, dtype, *(w.dtype for w in given.values() if not w.weak_type))
    eps = check.threshold("eps", eps, wide, zero_ok=True)
    if dtype != x.dtype or wide != floats.wide_dtype(x.dtype):
        x = x.astype(wide)  # The result is then rounded only once.
    ones = jnp.ones([n if i in axes else 1 for i, n in enumerate(x.shape)], wide)
    shape = jnp.broadcast_shapes(ones.shape, *(w.shape for w in given.values()))
    filled = [given.get(name, ones * float(name == "scale")).astype(wide) for name in weights]
    filled = [w if w.shape == shape else w + jnp.zeros(shape, wide) for w in filled]
    return call_foldable(_kernel, _layer, axes, jnp.asarray(eps), x, *filled)[0].astype(dtype)


def _weight(check: Checks, name: str, value: Any, shape: tuple[int, ...], axes: Axes) -> Array:
    value, own = check.real(name, value), tuple(shape[axis] for axis in axes)
    if value.shape == own or not value.ndim:
        missing = [i for i in range(len(shape)) if i not in axes or not value.ndim]
        return lax.expand_dims(value, missing)
    if value.ndim != len(shape) or any(
        n not in (1, full) for n, full in zip(value.shape, shape, strict=True)
    ):
        raise check.value_error(
            f"`{name}` of shape {value.shape} does not fit `x` of shape {shape}. Give it the shape "
            f"{own} of the normalised axes, or the rank of `x` and a shape that broadcasts to it."
        )
    return value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(axes: Axes, eps: Array, x: Array, *weights: Array) -> Array:
    return layers.forward_only(x, _valid(eps), weights, axes)


def _valid(eps: Array) -> Array:
    return floats.nan_unless(eps >= 0, eps)


def _forward(axes: Axes, eps: Array, x: Array, *weights: Array) -> tuple[Array, Any]:
    out, moments = layers.forward(x, _valid(eps), weights, axes)
    return out, (x, weights, moments)


def _backward(axes: Axes, saved: Any, dout: Array) -> tuple[Array, ...]:
    x, weights, moments = saved
    dx, dot, dweights = layers.backward(x, dout, weights[0], moments, axes)
    # The gradient of `eps` is `-sum(normalized * dout * scale) / (2 * deviation**2)`.
    deps = floats.times(dot, *moments.reciprocal(), *moments.reciprocal())
    deps *= floats.inverse_or_zero(-2 * inverse_length(x, axes))
    return total(deps, tuple(range(x.ndim))), *map(cotangent, [dx, *dweights], [x, *weights])


defvjp(_layer, _forward, _backward)


def _fold(again: Any, axes: Axes, args: Sequence[Array], dims: BatchAxes) -> Folded:
    return layers.fold_forward(lambda *arrays, axes: again(axes, *arrays), args, dims, axes)


_kernel = foldable("layer_rule", _fold)
