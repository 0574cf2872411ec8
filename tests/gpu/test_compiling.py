"""Compiles the Triton kernels for an H100, and checks the choice of the backend. It needs no card.

Most of these tests need the `h100` extra.
"""

import functools
import importlib.metadata
import re
import subprocess
import tomllib
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import atomic_sums, compiled
from helpers import ROOT, run_python

import jaxnorms as jn
from jaxnorms._native import library
from jaxnorms._triton import calls, support

pytestmark = pytest.mark.usefixtures("default_promotion")

array = lambda *shape, dtype=np.float32: jax.ShapeDtypeStruct(shape, dtype)
bfloat16s, ids = (functools.partial(array, dtype=dtype) for dtype in (jnp.bfloat16, np.int32))


@pytest.fixture
def launches(monkeypatch, pytestconfig):
    pytest.importorskip("jax_cuda13_plugin")
    pytest.importorskip("triton")
    if library.backend == "xla" or pytestconfig.getoption("triton"):
        pytest.skip("a test of the default routes")
    found, run = [], calls.run
    monkeypatch.setattr(calls, "run", lambda x, *rest: found.append(x) or run(x, *rest))
    jax.clear_caches()
    return found


def gradient(fun):
    def value_and_grad(*args):
        floats = [i for i, x in enumerate(args) if x.dtype != np.int32]
        return jax.value_and_grad(lambda *xs: jnp.sin(fun(*xs).astype("f4")).sum(), floats)(*args)

    return value_and_grad


def kernels_in(program):
    calls = re.findall(r'custom_call_target="__gpu\$xla.gpu.ptx".*', program.as_text())
    return {re.search(r'[{ ]name = \\?"(\w+)', call)[1] for call in calls}


