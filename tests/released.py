"""Records what a release promises: `python tests/released.py` writes tests/data/VERSION.

Run it on a JAX on which `flax.nnx` imports.
"""

import importlib
import inspect
import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxnorms
import jaxnorms.equinox
import jaxnorms.optim

DATA = Path(__file__).parent.resolve() / "data"


FRAMEWORKS = ("jaxnorms.equinox", "jaxnorms.linen", "jaxnorms.nnx")


def public(frameworks=FRAMEWORKS):
    """Every public function and class, by its name."""
    modules = [jaxnorms, jaxnorms.optim, jaxnorms.paddle]
    modules += map(importlib.import_module, frameworks)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def signatures(frameworks=FRAMEWORKS):
    """For each public name, its parameters as [name, kind, default].

    That is None for a property, and for a layer, whose parameters are its framework's.
    """
    found = {
        name: None if name.startswith(FRAMEWORKS) and inspect.isclass(x) else x
        for name, x in public(frameworks).items()
    }
    found |= {
        f"jaxnorms.SelectedRows.{name}": member
        for name, member in vars(jaxnorms.SelectedRows).items()
        if name.startswith("__") or not name.startswith("_")
        if callable(member) or isinstance(member, property)
    }
    describe = lambda p: [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
    return {
        name: [*map(describe, inspect.signature(x).parameters.values())] if callable(x) else None
        for name, x in found.items()
    }


_CLIPS_AND_ADAM = optax.chain(
    jaxnorms.optim.clip_by_global_norm(9.0),
    jaxnorms.optim.clip_by_global_norm(1.0, record_norm=True),
    jaxnorms.optim.lazy(optax.adam(0.1)),
)
_GUARDED = jaxnorms.optim.guard(
    jaxnorms.optim.lazy(jaxnorms.optim.rowwise_adagrad(0.1)), 1.0, spike=50, window=3
)
_ROUNDED = optax.chain(jaxnorms.optim.lazy(optax.sgd(0.01)), jaxnorms.optim.stochastic_rounding(0))
_WIDE_STATE = jaxnorms.optim.guard(
    optax.chain(jaxnorms.optim.lazy(optax.adam(0.1)), jaxnorms.optim.stochastic_rounding(0)), 1.0
)
# What each release stored. Together they have every state that jaxnorms defines.
OPTIMIZERS = {
    "0.1.0": _CLIPS_AND_ADAM,
    "0.2.0": _GUARDED,
    "0.3.0": _ROUNDED,
    "0.4.0": _WIDE_STATE,
    "0.5.0": _WIDE_STATE,
}


def _gradient(params, step):
    loss = lambda p: jnp.sin(p["table"][np.array([step, 4, step])] @ p["head"]).sum()
    return jaxnorms.sparse_grad(loss, {"table": True, "head": False})(params)


def start(version):
    params = {"table": jnp.cos(jnp.arange(12.0)).reshape(6, 2), "head": jnp.array([1.0, -2.0])}
    if OPTIMIZERS[version] in (_ROUNDED, _WIDE_STATE):
        params["table"] = params["table"].astype(jnp.bfloat16)
    return {
        "params": params,
        "state": OPTIMIZERS[version].init(params),
        "pending": _gradient(params, 0),
    }


def train(version, run, steps):
    """A gradient is left pending, so that what is stored holds a `SelectedRows`."""
    for step in steps:
        updates, state = OPTIMIZERS[version].update(run["pending"], run["state"], run["params"])
        params = optax.apply_updates(run["params"], updates)
        run = {"params": params, "state": state, "pending": _gradient(params, step)}
    return run


def half_batch_norm():
    """A float16 layer and its fresh state."""
    make = eqx.nn.make_with_state(jaxnorms.equinox.BatchNorm)
    return make(2, "batch", momentum=0.0, dtype=jnp.float16, mode="batch")


def normalise_a_wide_spread(layer, state):
    """Only the first channel's variance is beyond float16."""
    x = np.float16([[-600, -3], [-200, -1], [200, 1], [600, 3]])
    return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)


if __name__ == "__main__":
    version = jaxnorms.__version__
    folder = DATA / version
    folder.mkdir()
    lines = [f" {json.dumps(name)}: {json.dumps(x)}" for name, x in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    halfway = train(version, start(version), [1, 2])
    (folder / "run.pickle").write_bytes(pickle.dumps(jax.device_get(halfway)))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(folder / "checkpoint", jax.device_get(halfway))
    (folder / "checkpoint/commit_success.txt").write_text("")  # it holds this machine's path
    trained = jax.tree.leaves(train(version, halfway, [3, 1]))
    np.savez(folder / "trained.npz", *(np.asarray(x).astype(np.float64) for x in trained))
    _, statistics = normalise_a_wide_spread(*half_batch_norm())
    eqx.tree_serialise_leaves(folder / "batch_norm.eqx", statistics)
    private = jaxnorms.clipped_grad(jaxnorms.squared_l2_distance, 1.0)
    examples = jaxnorms.PerExample(np.float32([1, 2]), np.float32([3, 4]), None)
    # Each framework's names are pickled apart, so that the rest open without it.
    names = {name: pickle.dumps(x) for name, x in public().items() if callable(x)}
    objects = {"names": names, "examples": examples, "private": private}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
