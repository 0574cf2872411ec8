"""Picks the leaves of a tree that count towards its norm, and puts new ones in their place."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxnorms._common import floats, meshes
from jaxnorms._common.checks import Checks, is_array, is_inexact
from jaxnorms._ops._clipping import Scope
from jaxnorms._sparse.selected_rows import SelectedRows, is_sparse, merged_wide, with_values


class Counted:
    """The float and complex arrays of a tree, and the merged values of its `SelectedRows`."""

    def __init__(self, check: Checks, tree: Any, *, merge: bool = True) -> None:
        self._check = check
        found, self._treedef = jax.tree.flatten_with_path(tree, is_leaf=is_sparse)
        self._paths = [path for path, _ in found]
        self._all = [leaf for _, leaf in found]
        self._places = [
            i
            for i, leaf in enumerate(self._all)
            if is_sparse(leaf) or (is_array(leaf) and is_inexact(leaf.dtype))
        ]
        self.leaves: list[Any] = [
            (merged_wide(leaf) if merge else leaf)
            if is_sparse(leaf)
            else check.floats("tree", leaf)
            for leaf in (self._all[i] for i in self._places)
        ]
        self.arrays: list[Array] = [x.values if is_sparse(x) else x for x in self.leaves]
        self.dtype: np.dtype = floats.wide_dtype(*(x.dtype for x in self.arrays))

    def name(self, i: int) -> str:
        """Names counted leaf `i` in an error."""
        return f"`tree{jax.tree_util.keystr(self._paths[self._places[i]])}`"

    def with_leaves(self, leaves: Sequence[Array | SelectedRows]) -> Any:
        new = dict(zip(self._places, leaves, strict=True))
        return jax.tree.unflatten(self._treedef, [new.get(i, x) for i, x in enumerate(self._all)])

    def with_arrays(self, arrays: Sequence[Array]) -> Any:
        """The tree with new `arrays`, each leaf of the type and dtype that it had."""
        return self.with_leaves(
            [
                with_values(leaf, x.astype(self._all[i].dtype)) if is_sparse(leaf) else x
                for i, leaf, x in zip(self._places, self.leaves, arrays, strict=True)
            ]
        )

    def scope(self, axis_name: Hashable | Sequence[Hashable] | None) -> Scope:
        """Checks that the leaves can be counted as shards along `axis_name`."""
        if axis_name is None:
            return Scope()
        given = axis_name if isinstance(axis_name, (tuple, list)) else [axis_name]
        names = tuple(dict.fromkeys(given))
        for name in names:
            self._check_axis(name)
        return Scope(mesh_axes=names)

    def _check_axis(self, name: Hashable) -> None:
        try:
            tracked = name in meshes.varying_axes(lax.axis_index(name))
        except NameError:
            raise self._check.value_error(
                f"`axis_name` {name!r} is not an axis of an enclosing jax.shard_map. Pass a name "
                "from its mesh, or None outside shard_map, where the norm is global already."
            ) from None
        if not tracked:
            raise self._check.value_error(
                f"JAX does not track which leaves vary along `axis_name` {name!r}, so replicated "
                "ones cannot be counted once. Use jax.shard_map with check_vma=True; for a vmap "
                "axis, call this outside the vmap."
            )
        for i, leaf in enumerate(self.leaves):
            if is_sparse(leaf) and name in meshes.varying_axes(leaf.values):
                raise self._check.value_error(
                    f"the sparse leaf {self.name(i)} varies along `axis_name` {name!r}, and a row "
                    "may be on several devices. Use .to_dense(), or join the shards first with "
                    f"jax.lax.all_gather(leaf, {name!r}, tiled=True, to='invarying')."
                )
