"""What takes a process of its own: imports, settings, caches, exports and several hosts."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import split_tables
from helpers import ROOT, assert_close, finish, isas, run_python, start_python
from ops_table import OPS, scalar

from jaxnorms._native import library

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="children run on the CPU")


def test_importing_starts_nothing():
    code = """
import sys, jax, jaxnorms
jax.config.update("jax_num_cpu_devices", 3)  # an error once a backend has started
print(jax.device_count(), {"optax", "chex", "flax"} & set(sys.modules))
"""
    assert run_python(code).strip() == "3 set()"


@pytest.mark.parametrize(
    "call", ["jaxnorms.l1_norm(x)", "jaxnorms.sparse_grad(lambda t: t[0].sum(), sparse=True)(x)"]
)
def test_the_first_program_is_traced_once(call):
    code = f"""
import jax, jaxnorms
@jax.jit
def step(x):
    print("traced")
    return {call}
for _ in range(3):
    step(jax.numpy.ones((3, 2)))
"""
    assert run_python(code).split() == ["traced"]


def test_optim_says_what_to_install():
    code = "import sys; sys.modules['optax'] = None; import jaxnorms; jaxnorms.optim"
    assert "pip install optax" in start_python(code).communicate()[1]


def test_the_report_names_the_backend(backend):
    code = "import runpy; runpy.run_module('jaxnorms', run_name='__main__')"
    lowest, *_ = isas()
    expected = f"native ({lowest})" if backend == "native" else "xla ("
    assert f"CPU backend: {expected}" in run_python(code, JAXNORMS_ISA=lowest.replace("xla", ""))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has a least level")
def test_a_processor_without_avx2_runs_in_xla_in_silence(native_only):
    code = "import jaxnorms, numpy; print(jaxnorms.l1_norm(numpy.ones(9000)))"
    run = lambda backend: start_python(code, JAXNORMS_ISA="baseline", JAXNORMS_BACKEND=backend)
    assert run("auto").communicate() == ("9000.0\n", "")
    assert "it needs AVX2" in run("native").communicate()[1]


def test_bad_settings_are_errors():
    error = start_python("import jaxnorms", JAXNORMS_BACKEND="fast").communicate()[1]
    assert "JAXNORMS_BACKEND is 'fast'. Set it to one of auto, xla, native" in error


@pytest.mark.slow
def test_the_compilation_cache_serves_both_backends(tmp_path, native_only):
    code = """
import jax, jaxnorms, numpy as np
x = np.pad(np.float32([3, -4]), 9000)
print(jax.jit(lambda x: jaxnorms.l1_norm(x) + jaxnorms.l2_norm(x))(x))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    entries = []
    for backend in ("native", "xla", "native", "xla"):
        assert run_python(code, JAXNORMS_BACKEND=backend, **cache).strip() == "12.0"
        entries.append(len(list(tmp_path.iterdir())))
    assert 0 < entries[0] < entries[1] == entries[3]


@pytest.mark.slow
def test_an_exported_program_runs_without_jaxnorms(tmp_path):
    def program(form):
        return jax.jit(lambda: [jax.value_and_grad(scalar(form(op)))(*op.args()) for op in OPS])

    exported = jax.export.export(program(lambda op: op), platforms=["cpu", "cuda", "tpu"])()
    (tmp_path / "program").write_bytes(exported.serialize())
    code = """
import json, pathlib, sys, jax
results = jax.export.deserialize(pathlib.Path(sys.argv[1]).read_bytes()).call()
assert "jaxnorms" not in sys.modules
print(json.dumps([x.tolist() for x in jax.tree.leaves(results)]))
"""
    results = [np.float32(x) for x in json.loads(run_python(code, tmp_path / "program"))]
    assert_close(results, program(lambda op: op.plain)(), 2e-5)


@pytest.mark.slow
def test_two_processes_give_the_one_process_result(default_promotion):
    code = """
import json, sys, jax
address, process, tests = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address,
    cluster_detection_method="deactivate"
)
sys.path.insert(0, tests)
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from ops_table import N, OPS, scalar
import jaxnorms, numpy as np

mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
def shard(x):
    x, spec = np.asarray(x), P(*("data" if size == N else None for size in x.shape))
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

def step(all_args):
    moved = [args[0] - jax.grad(scalar(op))(*args) for op, args in zip(OPS, all_args)]
    private = jaxnorms.clipped_grad(lambda w, x: jax.numpy.sin(x @ w).sum(), 1.0)
    return [*moved, private(np.ones((3, 4), "f"), all_args[0][0])[0]]

args = [tuple(map(shard, op.args())) for op in OPS]
results = jax.jit(step, out_shardings=NamedSharding(mesh, P()))(args)

import split_tables
for kind in split_tables.KINDS:
    table = split_tables.train(kind, devices=jax.devices())[0][0]
    results.append(multihost_utils.process_allgather(table, tiled=True)[:300, :2])
print(json.dumps([np.asarray(x).tolist() for x in results]))
"""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # JAX's CPU processes deadlock when only one of them finds a program in the cache.
    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    processes = [start_python(code, address, i, ROOT / "tests", **uncached) for i in range(2)]
    try:
        with ThreadPoolExecutor(2) as pool:  # each waits for the other, so no pipe may fill up
            outputs = list(pool.map(finish, processes))
    finally:
        for process in processes:
            process.kill()
    right = [op.args()[0] - jax.jit(jax.grad(scalar(op.plain)))(*op.args()) for op in OPS]
    x = np.asarray(OPS[0].args()[0])
    grads = (x * np.cos(x.sum(1, keepdims=True)))[..., None] * np.ones(4)
    right.append(np.tensordot(np.minimum(1, 1 / np.linalg.norm(grads, axis=(1, 2))), grads, 1))
    right += [split_tables.train()[0][0][:300, :2]] * len(split_tables.KINDS)
    for output in outputs:
        assert_close([np.float32(x) for x in json.loads(output.splitlines()[-1])], right, 2e-5)


