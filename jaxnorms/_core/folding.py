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
from jaxnorms._core.rules import compiled, in_forward_mode

Folded = tuple[list[Array], list[int]] | None


def folding(name: str, fold: Callable[..., Folded]) -> Callable[..., list[Array]]:
    """Makes a function like `call`, for a rule of one static argument and then arrays.

    `fold(again, how, arrays, batch_axes)` gives the results and their batch axes, by calling
    `again(how, *arrays)` on larger arrays, or None to leave the batch to JAX.
    """

    def run(*arrays: Array, rule: jax.custom_vjp, how: Any, twin: bool) -> list[Array]:
        return jax.tree.leaves(compiled(rule, twin)(how, *arrays))

    def batch(args: Sequence[Array], dims: BatchAxes, *, how: Any, **params: Any) -> Any:
        again = lambda how, *arrays: kernel.bind(*arrays, how=how, **params)
        if folded := fold(again, how, args, dims):
            return folded
        results = jax.vmap(functools.partial(run, how=how, **params), tuple(dims))(*args)
        return results, [0] * len(results)

    kernel = Kernel(
        name, run, batch=batch, on_mesh=lambda *_, **params: functools.partial(run, **params)
    )
    return lambda rule, how, *arrays: kernel.bind(
        *arrays, rule=rule, how=how, twin=in_forward_mode()
    )
