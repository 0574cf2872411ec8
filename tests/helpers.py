"""Comparisons with NumPy in float64, and other things that several test files need."""

import os
import subprocess
import sys
import types
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxnorms._native import library
from jaxnorms._rows import runs

ROOT = Path(__file__).parent.parent
TEST_ALL = bool(os.environ.get("JAXNORMS_TEST_ALL"))
FLOATS = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
DTYPES = [*FLOATS, jnp.complex64, jnp.complex128]


def search_memory():
    """The most bytes that a search may hold, whatever its size. A GPU has larger blocks."""
    return 64e6 if jax.default_backend() == "cpu" else 1.2e9


def wide(x):
    """A NumPy array of float64 or complex128."""
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def slow_if(condition):
    """The marks of a case that the README's command leaves to CI."""
    return [pytest.mark.slow] if condition else []


def seeded(*words):
    """A generator that is the same on every run, and differs between tests."""
    return np.random.default_rng(zlib.crc32(" ".join(map(str, words)).encode()))


def normal(rng, shape, dtype=np.float32):
    x = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.standard_normal(shape)
    return np.asarray(x).astype(dtype)


def tolerance(dtype):
    """One rounding for the 16-bit dtypes, which sum in float32, and a few for the others."""
    info = jnp.finfo(dtype)
    return float(info.eps) * (1 if info.bits == 16 else 16)


def assert_close(actual, expected, tol=None):
    """Compares trees, to a tolerance relative to the largest finite magnitude of each leaf."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        rtol = tolerance(a.dtype) if tol is None else tol
        e = wide(e)
        scale = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(wide(a), e, rtol=0, atol=rtol * scale)


def assert_values(actual, expected, tol=None):
    """Compares one array with a literal."""
    assert_close(actual, np.asarray(expected), tol)


def make_mesh(shape=(4,), names=("data",), kind=AxisType.Auto):
    return jax.make_mesh(shape, names, (kind,) * len(names), devices=jax.devices("cpu"))


def isas():
    """The instruction sets that this machine can run, each switched on in turn."""
    if library.loaded is None:
        yield "xla"
        return
    try:
        for isa in library.ISAS:
            if library.select_isa(isa) == isa:
                yield isa
    finally:
        library.select_isa(os.environ.get("JAXNORMS_ISA") or library.ISAS[-1])


def accelerator_form(fun):
    """Runs the program that a GPU with no Triton would get, on the default device."""
    unchecked = [jax.export.DisabledSafetyCheck.platform()]
    exporter = jax.export.export(jax.jit(fun), platforms=["cuda"], disabled_checks=unchecked)
    scanned = lambda x, dtype: jax.lax.associative_scan(jnp.add, x.astype(dtype))

    def run(*args):
        with pytest.MonkeyPatch.context() as patch:
            if jax.default_backend() == "cpu":  # JAX's GPU form of it can abort the CPU's compiler.
                patch.setattr(runs, "jnp", types.SimpleNamespace(**vars(jnp) | {"cumsum": scanned}))
            exported = exporter(*args)
            if jax.default_backend() == "cpu" and "chlo.scan" in exported.mlir_module():
                jax.clear_caches()  # An earlier test left a trace that has the real one.
                exported = exporter(*args)
        return exported.call(*args)

    return run


def import_nnx():
    """NNX uses JAX's private names, so it can lag: Flax 0.12.12's does not import on JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def start_python(code, *args, **env):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, args)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Waits for a process that must succeed, and returns what it printed."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def run_python(code, *args, **env):
    return finish(start_python(code, *args, **env))
