"""The gradient of a rescaling, which splits a cotangent into its parts along `x` and across it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.rescale_kernels import (
    fits_float64,
    has_triton_rows,
    inverse_in_float64,
    is_small_or_short,
    is_within,
    narrowed,
)
from jaxnorms._core import cpu_costs, floats, partitioning, sums, vmaps
from jaxnorms._core.axes import Axes, kept_shape, reduced_type, slice_length
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.older_jax import unfused
from jaxnorms._core.routes import (
    Backend,
    Call,
    Route,
    on_one_accelerator,
)
from jaxnorms._native import calls
from jaxnorms._reductions.direction_kernel import all_broadcast_to, dot_with_direction, part_along
from jaxnorms._reductions.l2_norm import along_direction
from jaxnorms._reductions.norm_kernel import (
    norm_of_terms,
)
from jaxnorms._triton import rows as triton_rows


class Derivative(NamedTuple):
    """The map `dx = (dout - u * dot(u, dout)) * factor` of a rescaling, where `u = x / norm`.

    It is symmetric, so for a real `x` it maps tangents as it does cotangents.

    Attributes:
        norm: The norm of each slice, which for a unit vector is at least the threshold.
        linear: Where the result was `x` times a constant, and so `dx` is `dout * factor`.
        factors: Two numbers to multiply by in turn, whose product may not fit the dtype.
    """

    norm: Norm
    linear: Array
    factors: Sequence[Array]

    @staticmethod
    def at(norm: Norm, threshold: Array, unit: bool) -> "Derivative":
        if not unit:
            return Derivative(norm, norm.at_most(threshold), norm.clip_factors(threshold))
        divisor = norm.at_least(threshold)
        return Derivative(divisor, norm.at_most(threshold), divisor.reciprocal())

    def apply(
        self,
        xs: Sequence[Array],
        douts: Sequence[Array],
        dot: Array,
        dnorm: Array | None = None,
        fused: bool = False,
    ) -> list[Array]:
        """The wide gradients of arrays that share the norm, given `dot(u, dout)` over them all.

        `dnorm` is the cotangent of the norm, if that was a result too. With `fused`, XLA may work
        out each slice's numbers again for each of its elements.
        """
        # If a slice is not finite, `dot` is zero only where it is masked. `x` is then not read.
        masked = (dot == 0) & ~jnp.isfinite(self.norm.root)
        factors = [jnp.where(masked, 0, factor) for factor in self.factors]
        numbers = self.norm.inverse(), self.linear | masked, factors
        inverse, linear, factors = numbers if fused else unfused(numbers, sum(x.size for x in xs))

        def gradient(x: Array, dout: Array) -> Array:
            dout = floats.widen(dout, dot.dtype)
            across = jnp.where(linear, dout, dout - floats.times(x.conj(), *inverse, dot))
            dx = floats.times(across, *factors)
            return dx if dnorm is None else dx + along_direction(x, inverse, dnorm)

        return list(map(gradient, xs, douts))


def _to_threshold(dot: Array, linear: Array, factors: Sequence[Array], unit: bool) -> Array:
    """The part of `dout` along the result goes to the threshold, wherever that set its length."""
    if unit:
        return jnp.where(linear, -floats.times(dot, *factors), 0)
    return jnp.where(linear, 0, dot)


def _backward(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    """The gradient of `x`, and each slice's for the threshold. All have the rank of `x`."""
    norm, linear, factors = derivative = Derivative.at(norm, threshold, unit)
    dot = dot_with_direction(x, dout, norm, axes=axes)
    (dx,) = derivative.apply([x], [dout], dot)
    return dx.astype(x.dtype), _to_threshold(dot, linear, factors, unit)


