"""What is here only for a JAX before the newest. Each piece names the version that frees it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxnorms._core.derivatives import jvp_of_moving

# Until 0.11.2, the CPU backend removes an `optimization_barrier` and then fuses across it.
FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 11, 2)

# Until 0.12, the CPU backend converts a whole 16-bit table to float32 and back to scatter into it.
WIDENS_TO_SCATTER = jax.__version_info__ < (0, 12)

# Until 0.11.2, a `scan` that is differentiated drops the rules of the `custom_jvp`s in its body. So
# a rule's own results must not rely on a `custom_jvp` for their next derivative.
DROPS_RULES_IN_SCANS = jax.__version_info__ < (0, 11, 2)

# This caches a trace, and leaves no call in the jaxpr to hide what produced a kernel's operands.
# Until 0.11, that is spelled `inline=True`.
inline_jit = functools.partial(
    jax.jit, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
)


def split_by_counts(params: dict[str, Any], operands: list[int]) -> Sequence[list[int]]:
    """Until 0.11, a scan says by these counts which operands are its constants and its carry."""
    first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
    return operands[:first], operands[first:last], operands[last:]


def sum_axis_by_axis(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """`x.sum(axes)`. Until 0.12, that has a data race on a CPU over several broadcast axes."""
    if len(axes) == 1:
        return x.sum(axes, x.dtype, keepdims=keepdims)
    # The longest axis goes first, so that what is left is small.
    length = lambda axis: (x.shape[axis] if isinstance(x.size, int) else 0, axis)
    for axis in sorted(axes, key=length, reverse=True):
        x = x.sum(axis, x.dtype, keepdims=True)
    return x if keepdims else lax.squeeze(x, axes)


def all_gather_invariant(x: Array, names: tuple[Hashable, ...]) -> Array:
    """Until 0.12, an `all_gather` whose result does not vary fails for the axis of a `vmap`."""
    own = lax.iota(np.int32, lax.axis_size(names)) == lax.axis_index(names)
    slots = jnp.where(lax.expand_dims(own, range(1, x.ndim + 1)), x[None], jnp.zeros((), x.dtype))
    return lax.psum(slots, names).astype(x.dtype)


def after_a_step(x: Array) -> Array:
    """Multiplies by 1. Until 0.12, XLA otherwise treats a gradient's last sum as `unreduced`."""
    return x * 1 if jnp.issubdtype(x.dtype, jnp.inexact) else x


def tied_to_step(table: Array, ids: Array) -> tuple[Array, Array]:
    """For a gather in a loop, for which until 0.11.2 a CPU would widen a whole bfloat16 table.

    Beside a step's own ids, XLA cannot see that the table is the same at every step.
    """
    would_widen = jax.__version_info__ < (0, 11, 2) and table.dtype == jnp.bfloat16
    return lax.optimization_barrier((table, ids)) if would_widen else (table, ids)


def shard_map(
    fun: Callable[..., Any], mesh: AbstractMesh, in_specs: Sequence[PartitionSpec], out_specs: Any
) -> Callable[..., Any]:
    """`jax.shard_map`. Until 0.12 an empty operand crashes that, so each device makes its own."""

    def empty_shard(x: Array, spec: PartitionSpec) -> Array:
        zeros = jnp.zeros(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype)
        return lax.pcast(zeros, tuple(jax.tree.leaves(tuple(spec))), to="varying")

    def mapped(*arrays: Array) -> Any:
        def local(*shards: Array | None) -> Any:
            operands = zip(shards, arrays, in_specs, strict=True)
            return fun(*(empty_shard(x, spec) if s is None else s for s, x, spec in operands))

        given = (None if 0 in x.shape else x for x in arrays)
        return jax.shard_map(local, mesh=mesh, in_specs=(*in_specs,), out_specs=out_specs)(*given)

    return mapped


def unfused(tree: Any, length: Any = 0) -> Any:
    """Keeps XLA from computing small arrays again for each element of a loop that reads them.

    It would, wherever its threads do not divide that loop evenly. Until 0.11.2 only a division
    stops that, which pays for a loop of great `length`. XLA cannot see that this one is by 1.
    """
    if FUSES_ACROSS_BARRIERS and isinstance(length, int) and length >= 1 << 15:
        one = lax.optimization_barrier(np.float32(1))
        divided = lambda x: lax.div(x, one.astype(x.dtype))
        tree = jax.tree.map(lambda x: divided(x) if x.dtype.kind == "f" else x, tree)
    return _barrier(tree)


@jax.custom_jvp
def _barrier(tree: Any) -> Any:
    """Until 0.12.2, JAX cannot transpose a barrier, so the tangents go round this one."""
    return lax.optimization_barrier(tree)


_barrier.defjvp(lambda trees, tangents: (*trees, *tangents))


def with_derivative_of(fun: Callable[..., Any], results: Any, args: Sequence[Any]) -> Any:
    """`results`, which are `fun(*args)`, for a `custom_jvp` whose rule may be dropped."""
    if not DROPS_RULES_IN_SCANS:
        return results
    (results, result_tree), (leaves, tree) = jax.tree.flatten(results), jax.tree.flatten(args)
    on_leaves = lambda *xs: jax.tree.leaves(fun(*jax.tree.unflatten(tree, xs)))
    found = _results.bind(*results, *leaves, fun=on_leaves, count=len(results))
    return jax.tree.unflatten(result_tree, found)


def _differentiate_results(primals: Any, tangents: Any, *, fun: Any, count: int) -> Any:
    return jvp_of_moving(fun, primals[count:], tangents[count:])


def _batch_results(axis: Any, operands: Any, dims: Any, *, fun: Any, count: int) -> Any:
    if any(dim is not None for dim in dims[count:]):
        names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        fun = jax.vmap(fun, tuple(dims[count:]), list(dims[:count]), **names)
    return _results.bind(*operands, fun=fun, count=count), dims[:count]


_results = Primitive("jaxnorms_results")
_results.multiple_results = True
_results.def_impl(lambda *operands, fun, count: list(operands[:count]))
_results.def_abstract_eval(lambda *types, fun, count: types[:count])
mlir.register_lowering(_results, lambda ctx, *values, fun, count: values[:count], cacheable=False)
ad.primitive_jvps[_results] = _differentiate_results
batching.fancy_primitive_batchers[_results] = _batch_results
