"""Group and batch normalisation: the value and the VJP, and the step of a converted model."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from formulas import log_uniform, with_vjp
from timing import Row, check_relative, jitted, normal, race, stepping, temporary_bytes, wide

import jaxnorms


class Case(NamedTuple):
    """Images with their channels last. With no groups, the layer is a batch normalisation."""

    source: str
    shape: tuple[int, ...]
    groups: int | None


CHOSEN = [
    *(
        Case("ResNet", (16, side, side, channels), None)
        for side, channels in [(112, 64), (56, 64), (56, 256), (28, 512), (14, 1024), (7, 2048)]
    ),
    *(
        Case("U-Net", (2, side, side, channels), 32)
        for side, channels in [(64, 320), (64, 960), (32, 640), (16, 1280), (8, 2560)]
    ),
]


def drawn_cases(seed: int = 1) -> Iterator[Case]:
    """From 2e5 to 2e7 values. Seed 0 is for tuning."""
    rng = np.random.default_rng(seed)
    for grouped in [False, True] * 8:
        size, groups = log_uniform(rng, 2e5, 2e7), log_uniform(rng, 1, 32)
        channels = groups * log_uniform(rng, 2, 40)
        batch = log_uniform(rng, 1, min(128, size / channels / 16))
        height = log_uniform(rng, 2, size / channels / batch / 2)
        width = max(2, size // (channels * batch * height))
        yield Case("drawn", (batch, height, width, channels), groups if grouped else None)


def flax_layer(module: Any, groups: int | None, dtype: Any) -> Callable[..., Any]:
    """The layer of `flax.linen` or `jaxnorms.linen`, which in training also gives statistics."""

    def apply(x: Any, scale: Any, bias: Any) -> Any:
        variables = {"params": {"scale": scale, "bias": bias}}
        if groups:
            return module.GroupNorm(groups, dtype=dtype).apply(variables, x)
        layer = module.BatchNorm(use_running_average=False, dtype=dtype)
        running = {"batch_stats": {"mean": jnp.zeros_like(scale), "var": jnp.ones_like(scale)}}
        return layer.apply(variables | running, x, mutable="batch_stats")[0]

    return apply


def _pytorch(groups: int | None, dout: Any, x: Any, *weights: Any) -> dict[str, Any]:
    if not importlib.util.find_spec("torch") or jax.default_backend() != "cpu":
        return {}
    import torch

    functions, dtype = torch.nn.functional, getattr(torch, x.dtype.name)
    tensor = lambda v: torch.tensor(np.array(v, np.float32))

    def run(dout: Any, x: Any, *weights: Any) -> Any:
        if groups:
            out = functions.group_norm(x, groups, *weights)
        else:
            out = functions.batch_norm(x, None, None, *weights, training=True)
        return torch.autograd.grad(out, [x, *weights], dout)

    def laid_out(layout: Any) -> Callable[[], Any]:
        images = (tensor(v).to(dtype).permute(0, 3, 1, 2) for v in (dout, x))
        args = *(v.contiguous(memory_format=layout) for v in images), *map(tensor, weights)
        return functools.partial(run, *(v.detach().requires_grad_() for v in args))

    return {
        "torch first": laid_out(torch.contiguous_format),
        "torch last": laid_out(torch.channels_last),
    }


def image_norms() -> Iterator[Row]:
    """The value and the VJP, against Flax's layer, and PyTorch's in its faster memory format."""
    from flax import linen

    for case, dtype in itertools.product([*CHOSEN, *drawn_cases()], [jnp.float32, jnp.bfloat16]):
        images = [normal(case.shape, dtype, seed) for seed in (0, 1)]
        args = *images, *(normal(case.shape[-1:], seed=seed) for seed in (2, 3))
        program = lambda *options: functools.partial(with_vjp, flax_layer(*options))
        contenders = {
            name: jitted(program(module, case.groups, dtype), *args)
            for name, module in [("ours", jaxnorms.linen), ("Flax", linen)]
        }
        with jax.enable_x64(True):
            right = jax.device_get(jax.jit(program(linen, case.groups, "f8"))(*wide(args)))
        check_relative(contenders["ours"](), right, dtype)
        times = race(contenders | _pytorch(case.groups, *args), rounds=9)
        torch = [seconds for name, seconds in times.items() if name.startswith("torch")]
        yield {
            "source": case.source,
            "op": f"group_norm of {case.groups}" if case.groups else "batch_norm",
            "shape": " x ".join(map(str, case.shape)),
            "dtype": np.dtype(dtype).name,
            "ms": times["ours"] * 1e3,
            "ratio": times["Flax"] / times["ours"],
        } | ({"PyTorch": min(torch) / times["ours"]} if torch else {})
        jax.clear_caches()


def converted_step() -> Iterator[Row]:
    """The whole step of the notebook's residual network, before and after `nnx.convert`."""
    sys.path.append(str(Path(__file__).parent.parent / "notebooks"))
    try:
        import resnet
    except ImportError:  # `flax.nnx` lags behind the newest JAX.
        return
    batch = next(resnet.batches())
    for norm in resnet.NORMS:
        model, moves, megabytes, contenders = resnet.resnet(norm), {}, {}, {}
        for name, own in [("ours", jaxnorms.nnx.convert(model)), ("plain", model)]:
            state, step = resnet.training(own)
            run = lambda *args, step=step: step(*args)[0]
            moves[name] = jax.tree.map(np.subtract, jax.jit(run)(state, *batch), state)
            megabytes[name] = temporary_bytes(run, state, *batch, donate_argnums=0) / 1e6
            contenders[name] = stepping(run, state, *batch)
        check_relative(moves["ours"], moves["plain"], np.float32)
        races = [race(contenders) for _ in range(7)]  # One race of such slow steps has few turns.
        times = {name: float(np.median([found[name] for found in races])) for name in contenders}
        yield {
            "model": f"ResNet with {norm} norms",
            "ms": times["ours"] * 1e3,
            "ratio": times["plain"] / times["ours"],
            "temporaries MB": megabytes["ours"],
            "plain MB": megabytes["plain"],
        }
