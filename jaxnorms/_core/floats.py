"""Elementwise arithmetic that treats real and complex arrays of any precision alike."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

# Each product of two 16-bit floats is exact in float32, but a tensor core may truncate where it
# adds. It aligns four products or more, and the sum so far, to the largest of them, and each of
# those and the result may then lose a whole unit. That is at most this many roundings a product.
TENSOR_CORE_ROUNDINGS = 3


@functools.cache
def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


@functools.cache
def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def wide_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The real dtype to compute in: float32, or float64 if one of `dtypes` is that precise."""
    return np.dtype("f8" if any(real_dtype(np.dtype(d)).itemsize == 8 for d in dtypes) else "f4")


def is_narrow(x: Any) -> bool:
    """Whether this is an array of 16-bit floats, or the type of one."""
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def below_float64(*arrays: Any) -> bool:
    """Whether the arrays are computed in float32, so that float64 has range and digits to spare."""
    return wide_dtype(*(x.dtype for x in arrays)) == np.float32


def widen(x: Array, at_least: DTypeLike = np.float32) -> Array:
    """Converts `x` to the precision to compute in. Complex input stays complex."""
    dtype = wide_dtype(x.dtype, at_least)
    return convert(x, np.result_type(dtype, 1j) if is_complex(x.dtype) else dtype)


