"""`clipped_grad`, beside the ordinary gradient and beside other ways to clip each example."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from timing import Row, against, check_relative, installed, jitted, race, temporary_bytes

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


def ours(loss: Any, params: Any, *batch: Any) -> Any:
    places = tuple(range(1, len(batch) + 1))
    return jaxnorms.clipped_grad(loss, 1.0, batch_argnums=places)(params, *batch)[0]


def all_at_once(loss: Any, params: Any, *batch: Any) -> Any:
    grads = jax.tree.leaves(_mapped(jax.grad(loss), batch)(params, *batch))
    return optax.per_example_global_norm_clip(grads, 1.0)[0]


def with_optax(size: int, loss: Any, params: Any, *batch: Any) -> Any:
    def add(total: Any, some: Any) -> Any:
        return list(map(jnp.add, total, all_at_once(loss, params, *some))), None

    pieces = [x.reshape(-1, size, *x.shape[1:]) for x in batch]
    return jax.lax.scan(add, [jnp.zeros_like(x) for x in jax.tree.leaves(params)], pieces)[0]


def _opacus(params: Any, batch: Any) -> Callable[[], Any]:
    """Ghost clipping of the MLP."""
    import torch
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    x, labels = torch.tensor(np.array(batch[0])), torch.tensor(np.array(batch[1])).long()
    layers = [m for w, _ in params for m in (torch.nn.Linear(*w.shape), torch.nn.ReLU())]
    network = GradSampleModuleFastGradientClipping(torch.nn.Sequential(*layers[:-1]))
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(network.parameters(), 0.1),
        noise_multiplier=0,
        max_grad_norm=1.0,
        expected_batch_size=len(x),
    )
    loss = DPLossFastGradientClipping(network, optimizer, torch.nn.CrossEntropyLoss())
    return lambda: (optimizer.zero_grad(), loss(network(x), labels).backward())


def beside_ordinary(model: models.Model, peers: Any) -> Row:
    params, batch, loss = model
    forms = {"ours": functools.partial(ours, loss), "ordinary": functools.partial(ordinary, loss)}
    times = race({name: jitted(f, params, *batch) for name, f in forms.items()} | dict(peers), 9)
    held, usual = (temporary_bytes(f, params, *batch) / 1e6 for f in forms.values())
    cost = {"time over ordinary": times["ours"] / times.pop("ordinary")}
    return against(times) | cost | {"MB": held, "ordinary MB": usual}


def private_gradient() -> Iterator[Row]:
    """Against optax at the best of three microbatch sizes, and on the MLP against Opacus."""
    for name, make in MODELS.items():
        params, batch, loss = model = make()
        forms = [jitted(functools.partial(with_optax, n, loss), params, *batch) for n in (1, 4, 16)]
        times = race(dict(enumerate(forms)), rounds=1)
        peers = {"optax": forms[min(times, key=times.get)]}
        found = jax.jit(functools.partial(ours, loss))(params, *batch)
        check_relative(found, peers["optax"](), np.float32)
        if name == "MLP" and installed("opacus"):
            peers["Opacus"] = _opacus(params, batch)
        yield {"model": name} | beside_ordinary(model, peers)