def _installed_with(library_source, folder):
    """The environment of an install whose library is built from that C, or is missing."""
    (folder / "jaxnorms-0.dist-info").mkdir()
    (folder / "jaxnorms-0.dist-info/METADATA").write_text("Name: jaxnorms\nVersion: 0\n")
    if library_source:
        path = folder / "jaxnorms/_native/libjaxnorms.so"
        path.parent.mkdir(parents=True)
        command = [
            "c++",
            "-xc++",
            "-shared",
            "-fPIC",
            "-w",
            f"-I{jax.ffi.include_dir()}",
            "-o",
            path,
            "-",
        ]
        subprocess.run(command, input=library_source, text=True, check=True)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "JAXNORMS_BACKEND": "auto"}


REFUSED = f"""
#include "xla/ffi/api/c_api.h"
extern "C" void jaxnorms_sources_{library.source_digest()}() {{}}
extern "C" XLA_FFI_Error* jaxnorms_sum(XLA_FFI_CallFrame* frame) {{
  auto* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {{XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 99, 0}};
  return nullptr;
}}
"""


@pytest.mark.parametrize(
    ("platform", "source", "cause", "advice"),
    [
        ("linux", None, "it was not built", "g++ or clang++"),
        ("darwin", None, "it was not built", "xcode-select --install"),
        ("linux", "int stale;", "other sources", "--no-cache-dir"),
        ("linux", REFUSED, "version", "an earlier JAX"),
    ],
    ids=["missing", "missing on a Mac", "stale", "refused"],
)
def test_a_library_that_cannot_be_used_gives_one_warning(
    platform, source, cause, advice, tmp_path, native_only
):
    out, err = _report_on(platform, **_installed_with(source, tmp_path))
    assert "9000.0" in out and cause in out, err
    assert err.count("Warning") == 1
    assert err.count(cause) >= 2 and err.count(advice) == 2  # in the error, and in the warning


def _report_on(platform, **env):
    """Imports jaxnorms as if on that platform, first with the native backend required."""
    code = f"""
import jax, jax.extend, numpy as np, os, runpy, sys
jax.devices()
real, sys.platform, os.environ["JAXNORMS_BACKEND"] = sys.platform, "{platform}", "native"
try:
    import jaxnorms
except ImportError as error:
    print(error, file=sys.stderr)
del os.environ["JAXNORMS_BACKEND"]
import jaxnorms
sys.platform = real
print(jaxnorms.l1_norm(np.ones(9000)))
runpy.run_module("jaxnorms", run_name="__main__")
"""
    return start_python(code, **env).communicate()


def test_windows_runs_in_xla_and_says_why_only_when_asked():
    out, err = _report_on("win32")
    assert "9000.0" in out and "CPU backend: xla (no native library: Windows has none" in out
    assert "Warning" not in err
    assert "JAXNORMS_BACKEND is 'native'" in err and "WSL" in err


def test_an_install_on_windows_builds_nothing(tmp_path):
    code = """
import os, sys
from unittest import mock
from scikit_build_core import build
from scikit_build_core.settings import skbuild_overrides
os.chdir(sys.argv[1])
windows = mock.Mock(wraps=sys, platform="win32", version_info=sys.version_info)
with mock.patch.object(skbuild_overrides, "sys", windows):
    print(build.get_requires_for_build_wheel(), build.build_wheel(sys.argv[2]))
"""
    out = run_python(code, ROOT, tmp_path)
    assert "CMake" not in out
    assert out.splitlines()[-1].startswith("[] ") and out.endswith("-py3-none-any.whl\n")


def test_losing_a_private_module_of_jaxlib_costs_only_the_native_backend(native_only):
    code = (
        "import jax, jax.extend, jaxlib, sys; del jaxlib.xla_client; "
        "sys.modules['jaxlib.xla_client'] = None; import jaxnorms; print(jaxnorms.l1_norm(-2.0))"
    )
    out, err = start_python(code, JAXNORMS_BACKEND="auto").communicate()
    assert out.strip() == "2.0" and "runs in XLA alone" in err, err
