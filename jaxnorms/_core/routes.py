"""A route is one way to compute a kernel. It says what it can take, and when it should be taken."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxnorms._core import floats
from jaxnorms._core.axes import Axes, is_static
from jaxnorms._core.origins import Origin

Form = Callable[..., Any]


class Backend(enum.Enum):
    """What a route runs on."""

    XLA = enum.auto()  # Any platform.
    CPU = enum.auto()  # XLA on a CPU, where a route may also use float64 and branch.
    NATIVE = enum.auto()  # The C++ library.
    TRITON = enum.auto()  # Our kernels for NVIDIA's cards.


@dataclasses.dataclass(frozen=True)
class Call:
    """All that the choice of a kernel's route may depend on.

    Attributes:
        operands: The shapes and dtypes of the operands' leaves.
        origins: One for each leaf.
        orders: For each leaf that is a stored array transposed, the order of its axes, or None.
        borrowed: For each leaf, whether it is an argument of the program and is not donated.
        params: The static parameters, with the structure of the operands as `tree`.
        platform: JAX's name for it, such as "cpu", "cuda", "rocm" or "tpu".
        backends: Those that this call can use.
        local: Whether XLA will leave the call on one device, with shapes that are known.
        replicated: Whether several devices may compute the same result, and so need the same bits.
        devices: How many devices XLA may split the call over.
    """

    operands: Sequence[jax.core.ShapedArray]
    origins: Sequence[Origin]
    orders: Sequence[Axes | None]
    borrowed: Sequence[bool]
    params: Mapping[str, Any]
    platform: str
    backends: frozenset[Backend]
    local: bool
    replicated: bool
    devices: int

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def native(self) -> bool:
        return Backend.NATIVE in self.backends

    def meets(self, condition: Callable[..., Any]) -> bool:
        params = dict(self.params)
        return bool(condition(self, *params.pop("tree").unflatten(self.operands), **params))


def always(call: Call, *operands: Any, **params: Any) -> bool:
    return True


def is_local(call: Call, *operands: Any, **params: Any) -> bool:
    return call.local


def on_cpu(call: Call, *operands: Any, **params: Any) -> bool:
    return call.on_cpu


def on_accelerator(call: Call, *operands: Any, **params: Any) -> bool:
    return not call.on_cpu


def on_one_accelerator(call: Call, *operands: Any, **params: Any) -> bool:
    """For a form that would move data if XLA partitioned it."""
    return call.local and not call.on_cpu


def has_static_shapes(call: Call, *operands: Any, **params: Any) -> bool:
    return is_static(*call.operands)


def is_below_float64(call: Call, *operands: Any, **params: Any) -> bool:
    return floats.below_float64(*call.operands)


@dataclasses.dataclass(frozen=True)
class Route:
    """Both conditions are pure functions of a `Call`, the operands' types and the static keywords.

    Attributes:
        name: For tests and for the manual.
        form: Computes the leaves of what the kernel's reference gives, from the same arguments.
        backend: What the form needs.
        can: Whether the form is right for a call. The tests force it wherever this holds.
        should: Whether the form beats the kernel's later routes, and its reference. It is asked
            only where `can` holds.
        takes: The fields of its `Call` that the form also takes, as keywords.
    """

    name: str
    form: Form
    backend: Backend = Backend.XLA
    can: Callable[..., Any] = always
    should: Callable[..., Any] = always
    takes: tuple[str, ...] = ()

    def can_take(self, call: Call) -> bool:
        return self.backend in call.backends and call.meets(self.can)
