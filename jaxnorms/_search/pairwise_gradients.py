"""The sums that the gradient of all distances needs, which pull each point by its pairs.

`weights` has a number for each pair, and all arrays have one wide dtype. For "l2" the `distances`
follow the points. The weights then hold the division by `distances * scale_of(distances)`, and the
differences take the same scale, so that neither leaves the range.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, partitioning, sums, vmaps
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import (
    power_of_two,
    scale_ratio,
)
from jaxnorms._core.routes import (
    Backend,
    Call,
    Form,
    Route,
    on_one_accelerator,
)
from jaxnorms._core.stored import stored
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._search import pairwise_kernels
from jaxnorms._search.pairwise_kernels import (
    GPU_FEW_FEATURES,
    batch_sizes,
    features_of,
    fits_native,
    is_tiny,
    join_batch,
    native_term,
    split_batch,
)
from jaxnorms._triton import pairs as triton_pairs

# Each native task has its own share of the other set's gradient, and so takes at least this many
# points, or four for each feature. All the shares are then small beside the distances.
TASK_POINTS = 512

# The sets whose gradients are wanted: 0 for `x`, and 1 for `y`.
Sides = tuple[int, ...]


def scale_of(distances: Array) -> Array:
    """A power of two that brings a distance to between about `2**-64` and `2**44`, in float32.

    _triton/src/pairs.py has the same constants.
    """
    dtype = distances.dtype
    large = (distances > power_of_two(42, dtype)) & (distances < np.inf)
    small = (distances < power_of_two(-64, dtype)) & (distances > 0)
    ratio = scale_ratio(dtype)
    return jnp.where(large, 1 / ratio, jnp.where(small, ratio, jnp.ones_like(distances)))


def _terms(weights: Array, own: Array, other: Array, *distances: Array, metric: str) -> Array:
    """What each pair adds to the gradient of its `own` point. The arrays broadcast together."""
    if metric == "squared_l2":  # This slope does not jump at zero, and needs no exact zero there.
        slopes = 2 * (own - other)
    elif not distances:
        slopes = (
            lax.sign(floats.offset(own, other)) if metric == "l1" else floats.offset(own, other)
        )
    else:
        slopes = floats.times(floats.offset(own, other), scale_of(*distances))
    # This is `floats.masked`. A GPU would write out `weights == 0`, which lacks the features' axis.
    finite = floats.finite_part(slopes)
    return weights * jnp.where(weights == finite, finite, slopes)


def _reference(
    weights: Array, x: Array, y: Array, *distances: Array, metric: str, sides: Sides
) -> list[Array]:
    """For each point of those `sides`, the sum over its pairs of `weights` times their slopes."""
    pair, distances = (x[..., None, :], y[..., None, :, :]), tuple(v[..., None] for v in distances)
    terms = lambda s: _terms(weights[..., None], pair[s], pair[1 - s], *distances, metric=metric)
    return [terms(side).sum(-2 - side) for side in sides]


def _by_feature(
    weights: Array, x: Array, y: Array, *distances: Array, metric: str, sides: Sides
) -> list[Array]:
    """A CPU would write out all the reference's terms, and so would its transpose anywhere."""

    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def one(side: int, feature: list[Array]) -> Array:
        pair = feature[0], feature[1].mT
        return _terms(weights, pair[side], pair[1 - side], *distances, metric=metric).sum(-1 - side)

    features = stored(features_of(x, y))
    return [jnp.moveaxis(lax.map(functools.partial(one, s), features), 0, -1) for s in sides]


def _of_few_features(
    weights: Array, x: Array, y: Array, *distances: Array, metric: str, sides: Sides
) -> list[Array]:
    """Puts the features between the two sets, so that the sums run along rows or down columns.

    A GPU was ten times slower at a sum that keeps both the first axis and a short last one.
    """
    pair = x[..., None], y.mT[..., None, :, :]
    weights, *others = (v[..., None, :] for v in (weights, *distances))
    terms = lambda side: _terms(weights, pair[side], pair[1 - side], *others, metric=metric)
    return [terms(1).sum(-3).mT if side else terms(0).sum(-1) for side in sides]


