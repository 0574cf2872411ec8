"""The parts of an array's type that describe where it lives on a mesh."""

import functools
import math
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxnorms._core import older_jax

T = TypeVar("T")

# Axes of a mesh or of a `vmap`, by name.
Names = tuple[Hashable, ...]

NO_MESH = AbstractMesh((), ())


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """The `shard_map` axes along which any leaf differs from device to device."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in leaves))


def vary_together(tree: T, *, except_along: Collection[Hashable] = ()) -> T:
    """Marks every leaf as varying along each axis that any leaf varies along.

    A backward rule must return the types of its arguments, and its results vary if anything does.
    The transpose of this cast sums the gradient of a replicated argument over the devices.
    """
    return vary_along(tree, varying_axes(tree).difference(except_along))


def vary_along(tree: T, axes: frozenset[Hashable]) -> T:
    if not axes:
        return tree
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(sorted(axes - varying_axes(x), key=str)), to="varying"), tree
    )


def on_first_shard(tree: T, names: Names) -> T:
    """Zeroes all copies along `names` but one. A `psum` of these is exact, as a `pmean` is not."""
    if not names:
        return tree
    return jax.tree.map(lambda x: jnp.where(lax.axis_index(names) == 0, x, 0), tree)


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is split over, or None."""
    return tuple(jax.typeof(x).sharding.spec.partitions)


def with_spec(x: Array, spec: tuple[Any, ...], like: Array) -> Array:
    """Reshards `x` to `spec` on the Explicit mesh of `like`, if it is not so already."""
    if spec_of(x) == spec:
        return x
    # An array that was made outside the mesh, or by NumPy, has none in its type.
    mesh = max((jax.typeof(v).sharding.mesh for v in (like, x)), key=lambda mesh: not mesh.empty)
    if jax.typeof(x).sharding.mesh.empty:  # This step's transpose makes its gradient whole again.
        x = jax.reshard(x, NamedSharding(mesh, PartitionSpec()))
    return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))


def split_alike(arrays: T, leaders: Any = None) -> T:
    """Splits each axis of arrays that broadcast together as the first of `leaders` that splits it.

    Arithmetic takes a replicated operand beside a split one, but `select` does not. By default the
    leaders are the arrays themselves. Scalars stay as they are.
    """
    leaders = jax.tree.leaves(arrays if leaders is None else leaders)
    split = next((x for x in (*leaders, *jax.tree.leaves(arrays)) if any(spec_of(x))), None)
    if split is None:
        return arrays
    joint: list[Any] = [None] * split.ndim
    for axis, names in (pair for x in leaders for pair in enumerate(spec_of(x))):
        if joint[axis] is None and _split_over(names).isdisjoint(_split_over(joint)):
            joint[axis] = names

    def placed(x: Array) -> Array:
        if jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty:
            return x  # Outside `jit`, JAX would have no devices to put it on.
        pairs = zip(jnp.shape(x), joint, strict=False)
        spec = (None if size == 1 else names for size, names in pairs)
        return with_spec(x, tuple(spec), split)

    return jax.tree.map(placed, arrays)


def leading_alike(arrays: T) -> T:
    """Splits the first axis of every array as that of the first one which is split there."""
    lead = next((x for x in jax.tree.leaves(arrays) if spec_of(x)[0]), None)
    if lead is None:
        return arrays

    def placed(x: Array) -> Array:
        rest = spec_of(unsplit(x, _split_over(spec_of(lead)[0])))[1:]
        return with_spec(x, spec_of(lead)[:1] + rest, lead)

    return jax.tree.map(placed, arrays)


