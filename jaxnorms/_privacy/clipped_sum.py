"""Per-example clipping, as in DP-SGD."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._clipping.rescale_kernels import valid_bound
from jaxnorms._clipping.tree_clips import clip_backward
from jaxnorms._core import cpu_costs, floats, meshes
from jaxnorms._core.axes import is_static
from jaxnorms._core.checks import Checks, is_inexact, is_numeric_array
from jaxnorms._core.kernel import Call, Form, Kernel
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._privacy.few_at_a_time import mapped_in_steps
from jaxnorms._reductions.norm_kernel import Shards, joint_norm
from jaxnorms._rows.selected_rows import SelectedRows, assemble, is_sparse, validity
from jaxnorms._rows.trees import Counted, check_tree, for_each_part, is_bcoo, is_prefix, is_whole

Tree = TypeVar("Tree")
Results = tuple[list[Array], list[Array], Array]


def clipped_sum(
    tree: Tree,
    max_norm: Any,
    *,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Tree, Any]:
    """Computes `sum(example * min(1, max_norm / global_norm(example)))` over the examples.

    No example adds more than `max_norm`: one that is masked out or not finite adds nothing. For
    differential privacy, add noise before casting the sums to a narrower dtype, and do not release
    the norms.

    Inside `jax.shard_map`, JAX sums the gradient of a replicated parameter over the devices, and so
    **adds up different examples before this function can clip them**. Take per-example gradients of
    `jax.lax.pcast(params, axis_name, to="varying")`, or use `clipped_grad`, which does that.

    Args:
        tree: A pytree whose float and complex leaves have a leading example axis. A `SelectedRows`
            must have come out of `jax.vmap`. An integer or boolean array with that leading axis is
            promoted to float. Other leaves pass through.
        max_norm: As for `clip_by_global_norm`.
        where: One boolean an example. False leaves the example out.
        dtype: The dtype of the sums. By default float32, or wider for a wider leaf.
        axis_name: As for `global_norm`: the mesh axes that each example is split along.

    Returns:
        The summed tree, and every example's norm before clipping. A sparse leaf comes back as one
        merged `SelectedRows`.

    Examples:
        >>> jaxnorms.clipped_sum(jnp.array([[6.0, 8.0], [1.0, 0.0], [jnp.nan, 9.0]]), 5.0)
        (Array([4., 4.], dtype=float32), Array([10.,  1., nan], dtype=float32))
    """
    check = Checks("clipped_sum")
    mask = None if where is None else check.mask("where", where)
    tree = _as_floats(check, tree, mask)
    check_tree(check, tree)
    mask = _check_examples(check, Counted(check, tree, merge=False, numbers=False), mask)
    part_sum = functools.partial(_sum_of_part, check, Shards.along(check, axis_name), mask, dtype)
    if is_prefix(tree, max_norm):
        return for_each_part(check, part_sum, tree, max_norm)
    return part_sum(tree, max_norm)


def _sum_of_part(
    check: Checks, shards: Shards, mask: Array, dtype: Any, tree: Any, max_norm: Any
) -> Any:
    counted = Counted(check, tree, numbers=False)
    bound = check.threshold("max_norm", max_norm, counted.dtype)
    dtypes = [_sum_dtype(check, x, dtype) for x in counted.arrays]
    if not counted.arrays:
        return tree, jnp.zeros(mask.shape, counted.dtype)

    dense = [x for x in counted.leaves if not is_sparse(x)]
    sparse = [x.values for x in counted.leaves if is_sparse(x)]
    sums, clipped, norms = call(
        _clipped_sum, shards, dense, sparse, bound, mask, except_along=shards.axis_names
    )
    if (valid := validity(*filter(is_sparse, counted.leaves))) is not None:
        # Changed ids make every example NaN, which would otherwise pass for a sum of zeros.
        sums, clipped = jax.tree.map(lambda x: floats.nan_unless(valid, x), (sums, clipped))
    next_sum, next_clipped = iter(sums).__next__, iter(clipped).__next__
    leaves = [_added_up(x, next_clipped()) if is_sparse(x) else next_sum() for x in counted.leaves]
    return counted.with_leaves([x.astype(d) for x, d in zip(leaves, dtypes, strict=True)]), norms


def _added_up(examples: SelectedRows, values: Array) -> SelectedRows:
    """The sum over the leading axis of a batch, with these values for its own."""
    rows, values = (lax.collapse(x, 0, 2) for x in (examples.rows, values))
    return assemble(rows, values, examples.height, validity(examples), merged=False).merge()


def _as_floats(check: Checks, tree: Any, mask: Array | None) -> Any:
    """Promotes the integer leaves that hold examples, which must not pass through unclipped."""
    tree = jax.tree.map(lambda x: x.todense() if is_bcoo(x) else x, tree, is_leaf=is_whole)
    leaves = [x for x in jax.tree.leaves(tree, is_sparse) if is_sparse(x) or is_numeric_array(x)]
    known = [x for x in leaves if is_inexact(x.dtype)] or ([] if mask is None else [mask])
    lengths = {x.shape[0] for x in known or leaves if x.shape}

    def promote(x: Any) -> Any:
        holds_examples = is_numeric_array(x) and x.ndim and x.shape[0] in lengths
        return check.floats("tree", x) if holds_examples else x

    return jax.tree.map(promote, tree, is_leaf=is_sparse)


def _check_examples(check: Checks, counted: Counted, mask: Array | None) -> Array:
    """Checks that all leaves agree on the number of examples, and returns the mask."""
    for i, (leaf, x) in enumerate(zip(counted.leaves, counted.arrays, strict=True)):
        if (leaf.rows.ndim != 2) if is_sparse(leaf) else (x.ndim == 0):
            raise check.value_error(
                f"{counted.name(i)} of shape {leaf.shape} needs one example axis. Pass per-example "
                "gradients, as jax.vmap over the examples returns them."
            )
        if x.shape[0] != counted.arrays[0].shape[0]:
            raise check.value_error(
                f"{counted.name(i)} has {x.shape[0]} examples, but {counted.name(0)} has "
                f"{counted.arrays[0].shape[0]}. Give every leaf the same leading axis."
            )
    shape = counted.arrays[0].shape[:1] if counted.arrays else None
    if mask is None:
        return jnp.ones(shape or 0, bool)
    check_mask(check, mask, shape or mask.shape)
    for i, x in enumerate(counted.arrays):
        if axes := sorted(meshes.varying_axes(mask) - meshes.varying_axes(x), key=str):
            raise check.value_error(
                f"`where` varies along the shard_map axis {axes[0]!r} and {counted.name(i)} does "
                "not, so JAX has already summed the examples of different devices. Use "
                "clipped_grad, or take the gradients of "
                f"jax.lax.pcast(params, {axes[0]!r}, to='varying')."
            )
    return mask


def check_mask(check: Checks, mask: Array, shape: tuple[int, ...]) -> None:
    if mask.shape != shape:
        raise check.value_error(
            f"`where` has shape {mask.shape}. Pass one boolean an example, of shape {shape}."
        )


def _sum_dtype(check: Checks, x: Array, dtype: DTypeLike | None) -> np.dtype:
    if floats.is_complex(x.dtype):
        return check.dtype(dtype, x.dtype, allowed=jnp.complexfloating)
    return check.dtype(dtype, floats.wide_dtype(x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clipped_sum(
    shards: Shards, dense: list[Array], sparse: list[Array], max_norm: Array, mask: Array
) -> Results:
    """Returns the sums of `dense`, the clipped examples of `sparse`, and the norms."""
    return _forward(shards, dense, sparse, max_norm, mask)[0]


def _forward(
    shards: Shards, dense: list[Array], sparse: list[Array], max_norm: Array, mask: Array
) -> tuple[Results, Any]:
    # The bound holds only if the norms are those of the very numbers that are summed.
    bound, (dense, sparse) = valid_bound(max_norm), stored((dense, sparse))
    sums, norm = sum_clipped(shards, dense, sparse, bound, mask)
    weights = clip_weights(norm, bound, mask)
    clipped = [clipped_examples(x, *weights) for x in sparse]
    return (sums, clipped, norm.value()), (dense, sparse, bound, norm, weights[0])


def _backward(
    shards: Shards, saved: Any, cotangents: Results
) -> tuple[list[Array], list[Array], Array, None]:
    (dense, sparse, bound, norm, counts), (dsums, dclipped, dnorms) = saved, cotangents
    xs = dense + sparse
    douts = [jnp.zeros_like(x, g.dtype) + g[None] for x, g in zip(dense, dsums, strict=True)]
    example = functools.partial(_example_backward, shards, bound)
    dxs, dbound = jax.vmap(example)(xs, norm, counts, douts + dclipped, dnorms)
    dxs = list(map(cotangent, dxs, xs))
    return dxs[: len(dense)], dxs[len(dense) :], dbound.sum(), None


def _example_backward(
    shards: Shards,
    bound: Array,
    xs: list[Array],
    norm: Norm,
    counts: Array,
    douts: list[Array],
    dnorm: Array,
) -> tuple[list[Array], Array]:
    """The backward rule of a clip. An example that is not finite is taken to be zero."""
    finite = jnp.isfinite(norm.root)
    # This does not wait for the norm, so a GPU can read `x` once for that and for `along`.
    xs = [floats.finite_part(floats.widen(x)) for x in xs]
    norm = Norm(jnp.where(finite, norm.root, 0), norm.scale)
    return clip_backward(shards, (xs, bound, norm), (douts, dnorm), counts)


defvjp(_clipped_sum, _forward, _backward)


def sum_clipped(
    shards: Shards, xs: Sequence[Array], others: Sequence[Array], max_norm: Array, where: Array
) -> tuple[list[Array], Norm]:
    """Returns the wide sums of `xs`, and each example's norm over both `xs` and `others`."""
    if shards.axis_names:  # A collective comes between the norms and the sums.
        norm = shards.joint_norm([*xs, *others], leading=1)
        weights = clip_weights(norm, max_norm, where)
        return [_sum_weighted(x, *weights) for x in xs], norm
    return _sum_clipped(max_norm, where, list(xs), list(others), alone=False)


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


