"""Keeps examples apart across devices, and across the members of a `vmap` around a private call.

Running one example at a time does nothing for those, so whatever could reach them is an error.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.jaxprs import described, name_of
from jaxnorms._core.kernel import Kernel, KernelPrimitive, jitted
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._privacy.isolation import Use, dependent_uses, is_listed

# These are not batched, but they are JAX's own, and work on one device and one member of a `vmap`.
_STAY_PUT = frozenset({
    # Transforms and linear algebra.
    "cholesky", "cholesky_update", "custom_linear_solve", "eig", "eigh", "fft", "geqp3", "geqrf",
    "hessenberg", "householder_product", "lu", "lu_pivots_to_permutation", "ormqr", "qr",
    "ragged_dot_general", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
    # Special functions, bits and windows.
    "clz", "igamma", "igamma_grad_a", "igammac", "population_count", "reduce_window", "reduce_xor",
    "regularized_incomplete_beta", "select_and_scatter", "zeta",
    # References, and checks.
    "addupdate", "check", "freeze", "get", "new_ref", "swap",
    # cuDNN's attention.
    "dot_product_attention_bwd_wrapper", "dot_product_attention_fwd_wrapper",
})  # fmt: skip
# These stay on one device, but a user's code says what they do under `vmap`.
_OWN_VMAP_RULES = frozenset({"custom_vmap_call", "pure_callback"})
# These name a mesh axis, and move no data along it.
_LOCAL = ("axis_index", "pvary", "reduced_vary_cast", "vary_unreduced_cast")


def refuse_unnamed_shards(check: Checks, params: Any, named: Collection[Hashable]) -> None:
    """`named` has the examples' mesh axes, and those of `axis_name`."""
    for axis in meshes.varying_axes(params).difference(named):
        raise check.value_error(
            f"the parameters vary along the mesh axis {axis!r}, and the examples do not. Each "
            "device would clip its own shard of an example's gradient to the whole bound. Name "
            "that axis in `axis_name`."
        )


def kept_apart(
    check: Checks, example: list[Array], uses: Sequence[Use], allowed: Collection[Hashable]
) -> list[Array]:
    """`example`, unless the `uses` of it could send it along any but the `allowed` axes.

    A `vmap` may come later, around a jitted call, so the result holds what it needs to refuse one.
    """
    inner_axes = set()
    for use in uses:
        for axis, operation in _collectives(use):
            # An axis of a `shard_map` inside the loss splits one example.
            if axis in _inner_axes(use.within):
                inner_axes.add(axis)
            elif axis not in allowed:
                raise _collective_error(check, use.eqn, axis, operation)
    unlisted = [use for use in uses if any(use.operands) and _may_move_data(use.eqn)]
    for use in (use for use in unlisted if name_of(use.eqn) not in _OWN_VMAP_RULES):
        for axis in _splitting_axes(example, allowed):
            raise check.value_error(
                f"`fun` or its gradient applies {described(use.eqn, use.within)} to examples that "
                f"the mesh axis {axis!r} splits. That operation is not known to stay on its "
                "device. Write it with JAX's own operations, or call this outside jax.shard_map."
            )
    if not (inner_axes or unlisted):
        return example
    operation = described(unlisted[0].eqn, unlisted[0].within) if unlisted else ""
    return _guarded(example, op=check.op, axes=frozenset(inner_axes), operation=operation)


def _may_move_data(eqn: JaxprEqn) -> bool:
    is_sequential = str(eqn.params.get("vmap_method")).startswith("sequential")
    is_safe_callback = name_of(eqn) == "pure_callback" and is_sequential
    return not (is_listed(eqn) or name_of(eqn) in _STAY_PUT or is_safe_callback)


def _splitting_axes(example: list[Array], allowed: Collection[Hashable]) -> Iterator[Hashable]:
    """The axes of a `shard_map` or `pmap` around the call along which the examples may differ."""
    mesh = jax.sharding.get_abstract_mesh()
    for axis in (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1):
        is_tracked = axis in meshes.varying_axes(lax.axis_index(axis))
        if axis not in allowed and (axis in meshes.varying_axes(example) or not is_tracked):
            yield axis


def _collective_error(check: Checks, eqn: JaxprEqn, axis: Hashable, operation: str) -> ValueError:
    return check.value_error(
        f"`fun` or its gradient gathers or sums along the mesh axis {axis!r}, by "
        f"`{operation}` at {source_info_util.summarize(eqn.source_info)}, a value that "
        "depends on the examples. No example's gradient would be its own. Gather the "
        "parameters before the call, and apply collectives to its results after it. If "
        "all devices along that axis work on the same examples, each with a shard of the "
        "parameters, name it in `axis_name`, in a jax.shard_map with check_vma=True."
    )


def _inner_axes(within: Sequence[JaxprEqn]) -> dict[Hashable, int]:
    return {
        axis: eqn.params["mesh"].shape[axis]
        for eqn in within
        for axis in eqn.params.get("newly_manual_axes", ())
    }


def _collectives(use: Use) -> Iterator[tuple[Hashable, str]]:
    """Each named axis that an equation sends data along, with the operation that does so."""
    eqn = use.eqn
    if (meaning := _meaning(eqn)) is not None:
        types = [x.aval for x in eqn.invars]
        with eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(meaning, axis_env=[*_inner_axes(use.within).items()])(*types)
        # With no flagged operand, the examples choose whether all of it runs.
        flags = use.operands if any(use.operands) else [True] * len(types)
        for inner in dependent_uses(jaxpr, flags):
            yield from _collectives(inner._replace(within=use.within + inner.within))
    elif not name_of(eqn).startswith(_LOCAL):
        for axis in jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")]):
            if not hasattr(axis, "__index__"):  # An int is an axis of an array.
                yield axis, name_of(eqn).removesuffix("_invariant")


def _meaning(eqn: JaxprEqn) -> Any:
    """What a primitive of ours computes, if the equation does not hold that as a jaxpr."""
    if isinstance(eqn.primitive, KernelPrimitive):
        return jitted(eqn.primitive.kernel.meaning, **eqn.params)
    return eqn.params["of"].evaluate if name_of(eqn) == "jaxnorms_tangent" else None


def _refuse_vmap(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, vmap: Any, op: str, **found: Any
) -> Any:
    if found["operation"]:
        raise Checks(op).value_error(
            f"`fun` or its gradient applies {found['operation']} to examples that a `vmap` around "
            "this call batches. That operation is not known to keep the members apart. Use "
            "jax.lax.map in place of that `vmap`."
        )
    for axis in found["axes"] & {*jax.tree.leaves([vmap.spmd_name, vmap.explicit_mesh_axis])}:
        raise Checks(op).value_error(
            f"a jax.shard_map in `fun` gathers or sums along the mesh axis {axis!r}, which also "
            "splits the examples. No example's gradient would be its own. Split the examples "
            "along another axis."
        )
    return bind(*args), dims


_guarded: Kernel = Kernel("kept_apart", lambda example, **_: example, batch=_refuse_vmap)
