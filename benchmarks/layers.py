"""The normalisation layers with their VJPs, in forward mode, with a mask and in evaluation."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from formulas import ROW_OPS, log_uniform, with_vjp
from timing import Row, against, check_relative, installed, jitted, normal, race, wide

import jaxnorms

DTYPES = [jnp.float32, jnp.bfloat16]


class Case(NamedTuple):
    """One of Flax's layers, on an input whose channels come last."""

    layer: str
    shape: tuple[int, ...]
    groups: int = 1

    def arguments(self, dtype: Any) -> list[jax.Array]:
        """A cotangent or a tangent, the input, a scale and a bias."""
        weights = (normal(self.shape[-1:], seed=seed) for seed in (2, 3))
        return [normal(self.shape, dtype, 0), normal(self.shape, dtype, 1), *weights]

    def apply(
        self, module: Any, dtype: Any, x: Any, scale: Any, bias: Any, mask: Any = None
    ) -> Any:
        """Runs the layer of `module`, which is `flax.linen` or `jaxnorms.linen`."""
        variables = {"params": {"scale": scale, "bias": bias}}
        if not self.layer.startswith("BatchNorm"):
            groups = [self.groups] if self.layer == "GroupNorm" else []
            return getattr(module, self.layer)(*groups, dtype=dtype).apply(variables, x, mask=mask)
        mean, variance = jax.lax.stop_gradient((bias / 2, scale**2 + 1))
        variables["batch_stats"] = {"mean": mean, "var": variance}
        layer = module.BatchNorm(use_running_average="evaluation" in self.layer, dtype=dtype)
        return layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]