def _reference(
    max_norm: Array,
    where: Array,
    xs: list[Array],
    others: list[Array],
    *,
    alone: bool,
    add: Form = _sum_weighted,
) -> tuple[list[Array], Norm]:
    norm = joint_norm(xs + others, leading=1)
    weights = clip_weights(norm, max_norm, where)
    return [add(x, *weights) for x in xs], norm


def _types(
    max_norm: Array, where: Array, xs: list[Array], others: list[Array], *, alone: bool
) -> Any:
    distinct = {jax.typeof(x): x for x in xs + others}
    sums, norm = _reference(max_norm, where, list(distinct.values()), [], alone=alone)
    by_type = dict(zip(distinct, sums, strict=True))
    return [by_type[jax.typeof(x)] for x in xs], norm


def _batch(bind: Bind, args: Any, dims: BatchAxes, *, alone: bool, **_: Any) -> Any:
    """A CPU takes each large member `alone`, or XLA would write out a clipped copy of them all."""
    pairs = zip(args, dims, strict=True)
    values = sum(x.size // (1 if dim is None else x.shape[dim] or 1) for x, dim in pairs)
    if alone or not is_static(*args) or values < cpu_costs.CALL_OPERATIONS:
        return None
    one_by_one = functools.partial(
        mapped_in_steps, fun=functools.partial(bind, alone=True), size=1, mapped=()
    )
    return jax.vmap(one_by_one, tuple(dims))(*args), 0


def _cpu_route(call: Call, max_norm: Any, where: Any, xs: Any, others: Any, *, alone: bool) -> str:
    fits = call.native and cpu_costs.native_in_precision_of(max_norm, xs + others)
    if fits and not cpu_costs.is_tiny(xs + others):
        return "native"
    return "in_pieces" if call.local else "reference"


_sum_clipped = Kernel("clipped_sum", _reference, _types, _batch, cpu=_cpu_route)


@_sum_clipped.route("native")
def _native(
    max_norm: Array, where: Array, xs: list[Array], others: list[Array], *, alone: bool
) -> Any:
    """The examples are cut into groups, and all groups but the first need scratch for their sum."""
    examples, values = where.size, sum(math.prod(x.shape[1:]) for x in xs)
    groups = min(examples // 16, examples * values * 4 // cpu_costs.ROW_BYTES)
    # Where cutting up the values gives more tasks, there is one group.
    groups = max(1, -(-examples // 1024), min(groups, 256)) if groups >= values // 4096 else 1
    shapes = [where.shape, where.shape, (groups - 1, values), *(x.shape[1:] for x in xs)]
    types = [jax.ShapeDtypeStruct(shape, max_norm.dtype) for shape in shapes]
    root, scale, _, *totals = calls.call("clipped_sum", types, max_norm, where, xs, others)
    return totals, Norm(root, scale)


@jax.jit
def _sum_in_pieces(*arrays: Array) -> Array:
    """As `_sum_weighted`, for which XLA's CPU backend writes out a clipped copy of the batch."""
    examples = len(arrays[0])
    if arrays[0].nbytes <= cpu_costs.CACHED_BYTES or examples == 1:
        return _sum_weighted(*arrays)
    size = max(1, examples // 16)

    def add_piece(i: Array, total: Array) -> Array:
        return total + _sum_weighted(*(lax.dynamic_slice_in_dim(x, i * size, size) for x in arrays))

    rest = _sum_weighted(*(x[examples - examples % size :] for x in arrays))
    return lax.fori_loop(0, examples // size, add_piece, rest)


_sum_clipped.route("in_pieces")(functools.partial(_reference, add=_sum_in_pieces))
