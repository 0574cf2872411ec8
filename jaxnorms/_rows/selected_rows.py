"""`SelectedRows`, an array of which few rows are not zero."""

import abc
import functools
import json
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, describe, is_array, is_inexact
from jaxnorms._rows.merge import merge_rows, resized
from jaxnorms._rows.scatter import fill_table, scatter_rows

_check = Checks("SelectedRows")

# The names and order of the leaves are part of every checkpoint that holds a SelectedRows. The last
# holds a checksum of each id, which shows whether the ids were changed.
_LEAVES = ("values", "rows", "seal")

# No id has this checksum, since theirs are odd. It marks what was made from ids that were changed.
_BROKEN = 2


class _Advising(abc.ABCMeta):  # A subclass may then still have an abstract base.
    """Has the class's name carry advice.

    An optax optimizer that is given a sparse gradient fails in `jax.tree.map`, which calls no code
    of ours and prints only the type that it did not expect.
    """

    def __repr__(cls) -> str:
        return f"{super().__repr__()} (an optax optimizer takes it only in jaxnorms.optim.lazy)"


class SelectedRows(metaclass=_Advising):
    """A `(height, *values.shape[1:])` array in which `values[i]` is added to row `rows[i]`.

    It is a pytree. Use its own operators for arithmetic: `a + b`, `a - b`, `a * s`, `a / s`, `-a`
    and `dense + a`. Arithmetic leaf by leaf, as with `jax.tree.map` or `jax.lax.psum`, would change
    the ids, so the next use of such a result raises `TypeError` or gives NaN in every row.

    Args:
        rows: Integer ids of shape `(n,)`. They may repeat. An id outside `[0, height)` is padding,
            and is ignored along with its values.
        values: An array of shape `(n, ...)`. Integers and booleans are promoted to float.
        height: The number of rows of the dense array. It is static.

    Examples:
        >>> a = jaxnorms.SelectedRows(jnp.array([2, 0, 2]), jnp.array([1.0, 5.0, 3.0]), height=4)
        >>> a.to_dense()
        Array([5., 0., 4., 0.], dtype=float32)
        >>> a.merge().rows
        Array([0, 2, 4], dtype=int32)
    """

    # `_checked`, `_valid` and `_merged` only save work. They are not part of the pytree, whose
    # structure must not depend on them, and so are lost when it is rebuilt from leaves. Once the
    # ids are `_checked`, `_valid` is the traced outcome, or None if there never was a doubt.
    __slots__ = ("_checked", "_checksums", "_height", "_merged", "_rows", "_valid", "_values")
    _valid: Array | None
    __array_ufunc__ = None  # NumPy then leaves `array + a` and `scalar * a` to this class

    def __init__(self, rows: ArrayLike, values: ArrayLike, height: int) -> None:
        _check.static("height", height)
        if isinstance(height, bool) or not hasattr(height, "__index__"):
            raise _check.type_error(f"`height` is {describe(height)}. Pass an int.")
        height = operator.index(height)
        if height < 0:
            raise _check.value_error(f"`height` is {height}. Pass the number of rows, 0 or more.")
        rows, values = _check.ids("rows", rows, height), _check.floats("values", values)
        if rows.ndim != 1 or values.shape[:1] != rows.shape:
            raise _check.value_error(
                f"`rows` has shape {rows.shape} and `values` has shape {values.shape}. Reshape "
                "them to (n,) and (n, ...), one id for each row of values."
            )
        self._values, self._rows, self._checksums = values, rows, _checksum(rows)
        self._height, self._checked, self._valid, self._merged = height, True, None, False

    @property
    def rows(self) -> Array:
        """The ids."""
        return self._parts()[0]

    @property
    def values(self) -> Array:
        """One row of values for each id."""
        return self._parts()[1]

    @property
    def height(self) -> int:
        """The number of rows of the dense array."""
        return self._height

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array, after the batch axes if it came out of `jax.vmap`."""
        shape, axis = self._values.shape, self._rows.ndim - 1
        return (*shape[:axis], self._height, *shape[axis + 1 :])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self._values.dtype

    def merge(self, max_rows: int | None = None) -> "SelectedRows":
        """The same array with sorted, distinct ids, then padding of id `height` and zero values.

        Duplicates are summed in float32 or wider.

        Args:
            max_rows: The result's length, by default the same. More distinct ids than that give NaN
                values, and never a dropped row.
        """
        merged = merged_wide(self).astype(self.dtype)
        if max_rows is None:
            return merged
        size = Checks("SelectedRows.merge").count("max_rows", max_rows)
        rows, values = resized(*merged._parts(), self._height, size)
        return with_parts(merged, rows, values, merged._valid)

    def to_dense(self) -> Array:
        """The array that this stands for."""
        merged = self.merge()
        return fill_table(*merged._parts(), merged._valid, self.shape)

    def astype(self, dtype: DTypeLike) -> "SelectedRows":
        """The same rows with values of another float or complex dtype."""
        dtype = _check.dtype(dtype, self.dtype, allowed=jnp.inexact)
        return self._map(lambda values: values.astype(dtype))

    def __add__(self, other: Any) -> Any:
        if not (is_sparse(other) or is_array(other)):
            # Python's `sum` starts from 0.
            return self if isinstance(other, int) and other == 0 else NotImplemented
        if other.shape != self.shape:
            raise _check.value_error(
                f"cannot add shapes {self.shape} and {other.shape}. Give both the same dense shape."
            )
        if not is_sparse(other):
            return self._add_to(_check.array("dense", other))
        axis, a, b = self._rows.ndim - 1, _checked(self), _checked(other)
        rows, values = (jnp.concatenate(p, axis) for p in zip(a._parts(), b._parts(), strict=True))
        return assemble(rows, values, self._height, validity(a, b), merged=False)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "SelectedRows":
        return self._map(operator.neg)

    def __mul__(self, scalar: ArrayLike) -> "SelectedRows":
        return self._scaled(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SelectedRows":
        return self._scaled(operator.truediv, scalar)

    def __repr__(self) -> str:
        return f"SelectedRows(rows={self._rows!r}, values={self._values!r}, height={self._height})"

    def __getstate__(self) -> tuple[tuple[Any, ...], int]:
        return _flatten(self)

    def __setstate__(self, state: tuple[Any, int]) -> None:
        (self._values, self._rows, self._checksums), self._height = state
        self._checked, self._valid, self._merged = False, None, False

    def _map(self, fun: Callable[[Array], Array]) -> "SelectedRows":
        a = _checked(self)
        return with_parts(a, a._rows, fun(a._values), a._valid)

    def _scaled(self, op: Callable[[Array, Any], Array], scalar: Any) -> "SelectedRows":
        if shape := _check.numeric("scalar", scalar).shape:
            raise _check.value_error(
                f"can only be scaled by a scalar, got shape {shape}. Use .to_dense() first."
            )
        result = self._map(lambda values: op(values, scalar))
        result._merged = False  # The padding may no longer be zero.
        return result

    def _add_to(self, dense: Array) -> Array:
        dtype = jnp.result_type(dense, self._values)  # An optimizer's updates are weakly typed.
        dense, merged = dense.astype(dtype), merged_wide(self)
        rows, values = merged._parts()
        if dtype.itemsize == 2 < self.dtype.itemsize and rows.ndim == 1 and dense.size:
            # The sum is rounded once, as a dense one is.
            values += meshes.take_rows(dense, rows).astype(values.dtype)
            return scatter_rows(dense, rows, values, add=False, valid=merged._valid)
        return scatter_rows(dense, rows, values, add=True, valid=merged._valid)

    def _parts(self) -> tuple[Array, Array]:
        """The ids and values. If the ids were changed leaf by leaf, the values are all NaN."""
        a = _checked(self)
        return a._rows, a._values

    def _inspect(self) -> tuple[Array, Array]:
        """Which entries are blank, and whether all the others still match their checksums."""
        rows, values, checksums = leaves = self._rows, self._values, self._checksums
        if not (
            all(map(is_array, leaves))
            and rows.dtype in (np.int32, np.int64)
            and checksums.dtype == np.int32
            and is_inexact(values.dtype)
            and values.shape[: rows.ndim] == rows.shape == checksums.shape != ()
        ):
            raise _check.type_error(
                f"its ids are {describe(rows)} and its values {describe(values)}, so its leaves "
                "were changed one by one, as by jax.tree.map or an optax transformation. Use its "
                "own operators (a + b, a * s), or wrap the optimizer in jaxnorms.optim.lazy."
            )
        rows, values = jnp.asarray(rows), jnp.asarray(values)
        # `zeros_like` leaves all three zero. That is padding, so that it touches no row.
        blank = (checksums == 0) & (rows == 0) & (values == 0).all(range(rows.ndim, values.ndim))
        return blank, jnp.all(blank | (checksums == _checksum(rows)))


@jax.jit
def _checksum(rows: Array) -> Array:
    """A hash of each id that is never zero. It is stored in checkpoints, and so is fixed.

    It is far from linear, so ids and hashes that go through the same arithmetic stop agreeing.
    """
    bits = rows.astype(np.uint32) + np.uint32(0x9E3779B9)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return ((bits >> 1) | 1).astype(np.int32)


def is_sparse(leaf: Any) -> TypeGuard[SelectedRows]:
    return isinstance(leaf, SelectedRows)


def _checked(a: SelectedRows) -> SelectedRows:
    """`a` with its ids checked, and with padding for its blank entries."""
    if a._checked:
        return a
    blank, valid = a._inspect()
    # Changed ids may all be out of range, where a norm would not see their NaNs.
    rows = jnp.where(valid, jnp.where(blank, a._height, a._rows), 0)
    values = floats.nan_unless(valid, jnp.asarray(a._values))
    return assemble(rows, values, a._height, valid, merged=False)


def sparse_leaf_name(path: Any) -> str:
    """Names a leaf in an error."""
    return f"the sparse leaf `{jax.tree_util.keystr(path)}`" if path else "the sparse table"


def merged_wide(a: SelectedRows) -> SelectedRows:
    """`a.merge()`, with the values left in the dtype that they were summed in."""
    if a._merged:
        return a._map(floats.widen)
    a = _checked(a)
    rows, values = merge_rows(*a._parts(), a.height)
    return assemble(rows, values, a.height, a._valid, merged=True)


def with_values(a: SelectedRows, values: Array) -> SelectedRows:
    """The rows of `a` with new values. The padding of a merged `a` stays zero."""
    a = _checked(a)
    rows = a.rows
    if a._merged:
        real = lax.expand_dims(rows < a.height, range(rows.ndim, values.ndim))
        values = meshes.around_reduced(lambda real, x: jnp.where(real, x, 0), real, values)
    return with_parts(a, rows, values, a._valid)


def weakly_typed(update: Any) -> Any:
    """Such an update takes on the dtype of its parameter, which would else be cast whole."""
    if floats.real_dtype(update.dtype).itemsize < 4:
        return update
    options = {"new_dtype": update.dtype, "weak_type": True, "sharding": None}
    weaken = lambda values: lax.convert_element_type_p.bind(values, **options)
    return update._map(weaken) if is_sparse(update) else weaken(update)


def validity(*arrays: SelectedRows) -> Array | None:
    """Whether all ids are as they were made, or None where that is known while tracing."""
    flags = [valid for a in arrays if (valid := _checked(a)._valid) is not None]
    return functools.reduce(operator.and_, flags) if flags else None


def with_parts(a: SelectedRows, rows: Array, values: Array, valid: Array | None) -> SelectedRows:
    """`a` with new arrays, which are merged if it is."""
    return assemble(rows, values, a.height, valid, merged=a._merged)


def assemble(
    rows: Array, values: Array, height: int, valid: Array | None, *, merged: bool
) -> SelectedRows:
    """From arrays that need no checks, and a `validity`."""
    checksums = _checksum(rows) if valid is None else jnp.where(valid, _checksum(rows), _BROKEN)
    a = _unflatten(height, (values, rows, checksums))
    a._checked, a._valid, a._merged = True, valid, merged
    return a


def _flatten(a: SelectedRows) -> tuple[tuple[Any, ...], int]:
    return (a._values, a._rows, a._checksums), a._height


def _flatten_with_keys(a: SelectedRows) -> tuple[list[tuple[Any, Any]], int]:
    keys = map(jax.tree_util.GetAttrKey, _LEAVES)
    return list(zip(keys, _flatten(a)[0], strict=True)), a._height


def _is_scalar(x: Any, kind: type) -> bool:
    return isinstance(x, Array) and x.ndim == 0 and jnp.issubdtype(x.dtype, kind)


def _unflatten(height: int, leaves: Any) -> SelectedRows:
    values, rows, _ = leaves
    # optax maps `jnp.sum` over a tree and then adds up the leaves, which no later use would show.
    if _is_scalar(rows, jnp.integer) and _is_scalar(values, jnp.inexact):
        raise _check.type_error(
            "its leaves were each reduced to a number, as by optax.tree.norm or "
            "optax.clip_by_global_norm, which counts its ids as values. Use jaxnorms.global_norm "
            "or jaxnorms.optim.clip_by_global_norm, or reduce its .merge().values."
        )
    a = object.__new__(SelectedRows)
    a.__setstate__((leaves, height))
    return a


jax.tree_util.register_pytree_with_keys(SelectedRows, _flatten_with_keys, _unflatten, _flatten)
jax.export.register_pytree_node_serialization(
    SelectedRows,
    serialized_name="jaxnorms.SelectedRows",
    serialize_auxdata=lambda height: json.dumps(height).encode(),
    deserialize_auxdata=json.loads,
)
