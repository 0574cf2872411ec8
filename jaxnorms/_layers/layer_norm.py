"""Layer normalisation."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorms._core.checks import Axis, Checks
from jaxnorms._layers.layer_rule import apply_layer


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    axis: Axis = -1,
    *,
    eps: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Computes `rms_norm(x - mean(x), scale) + bias`, even where the mean dwarfs the spread.

    With `eps=0`, a constant slice gives `bias` and no gradient to `x`.

    Args:
        x: A real array. Integers and booleans are promoted to float.
        scale: An array with the shape of the normalised axes, or with the rank of `x` and a shape
            that broadcasts to it. It may be wider than `x`. None means 1.
        bias: An array like `scale`. None means 0.
        axis: The axes that one mean is taken over. None means all.
        eps: A number of 0 or more, or a traced scalar.
        where: Booleans that broadcast to `x`. Only the elements that it picks count in the
            statistics, and every element is normalised.
        dtype: The result's dtype, by default that of `x`. The result is rounded once.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> jaxnorms.layer_norm(jnp.array([29999.0, 30001.0]), eps=0)
        Array([-1.,  1.], dtype=float32)
    """
    return apply_layer(
        Checks("layer_norm"), x, {"scale": scale, "bias": bias}, axis, eps, dtype, where
    )
