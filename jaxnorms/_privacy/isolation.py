"""Keeps one example's data out of the other examples' gradients, as the privacy bound needs.

Nothing is trusted for not being known as dangerous. The examples are batched only if every
operation on them is listed here, and otherwise run one at a time. Even then they could meet through
an effect that outlives an example, so that is an error. across_devices.py refuses collectives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxnorms._core import jaxprs, meshes
from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.jaxprs import (
    CALLS,
    CUSTOM_CALLS,
    ELEMENTWISE,
    bind,
    described,
    name_of,
    params_of,
)
from jaxnorms._core.kernel import KernelPrimitive
from jaxnorms._layers import batch_norm, picking, rule
from jaxnorms._layers.statistics import statistics

# Under `vmap`, each of these gives a member of the batch the same result whatever the others hold:
# bit for bit, except that a GPU's scatter adds in any order.
# tests/privacy/test_isolation.py checks every entry, and our own kernels.
KEEP_APART = ELEMENTWISE | CALLS | CUSTOM_CALLS | {
    # Each equation in the body of one of these is judged too.
    "cond", "reduce", "scan", "shard_map", "while",
    # Shapes and indices.
    "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad",
    "reshape", "rev", "scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul",
    "scatter-sub", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack",
    # Work along an example's own axes.
    "argmax", "argmin", "conv_general_dilated", "cumlogsumexp", "cummax", "cummin", "cumprod",
    "cumsum", "dot_general", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod",
    "reduce_sum", "reduce_window_max", "reduce_window_min", "reduce_window_sum",
    "Nonzero", "SearchSorted", "approx_top_k", "select_and_gather_add", "select_and_scatter_add",
    "sort", "top_k",
    # Random numbers, from the kind of key below.
    "random_bits", "random_clone", "random_fold_in", "random_gamma", "random_gamma_grad",
    "random_poisson", "random_seed", "random_split", "random_unwrap", "random_wrap",
    # Collectives, along the axes that across_devices.py allows.
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute", "psum",
    "psum_invariant", "reduce_scatter",
    # The tangent of one of our ops.
    "jaxnorms_tangent",
    # These have no results.
    "debug_callback", "debug_print",
}  # fmt: skip

# This is Threefry. With "rbg" keys, `vmap` draws every example's numbers from the first one's key.
_KEY_DTYPE = "key<fry>"

# These effects leave nothing behind that another example could read.
_HARMLESS_EFFECTS = {
    "DebugEffect",
    "ErrorEffect",
    "InternalMutableArrayEffect",
    "NamedAxisEffect",
    "OrderedDebugEffect",
    "ReadEffect",
}


class Use(NamedTuple):
    """An equation that depends on the arguments."""

    eqn: JaxprEqn
    operands: list[bool]  # Which of its operands do. None need to, in a branch that they choose.
    within: tuple[JaxprEqn, ...]  # The equations whose bodies it is in.


def dependent_uses(jaxpr: Any, arguments: Sequence[bool]) -> list[Use]:
    """Every equation, at any depth, that depends on the flagged `arguments`.

    Where it cannot tell, as for a primitive with a body that it does not know, it says that a
    value does depend on them.
    """
    uses: list[Use] = []
    _follow(jaxpr, arguments, (), uses.append)
    return uses


def _follow(
    jaxpr: Any,
    arguments: Sequence[bool],
    within: tuple[JaxprEqn, ...],
    report: Callable[[Use], None],
    controlled: bool = False,
) -> list[bool]:
    """Which results depend on the arguments. With `controlled`, whether the jaxpr runs does."""
    dependent = {var for var, flag in zip(jaxpr.invars, arguments, strict=True) if flag}
    flags = lambda atoms: [isinstance(x, Var) and x in dependent for x in atoms]
    for eqn in jaxpr.eqns:
        # Anything may have been written to a reference.
        dependent.update(x for x in eqn.invars if isinstance(x.aval, jax.ref.AbstractRef))
        operands = flags(eqn.invars)
        if controlled or any(operands):
            report(Use(eqn, operands, within))
            results = _results(Use(eqn, operands, within), report, controlled)
            dependent.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


def _results(use: Use, report: Callable[[Use], None], controlled: bool) -> list[bool]:
    eqn, operands = use.eqn, list(use.operands)
    name, bodies = name_of(eqn), list(jaxprs.inner_jaxprs(eqn))

    def follow(body: Any, arguments: Sequence[bool], chosen: bool = False) -> list[bool]:
        return _follow(body, arguments, (*use.within, eqn), report, controlled or chosen)

    def settle(body: Any, places: Sequence[int], carry: Sequence[int]) -> list[bool]:
        """Follows a loop's body until no more of its carry turns out to be dependent."""
        while True:
            results = follow(body, [operands[i] for i in places])
            more = [i for i, flag in zip(carry, results, strict=False) if flag and not operands[i]]
            if not more:
                return [operands[i] for i in carry] + results[len(carry) :]
            for i in more:
                operands[i] = True

    is_call = name in CALLS or name in CUSTOM_CALLS or name == "shard_map"
    if is_call and len(bodies) == 1 and len(bodies[0].invars) == len(operands):
        results = follow(bodies[0], operands)
        # `vmap` may batch a result of a custom derivative because its rules would.
        return [flag or name in CUSTOM_CALLS for flag in results]
    if name == "scan":
        return settle(bodies[0], range(len(operands)), jaxprs.split_scan(eqn)[1])
    if name == "cond":
        # Where the examples choose the branch, `vmap` batches every operand of them all.
        arguments = [flag or operands[0] for flag in operands[1:]]
        branches = [follow(branch, arguments, chosen=operands[0]) for branch in bodies]
        return [operands[0] or any(flags) for flags in zip(*branches, strict=True)]
    if name == "while":
        params = params_of(eqn)
        places = range(params["cond_nconsts"], len(operands))
        results = settle(params["body_jaxpr"], places, places[params["body_nconsts"] :])
        if not any(follow(params["cond_jaxpr"], operands[: places.start] + results)):
            return results
    for body in bodies:
        follow(body, [True] * len(body.invars), chosen=True)
    return [True] * len(eqn.outvars)


