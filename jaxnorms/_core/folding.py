"""Lets an op take a `vmap`'s batch into its own shapes before its rule is differentiated.

`vmap` of a `custom_vjp` gives each member of the batch its own gradient for a shared argument, and
then adds them up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.rules import call

Folded = tuple[list[Array], list[int]] | None


def call_foldable(kernel: Kernel, rule: jax.custom_vjp, static: Any, *arrays: Array) -> list[Array]:
    """As `rules.call`, for a rule of one static argument and then arrays, through `foldable`."""
    return kernel.bind(*arrays, rule=rule, static=static)


def foldable(name: str, fold: Callable[..., Folded]) -> Kernel:
    """A kernel that holds a rule back until `vmap` has had its turn.

    `fold(again, static, arrays, batch_axes)` gives the results and their batch axes, by calling
    `again(static, *arrays)` on larger arrays, or None to leave the batch to JAX.
    """

    def run(*arrays: Array, rule: jax.custom_vjp, static: Any) -> list[Array]:
        return jax.tree.leaves(call(rule, static, *arrays))

    def batch(args: Sequence[Array], dims: BatchAxes, *, static: Any, **params: Any) -> Any:
        again = lambda static, *arrays: kernel.bind(*arrays, static=static, **params)
        if folded := fold(again, static, args, dims):
            return folded
        results = jax.vmap(functools.partial(run, static=static, **params), tuple(dims))(*args)
        return results, [0] * len(results)

    kernel = Kernel(
        name, run, batch=batch, on_mesh=lambda *_, **params: functools.partial(run, **params)
    )
    return kernel
