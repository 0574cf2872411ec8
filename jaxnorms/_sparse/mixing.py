"""Finds out whether a jaxpr treats each row of certain arrays on its own."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxnorms._core.jaxprs import CALLS, CUSTOM_CALLS, ELEMENTWISE, inner_jaxprs, name_of
from jaxnorms._core.kernel import Kernel, KernelPrimitive

# These keep each row apart if their results still have the rows' axis.
_RESHAPING = {
    "argmax", "argmin", "broadcast_in_dim", "concatenate", "reduce", "reduce_and", "reduce_max",
    "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "slice", "split", "squeeze", "stack",
    "transpose", "unstack",
}  # fmt: skip

# These mix the elements along the axes that a parameter names.
_ALONG = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis"),
    "rev": "dimensions",
    "sort": "dimension",
}


def first_mixing(jaxpr: Any, heights: Collection[int]) -> tuple[int, str] | None:
    """The first operation that mixes an array along an axis of one of these `heights`.

    Returns that height and the operation's name, or None if there is none.
    """
    finite_flags = set()
    for eqn in jaxpr.eqns:
        name = name_of(eqn)
        sizes = (size for shape in _shapes([*eqn.invars, *eqn.outvars]) for size in shape)
        height = next((size for size in sizes if size in heights), None)
        if name == "is_finite":
            finite_flags.add(id(eqn.outvars[0]))
        if name in CALLS | CUSTOM_CALLS or name == "cond":
            for inner in inner_jaxprs(eqn):
                if found := first_mixing(inner, heights):
                    return found
        elif isinstance(eqn.primitive, KernelPrimitive):
            if height is not None and (mixed := _mixed_by(eqn.primitive.kernel, eqn, heights)):
                return mixed, name
        # Rows that are left out have a gradient of zero, which cannot change a test for NaN.
        elif name == "reduce_and" and id(eqn.invars[0]) in finite_flags:
            continue
        elif height is not None and not _keeps_rows(eqn, height):
            return height, name
    return None


def _mixed_by(kernel: Kernel, eqn: JaxprEqn, heights: Collection[int]) -> int | None:
    """One of the `heights` along which a kernel of ours mixes, or None."""
    if kernel.mixes:
        sizes = kernel.mixes(*_shapes(eqn.invars), **eqn.params)
        return next((size for size in sizes if size in heights), None)
    meaning = jax.make_jaxpr(functools.partial(kernel.meaning, **eqn.params))
    found = first_mixing(meaning(*(x.aval for x in eqn.invars)), heights)
    return found[0] if found else None


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def _keeps_rows(eqn: JaxprEqn, height: int) -> bool:
    name, params = name_of(eqn), eqn.params
    operands, results = _shapes(eqn.invars), _shapes(eqn.outvars)
    if name in ELEMENTWISE:
        return True
    if any(shape.count(height) != 1 for shape in results):
        return False
    if name == "reshape":
        before = {math.prod(s[: s.index(height)]) for s in operands + results if height in s}
        return len(before) == 1 and height in operands[0] and params["dimensions"] is None
    if name == "dot_general":
        summed = zip(operands, params["dimension_numbers"][0], strict=True)
        return all(shape[axis] != height for shape, axes in summed for axis in axes)
    if name in _ALONG:
        axes = jax.tree.leaves(params[_ALONG[name]])
        return all(shape[axis] != height for shape in operands if shape for axis in axes)
    return name in _RESHAPING