def _native(weights: Array, x: Array, y: Array, *, metric: str, sides: Sides) -> list[Array]:
    """The vectors go across one set's points. Across those of `y`, they need no transposing."""
    side = sides[0] if len(sides) == 1 else int(y.shape[-2] >= min(x.shape[-2], TASK_POINTS // 4))
    own, others = (y, x) if side else (x, y)
    cuts = -(-own.shape[-2] // max(TASK_POINTS, 4 * x.shape[-1]))
    shares = jax.ShapeDtypeStruct((*others.shape[:-2], cuts, *others.shape[-2:]), x.dtype)
    options: Any = {"term": native_term(metric), "transposed": bool(side)}
    types = [own, shares][: len(sides)]
    first, *rest = calls.call("pairwise_backward", types, weights, own, others, **options)
    found = [first if s == side else sums.total(rest[0], (x.ndim - 2,)) for s in sides]
    return [2 * v for v in found] if metric == "squared_l2" else found


def _unscaled_where_possible(form: Form) -> Form:
    """Makes a CPU's route of a form that takes no scales. Rare pairs with one go in a branch."""

    def route(weights: Array, x: Array, y: Array, *distances: Array, **params: Any) -> list[Array]:
        if not distances:
            return form(weights, x, y, **params)

        def in_two_parts() -> list[Array]:
            # A point with no such pair gets a zero from the second part, and so keeps its bits.
            usual = scale_of(*distances) == 1
            first, rest = (
                form(jnp.where(usual, weights, 0), x, y, **params),
                jnp.where(usual, 0, weights),
            )
            second = lambda: list(
                map(jnp.add, first, _by_feature(rest, x, y, *distances, **params))
            )
            return lax.cond((rest != 0).any(), second, lambda: first)

        is_moderate = _has_moderate_features(x) & _has_moderate_features(y)
        return lax.cond(is_moderate, lambda: form(weights, x, y, **params), in_two_parts)

    return route


def _has_moderate_features(x: Array) -> Array:
    """If both sets have, no distance needs a scale, and that takes no pass over the pairs."""
    low, high = (power_of_two(exponent, x.dtype) for exponent in (-40, 25))
    return ((x == 0) | ((low <= abs(x)) & (abs(x) <= high))).all()


def _triton(
    weights: Array, x: Array, y: Array, *distances: Array, metric: str, sides: Sides
) -> list[Array]:
    scaling = [(d, ((scale_of(d) != 1) & (weights != 0)).any()) for d in distances]
    found = triton_pairs.pulls(weights, x, y, metric == "l1", sides, *scaling)
    return [2 * v for v in found] if metric == "squared_l2" else found


def _batch(bind: Bind, args: Any, dims: BatchAxes, *, sides: Sides, **_: Any) -> Any:
    if None not in dims[1:3]:
        return vmaps.as_leading_axis(bind, args, dims)

    def gradient(side: int) -> tuple[Array, int]:
        own, other, one = 1 + side, 2 - side, functools.partial(bind, sides=(side,))
        if dims[other] is not None:
            return vmaps.as_leading_axis(one, args, dims)[0][0], 0
        # These points are as large as the result, so only a copy of the others would cost anything.
        places = [i for i in range(len(args)) if i != other]
        batched = vmaps.batch_in_front([args[i] for i in places], [dims[i] for i in places])
        pairs = zip(places, batched, strict=True)
        joined = {i: join_batch(v, 0, -2 if i == own else side - 2) for i, v in pairs}
        (found,) = one(*(joined.get(i, v) for i, v in enumerate(args)))
        (found,), axis = split_batch(found, -2, batch_sizes(batched[1], 0))
        return found, axis

    return tuple(zip(*map(gradient, sides), strict=True))


def _jvp(operands: Any, _: Any, tangents: Any, **params: Any) -> list[Array]:
    return jax.jvp(functools.partial(_by_feature, **params), operands, tangents)[1]


def _layout(arrays: Any, *, sides: Sides, **_: Any) -> partitioning.Layout:
    """Each set's gradient is summed over the devices that share out the other set."""

    def on_shards(splits: partitioning.Splits, kernel: Any, *shards: Array) -> list[Array]:
        pairs = zip(sides, kernel(*shards), strict=True)
        return [lax.psum(part, splits.get("mn"[side], ())) for side, part in pairs]

    distances = ["nm"] * (len(arrays) - 3 - len(sides))
    kinds = ["nm", "nd", "md", *distances, *(["nd", "md"][side] for side in sides)]
    return pairwise_kernels.layout_of(arrays, kinds)._replace(on_shards=on_shards)


def _longest_sum(x: Any, y: Any, sides: Sides) -> int:
    """A point's gradient has a term for each point of the other set."""
    return max((y, x)[side].shape[-2] for side in sides)


def _native_pays(
    call: Call, weights: Any, x: Any, y: Any, *_: Any, sides: Sides, **__: Any
) -> bool:
    panel = pairwise_kernels.PANEL_POINTS
    if is_tiny(x, y) or max(x.shape[-2], y.shape[-2]) < panel:
        return False
    # The reference writes out its terms if it must sum them. Its vectors run along the features.
    return _longest_sum(x, y, sides) > 1 or x.shape[-1] < 4 * panel


def _feature_loop_pays(
    call: Call, weights: Any, x: Any, y: Any, *_: Any, sides: Sides, **__: Any
) -> bool:
    """With few points the loop pays only if the reference's terms would be very large."""
    if pairwise_kernels.feature_loop_pays(call, x, y):
        return True
    if not call.on_cpu or _longest_sum(x, y, sides) == 1:
        return False
    return cpu_costs.total_bytes([weights]) * x.shape[-1] >= cpu_costs.FRESH_BYTES


def _fits_triton(call: Call, weights: Any, x: Any, y: Any, *_: Any, **__: Any) -> bool:
    return pairwise_kernels.fits_triton(call, x, y)


def _triton_pays(call: Call, weights: Any, x: Any, y: Any, *_: Any, **__: Any) -> bool:
    return triton_pairs.pulls_pay(x, y)


def _has_few_features(call: Call, weights: Any, x: Any, *_: Any, **__: Any) -> bool:
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= GPU_FEW_FEATURES


pulls = Kernel(
    "pairwise_backward",
    _reference,
    batch=_batch,
    jvp=_jvp,
    linear=True,
    layout=_layout,
    routes=[
        Route(
            "native", _unscaled_where_possible(_native), Backend.NATIVE, fits_native, _native_pays
        ),
        Route(
            "by_feature",
            _unscaled_where_possible(_by_feature),
            Backend.CPU,
            should=_feature_loop_pays,
        ),
        Route("triton", _triton, Backend.TRITON, _fits_triton, _triton_pays),
        Route("few_features", _of_few_features, can=_has_few_features, should=on_one_accelerator),
    ],
    one_result_for_each="sides",
)
