"""Gradient transformations for optax. They need the `optax` extra."""

from jaxnorms._core.checks import needing

with needing("optax"):
    from jaxnorms._clipping.optimizers import ClipState, GuardState, clip_by_global_norm, guard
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

for _name in __all__:
    globals()[_name].__module__ = __name__  # This is the name that pickles store.