def _native(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    norm, linear, factors = Derivative.at(norm, threshold, unit)
    dot, columns = reduced_type(x, axes, keepdims=True), slice_length(x, axes)
    numbers = *norm.inverse(), (~linear).astype(dot.dtype), *factors
    rows = [jnp.broadcast_to(v, dot.shape) for v in numbers]
    dx, dot = calls.call("rescale_backward", [x, dot], x, dout, rows, columns=columns)
    return dx, _to_threshold(dot, linear, factors, unit)


def _in_float64(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    """Takes each norm again, which costs less than saving it and working out its factors."""
    wide = lambda v: v.astype(np.float64)
    total = lambda term, *xs: lax.expand_dims(sums.sum_on_cpu(term, xs, axes), axes)
    squares, threshold = total(lambda v: jnp.square(wide(v)), x), wide(threshold)
    inverse = inverse_in_float64(squares, threshold, unit)
    dot = floats.chain(inverse, total(lambda v, g: floats.chain(wide(v), wide(g)), x, dout))
    linear = is_within(inverse, threshold)
    factor = inverse if unit else jnp.where(linear, 1, inverse * threshold)
    along = jnp.where(linear, 0, floats.chain(factor * inverse, dot))
    dx = floats.chain(factor, wide(dout)) - floats.chain(wide(x), along)
    return narrowed(dx, x.dtype), _to_threshold(dot, linear, [factor], unit).astype(np.float32)


def _of_short_rows(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> tuple[Array, Array]:
    """Each element works out its row's norm and `dot` for itself, so that a GPU needs one kernel.

    It gets its neighbours by shifting the row. Of slices, XLA would make a kernel for each step.
    """
    length, zero = x.shape[-1], jnp.zeros((), x.dtype)
    shifted = lambda by: lax.pad(x, zero, [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])
    # Every element adds the squares in one order, after a zero that XLA cannot fold. So they round
    # alike, and agree on whether a row at the threshold was clipped.
    terms = [jnp.fmin(abs(x), 0), *map(shifted, range(length - 1, -length, -1))]
    derivative = Derivative.at(norm_of_terms([[v] for v in terms]), threshold, unit)
    norm, linear, factors = derivative
    xs, douts = ([jnp.roll(v, by, -1) for by in range(length)] for v in (x, dout))
    dot = functools.reduce(lax.add, map(functools.partial(part_along, norm=norm), xs, douts))
    (dx,) = derivative.apply([x], [dout], dot, fused=True)
    return dx.astype(x.dtype), _to_threshold(dot, linear, factors, unit)[..., :1]


def _triton(
    x: Array, dout: Array, norm: Norm, threshold: Array, *, axes: Axes, unit: bool
) -> list[Array]:
    return triton_rows.rescale_backward(x, dout, norm, threshold, slice_length(x, axes), unit)


def _are_alike(x: Any, dout: Any, *numbers: Any) -> bool:
    return (x.shape, x.dtype) == (dout.shape, dout.dtype) and all_broadcast_to(x, numbers)


def _fits_float64(call: Call, *operands: Any, **_: Any) -> bool:
    return _are_alike(*operands) and fits_float64(call)


def _float64_pays(call: Call, x: Any, *_: Any, axes: Axes, unit: bool) -> bool:
    return is_small_or_short(call, [x], axes)


def _fits_native(
    call: Call, x: Any, dout: Any, norm: Any, threshold: Any, *, axes: Axes, unit: bool
) -> bool:
    has_rows = cpu_costs.has_native_rows(x, axes) and _are_alike(x, dout, norm, threshold)
    return has_rows and cpu_costs.native_in_precision_of(norm.root, [x])


def _native_pays(call: Call, *_: Any, axes: Axes, unit: bool) -> bool:
    return cpu_costs.native_scaling_pays(call, 0, axes)


def _fits_triton(
    call: Call, x: Any, dout: Any, norm: Any, threshold: Any, *, axes: Axes, unit: bool
) -> bool:
    whole = x.shape == dout.shape and norm.root.shape == kept_shape(x.shape, axes, keepdims=True)
    return whole and threshold.size == 1 and has_triton_rows(call, x, axes)


def _triton_pays(call: Call, x: Any, *_: Any, axes: Axes, unit: bool) -> bool:
    return slice_length(x, axes) >= triton_rows.SHORTEST_ROW


def _can_spell_out(call: Call, x: Any, *others: Any, axes: Axes, unit: bool) -> bool:
    is_real = not floats.is_complex(x.dtype)
    return is_real and sums.can_spell_out(x, axes) and _are_alike(x, *others)


rescale_backward = Kernel(
    "rescale_backward",
    _backward,
    batch=vmaps.as_broadcast_axis,
    linear=True,
    layout=partitioning.keeping_slices_whole,
    routes=[
        Route("float64", _in_float64, Backend.CPU, _fits_float64, _float64_pays),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("triton", _triton, Backend.TRITON, _fits_triton, _triton_pays),
        Route("short_rows", _of_short_rows, can=_can_spell_out, should=on_one_accelerator),
    ],
)
