"""The modules that pickles of 0.3.0 and earlier name, and that no longer exist."""

import sys

# Until 0.3.0, a pickle named the file of each op, which for these had the op's own name.
_OPS = {
    "_clipping": "clip_by_global_norm clip_by_norm clip_gradient",
    "_layers": "batch_norm group_norm l2_normalize layer_norm rms_norm",
    "_private": "clipped_sum",
    "_reductions": "global_norm l1_norm l2_distance l2_norm leaf_norms lp_norm reduce_mean "
    "squared_l2_distance squared_l2_norm",
    "_search": "k_nearest nearest pairwise_distance pairwise_squared_l2_distance",
    "_sparse": "accumulate embedding_bag embedding_lookup",
}
_OTHERS = (
    "forward _common _ops _private _transforms _transforms.sparse_grad _sparse.grad _sparse.lookup"
)
# These held the classes inside a pickle of what `clipped_grad` returns.
_MOVED = {
    "_common.checks": "_core.checks",
    "_private.clipped_grad": "_privacy.clipped_grad",
    "_transforms.arguments": "_sparse.arguments",
    "_transforms.clipped_grad": "_privacy.clipped_grad",
}


def register() -> None:
    """Makes each that no longer exists an alias of the module that now has its names."""
    ops = [(folder, name) for folder, names in _OPS.items() for name in names.split()]
    public = [f"{home}.{name}" for folder, name in ops for home in (folder, "_ops")]
    for name in public + _OTHERS.split():
        sys.modules.setdefault(f"jaxnorms.{name}", sys.modules["jaxnorms"])
    for name, now in _MOVED.items():
        sys.modules[f"jaxnorms.{name}"] = sys.modules[f"jaxnorms.{now}"]
