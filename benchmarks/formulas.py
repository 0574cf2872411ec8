"""Every op beside the plain formulas that it replaces, for programs that are drawn at random."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorms

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    """Functions of an operand `x`, and of stored arrays with the shapes `others`."""

    shape: Shape
    ours: Callable[..., Any]
    peers: list[Callable[..., Any]]
    others: tuple[Shape, ...] = ()
    detail: str = ""


def log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def draw_shape(rng: np.random.Generator, size: int, rank: int | None = None) -> Shape:
    """Short, long and odd axes, in any order."""
    axes = []
    for _ in range((rank or rng.choice([1, 2, 2, 2, 3])) - 1):
        axes.append(log_uniform(rng, min(2, size), size / 2))
        size = max(1, size // axes[-1])
    return tuple(int(n) for n in rng.permutation([*axes, size]))


def _axis(rng: np.random.Generator, shape: Shape) -> int | None:
    return [None, -1, -1, int(rng.integers(len(shape)))][rng.integers(4)]


def wide(x: Any) -> Any:
    """What a careful user does first. Squares of float16 would overflow at once."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _norm(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return jnp.sqrt(jnp.sum(jnp.square(wide(x)), axis, keepdims=keepdims))


def _clip(x: Any, axis: Any = None) -> Any:
    return (x * jnp.minimum(1, 2 / _norm(x, axis, True))).astype(x.dtype)


def _along_axis(ours: Any, plain: Any, operands: int = 1) -> Callable[..., Case]:
    def draw(rng: np.random.Generator, size: int | Shape) -> Case:
        shape = draw_shape(rng, size) if isinstance(size, int) else size
        axis = _axis(rng, shape) if isinstance(size, int) else -1
        other = shape if rng.random() < 0.7 or len(shape) == 1 else (1, *shape[1:])
        peer = lambda *xs: plain(*xs, axis).astype(xs[0].dtype)
        return Case(
            shape, lambda *xs: ours(*xs, axis), [peer], (other,) * (operands - 1), f"axis {axis}"
        )

    return draw


