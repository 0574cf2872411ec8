"""Gradients that are `SelectedRows`: taking them as `jax.grad` would, and adding them up."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, is_inexact, is_numeric_array
from jaxnorms._core.jaxprs import trace
from jaxnorms._rows.merge import merge_bags
from jaxnorms._rows.row_sums import row_terms
from jaxnorms._rows.selected_rows import (
    SelectedRows,
    assemble,
    is_sparse,
    sparse_leaf_name,
    with_values,
)
from jaxnorms._rows.trees import Counted, check_tree
from jaxnorms._sparse.arguments import Positions, call_pure, check_function, split_aux, table_names
from jaxnorms._sparse.probes import Interpreter, Read, Table, is_read, plain, probes_for

Tree = TypeVar("Tree")
# The length that a gradient is merged to.
Size = int | Literal["auto"] | None


def sparse_value_and_grad(
    fun: Callable[..., Any],
    sparse: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    max_rows: Any = None,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, except that the leaves chosen by `sparse` get a `SelectedRows`.

    The model needs no change. The loss may depend on a chosen leaf only by reading whole rows, as
    `table[ids]`, `jnp.take`, `embedding_bag` and the embedding layers of Flax and Equinox do, also
    inside `jit`, `vmap`, `checkpoint` and `scan`. Any other use that needs a gradient is an error.
    Leaves that are not floats get None. `fun` is traced, as under `jax.jit`.

    Args:
        fun: A function that returns a scalar, or with `has_aux` a scalar and anything else.
        sparse: A tree of booleans that is a prefix of the differentiated argument, or a function
            from a leaf's key path to a boolean. With several `argnums`, it describes their tuple.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns a pair.
        max_rows: The length to merge each sparse gradient to, in which more distinct ids give NaN
            values, and never a dropped row. `"auto"` is the smaller of the table's height and the
            number of ids read, which cannot overflow. With None there is one row for each id that
            is read, padding too. It may also be a prefix of the argument that holds these, or a
            function from a leaf's key path to one.

    Returns:
        A function that returns the result of `fun` and the gradient.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> step = jaxnorms.sparse_value_and_grad(loss, sparse=True)
        >>> value, grad = step(jnp.ones((1000, 2)), jnp.array([7, 3]))
        >>> value, grad.rows, grad.shape
        (Array(4., dtype=float32), Array([7, 3], dtype=int32), (1000, 2))
    """
    check = Checks("sparse_value_and_grad")
    return _transform(_Options(check, sparse, has_aux, max_rows, True), fun, argnums)


