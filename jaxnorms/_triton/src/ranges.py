"""The arithmetic of `_core/norm.py` and `_core/floats.py`, under the same names, for a kernel.

A kernel sums plainly, and sums again at a scale only in the rare tile that left the range. That
branch costs a card nothing, whereas XLA pays for every scale on every element.
"""

import triton
import triton.language as tl

# The ratio between neighbouring scales, and its root.
RATIO = tl.constexpr(2.0**84)
ROOT_OF_RATIO = tl.constexpr(2.0**42)
# A sum of squares between these two needs no scale.
HIGH = tl.constexpr(2.0**100)
LOW = tl.constexpr(2.0**-68)
# The least normal float32.
TINY = tl.constexpr(2.0**-126)


@triton.jit
def choose_scale(squares: tl.tensor) -> tl.tensor:
    return tl.where(squares > HIGH, 1 / RATIO, tl.where(squares < LOW, RATIO, 1.0))


@triton.jit
def scale_power(scale: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The power of `scale` that is `LARGEST` for the largest of the three scales."""
    return tl.where(scale < 1, 1 / LARGEST, tl.where(scale > 1, LARGEST, 1.0))


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def masked(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where((weight == 0) & ~is_finite(x), 0.0, x)


@triton.jit
def scaled_difference(x: tl.tensor, y: tl.tensor, scale: tl.tensor) -> tl.tensor:
    down, up = tl.minimum(scale, 1.0), tl.maximum(scale, 1.0)
    return (x * down - y * down) * up


@triton.jit
def inverse_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < TINY, 0.0, tl.div_rn(tl.full(x.shape, 1, tl.float32), x))


# The rest are the methods of `Norm`, which stands for `root / scale`.


@triton.jit
def at_least(root: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tuple:
    below = root <= tl.maximum(floor, 0.0, tl.PropagateNan.ALL) * scale
    own = choose_scale(floor * floor)
    return tl.where(below, floor * own, root), tl.where(below, own, scale)


@triton.jit
def inverse(root: tl.tensor, scale: tl.tensor) -> tl.tuple:
    shift = tl.minimum(scale_power(scale, ROOT_OF_RATIO), 1.0)
    return tl.maximum(scale, shift), inverse_or_zero(root) * shift


@triton.jit
def clip_factors(root: tl.tensor, scale: tl.tensor, bound: tl.tensor) -> tl.tuple:
    keep = root <= bound * scale
    over_root, scale = tl.where(keep, 1.0, inverse_or_zero(root)), tl.where(keep, 1.0, scale)
    bound, scale = tl.where(keep, 1.0, bound) * tl.maximum(scale, 1.0), tl.minimum(scale, 1.0)
    tiny = bound * over_root * scale < TINY
    shift = tl.where(tiny, 2.0**63, 1.0)
    return bound * shift * over_root * (scale * shift), tl.where(tiny, TINY, 1.0)
