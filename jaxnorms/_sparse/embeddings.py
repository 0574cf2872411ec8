"""Reading a table: its rows, or weighted sums of bags of them."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxnorms._core import cpu_costs, floats, meshes, partitioning, vmaps
from jaxnorms._core.axes import is_static
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.older_jax import inline_jit, tied_to_step
from jaxnorms._core.origins import Origin
from jaxnorms._core.routes import Backend, Call, Form, Route
from jaxnorms._core.rules import cotangent, defvjp, foldable
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._native import calls
from jaxnorms._reductions.weighted_mean import relative_weights
from jaxnorms._rows.row_sums import (
    bag_slots,
    fits_native,
    per_row,
    reads_few_rows,
    row_sums,
    stacked,
    table_gradient,
)
from jaxnorms._triton import calls as triton_calls
from jaxnorms._triton import segments


def embedding_lookup(table: ArrayLike, ids: ArrayLike, *, out_sharding: Any = None) -> Array:
    """Computes `table[ids]`, where an id outside `[0, len(table))` reads zeros and never wraps.

    The gradient is summed in float32 or wider, and does not drift however often an id repeats.

    Args:
        table: An array of shape `(height, ...)`.
        ids: Integers of any shape.
        out_sharding: The result's sharding. By default it is split as `ids` is.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    Examples:
        >>> jaxnorms.embedding_lookup(jnp.array([5.0, 6.0, 7.0]), jnp.array([2, -1, 0]))
        Array([7., 0., 5.], dtype=float32)
    """
    check = Checks("embedding_lookup")
    table = check.array("table", table)
    ids = _check_ids(check, table, ids)
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    return meshes.placed(meshes.around_reduced(_read_rows, table, ids), out_sharding)


def _check_ids(check: Checks, table: Array, ids: Any) -> Array:
    if table.ndim == 0:
        raise check.value_error("`table` is a scalar. Pass an array of shape (height, ...).")
    return check.ids("ids", ids, table.shape[0])


@inline_jit
def _read_rows(table: Array, ids: Array) -> Array:
    """JAX's own gradient would add those of equal ids one by one, in the table's dtype."""
    if is_inexact(table.dtype) and floats.below_float64(table):
        return lookup(*meshes.vary_together((table, ids)), batched=0)
    return _lookup(table, ids, batched=0)


def _lookup(table: Array, ids: Array, *, batched: int) -> Array:
    """The first `batched` axes of both arrays are batch axes."""
    if batched:
        return jax.vmap(functools.partial(_lookup, batched=batched - 1))(table, ids)
    return meshes.take_rows(table, ids, zeros=True)


def _batch_lookup(
    bind: Bind, args: Sequence[Array], dims: BatchAxes, *, batched: int, **_: Any
) -> Any:
    if dims[0] is None and dims[1] is not None:  # The batch is only more ids for the same table.
        return bind(args[0], jnp.moveaxis(args[1], dims[1], batched)), batched
    return bind(*vmaps.batch_in_front(args, dims), batched=batched + 1), 0


def _transpose_lookup(
    douts: Sequence[Array], table: Any, ids: Array, *, batched: int, tree: Any
) -> Any:
    like = ad.zeros_like_aval(table.aval)
    backward = functools.partial(row_sums, dtype=like.dtype)
    for _ in range(batched):
        backward = jax.vmap(backward)
    return [backward(like, ids, *douts), None]


lookup: Kernel = Kernel(
    "lookup",
    _lookup,
    batch=_batch_lookup,
    jvp=lambda operands, _, tangents, batched: [lookup(tangents[0], operands[1], batched=batched)],
    transpose=_transpose_lookup,
    mixes=lambda table, ids, batched, **_: [table[batched]],
)


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: Literal["sum", "mean", "sqrtn"] = "sum",
    out_sharding: Any = None,
) -> Array:
    """Computes `sum(weights[..., None] * table[ids], -2)`, without holding the rows that it reads.

    An id outside `[0, len(table))` is padding. It does not count, whatever its weight, and a bag of
    nothing else gives zeros. Sums and the table's gradient are taken in float32 or wider.

    Args:
        table: An array of shape `(height, ...)`. Integers and booleans are promoted to float.
        ids: Integers of shape `(..., L)`, one bag along the last axis.
        weights: Real numbers with the shape of `ids`. None means ones.
        mode: `"mean"` divides each sum by that of its weights, and `"sqrtn"` by the root of the sum
            of their squares. Where that is 0, so is the result.
        out_sharding: The result's sharding. By default it is split as the bags are.

    Returns:
        An array of shape `ids.shape[:-1] + table.shape[1:]`, with the dtype of `table`. It is
        differentiable in `table` and `weights`.

    Examples:
        >>> ids = jnp.array([[0, 2, -1], [-1, -1, -1]])
        >>> jaxnorms.embedding_bag(jnp.array([5.0, 6.0, 7.0]), ids, mode="mean")
        Array([6., 0.], dtype=float32)
    """
    check = Checks("embedding_bag")
    check.choice("mode", mode, ("sum", "mean", "sqrtn"))
    table = check.floats("table", table)
    ids = _check_ids(check, table, ids)
    if ids.ndim == 0:
        raise check.value_error("`ids` is a scalar. Pass an array of shape (..., L).")
    given = None if weights is None else check.real("weights", weights)
    if given is not None and given.shape != ids.shape:
        raise check.value_error(
            f"`weights` has shape {given.shape}. Pass one for each id, of shape {ids.shape}."
        )
    real, dtype = (ids >= 0) & (ids < table.shape[0]), floats.wide_dtype(table.dtype)
    shares = meshes.around_reduced(functools.partial(_shares, mode, dtype), real, given)
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape[:-1] + table.shape[1:], table.dtype)
    sums = bag_rule(table, ids, shares, rule=_bag)
    if given is not None:
        sums = meshes.around_reduced(_with_nans, sums, real, given)
    return meshes.placed(sums.astype(table.dtype), out_sharding)


def _with_nans(sums: Array, real: Array, weights: Array) -> Array:
    """A weight that is not finite makes its bag NaN, but here, where it reaches no gradient."""
    nans = floats.nan_if_infinite(jnp.where(real, weights, 0)).sum(-1)
    return sums + lax.expand_dims(nans, range(nans.ndim, sums.ndim)).astype(sums.dtype)


def _shares(mode: str, dtype: Any, real: Array, weights: Array | None) -> Array:
    """What each row is multiplied by."""
    if weights is None:
        shares = real.astype(dtype)
        count = jnp.maximum(shares.sum(-1, keepdims=True), 1)
        return shares if mode == "sum" else shares / (count if mode == "mean" else jnp.sqrt(count))
    shares = jnp.where(real, floats.finite_part(weights).astype(dtype), 0)
    if mode == "sum":
        return shares
    if mode == "sqrtn":
        return l2_normalize(shares)
    # The gradient subtracts two products with a row, each divided by the sum of the weights. Large
    # weights keep a sum of 2 or more, so that it overflows only where the result does.
    top = abs(lax.stop_gradient(shares)).max(-1, initial=0)
    shares, _ = relative_weights(shares, jnp.where(top > 2, top / 2, top), (shares.ndim - 1,))
    total = shares.sum(-1, keepdims=True)
    return jnp.where(total == 0, 0, floats.divide(shares, jnp.where(total == 0, 1, total)))


@jax.custom_vjp
def _bag(table: Array, ids: Array, weights: Array) -> Array:
    return _sum_bags(table, ids, weights, shards=meshes.shards_along(table))


def _backward(saved: tuple[Array, ...], dout: Array) -> tuple[Array, None, Array]:
    table, ids, weights = saved
    dtable = table_gradient(table, ids, dout, weights, table.dtype)
    dweights = _dot_rows(table, ids, dout, shards=meshes.shards_along(table))
    return cotangent(dtable, table), None, cotangent(dweights, weights)


def _tangent(saved: tuple[Array, ...], dtable: Array | None, dweights: Array | None) -> Array:
    table, ids, weights = saved
    terms = [] if dtable is None else [_bag.fun(dtable, ids, weights)]
    terms += [] if dweights is None else [_bag.fun(table, ids, dweights)]
    return functools.reduce(jnp.add, terms)


defvjp(_bag, lambda *arrays: (_bag.fun(*arrays), arrays), _backward, Shortcut((0, 2), _tangent))


def _sum(table: Array, ids: Array, weights: Array, *, shards: int = 1) -> Array:
    """The weights are wide and real, and finite even for padding."""
    rows = meshes.take_rows(table, ids, zeros=True)
    weights = per_row(weights, rows.ndim, rows.dtype)
    return (floats.convert(rows, weights.dtype) * weights).sum(ids.ndim - 1)


def _dot(table: Array, ids: Array, values: Array, *, shards: int = 1) -> Array:
    """The product of each id's row with its bag's `values`. It is the gradient of the weights."""
    values = jnp.expand_dims(values, ids.ndim - 1)
    products = floats.real_product(
        floats.masked(meshes.take_rows(table, ids, zeros=True), values), values
    )
    return products.sum(range(ids.ndim, products.ndim))


# A GPU or TPU fuses the forms above. The CPU would write out every row that is read, and so would a
# partitioned program anywhere. These take one slot of every bag at a time.


def _on_shards(form: Form, table: Array, ids: Array, other: Array, *, shards: int) -> Array:
    """Each shard of the table reads its own rows, so that only results cross the mesh."""
    if shards == 1:
        return form(table, ids, other)
    blocks = table.reshape(shards, -1, *table.shape[1:])
    one = lambda block, start: form(block, ids - start, other)
    return jax.vmap(one)(blocks, lax.iota(ids.dtype, shards) * blocks.shape[1]).sum(0)


def _sum_by_slot(table: Array, ids: Array, weights: Array) -> Array:
    add = lambda total, slot: (total + _sum(*tied_to_step(table, slot[0]), slot[1]), None)
    return lax.scan(add, _sum(table, ids[..., :0], weights[..., :0]), bag_slots(ids, weights))[0]


def _dot_by_slot(table: Array, ids: Array, values: Array) -> Array:
    dots = lax.map(lambda slot: _dot(*tied_to_step(table, slot), values), *bag_slots(ids))
    return jnp.moveaxis(dots[..., 0], 0, -1)


def _as_more_bags(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    """The batching rule for a table that is shared."""
    return (
        (bind(args[0], *vmaps.batch_in_front(args[1:], dims[1:])), 0) if dims[0] is None else None
    )


def _batch(bind: Bind, args: Sequence[Array], dims: BatchAxes, **_: Any) -> Any:
    if dims[0] is None:
        return _as_more_bags(bind, args, dims)
    tables, ids, other = vmaps.batch_in_front(args, dims)
    joined = stacked(tables, ids)
    return joined and (bind(*joined, other, shards=1), 0)


def _spares_table(origin: Origin, table: Any, ids: Any) -> bool:
    """Whether to write out the rows that are read, where a call or a loop would need the table."""
    if origin == Origin.STORED or not is_static(table, ids):
        return False
    # A table that is passed to a function is likely a parameter, so the risk must be greater.
    margin = 16 if origin == Origin.UNKNOWN else 1
    large = cpu_costs.total_bytes([table]) > cpu_costs.CACHED_BYTES
    return large and ids.size * margin < table.shape[0]


def _native_sum(table: Array, ids: Array, weights: Array, *, shards: int) -> Array:
    sums = jax.ShapeDtypeStruct(ids.shape[:-1] + table.shape[1:], weights.dtype)
    return calls.call("bag", sums, table, ids, weights)


def _triton_sum(table: Array, ids: Array, weights: Array, *, shards: int) -> Array:
    return segments.bag_sums(table, ids, weights)


def _slots_pay(call: Call, table: Any, ids: Any, other: Any, *, shards: int) -> bool:
    if not call.on_cpu:
        return not call.local
    return shards > 1 or not (
        reads_few_rows(table, ids) or _spares_table(call.origins[0], table, ids)
    )


def _fits_native(call: Call, table: Any, ids: Any, weights: Any, *, shards: int) -> bool:
    return fits_native(call, ids, table, weights)


def _fits_triton(call: Call, table: Any, ids: Any, weights: Any, *, shards: int) -> bool:
    return segments.takes_rows_of(table) and triton_calls.takes(weights)


def _triton_pays(call: Call, table: Any, ids: Any, weights: Any, *, shards: int) -> bool:
    return segments.bags_pay(table, ids) and not _spares_table(call.origins[0], table, ids)


def _layout(arrays: Any, *, shards: int, **_: Any) -> partitioning.Layout | None:
    """The bags and the features may be split. A table that is split by rows stays where it is."""
    table, ids, weights, _sums = arrays
    bags, features = range(ids.ndim - 1), range(ids.ndim, ids.ndim + table.ndim - 1)
    labels = ["row", *features], [*bags, "slot"], [*bags, "slot"], [*bags, *features]
    fits = shards == 1 and weights.shape == ids.shape
    return partitioning.Layout(labels, ("row", "slot")) if fits else None


def _define(name: str, reference: Form, by_slot: Form, *faster: Route, **options: Any) -> Kernel:
    in_xla = Route("by_slot", functools.partial(_on_shards, by_slot), should=_slots_pay)
    return Kernel(
        name,
        reference,
        batch=_batch,
        linear=True,
        mixes=lambda table, ids, other, **_: (table[0], ids[-1]),
        routes=[*faster, in_xla],
        **options,
    )


_sum_bags = _define(
    "bag",
    _sum,
    _sum_by_slot,
    Route("native", _native_sum, Backend.NATIVE, _fits_native, _slots_pay),
    Route("triton", _triton_sum, Backend.TRITON, _fits_triton, _triton_pays),
    layout=_layout,
)
_dot_rows = _define("bag_dot", _dot, _dot_by_slot)


bag_rule = foldable("embedding_bag", _as_more_bags)
