"""The L2 norm of one array, of a difference, or of many arrays together, at any magnitude."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, sums, vmaps
from jaxnorms._core.axes import Axes, is_static, reduced_type
from jaxnorms._core.checks import Checks
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.meshes import Names
from jaxnorms._core.norm import (
    Norm,
    choose_scale,
    in_range,
    join,
    norm_from_three,
    squares_of,
    sum_at_three_scales,
    three_scales,
)
from jaxnorms._core.older_jax import inline_jit, sum_axis_by_axis
from jaxnorms._core.retry import retry_unless
from jaxnorms._core.routes import (
    Backend,
    Call,
    Form,
    Route,
    has_static_shapes,
    is_below_float64,
    on_one_accelerator,
)
from jaxnorms._core.transposes import untransposed
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls

# On a GPU, leaves of up to this many values are joined into one array, and so share a kernel.
GPU_JOINED_VALUES = 1 << 14
# A row of this many values keeps a group of its threads busy.
GPU_SHORTEST_ROW = 128

# One array, or two to subtract.
Summand = Sequence[Array]


def norm_of(x: Array, y: Array | None, axes: Axes) -> Norm:
    """The norm over `axes` of `x`, or of `x - y` for a `y` of the same rank and dtype."""
    return _norm([x] if y is None else [x, y], axes=(axes,))


def norm_value(x: Array, y: Array | None, axes: Axes) -> Array:
    """`norm_of(x, y, axes).value()`, without the steps that only a scale needs."""
    return _for_its_value([x] if y is None else [x, y], axes=(axes,)).value()


def joint_norm(xs: Sequence[Array], leading: int = 0) -> Norm:
    """The norm of all of `xs` together, over all but the `leading` axes that they share."""
    kinds: dict[object, list[Array]] = {}
    for x in xs:
        kinds.setdefault((floats.wide_dtype(x.dtype), floats.is_complex(x.dtype)), []).append(x)
    axes = lambda kind: tuple(tuple(range(leading, x.ndim)) for x in kind)
    return join([_norm(*([x] for x in kind), axes=axes(kind)) for kind in kinds.values()])


def _add_all(xs: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, xs)


def _sum_at_three_scales(xs: Summand, axes: Axes) -> Sequence[Array]:
    return sum_at_three_scales(functools.partial(squares_of, xs), xs[0].dtype, axes)


def _reference(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    """Each summand has axes of its own."""
    parts = map(_sum_at_three_scales, summands, axes)
    return norm_from_three(*map(_add_all, zip(*parts, strict=True)))


def _in_separate_sums(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    """On a mesh, XLA would gather the parts of sums that are taken together."""

    def total(scale: Array) -> Array:
        return _add_all(
            squares_of(xs, scale).sum(own) for xs, own in zip(summands, axes, strict=True)
        )

    return norm_from_three(*map(total, three_scales(summands[0][0].dtype)))


def _is_partitioned(call: Call, *_: Any, **__: Any) -> bool:
    return call.devices > 1


def _types(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    # Only the kept axes matter, so a thousand leaves of one type cost as little as one.
    pairs = zip(summands, axes, strict=True)
    distinct = {(jax.typeof(xs[0]), a): (xs, a) for xs, a in pairs}.values()
    root = _add_all(lax.reduce_sum(lax.abs(sums.difference(*xs)), a) for xs, a in distinct)
    return Norm(root, root)


def _batch(bind: Bind, args: Any, dims: BatchAxes, *, axes: tuple[Axes, ...], **_: Any) -> Any:
    if len(axes) == 1:
        return vmaps.as_kept_axis(
            lambda *xs, axes: bind(*xs, axes=(axes,)), args, dims, axes=axes[0]
        )
    leading = args[0].ndim - len(axes[0]) - (dims[0] is not None)
    batched = [jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None]
    parts = [joint_norm(batched, leading + 1)]
    if shared := [x for x, d in zip(args, dims, strict=True) if d is None]:
        parts.append(joint_norm(shared, leading).expand((0,)))
    return join(parts), 0


def _jvp(summands: Any, norm: Norm, tangents: Any, *, axes: tuple[Axes, ...]) -> list[Array | None]:
    def tangent(xs: Summand, dxs: Summand, axes: Axes) -> Array:
        # This rule runs only in a second derivative. Its transpose may multiply `x` by the zero
        # cotangent of a masked slice, so `x` must be finite.
        x = floats.finite_part(sums.difference(*xs))
        direction = norm.finite_part().expand(axes).direction(x.conj())
        return sum_axis_by_axis(floats.real_product(direction, sums.difference(*dxs)), axes)

    return [_add_all(map(tangent, summands, tangents, axes)) * norm.scale, None]


def _native(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    part = reduced_type(summands[0][0], axes[0])
    view = calls.reduction_view(summands[0], axes[0], paired=len(summands[0]) == 2)
    return calls.call("norm", Norm(part, part), summands, **view)


# This is jitted so that the leaves of a tree that share a shape are traced once.
@functools.partial(inline_jit, static_argnums=(1, 2))
def _plain_squares(xs: Summand, axes: Axes, dtype: type) -> Array:
    return sums.sum_on_cpu(lambda *xs: squares_of([floats.widen(x, dtype) for x in xs]), xs, axes)


def squares_in_float64(*summands: Summand, axes: tuple[Axes, ...]) -> Array:
    return _add_all(map(_plain_squares, summands, axes, itertools.repeat(np.float64)))


def from_float64(squares: Array) -> Norm:
    root = jnp.sqrt(squares)
    scale = choose_scale(root * root, np.float32)
    return Norm((root * scale).astype(np.float32), scale.astype(np.float32))


@jax.enable_x64(True)  # It also serves symbolic shapes, for which `Kernel` does not turn this on.
def _in_float64(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    return from_float64(squares_in_float64(*summands, axes=axes))


def _checked(*summands: Summand, axes: tuple[Axes, ...], devices: int) -> Sequence[Array]:
    """Sums plainly, and takes the safe form only for the slices that left the range."""
    small = [xs[0] for xs in summands if cpu_costs.is_tiny(xs)]
    # One sum is quicker to compile, but on a mesh XLA would gather the leaves to join them.
    if len(small) > 2 and len(axes[0]) == summands[0][0].ndim and devices == 1:
        joined = jnp.concatenate([floats.widen(x).ravel() for x in small])
        summands = (*(xs for xs in summands if not cpu_costs.is_tiny(xs)), [joined])
        axes = tuple(tuple(range(xs[0].ndim)) for xs in summands)
    dtype = floats.wide_dtype(summands[0][0].dtype)
    total = _add_all(map(_plain_squares, summands, axes, itertools.repeat(dtype.type)))
    plain = Norm(jnp.sqrt(total), jnp.ones_like(total))
    if all(xs[0].dtype == np.float16 for xs in summands):  # Its squares always fit float32.
        return plain
    safe = _reference if dtype == np.float64 else _in_float64
    return retry_unless(in_range(total), plain, functools.partial(safe, axes=axes), *summands)


def _few_kernels(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    """The norm of whole arrays, in about one GPU kernel for each large one.

    A whole sum takes two or more kernels, but the sums of rows take one. These and the small arrays
    are joined and summed together. The barrier keeps XLA from splitting that sum up again.
    """
    small = [floats.widen(x).ravel() for (x,) in summands if x.size <= GPU_JOINED_VALUES]
    pieces = [x for (x,) in summands if x.size > GPU_JOINED_VALUES]
    if small:
        pieces.append(lax.optimization_barrier(jnp.concatenate(small)))

    def row_sums(x: Array) -> list[Array]:
        long = (i for i in range(x.ndim) if math.prod(x.shape[i:]) >= GPU_SHORTEST_ROW)
        row = tuple(range(max(long, default=0), x.ndim))
        return [part.ravel() for part in _sum_at_three_scales([x], row)]

    joined = [jnp.concatenate(parts) for parts in zip(*map(row_sums, pieces), strict=True)]
    return norm_from_three(*sums.sum_together(lax.optimization_barrier(joined), (0,)))


@jax.enable_x64(True)
def _value_in_float64(*summands: Summand, axes: tuple[Axes, ...]) -> Norm:
    root = jnp.sqrt(squares_in_float64(*summands, axes=axes)).astype(np.float32)
    return Norm(root, jnp.ones_like(root))


def norm_of_terms(terms: Sequence[Summand]) -> Norm:
    """The elementwise norm of a few arrays. It sums plainly to choose the scale, and then again."""
    scale = choose_scale(_add_all(map(squares_of, terms)))
    return Norm(jnp.sqrt(_add_all(squares_of(term, scale) for term in terms)), scale)


def _of_short_rows(xs: Summand, *, axes: tuple[Axes, ...]) -> Norm:
    norm = norm_of_terms(list(zip(*map(sums.columns_of, xs), strict=True)))
    return Norm(*(part[..., 0] for part in norm))


def _has_short_sums(first: Any, *others: Any, axes: Sequence[Axes]) -> bool:
    return not others and cpu_costs.has_short_sums(first, axes[0]) and floats.below_float64(*first)


def _fits_native(call: Call, first: Any, *_: Any, axes: Sequence[Axes]) -> bool:
    return cpu_costs.can_reduce_natively(call.operands, axes[0], paired=len(first) == 2)


def _native_pays(call: Call, *summands: Any, axes: Sequence[Axes]) -> bool:
    return not _has_short_sums(*summands, axes=axes) and cpu_costs.native_safe_sum_pays(call)


def _float64_pays(call: Call, *summands: Any, axes: Sequence[Axes]) -> bool:
    return _has_short_sums(*summands, axes=axes) or cpu_costs.prefers_float64(call)


def _is_whole_tree(call: Call, first: Any, *others: Any, axes: Sequence[Axes]) -> bool:
    return bool(others) and len(axes[0]) == first[0].ndim and is_static(*call.operands)


def _can_spell_out(call: Call, first: Any, *others: Any, axes: Sequence[Axes]) -> bool:
    return not others and all(sums.can_spell_out(x, axes[0]) for x in first)


def _layout(arrays: Any, *, axes: tuple[Axes, ...], **_: Any) -> partitioning.Layout:
    """Each device takes the norm of its own shards, and one sum of three numbers joins them."""
    root = arrays[-1]
    reduced: list[Any]
    if len(axes) == 1:
        labels, reduced = partitioning.by_axis(arrays, axes[0]).labels, [axes[0]]
    else:
        reduced = [tuple((i, axis) for axis in own) for i, own in enumerate(axes)]
        labels = [[*range(root.ndim), *own] for own in [*reduced, (), ()]]

    def on_shards(splits: partitioning.Splits, kernel: Any, *shards: Array) -> list[Array]:
        groups: dict[Names, list[int]] = {}
        for i, own in enumerate(reduced):
            groups.setdefault(partitioning.names_along(splits, own), []).append(i)
        if [*groups] == [()]:
            return kernel(*shards)
        summands = [shards] if len(axes) == 1 else [[x] for x in shards]
        parts = [
            _norm(*(summands[i] for i in group), axes=tuple(axes[i] for i in group))
            for group in groups.values()
        ]
        names = tuple(dict.fromkeys(itertools.chain(*groups)))

        def add(binned: list[Array]) -> Array:
            copies = (tuple(name for name in names if name not in own) for own in groups)
            return lax.psum(_add_all(map(meshes.on_first_shard, binned, copies)), names)

        return list(join(parts, add))

    return partitioning.Layout(labels, (), on_shards, saves_traffic=True, is_tree=len(axes) > 1)


def _define(in_float64: Form) -> Kernel:
    routes = [
        untransposed(lambda *summands, axes: _norm(*summands, axes=axes)),
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("float64", in_float64, Backend.CPU, is_below_float64, _float64_pays),
        Route("checked", _checked, Backend.CPU, has_static_shapes, takes=("devices",)),
        Route("few_kernels", _few_kernels, can=_is_whole_tree, should=on_one_accelerator),
        Route("short_rows", _of_short_rows, can=_can_spell_out, should=on_one_accelerator),
        Route("separate_sums", _in_separate_sums, should=_is_partitioned),
    ]
    return Kernel("norm", _reference, _types, _batch, _jvp, layout=_layout, routes=routes)


_norm: Kernel = _define(_in_float64)
# A variant for callers that need only the value. In float64 it skips the scale, so `root` overflows
# only when the norm does.
_for_its_value = _define(_value_in_float64)


class Shards(NamedTuple):
    """The mesh axes that a tree's leaves are shards along. With none, the leaves are whole."""

    axis_names: Names = ()

    @staticmethod
    def along(check: Checks, axis_name: Any) -> "Shards":
        """Checks an op's `axis_name`."""
        names = check.mesh_axes(axis_name)
        for name in (n for n in names if n not in meshes.varying_axes(lax.axis_index(n))):
            raise check.value_error(
                f"JAX does not track which leaves vary along `axis_name` {name!r}, so replicated "
                "ones cannot be counted once. Use jax.shard_map with check_vma=True; for a vmap "
                "axis, call this outside the vmap."
            )
        return Shards(names)

    def joint_norm(self, xs: Sequence[Array], leading: int = 0) -> Norm:
        if not self.axis_names:
            return joint_norm(xs, leading)
        groups: dict[object, list[Array]] = {}
        for x in xs:
            groups.setdefault(meshes.varying_axes(x), []).append(x)
        return join([joint_norm(group, leading) for group in groups.values()], self.add)

    def add(self, parts: list[Array]) -> Array:
        """Adds up `parts` across devices, in one collective."""
        first, *rest = map(self.once, parts)
        return lax.psum(sum(rest, first), self.axis_names)

    def once(self, part: Array) -> Array:
        """Zeroes all copies of a replicated `part` but one."""
        varying = meshes.varying_axes(part)
        return meshes.on_first_shard(
            part, tuple(name for name in self.axis_names if name not in varying)
        )
