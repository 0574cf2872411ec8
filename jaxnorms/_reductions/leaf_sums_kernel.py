"""One norm or sum for each of many arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import BatchAxes, reduced_type
from jaxnorms._core.kernel import Call, Kernel
from jaxnorms._core.sums import Term
from jaxnorms._native import calls
from jaxnorms._reductions.norm_kernel import norm_of


def leaf_sums(xs: Sequence[Array], term: Term, *, root: bool = False) -> list[Array]:
    """The wide sum of each array's terms. With `root`, they are squares, and it is the L2 norm."""
    return kernel.bind(*xs, term=term, root=root, leading=0)


def _reference(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    def one(x: Array) -> Array:
        axes = tuple(range(leading, x.ndim))
        if root:
            return norm_of(x, None, axes).value()
        return sums.reduce(sums.Sum(term, axes, None), x)

    return list(map(one, xs))


def _types(*xs: Array, leading: int, **_: Any) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    found = {
        key: lax.reduce_sum(floats.widen(lax.abs(x)), range(leading, x.ndim))
        for key, x in distinct.items()
    }
    return [found[jax.typeof(x)] for x in xs]


def _batch(args: Sequence[Array], dims: BatchAxes, *, leading: int, **params: Any) -> Any:
    batched = [jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None]
    shared = [x for x, d in zip(args, dims, strict=True) if d is None]
    of_batched = iter(kernel.bind(*batched, leading=leading + 1, **params))
    of_shared = iter(kernel.bind(*shared, leading=leading, **params) if shared else ())
    results = [next(of_shared if d is None else of_batched) for d in dims]
    return results, [None if d is None else 0 for d in dims]


def _cpu_route(call: Call, *xs: Any, **_: Any) -> str:
    fits = cpu_costs.can_reduce_natively(call, xs, ())
    return "native" if fits and cpu_costs.native_sum_pays(call) else "reference"


kernel = Kernel("leaf_sums", _reference, _types, _batch, cpu=_cpu_route)


@kernel.route("native")
def _native(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    types = [reduced_type(x, tuple(range(leading, x.ndim))) for x in xs]
    return calls.call(
        "leaf_sums", types, *xs, term=np.int64(term), root=root, leading=np.int64(leading)
    )
