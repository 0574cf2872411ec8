"""Runs every test on both backends, with four simulated devices and JAX's strict settings."""

import jax
import numpy as np
import pytest

from jaxnorms._kernels import cpu

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", params=["native", "xla"], autouse=True)
def backend(request):
    if request.param == "native" and cpu.library is None:
        pytest.skip(f"the CPU backend is {cpu.status}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXNORMS_BACKEND", request.param)  # for child processes
        if request.param == "xla":
            patch.setattr(cpu, "library", None)
        jax.clear_caches()
        yield request.param


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def native_only(backend):
    if backend != "native" or jax.default_backend() != "cpu":
        pytest.skip("a test of the native library")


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
