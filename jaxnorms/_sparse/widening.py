"""Runs an optimizer in float32 on parameters of 16 bits.

In their own dtype its sums would stall, and small steps and decays would round to nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxnorms._core.checks import is_array
from jaxnorms._rows.selected_rows import weakly_typed


def in_float32(inner: Any) -> optax.GradientTransformationExtraArgs:
    """`inner`, which sees a 16-bit leaf as a float32 one."""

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


def _is_narrow(x: Any) -> bool:
    has_dtype = is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    return has_dtype and x.dtype in (jnp.bfloat16, jnp.float16)


def _has_narrow(tree: Any) -> bool:
    return any(map(_is_narrow, jax.tree.leaves(tree)))


def _widened(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if is_array(x) and _is_narrow(x) else x


def _state_types(inner: Any, params: Any) -> Any:
    return jax.eval_shape(lambda: inner.init(params))


def _typed_like(state: Any, like: Any) -> Any:
    """Casts the leaves that have 16 bits on either side, so that a loop's carry keeps its types."""
    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(
        structure,
        [
            jnp.asarray(x, y.dtype) if _is_narrow(x) or _is_narrow(y) else x
            for x, y in zip(leaves, jax.tree.leaves(like), strict=True)
        ],
    )


def _for_parameter(grad: Any, param: Any, update: Any) -> Any:
    """An update that leaves its parameter's dtype as it is.

    optax.apply_if_finite needs it to have the gradient's dtype, but float16 has too little range.
    """
    if not _is_narrow(param) or grad is None:
        return update
    return update.astype(grad.dtype) if grad.dtype == jnp.bfloat16 else weakly_typed(update)
