"""`jax.grad` for models with embedding tables, whose gradients it returns as `SelectedRows`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxnorms._core.checks import Checks
from jaxnorms._core.walker import trace
from jaxnorms._rows.trees import Counted, check_tree
from jaxnorms._sparse.arguments import Positions, call_pure, check_function, split_aux, table_names
from jaxnorms._sparse.probes import Interpreter, Table, is_read, plain, probes_for
from jaxnorms._sparse.table_gradient import Size, finished, rows_of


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
    results[given:], done = finished(results[given:])
    for i, table in tables.items():
        own = [(read, g) for read, g in found if read.table == i]
        grads[i] = rows_of(table.value, own, size_of(counted.key_path(i)), done)
    gradient = counted.with_leaves([grads[i] for i in range(len(leaves))], keep_others=False)
    return rebuild(iter(results)), gradient
