"""Derivatives of a function of arrays, in the forms that a primitive's rules need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxnorms._core import floats


def jvp_of_moving(
    fun: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]
) -> Any:
    """`jax.jvp` along the tangents that are not symbolic zeros. XLA would multiply zeros out."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    at = lambda chosen: fun(*(chosen.get(i, x) for i, x in enumerate(primals)))
    return jax.jvp(at, [{i: primals[i] for i in moving}], [moving])


def jvp_at_finite(
    fun: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]
) -> Any:
    """`jvp_of_moving`, with ones that do not move in place of the NaNs and infinities."""
    return jvp_of_moving(lambda *xs: fun(*map(floats.finite_or_one, xs)), primals, tangents)


def still_unless_finite(x: Array) -> Array:
    """`x`, with no derivative where it is not finite.

    A second derivative is transposed, perhaps for a masked slice, whose zero would meet that NaN.
    """
    return jnp.where(jnp.isfinite(x), x, jax.lax.stop_gradient(x))


def transposed(
    fun: Callable[..., Any], cotangents: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    """The transpose rule of a function that is linear where JAX asks: its pullback at zero."""
    unknown = {i: x for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    zeros = {i: ad.zeros_like_aval(x.aval) for i, x in unknown.items()}
    at = lambda chosen: fun(*(chosen.get(i, x) for i, x in enumerate(operands)))
    (found,) = jax.vjp(at, zeros)[1]([*map(ad.instantiate_zeros, cotangents)])
    return [found.get(i) for i in range(len(operands))]
