"""The optax transformations for embedding tables."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._core import floats, meshes
from jaxnorms._core.checks import Checks, is_array
from jaxnorms._core.norm import safe_sqrt
from jaxnorms._rows.selected_rows import is_sparse, sparse_leaf_name, weakly_typed
from jaxnorms._rows.trees import check_gradients, is_bcoo, is_whole, with_gradient
from jaxnorms._sparse import lazy as _lazy


def lazy(
    inner: optax.GradientTransformation, *, shards: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer touch only the rows that a `SelectedRows` gradient names.

    Such a gradient gives a `SelectedRows` update, which `optax.apply_updates` applies. Dense leaves
    get exactly what `inner` gives. Step counts are global, and weight decay reaches only the rows
    that were hit. An optimizer that mixes rows, such as `optax.lamb`, is an error.
    So is one that must visit every row again, such as `optax.contrib.sam`.

    For a 16-bit leaf, dense or sparse, `inner` gets float32 parameters and gradients, and its state
    is made in float32. Put every step that scales or decays inside, schedules too.

    Args:
        inner: The optimizer. Its state keeps its structure, and it gets any extra arguments.
        shards: On an Auto mesh, how many ways the tables are split by rows, so that their state can
            stay on its device. An Explicit mesh says so itself. It changes no result.

    Returns:
        A gradient transformation.

    Examples:
        >>> table, optimizer = jnp.zeros(3), jaxnorms.optim.lazy(optax.sgd(0.5))
        >>> grad = jaxnorms.SelectedRows(jnp.array([2]), jnp.array([4.0]), height=3)
        >>> update, _ = optimizer.update(grad, optimizer.init(table), table)
        >>> optax.apply_updates(table, update)
        Array([ 0.,  0., -2.], dtype=float32)
    """
    inner = _in_float32(optax.with_extra_args_support(_lazy.check.optimizer(inner)))
    shards = None if shards is None else _lazy.check.count("shards", shards)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        step: Any = functools.partial(inner.update, **extra_args)
        check_gradients(_lazy.check, updates)
        leaves = jax.tree.leaves_with_path(updates, is_whole)
        for path in (path for path, x in leaves if is_bcoo(x)):
            raise _lazy.check.type_error(
                f"{sparse_leaf_name(path)} is a BCOO or BCSR array, whose indices an optimizer "
                "would change. Pass its .todense(), or train its .data."
            )
        if not any(is_sparse(x) for _, x in leaves):
            return step(updates, state, params)
        params = None if params is None else with_gradient(updates, params)
        return _lazy.lazy_update(inner.init, step, updates, state, params, shards)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule, *, initial: ArrayLike = 0.0, eps: ArrayLike = 1e-10
) -> optax.GradientTransformation:
    """Adagrad with one accumulator for each row, as TorchRec trains its tables.

    A step adds the mean of a row's squared gradients to its accumulator `a`, and moves the row by
    `-learning_rate * g / (sqrt(a) + eps)`. For sparse gradients, put it inside `lazy`.

    Args:
        learning_rate: A number or a schedule.
        initial: The accumulators' first value, 0 or more. They are float32 or wider.
        eps: A number of 0 or more.

    Returns:
        A gradient transformation, whose state has the structure of `optax.adagrad`'s.

    Examples:
        >>> optimizer = jaxnorms.optim.rowwise_adagrad(1.0)
        >>> grads = jnp.array([[0.0, 0.0, 0.0, 6.0]])
        >>> updates, state = optimizer.update(grads, optimizer.init(grads))
        >>> updates[0, 3], state[0].sum_of_squares
        (Array(-2., dtype=float32), Array([9.], dtype=float32))
    """
    check = Checks("optim.rowwise_adagrad")
    for name, value in {"initial": initial, "eps": eps}.items():
        check.threshold(name, value, jnp.float32, zero_ok=True)

    def mean_square(x: Array) -> Array:
        return floats.squared_abs(jnp.asarray(x)).mean(range(1, jnp.ndim(x)))

    def added(g: Array, total: Array) -> Array:
        return jnp.add(*meshes.split_alike((total, mean_square(g).astype(total.dtype))))

    def scaled(g: Array, total: Array) -> Array:
        inverse = floats.inverse_or_zero(safe_sqrt(total) + jnp.asarray(eps, total.dtype))
        return floats.times(
            *meshes.split_alike((g, lax.expand_dims(inverse, range(1, jnp.ndim(g)))))
        )

    def init(params: Any) -> optax.ScaleByRssState:
        def start(x: Array) -> Array:
            rows = jnp.real(x).max(range(1, jnp.ndim(x)), initial=0)  # This is sharded as `x` is.
            return jnp.full_like(rows, initial, floats.wide_dtype(rows.dtype))

        return optax.ScaleByRssState(jax.tree.map(start, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if any(map(is_sparse, jax.tree.leaves(updates, is_sparse))):
            raise check.type_error("a gradient is sparse. Wrap the optimizer in optim.lazy.")
        check_gradients(check, updates)
        totals = jax.tree.map(added, updates, state.sum_of_squares)
        return jax.tree.map(scaled, updates, totals), optax.ScaleByRssState(totals)

    rate = optax.scale_by_learning_rate(learning_rate)
    return _in_float32(optax.chain(optax.GradientTransformation(init, update), rate))


def _in_float32(inner: Any) -> optax.GradientTransformationExtraArgs:
    """`inner`, which sees a 16-bit leaf as a float32 one.

    In their own dtype its sums would stall, and small steps and decays would round to nothing.
    """

    def init(params: Any) -> Any:
        # Widening copies a table, so it is done only for a state that would have 16 bits.
        if _has_narrow(params) and _has_narrow(_state_types(inner, params)):
            params = jax.tree.map(_widened, params)
        return inner.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        grads, weights = updates, updates if params is None else params
        if not _has_narrow(weights):
            return inner.update(grads, state, params, **extra_args)
        wide_grads, wide_weights = (jax.tree.map(_widened, x) for x in (grads, weights))
        wide_state = state
        if _has_narrow(state):  # It was stored so, or `inner` asks for that.
            wide_state = _typed_like(state, _state_types(inner, wide_weights))
        wide_params = None if params is None else wide_weights
        updates, new = inner.update(wide_grads, wide_state, wide_params, **extra_args)
        updates = jax.tree.map(_for_parameter, grads, weights, updates, is_leaf=lambda x: x is None)
        return updates, _typed_like(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _has_narrow(tree: Any) -> bool:
    return any(map(floats.is_narrow, jax.tree.leaves(tree)))


def _widened(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if is_array(x) and floats.is_narrow(x) else x


def _state_types(inner: Any, params: Any) -> Any:
    return jax.eval_shape(lambda: inner.init(params))


def _typed_like(state: Any, like: Any) -> Any:
    """Casts the leaves that have 16 bits on either side, so that a loop's carry keeps its types."""
    leaves, structure = jax.tree.flatten(state)
    cast = lambda x, y: jnp.asarray(x, y.dtype) if _has_narrow((x, y)) else x
    return jax.tree.unflatten(structure, map(cast, leaves, jax.tree.leaves(like)))


def _for_parameter(grad: Any, param: Any, update: Any) -> Any:
    """An update that leaves its parameter's dtype as it is.

    optax.apply_if_finite needs it to have the gradient's dtype, but float16 has too little range.
    """
    if not floats.is_narrow(param) or grad is None:
        return update
    return update.astype(grad.dtype) if grad.dtype == jnp.bfloat16 else weakly_typed(update)
