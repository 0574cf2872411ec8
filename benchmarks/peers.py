"""Single ops against every library that is installed, and against the memory's bandwidth."""

import functools
import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from grid import OPS, plain_clip
from timing import Row, check, jitted, normal, race, stepping, wide

import jaxnorms

# How many times an op must move an array's bytes, forward and with its gradient.
PASSES = {
    "l1_norm": (1, 3),
    "distance": (2, 5),
    "mean axis 0": (1, 2),
    "mean axis 1": (1, 2),
    "clip": (3, 8),
}


def _installed(name: str) -> Any:
    usable = jax.default_backend() == "cpu" and importlib.util.find_spec(name)
    return importlib.import_module(name) if usable else None


def _torch(name: str, backward: bool, *arrays: Any) -> Callable[[], Any] | None:
    if not (torch := _installed("torch")):
        return None
    x, y, dout = map(torch.from_numpy, arrays)
    op = {
        "l1_norm": lambda: torch.linalg.vector_norm(x, 1),
        "distance": lambda: (x - y).square().sum(1),
        "mean axis 0": lambda: x.mean(0),
        "mean axis 1": lambda: x.mean(1),
        "clip": lambda: x * (1 / torch.linalg.vector_norm(x)).clamp(max=1),
    }[name]
    x.requires_grad_(backward)
    # A gradient may come back as a broadcast view, where the others write it out.
    return (lambda: torch.autograd.grad(op(), x, dout)[0].contiguous()) if backward else op


def _paddle(name: str, backward: bool, *arrays: Any) -> Callable[[], Any] | None:
    if not (paddle := _installed("paddle")):
        return None
    paddle.base.core.set_num_threads(os.cpu_count())
    x, y, dout = map(paddle.to_tensor, arrays)
    op = {
        "l1_norm": lambda: paddle._C_ops.l1_norm(x),
        "distance": lambda: (x - y).square().sum(1),
        "mean axis 0": lambda: x.mean(0),
        "mean axis 1": lambda: x.mean(1),
        # Paddle's own clip has no gradient.
        "clip": lambda: (
            x / x.square().sum().sqrt().clip(min=1)
            if backward
            else paddle._C_ops.clip_by_norm(x, 1.0)
        ),
    }[name]
    x.stop_gradient = not backward
    return (lambda: paddle.grad(op(), x, dout)[0]) if backward else op


def _with_gradient(op: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: Any, y: Any, dout: Any) -> Any:
        out, pullback = jax.vjp(lambda x: op(x, y), x)
        return out, pullback(dout)[0]

    return both


def _versus(
    name: str, backward: bool, x: Any, y: Any, extra: Any = ()
) -> tuple[Row, dict[str, float]]:
    ours, plain = OPS[name]
    forms = {"ours": ours, "jax.numpy": functools.partial(plain, jnp)}
    if name == "clip" and importlib.util.find_spec("optax"):
        import optax

        forms["optax"] = lambda x, y: optax.clip_by_global_norm(1.0).update(x, ())[0]
    out = jax.jit(ours)(x, y)
    check(out, plain(np, *wide((x, y))), np.float32)
    args = x, y, normal(out.shape, seed=2)
    host = [np.array(a) for a in args]
    if backward:
        contenders = {key: jitted(_with_gradient(form), *args) for key, form in forms.items()}
        check(contenders["ours"](), contenders["jax.numpy"](), np.float32)
    else:
        contenders = {key: jitted(form, x, y) for key, form in forms.items()}
        contenders["NumPy"] = lambda: plain(np, *host[:2])
    for key, peer in {"PyTorch": _torch, "Paddle": _paddle}.items():
        if call := peer(name, backward, *host):
            contenders[key] = call
    times = race(contenders | dict(extra))
    peers = {key: times[key] / times["ours"] for key in contenders if key != "ours"}
    return {"ours us": times["ours"] * 1e6} | peers | {"ratio": min(peers.values())}, times


def _shape(size: int) -> tuple[int, int]:
    columns = round(size**0.5 * 0.8)
    return size // columns, columns


def _in_reused_memory(name: str, backward: bool, x: Any, y: Any) -> Callable[[], Any]:
    """Our op, with its large result written over that of the call before."""
    op = OPS[name][0]
    dout = normal(jax.eval_shape(op, x, y).shape, seed=2)
    fun, args = (_with_gradient(op), (x, y, dout)) if backward else (op, (x, y))
    step = jax.jit(lambda _, *args: fun(*args), donate_argnums=0, keep_unused=True)
    results = jax.jit(fun)(*args)

    def call() -> Any:
        nonlocal results
        results = step(results, *args)
        return results

    return call


