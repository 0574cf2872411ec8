"""The L2 norm of one array, of a difference, or of many arrays together, at any magnitude."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import Axes, BatchAxes, batch_in_place, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.norm import Norm, in_range, join
from jaxnorms._core.retry import retry_unless
from jaxnorms._native import calls
from jaxnorms._reductions import safe_squares

# On a GPU, leaves of up to this many values are joined into one array, and so share a kernel.
GPU_JOINED_VALUES = 1 << 14
# A row of this many values keeps a group of its threads busy.
GPU_SHORTEST_ROW = 128


def norm_of(x: Array, y: Array | None, axes: Axes) -> Norm:
    """The norm over `axes` of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    operands = [x] if y is None else [x, y]
    return Norm(*kernel.bind(*operands, axes=(axes,), subtract=y is not None))


def joint_norm(xs: Sequence[Array], leading: int = 0) -> Norm:
    """The norm of all of `xs` together, over all but the `leading` axes that they share."""
    kinds: dict[object, list[Array]] = {}
    for x in xs:
        kinds.setdefault((floats.wide_dtype(x.dtype), floats.is_complex(x.dtype)), []).append(x)
    parts = [
        kernel.bind(*kind, axes=tuple(tuple(range(leading, x.ndim)) for x in kind), subtract=False)
        for kind in kinds.values()
    ]
    return join([Norm(*part) for part in parts])


def _summands(
    operands: Sequence[Array], axes: Sequence[Axes], subtract: bool
) -> list[tuple[Sequence[Array], Axes]]:
    """For each sum of squares, one array or two to subtract, and the axes to sum over."""
    return list(zip([operands] if subtract else [[x] for x in operands], axes, strict=True))


def _add_all(xs: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, xs)


def _sum_at_three_scales(xs: Sequence[Array], axes: Axes) -> Sequence[Array]:
    squares = functools.partial(safe_squares.squares, xs)
    return safe_squares.sum_at_three_scales(squares, xs[0].dtype, axes)


