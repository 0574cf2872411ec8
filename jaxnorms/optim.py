"""Gradient transformations for optax. They need the `optax` extra."""

try:
    import optax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxnorms.optim needs optax. Run `pip install optax`, or install jaxnorms[optax].",
        name=error.name,
    ) from error

from jaxnorms._clipping.optimizers import ClipState, clip_by_global_norm, guard
from jaxnorms._clipping.spikes import GuardState
from jaxnorms._sparse.optimizers import lazy, rowwise_adagrad
from jaxnorms._sparse.stochastic_rounding import RoundingState, stochastic_rounding

__all__ = [
    "ClipState",
    "GuardState",
    "RoundingState",
    "clip_by_global_norm",
    "guard",
    "lazy",
    "rowwise_adagrad",
    "stochastic_rounding",
]
