"""What every `convert` shares: it refuses another framework's model, and logs what it did."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from jaxnorms._core.checks import Checks

_logger = logging.getLogger("jaxnorms")

# These are known by the package of a base class, since importing them all would be slow.
_FRAMEWORKS = {
    "flax.nnx.module": ("Flax NNX", "Use jaxnorms.nnx.convert(model)."),
    "flax.linen.module": ("Flax Linen", "Use jaxnorms.linen.convert(model.apply)."),
    "equinox._module": ("Equinox", "Use jaxnorms.equinox.convert(model)."),
    **{
        package: (name, "Call jaxnorms.layer_norm and its like in a JAX model.")
        for package, name in [("haiku.", "Haiku"), ("keras.", "Keras"), ("torch.nn.", "PyTorch")]
    },
}


def _framework_of(node: Any) -> tuple[str, str] | None:
    homes = [base.__module__ for base in type(node).__mro__]
    return next((v for k, v in _FRAMEWORKS.items() if any(h.startswith(k) for h in homes)), None)


def check_framework(op: str, model: Any, own: str | None) -> None:
    """Refuses a model that holds modules, and none of the `own` framework."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: _framework_of(node) is not None)
    found = dict(filter(None, map(_framework_of, nodes)))
    if found and own not in found:
        name, remedy = found.popitem()
        raise Checks(op).type_error(f"`model` is a module of {name}. {remedy}")


def why_left(node: Any, ours: Mapping[type, type]) -> str | None:
    """The reason to leave a subclass of a framework's layer, or None for the layer itself."""
    if type(node) in ours:
        return None
    if isinstance(node, tuple(ours.values())):
        return "it is ours already"
    return "it is a subclass, which may compute something else"


def report(op: str, layers: Mapping[str, str | None]) -> None:
    """`layers` maps each layer's name to the reason why it was left, or to None."""
    exchanged = [name for name, reason in layers.items() if reason is None]
    _logger.info("%s exchanged %d layers: %s", op, len(exchanged), ", ".join(exchanged) or "none")
    for name, reason in layers.items():
        if reason is not None:
            _logger.info("%s left %s: %s", op, name, reason)
