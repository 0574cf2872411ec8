"""What was written against a release, or stored by one, keeps working."""

import json
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import released
from helpers import assert_close

pytestmark = [
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.parametrize("folder", sorted(released.DATA.glob("*.*.*")), ids=lambda p: p.name),
]


def test_signatures_only_grow(folder):
    now = released.signatures()
    for name, before in json.loads((folder / "signatures.json").read_text()).items():
        assert (now[name] is None) == (before is None), name
        if before is None:
            continue
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(p in now[name] for p in before), name
        assert all(p in before or p[2] is not None for p in now[name]), name


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
def test_a_stored_run_trains_on_to_the_same_result(folder, form):
    if form == "pickle":
        run = pickle.loads((folder / "run.pickle").read_bytes())
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            run = checkpointer.restore(folder / "checkpoint", released.start(folder.name))
    assert jax.tree.structure(run) == jax.tree.structure(released.start(folder.name))
    with np.load(folder / "trained.npz") as trained:
        assert_close(released.train(folder.name, run, [3, 1]), list(trained.values()), 1e-5)