def is_listed(eqn: JaxprEqn) -> bool:
    return name_of(eqn) in KEEP_APART or isinstance(eqn.primitive, KernelPrimitive)


def why_not_batched(uses: Sequence[Use]) -> str | None:
    """Names the first operation on the examples that `vmap` is not known to keep them apart in."""
    for use in (use for use in uses if any(use.operands)):
        eqn = use.eqn
        if not is_listed(eqn):
            return described(eqn, use.within)
        for dtype in (getattr(x.aval, "dtype", bool) for x in (*eqn.invars, *eqn.outvars)):
            if jnp.issubdtype(dtype, jax.dtypes.extended) and str(dtype) != _KEY_DTYPE:
                return f"{described(eqn, use.within)}, on a {dtype}"
        # `convolve_apart` can be put in only where the gradient is evaluated step by step.
        for outer in use.within if _is_grouped_by_vmap(use) else ():
            if name_of(outer) not in CALLS | {"scan"}:
                return f"{described(eqn, use.within)}, inside `{name_of(outer)}`"
    return None


def refuse_effects(check: Checks, jaxpr: Any) -> None:
    for name in sorted({type(effect).__name__ for effect in jaxpr.effects} - _HARMLESS_EFFECTS):
        raise check.value_error(
            f"`fun` or its gradient has an effect that outlives an example ({name}), as a write to "
            "a Ref from outside or an io_callback has. One example could change another's "
            "gradient through it. Return such values with `has_aux`, and apply them after the call."
        )


def refuse_batch_norm(check: Checks, uses: Sequence[Use]) -> None:
    """The loss sees one example at a time, so a batch's statistics would silently be its own."""
    for use in filter(_finds_batch_statistics, uses):
        raise check.value_error(
            f"`fun` applies batch_norm to its example, at "
            f"{source_info_util.summarize(use.eqn.source_info)}. Statistics of the batch would let "
            "each example change the others' gradients. Use group_norm or layer_norm, or running "
            "statistics that were not learned from private data."
        )


def _finds_batch_statistics(use: Use) -> bool:
    """A layer with a mask has the same kernels, but not the scope."""
    scopes = "/".join(str(eqn.source_info.name_stack) for eqn in (use.eqn, *use.within))
    kernels = statistics, picking.kernel, rule.held
    return batch_norm.SCOPE in scopes and any(kernel.made(use.eqn) for kernel in kernels)


def _is_grouped_by_vmap(use: Use) -> bool:
    """`vmap` makes the examples the groups of a convolution of two of their values.

    XLA may keep groups apart only by multiplying with zeros, which lets a NaN through.
    """
    return name_of(use.eqn) == "conv_general_dilated" and all(use.operands)


def grouped_by_vmap(uses: Sequence[Use]) -> frozenset[int]:
    """The ids of those convolutions, and of the equations around them."""
    grouped = filter(_is_grouped_by_vmap, uses)
    return frozenset(id(eqn) for use in grouped for eqn in (use.eqn, *use.within))


def convolve_apart(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Convolves finite numbers alone, and gives NaN for an example that had any other."""
    if not is_inexact(jnp.result_type(operands[0])):
        return bind(eqn, operands)
    # With one flag for each operand, a GPU holds no more copies than the plain convolution does.
    # JAX adds the two parts of a complex number before it multiplies.
    added = lambda x: abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else x
    finite = [jnp.isfinite(added(x)).all() for x in operands]
    cleaned = [jnp.where(flag, x, 0) for flag, x in zip(finite, operands, strict=True)]
    # On an Explicit mesh, JAX refuses to guess the sharding of the examples as groups.
    out: Any = eqn.outvars[0].aval
    like = meshes.typed_like(jnp.zeros(out.shape, out.dtype), out)
    unplaced = eqn.replace(params=eqn.params | {"out_sharding": None})
    result = meshes.auto_sharded(lambda *xs: bind(unplaced, xs)[0], like)(*cleaned)
    # A NaN that is made only where it is needed does not set off `jax_debug_nans`.
    return [result + 0 / (finite[0] & finite[1]).astype(result.dtype)]
