"""Evaluates the jaxpr of one example's gradient, leaving weights' gradients in factors.

A value that leads to a gradient by linear steps alone is held as a `Sum`. Any other step needs the
array itself, so what is not recognised is simply multiplied out.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxnorms._core import floats, jaxprs
from jaxnorms._core.jaxprs import CALLS, MOVES, bind, name_of, params_of
from jaxnorms._privacy import isolation, products
from jaxnorms._privacy.factors import Factored, Outer
from jaxnorms._privacy.term_sums import MOVED_OPERANDS, Sum, bare, is_zero, moved_blocks
from jaxnorms._rows.row_sums import row_sums

# These keep the order of the elements, as long as they keep their number and permute no axes.
_RESHAPES = MOVES | {"broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape", "squeeze"}
_LINEAR = _RESHAPES | {"add", "add_any", "div", "mul", "neg", "scatter-add", "transpose"}


def factored(
    jaxpr: Any, args: Sequence[Any], gradients: Sequence[bool], grouped: frozenset[int]
) -> tuple[list[Any], list[JaxprEqn | None]]:
    """The jaxpr's results, with a `Sum` or an array for each one that is a gradient.

    It also gives for each the equation that had to multiply out a part of it, if one did.

    `grouped` is what `isolation.grouped_by_vmap` gives.
    """
    factoring = _Factoring(grouped, {})
    return factoring.run(jaxpr, args, gradients), list(map(factoring.cause, jaxpr.outvars))


def _is_real(var: Any) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and var.aval.size > 0


def _convolves(eqn: JaxprEqn) -> bool:
    """Whether this is a convolution, or a call that holds one."""
    if name_of(eqn) in CALLS:
        return any(map(_convolves, jaxprs.body_of(eqn).eqns))
    return name_of(eqn) == "conv_general_dilated"


def _linear_operands(eqn: Any) -> list[bool] | None:
    """Which operands lead to the results by a linear step. For a call, its body says."""
    name = name_of(eqn)
    if name in CALLS or name == "scan":
        return None
    if name in MOVED_OPERANDS:
        return [True] * len(eqn.invars[: MOVED_OPERANDS[name]])
    operands = eqn.invars if name in _LINEAR else []
    return [x.aval.size == eqn.outvars[0].aval.size for x in operands]


@dataclasses.dataclass(frozen=True)
class _Factoring:
    grouped: frozenset[int]
    # For each value on the way to a gradient that is not all in factors, the equation to blame.
    causes: dict[Var, JaxprEqn | None]
    # The places of a scan's carry that its body does more with than add to.
    read: set[int] = dataclasses.field(default_factory=set)

    def run(self, jaxpr: Any, args: Sequence[Any], outputs: Sequence[bool]) -> list[Any]:
        wanted = jaxprs.reaching(jaxpr, outputs, _is_real, _linear_operands)

        def apply(_: int, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            flags = [var in wanted for var in eqn.outvars]
            results = list(evaluate(eqn, operands, flags))
            for k in itertools.compress(range(len(flags)), flags):
                dense = not isinstance(results[k], Sum) or results[k].rest is not None
                self.causes[eqn.outvars[k]] = self._blame(eqn, k) if dense else None
            return results

        def evaluate(eqn: JaxprEqn, operands: list[Any], flags: list[bool]) -> Sequence[Any]:
            must_enter = any(flags) or id(eqn) in self.grouped
            if name_of(eqn) in CALLS and (must_enter or _convolves(eqn)):
                return self._call(eqn, operands, flags)
            if name_of(eqn) == "scan" and must_enter:
                return self._scan(eqn, operands, flags)
            if any(flags):
                if name_of(eqn) in MOVED_OPERANDS and (parts := moved_blocks(eqn, operands)):
                    return self._dense_unless(flags, parts, eqn.outvars)
                if len(flags) == 1 and (result := self._step(eqn, operands)) is not None:
                    return [result]
            arrays = list(map(self.dense, operands, eqn.invars))
            if id(eqn) in self.grouped:
                return isolation.convolve_apart(eqn, arrays)
            return (products.convolve if _convolves(eqn) else bind)(eqn, arrays)

        return self._dense_unless(outputs, jaxprs.walk(jaxpr, args, apply), jaxpr.outvars)

    def _dense_unless(self, flags: Iterable[bool], values: Any, variables: Any) -> list[Any]:
        triples = zip(flags, values, variables, strict=True)
        return [x if flag else self.dense(x, var) for flag, x, var in triples]

    def cause(self, atom: Any) -> JaxprEqn | None:
        return self.causes.get(atom) if isinstance(atom, Var) else None

    def _blame(self, eqn: JaxprEqn, result: int) -> JaxprEqn:
        """A linear step or a call passes on the blame for what it was given."""
        flags = _linear_operands(eqn)
        inner = jaxprs.body_of(eqn).outvars[result : result + 1] if flags is None else []
        operands = eqn.invars if flags is None else itertools.compress(eqn.invars, flags)
        return next(filter(None, map(self.cause, [*inner, *operands])), eqn)

    def dense(self, x: Any, var: Any) -> Any:
        if not isinstance(x, Sum):
            return x
        self.read.update(x.carried)
        return x.dense(var.aval)

    def _call(self, eqn: JaxprEqn, operands: list[Any], flags: list[bool]) -> list[Any]:
        if params_of(eqn).get("differentiated") and params_of(eqn)["prevent_cse"]:
            # As `checkpoint` itself does, keep XLA from reusing the first pass's values.
            arrays = iter(lax.optimization_barrier([x for x in operands if isinstance(x, Array)]))
            operands = [next(arrays) if isinstance(x, Array) else x for x in operands]
        return self.run(jaxprs.body_of(eqn), operands, flags)

    def _step(self, eqn: Any, operands: list[Any]) -> Sum | None:
        """The result as a `Sum`, if this step makes one or can be applied to one."""
        name, shape = name_of(eqn), eqn.outvars[0].aval.shape

        def arrays(first: int = 0) -> list[Array]:
            return [jnp.asarray(x) for x in map(self.dense, operands[first:], eqn.invars[first:])]

        if name == "broadcast_in_dim" and is_zero(eqn.invars[0]):
            return Sum()
        if name == "dot_general" and all(map(_is_real, eqn.invars)):
            return _plus(products.of_dot(eqn, *arrays()))
        if name == "conv_general_dilated" and all(map(_is_real, eqn.invars)):
            found = products.of_convolution(eqn, *arrays())
            return _as_sum(found) if isinstance(found, Array) else _plus(found)
        if name == "pad" and is_zero(eqn.invars[1]) and shape:
            return _plus(products.of_pad(eqn, arrays()[0]))
        if name == "dynamic_update_slice" and _is_empty(operands[0]) and shape:
            return _plus(products.of_update(eqn, *arrays(1)[:2]))
        if name == "scatter-add" and isinstance(operands[0], Sum):
            return _plus(products.of_scatter(eqn, *arrays(1)), operands[0])
        if row_sums.made(eqn):
            return _plus(products.of_bags(shape, *arrays(1)))
        if not any(isinstance(x, Sum) for x in operands):
            return None
        if name in ("add_any", "add") and all(x.aval.shape == shape for x in eqn.invars):
            return _as_sum(operands[0]) + _as_sum(operands[1])
        return self._linear(eqn, operands)

    def _linear(self, eqn: Any, operands: list[Any]) -> Sum | None:
        """Applies a step to each term of the one operand that is a `Sum`."""
        name, out = name_of(eqn), eqn.outvars[0].aval
        at = next(i for i, x in enumerate(operands) if isinstance(x, Sum))
        x, before = operands[at], eqn.invars[at].aval
        if before.size != out.size or (x.carried and name not in MOVES):
            return None
        order = _permutation(eqn)
        if name == "reshard":  # This may also change the types of the mesh's axes.
            everywhere = jax.NamedSharding(out.sharding.mesh, jax.P())
            terms = jax.tree.map(lambda part: jax.reshard(part, everywhere), list(x.terms))
        elif name in _RESHAPES and (order is None or order == sorted(order)):
            terms = list(x.terms)
        elif order is not None:
            terms = [term.transposed(before.shape, order) for term in x.terms]
        elif name in ("neg", "mul") or (name == "div" and at == 0):
            other = -1.0 if name == "neg" else self.dense(operands[1 - at], eqn.invars[1 - at])
            factor = floats.widen(jnp.asarray(other))
            factor = 1 / factor if name == "div" else factor
            terms = [term.times(out.shape, factor) for term in x.terms]
        else:
            return None
        if any(term is None for term in terms):
            return None
        if x.rest is None:
            return Sum(tuple(terms), None, x.carried)
        rest = [Sum(rest=x.rest) if i == at else v for i, v in enumerate(operands)]
        (moved,) = bind(eqn, list(map(self.dense, rest, eqn.invars)))
        return Sum(tuple(terms), moved, x.carried)

    def _scan(self, eqn: JaxprEqn, operands: list[Any], flags: list[bool]) -> list[Any]:
        """Returns each step's factors from the scan, in place of stacking or adding up products."""
        body, params, places = jaxprs.body_of(eqn), params_of(eqn), jaxprs.split_scan(eqn)
        count, dense = len(places[1]), lambda i: self.dense(operands[i], eqn.invars[i])
        consts, xs = list(map(dense, places[0])), list(map(dense, places[2]))

        def step(totals: set[int], carry: list[Any], inputs: list[Array]) -> tuple[list[Any], Any]:
            """Leaves the places `totals` out of the carry, and gives the terms added to them."""
            inner = _Factoring(self.grouped, self.causes)
            started = [Sum(carried=(k,)) if k in totals else x for k, x in enumerate(carry)]
            wanted = [k in totals for k in range(count)] + flags[count:]
            results = inner.run(body, jaxprs.body_arguments(eqn, consts, started, inputs), wanted)
            ys = results[count:]
            ys = inner._dense_unless(map(_only_products, ys), ys, body.outvars[count:])
            for k in totals:
                total = _as_sum(results[k])
                if total.carried != (k,) or total.rest is not None:
                    inner.read.update([k, *total.carried])
            added = {k: results[k].terms for k in totals - inner.read}
            return [None if k in totals else results[k] for k in range(count)], (added, ys)

        # Trace the body until all the places left in `totals` only ever get factors added to them.
        totals = {k for k in range(count) if flags[k] and params["length"]}
        while True:
            init = [None if k in totals else dense(i) for k, i in enumerate(places[1])]
            run = functools.partial(step, totals)
            first_step = lambda run=run, init=init: run(init, [x[0] for x in xs])[1][0]
            if not totals or totals == (kept := set(jax.eval_shape(first_step))):
                break
            totals = kept

        carry, (added, ys) = jaxprs.scan_like(eqn, run, init, xs)
        for k, terms in added.items():
            carry[k] = _as_sum(operands[places[1][k]]) + Sum(tuple(t.summed() for t in terms))
        return carry + [_stacked(y) if isinstance(y, Sum) else y for y in ys]


def _as_sum(x: Any) -> Sum:
    return x if isinstance(x, Sum) else Sum(rest=jnp.asarray(x))


def _plus(term: Factored | None, start: Sum | None = None) -> Sum | None:
    return None if term is None else (start or Sum()) + Sum((term,))


def _stacked(y: Any) -> Sum:
    return Sum(tuple(term.stacked() for term in y.terms))


def _is_empty(x: Any) -> bool:
    return isinstance(x, Sum) and x.only_terms and not x.terms


def _permutation(eqn: JaxprEqn) -> list[int] | None:
    """The order in which an equation reads the axes of its operand, if it can choose one."""
    name, params = name_of(eqn), eqn.params
    if name == "broadcast_in_dim":
        places = params["broadcast_dimensions"]
        return sorted(range(len(places)), key=places.__getitem__)
    order = {"transpose": params.get("permutation"), "reshape": params.get("dimensions")}.get(name)
    return None if order is None else list(order)


def _only_products(x: Any) -> bool:
    is_product = lambda term: isinstance(bare(term), Outer)
    return isinstance(x, Sum) and x.only_terms and all(map(is_product, x.terms))
