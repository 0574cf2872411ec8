"""What the ops on two sets of points share: their arguments, and how they are batched."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorms._common import floats, meshes
from jaxnorms._common.axes import BatchAxes
from jaxnorms._common.checks import Checks
from jaxnorms._kernels.pairs import batch_pairs
from jaxnorms._kernels.primitive import Kernel
from jaxnorms._ops._rules import compiled, in_forward_mode


def is_exact(check: Checks, method: Any) -> bool:
    return check.choice("method", method, ("exact", "matmul")) == "exact"


def point_arguments(
    check: Checks, x: Any, y: Any, dtype: DTypeLike | None, *, y_name: str, x_is_matrix: bool
) -> tuple[np.dtype, Array, Array]:
    """Returns the result's dtype, and both sets as real points of one wide dtype."""
    x, y = check.float_pair(("x", y_name), x, y)
    if y.ndim != 2 or (x.ndim != 2 if x_is_matrix else x.ndim == 0):
        raise check.value_error(
            f"`x` has shape {x.shape} and `{y_name}` has shape {y.shape}. Reshape them to "
            f"({'N' if x_is_matrix else '...'}, D) and (M, D), or use jax.vmap for more axes."
        )
    if x.shape[-1] != y.shape[-1]:
        raise check.value_error(
            f"`x` of shape {x.shape} and `{y_name}` of shape {y.shape} have different numbers of "
            "features. Give both the same last axis."
        )
    dtype = check.dtype(dtype, floats.real_dtype(x.dtype))

    def real_points(points: Array) -> Array:
        points = floats.widen(meshes.unshard(points, -1), dtype)
        if floats.is_complex(points.dtype):
            return jnp.concatenate([points.real, points.imag], -1)
        return points

    # Every point meets every other, so on an Explicit mesh only one of the sets can stay split.
    split = any(meshes.spec_of(x)[:-1]) or not x_is_matrix
    return dtype, real_points(x), real_points(meshes.unshard(y, 0) if split else y)


def call_on_points(rule: jax.custom_vjp, how: Any, *arrays: Array, pairs: bool) -> list[Array]:
    """As `call`, for a rule of `x`, `y` and perhaps more, whose results are per point or per pair.

    `vmap` of a `custom_vjp` gives each member of the batch its own gradient for a shared `y`, and
    then adds them up. This takes the batch for more points before the rule is differentiated.
    """
    return _kernel.bind(*arrays, rule=rule, how=how, twin=in_forward_mode(), pairs=pairs)


def _run(*arrays: Array, rule: jax.custom_vjp, how: Any, twin: bool, pairs: bool) -> list[Array]:
    return jax.tree.leaves(compiled(rule, twin)(how, *arrays))


def _batch(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
    if params["pairs"]:
        if joined := batch_pairs(lambda x, y: _kernel.bind(x, y, **params)[0], args, dims):
            return joined
    elif all(dim is None for dim in dims[1:]):
        results = _kernel.bind(jnp.moveaxis(args[0], dims[0] or 0, 0), *args[1:], **params)
        return results, [0] * len(results)
    results = jax.vmap(functools.partial(_run, **params), tuple(dims))(*args)
    return results, [0] * len(results)


_kernel = Kernel("points", _run, batch=_batch)
