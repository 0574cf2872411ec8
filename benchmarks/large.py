"""Ops on stored arrays of over 100 MB. Their results are new memory on every call."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from formulas import plain_layer_norm, plain_rms_norm, with_vjp
from grid import plain_clip
from timing import Row, check_relative, normal, race

import jaxnorms

MATRIX = (7100, 4300)


def _cases() -> Iterator[tuple[str, Any, Any, list[Any]]]:
    x, weights = normal(MATRIX) + 1, abs(normal(MATRIX, seed=1))
    for name, axis in [("whole", None), ("by rows", 1)]:
        ours = lambda x, axis=axis: jaxnorms.clip_by_norm(x, 1.0, axis)
        yield f"clip_by_norm, {name}", ours, functools.partial(plain_clip, jnp, axis=axis), [x]
    for order in (3, 1.5):
        forms = (
            functools.partial(f, ord=order) for f in (jaxnorms.lp_norm, jnp.linalg.vector_norm)
        )
        yield f"lp_norm of order {order}", *forms, [x]
    averages = (lambda x, w, f=f: f(x, weights=w) for f in (jaxnorms.reduce_mean, jnp.average))
    yield "weighted mean", *averages, [x, weights]
    for rows in (2, 20, x.size // 5):
        shaped = x.reshape(rows, -1)
        scale = normal(shaped.shape[1:], seed=2)
        size = " x ".join(map(str, shaped.shape))
        yield f"layer_norm, {size}", jaxnorms.layer_norm, plain_layer_norm, [shaped, scale, scale]
    yield f"rms_norm, {size}", jaxnorms.rms_norm, plain_rms_norm, [shaped, scale]
    ids = np.random.default_rng(0).integers(0, 500_000, 20_000)
    lookups = (lambda table: jaxnorms.embedding_lookup(table, ids), lambda table: table[ids])
    yield "embedding_lookup in bfloat16", *lookups, [normal((500_000, 128), jnp.bfloat16)]


def large() -> Iterator[Row]:
    """The time of jax.numpy over ours, for the value alone and with its VJP."""
    for name, ours, plain, args in _cases():
        out = jax.eval_shape(ours, *args)
        dout, row = normal(out.shape, out.dtype, seed=3), {"work": name}
        for column, wrap in [("ratio", lambda f, dout, *xs: f(*xs)), ("with VJP", with_vjp)]:
            calls = [
                functools.partial(jax.jit(functools.partial(wrap, f)), dout, *args)
                for f in (ours, plain)
            ]
            check_relative(calls[0](), calls[1](), out.dtype)
            times = race(dict(enumerate(calls)), rounds=7)
            row[column] = times[1] / times[0]
        yield row
