"""Lower bounds on squared distances from one matrix product. docs/search.md has the proof."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._search.matmul_distances import matmul

# The centre is the median of about this many queries.
SAMPLE = 15


def centre_of(x: Array) -> Array:
    """A point among the queries. Any would do, but a bound is looser the further off it is."""
    sample = jnp.sort(x[:: max(1, len(x) // SAMPLE)], axis=0)
    middle = sample[len(sample) // 2][None]
    return jnp.where(jnp.isfinite(middle), middle, 0)


def lower_bounds(x: Array, y: Array, centre: Array, narrow_products: bool) -> Array:
    """No more than each squared distance as the plain search rounds it, or NaN if `y` holds NaN."""
    info, features = jnp.finfo(x.dtype), x.shape[1]
    x, y = x - centre, y - centre
    x_squares, y_squares = jnp.square(x).sum(1)[:, None], jnp.square(y).sum(1)[None]
    narrow = narrow_products and x.dtype == np.float32
    products, error = _narrow_products(x, y) if narrow else _products(x, y)
    # The squares and the centring round too, and so does the plain search's own sum.
    kept = 1 - error - (features / 2 + 8) * float(info.eps)
    plain = 1 - (features / 2 + 4) * float(info.eps)
    flushed = 8 * features * float(info.tiny)
    bounds = (kept * x_squares - flushed + kept * y_squares - 2 * products) * plain
    # Near the end of the range the formula could overflow. Such a point is far from a query that
    # is well within the range, and of any other query nothing is known.
    far = float(info.max) / 256
    bounds = jnp.where(y_squares > far, far / 4, bounds)
    return jnp.where((x_squares < far / 16) | jnp.isnan(y_squares), bounds, 0)


def _products(x: Array, y: Array) -> tuple[Array, float]:
    """`x @ y.T`, and a bound on its error as a share of `|x| * |y|`."""
    return matmul(x, y.T), (x.shape[1] / 2 + 1) * float(jnp.finfo(x.dtype).eps)


def _narrow_products(x: Array, y: Array) -> tuple[Array, float]:
    """As `_products`, from a high and a low bfloat16 part of each value.

    Their products are exact in float32, and in TF32 or any other format that the platform may
    choose. Tensor cores may truncate a sum, so each addition is allowed a whole unit of error.
    """
    (x_high, x_low), (y_high, y_low) = floats.bfloat16_parts(x), floats.bfloat16_parts(y)
    left = jnp.concatenate([x_high, x_high, x_low], 1)
    right = jnp.concatenate([y_high, y_low, y_high], 1)
    products = jnp.matmul(
        left, right.T, precision=lax.Precision.DEFAULT, preferred_element_type=np.float32
    )
    return products, 2.0**-14 + 1.02 * left.shape[1] * 2.0**-23
