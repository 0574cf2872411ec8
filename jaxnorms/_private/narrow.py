"""Matrix products of 16-bit factors, which an accelerator's tensor cores take at full speed."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import floats
from jaxnorms._private.factors import einsum

# `split_product` is off by at most this share of each product's size.
SPLIT_ERROR = 2.0**-15 * 1.01


def is_narrow(x: Array) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)


def can_split(a: Array, b: Array) -> bool:
    return (is_narrow(a) or is_narrow(b)) and floats.below_float64(a, b)


def wide_product(spec: str, x: Array, y: Array) -> Array:
    return einsum(spec, floats.widen(x, y.dtype), floats.widen(y, x.dtype))


def _on_tensor_cores(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(
        spec, x, y, precision=lax.Precision.DEFAULT, preferred_element_type=np.float32
    )


def product(spec: str, x: Array, y: Array) -> Array:
    """In float32, of two arrays of one 16-bit dtype. A CPU is faster if it widens them first.

    Only NVIDIA's cards are known to multiply float16 exactly. An AMD MI200 flushes its subnormals,
    and a TPU may round it to bfloat16.
    """
    narrow, wide = (functools.partial(f, spec) for f in (_on_tensor_cores, wide_product))
    elsewhere = narrow if x.dtype == jnp.bfloat16 else wide
    return lax.platform_dependent(x, y, cpu=wide, cuda=narrow, default=elsewhere)


def _in_parts(spec: str, x: Array, y: Array) -> Array:
    """This leaves out the product of the two low parts, which only float16 and float32 have."""
    xs, ys = ([v] if v.dtype == jnp.bfloat16 else floats.bfloat16_parts(v) for v in (x, y))
    pairs = [(xs[0], part) for part in ys] + [(low, ys[0]) for low in xs[1:]]
    return functools.reduce(jnp.add, (_on_tensor_cores(spec, *pair) for pair in pairs))


def split_product(spec: str, x: Array, y: Array) -> Array:
    """Of a 16-bit array and a float32 one, which an accelerator splits into bfloat16 parts."""
    forms = {"cpu": wide_product, "default": _in_parts}
    return lax.platform_dependent(x, y, **{k: functools.partial(f, spec) for k, f in forms.items()})
