"""The rule that RMS, layer and group normalisation share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, BatchAxes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._core.sums import total
from jaxnorms._layers import channel_kernels
from jaxnorms._layers import layer_kernels as layers
from jaxnorms._layers.arguments import layer_operands, picked_by, valid_eps
from jaxnorms._layers.batch_rule import Batch, Names, apply_in_steps
from jaxnorms._layers.batching import fold_forward
from jaxnorms._layers.moments import inverse_length


def apply_layer(
    check: Checks,
    x: Any,
    weights: dict[str, Any],
    axis: Any,
    eps: Any,
    dtype: Any,
    where: Any,
    axis_name: Any = None,
) -> Array:
    """`weights` has a scale, and for a centred layer a bias too. Either may be None."""
    x = check.real("x", x, dtype)
    axes = check.axes(axis, x.shape)
    given = {
        name: _weight(check, name, w, x.shape, axes) for name, w in weights.items() if w is not None
    }
    shape = jnp.broadcast_shapes((1,) * x.ndim, *(w.shape for w in given.values()))
    if axes == tuple(range(x.ndim - len(axes), x.ndim)) and all(shape[a] == 1 for a in axes):
        # The loops that finish a row in cache want a weight for each of its elements.
        shape = shape[: x.ndim - len(axes)] + x.shape[x.ndim - len(axes) :]
    operands, dtype = layer_operands(check, x, dict.fromkeys(weights) | given, shape, eps, dtype)
    picked, names = picked_by(check, where, x), check.mesh_axes(axis_name)
    return normalize(axes, names, picked, *operands).astype(dtype)


def normalize(
    axes: Axes, names: Names, picked: Sequence[Array], eps: Array, x: Array, *weights: Array
) -> Array:
    """Applies the rule to what `picked_by` and `layer_operands` give."""
    if not (picked or names):
        return call_foldable(_kernel, _layer, axes, eps, x, *weights)[0]
    scale, bias = (*weights, jnp.zeros_like(weights[0]))[:2]
    return apply_in_steps(Batch(axes, names, len(weights) == 2), eps, x, scale, bias, *picked)[0]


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
    return layers.forward_only(x, valid_eps(eps), weights, axes)


def _forward(axes: Axes, eps: Array, x: Array, *weights: Array) -> tuple[Array, Any]:
    out, moments = layers.forward(x, valid_eps(eps), weights, axes)
    return out, (x, weights, moments)


def _backward(axes: Axes, saved: Any, dout: Array) -> tuple[Array, ...]:
    x, weights, moments = saved
    dx, dot, dweights = layers.backward(x, dout, weights[0], moments, axes)
    # The gradient of `eps` is `-sum(normalized * dout * scale) / (2 * deviation**2)`.
    deps = moments.over_variance(dot)
    deps *= floats.inverse_or_zero(-2 * inverse_length(x, axes))
    return total(deps, tuple(range(x.ndim))), *map(cotangent, [dx, *dweights], [x, *weights])


def _tangent(axes: Axes, saved: Any, dx: Array) -> Array:
    x, (scale, *_), moments = saved
    totals = channel_kernels.gradient_sums(x, dx, moments, axes)
    return channel_kernels.tangent(x, dx, moments, scale, totals, inverse_length(x, axes))


defvjp(_layer, _forward, _backward, Shortcut(1, _tangent))


def _fold(again: Any, axes: Axes, args: Sequence[Array], dims: BatchAxes) -> Folded:
    return fold_forward(lambda *arrays, axes: again(axes, *arrays), args, dims, axes)


_kernel = foldable("layer_rule", _fold)
