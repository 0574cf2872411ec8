"""Rescales arrays by their norm: down to a bound on it, or with `unit` to length 1.

The operands are that bound, or for `unit` the least divisor, and then the arrays. `axes` are those
of one array's slices, or None for all the arrays together. The results are the rescaled arrays and,
if it is `saved` for a backward rule, their norm.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place, reduced_type
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import joint_norm, norm_of

# For a leaf of up to this many bytes, a kernel of XLA's would cost more than its fusion saves.
CPU_LEAF_BYTES = 1 << 12

# A longer row does not fit the registers of one GPU kernel, and taking its maximum costs a read.
GPU_LONGEST_ROW = 1 << 14


def valid_bound(max_norm: Array) -> Array:
    """Turns a negative bound into NaN, so that it cannot flip signs."""
    if max_norm.ndim:
        return max_norm + lax.stop_gradient(jnp.sqrt(jnp.minimum(max_norm, 0)))
    return floats.nan_unless(max_norm >= 0, max_norm)


def clip_arrays(xs: Sequence[Array], axes: Axes | None, bound: Array) -> tuple[list[Array], Norm]:
    *clipped, root, scale = kernel.bind(bound, *xs, axes=axes, unit=False, saved=True)
    return clipped, Norm(root, scale)


def normalize(x: Array, axes: Axes, eps: Array) -> tuple[Array, Norm]:
    """`x / max(norm, eps)`, which is zero where both are, and the norm."""
    out, root, scale = kernel.bind(eps, x, axes=axes, unit=True, saved=True)
    return out, Norm(root, scale)


def without_norm(x: Array, axes: Axes, threshold: Array, *, unit: bool) -> Array:
    """The array that `normalize` or `clip_arrays` gives. Without the norm, a GPU reads `x` once."""
    return kernel.bind(threshold, x, axes=axes, unit=unit, saved=False)[0]


# This is jitted so that the leaves of a tree that share a shape are traced once.
@inline_jit
def rescale(x: Array, first: Array, second: Array) -> Array:
    return floats.times(x, first, second).astype(x.dtype)


def apply_factors(x: Array, axes: Axes | None, first: Array, second: Array) -> Array:
    if axes is None:
        return rescale(x, first, second)
    # Even a factor of 1 flushes subnormals. Trees do without this care, to compile faster.
    first, second = lax.expand_dims(first, axes), lax.expand_dims(second, axes)
    return jnp.where((first == 1) & (second == 1), x, rescale(x, first, second))


def fits_one_gpu_kernel(x: Any, axes: Axes) -> bool:
    if axes != (x.ndim - 1,) or floats.is_complex(x.dtype):
        return False
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= GPU_LONGEST_ROW


def _norm(xs: Sequence[Array], axes: Axes | None) -> Norm:
    return joint_norm(xs) if axes is None else norm_of(xs[0], None, axes)


def _reduced_axes(x: Any, axes: Axes | None) -> Axes:
    return tuple(range(x.ndim)) if axes is None else axes


def _to_unit(x: Array, norm: Norm, eps: Array, axes: Axes) -> Array:
    return norm.at_least(eps).expand(axes).direction(x).astype(x.dtype)


def _reference(threshold: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> list[Array]:
    norm = _norm(xs, axes)
    if unit:
        results = [_to_unit(xs[0], norm, threshold, axes)]
    else:
        factors = norm.clip_factors(threshold)
        results = [apply_factors(x, axes, *factors) for x in xs]
    return [*results, *norm] if saved else results


def _types(threshold: Array, *xs: Array, axes: Axes | None, unit: bool, saved: bool) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    return [*xs, *_norm(list(distinct.values()), axes)] if saved else list(xs)


def _batch(args: Sequence[Array], dims: BatchAxes, *, axes: Axes | None, **params: Any) -> Any:
    """A batch that shares one threshold is only more slices."""
    if axes is None or dims[0] is not None:
        return None
    (x,), axes, dim = batch_in_place(args[1:], dims[1:], axes)
    results = kernel.bind(args[0], x, axes=axes, **params)
    return results, [dims[1], dim, dim][: len(results)]


def _cpu_route(call: Call, threshold: Any, *xs: Any, axes: Any, unit: bool, saved: bool) -> str:
    """An operand is read twice, and so is written out whatever the route."""
    axes = _reduced_axes(xs[0], axes)
    large = not cpu_costs.is_tiny(xs, cpu_costs.SCALING_OPERATIONS)
    fits = large and cpu_costs.can_reduce_natively(call, xs, axes)
    if not (fits and cpu_costs.native_in_precision_of(threshold, xs)):
        return "reference"
    if len(xs) == 1 and cpu_costs.native_scaling_pays(call, 1, axes):
        return "native_rows"
    return "native_norm"


def _accelerator_route(call: Call, _: Any, *xs: Any, axes: Any, unit: bool, saved: bool) -> str:
    return "one_kernel" if not saved and fits_one_gpu_kernel(xs[0], axes) else "reference"


kernel = Kernel(
    "rescale", _reference, _types, _batch, cpu=_cpu_route, accelerator=_accelerator_route
)


@kernel.route("native_rows")
def _native_rows(threshold: Array, x: Array, *, axes: Any, unit: bool, saved: bool) -> list[Array]:
    axes = _reduced_axes(x, axes)
    part, view = reduced_type(x, axes), calls.reduction_view([x], axes)
    *norm, out = calls.call("scale_rows", [part, part, x], threshold, x, unit=unit, **view)
    return [out, *norm] if saved else [out]


@kernel.route("native_norm")
def _native_norm(bound: Array, *xs: Array, axes: Any, unit: bool, saved: bool) -> list[Array]:
    """One call gives the norm and the factors, which in XLA would be a dozen scalar steps.

    It also scales the leaves that are still in cache. XLA fuses the scaling of the others with what
    follows, such as an optimizer's update.
    """
    reduced = _reduced_axes(xs[0], axes)
    part, view = reduced_type(xs[0], reduced), calls.reduction_view(xs, reduced)
    if unit:
        norm = Norm(*calls.call("norm", [part, part], *xs, **view))
        return [_to_unit(xs[0], norm, bound, axes), *norm][: 3 if saved else 1]
    all_cached = cpu_costs.total_bytes(xs) <= cpu_costs.ROW_BYTES
    small = [
        i for i, x in enumerate(xs) if part.size == 1 and (all_cached or x.nbytes <= CPU_LEAF_BYTES)
    ]
    # Where the program computes a 16-bit array, XLA would also keep a float32 copy to scale.
    arrays = [lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x for x in xs]
    types = [part] * 4 + [xs[i] for i in small]
    root, scale, first, second, *scaled = calls.call(
        "clip_factors", types, bound, *arrays, scaled=np.array(small, np.int64), **view
    )
    done = dict(zip(small, scaled, strict=True))
    results = [
        done[i] if i in done else apply_factors(x, axes, first, second)
        for i, x in enumerate(arrays)
    ]
    return [*results, root, scale] if saved else results


@kernel.route("one_kernel")
def _one_kernel(threshold: Array, x: Array, *, axes: Axes, unit: bool, saved: bool) -> list[Array]:
    """Each reduction's result is broadcast straight back, as in a softmax, so XLA fuses them all.

    A row is first divided by the threshold or by a quarter of its maximum, whichever is larger. So
    its sum of squares fits, and is above 1 exactly if its norm is above the threshold.
    """
    wide, info = floats.pin(floats.widen(x)), jnp.finfo(threshold.dtype)
    quarter = jnp.minimum(abs(wide).max(axes, keepdims=True) / 4, 1 / info.tiny)
    # The limit is finite for a row of zeros, and still takes the least subnormal above 1.
    limit = 2.0 ** ((info.nmant - info.minexp + 4) // 2)
    half = jnp.minimum(lax.rsqrt(jnp.maximum(quarter, threshold)), limit)
    scaled = floats.times(wide, half, half)

    def shortened(v: Array) -> Array:
        return v * lax.rsqrt(jnp.maximum(jnp.square(v).sum(axes, keepdims=True), 1))

    if unit:
        return [shortened(scaled).astype(x.dtype)]
    # Recover the factor as after / before. Using it again makes XLA emit two kernels.
    before = jnp.maximum(abs(scaled), 2.0**-40)
    after = shortened(before)
    half = floats.pin(jnp.broadcast_to(half, x.shape)) * jnp.sqrt(threshold)
    clipped = floats.times(wide, half, half, after / before).astype(x.dtype)
    return [jnp.where((after == before) | (threshold == jnp.inf), x, clipped)]