def around_reduced(fun: Callable[..., T], *args: Any) -> T:
    """Calls `fun` on plain arrays, and marks its results as `reduced` along the axes that any was.

    The gradient of a reduced array is an unreduced one, which these casts' transposes then give.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(args)]
    marked = [s for s in shardings if s.spec.reduced]
    if not marked:
        return fun(*args)

    def mark(axes: frozenset[Hashable], x: Array) -> Array:
        axes = axes if jnp.issubdtype(x.dtype, jnp.inexact) else frozenset()
        spec = PartitionSpec(*spec_of(x), reduced=axes - _split_over(spec_of(x)))
        return jax.reshard(x, NamedSharding(marked[0].mesh, spec))

    reduced = frozenset().union(*(s.spec.reduced for s in marked))
    split = _split_over([s.spec.partitions for s in shardings])
    results = fun(*jax.tree.map(lambda x: older_jax.after_a_step(mark(frozenset(), x)), args))
    return jax.tree.map(functools.partial(mark, reduced - split), results)


def _split_over(spec: Any) -> frozenset[Hashable]:
    return frozenset(jax.tree.leaves(spec))


def unshard(x: Array, *axes: int) -> Array:
    """Makes `axes` of `x` whole on every device of an Explicit mesh."""
    whole = {axis % x.ndim for axis in axes}
    return with_spec(x, tuple(None if i in whole else s for i, s in enumerate(spec_of(x))), x)


def unsplit(x: Array, names: Collection[Hashable]) -> Array:
    """Makes `x` whole along those of its axes that are split over any of the mesh axes `names`."""
    return unshard(x, *(i for i, axes in enumerate(spec_of(x)) if _split_over(axes) & {*names}))


def placed_like(x: Array, like: Array) -> Array:
    return with_spec(x, spec_of(like), like)


def placed(x: Array, sharding: Any) -> Array:
    """`x` with the sharding or spec that a user asked for, on any kind of mesh."""
    if sharding is None:
        return x
    mesh = getattr(sharding, "mesh", jax.sharding.get_abstract_mesh())
    return (jax.reshard if mesh.explicit_axes else lax.with_sharding_constraint)(x, sharding)


def shards_along(x: Array, axis: int = 0) -> int:
    """How many ways an axis of `x` is split on an Explicit mesh."""
    sizes = jax.typeof(x).sharding.mesh.shape
    return math.prod(sizes[name] for name in _split_over(spec_of(x)[axis : axis + 1]))


def spread_like(x: Array, lead: Array) -> Array:
    """Broadcasts the first axis of `x` to that of `lead`, and splits it as that is."""
    x = jnp.broadcast_to(x, lead.shape[:1] + x.shape[1:])
    return with_spec(x, spec_of(lead)[:1] + spec_of(x)[1:], lead)


def typed_like(x: Array, like: Any) -> Array:
    """Places `x` on the mesh as the abstract array `like` is, and has it vary as that does."""
    spec = like.sharding.spec if like.sharding else PartitionSpec()
    if any(spec.partitions) or any(spec_of(x)):
        x = jax.reshard(x, NamedSharding(like.sharding.mesh, spec))
    return vary_along(x, like.manual_axis_type.varying if like.manual_axis_type else frozenset())


def partitioning_mesh(*xs: Array) -> AbstractMesh | None:
    """The mesh over which XLA may split `xs`, outside any `shard_map`."""
    meshes = (jax.typeof(x).sharding.mesh for x in xs)
    return next((m for m in meshes if not m.empty and m.size > 1 and not m.manual_axes), None)


def replicate(x: Array) -> Array:
    """Makes `x` whole on the current mesh, even if it was made where an Explicit one was Auto."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.reshard(x, PartitionSpec())
    if (mesh := partitioning_mesh(x)) is not None and mesh.are_all_axes_auto:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))
    return unshard(x, *range(x.ndim))


def on_each_device(fun: Callable[..., T], *args: Array) -> T:
    """Calls `fun` on whole copies of `args`, so that XLA does not partition it."""
    if (mesh := partitioning_mesh(*args)) is None:
        return fun(*args)
    return older_jax.shard_map(fun, mesh, [PartitionSpec()] * len(args), PartitionSpec())(*args)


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


def _rows_sharding(table: Array, ids: Array) -> NamedSharding | None:
    """How `table[ids]` lies on an Explicit mesh: as `ids` does, and then as the rows do."""
    # Under `vmap`, the batch may be split though no axis that can be seen here is.
    explicit = [x for x in (ids, table) if jax.typeof(x).sharding.mesh.explicit_axes]
    if not explicit:
        return None
    taken = _split_over(spec_of(ids))
    row = [None if taken & _split_over(axes) else axes for axes in spec_of(table)[1:]]
    return NamedSharding(jax.typeof(explicit[0]).sharding.mesh, PartitionSpec(*spec_of(ids), *row))


def take_rows(table: Array, ids: Array, *, zeros: bool = False) -> Array:
    """`table[ids]`, on an Explicit mesh too. An id out of range reads any row, or else `zeros`."""
    options: Any = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
    options = options if zeros else {"mode": "clip"}
    return table.at[ids].get(**options, out_sharding=_rows_sharding(table, ids))
