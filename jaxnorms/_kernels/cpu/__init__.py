"""Loads the native CPU library and registers its handlers with XLA."""

import ctypes
import importlib.metadata
import os
from collections.abc import Sequence

import jax

ISAS = ("baseline", "avx2", "avx512")
_HANDLERS = (
    "sum",
    "norm",
    "clip_factors",
    "clip_rows",
    "clipped_sum",
    "merge",
    "set_rows",
    "pairwise",
    "pull",
    "nearest",
)


def _setting(variable: str, choices: Sequence[str], default: str) -> str:
    value = os.environ.get(variable) or default
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}. Set it to one of {', '.join(choices)}.")
    return value


def _load() -> ctypes.CDLL:
    # The library is found through the installed distribution rather than beside this file, so
    # that it is also found when a source checkout comes first on the import path.
    distribution = importlib.metadata.distribution("jaxnorms")
    path = str(distribution.locate_file("jaxnorms/_kernels/cpu/libjaxnorms.so"))
    if not os.path.exists(path):
        raise FileNotFoundError("it was not built, which takes a C++17 compiler (GCC or Clang)")
    loaded = ctypes.CDLL(path)
    for handler in _HANDLERS:
        name = f"jaxnorms_{handler}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded[name]), platform="cpu")
    return loaded


def select_isa(cap: str) -> str:
    """Switches to the best instruction set that the processor has, up to `cap`, and names it."""
    assert library is not None
    return ISAS[library.jaxnorms_select_isa(ISAS.index(cap))]


_backend = _setting("JAXNORMS_BACKEND", ("auto", "xla", "native"), "auto")
_cap = _setting("JAXNORMS_ISA", ISAS, ISAS[-1])

library: ctypes.CDLL | None = None
if _backend == "xla":
    status = "xla (JAXNORMS_BACKEND=xla)"
else:
    try:
        library = _load()
        status = f"native ({select_isa(_cap)})"
    except (OSError, importlib.metadata.PackageNotFoundError) as error:
        _why = f"no native library: {error}"
        if _backend == "native":
            raise ImportError(
                f"JAXNORMS_BACKEND is 'native', but there is {_why}. Install jaxnorms again "
                "with a compiler on the PATH, or unset the variable."
            ) from error
        status = f"xla ({_why})"
