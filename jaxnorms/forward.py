"""Gathers the differentiable ops. Each is the same object as its namesake in `jaxnorms`."""

from jaxnorms._clipping.clip_by_norm import clip_by_norm
from jaxnorms._clipping.tree_clips import clip_by_global_norm, clip_gradient
from jaxnorms._layers.batch_norm import batch_norm
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._layers.layer_norm import group_norm, layer_norm, rms_norm
from jaxnorms._privacy.clipped_sum import clipped_sum
from jaxnorms._reductions.l1_norm import l1_norm
from jaxnorms._reductions.l2_norm import l2_distance, l2_norm, squared_l2_norm
from jaxnorms._reductions.lp_norm import lp_norm
from jaxnorms._reductions.reduce_mean import reduce_mean
from jaxnorms._reductions.squared_l2_distance import squared_l2_distance
from jaxnorms._reductions.tree_norms import global_norm, leaf_norms
from jaxnorms._search.neighbours import k_nearest, nearest
from jaxnorms._search.pairwise import pairwise_distance, pairwise_squared_l2_distance
from jaxnorms._sparse.embeddings import embedding_bag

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
