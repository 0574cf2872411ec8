"""Evaluates a jaxpr with a probe, an array of zeros, added to the result of each read of a table.

The gradient with respect to a probe is the gradient of the rows that were read, so no array the
size of the table is ever formed. Reads and probes are dicts keyed by the position of the equation,
nested where equations are. A first run without probes finds out what shapes they must have.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var
from jax.typing import DTypeLike

from jaxnorms._core import jaxprs
from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.jaxprs import CALLS, MOVES, bind, name_of, params_of
from jaxnorms._sparse.embeddings import bag_rule, lookup


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A chosen leaf, and the casts of it that are put off until rows have been read."""

    value: Array
    index: int = dataclasses.field(metadata={"static": True})  # Names need not be distinct.
    name: str = dataclasses.field(metadata={"static": True})
    casts: tuple[DTypeLike, ...] = dataclasses.field(default=(), metadata={"static": True})

    def cast(self, x: Array) -> Array:
        return functools.reduce(lax.convert_element_type, self.casts, x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Read:
    ids: Array
    weights: Array | None  # With these, the last axis of the ids is a bag.
    result: Array
    table: int = dataclasses.field(metadata={"static": True})
    row_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})


Nest = dict[Hashable, Any]
Outcome = tuple[list[Any], Any]  # These are the results, and the reads behind them.


def plain(x: Any) -> Any:
    return x.cast(x.value) if isinstance(x, Table) else x


@dataclasses.dataclass(frozen=True)
class Interpreter:
    check: Checks

    def run(
        self, jaxpr: Any, args: Sequence[Any], probes: Nest | None, outputs: Sequence[bool]
    ) -> Outcome:
        """Evaluates a jaxpr, some of whose `args` are tables. `outputs` flags the loss."""
        reads: Nest = {}
        needed = jaxprs.reaching(jaxpr, outputs, _has_gradient, _differentiated_operands)

        def apply(i: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            flags = [var in needed for var in eqn.outvars]
            if not (any(flags) and any(isinstance(x, Table) for x in operands)):
                return _bind(eqn, operands)
            results, reads[i] = self._use(eqn, operands, probes and probes[i], flags)
            return results

        return jaxprs.walk(jaxpr, args, apply), reads

    def _use(self, eqn: JaxprEqn, operands: list[Any], probe: Any, flags: list[bool]) -> Outcome:
        name, params = name_of(eqn), params_of(eqn)
        if name == "checkpoint":
            body: Any = functools.partial(self.run, jaxprs.body_of(eqn), outputs=flags)
            prevent_cse = params.get("prevent_cse") is not False
            body = jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)
            return body(operands, probe)
        if name in CALLS:
            return self.run(jaxprs.body_of(eqn), operands, probe, flags)
        if name == "scan":
            return self._scan(eqn, operands, probe, flags)
        if name in MOVES:
            moved = _bind(eqn, [x.value if isinstance(x, Table) else x for x in operands])
            return [
                dataclasses.replace(x, value=value) if isinstance(x, Table) else value
                for x, value in zip(operands, moved, strict=True)
            ], None
        table, *indices = operands
        if name == "convert_element_type":
            return [dataclasses.replace(table, casts=(*table.casts, params["new_dtype"]))], None
        if name == "stop_gradient":
            return _bind(eqn, operands), None
        rows = None if any(isinstance(x, Table) for x in indices) else _rows_read(eqn, indices)
        if rows is None:
            raise self._refusal(eqn, operands)
        fill = params.get("fill_value")
        if fill and fill == fill:  # Only zero and NaN are sure to be the same in every dtype.
            (result,) = _bind(eqn, operands)
        elif rows.weights is not None:  # A bag's sums are wide, whatever the casts.
            summed: Any = eqn.outvars[0].aval
            result = _bind(eqn, [table.value, *indices])[0].astype(summed.dtype)
        else:
            result = table.cast(*_bind(eqn, [table.value, *indices]))
        read = Read(rows.ids, rows.weights, result, table.index, rows.row_axes)
        if probe is None:
            return [result], read
        # A read with an `out_sharding` sees an Explicit mesh as an Auto one.
        if (sharding := jax.typeof(result).sharding) != jax.typeof(probe).sharding:
            probe = probe if sharding.mesh.empty else jax.reshard(probe, sharding)
        return [result + probe], read

    def _scan(
        self, eqn: JaxprEqn, operands: list[Any], probes: Nest | None, flags: list[bool]
    ) -> Outcome:
        consts, init, xs = ([operands[i] for i in part] for part in jaxprs.split_scan(eqn))
        if any(isinstance(x, Table) for x in init + xs):
            raise self._refusal(eqn, init + xs)

        def step(carry: list[Array], inputs: tuple[list[Array], Nest | None]) -> Outcome:
            args = jaxprs.body_arguments(eqn, consts, carry, inputs[0])
            outputs = [True] * len(init) + flags[len(init) :]
            results, reads = self.run(jaxprs.body_of(eqn), args, inputs[1], outputs)
            if any(isinstance(x, Table) for x in results):
                raise self._refusal(eqn, results)
            return results[: len(init)], (results[len(init) :], reads)

        carry, (ys, reads) = jaxprs.scan_like(eqn, step, init, (xs, probes))
        return carry + ys, reads

    def _refusal(self, eqn: JaxprEqn, operands: list[Any]) -> ValueError:
        table = next(x for x in operands if isinstance(x, Table))
        return self.check.value_error(
            f"{table.name} is used by `{name_of(eqn)}` at "
            f"{source_info_util.summarize(eqn.source_info)}, which is not a gather of whole rows, "
            "so its gradient cannot stay sparse. Leave this leaf out of `sparse`, gather rows "
            "before that operation, or apply jax.lax.stop_gradient to the table there. In place of "
            "a penalty on the whole table, put optax.add_decayed_weights inside optim.lazy."
        )


