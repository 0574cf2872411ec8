"""Chooses how each leaf's gradient is held for an example, and says so for `.explain`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxnorms._core.checks import Checks
from jaxnorms._core.jaxprs import described, name_of
from jaxnorms._privacy import factors
from jaxnorms._privacy.factors import Factored, Outer, Rows, Shape, pays, tidy
from jaxnorms._privacy.term_sums import Grid, Pieces, Placed, Sum, bare

# The gradient itself, or terms of one layout with `Rows` last. No terms stand for zero.
Held = Array | list[Factored]
Gradient = Held | Pieces

CHEAPER = "that is cheaper"

# The program has steps for each piece of each term, so a term may have this many on average.
MOST_CUTS = 4


def cheapest_form(gradient: Array | Sum, like: Any) -> tuple[Gradient, str]:
    """Keeps one example's gradient in factors if that is cheaper, and otherwise says why not.

    The reason is empty if the gradient was multiplied out before it came here.
    """
    if not isinstance(gradient, Sum):
        return jnp.asarray(gradient), ""
    if gradient.rest is not None:
        return gradient.dense(like), ""
    if any(isinstance(term, Placed) for term in gradient.terms):
        return _in_pieces(gradient, like)
    terms = sorted(gradient.joined(), key=lambda term: isinstance(term, Rows))
    match terms:
        case []:
            return [], ""
        case [Rows() as rows] if len(rows.ids) < rows.height:
            return terms, ""
        case [Rows()]:
            return gradient.dense(like), "an example reads as many rows as it has, by index"
        case [Outer() as outer]:
            pays_off = outer.pays
        case [Outer() as outer, Rows() as rows] if tied := _tied(outer, rows):
            terms = [tied, rows]
            pays_off = pays(tied.a.shape[1] + len(rows.ids), tied.a.shape[2], tied.b.shape[2])
        case _:
            return gradient.dense(like), "it is used in several layouts"
    return (terms, "") if pays_off else (gradient.dense(like), CHEAPER)


def _tied(outer: Outer, rows: Rows) -> Outer | None:
    """`outer` with `a` along the table's rows, of which each group may have a run."""
    for turned in (outer, outer.swapped()):
        kinds = [kind for kind, _ in turned.pattern if kind != "j"]
        joined = tidy([(kind.replace("g", "i"), size) for kind, size in turned.pattern])
        if joined == rows.pattern and kinds == sorted(kinds):
            return turned
    return None


def _in_pieces(gradient: Sum, like: Any) -> tuple[Gradient, str]:
    grid = Grid.around(gradient)
    if grid and grid.cuts(gradient) > MOST_CUTS * len(gradient.terms):
        return gradient.dense(like), "its parts overlap too much"
    parts = [(gradient.cut(box), box) for box in grid.boxes] if grid else []
    if not grid or any(part is None for part, _ in parts):
        return gradient.dense(like), "its parts are used in several layouts"
    # A piece need not divide among the devices, but it stays on the mesh that it varies over.
    unsplit = like.sharding.update(spec=PartitionSpec())
    types = [like.update(shape=box.shape, sharding=unsplit) for _, box in parts]
    forms = [cheapest_form(part or Sum(), x) for (part, _), x in zip(parts, types, strict=True)]
    return Pieces([form for form, _ in forms], grid), max(why for _, why in forms)


def sparse_form(check: Checks, gradient: Array | Sum, like: Any, table: str) -> Gradient:
    """One example's gradient for the leaf called `table`, whose sum is to stay sparse."""
    height, width = like.shape[0], like.size // like.shape[0]
    if isinstance(gradient, Sum) and gradient.rest is None:
        match Sum(tuple(_as_rows(term, like.shape) for term in gradient.terms)).joined():
            case []:
                return [Rows(jnp.zeros(0, int), jnp.zeros((0, width), like.dtype), height)]
            case [Rows(flipped=False) as rows] if rows.height == height:
                return [rows]
    raise check.value_error(
        f"{table} is not only read by whole rows, so its sum cannot stay sparse. Leave "
        "this leaf out of `sparse`."
    )


def _as_rows(term: Factored | Placed, shape: Shape) -> Factored | Placed:
    """A term that lies in a stretch of whole rows, as those rows."""
    box = term.box.reshaped(shape) if isinstance(term, Placed) else None
    if not box or box.shape[1:] != shape[1:]:
        return term
    inner, count = bare(term), box.shape[0]
    if isinstance(inner, Rows) and inner.height == count and not inner.flipped:
        ids = jnp.where(inner.ids < count, inner.ids + box.start[0], shape[0])
        return Rows(ids, inner.values, shape[0])
    ids = box.start[0] + jnp.arange(count)
    return factors.rows(ids, inner.dense(box.shape).reshape(count, -1), shape[0])


def _method_of(gradient: Gradient) -> str:
    if isinstance(gradient, Pieces):
        methods = {_method_of(x) for x in gradient.gradients if jax.tree.leaves(x)}
        return next(name for name in ("materialised", "factored", "rows") if name in methods)
    if not isinstance(gradient, list):
        return "materialised"
    return "rows" if gradient and isinstance(gradient[0], Rows) else "factored"


def blame(eqn: JaxprEqn | None) -> str:
    if eqn is None:
        return "its gradient is not a product"
    where = described(eqn)
    is_product = name_of(eqn) in ("dot_general", "conv_general_dilated")
    return f"{CHEAPER} for {where}" if is_product else f"its gradient comes from {where}"


def bytes_an_example(gradients: Any) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(gradients))


def explanation(
    leaves: Iterable[tuple[str, Gradient, str]],
    examples: int,
    unbatched_by: str | None,
    shared: Sequence[str],
) -> str:
    """Each leaf comes with its name, and with the reason in case it is materialised."""
    lines, total = [("leaf", "method", "bytes an example", "why")], 0
    for name, gradient, reason in leaves:
        size = bytes_an_example(gradient)
        method, total = _method_of(gradient), total + size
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
