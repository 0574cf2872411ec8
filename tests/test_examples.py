"""The example programs train on real data, and the examples in the documentation run."""

import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import quickstart
from helpers import ROOT, import_nnx

import jaxnorms
import jaxnorms.optim

pytestmark = pytest.mark.usefixtures("default_promotion")


@jax.jit
def plain_step(layers, images, penalty):
    def loss(layers):
        errors = jnp.sum((quickstart.reconstruct(layers, images) - images) ** 2, 1)
        return jnp.mean(errors) + penalty * sum(jnp.sum(jnp.abs(w)) for w, _ in layers)

    value, grads = jax.value_and_grad(loss)(layers)
    clip = lambda g: g * jnp.minimum(1, 1 / jnp.linalg.norm(g))
    return jax.tree.map(lambda p, g: p - quickstart.RATE * clip(g), layers, grads), value


def test_the_quickstart_follows_plain_jax(backend):
    images, _ = quickstart.digits()
    ours, plain = (
        np.array([loss for _, loss in quickstart.train(images, 300, step=step)])
        for step in (quickstart.step, plain_step)
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-4)
    assert ours[-1] < ours[0] / 4
    program = quickstart.step.lower(quickstart.initial_layers(), images[:64], 1e-4).as_text()
    assert ("@jaxnorms_sum" in program) == (backend == "native")


@pytest.mark.slow
def test_sparse_training_on_movielens():
    movielens = pytest.importorskip("movielens")
    runs = {name: movielens.train(*run, steps=300) for name, run in movielens.RUNS.items()}
    dense, lazy = (runs[f"{kind} row-wise Adagrad"][1] for kind in ("dense", "lazy"))
    np.testing.assert_allclose(lazy, dense, rtol=1e-4)
    assert movielens.recall_of(runs["lazy Adam"][0]) > 1.2 * movielens.recall_of_the_most_popular()


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxnorms, jaxnorms.paddle, jaxnorms.optim)
    for name in module.__all__
    if name not in ("forward", "paddle", "ClipState", "GuardState", "PerExample", "RoundingState")
}


def run_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    # A GPU's division and root may be off in the last bit, which the examples do not show.
    with np.printoptions(precision=8 if jax.default_backend() == "cpu" else 5):
        result = runner.run(test, clear_globs=False)
    assert result.attempted > 0
    assert result.failed == 0
    return test.globs


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name):
    names = {"jax": jax, "jnp": jnp, "jaxnorms": jaxnorms, "optax": optax}
    run_examples(PUBLIC[name].__doc__, name, names)


def test_docstrings_of_convert():
    run_examples(jaxnorms.equinox.convert.__doc__, "equinox", {"jaxnorms": jaxnorms})
    import_nnx()
    run_examples(jaxnorms.nnx.convert.__doc__, "nnx", {"jaxnorms": jaxnorms})


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```py" in p.read_text()], ids=lambda p: p.name
)
def test_pages(page):
    """A page's blocks share their names. What a `pycon` block shows is checked."""
    names = {}
    if "import dp_accounting" in page.read_text():
        pytest.importorskip("dp_accounting")
    for kind, code in re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.DOTALL):
        if kind == "pycon":
            names = run_examples(code, page.name, names)
        else:
            exec(code, names)
    assert "jaxnorms" in names


def test_the_recipe_for_accumulating_suits_a_bfloat16_model():
    (recipe,) = re.findall(r"^wide_zeros = .*\n.*", (ROOT / "docs/sparse.md").read_text(), re.M)
    params, bags = {"table": jnp.ones(5, jnp.bfloat16), "bias": jnp.bfloat16(1)}, jnp.array([2])
    loss = lambda params, bags: params["table"][bags].sum() + params["bias"]
    grad = jaxnorms.sparse_grad(loss, {"table": True, "bias": False})
    names = {"jax": jax, "jnp": jnp, "grad": grad, "params": params, "bags": bags}
    exec(recipe, names)
    add = lambda _, total: jaxnorms.accumulate(total, grad(params, bags))
    total = jax.lax.fori_loop(0, 1000, add, names["zero"])
    assert total["bias"] == 1000 and total["table"].to_dense().tolist() == [0, 0, 1000, 0, 0]
