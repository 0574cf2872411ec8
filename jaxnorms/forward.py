"""The ops for forward-mode differentiation, which `jax.custom_vjp` refuses.

Each has the signature, the values and the conventions at zero of its namesake in `jaxnorms`. They
work with `jax.jvp`, `jax.jacfwd` and `jax.linearize`, and in reverse mode too.

Examples:
    >>> jax.jvp(jaxnorms.forward.l1_norm, (jnp.array([-2.0, 0.0]),), (jnp.ones(2),))
    (Array(2., dtype=float32), Array(-1., dtype=float32))
"""

from jaxnorms._clipping.clip_by_global_norm import clip_by_global_norm
from jaxnorms._clipping.clip_by_norm import clip_by_norm
from jaxnorms._clipping.clip_gradient import clip_gradient
from jaxnorms._core.rules import with_forward_mode
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._layers.layer_norm import layer_norm
from jaxnorms._layers.rms_norm import rms_norm
from jaxnorms._private.clipped_sum import clipped_sum
from jaxnorms._reductions.global_norm import global_norm
from jaxnorms._reductions.l1_norm import l1_norm
from jaxnorms._reductions.l2_distance import l2_distance
from jaxnorms._reductions.l2_norm import l2_norm
from jaxnorms._reductions.leaf_norms import leaf_norms
from jaxnorms._reductions.lp_norm import lp_norm
from jaxnorms._reductions.reduce_mean import reduce_mean
from jaxnorms._reductions.squared_l2_distance import squared_l2_distance
from jaxnorms._reductions.squared_l2_norm import squared_l2_norm
from jaxnorms._search.k_nearest import k_nearest
from jaxnorms._search.nearest import nearest
from jaxnorms._search.pairwise_distance import pairwise_distance
from jaxnorms._search.pairwise_squared_l2_distance import pairwise_squared_l2_distance
from jaxnorms._sparse.embedding_bag import embedding_bag

__all__ = [
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_gradient",
    "clipped_sum",
    "embedding_bag",
    "global_norm",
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

clip_by_global_norm = with_forward_mode(clip_by_global_norm)
clip_by_norm = with_forward_mode(clip_by_norm)
clip_gradient = with_forward_mode(clip_gradient)
clipped_sum = with_forward_mode(clipped_sum)
embedding_bag = with_forward_mode(embedding_bag)
global_norm = with_forward_mode(global_norm)
k_nearest = with_forward_mode(k_nearest)
l1_norm = with_forward_mode(l1_norm)
l2_distance = with_forward_mode(l2_distance)
l2_norm = with_forward_mode(l2_norm)
l2_normalize = with_forward_mode(l2_normalize)
layer_norm = with_forward_mode(layer_norm)
leaf_norms = with_forward_mode(leaf_norms)
lp_norm = with_forward_mode(lp_norm)
nearest = with_forward_mode(nearest)
pairwise_distance = with_forward_mode(pairwise_distance)
pairwise_squared_l2_distance = with_forward_mode(pairwise_squared_l2_distance)
reduce_mean = with_forward_mode(reduce_mean)
rms_norm = with_forward_mode(rms_norm)
squared_l2_distance = with_forward_mode(squared_l2_distance)
squared_l2_norm = with_forward_mode(squared_l2_norm)
