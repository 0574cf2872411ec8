"""A route for a reduction of a transposed array, which reduces the array that is in memory.

The route transposes its operand back, and XLA cancels the two. So a native call needs no copy.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxnorms._core import cpu_costs
from jaxnorms._core.axes import Axes
from jaxnorms._core.routes import Backend, Call, Route


def untransposed(reduce: Callable[..., Any]) -> Route:
    """`reduce` calls the kernel again. Its operands have one rank, and its results drop `axes`."""

    def form(*operands: Any, orders: Any, axes: Any, **params: Any) -> Any:
        order = orders[0]
        as_stored = jax.tree.map(lambda x: x.transpose(np.argsort(order)), operands)
        # The kernel of a norm has axes for each summand.
        moved = jax.tree.map(lambda axis: order[axis], axes)
        results = reduce(*as_stored, axes=_sorted(moved), **params)
        kept = [source for source in order if source not in jax.tree.leaves(moved)]
        return jax.tree.map(lambda x: x.transpose(np.argsort(np.argsort(kept))), results)

    return Route("untransposed", form, Backend.NATIVE, _is_transposed, _pays, takes=("orders",))


def _sorted(axes: Any) -> Axes | tuple[Axes, ...]:
    is_nested = any(isinstance(own, tuple) for own in axes)
    return tuple(tuple(sorted(own)) for own in axes) if is_nested else tuple(sorted(axes))


def _is_transposed(call: Call, *operands: Any, axes: Any, **_: Any) -> bool:
    is_tree = len(axes) > 1 and isinstance(axes[0], tuple)
    return call.orders[0] is not None and not is_tree


def _pays(call: Call, *_: Any, **__: Any) -> bool:
    """An operand that is stored in another order than the first would be copied in its place."""
    others = [x for x, own in zip(call.operands, call.orders, strict=True) if own != call.orders[0]]
    first = call.operands[:1]
    is_cheap = 4 * cpu_costs.total_bytes(others) <= cpu_costs.total_bytes(first)
    return is_cheap and not cpu_costs.is_tiny(first)
