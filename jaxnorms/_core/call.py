"""All that the choice of a kernel's route may depend on."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import jax


class Origin(enum.Enum):
    """Where an operand comes from."""

    STORED = enum.auto()  # it is in memory whatever we do
    COMPUTED = enum.auto()  # XLA could fuse what makes it into a sum, and never write it out
    UNKNOWN = enum.auto()  # it may be either, as the argument of an inner `jit` may


@dataclasses.dataclass(frozen=True)
class Call:
    """What is known about a kernel's call when it is lowered.

    Attributes:
        kernel: The kernel's name.
        operands: Their shapes and dtypes.
        origins: One for each operand.
        params: The parameters of `bind`.
        platform: "cpu", "gpu" or "other".
        local: Whether XLA will leave the call on one device, with shapes that are known.
        native: Whether the native library can be called.
    """

    kernel: str
    operands: Sequence[jax.core.ShapedArray]
    origins: Sequence[Origin]
    params: Mapping[str, Any]
    platform: str
    local: bool
    native: bool
