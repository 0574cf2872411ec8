"""Loads the native CPU library and registers its handlers with XLA."""

import ctypes
import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

ISAS = ("baseline", "avx2", "avx512")
_HANDLERS = (
    "sum",
    "leaf_sums",
    "mean",
    "norm",
    "dot_with_direction",
    "clip_factors",
    "scale_rows",
    "rescale_backward",
    "layer",
    "layer_backward",
    "clipped_sum",
    "merge",
    "bag_backward",
    "bag",
    "set_rows",
    "pairwise",
    "pairwise_backward",
    "nearest",
)
_REMEDY = (
    "With GCC or Clang on the PATH, install jaxnorms again as you did, but with `pip install -v "
    "--force-reinstall --no-deps --no-cache-dir`, since pip keeps the wheel that it built before."
)


def _setting(variable: str, choices: Sequence[str], default: str) -> str:
    value = os.environ.get(variable) or default
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}. Set it to one of {', '.join(choices)}.")
    return value


def source_digest() -> str:
    """A hash of the C++ beside this file. CMakeLists.txt builds the same one into the library."""
    paths = sorted(
        p for p in Path(__file__).with_name("src").iterdir() if p.suffix in (".cc", ".h")
    )
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)
    return hashlib.sha256(digests.encode()).hexdigest()


def _load() -> ctypes.CDLL:
    # The library is found through the installed distribution rather than beside this file, so
    # that it is also found when a source checkout comes first on the import path.
    distribution = importlib.metadata.distribution("jaxnorms")
    path = str(distribution.locate_file("jaxnorms/_native/libjaxnorms.so"))
    if not os.path.exists(path):
        raise OSError("it was not built, for want of a C++17 compiler or because the build failed")
    library = ctypes.CDLL(path)
    if not hasattr(library, f"jaxnorms_sources_{source_digest()}"):
        raise OSError("it was built from other sources")
    # This module is not part of JAX's public API, so losing it must cost only the native backend.
    from jaxlib import xla_client

    for handler in _HANDLERS:
        name = f"jaxnorms_{handler}"
        # `jax.ffi.register_ffi_target` would put this off until the CPU backend starts, and a
        # handler that XLA refused would then stop all of JAX.
        capsule = jax.ffi.pycapsule(library[name])
        xla_client._xla.register_custom_call_target(name, capsule, "cpu", api_version=1)
    return library


def select_isa(cap: str) -> str:
    """Switches to the best instruction set that the processor has, up to `cap`, and names it."""
    assert loaded is not None
    return ISAS[loaded.jaxnorms_select_isa(ISAS.index(cap))]


_backend = _setting("JAXNORMS_BACKEND", ("auto", "xla", "native"), "auto")
_cap = _setting("JAXNORMS_ISA", ISAS, ISAS[-1])

loaded: ctypes.CDLL | None = None
if _backend == "xla":
    status = "xla (JAXNORMS_BACKEND=xla)"
else:
    try:
        loaded = _load()
        status = f"native ({select_isa(_cap)})"
    except (OSError, RuntimeError, AttributeError, ImportError) as error:
        _why = f"no native library: {error}"
        if _backend == "native":
            raise ImportError(
                f"JAXNORMS_BACKEND is 'native', but there is {_why}. {_REMEDY}"
            ) from error
        status = f"xla ({_why})"
        warnings.warn(
            f"jaxnorms runs in XLA alone, which is slower on the CPU. There is {_why}. {_REMEDY} "
            "To do without the library and this warning, set JAXNORMS_BACKEND=xla.",
            stacklevel=1,
        )
