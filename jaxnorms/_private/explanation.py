"""The text that `clipped_grad(...).explain` gives."""

import math
from collections.abc import Iterable, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxnorms._core.jaxprs import name_of
from jaxnorms._private.forms import CHEAPER, Gradient, method_of


def described(eqn: JaxprEqn, within: Sequence[JaxprEqn] = ()) -> str:
    """An equation of the gradient has the place in the model of the operation that it is for."""
    # One inside a function of JAX's has none, but the call of that function has.
    places = (source_info_util.summarize(x.source_info) for x in (eqn, *reversed(within)))
    place = next(filter(None, places), "").rpartition("/")[2]
    return f"`{name_of(eqn)}` at {place}" if place else f"`{name_of(eqn)}`"


def blame(eqn: JaxprEqn | None) -> str:
    if eqn is None:
        return "its gradient is not a product"
    where = described(eqn)
    is_product = name_of(eqn) in ("dot_general", "conv_general_dilated")
    return f"{CHEAPER} for {where}" if is_product else f"its gradient comes from {where}"


def explanation(
    leaves: Iterable[tuple[str, Gradient, str]],
    examples: int,
    unbatched_by: str | None,
    shared: Sequence[str],
) -> str:
    """Each leaf comes with its name, and with the reason in case it is materialised."""
    lines, total = [("leaf", "method", "bytes an example", "why")], 0
    for name, gradient, reason in leaves:
        size = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(gradient))
        method, total = method_of(gradient), total + size
        why = reason if method == "materialised" else ""
        lines.append((name or "(the argument)", method, f"{size:,}", why))
    a, b, c, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    table = [f"{x[0]:{a}}  {x[1]:{b}}  {x[2]:>{c}}  {x[3]}".rstrip() for x in lines]
    table.append(f"total for {examples} examples at once: {examples * total:,} bytes")
    if unbatched_by:
        table.append(f"the examples run one at a time, because of {unbatched_by}")
    if shared:
        table.append(f"not split into examples, and so not private: {', '.join(shared)}")
    return "\n".join(table)
