"""Reads rows of a 16-bit table, with a derivative whose transpose sums in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxnorms._core import cpu_costs, meshes
from jaxnorms._core.axes import BatchAxes
from jaxnorms._core.kernel import Call, Form, Kernel, batch_in_front
from jaxnorms._native import calls
from jaxnorms._sparse import bag_gradients, bag_kernels


def read_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, and zeros for an id out of range."""
    if table.dtype.itemsize < 4 and jnp.issubdtype(table.dtype, jnp.floating):
        return kernel.bind(*meshes.vary_together((table, ids)), batched=0)[0]
    return _plain(table, ids, batched=0)[0]


def _plain(table: Array, ids: Array, *, batched: int) -> list[Array]:
    """The first `batched` axes of both arrays are batch axes."""
    if batched:
        return jax.vmap(functools.partial(_plain, batched=batched - 1))(table, ids)
    return [meshes.take_rows(table, ids, mode="fill", fill_value=0, wrap_negative_indices=False)]


def _batch(
    args: Sequence[Array], dims: BatchAxes, *, batched: int
) -> tuple[list[Array], list[int]]:
    if dims[0] is None and dims[1] is not None:  # The batch is only more ids for the same table.
        ids = jnp.moveaxis(args[1], dims[1], batched)
        return kernel.bind(args[0], ids, batched=batched), [batched]
    return kernel.bind(*batch_in_front(args, dims), batched=batched + 1), [0]


def _jvp(
    operands: Sequence[Array], _: object, tangents: Sequence[Array], *, batched: int
) -> list[Array]:
    return kernel.bind(tangents[0], operands[1], batched=batched)


def _transpose(douts: Sequence[Array], table: Any, ids: Array, *, batched: int) -> list[Any]:
    like = ad.zeros_like_aval(table.aval)
    backward = backward_kernel.bind
    for _ in range(batched):
        backward = jax.vmap(backward)
    return [*backward(like, ids, *douts), None]


def _backward(like: Array, ids: Array, dout: Array) -> list[Array]:
    """A table like `like`, in which each row is the sum of the rows of `dout` that read it."""
    read = lambda table: _plain(table.astype(jnp.float32), ids, batched=0)[0]
    return list(jax.linear_transpose(lambda table: read(table).astype(like.dtype), like)(dout))


def _as_bags(route: str) -> Form:
    """Makes a route that takes each id for a bag of its own."""

    def form(like: Array, ids: Array, dout: Array) -> Sequence[Array]:
        bags = ids[..., None], dout, jnp.ones((*ids.shape, 1), jnp.float32)
        return bag_gradients.backward_kernel.routes[route](like, *bags, dtype=like.dtype)

    return form


def _batch_backward(args: Sequence[Array], dims: BatchAxes) -> Any:
    like, ids, dout = batch_in_front(args, dims)
    if not (joined := bag_kernels.stacked(like, ids)):
        return None
    return [backward_kernel.bind(*joined, dout)[0].reshape(like.shape)], [0]


def _backward_accelerator_route(call: Call, like: Any, ids: Any, dout: Any) -> str:
    route = bag_gradients.accelerator_route(call, like, ids, dout, dtype=like.dtype)
    return "in_chunks" if route == "in_chunks" else "in_blocks"


def _backward_cpu_route(call: Call, like: Any, ids: Any, dout: Any) -> str:
    """XLA would fill a float32 table, and then round all of it."""
    fits = call.native and like.dtype in calls.DTYPES and dout.size > 0
    return "native" if fits and not cpu_costs.is_tiny([like]) else "reference"


kernel = Kernel(
    "lookup",
    _plain,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
    mixes=lambda table, ids, batched: [table[batched]],
)
backward_kernel = Kernel(
    "lookup_backward",
    _backward,
    batch=_batch_backward,
    linear=True,
    cpu=_backward_cpu_route,
    accelerator=_backward_accelerator_route,
    routes={name: _as_bags(name) for name in ("in_blocks", "in_chunks")},
)


@backward_kernel.route("native")
def _native_backward(like: Array, ids: Array, dout: Array) -> list[Array]:
    return calls.call("bag_backward", [like], ids, dout)
