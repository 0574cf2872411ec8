"""Forward mode, and the layers with a mask or with running statistics, on drawn shapes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from formulas import ROW_OPS, log_uniform, with_vjp
from images import drawn_cases, flax_layer
from timing import Row, check_relative, jitted, normal, race, wide

import jaxnorms

DTYPES = [jnp.float32, jnp.bfloat16]
FORWARD_OPS = ["l1_norm", "squared_l2_distance", "reduce_mean", "clip", "clip of rows"]


def _raced(ours: Any, peer: Any, args: Any, exact: Any) -> Row:
    """`exact` is the peer for operands in float64."""
    contenders = {"ours": jitted(ours, *args), "peer": jitted(peer, *args)}
    with jax.enable_x64(True):
        right = jax.device_get(jax.jit(exact)(*wide(args)))
    check_relative(contenders["ours"](), right, args[0].dtype)
    times = race(contenders, rounds=9)
    jax.clear_caches()
    shape = " x ".join(map(str, args[0].shape))
    row = {"shape": shape, "dtype": args[0].dtype.name, "ms": times["ours"] * 1e3}
    return row | {"ratio": times["peer"] / times["ours"]}


def _pushed(fun: Any) -> Any:
    """The arguments are the tangent of `x`, and then `x` and the rest, which do not move."""
    return lambda tangent, x, *rest: jax.jvp(lambda x: fun(x, *rest), [x], [tangent])


def _images(case: Any, dtype: Any) -> list[Any]:
    weights = (normal(case.shape[-1:], seed=seed) for seed in (2, 3))
    return [normal(case.shape, dtype, 0), normal(case.shape, dtype, 1), *weights]


def forward_mode(seed: int = 1) -> Iterator[Row]:
    """The value and the tangent, against `jax.numpy`, or on images against Flax."""
    from flax import linen

    rng = np.random.default_rng(seed)
    for name, dtype in itertools.product([*FORWARD_OPS, "rms_norm", "layer_norm"], DTYPES * 2):
        columns = log_uniform(rng, 32, 4096)
        shape = log_uniform(rng, 2e5, 5e6) // columns, columns
        ours, plain, others = ROW_OPS[name]
        args = [normal(shape[-rank:], dtype, i) for i, rank in enumerate([2, 2, *others])]
        yield {"op": name} | _raced(_pushed(ours), _pushed(plain), args, _pushed(plain))
    for case, dtype in itertools.product(list(drawn_cases(seed))[:4], DTYPES):
        options = [(jaxnorms.linen, dtype), (linen, dtype), (linen, "f8")]
        ours, peer, exact = (_pushed(flax_layer(m, case.groups, d)) for m, d in options)
        name = "group_norm" if case.groups else "batch_norm"
        yield {"op": name} | _raced(ours, peer, _images(case, dtype), exact)


def _module(name: str, groups: Any, mask: Any, module: Any, dtype: Any) -> Any:
    def apply(x: Any, scale: Any, bias: Any) -> Any:
        variables = {"params": {"scale": scale, "bias": bias}}
        if "BatchNorm" not in name:
            layer = getattr(module, name)(*[groups] * (name == "GroupNorm"), dtype=dtype)
            return layer.apply(variables, x, mask=mask)
        mean, variance = jax.lax.stop_gradient((bias / 2, scale**2 + 1))
        variables["batch_stats"] = {"mean": mean, "var": variance}
        layer = module.BatchNorm(use_running_average=mask is None, dtype=dtype)
        return layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]

    return apply


def masks_and_evaluation(seed: int = 1) -> Iterator[Row]:
    """The modules with a mask that is an argument, and `BatchNorm` in evaluation, against Flax."""
    from flax import linen

    rng, cases = np.random.default_rng(seed), list(drawn_cases(seed + 1))[1::2]
    names = ["BatchNorm in evaluation", "BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]
    for i, (name, dtype) in enumerate(itertools.product(names, DTYPES * 2)):
        case = cases[i % len(cases)]
        # Padding masks whole pixels. The other layers need a mask for each channel.
        mask = rng.random(case.shape if name in names[2:] else (*case.shape[:-1], 1)) < 0.8
        mask[..., 0] |= name in names[3:]
        args = _images(case, dtype)
        for work, wrap in [("value", lambda f, _, *args: f(*args)), ("and VJP", with_vjp)]:

            def program(module: Any, dtype: Any, *args: Any, own: Any = (name, case, wrap)) -> Any:
                name, case, wrap = own
                mask = None if name == names[0] else args[-1].astype(bool)
                return wrap(_module(name, case.groups, mask, module, dtype), *args[:-1])

            options = [(jaxnorms.linen, dtype), (linen, dtype), (linen, "f8")]
            ours, peer, exact = (functools.partial(program, *pair) for pair in options)
            row = _raced(ours, peer, [*args, jnp.asarray(mask)], exact)
            yield {"layer": name, "work": work} | row
