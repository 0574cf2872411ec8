"""The forward and backward kernels of a layer that has no mask and is not spread over shards.

`weights` is a weight, or for a centred layer a weight and a bias. They are wide, have one shape,
and broadcast against `x`, whose rank they have.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping.rescale_kernels import fits_one_gpu_kernel, has_triton_rows
from jaxnorms._core import cpu_costs, floats, partitioning, sums, vmaps
from jaxnorms._core.axes import Axes, kept_shape, reduced_type, slice_length
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.origins import Origin
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._layers import channel_kernels, channels, derivatives
from jaxnorms._layers.derivatives import Population
from jaxnorms._layers.statistics import Moments, inverse_length, statistics
from jaxnorms._native import calls
from jaxnorms._reductions.direction_kernel import dot_at_three_scales
from jaxnorms._triton import rows as triton_rows

# With fewer rows than this, the weights are a large share of the bytes that a layer moves.
CPU_FEW_ROWS = 8

# XLA's form in one kernel was twice as fast as the reference on rows of 128, and slower from 768.
GPU_ONE_KERNEL_ROW = 256


def _forward(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    """The result, with the moments if they are `saved`. Without those, a GPU reads `x` once."""
    moments, _ = statistics(eps, x, axes=axes, centred=len(weights) == 2)
    out = channel_kernels.normalize(x, moments, *weights)
    return (out, moments) if saved else out


def _backward(
    x: Array,
    dout: Array,
    moments: Moments,
    weight: Array,
    *,
    axes: Axes,
    shared: Axes,
    dot: Array | None = None,
) -> list[Array]:
    """The gradient of `x`, each slice's mean of `normalized * dout * weight`, and the weights'.

    `shared` are the axes that the weights are broadcast along.
    """
    pixels = channels.pixels_of(x, weight, axes, channels.XLA_SHORTEST_CHANNEL)
    dx, dot, *parts = derivatives.gradients(
        x, dout, moments, weight, Population(axes), pixels, dot=dot
    )
    return [dx, dot, *(_total(part, shared) for part in parts)]


def _tangent(x: Array, dx: Array, moments: Moments, weight: Array, *, axes: Axes) -> Array:
    """The tangent of the result, from that of `x`."""
    return derivatives.tangents(x, dx, moments, weight, Population(axes))[0]


def _total(x: Array, axes: Axes) -> Array:
    return lax.expand_dims(sums.total(x, axes), axes)


def _batch_backward(bind: Bind, args: Any, dims: BatchAxes, *, shared: Axes, **params: Any) -> Any:
    """Each member of the batch gets its own gradients for the weights, even for shared ones."""
    bind = functools.partial(bind, shared=tuple(axis + 1 for axis in shared))
    return vmaps.as_more_slices(bind, args, dims, full=len(args) - 1, **params)


def _backward_layout(arrays: Any, *, axes: Axes, shared: Axes, **_: Any) -> partitioning.Layout:
    def on_shards(splits: partitioning.Splits, kernel: Any, *shards: Array) -> list[Array]:
        dx, dot, *dweights = kernel(*shards)
        names = partitioning.names_along(splits, shared)
        return [dx, dot, *lax.psum(dweights, names)]

    return partitioning.by_axis(arrays, axes)._replace(on_shards=on_shards)


def _weight_groups(x: Any, shape: Sequence[int], axes: Axes) -> int:
    """How many runs of the rows of `x` have a row each in weights of `shape`, or 0 if not so."""
    leading = x.ndim - len(axes)
    own = max((i + 1 for i in range(leading) if shape[i] != 1), default=0)
    fits = tuple(shape[:own]) == x.shape[:own] and tuple(shape[leading:]) == x.shape[leading:]
    return math.prod(shape[:own]) if fits else 0


def _as_rows(weight: Array, axes: Axes) -> tuple[list[int], Axes]:
    """An order of the axes that makes rows of the slices, and runs of those that share weights.

    It also gives the places that `axes` then have.
    """
    kept = (axis for axis in range(weight.ndim) if axis not in axes)
    leading = sorted(kept, key=lambda axis: weight.shape[axis] == 1)
    return [*leading, *sorted(axes)], tuple(range(len(leading), weight.ndim))


def _for_each_element(weight: Array, x: Array, axes: Axes) -> Array:
    shape = [x.shape[axis] if axis in axes else size for axis, size in enumerate(weight.shape)]
    return jnp.broadcast_to(weight, shape)


def _described(x: Array, axes: Axes, pixels: Axes, parts: Sequence[Any]) -> Any:
    _, numbers, attributes = channels.describe(x.shape, pixels, parts)
    attributes |= channels.whole_slices(x.shape, axes, pixels) or {}
    return attributes["view"], numbers, attributes


def _native_image(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    view, numbers, attributes = _described(
        x, axes, channels.pixels_of(x, weights[0], axes), weights
    )
    results = x, view.block_sums(), [reduced_type(x, axes, keepdims=True)] * 4
    out, _, moments = channels.call("image_layer", results, eps, x, numbers, **attributes)
    return (out, moments) if saved else out


def _native_rows(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    # The threads that share a long row pass its moments from one step to the next.
    count = 2 * len(weights) if saved or cpu_costs.has_long_rows(x, axes) else 0
    types = x, [reduced_type(x, axes, keepdims=True)] * count
    out, moments = calls.call("layer", types, eps, x, weights, columns=slice_length(x, axes))
    return (out, moments) if saved else out


def _native_groups(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Any:
    order, last = _as_rows(weights[0], axes)
    moved = (v.transpose(order) for v in (x, *(_for_each_element(w, x, axes) for w in weights)))
    found = _native_rows(eps, *moved, axes=last, saved=saved)
    return jax.tree.map(lambda v: v.transpose(np.argsort(order)), found)


def _native_image_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    pixels = channels.pixels_of(x, weight, axes)
    view, numbers, attributes = _described(x, axes, pixels, [*moments, weight])
    small = (reduced_type(x, over, keepdims=True) for over in (axes, axes, pixels, pixels))
    dx, _, dot, _, *parts = channels.call(
        "image_layer_backward", [x, view.block_sums(), *small], x, dout, numbers, **attributes
    )
    return [dx, dot, *(_total(part, shared) for part in parts)]


def _native_rows_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """Each task sums the weights' gradients over its own rows, and those sums are added here."""
    columns, shape = slice_length(x, axes), kept_shape(x.shape, shared, keepdims=True)
    groups = _weight_groups(x, shape, axes)
    # A task has enough rows for its sums to be small beside them, and few enough to keep digits.
    rows = min(max(32, cpu_costs.ROW_BYTES // (columns * x.dtype.itemsize)), 512)
    tasks = -(-x.size // (groups * columns * rows))
    partial = jax.ShapeDtypeStruct((groups, tasks, columns), weight.dtype)
    types = [
        x,
        reduced_type(x, axes, keepdims=True),
        *[partial] * (1 if moments.mean is None else 2),
    ]
    dx, dot, *parts = calls.call("layer_backward", types, x, dout, weight, moments, columns=columns)
    return [dx, dot, *(sums.total(part, (1,)).reshape(shape) for part in parts)]


def _native_groups_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    order, last = _as_rows(weight, axes)
    operands = x, dout, moments, _for_each_element(weight, x, axes)
    others = tuple(i for i, axis in enumerate(order) if axis in shared and axis not in axes)
    moved = jax.tree.map(lambda v: v.transpose(order), operands)
    found = _native_rows_backward(*moved, axes=last, shared=others)
    dx, dot, *parts = (v.transpose(np.argsort(order)) for v in found)
    return [dx, dot, *(_total(part, shared) for part in parts)]


def _one_kernel(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> Array:
    """A form that XLA fuses into one GPU kernel, as it does `_scaled_in_one_kernel` for a clip.

    The row is scaled by its maximum. `eps` is scaled with it, and added to each of its squares.
    """
    v, info, root = floats.pin(floats.widen(x)), jnp.finfo(eps.dtype), jnp.sqrt(eps)
    mean = lambda terms: terms.sum(axes, keepdims=True) * inverse_length(x, axes)
    centred = len(weights) == 2
    if centred:
        # A row of one sign is moved up to zero. No element grows by that, so none loses digits.
        v -= jnp.maximum(v.min(axes, keepdims=True), 0)
        v -= jnp.minimum(v.max(axes, keepdims=True), 0)
    half = lax.rsqrt(jnp.maximum(abs(v).max(axes, keepdims=True), jnp.maximum(root, info.tiny)))
    half = floats.pin(jnp.broadcast_to(floats.power_of_two_below(half), x.shape))
    v, root = floats.times(v, half, half), floats.times(half, root, half)
    if centred:
        v -= mean(v)
        v -= mean(v)  # This removes the first mean's error, which matters beside an outlier.
    before = jnp.maximum(jnp.sqrt(v * v + root * root), 2.0**-40)
    after = before * lax.rsqrt(mean(before * before))
    return channel_kernels.affine(v * (after / before), x, *weights)


def _rms_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    """For a layer that is not centred, the row's sum need not wait for its moments."""
    scaled = floats.masked(weight, dout) * floats.widen(dout)
    dot = dot_at_three_scales(
        x, scaled, Norm(jnp.ones_like(moments.scale), moments.scale), axes=axes
    )
    dot *= floats.masked(moments.inverse, dot)
    return _backward(x, dout, moments, weight, axes=axes, shared=shared, dot=dot)


def _triton(eps: Array, x: Array, *weights: Array, axes: Axes, saved: bool) -> list[Array]:
    moments = [reduced_type(x, axes, keepdims=True)] * 2 * len(weights) * saved
    return triton_rows.layer(eps, x, weights, moments, slice_length(x, axes))


def _triton_backward(
    x: Array, dout: Array, moments: Moments, weight: Array, *, axes: Axes, shared: Axes
) -> list[Array]:
    shape = kept_shape(x.shape, shared, keepdims=True)
    sizes = slice_length(x, axes), _weight_groups(x, shape, axes)
    dx, dot, *parts = triton_rows.layer_backward(x, dout, moments, weight, *sizes)
    return [dx, dot, *(part.reshape(shape) for part in parts)]


def _triton_tangent(x: Array, dx: Array, moments: Moments, weight: Array, *, axes: Axes) -> Array:
    return triton_rows.layer_tangent(x, dx, moments, weight, slice_length(x, axes))


class _Layer(NamedTuple):
    """What the routes' conditions ask of a call, which is alike for the three kernels.

    `summed` is the shape of the weights' gradients. Under `vmap` it may have more axes than theirs.
    """

    call: Call
    x: Any
    weight: Any
    axes: Axes
    centred: bool
    summed: tuple[int, ...]

    @staticmethod
    def of_forward(
        call: Call, eps: Any, x: Any, *weights: Any, axes: Axes, saved: bool
    ) -> "_Layer":
        return _Layer(call, x, weights[0], axes, len(weights) == 2, weights[0].shape)

    @staticmethod
    def of_derivative(
        call: Call, x: Any, _: Any, moments: Any, weight: Any, *, axes: Axes, shared: Any = None
    ) -> "_Layer":
        summed = weight.shape if shared is None else kept_shape(x.shape, shared, keepdims=True)
        return _Layer(call, x, weight, axes, moments.mean is not None, summed)

    def has_rows_of_weights(self) -> bool:
        return all(
            _weight_groups(self.x, shape, self.axes) for shape in (self.weight.shape, self.summed)
        )

    def is_native_image(self) -> bool:
        x, pixels = self.x, channels.pixels_of(self.x, self.weight, self.axes)
        usable = self.centred and pixels and channels.has_native_channels(x, pixels)
        return bool(usable and channels.whole_slices(x.shape, self.axes, pixels))

    def has_native_rows(self) -> bool:
        """The pieces of a long row are joined in float64, so that must be wider than `x`."""
        x, axes = self.x, self.axes
        usable = cpu_costs.has_native_rows(x, axes) and self.has_rows_of_weights()
        return usable and (floats.below_float64(x) or not cpu_costs.has_long_rows(x, axes))

    def has_native_groups(self) -> bool:
        """Groups of channels with next to no pixels are gathered into rows, a group at a time."""
        x, axes = self.x, self.axes
        grouped = x.ndim > 2 and x.ndim - 1 in axes and x.ndim - 2 not in axes
        if not grouped or self.weight.shape[-2] == 1 or channels.pixels_of(x, self.weight, axes):
            return False
        usable = x.dtype in calls.DTYPES and x.size > 0 and self.weight.shape == self.summed
        return usable and not cpu_costs.has_long_rows(x, axes)

    def pays_for_a_call(self) -> bool:
        return cpu_costs.is_worth_scaling([self.x])

    def has_few_long_rows(self) -> bool:
        few = self.x.size < CPU_FEW_ROWS * slice_length(self.x, self.axes)
        return few and cpu_costs.has_long_rows(self.x, self.axes)

    def native_rows_pay(self) -> bool:
        """Weights that the program makes, if only by a cast, would be written out for the call."""
        is_made = {Origin.COMPUTED, Origin.SLICED} & {*self.call.origins[2:]}
        costly = self.has_few_long_rows() and is_made
        return self.pays_for_a_call() and not costly

    def native_rows_pay_backward(self) -> bool:
        """A native call finds the weights' gradients even if nothing uses them. XLA does not."""
        return self.pays_for_a_call() and not self.has_few_long_rows()

    def has_triton_rows(self) -> bool:
        return has_triton_rows(self.call, self.x, self.axes) and self.has_rows_of_weights()

    def has_triton_tangent(self) -> bool:
        """Under a `vmap` over tangents alone, the moments are shared, and not one for each row."""
        moments = self.call.operands[2].shape
        return self.has_triton_rows() and moments == kept_shape(self.x.shape, self.axes, True)

    def triton_pays(self) -> bool:
        return slice_length(self.x, self.axes) >= triton_rows.SHORTEST_ROW

    def triton_pays_backward(self) -> bool:
        short_enough = slice_length(self.x, self.axes) <= triton_rows.LONGEST_BACKWARD_ROW
        return self.triton_pays() and short_enough

    def fits_one_kernel(self) -> bool:
        return not self.call.params["saved"] and fits_one_gpu_kernel(self.x, self.axes)

    def one_kernel_pays(self) -> bool:
        return not self.call.on_cpu and self.x.shape[-1] <= GPU_ONE_KERNEL_ROW

    def is_rms(self) -> bool:
        return not self.centred

    def three_scales_pay(self) -> bool:
        """The sums over an image's channels give each slice's sum too, with no further read."""
        pixels = channels.pixels_of(self.x, self.weight, self.axes, channels.XLA_SHORTEST_CHANNEL)
        return not self.call.on_cpu and not pixels


def _routes(describe: Callable[..., _Layer], *rows: tuple[Any, ...]) -> list[Route]:
    """Each row has the arguments of a `Route`, with methods of `_Layer` for its conditions."""
    asked = lambda method: lambda *args, **params: method(describe(*args, **params))
    return [Route(*row[:3], *map(asked, row[3:])) for row in rows]


forward = Kernel(
    "layer",
    _forward,
    batch=vmaps.as_more_slices_after_eps,
    layout=partitioning.keeping_slices_whole,
    routes=_routes(
        _Layer.of_forward,
        (
            "native_image",
            _native_image,
            Backend.NATIVE,
            _Layer.is_native_image,
            _Layer.pays_for_a_call,
        ),
        (
            "native_rows",
            _native_rows,
            Backend.NATIVE,
            _Layer.has_native_rows,
            _Layer.native_rows_pay,
        ),
        (
            "native_groups",
            _native_groups,
            Backend.NATIVE,
            _Layer.has_native_groups,
            _Layer.pays_for_a_call,
        ),
        ("triton", _triton, Backend.TRITON, _Layer.has_triton_rows, _Layer.triton_pays),
        ("one_kernel", _one_kernel, Backend.XLA, _Layer.fits_one_kernel, _Layer.one_kernel_pays),
    ),
)
backward = Kernel(
    "layer_backward",
    _backward,
    batch=_batch_backward,
    layout=_backward_layout,
    linear=True,
    routes=_routes(
        _Layer.of_derivative,
        (
            "native_image",
            _native_image_backward,
            Backend.NATIVE,
            _Layer.is_native_image,
            _Layer.pays_for_a_call,
        ),
        (
            "native_rows",
            _native_rows_backward,
            Backend.NATIVE,
            _Layer.has_native_rows,
            _Layer.native_rows_pay_backward,
        ),
        (
            "native_groups",
            _native_groups_backward,
            Backend.NATIVE,
            _Layer.has_native_groups,
            _Layer.pays_for_a_call,
        ),
        (
            "triton",
            _triton_backward,
            Backend.TRITON,
            _Layer.has_triton_rows,
            _Layer.triton_pays_backward,
        ),
        ("three_scales", _rms_backward, Backend.XLA, _Layer.is_rms, _Layer.three_scales_pay),
    ),
)
tangent = Kernel(
    "layer_tangent",
    _tangent,
    batch=functools.partial(vmaps.as_more_slices, full=2),
    layout=partitioning.keeping_slices_whole,
    linear=True,
    routes=_routes(
        _Layer.of_derivative,
        (
            "triton",
            _triton_tangent,
            Backend.TRITON,
            _Layer.has_triton_tangent,
            _Layer.triton_pays_backward,
        ),
    ),
)
