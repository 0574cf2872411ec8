"""Every op's value and gradients, written out in NumPy for float64."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Reference:
    """An op of a matrix `x` and of `y`, which is a matrix too or else a threshold."""

    name: str
    call: Callable  # takes `jaxnorms`, then `x` and `y`
    value: Callable
    pullback: Callable  # takes `x`, `y` and the cotangent
    y: str = "threshold"  # or "array", "points" (an array that cannot be a scalar), or "unused"
    # Whether `x` and `y` lead to a subnormal number on the way, which may be flushed to zero.
    flushes: Callable = lambda x, y: False


def _norm(x, axis=1):
    return np.sqrt(np.sum(x * x, axis, keepdims=True))


def _over(a, b):
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


def _unit(x, axis=1):
    return _over(x, _norm(x, axis))


def _clip(x, c, axis):
    return np.where(_norm(x, axis) <= c, x, c * _unit(x, axis))


def _clip_pullback(x, c, g, axis):
    u, keep = _unit(x, axis), _norm(x, axis) <= c
    along = np.sum(u * g, axis, keepdims=True)
    return np.where(keep, g, _over(c, _norm(x, axis)) * (g - u * along)), np.sum(along * ~keep)


def _normalize_pullback(x, eps, g):
    floored, divisor = _norm(x) <= eps, np.maximum(_norm(x), eps)
    out = _over(x, divisor)
    along = np.sum(out * g, 1, keepdims=True)
    return _over(g - out * along * ~floored, divisor), -np.sum(_over(along * floored, divisor))


def _opposed(dx, y):
    return dx, -dx if np.ndim(y) else -dx.sum()


def _pairs(x, y):
    return np.sum((x[:, None] - y) ** 2, -1)


def _pairs_pullback(x, y, g):
    pulls = 2 * g[..., None] * (x[:, None] - y)
    return pulls.sum(1), -pulls.sum(0)


def _l1_pullback(x, y, g):
    pulls = g[:, None, None] * np.sign(x[:, None] - y)
    return pulls.sum(1), -pulls.sum(0)


def _has_subnormal_offsets(x, y):
    offsets = abs(x[:, None] - y)
    return np.any((offsets > 0) & (offsets < np.finfo(np.float32).tiny))


def _products_pullback(x, y, g):
    return g[:, None] * abs(y).sum(0) * _slope_of_abs(x), g @ abs(x) * _slope_of_abs(y)


def _slope_of_abs(x):
    return np.where(x < 0, -1, 1)


def _of_x(name, call, value, gradient):
    pullback = lambda x, y, g: (gradient(x) * (g[:, None] if np.ndim(g) else g), 0 * y)
    return Reference(name, lambda m, x, _: call(m, x), lambda x, _: value(x), pullback, "unused")


def _lp_norm(p):
    value = lambda x: np.sum(abs(x) ** p, 1) ** (1 / p)
    gradient = lambda x: np.sign(x) * _over(abs(x), value(x)[:, None]) ** (p - 1)
    return _of_x(f"lp_norm_{p}", lambda m, x: m.lp_norm(x, p, 1), value, gradient)


def _ties(x):
    return abs(x) == abs(x).max(1, keepdims=True)


def _clipping(name, call, axis):
    return Reference(
        name, call, lambda x, c: _clip(x, c, axis), lambda *a: _clip_pullback(*a, axis)
    )


def _has_subnormal_means(x, eps):
    """An `eps` that is in range keeps a row from being scaled up, however small the row is."""
    smallest = np.where(x == 0, np.inf, abs(x)).min()
    return eps >= 2.0**-68 and smallest / x.shape[1] < 4 * np.finfo(np.float32).tiny


# Each normalises the rows of a matrix.
LAYERS = {
    "rms_norm": lambda m, x, eps: m.rms_norm(x, eps=eps),
    "layer_norm": lambda m, x, eps: m.layer_norm(x, eps=eps),
    "group_norm": lambda m, x, eps: m.group_norm(x, 1, eps=eps),
    "batch_norm": lambda m, x, eps: m.batch_norm(x, channel_axis=0, eps=eps)[0],
}


def _layer(name, centred, with_eps):
    def parts(x, eps):
        x = x - x[:, :1] * centred
        x = x - x.mean(1, keepdims=True) * centred
        size = np.sqrt(np.mean(x * x, 1, keepdims=True) + eps * with_eps)
        return _over(x, size), size

    def pullback(x, eps, g):
        out, size = parts(x, eps)
        along = np.mean(out * g, 1, keepdims=True)
        dx = _over(g - out * along - g.mean(1, keepdims=True) * centred, size)
        return dx, np.sum(_over(along, size**2)) * -x.shape[1] / 2 * with_eps

    call = lambda m, x, eps: LAYERS[name](m, x, eps if with_eps else 0)
    value = lambda x, eps: parts(x, eps)[0]
    if not with_eps:
        return Reference(name, call, value, pullback)
    return Reference(f"{name}_eps", call, value, pullback, flushes=_has_subnormal_means)


PICKED = np.array([True, False, True])

REFERENCES = [
    _of_x("l1_norm", lambda m, x: m.l1_norm(x, 1), lambda x: abs(x).sum(1), np.sign),
    _of_x(
        "squared_l2_norm",
        lambda m, x: m.squared_l2_norm(x, 1),
        lambda x: (x * x).sum(1),
        lambda x: 2 * x,
    ),
    _of_x("l2_norm", lambda m, x: m.l2_norm(x, 1), lambda x: _norm(x)[:, 0], _unit),
    _of_x(
        "global_norm",
        lambda m, x: m.global_norm([x[:, :1], x[:, 1:]]),
        lambda x: _norm(x, None)[0, 0],
        lambda x: _unit(x, None),
    ),
    _of_x(
        "reduce_mean",
        lambda m, x: m.reduce_mean(abs(x), 1),
        lambda x: abs(x).mean(1),
        lambda x: np.where(x < 0, -1, 1) / 3,
    ),
    _of_x(
        "masked_mean",
        lambda m, x: m.reduce_mean(abs(x), 1, where=PICKED),
        lambda x: abs(x)[:, PICKED].mean(1),
        lambda x: np.where(x < 0, -1, 1) * PICKED / 2,
    ),
    Reference(
        "squared_l2_distance",
        lambda m, x, y: m.squared_l2_distance(x, y),
        lambda x, y: np.sum((x - y) ** 2, 1),
        lambda x, y, g: _opposed(2 * (x - y) * g[:, None], y),
        "array",
    ),
    Reference(
        "l2_distance",
        lambda m, x, y: m.l2_distance(x, y),
        lambda x, y: _norm(x - y)[:, 0],
        lambda x, y, g: _opposed(_unit(x - y) * g[:, None], y),
        "array",
    ),
    Reference(
        "l2_normalize",
        lambda m, x, _: m.l2_normalize(x),
        lambda x, _: _unit(x),
        lambda x, y, g: (_normalize_pullback(x, 0, g)[0], 0 * y),
        "unused",
    ),
    Reference(
        "l2_normalize_eps",
        lambda m, x, eps: m.l2_normalize(x, eps=eps),
        lambda x, eps: x / np.maximum(_norm(x), eps),
        _normalize_pullback,
    ),
    *(_layer(name, name != "rms_norm", eps) for name in LAYERS for eps in (0, 1)),
    _clipping("clip_rows", lambda m, x, c: m.clip_by_norm(x, c, 1), 1),
    _clipping("clip_by_norm", lambda m, x, c: m.clip_by_norm(x, c), None),
    _clipping("clip_by_global_norm", lambda m, x, c: m.clip_by_global_norm([x], c)[0][0], None),
    Reference(
        "clipped_sum",
        lambda m, x, c: m.clipped_sum(abs(x), c)[0],
        lambda x, c: _clip(abs(x), c, 1).sum(0),
        lambda x, c, g: (lambda dx, dc: (dx * np.where(x < 0, -1, 1), dc))(
            *_clip_pullback(abs(x), c, g, 1)
        ),
    ),
    Reference(
        "pairwise",
        lambda m, x, y: m.pairwise_squared_l2_distance(x, y),
        _pairs,
        _pairs_pullback,
        "points",
    ),
    # These find every point and add up the distances, so that a near tie does not matter.
    Reference(
        "l1_neighbours",
        lambda m, x, y: m.k_nearest(x, y, len(y), metric="l1")[1].sum(1),
        lambda x, y: abs(x[:, None] - y).sum((1, 2)),
        _l1_pullback,
        "points",
        flushes=_has_subnormal_offsets,
    ),
    Reference(
        "inner_products",
        lambda m, x, y: m.k_nearest(abs(x), abs(y), len(y), metric="inner_product")[1].sum(1),
        lambda x, y: abs(x) @ abs(y).sum(0),
        _products_pullback,
        "points",
    ),
    # With no `abs` before it, this one's operand is whatever its wrapper passes in.
    _of_x(
        "bare_mean", lambda m, x: m.reduce_mean(x, 1), lambda x: x.mean(1), lambda x: 0 * x + 1 / 3
    ),
    _of_x(
        "global_max",
        lambda m, x: m.global_norm([x], ord=np.inf),
        lambda x: abs(x).max(),
        lambda x: np.sign(x) * (abs(x) == abs(x).max()) / np.sum(abs(x) == abs(x).max()),
    ),
    _of_x(
        "leaf_norms",
        lambda m, x: m.leaf_norms([x, x[0]])[0],
        lambda x: _norm(x, None)[0, 0],
        lambda x: _unit(x, None),
    ),
    *map(_lp_norm, (1.25, 3)),
    _of_x(
        "max_norm",
        lambda m, x: m.lp_norm(x, np.inf, 1),
        lambda x: abs(x).max(1),
        lambda x: np.sign(x) * _ties(x) / _ties(x).sum(1, keepdims=True),
    ),
    _of_x(
        "weighted_mean",
        lambda m, x: m.reduce_mean(abs(x), 1, weights=np.float32([3e38, 0, 1e38])),
        lambda x: abs(x) @ [0.75, 0, 0.25],
        lambda x: np.where(x < 0, -1, 1) * [0.75, 0, 0.25],
    ),
]