def _reference(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Norm:
    parts = [_sum_at_three_scales(*summand) for summand in _summands(operands, axes, subtract)]
    return safe_squares.norm_from_three(*map(_add_all, zip(*parts, strict=True)))


def _types(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    # Only the kept axes matter, so a thousand leaves of one type cost as little as one.
    arrays = zip([sums.difference(*operands)] if subtract else operands, axes, strict=True)
    distinct = {(jax.typeof(x), a): (x, a) for x, a in arrays}
    return [_add_all(lax.reduce_sum(floats.widen(lax.abs(x)), a) for x, a in distinct.values())] * 2


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, axes: tuple[Axes, ...], subtract: bool
) -> tuple[Sequence[Array], list[int]]:
    if len(axes) == 1:
        args, moved, dim = batch_in_place(args, dims, axes[0])
        return kernel.bind(*args, axes=(moved,), subtract=subtract), [dim, dim]
    leading = args[0].ndim - len(axes[0]) - (dims[0] is not None)
    batched = [jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None]
    parts = [joint_norm(batched, leading + 1)]
    if shared := [x for x, d in zip(args, dims, strict=True) if d is None]:
        parts.append(joint_norm(shared, leading).expand((0,)))
    return join(parts), [0, 0]


def _jvp(
    operands: Any, results: Any, tangents: Any, *, axes: tuple[Axes, ...], subtract: bool
) -> list[Array | None]:
    norm = Norm(*results)
    if subtract:
        operands, tangents = [sums.difference(*operands)], [sums.difference(*tangents)]

    def tangent(x: Array, dx: Array, axes: Axes) -> Array:
        # Only a second derivative comes here, and transposes this, perhaps for a masked slice.
        direction = floats.finite_part(norm.expand(axes).direction(x.conj()))
        return sums.sum_axis_by_axis(floats.real_product(direction, dx), axes)

    return [_add_all(map(tangent, operands, tangents, axes)) * norm.scale, None]


def _cpu_route(call: Call, *xs: Any, axes: Sequence[Axes], subtract: bool) -> str:
    if len(axes) == 1 and cpu_costs.has_short_sums(xs, axes[0]) and floats.below_float64(*xs):
        return "unrolled"
    fits = cpu_costs.can_reduce_natively(call, xs, axes[0], subtract)
    return "native" if fits and cpu_costs.native_sum_pays(call) else cpu_costs.range_route(call)


def _accelerator_route(call: Call, *xs: Any, axes: Sequence[Axes], subtract: bool) -> str:
    whole_tree = len(axes) > 1 and len(axes[0]) == xs[0].ndim
    return "few_kernels" if call.local and whole_tree else "reference"


kernel = Kernel(
    "norm", _reference, _types, _batch, _jvp, cpu=_cpu_route, accelerator=_accelerator_route
)


@kernel.route("native")
def _native(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    part = reduced_type(operands[0], axes[0])
    view = calls.reduction_view(operands, axes[0], subtract)
    return calls.call("norm", [part, part], *operands, **view)


@kernel.route("float64")
@jax.enable_x64(True)  # It also serves symbolic shapes, for which `Kernel` does not turn this on.
def _in_float64(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Norm:
    summands = _summands(operands, axes, subtract)
    total = _add_all(safe_squares.sum_in(*summand, np.float64) for summand in summands)
    return safe_squares.norm_from_float64(total)


@kernel.route("unrolled")
def _unrolled(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Norm:
    squares = lambda *xs: safe_squares.squares([floats.widen(x, np.float64) for x in xs])
    return safe_squares.norm_from_float64(sums.sum_unrolled(squares, operands, axes[0]))


@kernel.route("checked")
def _checked(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Sequence[Array]:
    """Sums plainly, and takes the safe form only for the slices that left the range."""
    small = [x for x in operands if cpu_costs.is_tiny([x])]
    if len(small) > 2 and len(axes[0]) == operands[0].ndim:  # One sum is quicker to compile.
        joined = jnp.concatenate([floats.widen(x).ravel() for x in small])
        operands = (*(x for x in operands if not cpu_costs.is_tiny([x])), joined)
        axes = tuple(tuple(range(x.ndim)) for x in operands)
    dtype = floats.wide_dtype(operands[0].dtype)
    summands = _summands(operands, axes, subtract)
    total = _add_all(safe_squares.sum_in(*summand, dtype.type) for summand in summands)
    plain = Norm(jnp.sqrt(total), jnp.ones_like(total))
    if all(x.dtype == np.float16 for x in operands):  # Its squares always fit float32.
        return plain
    safe = _reference if dtype == np.float64 else _in_float64
    retry = functools.partial(safe, axes=axes, subtract=subtract)
    return retry_unless(in_range(total), plain, retry, *operands)


@kernel.route("few_kernels")
def _few_kernels(*xs: Array, axes: tuple[Axes, ...], subtract: bool) -> Norm:
    """The norm of whole arrays, in about one GPU kernel for each large one.

    A whole sum takes two or more kernels, but the sums of rows take one. These and the small arrays
    are joined and summed together. The barrier keeps XLA from splitting that sum up again.
    """
    small = [floats.widen(x).ravel() for x in xs if x.size <= GPU_JOINED_VALUES]
    pieces = [x for x in xs if x.size > GPU_JOINED_VALUES]
    if small:
        pieces.append(lax.optimization_barrier(jnp.concatenate(small)))

    def row_sums(x: Array) -> list[Array]:
        long = (i for i in range(x.ndim) if math.prod(x.shape[i:]) >= GPU_SHORTEST_ROW)
        row = tuple(range(max(long, default=0), x.ndim))
        return [part.ravel() for part in _sum_at_three_scales([x], row)]

    joined = [jnp.concatenate(parts) for parts in zip(*map(row_sums, pieces), strict=True)]
    return safe_squares.norm_from_three(*sums.sum_together(lax.optimization_barrier(joined), (0,)))
