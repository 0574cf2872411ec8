"""Checks a public function's arguments, and converts them to the forms that its rules expect."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorms._core.axes import Axes
from jaxnorms._core.floats import convert, wide_dtype
from jaxnorms._core.meshes import Names

Axis: TypeAlias = int | np.integer | Sequence[int] | None

_NUMBERS = (bool, int, float, complex)


def is_array(value: Any) -> TypeGuard[Any]:
    return isinstance(value, (Array, np.ndarray, np.generic))


# These run for every leaf of every call, and `jnp.issubdtype` takes microseconds.
@functools.cache
def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.cache
def _is_numeric(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_


def is_numeric_array(value: Any) -> bool:
    return is_array(value) and _is_numeric(value.dtype)


def is_integer_array(value: Any) -> bool:
    """A Python int, which is weakly typed, takes on the dtype of what it meets."""
    return value.dtype.kind in "iu" and not getattr(value, "weak_type", False)


def float_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that `jax.numpy` computes an inexact function of `dtype` in."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return dtype if is_inexact(dtype) else np.dtype(f"f{max(4, dtype.itemsize)}")


def describe(value: Any) -> str:
    if is_array(value):
        return f"an array of dtype {value.dtype} and shape {value.shape}"
    if value is None or isinstance(value, (str, *_NUMBERS)):
        return repr(value)
    return f"a {type(value).__name__}"


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of an optional package, this names it if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of jaxnorms needs {extra}. Run `pip install {extra}`, or install "
            f"jaxnorms[{extra}].",
            name=error.name,
        ) from error


@dataclasses.dataclass(frozen=True)
class Checks:
    """The checks of one op, whose name starts each error message."""

    op: str

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"{self.op}: {message}")

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"{self.op}: {message}")

    def unmasked(self, name: str, value: Any) -> Any:
        """`jnp.asarray` would read the numbers under a NumPy array's mask."""
        if isinstance(value, np.ma.MaskedArray):
            raise self.type_error(
                f"`{name}` is a NumPy masked array, whose mask JAX cannot see. Convert it with "
                ".filled, and give the op or a mean of its result `where=~mask`."
            )
        return value

    def numeric(self, name: str, value: Any) -> Array | np.ndarray:
        """A JAX or NumPy array of numbers or booleans."""
        if is_numeric_array(self.unmasked(name, value)):
            return value
        if isinstance(value, _NUMBERS) or (not is_array(value) and hasattr(value, "__jax_array__")):
            return jnp.asarray(value)
        if isinstance(value, (list, tuple)):
            remedy = "Convert it with jnp.asarray."
        elif hasattr(value, "to_dense"):
            remedy = "Convert it with .to_dense()."
        elif isinstance(value, dict):
            remedy = "Pass one array, or use jax.tree.map or a function that takes a tree."
        else:
            remedy = "Pass a JAX or NumPy array of numbers."
        raise self.type_error(f"`{name}` must be a numeric array, got {describe(value)}. {remedy}")

    def array(self, name: str, value: Any) -> Array:
        value = self.numeric(name, value)
        if isinstance(value, Array):
            return value
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        if (
            value.dtype.kind in "iu"
            and dtype != value.dtype
            and np.any(value != value.astype(dtype))
        ):
            raise self.value_error(
                f"`{name}` holds integers that do not fit {dtype}. Turn on jax_enable_x64."
            )
        return jnp.asarray(value)

    def floats(self, name: str, value: Any, result: Any = None) -> Array:
        """An array, with integers and booleans promoted to float.

        They become float64 if that is the dtype of the `result`, since float32 could round them.
        """
        value = self.numeric(name, value)
        if is_inexact(value.dtype):
            return value if isinstance(value, Array) else jnp.asarray(value)
        wanted = self.dtype(result, np.float32, allowed=jnp.inexact)
        return jnp.asarray(value, wide_dtype(float_dtype(value.dtype), wanted))

    def float_pair(self, x: Any, y: Any, result: Any = None) -> tuple[np.dtype, Array, Array]:
        """The float dtype of `x - y`, and both in one dtype, which is wider if integers need it."""
        x, y = self.numeric("x", x), self.numeric("y", y)
        dtype = common = float_dtype(x.dtype if x.dtype == y.dtype else jnp.result_type(x, y))
        if is_integer_array(x) or is_integer_array(y):
            wide = wide_dtype(common, self.dtype(result, np.float32))
            common = np.result_type(wide, 1j) if common.kind == "c" else wide
        if not all(isinstance(v, Array) and v.dtype == common for v in (x, y)):
            x, y = (
                convert(v, common) if isinstance(v, Array) else jnp.asarray(v, common)
                for v in (x, y)
            )
        return dtype, x, y

    def mask(self, name: str, value: Any) -> Array:
        value = self.array(name, value)
        if value.dtype != bool:
            raise self.type_error(
                f"`{name}` must be boolean, got {describe(value)}. Compare it, as in `{name} != 0`."
            )
        return value

    def ids(self, name: str, ids: Any, height: int) -> Array:
        """Int32 or int64, so that `height` fits too. One out of range stays so."""
        ids = self.numeric(name, ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise self.type_error(
                f"`{name}` must hold integer ids, got {describe(ids)}. Convert with .astype(int)."
            )
        height = height if isinstance(height, int) else 0  # A symbolic one must fit int32.
        wide = ids.dtype.itemsize == 8 or height > np.iinfo(np.int32).max
        dtype = jax.dtypes.canonicalize_dtype(np.int64 if wide else np.int32)
        limits = np.iinfo(dtype)
        if height > limits.max:
            raise self.value_error(
                f"a height of {height} needs 64-bit ids. Turn on jax_enable_x64."
            )
        if not isinstance(ids, Array) and ids.dtype.itemsize > dtype.itemsize:
            ids = np.where((ids >= limits.min) & (ids <= limits.max), ids.astype(dtype), -1)
        return jnp.asarray(ids).astype(dtype)

    def where(self, value: Any, shape: tuple[int, ...], of: str = "`x`") -> Array | None:
        """None, or a mask with the rank of `shape`."""
        return (
            None if value is None else self.broadcast("where", self.mask("where", value), shape, of)
        )

    def optimizer(self, inner: Any) -> Any:
        if not (hasattr(inner, "init") and hasattr(inner, "update")):
            raise self.type_error(
                f"`inner` is {describe(inner)}. Pass an optax optimizer, such as optax.adam(1e-3)."
            )
        return inner

    def static(self, name: str, value: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            remedy = "list it in jax.jit's static_argnames if it is an argument"
            if self.op.startswith("optim."):
                remedy += ", or in static_args under optax.inject_hyperparams"
            raise self.type_error(
                f"`{name}` must be known while tracing, got a traced value. Pass a Python value, "
                f"and {remedy}."
            )
        return value

    def count(self, name: str, value: Any, least: int = 1, most: float = 2**31 - 1) -> int:
        """A static int."""
        whole = np.asarray(self.static(name, value))
        if whole.shape or not (type(value) is int or whole.dtype.kind in "iu"):
            raise self.type_error(f"`{name}` is {describe(value)}. Pass an int.")
        if value < least:
            raise self.value_error(f"`{name}` is {value}. Pass an int of {least} or more.")
        if value > most:
            raise self.value_error(f"`{name}` is {value}. Pass an int of {most} or less.")
        return int(whole)

    def order(self, value: Any) -> float:
        """The order of a norm."""
        found = np.asarray(self.static("ord", value))
        if found.shape or found.dtype.kind not in "iuf":
            raise self.type_error(f"`ord` is {describe(value)}. Pass a number, or math.inf.")
        if not found >= 1:
            raise self.value_error(f"`ord` is {value}, which is no norm. Pass 1 or more.")
        return float(found)

    def choice(self, name: str, value: Any, choices: Sequence[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            listed = ", ".join(map(repr, choices[:-1]))
            raise self.value_error(f"`{name}` is {value!r}. Pass {listed} or {choices[-1]!r}.")
        return value

    def broadcast(self, name: str, value: Array, shape: tuple[int, ...], of: str) -> Array:
        """`value` with the rank of `shape`, to which it must broadcast."""
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        if value.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
            raise self.value_error(
                f"`{name}` of shape {value.shape} does not broadcast to {of} of shape {shape}. "
                f"Give it size 1 or the size of {of} on each axis."
            )
        return lax.expand_dims(value, range(len(shape) - value.ndim))

    def real(self, name: str, value: Any, result: Any = None) -> Array:
        value = self.floats(name, value, result)
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise self.type_error(
                f"`{name}` is complex. Pass a real array, such as its parts stacked."
            )
        return value

    def mesh_axes(self, axis_name: Any) -> Names:
        several = isinstance(axis_name, (tuple, list))
        names = axis_name if several else [] if axis_name is None else [axis_name]
        for name in names:
            try:
                lax.axis_size(name)
            except NameError:
                raise self.value_error(
                    f"`axis_name` {name!r} is not an axis of an enclosing jax.shard_map or "
                    "jax.vmap. Pass a name from the mesh, or give vmap that `axis_name`. Outside "
                    "both, pass None, since the result is global already."
                ) from None
        return tuple(dict.fromkeys(names))

    def axes(self, axis: Any, shape: tuple[int, ...], name: str = "axis") -> Axes:
        """Sorted, non-negative axes."""
        rank = len(shape)
        if self.static(name, axis) is None:
            return tuple(range(rank))
        several = isinstance(axis, (tuple, list, range)) or getattr(axis, "ndim", 0) > 0
        try:
            given = list(axis) if several else [axis]
            if any(isinstance(a, bool) for a in given):
                raise TypeError
            given = [operator.index(a) for a in given]
        except TypeError:
            raise self.type_error(
                f"`{name}` is {axis!r}. Pass an int, a tuple or list of ints, or None."
            ) from None
        if not all(-rank <= a < rank for a in given):
            valid = f"axes from {-rank} to {rank - 1}" if rank else "None"
            raise self.value_error(
                f"`{name}` is {axis!r}, which is out of range for shape {shape}. Use {valid}."
            )
        axes = sorted(a % rank for a in given)
        if len(set(axes)) < len(axes):
            raise self.value_error(
                f"`{name}` is {axis!r}, which repeats an axis of shape {shape}. List each one once."
            )
        return tuple(axes)

    def dtype(self, dtype: Any, default: DTypeLike, *, allowed: type = jnp.floating) -> np.dtype:
        if dtype is None:
            return np.dtype(default)
        try:
            if jnp.issubdtype(dtype, allowed):
                return jax.dtypes.canonicalize_dtype(dtype)
        except TypeError:
            pass
        raise self.type_error(
            f"`dtype` is {dtype!r}, which cannot hold the result. Pass None for "
            f"{np.dtype(default)}, or another {allowed.__name__} dtype."
        )

    def threshold(self, name: str, value: Any, dtype: DTypeLike, *, zero_ok: bool = False) -> Any:
        """A real scalar of `dtype`. Only a number can be checked for its sign."""
        self.unmasked(name, value)
        value = float(value) if type(value) is int else value  # It may not fit int64.
        found = value if is_array(value) else np.asarray(value if type(value) in _NUMBERS else None)
        real = jnp.issubdtype(found.dtype, jnp.floating) or jnp.issubdtype(found.dtype, jnp.integer)
        if not real:
            raise self.type_error(
                f"`{name}` is {describe(value)}. Pass a real number, such as 1.0."
            )
        if found.shape:
            raise self.value_error(
                f"`{name}` must be a scalar, got shape {found.shape}. Use jax.vmap for several."
            )
        if isinstance(value, Array):
            return value.astype(dtype)
        if not (value >= 0 if zero_ok else value > 0):
            remedy = "of 0 or more" if zero_ok else "above 0, or math.inf for no clipping"
            raise self.value_error(f"`{name}` is {value}. Pass a number {remedy}.")
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(dtype)
