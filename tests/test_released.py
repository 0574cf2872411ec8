"""What was written against a release, or stored by one, keeps working."""

import json
import pickle

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import released
from helpers import assert_close, assert_values

import jaxnorms

pytestmark = pytest.mark.usefixtures("default_promotion")
each_release = pytest.mark.parametrize(
    "folder", sorted(released.DATA.glob("*.*.*")), ids=lambda p: p.name
)

# The changelog has the upgrade step for each of these.
CHANGED = {
    ("jaxnorms.clipped_grad", "batch_argnums", "KEYWORD_ONLY", "1"): [
        "batch_argnums",
        "KEYWORD_ONLY",
        "None",
    ]
}


@pytest.fixture(params=[(), *((name,) for name in released.FRAMEWORKS)], ids=str)
def frameworks(request):
    """No framework, and then each alone, since one may not import on this JAX."""
    for name in request.param:
        pytest.importorskip(name, exc_type=ImportError)
    return request.param


def within(frameworks, stored):
    others = tuple(set(released.FRAMEWORKS) - set(frameworks))
    return {name: x for name, x in stored.items() if not name.startswith(others)}


def today(name):
    """`jaxnorms.forward` had a second name for each op."""
    return name.replace("jaxnorms.forward.", "jaxnorms.")


@each_release
def test_functions_and_results_that_were_pickled_open(folder, frameworks):
    stored, now = (
        pickle.loads((folder / "objects.pickle").read_bytes()),
        released.public(frameworks),
    )
    for name, found in within(frameworks, stored["names"]).items():
        found = pickle.loads(found) if isinstance(found, bytes) else found
        assert found is now[today(name)]
    if folder.name == "0.1.0":  # It had no `clipped_grad`.
        return
    assert type(stored["examples"]) is jaxnorms.PerExample
    assert stored["examples"].norms.tolist() == [3, 4]
    assert_values(stored["private"](np.zeros(2), np.float32([[3, 4]]))[0], [-0.6, -0.8])


@each_release
def test_signatures_only_grow(folder, frameworks):
    now, stored = released.signatures(frameworks), (folder / "signatures.json").read_text()
    for name, before in within(frameworks, json.loads(stored)).items():
        if name == "jaxnorms.forward":
            continue
        name = today(name)
        assert (now[name] is None) == (before is None), name
        if before is None:
            continue
        before = [CHANGED.get((name, *p), p) for p in before]
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(p in now[name] for p in before), name
        assert all(p in before or p[2] is not None for p in now[name]), name


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
@each_release
def test_a_stored_run_trains_on_to_the_same_result(folder, form):
    if form == "pickle":
        run = pickle.loads((folder / "run.pickle").read_bytes())
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            run = checkpointer.restore(folder / "checkpoint", released.start(folder.name))
    assert jax.tree.structure(run) == jax.tree.structure(released.start(folder.name))
    with np.load(folder / "trained.npz") as trained:
        assert_close(released.train(folder.name, run, [3, 1]), list(trained.values()), 1e-5)


@pytest.mark.parametrize(
    "path", sorted(released.DATA.glob("*/batch_norm.eqx")), ids=lambda p: p.parent.name
)
def test_stored_running_statistics_in_float16(path):
    layer, state = released.half_batch_norm()
    if path.parent.name < "0.5":  # This is the changelog's upgrade step.
        state = jax.tree.map(lambda x: x.astype(np.float16) if x.dtype == "float32" else x, state)
    state = eqx.tree_deserialise_leaves(path, state)
    for _ in ("as stored", "after a step of training"):
        out, _ = released.normalise_a_wide_spread(eqx.nn.inference_mode(layer), state)
        assert_close(out, (np.array([[-3, -1, 1, 3]] * 2).T / np.sqrt(5)).astype(np.float16))
        _, state = released.normalise_a_wide_spread(layer, state)


def test_a_new_pickle_names_no_private_module(frameworks):
    """Such a name would tie the package's files to where they are."""
    private = jaxnorms.clipped_grad(jaxnorms.squared_l2_distance, 1.0, batch_argnums=1)
    names = [x for x in released.public(frameworks).values() if callable(x)]
    stored = pickle.dumps([private, names, *map(released.start, released.OPTIMIZERS)])
    assert b"jaxnorms._" not in stored
    opened = pickle.loads(stored)[0]
    assert_values(opened(np.zeros(2), np.float32([[3, 4]]))[0], [-0.6, -0.8])
