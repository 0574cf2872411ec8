"""The grid: the four source ops against one-line jax.numpy, inside jitted programs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Row, check, check_relative, jitted, normal, race, stepping, wide

import jaxnorms

DTYPES = [jnp.float32, jnp.bfloat16]


def sizes() -> list[tuple[tuple[int, int], int]]:
    """Shapes, and how many arrays of each are in one program."""
    if jax.default_backend() == "cpu":
        return [((250, 260), 16), ((1024, 1024), 2), ((3000, 2100), 1)]
    return [((1000, 1030), 16), ((8192, 4096), 2), ((24000, 16800), 1)]


def plain_clip(m: Any, x: Any, bound: float = 1.0, axis: int | None = None) -> Any:
    return x * m.minimum(1, bound / m.sqrt(m.sum(x * x, axis, keepdims=axis is not None)))


# Ours, and the plain form for `m`, which is jax.numpy or NumPy.
OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "l1_norm": (lambda x, y: jaxnorms.l1_norm(x), lambda m, x, y: m.sum(m.abs(x))),
    "distance": (jaxnorms.squared_l2_distance, lambda m, x, y: m.sum((x - y) ** 2, 1)),
    "mean axis 0": (lambda x, y: jaxnorms.reduce_mean(x, 0), lambda m, x, y: m.mean(x, 0)),
    "mean axis 1": (lambda x, y: jaxnorms.reduce_mean(x, 1), lambda m, x, y: m.mean(x, 1)),
    "clip": (lambda x, y: jaxnorms.clip_by_norm(x, 1.0), lambda m, x, y: plain_clip(m, x)),
}


def _row(work: str, size: str, dtype: Any, times: dict[str, float]) -> Row:
    return {
        "work": work,
        "size": size,
        "dtype": np.dtype(dtype).name,
        "ours us": times["ours"] * 1e6,
        "jax.numpy us": times["plain"] * 1e6,
        "ratio": times["plain"] / times["ours"],
    }


def _ops(produce: Callable[[Any, Any], Any]) -> Iterator[Row]:
    for dtype, (shape, count) in itertools.product(DTYPES, sizes()):
        pairs = [(normal(shape, dtype, i) + 1, normal(shape, dtype, 99 + i)) for i in range(count)]

        def program(op: Callable[..., Any]) -> Callable[..., Any]:
            return lambda arrays: [op(produce(x, y), y) for x, y in arrays]

        for name, (ours, plain) in OPS.items():
            contenders = {
                "ours": jitted(program(ours), pairs),
                "plain": jitted(program(functools.partial(plain, jnp)), pairs),
            }
            check(contenders["ours"](), program(functools.partial(plain, np))(wide(pairs)), dtype)
            yield _row(name, f"{count} of {shape[0]} x {shape[1]}", dtype, race(contenders))


def ops() -> Iterator[Row]:
    """Each op on the program's arguments."""
    return _ops(lambda x, y: x)


def after_a_producer() -> Iterator[Row]:
    """Each op on the result of an elementwise expression."""
    return _ops(lambda x, y: 1.5 * x + y)


def _mlp(params: list[Any], x: Any) -> Any:
    for weights, bias in zip(params[::2], params[1::2], strict=True):
        x = jnp.tanh(x @ weights + bias)
    return x


def _clipped(model: Callable[..., Any], ours: bool) -> Callable[..., Any]:
    """The value and each leaf's clipped gradient, for mean distance plus an L1 penalty."""

    def loss(params: list[Any], x: Any, y: Any) -> Any:
        if ours:
            error = jaxnorms.reduce_mean(jaxnorms.squared_l2_distance(model(params, x), y))
            return error + 1e-4 * sum(map(jaxnorms.l1_norm, params))
        error = jnp.mean(jnp.sum((model(params, x) - y) ** 2, 1))
        return error + 1e-4 * sum(jnp.sum(jnp.abs(p)) for p in params)

    def clipped(params: list[Any], x: Any, y: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        return value, [jaxnorms.clip_by_norm(g, 1.0) if ours else plain_clip(jnp, g) for g in grads]

    return clipped


def _step(model: Callable[..., Any], ours: bool) -> Callable[..., Any]:
    def step(state: Any, x: Any, y: Any) -> Any:
        value, grads = _clipped(model, ours)(state[1], x, y)
        return value, [p - 0.01 * g for p, g in zip(state[1], grads, strict=True)]

    return step


def _models(dtype: Any) -> Iterator[tuple[str, str, Callable[..., Any], list[Any], Any]]:
    scale = 1 if jax.default_backend() == "cpu" else 8
    for width in (130 * scale, 512 * scale, 1000 * scale):
        shapes = [(width, width), (width,)] * 4
        params = [normal(shape, dtype, i) * width**-0.5 for i, shape in enumerate(shapes)]
        yield "MLP", f"width {width}", _mlp, params, (128 * scale, width)
    for shape, _ in sizes():
        yield "points", f"{shape[0]} x {shape[1]}", lambda p, x: p[0], [normal(shape, dtype)], shape


def steps() -> Iterator[Row]:
    """Whole training steps, with the parameters donated."""
    for dtype in DTYPES:
        for name, size, model, params, shape in _models(dtype):
            args = (
                (jnp.zeros((), dtype), params),
                normal(shape, dtype, 20),
                normal(shape, dtype, 21),
            )
            ours, plain = _step(model, ours=True), _step(model, ours=False)
            with jax.enable_x64(True):
                right = wide(jax.jit(_clipped(model, ours=False))(*wide((params, *args[1:]))))
            value, moved = jax.jit(ours)(*args)
            check(value, right[0], dtype)
            # An update is lost in the rounding of the parameters, so it is checked on its own.
            check_relative(jax.jit(_clipped(model, ours=True))(params, *args[1:]), right, dtype)
            if all((new == old).all() for new, old in zip(moved, params, strict=True)):
                raise AssertionError("the step changed nothing")
            times = race({"ours": stepping(ours, *args), "plain": stepping(plain, *args)})
            yield _row(name, size, dtype, times)
