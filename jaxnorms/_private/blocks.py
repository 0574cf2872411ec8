"""Recognises the equations that move whole blocks of an array, and applies them to sums of terms.

A model that takes a block of a weight has a gradient that puts one in place, and the reverse.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxnorms._core.jaxprs import name_of
from jaxnorms._private.boxes import Box
from jaxnorms._private.term_sums import Sum

# For each such primitive, how many of its first operands are arrays that it moves.
MOVED_OPERANDS = {
    "concatenate": None,
    "stack": None,
    "split": 1,
    "unstack": 1,
    "slice": 1,
    "pad": 1,
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
}


def moved(eqn: Any, operands: Sequence[Any]) -> list[Sum] | None:
    """The equation's results, or None unless they are sums of terms as its operands are."""
    name, params = name_of(eqn), eqn.params
    sums = operands[: MOVED_OPERANDS[name]]
    shapes = [x.aval.shape for x in eqn.invars]
    if not all(isinstance(x, Sum) and x.only_terms for x in sums):
        return None
    if not all(x.aval.size for x in eqn.outvars):
        return None
    x, out = sums[0], eqn.outvars[0].aval.shape
    results: list[Sum | None] = [None]
    if name in ("concatenate", "stack"):
        axis = params["axis" if name == "stack" else "dimension"]
        sizes = [1 if name == "stack" else shape[axis] for shape in shapes]
        parts = list(map(Sum.placed, sums, _side_by_side(out, axis, sizes)))
        results = [sum(filter(None, parts), Sum()) if all(parts) else None]
    elif name in ("split", "unstack"):
        sizes = params.get("sizes", [1] * len(eqn.outvars))
        results = list(map(x.cut, _side_by_side(shapes[0], params["axis"], sizes)))
    elif name == "slice" and all(step == 1 for step in params["strides"] or ()):
        results = [x.cut(Box.between(params["start_indices"], params["limit_indices"], shapes[0]))]
    elif name == "pad" and is_zero(eqn.invars[1]):
        results = [_padded(x, shapes[0], params["padding_config"], out)]
    elif name == "dynamic_slice" and (box := _fixed_box(eqn.invars[1:], out, shapes[0])):
        results = [x.cut(box)]
    elif name == "dynamic_update_slice" and not x.terms:
        box = _fixed_box(eqn.invars[2:], shapes[1], out)
        results = [box and sums[1].placed(box)]
    return list(filter(None, results)) if all(results) else None


def is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.shape(atom.val) and atom.val == 0


def _side_by_side(within: tuple[int, ...], axis: int, sizes: Sequence[int]) -> list[Box]:
    edges = itertools.accumulate(map(int, sizes), initial=0)
    return [Box.along(within, axis, *stretch) for stretch in itertools.pairwise(edges)]


def _padded(x: Sum, shape: tuple[int, ...], config: Any, out: tuple[int, ...]) -> Sum | None:
    """Padding that is negative cuts."""
    if any(between for _, _, between in config):
        return None
    block = Box(tuple(int(low) for low, _, _ in config), shape, out)
    kept = block.overlap(Box((0,) * len(out), out, out))
    part = kept and x.cut(kept.inside(block))
    return part.placed(kept) if part and kept else None


def _fixed_box(
    starts: Sequence[Any], shape: tuple[int, ...], within: tuple[int, ...]
) -> Box | None:
    """The block of a dynamic slice, if it is known. One that would stick out is moved in."""
    if not all(
        isinstance(x, Literal) or size == full
        for x, size, full in zip(starts, shape, within, strict=True)
    ):
        return None
    given = (int(x.val) if isinstance(x, Literal) else 0 for x in starts)
    start = (
        min(max(a, 0), full - size) for a, size, full in zip(given, shape, within, strict=True)
    )
    return Box(tuple(start), shape, within)
