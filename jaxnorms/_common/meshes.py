"""The parts of an array's type that describe where it lives on a mesh."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")


def varying_axes(x: Array) -> frozenset[Hashable]:
    """The `shard_map` axes along which `x` differs from device to device."""
    return jax.typeof(x).manual_axis_type.varying


def vary_together(tree: T, *, except_along: Collection[Hashable] = ()) -> T:
    """Marks every leaf as varying along each axis that any leaf varies along.

    A backward rule must return the types of its arguments, and its results vary if anything does.
    The transpose of this cast sums the gradient of a replicated argument over the devices.
    """
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree))).difference(except_along)
    if not axes:
        return tree
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(sorted(axes - varying_axes(x), key=str)), to="varying"), tree
    )


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is split over, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def with_spec(x: Array, spec: tuple[Any, ...], like: Array) -> Array:
    """Reshards `x` to `spec` on the Explicit mesh of `like`, if it is not so already."""
    if spec_of(x) == spec:
        return x
    return jax.reshard(x, NamedSharding(jax.typeof(like).sharding.mesh, PartitionSpec(*spec)))


def unshard(x: Array, *axes: int) -> Array:
    """Makes `axes` of `x` whole on every device of an Explicit mesh."""
    whole = {axis % x.ndim for axis in axes}
    return with_spec(x, tuple(None if i in whole else s for i, s in enumerate(spec_of(x))), x)


def replicate(x: Array) -> Array:
    """Makes `x` whole on the current Explicit mesh, even if it was made where that was Auto."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.reshard(x, PartitionSpec())
    return unshard(x, *range(x.ndim))


def auto_sharded(fun: Callable[..., Array], like: Array) -> Callable[..., Array]:
    """Leaves the shardings inside `fun` to XLA, and gives its result the sharding of `like`.

    On an Explicit mesh, JAX refuses to guess the sharding of a gather or a scatter. Call this
    under `jit`: outside it, an abstract mesh is not enough.
    """
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return fun

    def wrapped(*args: Array) -> Array:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            axes = sharding.mesh.explicit_axes
            return jax.sharding.auto_axes(fun, axes=axes, out_sharding=sharding.spec)(*args)

    return wrapped


def take_rows(table: Array, ids: Array, **options: Any) -> Array:
    """`table.at[ids].get(**options)`, split over an Explicit mesh as `ids` and the rows are."""
    if explicit := [x for x in (ids, table) if any(spec_of(x))]:
        spec = PartitionSpec(*spec_of(ids), *spec_of(table)[1:])
        options["out_sharding"] = NamedSharding(jax.typeof(explicit[0]).sharding.mesh, spec)
    return table.at[ids].get(**options)
