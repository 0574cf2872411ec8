"""Per-example clipping, as in DP-SGD."""

import functools
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._clipping.rescale_kernels import valid_bound
from jaxnorms._clipping.tree_clips import clip_backward, clip_tangents
from jaxnorms._core import floats, meshes
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks, is_inexact, is_numeric_array
from jaxnorms._core.norm import Norm
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._privacy.clipped_sum_kernel import clip_weights, clipped_examples, sum_clipped
from jaxnorms._reductions.norm_kernel import Shards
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
    # Every example has the cotangent of the sum, which is not copied for each.
    example = functools.partial(_example_backward, shards, bound, dsums)
    dxs, dbound = jax.vmap(example)(*meshes.leading_alike((xs, norm, counts, dclipped, dnorms)))
    dxs = list(map(cotangent, dxs, xs))
    return dxs[: len(dense)], dxs[len(dense) :], dbound.sum(), None


def _example_backward(
    shards: Shards,
    bound: Array,
    dsums: list[Array],
    xs: list[Array],
    norm: Norm,
    counts: Array,
    dclipped: list[Array],
    dnorm: Array,
) -> tuple[list[Array], Array]:
    """The backward rule of a clip. An example that is not finite is taken to be zero."""
    finite = jnp.isfinite(norm.root)
    # This does not wait for the norm, so a GPU can read `x` once for that and for `along`.
    xs = [floats.finite_part(floats.widen(x)) for x in xs]
    norm = Norm(jnp.where(finite, norm.root, 0), norm.scale)
    return clip_backward(shards, (xs, bound, norm), (dsums + dclipped, dnorm), counts)


def _tangents(shards: Shards, saved: Any, ddense: Any, dsparse: Any) -> Results:
    dense, sparse, bound, norm, counts = saved
    dxs = [
        dx
        for xs, moved in ((dense, ddense), (sparse, dsparse))
        for dx in moved or map(jnp.zeros_like, xs)
    ]

    def example(xs: list[Array], dxs: list[Array], norm: Norm, counts: Array) -> Any:
        parts, dnorm = clip_tangents(shards, (xs, bound, norm), dxs)
        return [jnp.where(counts, part, 0) for part in parts], jnp.where(
            jnp.isfinite(norm.root), dnorm, 0
        )

    parts, dnorms = jax.vmap(example)(*meshes.leading_alike((dense + sparse, dxs, norm, counts)))
    return [part.sum(0) for part in parts[: len(dense)]], parts[len(dense) :], dnorms


defvjp(_clipped_sum, _forward, _backward, Shortcut((0, 1), _tangents))
