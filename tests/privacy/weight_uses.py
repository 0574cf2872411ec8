"""The ways in which a model may use a weight, for the tests of `clipped_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax

import jaxnorms

B, T, D, V = 6, 3, 16, 20


def _stacked(w, x, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, layer: (jnp.tanh(h @ layer), None)), x, w)[0]


def _recurrent(w, x, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, row: (jnp.tanh(h @ w + row),) * 2), x[0], x)[1]


def _nested(w, x):
    return lax.scan(lambda h, layer: (_recurrent(layer, h), None), x, w)[0]


def _conv(x, w, **options):
    image = jnp.resize(x, (1, 4, 4, 8))
    options = {"window_strides": (2, 2), "padding": "SAME"} | options
    return lax.conv_general_dilated(image, w, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def _in_groups(w, x, _):
    return _conv(x, w, feature_group_count=2, window_strides=(1, 1))


def _fused(w, x, _):
    q, k, v = (x @ part for part in jnp.split(w, 3, axis=1))
    return jnp.tanh(q * k + v)


def _tied(w, x, i):
    return (w[i] * x) @ w.T


BASE = np.random.default_rng(1).standard_normal((D, D)).astype(np.float32) / 4
W, L = (D, D), (2, D, D)
F, R, M = "factored", "rows", "materialised"

# A weight's shape, how it is used on features `x` and ids `i`, and how its gradient must be held.
USES = {
    "dense": (W, lambda w, x, i: x @ w, F),
    "vector": (W, lambda w, x, i: w @ x[0], F),
    "transposed": (W, lambda w, x, i: x @ w.T, F),
    "reshaped": ((4, 8, 8), lambda w, x, i: x @ w.reshape(W), F),
    "shuffled": ((4, 4, 2, 8), lambda w, x, i: x @ w.transpose(2, 0, 3, 1).reshape(W), F),
    "scaled": (W, lambda w, x, i: x @ (-w * x[0, 0] / 3), F),
    "scaled_columns": (W, lambda w, x, i: x @ (w * BASE[0]), F),
    "heads": ((D, 2, 8), lambda w, x, i: jnp.einsum("td,dhk->htk", x, w), F),
    "experts": ((D, 3, D), lambda w, x, i: jnp.einsum("ed,def->ef", x, w), F),
    "twice": (W, lambda w, x, i: jnp.tanh(x @ w) @ w.T, F),
    "joined": (W, lambda w, x, i: x @ jnp.concatenate([BASE, w, w.T], 1), F),
    "jit": (W, lambda w, x, i: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w)), F),
    "checkpoint": (W, lambda w, x, i: jax.checkpoint(lambda w: jnp.tanh(x @ w) @ w)(w), F),
    "lora": ((D, 4), lambda w, x, i: x @ BASE + (x @ w) @ BASE[:4], F),
    "embedding": ((V, D), lambda w, x, i: w[i] * x, R),
    "embedding_twice": ((V, D), lambda w, x, i: w[i] * x + w[:T] + jnp.cos(w[i[0]]), R),
    "embedding_in_scan": ((V, D), lambda w, x, i: lax.map(lambda j: w[j], i) * x, R),
    "padding": ((V, 4, 4), lambda w, x, i: jaxnorms.embedding_lookup(w, i - 2), R),
    "tied": ((V, D), lambda w, x, i: (w[i] * x) @ w.T, F),
    "stacked": (L, lambda w, x, i: _stacked(w, x), F),
    "stacked_checkpoint": (L, lambda w, x, i: _stacked(w, x, jax.checkpoint), F),
    "recurrent": (W, lambda w, x, i: _recurrent(w, x), F),
    "recurrent_checkpoint": (W, lambda w, x, i: _recurrent(w.T, x, jax.checkpoint) @ w, F),
    "nested": (L, lambda w, x, i: _nested(w, x), F),
    "convolution": ((3, 3, 8, 6), lambda w, x, i: _conv(x, w), F),
    "dilated": (
        (2, 3, 8, 6),
        lambda w, x, i: _conv(x, w, rhs_dilation=(2, 1), padding=[(1, 0), (0, 2)]),
        F,
    ),
    "grouped": ((3, 3, 4, 6), lambda w, x, i: _conv(x, w, feature_group_count=2), F),
    "spread": (
        (3, 2, 8, 9),
        lambda w, x, i: _conv(x, w, lhs_dilation=(2, 1), padding=[(0, 0), (-1, 0)]),
        F,
    ),
    "cheaper": ((D, 2), lambda w, x, i: jnp.tile(x, (3, 1)) @ w, M),
    "penalised": (W, lambda w, x, i: x @ w + jnp.sum(w * w), M),
    "masked": (W, lambda w, x, i: x @ (w * BASE), M),
    "uneven": ((6, 8), lambda w, x, i: x[:, :3] @ w.T.reshape(3, 16), M),
    "two_layouts": (W, lambda w, x, i: x @ w + (x[:, :8] @ w.reshape(8, 32))[:, :D], M),
    "squashed": (W, lambda w, x, i: x @ jnp.tanh(w), M),
    "branch": (W, lambda w, x, i: lax.cond(i[0] > 2, lambda: x @ w, lambda: x @ w.T), M),
    "carried": (W, lambda w, x, i: lax.scan(lambda v, row: (v.T * 2, row @ v), w, x)[1], M),
    "penalised_in_scan": (W, lambda w, x, i: lax.map(lambda row: row @ w + w[0, 0], x), M),
    "sliced": (L, lambda w, x, i: jnp.tanh(x @ w[0]) @ w[1], F),
    "unstacked": (L, lambda w, x, i: sum(jnp.tanh(x @ v) for v in jnp.unstack(w)), F),
    "one_layer_twice": ((3, D, D), lambda w, x, i: jnp.tanh(x @ w[2]) @ w[2].T @ w[0], F),
    "fused": ((D, 3 * D), _fused, F),
    "fused_in_scan": (
        (2, D, 3 * D),
        lambda w, x, i: lax.scan(lambda h, v: (_fused(v, h, i), None), x, w)[0],
        F,
    ),
    "fused_over_time": ((D, 3 * D), lambda w, x, i: lax.map(lambda row: _fused(w, row, i), x), F),
    "fused_layers": ((2, D, 3 * D), lambda w, x, i: _fused(w[1], _fused(w[0], x, i), i), F),
    "fused_by_head": (
        (D, 3 * D),
        lambda w, x, i: sum(
            jnp.tanh(x @ w.reshape(D, 2, 3, 8)[:, :, k].reshape(W)) for k in (0, 2)
        ),
        F,
    ),
    "scaled_part": ((3 * D, D), lambda w, x, i: _fused((w * BASE[0]).T.astype(x.dtype), x, i), F),
    "overlapping": ((D, 2 * D), lambda w, x, i: jnp.tanh(x @ w[:, :24])[:, 8:] * (x @ w[:, D:]), F),
    "whole_and_part": ((D, 4 * D), lambda w, x, i: (x @ w)[:, D:-D] * (x @ w[:, : 2 * D]), F),
    "fixed_slice": ((D, 2 * D), lambda w, x, i: x @ lax.dynamic_slice(w, (0, 99), W), F),
    "chosen_layer": (L, lambda w, x, i: x @ w[i[0] % 2], R),
    "strided": ((D, 2 * D), lambda w, x, i: x @ w[:, ::2], M),
    "columns": ((D, V), lambda w, x, i: w[:, i].T * x, R),
    "tied_columns": ((D, V), lambda w, x, i: (w[:, i].T * x) @ w, F),
    "tied_transposed": ((D, V), lambda w, x, i: (w.T[i] * x) @ w, F),
    "part_of_a_table": ((V, 2 * D), lambda w, x, i: w[2:, D:][i] * x, R),
    "padded": ((V, D), lambda w, x, i: (w[i] * x) @ jnp.pad(w, ((0, 12), (0, 0))).T, F),
    "padded_table": ((V, D), lambda w, x, i: _tied(jnp.pad(w, ((1, 11), (0, 0))), x, i), F),
    "trimmed": ((V + 12, D), lambda w, x, i: (w[7 * i] * x) @ w[:V].T, F),
    "chunked": (
        (2 * V, D),
        lambda w, x, i: jnp.stack([(w[9 * i] * x) @ v.T for v in jnp.split(w, 2)]),
        F,
    ),
    "chunked_in_scan": (
        (3 * V, D),
        lambda w, x, i: lax.map(lambda v, h=w[13 * i] * x: h @ v.T, w.reshape(3, V, D)),
        F,
    ),
    "bag": ((V, D), lambda w, x, i: jaxnorms.embedding_bag(w, i, mode="mean") * x, R),
    "layer_norm": ((D,), lambda w, x, i: jaxnorms.layer_norm(x * x[0], w, w), M),
    "group_norm": ((4,), lambda w, x, i: jaxnorms.group_norm(x.reshape(1, -1, 4), 2, w, w), M),
    "unit_rows": (W, lambda w, x, i: jaxnorms.l2_normalize(jnp.tanh(x @ w) * x), F),
    "small_groups": ((3, 3, 4, 4), _in_groups, M),
    "depthwise": ((2, 2, 1, 8), lambda w, x, i: _conv(x, w, feature_group_count=8), M),
    "groups_in_scan": (
        (2, 3, 3, 4, 4),
        lambda w, x, i: lax.map(lambda layer: _in_groups(layer, x, i), w),
        M,
    ),
    "groups_in_branch": (
        (3, 3, 4, 4),
        lambda w, x, i: lax.cond(i[0] > 2, _in_groups, lambda *a: -_in_groups(*a), w, x, i),
        M,
    ),
    "modulated": ((3, 3, 4, 4), lambda w, x, i: jax.jit(_in_groups)(w * x[0, :4], x, i), M),
    "ragged": (L, lambda w, x, i: lax.ragged_dot(x, w, jnp.stack([i[0] % T, T - i[0] % T])), M),
}
# A loop's carry must vary over a `shard_map` as its body's result does. That of these does not.
NOT_IN_SHARD_MAP = {"carried"}


def batch_of(rng, count=B):
    return normal(rng, (count, T, D)), rng.integers(0, 5, (count, T))
