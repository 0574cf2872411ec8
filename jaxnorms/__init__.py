"""Fast, safe norms, distances, means and gradient clipping for JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxnorms import _former_names, paddle
from jaxnorms._clipping.clip_by_norm import clip_by_norm
from jaxnorms._clipping.tree_clips import clip_by_global_norm, clip_gradient
from jaxnorms._layers.batch_norm import batch_norm
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._layers.layer_norm import group_norm, layer_norm, rms_norm
from jaxnorms._privacy.clipped_grad import PerExample, clipped_grad
from jaxnorms._privacy.clipped_sum import clipped_sum
from jaxnorms._reductions.l1_norm import l1_norm
from jaxnorms._reductions.l2_norm import l2_distance, l2_norm, squared_l2_norm
from jaxnorms._reductions.lp_norm import lp_norm
from jaxnorms._reductions.reduce_mean import reduce_mean
from jaxnorms._reductions.squared_l2_distance import squared_l2_distance
from jaxnorms._reductions.tree_norms import global_norm, leaf_norms
from jaxnorms._rows.selected_rows import SelectedRows
from jaxnorms._search.neighbours import k_nearest, nearest
from jaxnorms._search.pairwise import pairwise_distance, pairwise_squared_l2_distance
from jaxnorms._sparse.embeddings import embedding_bag, embedding_lookup
from jaxnorms._sparse.sparse_grad import accumulate, sparse_grad, sparse_value_and_grad

__version__ = "0.5.0"

__all__ = [
    "PerExample",
    "SelectedRows",
    "accumulate",
    "batch_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_gradient",
    "clipped_grad",
    "clipped_sum",
    "embedding_bag",
    "embedding_lookup",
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
    "paddle",
    "pairwise_distance",
    "pairwise_squared_l2_distance",
    "reduce_mean",
    "rms_norm",
    "sparse_grad",
    "sparse_value_and_grad",
    "squared_l2_distance",
    "squared_l2_norm",
]

# A pickle stores the module of each name, which must not change when files move.
for _name in set(__all__) - {"paddle"}:
    globals()[_name].__module__ = __name__
_former_names.register()

if TYPE_CHECKING:
    from jaxnorms import equinox as equinox
    from jaxnorms import linen as linen
    from jaxnorms import nnx as nnx
    from jaxnorms import optim as optim
else:

    def __getattr__(name: str) -> object:
        # These import optax, Flax or Equinox, which are optional and slow to load.
        if name in ("equinox", "linen", "nnx", "optim"):
            return importlib.import_module(f"jaxnorms.{name}")
        raise AttributeError(f"module 'jaxnorms' has no attribute {name!r}")
