"""The ops for forward-mode differentiation, which `jax.custom_vjp` refuses.

Each has the signature, the values and the conventions at zero of its namesake in `jaxnorms`. They
work with `jax.jvp`, `jax.jacfwd` and `jax.linearize`, and in reverse mode too.

Examples:
    >>> jax.jvp(jaxnorms.forward.l1_norm, (jnp.array([-2.0, 0.0]),), (jnp.ones(2),))
    (Array(2., dtype=float32), Array(-1., dtype=float32))
"""

import jaxnorms
from jaxnorms._core.rules import with_forward_mode

__all__ = [
    "batch_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_gradient",
    "clipped_sum",
    "embedding_bag",
    "global_norm",
    "group_norm",
    "k_nearest",
    "l1_norm",
    "l2_distance",
    "l2_norm",
    "l2_normalize",
    "layer_norm",
    "leaf_norms",
    "lp_norm",
    "nearest",
    "pairwise_distance",
    "pairwise_squared_l2_distance",
    "reduce_mean",
    "rms_norm",
    "squared_l2_distance",
    "squared_l2_norm",
]

batch_norm = with_forward_mode(jaxnorms.batch_norm)
clip_by_global_norm = with_forward_mode(jaxnorms.clip_by_global_norm)
clip_by_norm = with_forward_mode(jaxnorms.clip_by_norm)
clip_gradient = with_forward_mode(jaxnorms.clip_gradient)
clipped_sum = with_forward_mode(jaxnorms.clipped_sum)
embedding_bag = with_forward_mode(jaxnorms.embedding_bag)
global_norm = with_forward_mode(jaxnorms.global_norm)
group_norm = with_forward_mode(jaxnorms.group_norm)
k_nearest = with_forward_mode(jaxnorms.k_nearest)
l1_norm = with_forward_mode(jaxnorms.l1_norm)
l2_distance = with_forward_mode(jaxnorms.l2_distance)
l2_norm = with_forward_mode(jaxnorms.l2_norm)
l2_normalize = with_forward_mode(jaxnorms.l2_normalize)
layer_norm = with_forward_mode(jaxnorms.layer_norm)
leaf_norms = with_forward_mode(jaxnorms.leaf_norms)
lp_norm = with_forward_mode(jaxnorms.lp_norm)
nearest = with_forward_mode(jaxnorms.nearest)
pairwise_distance = with_forward_mode(jaxnorms.pairwise_distance)
pairwise_squared_l2_distance = with_forward_mode(jaxnorms.pairwise_squared_l2_distance)
reduce_mean = with_forward_mode(jaxnorms.reduce_mean)
rms_norm = with_forward_mode(jaxnorms.rms_norm)
squared_l2_distance = with_forward_mode(jaxnorms.squared_l2_distance)
squared_l2_norm = with_forward_mode(jaxnorms.squared_l2_norm)