def _has_gradient(var: Var) -> bool:
    return is_inexact(getattr(var.aval, "dtype", np.dtype("f")))


def _differentiated_operands(eqn: JaxprEqn) -> Iterable[bool] | None:
    name = name_of(eqn)
    return None if name in CALLS else itertools.repeat(name != "stop_gradient")


def _bind(eqn: JaxprEqn, operands: list[Any]) -> list[Array]:
    return bind(eqn, list(map(plain, operands)))


def is_read(x: Any) -> bool:
    return isinstance(x, Read)


def probes_for(reads: Nest) -> Nest:
    """Negative zeros, which unlike positive ones change no bit of what they are added to."""
    return jax.tree.map(lambda read: -jnp.zeros_like(read.result), reads, is_leaf=is_read)


class _RowsRead(NamedTuple):
    """The rows that the gradient of a read goes to."""

    ids: Array  # An id is -1 where JAX drops the gradient.
    row_axes: tuple[int, ...]  # These axes of the result, from its end, lie within a row.
    weights: Array | None = None  # With these, the last axis of the ids is a bag.


def _rows_read(eqn: Any, indices: list[Array]) -> _RowsRead | None:
    """The rows that `eqn` reads of its first operand, or None if it is no read of whole rows."""
    name, params = eqn.primitive.name, eqn.params
    if bag_rule.made(eqn) or (lookup.made(eqn) and not params["batched"]):
        ids, *weights = indices
        return _RowsRead(signed(ids), tuple(range(1 - eqn.invars[0].aval.ndim, 0)), *weights)
    if name not in ("gather", "dynamic_slice", "slice"):
        return None
    shape = eqn.invars[0].aval.shape
    if name == "gather":
        return _gathered(shape, indices[0], eqn)
    count, *row_shape = eqn.outvars[0].aval.shape
    if tuple(row_shape) != shape[1:]:
        return None
    if name == "slice":
        start, stride = params["start_indices"][0], (params["strides"] or [1])[0]
    else:
        start, stride = jnp.clip(signed(indices[0]), 0, shape[0] - count), 1
    ids = start + stride * lax.iota(jnp.result_type(int), count)
    return _RowsRead(ids, tuple(range(1 - len(shape), 0)))


def _gathered(shape: tuple[int, ...], indices: Array, eqn: Any) -> _RowsRead | None:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    if eqn.params["slice_sizes"] != (1, *shape[1:]) or numbers.operand_batching_dims:
        return None
    ids = window_rows(shape[0], indices, numbers.start_index_map, mode)
    rank = eqn.outvars[0].aval.ndim
    return (
        None if ids is None else _RowsRead(ids, tuple(axis - rank for axis in numbers.offset_dims))
    )


def window_rows(height: int, indices: Array, axes: Sequence[int], mode: Any) -> Array | None:
    """The rows of a gather's or scatter's windows, which start at `indices` along `axes`."""
    if 0 not in axes or mode == lax.GatherScatterMode.ONE_HOT:
        return None
    starts = dict(zip(axes, jnp.unstack(signed(indices), axis=-1), strict=True))
    ids = starts.pop(0)
    if mode == lax.GatherScatterMode.CLIP:
        return jnp.clip(ids, 0, height - 1)
    # Even where the read is clamped, JAX drops the gradient of a window that is out of range.
    for start in starts.values():
        ids = jnp.where(start == 0, ids, -1)
    return ids


def signed(indices: Array) -> Array:
    """Indices in JAX's default integer dtype, to which unsigned ones saturate."""
    indices, dtype = jnp.asarray(indices), jax.dtypes.canonicalize_dtype(int)
    if np.iinfo(indices.dtype).max > np.iinfo(dtype).max:
        indices = jnp.minimum(indices, indices.dtype.type(np.iinfo(dtype).max))
    return indices.astype(dtype)
