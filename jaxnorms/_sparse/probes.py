"""Evaluates a jaxpr with a probe, an array of zeros, added to the result of each read of a table.

The gradient with respect to a probe is the gradient of the rows that were read, so no array the
size of the table is ever formed. Reads and probes are dicts keyed by the position of the equation,
nested where equations are. A first run without probes finds out what shapes they must have.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var
from jax.typing import DTypeLike

from jaxnorms._core.checks import Checks, is_inexact
from jaxnorms._core.jaxprs import MOVES, name_of, params_of, split_scan
from jaxnorms._core.walker import bind, reaching, walk
from jaxnorms._sparse.reads import rows_read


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
        needed = reaching(jaxpr, outputs, _has_gradient, _differentiated_operands)

        def apply(i: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            flags = [var in needed for var in eqn.outvars]
            if not (any(flags) and any(isinstance(x, Table) for x in operands)):
                return _bind(eqn, operands)
            results, reads[i] = self._use(eqn, operands, probes and probes[i], flags)
            return results

        return walk(jaxpr, args, apply), reads

    def _use(self, eqn: JaxprEqn, operands: list[Any], probe: Any, flags: list[bool]) -> Outcome:
        name, params = name_of(eqn), params_of(eqn)
        if name == "jit":
            return self.run(params["jaxpr"], operands, probe, flags)
        if name == "checkpoint":
            body = functools.partial(self.run, params["jaxpr"], outputs=flags)
            prevent_cse = params.get("prevent_cse") is not False
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)(
                operands, probe
            )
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
        rows = None if any(isinstance(x, Table) for x in indices) else rows_read(eqn, indices)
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
        params, places = params_of(eqn), split_scan(eqn, operands)
        consts, init, xs = ([operands[i] for i in part] for part in places)
        if any(isinstance(x, Table) for x in init + xs):
            raise self._refusal(eqn, init + xs)

        def step(carry: list[Array], inputs: tuple[list[Array], Nest | None]) -> Outcome:
            args = dict(zip(itertools.chain(*places), consts + carry + inputs[0], strict=True))
            ordered = [args[i] for i in sorted(args)]
            outputs = [True] * len(init) + flags[len(init) :]
            results, reads = self.run(params["jaxpr"], ordered, inputs[1], outputs)
            if any(isinstance(x, Table) for x in results):
                raise self._refusal(eqn, results)
            return results[: len(init)], (results[len(init) :], reads)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (ys, reads) = lax.scan(step, init, (xs, probes), **options)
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
    return None if name in ("jit", "checkpoint") else itertools.repeat(name != "stop_gradient")


def _bind(eqn: JaxprEqn, operands: list[Any]) -> list[Array]:
    return bind(eqn, list(map(plain, operands)))


def is_read(x: Any) -> bool:
    return isinstance(x, Read)


def probes_for(reads: Nest) -> Nest:
    """Negative zeros, which unlike positive ones change no bit of what they are added to."""
    return jax.tree.map(lambda read: -jnp.zeros_like(read.result), reads, is_leaf=is_read)