def sparse_grad(
    fun: Callable[..., Any],
    sparse: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    max_rows: Any = None,
) -> Callable[..., Any]:
    """`jax.grad`, except that the leaves chosen by `sparse` get a `SelectedRows`.

    Args:
        fun: As for `sparse_value_and_grad`.
        sparse: As for `sparse_value_and_grad`.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns a pair.
        max_rows: As for `sparse_value_and_grad`.

    Returns:
        A function that returns the gradient, or with `has_aux` the gradient and the second result.

    Examples:
        >>> params = {"table": jnp.ones((3, 1)), "scale": jnp.float32(2)}
        >>> loss = lambda p: p["scale"] * p["table"][jnp.array([2, 2])].sum()
        >>> grads = jaxnorms.sparse_grad(loss, {"table": True, "scale": False})(params)
        >>> grads["table"].to_dense().ravel(), grads["scale"]
        (Array([0., 0., 4.], dtype=float32), Array(2., dtype=float32))
    """
    options = _Options(Checks("sparse_grad"), sparse, has_aux, max_rows, False)
    value_and_grad = _transform(options, fun, argnums)

    @functools.wraps(fun)
    def grad(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def accumulate(total: Tree, grads: Any, scale: ArrayLike = 1.0) -> Tree:
    """Computes `total + scale * grads` for trees, with the shapes and dtypes of `total`.

    So `total` can be the carry of a `scan`. A `SelectedRows` in it is merged to the length that it
    has. More distinct ids than that give NaN values, and never a dropped row.

    Args:
        total: A pytree of arrays and `SelectedRows`, of float32 or wider. Zeros in place of each
            array of a gradient make a zero.
        grads: A pytree of that structure. It may be sparse where `total` is dense.
        scale: A real scalar.

    Returns:
        The new total.

    Examples:
        >>> total = jaxnorms.SelectedRows(jnp.array([7, -1]), jnp.array([1.0, 0.0]), height=9)
        >>> grad = jaxnorms.SelectedRows(jnp.array([7, 2, 7]), jnp.array([2.0, 4.0, 6.0]), height=9)
        >>> total = jaxnorms.accumulate(total, grad, 0.5)
        >>> total.rows, total.values
        (Array([2, 7], dtype=int32), Array([2., 5.], dtype=float32))
    """
    check = Checks("accumulate")
    if (factor := check.real("scale", scale)).shape:
        raise check.value_error(f"`scale` has shape {factor.shape}. Pass a scalar.")

    def add(path: Any, old: Any, new: Any) -> Any:
        name = f"`total{jax.tree_util.keystr(path)}`"
        if is_sparse(old) and not is_sparse(new):
            raise check.type_error(
                f"the gradient of {sparse_leaf_name(path)} is dense. Start from a dense total."
            )
        old, new = (x if is_sparse(x) else check.array("total", x) for x in (old, new))
        if not is_inexact(old.dtype) or old.dtype.itemsize < 4:
            raise check.type_error(
                f"{name} has dtype {old.dtype}, in which small terms would be lost. Start from "
                "zeros of float32 or wider, as with .astype(jnp.float32)."
            )
        if old.shape != new.shape:
            raise check.value_error(
                f"{name} has shape {old.shape} and its gradient {new.shape}. Make them alike."
            )
        scaled = lambda x: floats.times(x.astype(old.dtype), factor).astype(old.dtype)
        total = old + (with_values(new, scaled(new.values)) if is_sparse(new) else scaled(new))
        return total.merge(old.rows.shape[-1]) if is_sparse(old) else total

    return jax.tree.map_with_path(add, total, grads, is_leaf=is_sparse)


class _Options(NamedTuple):
    check: Checks
    sparse: Any
    has_aux: bool
    max_rows: Any
    gives_value: bool

    def checked_size(self, size: Any) -> Size:
        if not isinstance(size, str):
            return None if size is None else self.check.count("max_rows", size)
        if size != "auto":
            raise self.check.value_error(f"`max_rows` is {size!r}. Pass an int, 'auto' or None.")
        return "auto"

    def sizes(self, argument: Any) -> Callable[[Any], Size]:
        """Maps a table's key path to its `max_rows`."""
        # A tree of sizes can be callable too, if it is a copy of a model.
        if callable(self.max_rows) and type(self.max_rows) is not type(argument):
            return lambda path: self.checked_size(self.max_rows(path))
        is_none = lambda x: x is None
        try:
            spread = jax.tree.broadcast(self.max_rows, argument, is_none)
        except ValueError as error:
            raise self.check.value_error(
                "`max_rows` is not a prefix of the argument. Give it the argument's structure down "
                f"to each size, or pass a function of the key path. {error}"
            ) from None
        sizes = dict(jax.tree.leaves_with_path(spread, is_none))
        return lambda path: self.checked_size(sizes[path])


def _transform(
    options: _Options, fun: Callable[..., Any], argnums: Any
) -> Callable[..., tuple[Any, Any]]:
    check_function(options.check, fun)
    if not callable(options.max_rows):
        jax.tree.map(options.checked_size, options.max_rows)
    positions = Positions(options.check, "argnums", argnums)

    @functools.wraps(fun)
    def value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        of_chosen = lambda chosen: fun(*positions.replace(args, chosen), **kwargs)
        return _differentiate(options, of_chosen, positions.pick(args))

    return value_and_grad


def _differentiate(options: _Options, fun: Callable[[Any], Any], argument: Any) -> tuple[Any, Any]:
    check, has_aux = options.check, options.has_aux
    counted = Counted(check, argument, merge=False)
    names = table_names(check, argument, options.sparse)
    check_tree(check, argument)
    size_of = options.sizes(argument)
    leaves = list(enumerate(zip(counted.arrays, (names[i] for i in counted.places), strict=True)))
    tables = {i: Table(x, i, name) for i, (x, name) in leaves if name}
    dense = {i: x for i, (x, name) in leaves if not name}
    jaxpr, rebuild = trace(
        lambda arrays: call_pure(check, fun, counted.with_arrays(arrays)), counted.arrays
    )
    differentiated = [i == 0 for i in range(len(jaxpr.outvars))]

    def run(dense: dict[int, Array], probes: Any) -> tuple[Any, Any]:
        args = [(tables if i in tables else dense)[i] for i in range(len(leaves))]
        results, reads = Interpreter(check).run(jaxpr, args, probes, differentiated)
        results = list(map(plain, results))
        return split_aux(check, rebuild(iter(results)), has_aux)[0], (results, reads)

    probes = probes_for(jax.eval_shape(lambda: run(dense, None)[1][1]))
    (_, (results, reads)), (grads, read_grads) = jax.value_and_grad(run, (0, 1), has_aux=True)(
        dense, probes
    )
    found = list(zip(jax.tree.leaves(reads, is_read), jax.tree.leaves(read_grads), strict=True))
    given = 0 if options.gives_value else 1
    results[given:], done = _after(results[given:])
    for i, table in tables.items():
        own = [(read, g) for read, g in found if read.table == i]
        grads[i] = _table_rows(table.value, own, size_of(counted.paths[i]), done)
    gradient = counted.with_leaves([grads[i] for i in range(len(leaves))], keep_others=False)
    return rebuild(iter(results)), gradient


def _after(results: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The results, and for each a token that XLA can compute only once it has that result.

    XLA updates a table in place only if it can see that every read of it comes first.
    """

    def token(x: Array) -> Array:
        """Always false. It makes the table's write wait for its reads."""
        is_zero = x == jnp.zeros((), x.dtype)
        return is_zero.all() & (~is_zero).all()

    results = [lax.optimization_barrier(x) if is_numeric_array(x) else x for x in results]
    return results, [token(x) for x in results if is_numeric_array(x) and x.size]


def _table_rows(
    table: Array, reads: Sequence[tuple[Read, Array]], size: Size, after: Sequence[Array]
) -> SelectedRows:
    """`reads` has each read and its gradient. The result depends on the tokens `after`."""
    height = table.shape[0]
    if size == "auto":
        size = max(1, min(height, sum(_ids_read(table, *read) for read in reads)))
    parts = [_part(table, read, gradient, size, after) for read, gradient in reads]
    if size is not None and len(reads) == 1 and reads[0][0].weights is not None:
        return assemble(parts[0][0], parts[0][1], height, None, merged=True).astype(table.dtype)
    nothing = jnp.zeros(0, int), meshes.replicate(table[:0])
    rows, values = zip(*(parts or [nothing]), strict=True)
    if size is None:
        values = tuple(x.astype(table.dtype) for x in values)
    elif any(x.dtype != table.dtype for x in values):
        values = tuple(map(floats.widen, values))
    joined = SelectedRows(jnp.concatenate(rows), jnp.concatenate(values), height)
    return joined if size is None else joined.merge(size).astype(table.dtype)


def _gathered_axes(table: Array, *arrays: Any) -> tuple[Hashable, ...]:
    """In `shard_map`, a replicated table's gradient is the sum over the devices that read it."""
    return tuple(sorted(meshes.varying_axes(arrays) - meshes.varying_axes(table), key=str))


def _ids_read(table: Array, read: Read, gradient: Array) -> int:
    axes = _gathered_axes(table, read.ids, read.weights, gradient)
    return read.ids.size * math.prod(map(lax.axis_size, axes))


def _part(
    table: Array, read: Read, gradient: Array, size: int | None, after: Sequence[Array]
) -> Sequence[Array]:
    """Flat ids and values, from the gradient of one read. With a `size`, bags come merged."""
    ids, weights, gradient = jax.tree.map(meshes.replicate, (read.ids, read.weights, gradient))
    gradient = gradient if floats.is_complex(table.dtype) else gradient.real
    values = jnp.moveaxis(gradient, read.row_axes, range(-len(read.row_axes), 0))
    ids, weights, values = meshes.vary_together((ids, weights, values))
    for token in after:
        if meshes.varying_axes(token) <= meshes.varying_axes(ids):
            ids = jnp.where(token, -1, ids)
    if axes := _gathered_axes(table, values):
        ids, weights, values = lax.all_gather((ids, weights, values), axes, to="invarying")
    if weights is not None and size is not None:
        return merge_bags(ids, values, weights, table.shape[0], size)
    values = values if weights is None else row_terms(values, weights)
    rows, values = ids.ravel(), values.reshape(math.prod(ids.shape), *table.shape[1:])
    # Whatever looks at the values alone, such as `apply_if_finite`, must not see the padding's.
    real = lax.expand_dims((rows >= 0) & (rows < table.shape[0]), range(1, values.ndim))
    return rows, jnp.where(real, values.astype(table.dtype), 0)
