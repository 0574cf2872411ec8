"""Says whether the kernels can run, without importing Triton."""

import functools
import importlib.metadata
import os
from typing import Any

import jax

from jaxnorms._native import library

# The oldest and the newest versions that .ci/run compiles the kernels with. XLA's call for PTX and
# Triton's compiler are internal to those projects, so any other version runs in XLA. The extra
# `gpu` in pyproject.toml has the same range.
JAX_VERSIONS = (0, 10, 2), (0, 12, 2)
TRITON_VERSIONS = (3, 6), (3, 9)

# The PTX is for this compute capability. A driver compiles it for any later card.
CAPABILITY = 8, 0


def _numbers(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, version.split(".")[:2]))


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


@functools.cache
def _obstacle_in_software() -> str | None:
    if library.backend == "xla":
        return "JAXNORMS_BACKEND=xla"
    try:
        triton = _numbers(importlib.metadata.version("triton"))
    except importlib.metadata.PackageNotFoundError:
        return "Triton is not installed; the extra `gpu` installs it"
    installed = ("JAX", jax.__version_info__, JAX_VERSIONS), ("Triton", triton, TRITON_VERSIONS)
    for name, found, (oldest, newest) in installed:
        if not oldest <= found <= newest:
            return (
                f"the kernels need {name} {_dotted(oldest)} to {_dotted(newest)}, "
                f"and this is {_dotted(found)}"
            )
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        return "TRITON_INTERPRET is set, so Triton compiles nothing"
    return None


def obstacle(client: Any) -> str | None:
    """Why the devices of one of XLA's clients cannot run the kernels, or None if they can."""
    devices = client.devices() if client else []
    # AMD's cards have this attribute too, with values such as "gfx942".
    capabilities = {str(getattr(device, "compute_capability", "")) for device in devices}
    if not capabilities or not all(found[:1].isdigit() for found in capabilities):
        return "there is no NVIDIA card"
    if (least := min(map(_numbers, capabilities))) < CAPABILITY:
        return (
            f"the kernels need compute capability {_dotted(CAPABILITY)} or more, "
            f"and this card has {_dotted(least)}"
        )
    return _obstacle_in_software()


def status(client: Any) -> str:
    reason = obstacle(client)
    return f"xla ({reason})" if reason else f"triton ({importlib.metadata.version('triton')})"
