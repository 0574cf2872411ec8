"""Norms and sums of arrays that are shards, inside `jax.shard_map`."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import meshes
from jaxnorms._core.checks import Checks
from jaxnorms._core.norm import Norm, join
from jaxnorms._reductions.norm_kernel import joint_norm


class Shards(NamedTuple):
    """The mesh axes that a tree's leaves are shards along. With none, the leaves are whole."""

    axis_names: tuple[Hashable, ...] = ()

    @staticmethod
    def along(check: Checks, axis_name: Any) -> "Shards":
        """Checks an op's `axis_name`."""
        names = check.mesh_axes(axis_name)
        for name in (n for n in names if n not in meshes.varying_axes(lax.axis_index(n))):
            raise check.value_error(
                f"JAX does not track which leaves vary along `axis_name` {name!r}, so replicated "
                "ones cannot be counted once. Use jax.shard_map with check_vma=True; for a vmap "
                "axis, call this outside the vmap."
            )
        return Shards(names)

    def joint_norm(self, xs: Sequence[Array], leading: int = 0) -> Norm:
        if not self.axis_names:
            return joint_norm(xs, leading)
        groups: dict[object, list[Array]] = {}
        for x in xs:
            groups.setdefault(meshes.varying_axes(x), []).append(x)
        return join([joint_norm(group, leading) for group in groups.values()], self.add)

    def add(self, parts: list[Array]) -> Array:
        """Adds up `parts` across devices, in one collective."""
        first, *rest = map(self.once, parts)
        return lax.psum(sum(rest, first), self.axis_names)

    def once(self, part: Array) -> Array:
        """Zeroes all copies of a replicated `part` but one."""
        for name in self.axis_names:
            if name not in meshes.varying_axes(part):
                part = jnp.where(lax.axis_index(name) == 0, part, 0)
        return part