def drawn_cases(layers: list[str], count: int, seed: int) -> Iterator[Case]:
    """Images of 2e5 to 2e7 values, `count` for each layer. Seed 0 is for tuning."""
    rng = np.random.default_rng(seed)
    for layer in layers * count:
        size, groups = log_uniform(rng, 2e5, 2e7), log_uniform(rng, 1, 32)
        channels = groups * log_uniform(rng, 2, 40)
        batch = log_uniform(rng, 1, min(128, size / channels / 16))
        height = log_uniform(rng, 2, size / channels / batch / 2)
        width = max(2, size // (channels * batch * height))
        yield Case(layer, (batch, height, width, channels), groups)


def _pytorch(case: Case, dout: Any, x: Any, *weights: Any) -> list[Callable[[], Any]]:
    """The value and the VJP in each of PyTorch's ways. Its `layer_norm` can beat its `rms_norm`."""
    import torch

    functions, dtype = torch.nn.functional, getattr(torch, x.dtype.name)
    tensor = lambda v: torch.tensor(np.array(v, np.float32))
    images, weights = [tensor(v).to(dtype) for v in (dout, x)], [*map(tensor, weights)]

    def program(layer: Any, dout: Any, *args: Any) -> Callable[[], Any]:
        args = [v.detach().requires_grad_() for v in args]
        return lambda: torch.autograd.grad(layer(*args), args, dout)

    if case.layer in ("RMSNorm", "LayerNorm"):
        scale, bias = (v.to(dtype) for v in weights)
        rms = program(lambda x, w: functions.rms_norm(x, w.shape, w), *images, scale)
        centred = program(
            lambda x, w, b: functions.layer_norm(x, w.shape, w, b), *images, scale, bias
        )
        return [centred, rms] if case.layer == "RMSNorm" else [centred]
    layer = {
        "GroupNorm": lambda x, *weights: functions.group_norm(x, case.groups, *weights),
        "BatchNorm": lambda x, *weights: functions.batch_norm(x, None, None, *weights, True),
    }[case.layer]
    channels_last = [v.movedim(-1, 1) for v in images]
    channels_first = [v.contiguous() for v in channels_last]
    return [program(layer, *pair, *weights) for pair in (channels_last, channels_first)]


def _raced(ours: Any, plain: Any, exact: Any, args: list[Any], pytorch: Any = ()) -> Row:
    """`exact` is the plain program for operands in float64."""
    contenders = {"ours": jitted(ours, *args), "JAX": jitted(plain, *args)}
    with jax.enable_x64(True):
        right = jax.device_get(jax.jit(exact)(*wide(args)))
    check_relative(contenders["ours"](), right, args[0].dtype)
    times = race(contenders | dict(enumerate(pytorch)), rounds=9)
    if pytorch:
        times["PyTorch"] = min(times.pop(i) for i in range(len(pytorch)))
    jax.clear_caches()
    labels = {"shape": " x ".join(map(str, args[0].shape)), "dtype": args[0].dtype.name}
    return labels | against(times)


def _against_flax(case: Case, around: Any, args: list[Any], pytorch: Any = ()) -> Row:
    """`around` takes the layer and then `args`."""
    forms = [(jaxnorms.linen, args[0].dtype), (linen, args[0].dtype), (linen, "float64")]
    programs = (functools.partial(around, functools.partial(case.apply, *form)) for form in forms)
    return {"op": case.layer} | _raced(*programs, args, pytorch)


def normalisation(seed: int = 1) -> Iterator[Row]:
    """The value and the VJP, against Flax's layer and PyTorch's."""
    cases = [*drawn_cases(["RMSNorm", "LayerNorm", "BatchNorm", "GroupNorm"], 5, seed)]
    for layer, shape, groups in drawn_cases(["BatchNorm", "GroupNorm"], 2, seed + 1):
        pixels = (2, 2) if groups % 2 else ()  # These are small images, or inputs of rank 2.
        cases.append(Case(layer, (500_000 // shape[-1] >> len(pixels), *pixels, shape[-1]), groups))
    for case, dtype in itertools.product(cases, DTYPES):
        args = case.arguments(dtype)
        yield _against_flax(
            case, with_vjp, args, _pytorch(case, *args) if installed("torch") else ()
        )


def _with_tangent(fun: Any, tangent: Any, x: Any, *constants: Any) -> Any:
    return jax.jvp(lambda x: fun(x, *constants), [x], [tangent])


def forward_mode(seed: int = 1) -> Iterator[Row]:
    """The value and the tangent, against `jax.numpy`, or on images against Flax."""
    rng = np.random.default_rng(seed)
    names = ["l1_norm", "squared_l2_distance", "reduce_mean", "clip", "clip of rows"]
    for name, dtype in itertools.product([*names, "rms_norm", "layer_norm"], DTYPES * 2):
        columns = log_uniform(rng, 32, 4096)
        shape = log_uniform(rng, 2e5, 5e6) // columns, columns
        *forms, others = ROW_OPS[name]
        ours, plain = (functools.partial(_with_tangent, form) for form in forms)
        args = [normal(shape[-rank:], dtype, i) for i, rank in enumerate([2, 2, *others])]
        yield {"op": name} | _raced(ours, plain, plain, args)
    for case, dtype in itertools.product(drawn_cases(["BatchNorm", "GroupNorm"], 2, seed), DTYPES):
        yield _against_flax(case, _with_tangent, case.arguments(dtype))


def _masked(
    backward: bool, layer: Any, dout: Any, x: Any, scale: Any, bias: Any, *mask: Any
) -> Any:
    layer = functools.partial(layer, mask=mask[0].astype(bool) if mask else None)
    return with_vjp(layer, dout, x, scale, bias) if backward else layer(x, scale, bias)


def masks_and_evaluation(seed: int = 2) -> Iterator[Row]:
    """The modules with a mask that is an argument, and `BatchNorm` in evaluation, against Flax."""
    rng = np.random.default_rng(seed)
    layers = ["BatchNorm in evaluation", "BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]
    for case, dtype in itertools.product(drawn_cases(layers, 2, seed), DTYPES):
        # Padding masks whole pixels. The other layers need a mask for each channel.
        mask = rng.random((*case.shape[:-1], 1) if "Batch" in case.layer else case.shape) < 0.8
        mask[..., 0] |= case.layer in ("LayerNorm", "RMSNorm")
        args = case.arguments(dtype) + ([] if "evaluation" in case.layer else [jnp.asarray(mask)])
        for backward in (False, True):
            row = _against_flax(case, functools.partial(_masked, backward), args)
            yield row | {"with its VJP": backward}
