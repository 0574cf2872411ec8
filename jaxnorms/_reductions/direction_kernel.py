"""The part of a cotangent or a tangent that lies along an array."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, vmaps
from jaxnorms._core.axes import Axes, reduced_type
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm, at_scale, scale_power, sum_at_three_scales
from jaxnorms._core.older_jax import sum_axis_by_axis
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    on_accelerator,
)
from jaxnorms._native import calls


def part_along(x: Array, dout: Array, norm: Norm) -> Array:
    return floats.real_product(floats.masked(norm.direction(x), dout), dout)


def _dot(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    """The sum over `axes` of `dout * x / norm`, with those axes kept, as `norm` has them."""
    return sum_axis_by_axis(part_along(x, dout, norm), axes, keepdims=True)


def all_broadcast_to(x: Any, parts: Sequence[Any]) -> bool:
    """Whether `parts` broadcast to `x`. Under `vmap` it may be the other way round."""
    shapes = (part.shape for part in jax.tree.leaves(parts))
    return all(a in (1, b) for shape in shapes for a, b in zip(shape, x.shape, strict=True))


def _native_dot(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    result, view = reduced_type(x, axes), calls.reduction_view([x, dout], axes, paired=True)
    # The loop multiplies twice by the root of `1 / norm`, which is far from the ends of the range.
    factor = jnp.sqrt(floats.inverse_or_zero(norm.root)) * scale_power(norm.scale, 0.5)
    factor = jnp.broadcast_to(lax.squeeze(factor, axes), result.shape)
    dot = calls.call("dot_with_direction", result, factor.astype(np.float64), x, dout, **view)
    return lax.expand_dims(dot, axes).astype(norm.root.dtype)


def dot_at_three_scales(x: Array, dout: Array, norm: Norm, *, axes: Axes) -> Array:
    """These sums do not wait for the norm, so XLA can take them in the norm's own read."""
    root, scale = norm
    # A scale may make an infinity of a finite element.
    scaled = lambda scale: jnp.where(dout == 0, 0, floats.pin(floats.times(x, scale)))
    terms = lambda scale: floats.real_product(scaled(scale), dout)
    three = sum_at_three_scales(terms, root.dtype, axes)
    dot = at_scale(scale, *(lax.expand_dims(part, axes) for part in three))
    return floats.chain(floats.inverse_or_zero(root), dot)


def _fits_native_dot(call: Call, x: Any, dout: Any, norm: Any, *, axes: Axes) -> bool:
    paired = x.dtype == dout.dtype and cpu_costs.can_reduce_natively([x, dout], axes, True)
    return paired and all_broadcast_to(x, [dout, norm])


def _native_dot_pays(call: Call, x: Any, *_: Any, axes: Axes) -> bool:
    return not cpu_costs.is_tiny([x])


dot_with_direction = Kernel(
    "dot_with_direction",
    _dot,
    batch=vmaps.as_broadcast_axis,
    linear=True,
    layout=partitioning.summing_along,
    routes=[
        Route("native", _native_dot, Backend.NATIVE, _fits_native_dot, _native_dot_pays),
        Route("three_scales", dot_at_three_scales, should=on_accelerator),
    ],
)
# A tangent is often as large as its array, so it cannot take the route that multiplies the two.
_of_tangent = dataclasses.replace(dot_with_direction, routes=dot_with_direction.routes[:1])


def norm_tangent(x: Array, dx: Array, norm: Norm, axes: Axes) -> Array:
    """What `dx` adds to the tangent of `norm`, which is over `axes` of `x` or of a whole tree."""
    operands = meshes.vary_together((x.conj(), dx, norm.expand(axes)))
    return lax.squeeze(_of_tangent(*operands, axes=axes), axes)
