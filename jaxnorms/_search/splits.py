"""How a search is shared out over a mesh.

XLA's partitioner would move the pairs or gather a whole set, and could not use the native loops.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jaxnorms._core import meshes, older_jax

Spec = tuple[Any, ...]


class Split(NamedTuple):
    """The specs of `x`, which is `(*batch, ..., d)`, and of `y`, which is `(*batch, m, d)`."""

    mesh: AbstractMesh
    x: Spec
    y: Spec

    @staticmethod
    def of(x: Any, y: Any) -> "Split | None":
        """For two abstract arrays, or None to leave them to XLA."""
        mesh = max((v.sharding.mesh for v in (x, y)), key=lambda mesh: len(mesh.axis_names))
        if mesh.are_all_axes_explicit:
            own, other = ([*v.sharding.spec.partitions[:-1], None] for v in (x, y))
            taken = set(jax.tree.leaves(other[-2]))
            own = [None if taken & set(jax.tree.leaves(axes)) else axes for axes in own]
            for i in range(y.ndim - 2):
                own[i], other[i] = (own[i] or other[i] if v.shape[i] > 1 else None for v in (x, y))
            return Split(mesh, tuple(own), tuple(other))
        if not mesh.are_all_axes_auto:
            return None
        # An Auto mesh does not say what is split. If the guess is wrong, the smaller set moves.
        first = lambda v, axis: (None,) * axis + (mesh.axis_names,) + (None,) * (v.ndim - axis - 1)
        whole, batch = [(None,) * v.ndim for v in (x, y)], y.ndim - 2
        choices = [(y.shape[-2], whole[0], first(y, batch))]
        if x.ndim > batch + 1:
            larger = math.prod(x.shape[batch:-1]) >= y.shape[-2]
            choices.insert(0 if larger else 1, (x.shape[batch], first(x, batch), whole[1]))
        if batch and x.shape[0] == y.shape[0]:
            choices.insert(0, (x.shape[0], first(x, 0), first(y, 0)))
        fits = (Split(mesh, *specs) for size, *specs in choices if size and size % mesh.size == 0)
        return next(fits, None)

    def map(
        self, fun: Callable[..., Any], operands: Sequence[Spec], results: Sequence[Spec]
    ) -> Callable[..., list[Array]]:
        """`fun` on each device's shards."""
        ins, outs = ([PartitionSpec(*spec) for spec in specs] for specs in (operands, results))
        local = lambda *shards: jax.tree.leaves(fun(*meshes.vary_together(shards)))
        mapped = older_jax.shard_map(local, self.mesh, ins, outs)
        if not self.mesh.explicit_axes:
            return mapped
        place = lambda x, spec: jax.reshard(x, jax.NamedSharding(self.mesh, spec))
        return lambda *arrays: mapped(*map(place, arrays, ins))
