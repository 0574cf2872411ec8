"""Sums and means of bags of a table's rows."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.checks import Checks
from jaxnorms._core.folding import Folded, call_foldable, foldable
from jaxnorms._core.kernel import batch_in_front
from jaxnorms._core.rules import cotangent, defvjp
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._reductions.weighted_mean_kernel import relative_weights
from jaxnorms._rows.ids import check_ids
from jaxnorms._sparse import bag_kernels as bags
from jaxnorms._sparse.bag_gradients import table_gradient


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
    if table.ndim == 0:
        raise check.value_error("`table` is a scalar. Pass an array of shape (height, ...).")
    ids = check_ids(check, "ids", ids, table.shape[0])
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
    (sums,) = call_foldable(kernel, _bag, None, table, ids, shares)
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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bag(_: None, table: Array, ids: Array, weights: Array) -> Array:
    return bags.sum_bags(table, ids, weights)


def _forward(_: None, *arrays: Array) -> tuple[Array, tuple[Array, ...]]:
    return bags.sum_bags(*arrays), arrays


def _backward(_: None, saved: tuple[Array, ...], dout: Array) -> tuple[Array, None, Array]:
    table, ids, weights = saved
    dtable, dweights = (
        table_gradient(table, ids, dout, weights, table.dtype),
        bags.dot_rows(table, ids, dout),
    )
    return cotangent(dtable, table), None, cotangent(dweights, weights)


defvjp(_bag, _forward, _backward)


def _fold(again: Any, static: None, args: Sequence[Array], dims: BatchAxes) -> Folded:
    if dims[0] is not None:
        return None
    return again(static, args[0], *batch_in_front(args[1:], dims[1:])), [0]


kernel = foldable("embedding_bag", _fold)