def plain_rms_norm(x: Any, scale: Any) -> Any:
    v = wide(x)
    return (v * jax.lax.rsqrt(jnp.mean(v * v, -1, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def plain_layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    return (plain_rms_norm(wide(x) - wide(x).mean(-1, keepdims=True), scale) + bias).astype(x.dtype)


def _layer(ours: Any, plain: Any, weights: int) -> Callable[..., Case]:
    def draw(rng: np.random.Generator, size: int) -> Case:
        *rows, columns = draw_shape(rng, size)
        columns = max(columns, 4)  # fewer have next to no gradient to check
        return Case((*rows, columns), ours, [plain], ((columns,),) * weights)

    return draw


def _lp_norm(rng: np.random.Generator, size: int) -> Case:
    order = [1.5, 3, math.inf][rng.integers(3)]
    plain = lambda x, a: jnp.linalg.vector_norm(wide(x), axis=a, ord=order)
    case = _along_axis(lambda x, a: jaxnorms.lp_norm(x, order, a), plain)(rng, size)
    return dataclasses.replace(case, detail=f"order {order}, {case.detail}")


def _integer_mean(rng: np.random.Generator, size: int) -> Case:
    shape = draw_shape(rng, size)
    axis, whole = _axis(rng, shape), lambda x: (100 * wide(x) + 3000).astype(jnp.int32)
    ours = lambda x: jaxnorms.reduce_mean(whole(x), axis).astype(x.dtype)
    return Case(
        shape, ours, [lambda x: jnp.mean(whole(x), axis).astype(x.dtype)], (), f"axis {axis}"
    )


def _of_tree(ours: Any, plain: Any) -> Callable[..., Case]:
    def draw(rng: np.random.Generator, size: int) -> Case:
        shares = rng.dirichlet(np.full(log_uniform(rng, 2, min(24, size / 4)), 0.5))
        first, *rest = (draw_shape(rng, max(2, int(size * s))) for s in sorted(shares)[::-1])
        return Case(
            first,
            lambda *xs: ours(xs),
            [lambda *xs: plain(xs)],
            tuple(rest),
            f"{len(shares)} leaves",
        )

    return draw


def _global_norm(xs: Any) -> Any:
    return jnp.sqrt(sum(jnp.sum(jnp.square(wide(x))) for x in xs))


def _global_clip(xs: Any) -> Any:
    factor = jnp.minimum(1, 2 / _global_norm(xs))
    return tuple((x * factor).astype(x.dtype) for x in xs)


def _clipped_sum(rng: np.random.Generator, size: int) -> Case:
    examples = log_uniform(rng, 2, min(4096, size / 4))
    weights = lambda x, y: jnp.minimum(1, 2 / jnp.sqrt(_norm(x, 1) ** 2 + _norm(y, 1) ** 2))
    peers = [
        lambda *xs: [weights(*xs) @ wide(x) for x in xs],
        lambda *xs: [(weights(*xs)[:, None] * x).sum(0) for x in xs],
    ]
    ours = lambda *xs: jaxnorms.clipped_sum(list(xs), 2.0)[0]
    return Case(
        (examples, size // examples), ours, peers, ((examples, size // examples // 16 + 1),)
    )


@jax.custom_vjp
def _clip_gradient(x: Any) -> Any:
    return x


_clip_gradient.defvjp(lambda x: (x, None), lambda _, dout: (_clip(dout),))


def broadcast_distances(x: Any, y: Any) -> Any:
    return jnp.sum(jnp.square(wide(x)[:, None] - wide(y)), -1)


def matmul_distances(x: Any, y: Any) -> Any:
    x, y = wide(x), wide(y)
    return jnp.maximum((x * x).sum(1)[:, None] + (y * y).sum(1)[None] - 2 * x @ y.T, 0)


def _of_points(ours: Any, finish: Any) -> Callable[..., Case]:
    def draw(rng: np.random.Generator, size: int | Shape) -> Case:
        """The size is that of all the differences and a little more, or else their shape."""
        if isinstance(size, int):
            features = log_uniform(rng, 2, min(1024, size / 4))
            size = *draw_shape(rng, max(4, min(size, 8 * size // features)), 2), features
        n, m, features = size
        forms = [matmul_distances, broadcast_distances][: 1 + (n * m * features < 3e7)]
        peers = [lambda x, y, form=form: finish(form(x, y)).astype(x.dtype) for form in forms]
        return Case((n, features), ours, peers, ((m, features),), f"{m} others")

    return draw


def _lookup(rng: np.random.Generator, size: int) -> Case:
    shape = draw_shape(rng, size, 2)
    ids = rng.integers(0, shape[0], log_uniform(rng, 1, min(shape[0], 1e4)), np.int32)
    ours = lambda x: jaxnorms.embedding_lookup(x, ids)
    return Case(shape, ours, [lambda x: x[ids]], (), f"{len(ids)} ids")


def plain_bag(table: Any, ids: Any) -> Any:
    return jnp.where(ids[..., None] < 0, 0, table[ids]).sum(1)


def _bag(rng: np.random.Generator, size: int) -> Case:
    shape = draw_shape(rng, size, 2)
    bags = draw_shape(rng, log_uniform(rng, 2, min(shape[0], 1e4)), 2)
    ids = rng.integers(-1, shape[0], bags, np.int32)
    plain = lambda x: plain_bag(x, ids)
    return Case(shape, lambda x: jaxnorms.embedding_bag(x, ids), [plain], (), f"{ids.shape} ids")


OPS: dict[str, Callable[..., Case]] = {
    "l1_norm": _along_axis(jaxnorms.l1_norm, lambda x, a: jnp.sum(jnp.abs(x), a)),
    "squared_l2_norm": _along_axis(jaxnorms.squared_l2_norm, lambda x, a: jnp.sum(wide(x) ** 2, a)),
    "l2_norm": _along_axis(jaxnorms.l2_norm, _norm),
    "reduce_mean": _along_axis(jaxnorms.reduce_mean, jnp.mean),
    "masked mean": _along_axis(
        lambda x, y, a: jaxnorms.reduce_mean(x, a, where=y > -6),
        lambda x, y, a: jnp.mean(x, a, where=y > -6),
        operands=2,
    ),
    "weighted mean": _along_axis(
        lambda x, y, a: jaxnorms.reduce_mean(x, a, weights=abs(y)),
        lambda x, y, a: jnp.average(wide(x), a, jnp.broadcast_to(abs(wide(y)), x.shape)),
        operands=2,
    ),
    "lp_norm": _lp_norm,
    "leaf_norms": _of_tree(jaxnorms.leaf_norms, lambda xs: tuple(map(_norm, xs))),
    "integer mean": _integer_mean,
    "squared_l2_distance": _along_axis(
        jaxnorms.squared_l2_distance, lambda x, y, a: jnp.sum(wide(x - y) ** 2, a), operands=2
    ),
    "l2_distance": _along_axis(jaxnorms.l2_distance, lambda x, y, a: _norm(x - y, a), operands=2),
    "l2_normalize": _along_axis(jaxnorms.l2_normalize, lambda x, a: x / _norm(x, a, True)),
    "rms_norm": _layer(jaxnorms.rms_norm, plain_rms_norm, 1),
    "layer_norm": _layer(jaxnorms.layer_norm, plain_layer_norm, 2),
    "clip_by_norm": _along_axis(lambda x, a: jaxnorms.clip_by_norm(x, 2.0, a), _clip),
    "clip_gradient": _along_axis(
        lambda x, _: jaxnorms.clip_gradient(x, 2.0), lambda x, _: _clip_gradient(x)
    ),
    "global_norm": _of_tree(jaxnorms.global_norm, _global_norm),
    "clip_by_global_norm": _of_tree(
        lambda xs: jaxnorms.clip_by_global_norm(xs, 2.0)[0], _global_clip
    ),
    "clipped_sum": _clipped_sum,
    "pairwise": _of_points(jaxnorms.pairwise_squared_l2_distance, lambda d: d),
    "nearest": _of_points(lambda x, y: jaxnorms.nearest(x, y)[1], lambda d: d.min(1)),
    "pairwise_distance": _of_points(jaxnorms.pairwise_distance, lambda d: jnp.sqrt(d + 1e-12)),
    "k_nearest": _of_points(
        lambda x, y: jaxnorms.k_nearest(x, y, min(5, len(y)))[1],
        lambda d: -jax.lax.top_k(-d, min(5, d.shape[1]))[0],
    ),
    "embedding_lookup": _lookup,
    "embedding_bag": _bag,
}


def with_vjp(op: Callable[..., Any], dout: Any, *args: Any) -> Any:
    out, pullback = jax.vjp(op, *args)
    return out, pullback(dout)


def _plain_clipped_sum(x: Any) -> Any:
    return (x * jnp.minimum(1, 2 / _norm(x, 1, True))).sum(0)


def _narrow(plain: Any) -> Any:
    return lambda x, *others: plain(x, *others).astype(x.dtype)


# For one large matrix on a GPU: our op, its plain formula, and the ranks of their other operands.
ROW_OPS: dict[str, tuple[Any, Any, tuple[int, ...]]] = {
    "l1_norm": (jaxnorms.l1_norm, lambda x: jnp.abs(x).sum(), ()),
    "reduce_mean": (jaxnorms.reduce_mean, jnp.mean, ()),
    "l2_norm": (jaxnorms.l2_norm, _narrow(_norm), ()),
    "l2_norm of rows": (lambda x: jaxnorms.l2_norm(x, 1), _narrow(lambda x: _norm(x, 1)), ()),
    "squared_l2_distance": (
        jaxnorms.squared_l2_distance,
        _narrow(lambda x, y: jnp.sum(wide(x - y) ** 2, 1)),
        (2,),
    ),
    "l2_distance": (jaxnorms.l2_distance, _narrow(lambda x, y: _norm(x - y, 1)), (2,)),
    "l2_normalize": (jaxnorms.l2_normalize, _narrow(lambda x: x / _norm(x, 1, True)), ()),
    "clip": (lambda x: jaxnorms.clip_by_norm(x, 2.0), _clip, ()),
    "clip of rows": (lambda x: jaxnorms.clip_by_norm(x, 2.0, 1), lambda x: _clip(x, 1), ()),
    "clipped_sum": (lambda x: jaxnorms.clipped_sum(x, 2.0)[0], _plain_clipped_sum, ()),
    "rms_norm": (jaxnorms.rms_norm, plain_rms_norm, (1,)),
    "layer_norm": (jaxnorms.layer_norm, plain_layer_norm, (1, 1)),
}
