"""One norm or sum for each of many arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import floats, sums
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.sums import Term
from jaxnorms._reductions import norm_kernel as norms


def each(xs: Sequence[Array], term: Term, *, root: bool = False) -> list[Array]:
    """The wide sum of each array's terms. With `root`, they are squares, and it is the L2 norm."""
    return kernel.bind(*xs, term=term, root=root, leading=0)


def _reference(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    def one(x: Array) -> Array:
        axes = tuple(range(leading, x.ndim))
        if root:
            return norms.norm(x, None, axes).value()
        return sums.kernel.bind(x, how=sums.Sum(term, axes, None))[0]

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


kernel = Kernel("each", _reference, types=_types, batch=_batch)
