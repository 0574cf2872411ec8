"""The norm of each leaf of a tree."""

from collections.abc import Hashable
from typing import Any

from jaxnorms._core.checks import Checks
from jaxnorms._core.rules import call
from jaxnorms._reductions.leaf_rule import LeafNorms, check_term, leaf_rule
from jaxnorms._reductions.shards import Shards
from jaxnorms._rows.trees import Counted, check_tree


def leaf_norms(tree: Any, *, ord: float = 2, axis_name: Hashable | None = None) -> Any:
    """Computes `lp_norm(leaf, ord)` for every leaf, in one native call and one collective.

    Args:
        tree: Any pytree. Leaves count as in `global_norm`.
        ord: 1, 2 or `math.inf`.
        axis_name: As for `global_norm`.

    Returns:
        The tree with a scalar for each leaf that counts, and None for the others. A norm is
        float32, or float64 if its leaf is that precise.

    Examples:
        >>> jaxnorms.leaf_norms({"step": 7, "w": jnp.array([300.0, 400.0], jnp.float16)})
        {'step': None, 'w': Array(500., dtype=float32)}
    """
    check = Checks("leaf_norms")
    check_tree(check, tree)
    counted = Counted(check, tree)
    request = LeafNorms(check_term(check, ord), Shards.along(check, axis_name), joint=False)
    norms = counted.arrays and call(
        leaf_rule, request, counted.arrays, except_along=request.shards.axis_names
    )
    return counted.with_leaves(norms, keep_others=False)
