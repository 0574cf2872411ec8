"""Programs in which a native call could cost far more than it gains."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check_relative, jitted, native_scratch, normal, race, temporary_bytes

import jaxnorms as jn

BIG, POINTS, CODES, SETS = (3000, 2100), (4096, 64), (1024, 64), (20_000, 3, 128)


def _norm(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return jnp.sqrt(jnp.sum(jnp.square(x.astype("f4")), axis, keepdims=keepdims)).astype(x.dtype)


def _pairs(x: Any, y: Any) -> Any:
    return jnp.sum(jnp.square(x[:, None] - y), -1)


def _least(x: Any, y: Any) -> Any:
    return _pairs(x, y).min(1)


def _nearest(x: Any, y: Any) -> Any:
    return jn.nearest(x, y)[1]


_NORMS, _PAIRS = (jn.l2_norm, _norm), (jn.pairwise_squared_l2_distance, _pairs)
_L1 = jn.l1_norm, lambda x: jnp.abs(x).sum()

# Our op and the plain one, the program around either, and the shapes of its arguments.
CORNERS: dict[str, tuple[Any, ...]] = {
    "l2_norm(a - b)": (_NORMS, lambda f, a, b: f(a - b), BIG, BIG),
    "the same in bfloat16": (_NORMS, lambda f, a, b: f(a - b), BIG, BIG),
    "the same in a jitted helper": (_NORMS, lambda f, a, b: jax.jit(f)(a - b), BIG, BIG),
    "l1_norm((a - b).ravel())": (_L1, lambda f, a, b: f((a - b).ravel()), BIG, BIG),
    "l1_norm in a jitted helper": (_L1, lambda f, a, b: jax.jit(f)(a - b), BIG, BIG),
    "l1_norm(log1p(a * a))": (_L1, lambda f, a: f(jnp.log1p(a * a)), BIG),
    "l2_norm(x[:, None] - y, -1)": (_NORMS, lambda f, x, y: f(x[:, None] - y, -1), POINTS, CODES),
    "l2_normalize of 8 x 4 in a scan": (
        (jn.l2_normalize, lambda x: x / _norm(x, -1, True)),
        jax.lax.map,
        (1000, 8, 4),
    ),
    "pairwise of 20,000 sets of 3": (_PAIRS, lambda f, x: jax.vmap(f)(x, x), SETS),
    "nearest of 4 codes for each set": (
        (_nearest, _least),
        lambda f, x, y: jax.vmap(f)(x, y),
        SETS,
        (20_000, 4, 128),
    ),
    "pairwise 2 x 2 of 2e6 features": (
        _PAIRS,
        lambda f, x, y: f(x, y),
        (2, 2_000_000),
        (2, 2_000_000),
    ),
    "grad of vmap(nearest), shared codes": (
        (_nearest, _least),
        lambda f, x, y: jax.grad(lambda y: jax.vmap(f, (0, None))(x[:, None], y).sum())(y),
        POINTS,
        CODES,
    ),
    "vmap(pairwise), shared points": (
        _PAIRS,
        lambda f, x, y: jax.vmap(f, (0, None))(x[:, None], y),
        POINTS,
        CODES,
    ),
    "int32 mean": (
        (lambda x: jn.reduce_mean(x, 1).astype("f4"), lambda x: x.mean(1)),
        lambda f, x: f(x),
        BIG,
    ),
}


def corners() -> Iterator[Row]:
    """Against the plain formula, with native scratch among the temporaries."""
    for name, (ops, around, *shapes) in CORNERS.items():
        dtype = jnp.bfloat16 if "bfloat16" in name else jnp.float32
        args = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        if "int32" in name:
            args = [(1e6 * (x + 9)).astype(np.int32) for x in args]
        ours, plain = (lambda *xs, op=op, around=around: around(op, *xs) for op in ops)
        contenders = {"ours": jitted(ours, *args), "plain": jitted(plain, *args)}
        native_scratch()
        check_relative(contenders["ours"](), contenders["plain"](), dtype)
        held, times = native_scratch() + temporary_bytes(ours, *args), race(contenders)
        yield {
            "program": name,
            "ratio": times["plain"] / times["ours"],
            "MB": round(held / 1e6),
            "plain MB": round(temporary_bytes(plain, *args) / 1e6),
        }