def convert(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, of the very 16 bits that `x` would have in memory.

    XLA's GPU pipeline drops a cast to 16 bits that is widened again, but only for the readers that
    it fuses with that cast. A norm could then be of other numbers than those that it scales.
    """
    is_widened = is_narrow(x) and x.dtype != dtype and isinstance(x, jax.core.Tracer)
    return lax.convert_element_type(_rounding.bind(x) if is_widened else x, dtype)


def pin(x: Array) -> Array:
    """`x` in a form that XLA may fuse but cannot look into.

    It would rewrite `(v * constant) * factor` as `v * (constant * factor)`, which can overflow.
    """
    if is_complex(x.dtype):
        return lax.complex(pin(x.real), pin(x.imag))
    info = jnp.finfo(x.dtype)
    # The spare bit of exponent changes no value. Without it, XLA's GPU pipeline would recognise the
    # operation as one that does nothing, and remove it.
    return lax.reduce_precision(x, info.nexp + 1, info.nmant)


def rounded(x: Array) -> Array:
    """`x`, rounded to its own dtype even where XLA would keep a 16-bit result in float32."""
    return pin(x) if x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating) else x


# This is `pin` where a cast needs it and it is free, which on a CPU is neither.
_rounding = Primitive("jaxnorms_rounding")
_rounding.def_impl(lambda x: x)
_rounding.def_abstract_eval(lambda x: x)
mlir.register_lowering(_rounding, mlir.lower_fun(pin, multiple_results=False))
mlir.register_lowering(_rounding, lambda ctx, x: [x], platform="cpu")
ad.deflinear2(_rounding, lambda cotangent, _: [cotangent])
batching.defvectorized(_rounding)


def bfloat16_parts(x: Array) -> list[Array]:
    """A high and a low part, whose sum misses at most `2**-16` of each value."""
    x = widen(x)
    # XLA may skip the rounding of a cast that is undone, but never this one.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return [high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)]


def offset(x: Array, y: Array) -> Array:
    """`x - y`, and exactly 0 where they are equal, for a slope that jumps there.

    If the program computes `x` as a product, XLA may join that to the subtraction, which then gives
    the product's rounding error. A comparison always sees the rounded product.
    """
    difference = x - y
    return difference - lax.stop_gradient(jnp.where(x == y, difference, 0))


def integer_difference(x: Any, y: Any, dtype: np.dtype) -> Array:
    """`x - y` as a float, for integers that it would round. No dtype need hold them both.

    Their digits of 16 bits are subtracted exactly. The sum of those rounds only once it is large.
    """

    def digit(v: Any, place: int) -> Array:
        last = max(0, v.dtype.itemsize // 2 - 1)
        if place > last:
            return jnp.zeros((), dtype)
        shifted = v >> 16 * place
        return jnp.asarray((shifted if place == last else shifted & 0xFFFF).astype(dtype))

    places = range(max(x.dtype.itemsize, y.dtype.itemsize) // 2)
    digits = [pin(digit(x, place) - digit(y, place)) for place in reversed(places)]
    return functools.reduce(lambda high, low: high * 65536 + low, digits)


def power_of_two_below(x: Array) -> Array:
    """The largest power of two that is at most `x`, for `x > 0`. Dividing by it rounds nothing."""
    info, word = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    exponent = lax.bitcast_convert_type(x, word) & word.type(-1 << info.nmant)
    return lax.bitcast_convert_type(exponent, x.dtype)


def times(x: Array, *factors: Array) -> Array:
    """`x` times each real factor in turn, in the wide precision of both."""
    x = widen(x, factors[0].dtype)
    if is_complex(x.dtype):
        # A complex product would turn one infinite part into two NaNs.
        return lax.complex(times(x.real, *factors), times(x.imag, *factors))
    for factor in factors:
        x = pin(x) * factor.astype(x.dtype)
    return x


@jax.custom_jvp
def chain(slope: Array, dout: Array) -> Array:
    """`slope * dout` for a real cotangent. It is zero where that is, whatever the slope."""
    slope = widen(slope, dout.dtype)
    if is_complex(slope.dtype):
        return lax.complex(chain(slope.real, dout), chain(slope.imag, dout))
    # The slope's bits are cleared. A `where` would take a CPU up to 4 times as long on short rows.
    dout, word = dout.astype(slope.dtype), np.dtype(f"i{slope.dtype.itemsize}")
    kept = -jnp.minimum(lax.bitcast_convert_type(abs(dout), word), 1)
    bits = lax.bitcast_convert_type(slope, word) & kept
    return lax.bitcast_convert_type(bits, slope.dtype) * dout


@chain.defjvp
def _chain_jvp(args: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.jvp(lambda slope, dout: times(masked(slope, dout), dout), args, tangents)


def divide(x: Array, divisor: Array) -> Array:
    """`x` over a real `divisor`, in the wide precision of both."""
    x = widen(x, divisor.dtype)
    if is_complex(x.dtype):
        return lax.complex(divide(x.real, divisor), divide(x.imag, divisor))
    return pin(x) / divisor.astype(x.dtype)


def quotient(total: Array, count: Array) -> Array:
    """`divide`, but exact wherever the dtype holds the quotient, as for the mean of ones.

    XLA multiplies by the reciprocal of a constant, and a GPU's division is up to two units off.
    Products of halves are exact, so they give the remainder, which corrects the first estimate.
    """
    estimate = divide(total, count)
    if is_complex(estimate.dtype):
        return lax.complex(quotient(total.real, count), quotient(total.imag, count))
    info, count = jnp.finfo(estimate.dtype), count.astype(estimate.dtype)

    def halves(x: Array) -> tuple[Array, Array]:
        high = lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
        return high, x - high

    remainder = widen(total, count.dtype)
    for a, b in itertools.product(halves(estimate), halves(count)):
        remainder = pin(remainder - a * b)
    # Near either end of the range, the products could overflow or be flushed.
    large_enough = jnp.minimum(abs(estimate), abs(total)) > float(info.tiny) / float(info.eps) ** 2
    correction = jnp.where(large_enough, finite_part(remainder / count), 0)
    return estimate + lax.stop_gradient(correction)


def inverse_or_zero(x: Array) -> Array:
    """A subnormal, which a GPU keeps, is taken for zero, since its inverse may not fit."""
    is_zero = abs(x) < jnp.finfo(x.dtype).tiny
    # The inner `where` keeps the derivative finite at zero.
    return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))


def masked(x: Array, *weights: Array) -> Array:
    """`x`, with zeros for its NaNs and infinities where all the `weights` are zero.

    Those are mostly cotangents. Finite values stay, since they are a product's derivative with
    respect to the cotangent, which forward mode and second derivatives are made from.
    """
    unused = functools.reduce(jnp.logical_and, [weight == 0 for weight in weights])
    return jnp.where(unused & ~jnp.isfinite(x), 0, x)


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def finite_or_one(x: Array) -> Array:
    """A stand-in that is safe to divide by. Integers and booleans stay as they are."""
    return (
        jnp.where(jnp.isfinite(x), x, 1) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else x
    )


def nan_if_infinite(x: Array) -> Array:
    """0 where `x` is finite, and NaN elsewhere. It has no derivative."""
    return lax.stop_gradient(x - x)


def real_product(a: Array, b: Array) -> Array:
    """The real part of `a * b`. This is how JAX pairs a cotangent with a tangent."""
    a, b = widen(a, b.dtype), widen(b, a.dtype)
    return a.real * b.real - a.imag * b.imag if is_complex(a.dtype) else a * b


def squared_abs(x: Array) -> Array:
    return real_product(x.conj(), x)


def sign(x: Array) -> Array:
    """`x / abs(x)`, and 0 at 0. Unlike `jnp.sign`, it has the right derivative for complex `x`."""
    if not is_complex(x.dtype):
        return lax.sign(x)
    # The size of a number near the dtype's limits, or the inverse of that, may not fit it.
    largest = lax.stop_gradient(jnp.maximum(abs(x.real), abs(x.imag)))
    scale = jnp.where(largest > 2.0**32, 2.0**-16, jnp.ones_like(largest))
    scaled = times(jnp.where(x == 0, 1, x), scale)
    return jnp.where(x == 0, 0, divide(scaled, jnp.abs(scaled)))


def nan_unless(valid: Array, x: Array) -> Array:
    """`x` or NaN, by the scalar `valid`. A NumPy NaN does not set off `jax_debug_nans`."""
    return x * lax.select(valid, np.ones((), x.dtype), np.full((), np.nan, x.dtype))
