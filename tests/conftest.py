"""Four simulated devices and JAX's strict settings. `JAXNORMS_BACKEND` picks the backend."""

import collections
import contextlib
import gc
import os
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from forcing import triton_everywhere
from outcomes import Outcomes

from jaxnorms._clipping import rescale_kernels
from jaxnorms._core import cpu_costs
from jaxnorms._native import library
from jaxnorms._search import pairwise_kernels
from jaxnorms._triton import support

# This skips only the code generator's optimisations. XLA's rewrites, which can change values, stay.
_quick = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
jax.config.update("jax_disable_most_optimizations", _quick == "1")
if _quick == "1" and jax.__version_info__ < (0, 11):  # its older code generator is twice as quick
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and few cycles
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--outcomes",
        type=Path,
        help="a file to add each test's outcome to as it ends. Tests that it has are left out.",
    )
    parser.addoption(
        "--sample",
        action="store_true",
        help="run a fixed quarter of each test's cases, as when repeating it in other settings",
    )
    parser.addoption(
        "--triton",
        action="store_true",
        help="take the Triton kernels wherever they can run: on the card, or in the interpreter",
    )
    parser.addoption(
        "--native",
        action="store_true",
        help="of the forced routes, run only the native ones, as under emulation",
    )


def pytest_configure(config):
    if config.getoption("triton"):
        triton_everywhere(pytest.MonkeyPatch())
    if path := config.getoption("outcomes"):
        config.pluginmanager.register(Outcomes(path, getattr(config, "workerinput", None)))


def pytest_report_header():
    device = jax.devices()[0]
    backends = f"CPU backend: {library.status}, GPU backend: {support.status(device.client)}"
    return f"JAX {jax.__version__} on {device.device_kind}, {backends}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample"):
        return
    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for many in cases.values() for item in many[: max(2, len(many) // 4)]}
    items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session")
def backend(pytestconfig):
    if pytestconfig.getoption("triton") or not support.obstacle(jax.devices()[0].client):
        return "triton"
    return "native" if library.loaded and jax.default_backend() == "cpu" else "xla"


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    yield
    jax.clear_caches()


@contextlib.contextmanager
def _planned_as(size):
    """Has the kernels take every array for a `tiny` one, one that is `cached`, or a `large` one.

    A `long` one is large, and has too many terms in each sum to spell them out.
    """
    with pytest.MonkeyPatch.context() as patch:
        if size != "tiny":
            patch.setattr(cpu_costs, "CALL_OPERATIONS", 0)
            patch.setattr(pairwise_kernels, "PANEL_POINTS", 0)
        if size in ("cached", "long"):
            patch.setattr(cpu_costs, "UNROLLED_TERMS", 0)
            patch.setattr(rescale_kernels, "CPU_SHORT_SLICE", 0)
        if size in ("large", "long"):
            patch.setattr(cpu_costs, "CACHED_BYTES", 0)
        yield size


@pytest.fixture
def planned_as(request):
    with _planned_as(request.param) as size:
        yield size


@pytest.fixture(scope="module")
def beyond_tiny():
    """Small arrays take the routes of larger ones, and so reach the native library."""
    with _planned_as("cached"):
        yield


@pytest.fixture
def native_only(backend):
    if backend != "native":
        pytest.skip("a test of the native library")


@pytest.fixture
def on_cpu():
    """For a test of the CPU's routes, on a machine whose default device may be a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def fused():
    if jax.config.values.get("jax_custom_vjp3"):
        pytest.skip("with the upgrade flags, JAX writes out what would otherwise be fused")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def default_promotion():
    """For other libraries' code, which need not pass the strict settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(params=[np.float32, jax.numpy.bfloat16], ids=["float32", "bfloat16"])
def table_dtype(request, backend):
    """The dtypes of table that a scatter updates in place."""
    if request.param != np.float32 and backend != "native" and jax.__version_info__ < (0, 12):
        request.applymarker(pytest.mark.xfail(reason="this jaxlib's CPU scatter widens the table"))
    return request.param
