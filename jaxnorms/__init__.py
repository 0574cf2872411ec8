"""Fast, safe norms, distances, means and gradient clipping for JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxnorms._clipping.clip_by_global_norm import clip_by_global_norm
from jaxnorms._clipping.clip_by_norm import clip_by_norm
from jaxnorms._clipping.clip_gradient import clip_gradient
from jaxnorms._layers.batch_norm import batch_norm
from jaxnorms._layers.group_norm import group_norm
from jaxnorms._layers.l2_normalize import l2_normalize
from jaxnorms._layers.layer_norm import layer_norm
from jaxnorms._layers.rms_norm import rms_norm
from jaxnorms._private.clipped_grad import PerExample, clipped_grad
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
from jaxnorms._rows.selected_rows import SelectedRows
from jaxnorms._search.k_nearest import k_nearest
from jaxnorms._search.nearest import nearest
from jaxnorms._search.pairwise_distance import pairwise_distance
from jaxnorms._search.pairwise_squared_l2_distance import pairwise_squared_l2_distance
from jaxnorms._sparse.accumulate import accumulate
from jaxnorms._sparse.embedding_bag import embedding_bag
from jaxnorms._sparse.embedding_lookup import embedding_lookup
from jaxnorms._sparse.sparse_grad import sparse_grad, sparse_value_and_grad

# isort: split
# These are made from the names above.
from jaxnorms import _former_names, forward, paddle  # noqa: F401

__version__ = "0.3.0"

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
    "forward",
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