def bandwidth() -> Iterator[Row]:
    """1e8 float32 values. Columns are each peer's time over ours; the ratio is to the best.

    Bandwidth is measured in the same turns. Reading is the fastest of XLA's sums, and copying an
    in-place negation, which touches no fresh page. An op that writes an array is also timed with
    a donated buffer to write it to.
    """
    # No value is zero, where the gradients of an L1 norm differ.
    x, y = normal(_shape(10**8)) + 8, normal(_shape(10**8), seed=1)
    sums = {axis: functools.partial(jnp.sum, axis=axis) for axis in (0, 1, None)}
    reads = {f"read {axis}": jitted(fun, x) for axis, fun in sums.items()}
    copy = {"copy": stepping(jnp.negative, x)}
    for backward in (False, True):
        for name, passes in PASSES.items():
            writes = backward or name == "clip"
            probes, probe_passes = (copy, 2) if writes else (reads, 1)
            reused = {"reused": _in_reused_memory(name, backward, x, y)} if writes else {}
            row, times = _versus(name, backward, x, y, probes | reused)
            floor = min(times[probe] for probe in probes) * passes[backward] / probe_passes
            figures = {
                "work": f"{name} and gradient" if backward else name,
                "GB/s": passes[backward] * x.nbytes / times["ours"] / 1e9,
                "share %": 100 * floor / times["ours"],
            }
            if writes:
                figures["share % in reused memory"] = 100 * floor / times["reused"]
            yield figures | row


def sizes() -> Iterator[Row]:
    """Lone calls on 1e3 to 1e7 float32 values. Columns are each peer's time over ours."""
    for name in OPS:
        for exponent in range(3, 8):
            x, y = normal(_shape(10**exponent)) + 1, normal(_shape(10**exponent), seed=1)
            yield {"work": name, "size": f"1e{exponent}"} | _versus(name, False, x, y)[0]


def _against_plain(contenders: list[Callable[[], Any]], **labels: Any) -> Row:
    times = race(dict(zip(("ours", "plain"), contenders, strict=True)))
    return labels | {"ours us": times["ours"] * 1e6, "ratio": times["plain"] / times["ours"]}


def rows() -> Iterator[Row]:
    """Per-row ops on two million float32 values, down to very short rows, against jax.numpy."""
    ops = {name: OPS[name] for name in ("distance", "mean axis 0", "mean axis 1")} | {
        "l2_norm": (lambda x, y: jaxnorms.l2_norm(x, 1), lambda m, x, y: m.linalg.norm(x, axis=1)),
        "clip": (
            lambda x, y: jaxnorms.clip_by_norm(x, 1.0, 1),
            lambda m, x, y: plain_clip(m, x, axis=1),
        ),
    }
    for name, (ours, plain) in ops.items():
        for length in (3, 16, 100, 1000):
            x, y = (normal((2_000_000 // length, length), seed=i) + i for i in (1, 0))
            contenders = [jitted(ours, x, y), jitted(functools.partial(plain, jnp), x, y)]
            check(contenders[0](), plain(np, *wide((x, y))), np.float32)
            yield _against_plain(contenders, work=name, size=f"rows of {length}")


def eager() -> Iterator[Row]:
    """Calls outside `jit`, and the time to compile a value and gradient, against jax.numpy."""

    def compile_time(op: Callable[..., Any], x: Any) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(jax.value_and_grad(lambda x, y: jnp.sum(op(x, y) ** 2))).lower(x, x).compile()
        return time.perf_counter() - start

    for name, (ours, plain) in OPS.items():
        forms = ours, functools.partial(plain, jnp)
        for exponent in (3, 6):
            x, y = normal(_shape(10**exponent)) + 1, normal(_shape(10**exponent), seed=1)
            check(ours(x, y), plain(np, *wide((x, y))), np.float32)
            contenders = [functools.partial(form, x, y) for form in forms]
            yield _against_plain(contenders, work=name, size=f"eager, 1e{exponent}")
        seconds = np.median([[compile_time(form, x) for form in forms] for _ in range(5)], 0)
        yield {
            "work": name,
            "size": "compile",
            "ours us": seconds[0] * 1e6,
            "ratio": seconds[1] / seconds[0],
        }
