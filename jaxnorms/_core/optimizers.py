"""What the optax transformations share. Only they import this, since optax is optional."""

from typing import Any

import optax

from jaxnorms._core.checks import Checks, describe


def check_inner(check: Checks, inner: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise check.type_error(
            f"`inner` is {describe(inner)}. Pass an optax optimizer, such as optax.adam(1e-3)."
        )
    return optax.with_extra_args_support(inner)
