"""Loads the native CPU library and registers its handlers with XLA."""

import ctypes
import hashlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

ISAS = ("baseline", "dotprod", "avx2", "avx512", "avx512vnni")
HANDLERS = (
    "sum",
    "leaf_sums",
    "mean",
    "weighted_sums",
    "norm",
    "power_sum",
    "dot_with_direction",
    "clip_factors",
    "scale_rows",
    "rescale_backward",
    "layer",
    "layer_backward",
    "image_layer",
    "image_layer_backward",
    "statistics",
    "normalize",
    "gradient_sums",
    "gradient",
    "clipped_sum",
    "merge",
    "bag_backward",
    "bag",
    "set_rows",
    "pairwise",
    "pairwise_backward",
    "nearest",
)
_GET_A_COMPILER = (
    "Get Clang with `xcode-select --install`"
    if sys.platform == "darwin"
    else "Put g++ or clang++ on the PATH"
)
_REBUILD = (
    f"{_GET_A_COMPILER}, then install jaxnorms again from its source with `pip install -v "
    "--force-reinstall --no-deps --no-cache-dir --no-binary=jaxnorms SOURCE`, where SOURCE is its "
    "folder, sdist or URL. Without those options pip reuses the wheel that it has."
)


class _Unusable(Exception):
    """Says why there is no native library, and what would get one."""

    def __init__(self, cause: object, remedy: str, by_design: bool = False) -> None:
        self.cause, self.remedy, self.by_design = f"no native library: {cause}", remedy, by_design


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


def _open() -> ctypes.CDLL:
    # The library is found through the installed distribution rather than beside this file, so
    # that it is also found when a source checkout comes first on the import path.
    distribution = importlib.metadata.distribution("jaxnorms")
    path = str(distribution.locate_file("jaxnorms/_native/libjaxnorms.so"))
    if not os.path.exists(path):
        raise OSError("it was not built, for want of a C++17 compiler or because the build failed")
    library = ctypes.CDLL(path)
    if not hasattr(library, f"jaxnorms_sources_{source_digest()}"):
        raise OSError("it was built from other sources")
    return library


def _register(library: ctypes.CDLL) -> None:
    # This module is not part of JAX's public API, so losing it must cost only the native backend.
    from jaxlib import xla_client

    for handler in HANDLERS:
        name = f"jaxnorms_{handler}"
        # `jax.ffi.register_ffi_target` would put this off until the CPU backend starts, and a
        # handler that XLA refused would then stop all of JAX.
        capsule = jax.ffi.pycapsule(library[name])
        xla_client._xla.register_custom_call_target(name, capsule, "cpu", api_version=1)


def _load() -> ctypes.CDLL:
    if sys.platform == "win32":
        raise _Unusable(
            "Windows has none by design, since the loops need GCC's or Clang's vector types",
            "Unset JAXNORMS_BACKEND to run in XLA, or install jaxnorms under WSL.",
            by_design=True,
        )
    try:
        library = _open()
    except (OSError, importlib.metadata.PackageNotFoundError) as error:
        raise _Unusable(error, _REBUILD) from error
    try:
        _register(library)
    except (RuntimeError, AttributeError, ImportError) as error:
        # Every build uses the same headers of XLA, so another build would be refused too.
        raise _Unusable(
            f"this jaxlib refused it ({error})", "Upgrade jaxnorms, or go back to an earlier JAX."
        ) from error
    if library.jaxnorms_select_isa(ISAS.index(_cap)) < 0:
        remedy = "Unset JAXNORMS_BACKEND to run in XLA, or raise JAXNORMS_ISA if it is set."
        raise _Unusable("on x86-64 it needs AVX2", remedy, by_design=True)
    return library


def select_isa(cap: str) -> str | None:
    """Switches to the best instruction set that the processor has, up to `cap`, and names it."""
    assert loaded is not None
    return dict(enumerate(ISAS)).get(loaded.jaxnorms_select_isa(ISAS.index(cap)))


backend = _setting("JAXNORMS_BACKEND", ("auto", "xla", "native"), "auto")
_cap = _setting("JAXNORMS_ISA", ISAS, ISAS[-1])

loaded: ctypes.CDLL | None = None
if backend == "xla":
    status = "xla (JAXNORMS_BACKEND=xla)"
else:
    try:
        loaded = _load()
        status = f"native ({select_isa(_cap)})"
    except _Unusable as error:
        _advice = f"{error.cause}. {error.remedy}"
        if backend == "native":
            raise ImportError(
                f"JAXNORMS_BACKEND is 'native', but there is {_advice}"
            ) from error.__cause__
        status = f"xla ({error.cause})"
        if not error.by_design:
            warnings.warn(
                f"jaxnorms runs in XLA alone, which is slower on the CPU. There is {_advice} "
                "To do without the library and this warning, set JAXNORMS_BACKEND=xla, which turns "
                "the kernels for a GPU off too.",
                stacklevel=1,
            )