LAYER, RESCALE = {"layer", "layer_backward"}, {"rescale", "rescale_backward"}
_tangent = lambda fun: lambda x, *others: jax.jvp(lambda x: fun(x, *others), [x], [x * x])
_clip_rows = lambda x: jn.clip_by_norm(x, 1.0, -1)
_filtered = lambda x, y, where, *labels: jn.k_nearest(x, y, 5, where=where > 0, exclude=labels)
_merged = lambda ids, values: jn.clip_by_norm(jn.SelectedRows(ids, values, 10**6), 1.0).values
_bags = lambda table, ids: jnp.sin(jn.embedding_bag(table, ids)).sum()
TABLE, BAGS = bfloat16s(10**6, 96), ids(4096, 50)
# The kernels that each program must have, the program, and its arguments.
PROGRAMS = {
    "rms_norm": (LAYER, gradient(jn.rms_norm), bfloat16s(9999, 4096), array(4096)),
    "layer_norm": (LAYER, gradient(jn.layer_norm), array(9999, 1001), array(1001), array(1001)),
    "short rows": (LAYER, gradient(jn.layer_norm), array(99_999, 8, dtype=np.float16)),
    "long rows": (LAYER, gradient(jn.layer_norm), array(999, 8192)),
    "longer rows": ({"layer"}, gradient(jn.layer_norm), array(999, 16384)),
    "a scale for each example": (
        LAYER,
        gradient(jn.layer_norm),
        array(8, 255, 96),
        array(8, 1, 96),
    ),
    "vmap of a layer": (
        LAYER,
        gradient(jax.vmap(jn.rms_norm, (0, None))),
        array(99, 64),
        array(64),
    ),
    "vmap of its gradient": (
        LAYER,
        jax.vmap(gradient(jn.rms_norm), (0, None)),
        array(9, 80, 64),
        array(64),
    ),
    "jvp of a layer": (LAYER, _tangent(jn.layer_norm), array(999, 768), array(768)),
    "clip of rows": (RESCALE, gradient(_clip_rows), bfloat16s(9999, 128)),
    "vmap and jvp of a clip": (RESCALE, jax.vmap(_tangent(_clip_rows)), array(9, 99, 300)),
    "l2_normalize": (RESCALE, gradient(jn.l2_normalize), array(99, 16384)),
    "batch_norm": ({"column_sums"}, lambda x: jn.batch_norm(x), bfloat16s(32, 28, 28, 64)),
    "group_norm": (
        {"column_sums"},
        gradient(lambda x: jn.group_norm(x, 32)),
        array(8, 33, 33, 320),
    ),
    "distances": (
        {"distances", "pulls"},
        gradient(jn.pairwise_distance),
        array(999, 77),
        array(700, 77),
    ),
    "l1 in three dimensions": (
        {"distances", "pulls_of_few_features"},
        gradient(functools.partial(jn.pairwise_distance, metric="l1")),
        array(2000, 3),
    ),
    "nearest": ({"group_minima", "distances"}, jax.vmap(jn.nearest), *[array(8, 2000, 3)] * 2),
    "a filtered search": (
        {"group_minima", "distances"},
        _filtered,
        *[array(999, 2), bfloat16s(5000, 2), ids(999, 5000), ids(999), ids(5000)],
    ),
    "a merge": ({"run_sums"}, _merged, ids(99_999), bfloat16s(99_999, 100)),
    "merged bags": (
        {"bag_sums", "run_sums"},
        jn.sparse_grad(_bags, True, max_rows=9999),
        TABLE,
        BAGS,
    ),
    "a table's dense gradient": ({"bag_sums", "run_sums"}, jax.grad(_bags), TABLE, BAGS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_its_kernels(name, launches, tmp_path):
    import triton

    kernels, *program = PROGRAMS[name]
    found = compiled(*program)
    assert kernels_in(found) == kernels
    assert "run_sums" not in kernels or atomic_sums(found.as_text()) == 0
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    for ptx, shared_bytes in set(map(calls.compiled, launches)):
        assert shared_bytes <= 48 << 10 and ".target sm_80" in ptx and ".version 8.0" in ptx
        (tmp_path / "kernel.ptx").write_text(ptx)
        for card in ("sm_80", "sm_90"):
            subprocess.run([ptxas, f"-arch={card}", "kernel.ptx"], cwd=tmp_path, check=True)


def test_those_programs_have_every_kernel():
    sources = (path.read_text() for path in (ROOT / "jaxnorms/_triton/src").glob("*.py"))
    defined = re.findall(r"def ([a-z]\w*)\([^)]*\) -> None", "".join(sources))
    assert set(defined) == set().union(*(kernels for kernels, *_ in PROGRAMS.values()))


IN_XLA = {
    "float64": (gradient(jn.layer_norm), array(99, 64, dtype=np.float64)),
    "complex": (jn.l2_normalize, array(99, 64, dtype=np.complex64)),
    "8-bit floats": (jn.l2_normalize, array(99, 64, dtype=jnp.float8_e4m3fn)),
    "empty": (gradient(jn.rms_norm), array(0, 64)),
    "rows of 3": (gradient(jn.l2_normalize), array(99_999, 3)),
    "a few points": (gradient(jn.pairwise_distance), array(99_999, 3), array(5, 3)),
    "a table that is cast": (lambda t, i: _bags(t.astype("f4"), i), TABLE, BAGS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_XLA)
def test_what_runs_in_xla(name, launches):
    with jax.enable_x64(name == "float64"):
        assert not kernels_in(compiled(*IN_XLA[name]))


@pytest.mark.slow
def test_float32_has_its_kernels_with_x64_on(launches, x64):
    assert kernels_in(compiled(*PROGRAMS["layer_norm"][1:])) == LAYER
    long_ids = array(*BAGS.shape, dtype=np.int64)
    assert kernels_in(compiled(jax.grad(_bags), TABLE, long_ids)) == {"bag_sums", "run_sums"}


def test_an_export_has_no_kernel():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), np.float32)
    for shape in (x, array(99, 64)):
        exported = jax.export.export(jax.jit(gradient(jn.rms_norm)), platforms=["cuda", "rocm"])(
            shape
        )
        assert "ptx" not in exported.mlir_module()


def client(*capabilities):
    devices = [types.SimpleNamespace(compute_capability=x) for x in capabilities]
    return types.SimpleNamespace(devices=lambda: devices)


@pytest.mark.parametrize(
    ("cards", "jax_version", "triton_version", "status"),
    [
        (["8.0"], (0, 10, 2), "3.6.0", "triton (3.6.0)"),
        (["12.0"], (0, 12, 2), "3.9.1+git1", "triton (3.9.1+git1)"),
        (["9.0", "7.5"], (0, 11, 2), "3.6.0", "this card has 7.5"),
        (["gfx942"], (0, 11, 2), "3.6.0", "no NVIDIA card"),
        (["9.0"], (0, 12, 3), "3.6.0", "need JAX 0.10.2 to 0.12.2, and this is 0.12.3"),
        (["9.0"], (0, 11, 2), "3.10.0", "need Triton 3.6 to 3.9, and this is 3.10"),
        (["9.0"], (0, 11, 2), "3.5.1", "need Triton 3.6 to 3.9, and this is 3.5"),
        (["9.0"], (0, 11, 2), None, "the extra `gpu` installs it"),
    ],
)
def test_the_status_says_why(cards, jax_version, triton_version, status, monkeypatch):
    def version(name):
        if triton_version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return triton_version

    monkeypatch.setattr(support, "_obstacle_in_software", support._obstacle_in_software.__wrapped__)
    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(jax, "__version_info__", jax_version)
    monkeypatch.setattr(library, "backend", "auto")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert status in support.status(client(*cards))
    monkeypatch.setattr(library, "backend", "xla")
    assert support.status(client("9.0")) == "xla (JAXNORMS_BACKEND=xla)"


@pytest.mark.slow
def test_an_obstacle_leaves_the_program_to_xla(launches, monkeypatch):
    monkeypatch.setattr(support, "CAPABILITY", (10, 0))
    assert not kernels_in(compiled(*PROGRAMS["rms_norm"][1:]))


def test_the_extra_has_the_supported_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (a, b), (c, d) = support.TRITON_VERSIONS
    assert project["optional-dependencies"]["gpu"][0].startswith(f"triton>={a}.{b},<{c}.{d + 1};")


def test_a_program_for_the_cpu_does_not_import_triton():
    code = (
        "import sys, jaxnorms, numpy; jaxnorms.rms_norm(numpy.ones((99, 64))); print(*sys.modules)"
    )
    assert "triton" not in run_python(code).split()
