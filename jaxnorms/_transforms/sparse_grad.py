"""`jax.grad` for models with embedding tables, whose gradients it returns as `SelectedRows`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._common import floats, meshes
from jaxnorms._common.checks import Checks
from jaxnorms._sparse.selected_rows import SelectedRows
from jaxnorms._transforms.arguments import Positions, check_function, split_aux, table_names
from jaxnorms._transforms.probes import Interpreter, Read, Table, is_read, plain, probes_for
from jaxnorms._transforms.walker import trace


def sparse_value_and_grad(
    fun: Callable[..., Any], sparse: Any, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, except that the leaves chosen by `sparse` get a `SelectedRows`.

    The model needs no change. It may reach a chosen leaf only by reading whole rows, as
    `table[ids]`, `jnp.take` and the embedding layers of Flax and Equinox do, also inside `jit`,
    `vmap`, `checkpoint` and `scan`. Any other use is an error. `fun` is traced, as under `jax.jit`.

    Args:
        fun: A function that returns a scalar, or with `has_aux` a scalar and anything else.
        sparse: A tree of booleans that is a prefix of the differentiated argument, or a function
            from a leaf's key path to a boolean. With several `argnums`, it describes their tuple.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns a pair.

    Returns:
        A function that returns the result of `fun` and the gradient.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> step = jaxnorms.sparse_value_and_grad(loss, sparse=True)
        >>> value, grad = step(jnp.ones((1000, 2)), jnp.array([7, 3]))
        >>> value, grad.rows, grad.shape
        (Array(4., dtype=float32), Array([7, 3], dtype=int32), (1000, 2))
    """
    return _transform(Checks("sparse_value_and_grad"), fun, sparse, argnums, has_aux)


def sparse_grad(
    fun: Callable[..., Any], sparse: Any, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad`, except that the leaves chosen by `sparse` get a `SelectedRows`.

    Args:
        fun: As for `sparse_value_and_grad`.
        sparse: As for `sparse_value_and_grad`.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns a pair.

    Returns:
        A function that returns the gradient, or with `has_aux` the gradient and the second result.

    Examples:
        >>> params = {"table": jnp.ones((3, 1)), "scale": jnp.float32(2)}
        >>> loss = lambda p: p["scale"] * p["table"][jnp.array([2, 2])].sum()
        >>> grads = jaxnorms.sparse_grad(loss, {"table": True, "scale": False})(params)
        >>> grads["table"].to_dense().ravel(), grads["scale"]
        (Array([0., 0., 4.], dtype=float32), Array(2., dtype=float32))
    """
    value_and_grad = _transform(Checks("sparse_grad"), fun, sparse, argnums, has_aux)

    @functools.wraps(fun)
    def grad(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def _transform(
    check: Checks, fun: Callable[..., Any], sparse: Any, argnums: Any, has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    check_function(check, fun)
    positions = Positions(check, "argnums", argnums)

    @functools.wraps(fun)
    def value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        of_chosen = lambda chosen: fun(*positions.replace(args, chosen), **kwargs)
        return _differentiate(check, of_chosen, positions.pick(args), sparse, has_aux)

    return value_and_grad


def _differentiate(
    check: Checks, fun: Callable[[Any], Any], argument: Any, sparse: Any, has_aux: bool
) -> tuple[Any, Any]:
    names = table_names(check, argument, sparse)
    leaves, treedef = jax.tree.flatten(argument)
    tables = {i: Table(jnp.asarray(leaves[i]), i, name) for i, name in enumerate(names) if name}
    dense = {i: leaf for i, leaf in enumerate(leaves) if i not in tables}
    jaxpr, rebuild = trace(fun, argument)

    def run(dense: dict[int, Array], probes: Any) -> tuple[Any, Any]:
        args = [(tables if i in tables else dense)[i] for i in range(len(leaves))]
        results, reads = Interpreter(check).run(jaxpr, args, probes)
        result = rebuild(map(plain, results))
        return split_aux(check, result, has_aux)[0], (result, reads)

    probes = probes_for(jax.eval_shape(lambda: run(dense, None)[1][1]))
    (_, (result, reads)), (grads, read_grads) = jax.value_and_grad(run, (0, 1), has_aux=True)(
        dense, probes
    )
    found = list(zip(jax.tree.leaves(reads, is_read), jax.tree.leaves(read_grads), strict=True))
    for i, table in tables.items():
        parts = [_rows(table.value, read, g) for read, g in found if read.table == i]
        nothing = jnp.zeros(0, int), table.value[:0]
        rows, values = map(jnp.concatenate, zip(*(parts or [nothing]), strict=True))
        grads[i] = SelectedRows(rows, values, table.value.shape[0])
    return result, jax.tree.unflatten(treedef, [grads[i] for i in range(len(leaves))])


def _rows(table: Array, read: Read, gradient: Array) -> tuple[Array, Array]:
    """Flat ids and values, from the gradient of one read."""
    ids, gradient = meshes.replicate(read.ids), meshes.replicate(gradient)
    gradient = gradient if floats.is_complex(table.dtype) else gradient.real
    values = jnp.moveaxis(gradient, read.row_axes, range(-len(read.row_axes), 0))
    values = values.reshape(math.prod(ids.shape), *table.shape[1:]).astype(table.dtype)
    rows, values = meshes.vary_together((ids.ravel(), values))
    # Whatever looks at the values alone, such as `apply_if_finite`, must not see the padding's.
    real = (rows >= 0) & (rows < table.shape[0])
    values = jnp.where(lax.expand_dims(real, range(1, values.ndim)), values, 0)
    # In `shard_map`, the gradient of a replicated table is the sum over the devices that read it.
    if axes := tuple(sorted(meshes.varying_axes(values) - meshes.varying_axes(table), key=str)):
        return lax.all_gather((rows, values), axes, tiled=True, to="invarying")
    return rows, values
