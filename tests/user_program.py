"""A program that calls every public function. The install check runs it and type-checks it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxnorms as jn
from jaxnorms import optim, paddle

Params = dict[str, Array]

x, ids = jnp.arange(12.0).reshape(4, 3), np.array([2, 0, 2, 1])
rows = jn.SelectedRows(ids, x, height=4)
params: Params = {"table": x}

arrays: list[Array] = [
    jn.l1_norm(x, [0, 1], dtype=jnp.float32),
    jn.l2_norm(np.ones(3), np.int64(0)),
    jn.squared_l2_norm(x, (0,), keepdims=True),
    jn.l2_normalize(x, eps=1e-6),
    jn.l2_distance(x, x[0], "row"),
    jn.squared_l2_distance(x, x, None),
    jn.reduce_mean(x, 0, where=x > 1),
    jn.clip_by_norm(x, 1.0, axis=1),
    jn.clip_by_norm(rows + 2 * rows / 3, 1).merge().to_dense(),
    x + (-rows).astype(jnp.float32),
    jn.pairwise_squared_l2_distance(x, method="matmul"),
    *jn.nearest(x, x),
    *jn.k_nearest(x, x, 2, metric="cosine", where=ids > 0),
    jn.pairwise_distance(x, metric="l1"),
    jn.embedding_bag(x, ids, mode="mean"),
    jn.accumulate(rows, rows.merge(3), 0.5).values,
    jn.global_norm(params),
    jn.global_norm(params, ord=np.inf, squared=True),
    jn.leaf_norms(params, ord=1)["table"],
    jn.lp_norm(x, 3, 0),
    jn.reduce_mean(x, 1, weights=x[1], empty=0),
    jn.clip_by_global_norm(params, 1.0)[0]["table"],
    jn.clipped_sum(params, 1.0, where=ids > 0)[0]["table"],
    jn.clip_gradient(params, 1.0)["table"],
    jn.sparse_grad(lambda table: table[ids].sum(), True)(x).values,
    jn.clipped_grad(lambda w, row: (w @ row).sum(), 1.0)(x, x)[1].norms,
    jn.rms_norm(x, x[0]),
    jn.layer_norm(x, x[0], x[1], eps=1e-5),
    jn.group_norm(x[None], 3),
    *jn.batch_norm(x),
    jn.k_nearest(x, x, 2, exclude=(ids, ids))[1],
    paddle.l1_norm(x),
    *paddle.squared_l2_distance(x, x),
    paddle.reduce_mean(x, [0], keep_dim=True),
    paddle.reduce_mean_grad(x, x[0], 0),
    paddle.clip_by_norm(rows, 1.0).rows,
]
assert all(jnp.isfinite(array).all() for array in arrays)

optimizer = optax.chain(
    optim.clip_by_global_norm(1.0, record_norm=True),
    optim.guard(optim.lazy(optax.adam(0.1)), 1.0),
    optim.stochastic_rounding(0),
)


def loss(params: Params) -> Array:
    return jn.reduce_mean(jn.squared_l2_distance(jn.embedding_lookup(params["table"], ids), x))


@jax.jit
def step(params: Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState]:
    _, grads = jn.sparse_value_and_grad(loss, sparse=True, max_rows={"table": "auto"})(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


trained, _ = step(params, optimizer.init(params))
assert loss(trained) < loss(params)
print("native" if "@jaxnorms_" in step.lower(params, optimizer.init(params)).as_text() else "xla")
