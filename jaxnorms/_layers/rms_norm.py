"""RMS normalisation."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis, Checks
from jaxnorms._layers.layer_rule import apply_layer


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    axis: Axis = -1,
    *,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `x * rsqrt(mean(x**2) + eps) * scale`, even where the squares leave the range.

    With `eps=0`, a slice of zeros gives zeros and no gradient to `x`.

    Args:
        x: A real array. Integers and booleans are promoted to float.
        scale: An array with the shape of the normalised axes, or with the rank of `x` and a shape
            that broadcasts to it. It may be wider than `x`. None means 1.
        axis: The axes that one mean is taken over. None means all.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        dtype: The result's dtype, by default that of `x`. The result is rounded once.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> jaxnorms.rms_norm(jnp.array([-2.0, 2.0]) * 2.0**100, jnp.array([1.0, 3.0]))
        Array([-1.,  3.], dtype=float32)
    """
    return apply_layer(Checks("rms_norm"), x, {"scale": scale}, axis, eps, dtype, where)
