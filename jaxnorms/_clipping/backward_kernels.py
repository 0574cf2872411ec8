"""Splits a cotangent into its parts along `x` and across it, for a rescaling's backward rule."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.axes import (
    Axes,
    BatchAxes,
    batch_in_place,
    reduced_type,
    slice_length,
)
from jaxnorms._core.kernel import Call, Form, Kernel
from jaxnorms._core.norm import Norm, scale_power
from jaxnorms._core.stored import unfused
from jaxnorms._core.sums import sum_axis_by_axis
from jaxnorms._native import calls
from jaxnorms._reductions import safe_squares


def dot_with_direction(x: Array, dout: Array, norm: Norm, axes: Axes) -> Array:
    """The sum over `axes` of `dout * x / norm`, with those axes kept, as `norm` has them."""
    parts = (lax.expand_dims(part, range(x.ndim - part.ndim)) for part in norm)
    return dot_kernel.bind(x, dout, *parts, axes=axes)[0]


def rescale_backward(
    x: Array, dout: Array, norm: Norm, linear: Array, factors: Sequence[Array], axes: Axes
) -> list[Array]:
    """`across_direction` times two `factors`, and `dot_with_direction`."""
    return backward_kernel.bind(x, dout, *norm, linear, *factors, axes=axes)


def across_direction(
    x: Array, dout: Array, inverse: Sequence[Array], dot: Array, linear: Array
) -> Array:
    """`dout` less its part along `x`, except where the result was `linear` in `x`."""
    dout = floats.widen(dout, dot.dtype)
    return jnp.where(linear, dout, dout - floats.times(x.conj(), *inverse, dot))


def _dot(x: Array, dout: Array, *norm: Array, axes: Axes) -> list[Array]:
    terms = floats.real_product(floats.masked(Norm(*norm).direction(x), dout), dout)
    return [sum_axis_by_axis(terms, axes, keepdims=True)]


def _backward(x: Array, dout: Array, *parts: Array, axes: Axes) -> list[Array]:
    norm, (linear, *factors) = Norm(*parts[:2]), parts[2:]
    dot = dot_with_direction(x, dout, norm, axes)
    # Of a slice that is not finite, `dot` is zero only if it is masked. It then does not read `x`.
    gone = (dot == 0) & ~jnp.isfinite(norm.root)
    linear, factors = linear | gone, [jnp.where(gone, 0, factor) for factor in factors]
    inverse, linear, factors = unfused((norm.inverse(), linear, factors))
    dx = floats.times(across_direction(x, dout, inverse, dot, linear), *factors)
    return [dx.astype(x.dtype), dot]


def _broadcast_to(x: Any, parts: Sequence[Any]) -> bool:
    """Whether `parts` broadcast to `x`. Under `vmap` it may be the other way round."""
    return all(a in (1, b) for part in parts for a, b in zip(part.shape, x.shape, strict=True))


def _dot_cpu_route(call: Call, x: Any, dout: Any, *norm: Any, axes: Axes) -> str:
    fits = x.dtype == dout.dtype and cpu_costs.can_reduce_natively(call, [x, dout], axes, True)
    return (
        "native" if fits and _broadcast_to(x, norm) and not cpu_costs.is_tiny([x]) else "reference"
    )


def _backward_cpu_route(call: Call, x: Any, dout: Any, *parts: Any, axes: Axes) -> str:
    alike = (x.shape, x.dtype) == (dout.shape, dout.dtype) and _broadcast_to(x, parts)
    fits = alike and cpu_costs.native_in_precision_of(parts[0], [x])
    return "native" if fits and cpu_costs.native_scaling_pays(call, 0, axes) else "reference"


def _define(name: str, reference: Form, **routing: Any) -> Kernel:
    def batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes) -> Any:
        args, axes, _ = batch_in_place(args, dims, axes)
        at, results = next(d for d in dims if d is not None), kernel.bind(*args, axes=axes)
        # A result of size 1 there, in a larger batch, depends on no batched operand.
        size = next(x.shape[at] for x, d in zip(args, dims, strict=True) if d is not None)
        result_dims = [at if x.shape[at] == size else None for x in results]
        return [x if x.shape[at] == size else x.squeeze(at) for x in results], result_dims

    kernel = Kernel(name, reference, batch=batch, linear=True, **routing)
    return kernel


dot_kernel = _define(
    "dot_with_direction", _dot, cpu=_dot_cpu_route, accelerator=lambda *_, axes: "three_scales"
)
backward_kernel = _define("rescale_backward", _backward, cpu=_backward_cpu_route)


@dot_kernel.route("native")
def _native_dot(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    result, view = reduced_type(x, axes), calls.reduction_view([x, dout], axes, subtract=True)
    # The loop multiplies twice by the root of `1 / norm`, which is far from the ends of the range.
    factor = jnp.sqrt(floats.inverse_or_zero(root)) * scale_power(scale, 0.5)
    factor = jnp.broadcast_to(lax.squeeze(factor, axes), result.shape)
    (dot,) = calls.call("dot_with_direction", [result], factor.astype(np.float64), x, dout, **view)
    return [lax.expand_dims(dot, axes).astype(root.dtype)]


@dot_kernel.route("three_scales")
def dot_at_three_scales(x: Array, dout: Array, *norm: Array, axes: Axes) -> list[Array]:
    """These sums do not wait for the norm, so XLA can take them in the norm's own read."""
    root, scale = norm
    # A scale may make an infinity of a finite element.
    scaled = lambda scale: jnp.where(dout == 0, 0, floats.pin(floats.times(x, scale)))
    terms = lambda scale: floats.real_product(scaled(scale), dout)
    three = safe_squares.sum_at_three_scales(terms, root.dtype, axes)
    dot = safe_squares.at_scale(scale, *(lax.expand_dims(part, axes) for part in three))
    return [floats.chain(floats.inverse_or_zero(root), dot)]


@backward_kernel.route("native")
def _native_backward(x: Array, dout: Array, *parts: Array, axes: Axes) -> list[Array]:
    norm, (linear, *factors) = Norm(*parts[:2]), parts[2:]
    dot, columns = reduced_type(x, axes, keepdims=True), np.int64(slice_length(x, axes))
    for_each_row = functools.partial(jnp.broadcast_to, shape=dot.shape)
    rows = map(for_each_row, (*norm.inverse(), (~linear).astype(dot.dtype), *factors))
    return calls.call("rescale_backward", [x, dot], x, dout, *rows, columns=columns)
