"""Gathers the differentiable ops. Each is the same object as its namesake in `jaxnorms`."""

from jaxnorms._clipping.clip_by_global_norm import clip_by_global_norm
from jaxnorms._clipping.clip_by_norm import clip_by_norm
from jaxnorms._clipping.clip_gradient import clip_gradient
from jaxnorms._layers.batch_norm import batch_norm
from jaxnorms._layers.group_norm import group_norm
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
