"""Keeps one example's data out of the other examples' gradients, as the privacy bound needs.

There are two ways for it to get in. A collective passes it to another device. And `vmap` makes the
examples the groups of a convolution, which XLA may keep apart only by multiplying with zeros.
"""

from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.jaxprs import name_of
from jaxnorms._core.walker import bind
from jaxnorms._layers import statistics_kernel
from jaxnorms._private.dependence import Use

# These name a mesh axis, and move no data along it.
_LOCAL = (
    "axis_index",
    "pvary",
    "reduced_vary_cast",
    "vary_unreduced_cast",
)


def refuse_collectives(check: Checks, uses: Sequence[Use], allowed: Collection[Hashable]) -> None:
    """Refuses to send a value that depends on the examples along any but the `allowed` axes."""
    for eqn, _, within in uses:
        # An axis of a `shard_map` inside the loss splits one example, and never the batch.
        own = {axis for outer in within for axis in outer.params.get("newly_manual_axes", ())}
        for axis in (axis for axis in _named_axes(eqn) if axis not in allowed and axis not in own):
            operation = name_of(eqn).removesuffix("_invariant")
            raise check.value_error(
                f"`fun` or its gradient gathers or sums along the mesh axis {axis!r}, by "
                f"`{operation}` at {source_info_util.summarize(eqn.source_info)}, a value that "
                "depends on the examples. No example's gradient would be its own. Gather the "
                "parameters before the call, and apply collectives to its results after it. If "
                "all devices along that axis work on the same examples, each with a shard of the "
                "parameters, name it in `axis_name`, in a jax.shard_map with check_vma=True."
            )


def refuse_batch_norm(check: Checks, uses: Sequence[Use]) -> None:
    """The loss sees one example at a time, so a batch's statistics would silently be its own."""
    # The other layers reach this kernel only when they are lowered.
    for use in (use for use in uses if statistics_kernel.kernel.made(use.eqn)):
        raise check.value_error(
            f"`fun` applies batch_norm to its example, at "
            f"{source_info_util.summarize(use.eqn.source_info)}. Statistics of the batch would let "
            "each example change the others' gradients. Use group_norm or layer_norm, or running "
            "statistics that were not learned from private data."
        )


def _named_axes(eqn: JaxprEqn) -> list[Hashable]:
    """The axes of a collective. An int stands for an axis of an array, as in any reduction."""
    if name_of(eqn).startswith(_LOCAL):
        return []
    given = jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")])
    return [axis for axis in given if not hasattr(axis, "__index__")]


def grouped_by_vmap(uses: Sequence[Use]) -> frozenset[int]:
    """The ids of the convolutions of two values of an example, and of the equations around them."""
    found = (use for use in uses if name_of(use.eqn) == "conv_general_dilated")
    return frozenset(id(e) for use in found if all(use.operands) for e in (use.eqn, *use.within))


def convolve_apart(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Convolves finite numbers alone, and gives NaN for an example that had any other."""
    if not is_inexact(jnp.result_type(operands[0])):
        return bind(eqn, operands)
    finite = [jnp.isfinite(x) for x in operands]
    cleaned = [jnp.where(flags, x, 0) for flags, x in zip(finite, operands, strict=True)]
    (result,) = bind(eqn, cleaned)
    # A NaN that is made only where it is needed does not set off `jax_debug_nans`.
    return [result + 0 / (finite[0].all() & finite[1].all()).astype(result.dtype)]
