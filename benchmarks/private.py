"""`clipped_grad`, beside the ordinary gradient and beside other ways to clip each example."""

import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from timing import Row, check_relative, race

import jaxnorms

MODELS = {
    "MLP": models.mlp,
    "CNN": models.cnn,
    "transformer": models.transformer,
    "transformer under scan": functools.partial(models.transformer, scan=True),
}


def _mapped(fun: Callable[..., Any], batch: Any) -> Callable[..., Any]:
    return jax.vmap(fun, (None, *[0] * len(batch)))


def ordinary(loss: Any, params: Any, *batch: Any) -> Any:
    return jax.grad(lambda p: _mapped(loss, batch)(p, *batch).sum())(params)


def ours(loss: Any, params: Any, *batch: Any, size: int | None = None) -> Any:
    places = tuple(range(1, len(batch) + 1))
    private = jaxnorms.clipped_grad(loss, 1.0, batch_argnums=places, microbatch_size=size)
    return private(params, *batch)[0]


def _in_microbatches(size: int, loss: Any, params: Any, *batch: Any) -> Any:
    return ours(loss, params, *batch, size=size)


def all_at_once(loss: Any, params: Any, *batch: Any) -> Any:
    grads = jax.tree.leaves(_mapped(jax.grad(loss), batch)(params, *batch))
    return optax.per_example_global_norm_clip(grads, 1.0)[0]


def with_optax(size: int, loss: Any, params: Any, *batch: Any) -> Any:
    def add(total: Any, some: Any) -> Any:
        return list(map(jnp.add, total, all_at_once(loss, params, *some))), None

    pieces = [x.reshape(-1, size, *x.shape[1:]) for x in batch]
    return jax.lax.scan(add, [jnp.zeros_like(x) for x in jax.tree.leaves(params)], pieces)[0]


def _with_jax_privacy(size: int, loss: Any, params: Any, *batch: Any) -> Any:
    import jax_privacy

    places = tuple(range(1, len(batch) + 1))
    options = {"batch_argnums": places, "keep_batch_dim": False, "microbatch_size": size}
    return jax_privacy.clipped_grad(loss, l2_clip_norm=1.0, **options)(params, *batch)


def _measure(model: models.Model, peers: dict[str, list[Any]]) -> Row:
    """Of each peer's microbatch sizes, the best counts."""
    params, batch, loss = model
    compile_seconds, held = {}, {}

    def compiled(name: str, fun: Any) -> Callable[[], Any]:
        start = time.perf_counter()
        program = jax.jit(functools.partial(fun, loss)).lower(params, *batch).compile()
        compile_seconds[name] = time.perf_counter() - start
        held[name] = program.memory_analysis().temp_size_in_bytes / 1e6
        return functools.partial(program, params, *batch)

    def once(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds = time.perf_counter() - start
        check_relative(found, result, np.float32)
        return seconds

    contenders = {"ours": compiled("ours", ours), "ordinary": compiled("ordinary", ordinary)}
    found = contenders["ours"]()
    contenders |= {
        name: min((compiled(name, f) for f in forms), key=once) for name, forms in peers.items()
    }
    times = race(contenders, rounds=9)
    tuned = min(times.pop("microbatches", math.inf), times["ours"])
    return (
        {
            "ms": times["ours"] * 1e3,
            "time over ordinary": times["ours"] / times["ordinary"],
            "MB": held["ours"],
            "ordinary MB": held["ordinary"],
            "compile over ordinary": compile_seconds["ours"] / compile_seconds["ordinary"],
        }
        | {
            "ratio" if name == "optax" else name: times[name] / times["ours"]
            for name in peers
            if name in times
        }
        | ({"ratio, ours in microbatches too": times["optax"] / tuned} if peers else {})
    )


def private_gradient() -> Iterator[Row]:
    """The ratio is to optax, and it and jax_privacy run at the best of three microbatch sizes."""
    peers = {"optax": with_optax, "microbatches": _in_microbatches}
    if importlib.util.find_spec("jax_privacy"):
        peers["jax_privacy"] = _with_jax_privacy
    for name, model in MODELS.items():
        forms = {
            key: [functools.partial(f, size) for size in (1, 4, 16)] for key, f in peers.items()
        }
        yield {"model": name} | _measure(model(), forms)


def sequence_length() -> Iterator[Row]:
    """The transformer on 2048 tokens a batch."""
    for length in (256, 1024):
        yield {"length": length} | _measure(models.transformer(length, 2048 // length), {})


def device_private() -> Iterator[Row]:
    """Large transformers in bfloat16. This runs only on an accelerator."""
    for name, model in models.LARGE.items() if jax.default_backend() != "cpu" else ():
        yield {"model": name} | _measure(model(), {})


def opacus() -> Iterator[Row]:
    """Opacus's ghost clipping of the MLP, beside PyTorch's ordinary gradient and beside ours."""
    if not importlib.util.find_spec("opacus"):
        return
    import torch
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    params, batch, loss = models.mlp()
    x, labels = torch.tensor(np.array(batch[0])), torch.tensor(np.array(batch[1])).long()

    def network() -> Any:
        layers = [m for w, _ in params for m in (torch.nn.Linear(*w.shape), torch.nn.ReLU())]
        return torch.nn.Sequential(*layers[:-1])

    plain, ghost = network(), GradSampleModuleFastGradientClipping(network(), max_grad_norm=1.0)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(ghost.parameters(), 0.1),
        noise_multiplier=0,
        max_grad_norm=1.0,
        expected_batch_size=len(x),
    )
    private_loss = DPLossFastGradientClipping(ghost, optimizer, torch.nn.CrossEntropyLoss())
    compiled = jax.jit(functools.partial(ours, loss))
    times = race(
        {
            "ours": lambda: compiled(params, *batch),
            "PyTorch": lambda: (
                plain.zero_grad(),
                torch.nn.functional.cross_entropy(plain(x), labels).backward(),
            ),
            "Opacus": lambda: (optimizer.zero_grad(), private_loss(ghost(x), labels).backward()),
        }
    )
    yield {
        "model": "MLP",
        "Opacus over PyTorch": times["Opacus"] / times["PyTorch"],
        "ratio": times["Opacus"] / times["ours"],
    }
