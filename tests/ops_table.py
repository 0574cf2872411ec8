"""Every op beside its plain formula. An entry here gets every test in test_transforms.py."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorms

N = 16  # an axis of this size is split over meshes, and made symbolic
IDS = np.array([5, 2, 5, -1, 0, 7], np.int32)  # into 6 rows


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    call: Callable  # takes `jaxnorms`, then the arrays
    plain: Callable
    shapes: tuple  # a scalar is a threshold
    # An argument and an axis of it that is kept, as the first axis of every result.
    kept: tuple[int, int] | None = None

    def __call__(self, *args):
        return self.call(jaxnorms, *args)

    def resized(self, rows, columns):
        sizes = {N: rows, 3: columns}
        shapes = tuple(tuple(sizes.get(n, n) for n in shape) for shape in self.shapes)
        return dataclasses.replace(self, shapes=shapes)

    def args(self, seed=0, batch=()):
        rng = np.random.default_rng(seed)
        return tuple(
            jax.device_put(
                rng.standard_normal(batch + shape) if shape else rng.uniform(1.2, 1.8, batch)
            )
            for shape in self.shapes
        )


def scalar(fun):
    """A loss whose gradient depends on every result, in a different way for each element."""
    return lambda *args: sum(jnp.sin(0.3 * x + 1).sum() for x in jax.tree.leaves(fun(*args)))


def _norm(x, axis=None, keepdims=False):
    return jnp.sqrt(jnp.sum(x * x, axis, keepdims=keepdims))


def _clip(x, bound, axis=None):
    return x * jnp.minimum(1, bound / _norm(x, axis, keepdims=True))


def _global_norm(*xs):
    return jnp.sqrt(sum(jnp.sum(x * x) for x in xs))


def _global_clip(x, y, bound):
    norm = _global_norm(x, y)
    return [v * jnp.minimum(1, bound / norm) for v in (x, y)], norm


def _clipped_sum(x, y, bound):
    clipped, norms = jax.vmap(_global_clip, (0, 0, None))(x, y, bound)
    return [v.sum(0) for v in clipped], norms


def _dense(values):
    return jnp.asarray(np.arange(6)[:, None] == IDS, values.dtype) @ values


def _pairwise(x, y):
    return jnp.sum((x[:, None] - y[None]) ** 2, -1)


@jax.custom_vjp
def _plain_clip_gradient(x):
    """No formula has this gradient, so the reference is a rule too."""
    return x


_plain_clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (_clip(g, 0.1),))


def _bags(like):
    """Ids into 5 rows, some repeated and some of them padding."""
    i, j = (jax.lax.broadcasted_iota(np.int32, like.shape, axis) for axis in (0, 1))
    return jnp.where(j < 2, (i + i * j) % 5, (i * j) % 7 - 1)


def _embedding_bag(table, weights):
    picks = jax.nn.one_hot(_bags(weights), 5, dtype=table.dtype) * weights[..., None]
    return picks.sum(1) @ table / _norm(picks.sum(2), 1, keepdims=True)


def _rms_norm(x, scale, eps):
    return x / jnp.sqrt(jnp.mean(x * x, 1, keepdims=True) + eps) * scale


def _images(x):
    """Each row becomes an image of two channels, with three pixels for each of its elements."""
    return jnp.broadcast_to(x[..., None, None], (*x.shape, 3, 2))


def _group_norm(x, weights):
    centred = x - x.mean((1, 2, 3), keepdims=True)
    out = centred / jnp.sqrt(jnp.mean(centred**2, (1, 2, 3), keepdims=True) + 0.1)
    return (out + 2) * weights[None, None, None]


def _masked_batch_norm(x, weights):
    return _batch_norm(x, weights, x > -1)


def _batch_norm(x, weights, where=None):
    mean, variance = x.mean(0, where=where), x.var(0, where=where)
    return ((x - mean[None]) / jnp.sqrt(variance[None] + 0.1) + 2) * weights[None], mean, variance


METRICS = {
    "l2": lambda x, y: jnp.sqrt(_pairwise(x, y)),
    "l1": lambda x, y: abs(x[:, None] - y[None]).sum(-1),
    "cosine": lambda x, y: 1 - (x / _norm(x, 1, True)) @ (y / _norm(y, 1, True)).T,
}
USABLE = np.array([True, False, True, True, True])
X, ROW, CODES = (N, 3), (1, 3), (5, 3)
ROWS, COLUMNS = (0, 0), (0, 1)

OPS = [
    Op("l1_norm", lambda m, x: m.l1_norm(x), lambda x: jnp.abs(x).sum(), (X,)),
    Op(
        "squared_l2_distance",
        lambda m, x, y: m.squared_l2_distance(x, y),
        lambda x, y: jnp.sum((x - y) ** 2, 1),
        (X, ROW),
        ROWS,
    ),
    Op("reduce_mean", lambda m, x: m.reduce_mean(x, 0), lambda x: x.mean(0), (X,), COLUMNS),
    Op(
        "reduce_mean_where",
        lambda m, x: m.reduce_mean(x, where=x > -0.5, keepdims=True),
        lambda x: x.mean(where=x > -0.5, keepdims=True),
        (X,),
    ),
    Op(
        "weighted_mean",
        lambda m, x, w: m.reduce_mean(x, 0, weights=w * w, empty=0.0),
        lambda x, w: (x * w * w).sum(0) / (w * w).sum(0),
        (X, (N, 1)),
        COLUMNS,
    ),
    Op(
        "lp_norm",
        lambda m, x: m.lp_norm(x, 2.5, 0),
        lambda x: (abs(x) ** 2.5).sum(0) ** 0.4,
        (X,),
        COLUMNS,
    ),
    Op("max_norm", lambda m, x: m.lp_norm(x, np.inf, 0), lambda x: abs(x).max(0), (X,), COLUMNS),
    Op("leaf_norms", lambda m, *xs: m.leaf_norms(xs), lambda *xs: [*map(_norm, xs)], (X, (2,))),
    Op(
        "global_norm_orders",
        lambda m, *xs: [m.global_norm(xs, ord=p, squared=p == 2) for p in (1, 2, np.inf)],
        lambda x, y: [
            abs(x).sum() + abs(y).sum(),
            (x * x).sum() + (y * y).sum(),
            jnp.maximum(abs(x).max(), abs(y).max()),
        ],
        (X, (2,)),
    ),
    Op(
        "clip_by_given_norm",
        lambda m, x, c: m.clip_by_global_norm([x], c, norm=m.l1_norm(x))[0],
        lambda x, c: [x * jnp.minimum(1, c / abs(x).sum())],
        (X, ()),
    ),
    Op(
        "clip_by_bounds",
        lambda m, x, c: m.clip_by_norm(x, 1 + c * c, 1),
        lambda x, c: _clip(x, 1 + c * c, 1),
        (X, (N, 1)),
        ROWS,
    ),
    Op("clip_by_norm", lambda m, x, c: m.clip_by_norm(x, c), _clip, (X, ())),
    Op(
        "clip_rows",
        lambda m, x, c: m.clip_by_norm(x, c, 1),
        lambda x, c: _clip(x, c, 1),
        (X, ()),
        ROWS,
    ),
    Op(
        "clip_selected_rows",
        lambda m, v, c: m.clip_by_norm(jaxnorms.SelectedRows(IDS, v, 6), c).to_dense(),
        lambda v, c: _clip(_dense(v), c),
        ((6, N), ()),
    ),
    Op("l2_norm", lambda m, x: m.l2_norm(x, 0), lambda x: _norm(x, 0), (X,), COLUMNS),
    Op(
        "squared_l2_norm",
        lambda m, x: m.squared_l2_norm(x, 1),
        lambda x: (x * x).sum(1),
        (X,),
        ROWS,
    ),
    Op(
        "l2_normalize",
        lambda m, x, eps: m.l2_normalize(x, eps=eps),
        lambda x, eps: x / jnp.maximum(_norm(x, 1, keepdims=True), eps),
        (X, ()),
        ROWS,
    ),
    Op(
        "rms_norm",
        lambda m, x, s: m.rms_norm(x, s),
        lambda x, s: _rms_norm(x, s, 1e-6),
        (X, ROW),
        ROWS,
    ),
    Op(
        "layer_norm",
        lambda m, x, s: m.layer_norm(x, s, 2 * s, eps=0.1),
        lambda x, s: _rms_norm(x - x.mean(1, keepdims=True), s, 0.1) + 2 * s,
        (X, ROW),
        ROWS,
    ),
    Op(
        "group_norm",
        lambda m, x, s: m.group_norm(_images(x), 1, s, 2 * s, eps=0.1),
        lambda x, s: _group_norm(_images(x), s),
        (X, (2,)),
        ROWS,
    ),
    Op(
        "masked_batch_norm",
        lambda m, x, s: m.batch_norm(x, s, 2 * s, eps=0.1, where=x > -1),
        _masked_batch_norm,
        (X, (3,)),
    ),
    Op("batch_norm", lambda m, x, s: m.batch_norm(x, s, 2 * s, eps=0.1), _batch_norm, (X, (3,))),
    Op(
        "l2_distance",
        lambda m, x, y: m.l2_distance(x, y),
        lambda x, y: _norm(x - y, 1),
        (X, X),
        ROWS,
    ),
    Op(
        "pairwise",
        lambda m, x, y: m.pairwise_squared_l2_distance(x, y),
        _pairwise,
        (X, CODES),
        ROWS,
    ),
    Op(
        "pairwise_matmul",
        lambda m, x, y: m.pairwise_squared_l2_distance(x, y, method="matmul"),
        _pairwise,
        (X, CODES),
        ROWS,
    ),
    Op(
        "nearest",
        lambda m, x, y: m.nearest(x, y)[1],
        lambda x, y: _pairwise(x, y).min(1),
        (X, CODES),
        ROWS,
    ),
    Op(
        "pairwise_distance",
        lambda m, x, y: [m.pairwise_distance(x, y, metric=name) for name in METRICS],
        lambda x, y: [form(x, y) for form in METRICS.values()],
        (X, CODES),
        ROWS,
    ),
    Op(
        "k_nearest",
        lambda m, x, y: m.k_nearest(x, y, 2, metric="l2", where=USABLE)[1],
        lambda x, y: jnp.sort(METRICS["l2"](x, y)[:, USABLE], 1)[:, :2],
        (X, CODES),
        ROWS,
    ),
    Op(
        "k_most_similar",
        lambda m, x, y: [
            m.k_nearest(x, y, 2, metric=name)[1] for name in ("cosine", "inner_product")
        ],
        lambda x, y: [jnp.sort(METRICS["cosine"](x, y), 1)[:, :2], -jnp.sort(-x @ y.T, 1)[:, :2]],
        (X, CODES),
        ROWS,
    ),
    Op(
        "embedding_bag",
        lambda m, table, w: m.embedding_bag(table, _bags(w), w, mode="sqrtn"),
        _embedding_bag,
        (CODES, X),
        (1, 0),
    ),
    Op("global_norm", lambda m, *xs: m.global_norm(xs), _global_norm, (X, (2,))),
    Op(
        "clip_by_global_norm",
        lambda m, x, y, c: m.clip_by_global_norm([x, y], c),
        _global_clip,
        (X, (2,), ()),
    ),
    Op(
        "clipped_sum",
        lambda m, x, y, c: m.clipped_sum([x, y], c),
        _clipped_sum,
        (X, (N,), ()),
    ),
    Op(
        "clip_gradient",
        lambda m, x: m.clip_gradient(x, 0.1),
        _plain_clip_gradient,
        (X,),
    ),
]
