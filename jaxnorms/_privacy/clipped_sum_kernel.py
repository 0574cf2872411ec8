"""The kernel that takes each example's norm, and sums the clipped examples."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.routes import Backend, Call, Form, Route, is_local
from jaxnorms._core.vmaps import BatchAxes, as_mapped
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import Shards, joint_norm


def sum_clipped(
    shards: Shards, xs: Sequence[Array], others: Sequence[Array], max_norm: Array, where: Array
) -> tuple[list[Array], Norm]:
    """Returns the wide sums of `xs`, and each example's norm over both `xs` and `others`."""
    if shards.axis_names:  # A collective comes between the norms and the sums.
        norm = shards.joint_norm([*xs, *others], leading=1)
        weights = clip_weights(norm, max_norm, where)
        return [_sum_weighted(x, *weights) for x in xs], norm
    return _sum_clipped(max_norm, where, list(xs), list(others), mapped=())


def clipped_examples(x: Array, counts: Array, a: Array, b: Array) -> Array:
    """Scales each example by its two factors. One that does not count is zero, even from NaN."""
    counts, a, b = (lax.expand_dims(v, range(1, x.ndim)) for v in (counts, a, b))
    return floats.times(jnp.where(counts, floats.widen(x), 0), a, b)


def clip_weights(norm: Norm, max_norm: Array, where: Array) -> tuple[Array, Array, Array]:
    """The arguments of `clipped_examples` that clip to `max_norm`."""
    counts = where & jnp.isfinite(norm.root)
    a, b = norm.clip_factors(max_norm, unless=~counts)
    return counts, a, b


def _sum_weighted(x: Array, *weights: Array) -> Array:
    return clipped_examples(x, *weights).sum(0)


def _clip_and_add(
    max_norm: Array, where: Array, xs: list[Array], others: list[Array], add: Form = _sum_weighted
) -> tuple[list[Array], Norm]:
    norm = joint_norm(xs + others, leading=1)
    weights = clip_weights(norm, max_norm, where)
    return [add(x, *weights) for x in xs], norm


def _clip_and_add_types(max_norm: Array, where: Array, xs: list[Array], others: list[Array]) -> Any:
    distinct = {jax.typeof(x): x for x in xs + others}
    sums, norm = _clip_and_add(max_norm, where, list(distinct.values()), [])
    by_type = dict(zip(distinct, sums, strict=True))
    return [by_type[jax.typeof(x)] for x in xs], norm


def _reference(*operands: Any, mapped: BatchAxes, form: Form = _clip_and_add) -> Any:
    if mapped:
        form = jax.vmap(form, jax.tree.unflatten(jax.tree.structure(operands), mapped))
    return form(*operands)


def _batch_shape(operands: Any, mapped: BatchAxes) -> tuple[int, ...]:
    return jax.tree.leaves(operands)[mapped.index(0)].shape[:1] if mapped else ()


def _native(*operands: Any, mapped: BatchAxes) -> Any:
    """The examples are cut into groups, and all groups but the first need scratch for their sum."""
    leaves, tree = jax.tree.flatten(operands)
    leaves = [x if dim == 0 else x[None] for x, dim in itertools.zip_longest(leaves, mapped)]
    max_norm, where, xs, others = jax.tree.unflatten(tree, leaves)
    batch = _batch_shape(operands, mapped)
    members, examples = math.prod(batch), where.shape[1]
    max_norm, where = (jnp.broadcast_to(v, (members, *v.shape[1:])) for v in (max_norm, where))

    values = sum(math.prod(x.shape[2:]) for x in xs)
    groups = min(examples // 16, examples * values * 4 // cpu_costs.ROW_BYTES)
    # Where cutting up the values gives more tasks, there is one group.
    most = 256 // max(1, members)
    groups = max(1, -(-examples // 1024), min(groups, most)) if groups >= values // 4096 else 1
    shapes = [(*batch, examples)] * 2 + [(members, groups - 1, values)]
    shapes += [batch + x.shape[2:] for x in xs]
    types = [jax.ShapeDtypeStruct(shape, max_norm.dtype) for shape in shapes]
    root, scale, _, *totals = calls.call("clipped_sum", types, max_norm, where, xs, others)
    return totals, Norm(root, scale)


@functools.partial(jax.jit, static_argnums=0)
def _sum_in_pieces(members: int, *arrays: Array) -> Array:
    """`_sum_weighted` in 16 steps. In one, XLA's CPU backend materialises the clipped batch."""
    examples = len(arrays[0])
    if members * arrays[0].nbytes <= cpu_costs.CACHED_BYTES or examples == 1:
        return _sum_weighted(*arrays)
    size = max(1, examples // 16)

    def add_piece(i: Array, total: Array) -> Array:
        return total + _sum_weighted(*(lax.dynamic_slice_in_dim(x, i * size, size) for x in arrays))

    rest = _sum_weighted(*(x[examples - examples % size :] for x in arrays))
    return lax.fori_loop(0, examples // size, add_piece, rest)


def _in_pieces(*operands: Any, mapped: BatchAxes) -> Any:
    add = functools.partial(_sum_in_pieces, math.prod(_batch_shape(operands, mapped)))
    return _reference(*operands, mapped=mapped, form=functools.partial(_clip_and_add, add=add))


def _fits_native(call: Call, max_norm: Any, where: Any, xs: Any, others: Any, **_: Any) -> bool:
    return cpu_costs.native_in_precision_of(max_norm, xs + others)


def _native_pays(call: Call, max_norm: Any, where: Any, xs: Any, others: Any, **_: Any) -> bool:
    return cpu_costs.is_worth_scaling(xs + others)


_sum_clipped = Kernel(
    "clipped_sum",
    _reference,
    types=functools.partial(_reference, form=_clip_and_add_types),
    batch=as_mapped,
    routes=[
        Route("native", _native, Backend.NATIVE, _fits_native, _native_pays),
        Route("in_pieces", _in_pieces, Backend.CPU, is_local),
    ],
)
