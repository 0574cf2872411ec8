"""Runs a kernel on each device of a mesh. XLA's partitioner cannot look inside our own calls.

A kernel gives its arrays' axes labels, as in an einsum. If the mesh splits only labels that the
kernel keeps apart, each device calls it on its own shards. Otherwise XLA partitions its plain form.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxnorms._core import meshes
from jaxnorms._core.axes import Axes
from jaxnorms._core.meshes import Names

# One for each axis of an array, or None where it is broadcast.
Labels = Sequence[Hashable | None]
# The mesh axes that split each label.
Splits = Mapping[Hashable, Names]
# The mesh axes that split no label are under this one. Devices along those repeat the same work.
REPLICAS = object()
OfLeaves = Callable[..., list[Array]]


def _as_it_is(splits: Splits, kernel: OfLeaves, *shards: Array) -> list[Array]:
    return kernel(*shards)


class Layout(NamedTuple):
    """How a kernel's work can be split.

    Attributes:
        labels: Those of the operands' leaves, and then those of the results'.
        whole: The labels that a device needs all of.
        on_shards: Maps the `Splits`, the kernel and a device's operands to that device's results.
            A kernel that sums over a label which may be split has its collectives here.
        saves_traffic: Whether XLA would move more data, so that this pays even for a route in XLA.
        is_tree: Whether one mesh axis may split several labels, if no array has two of them.
    """

    labels: Sequence[Labels]
    whole: Collection[Hashable] = ()
    on_shards: OfLeaves = _as_it_is
    saves_traffic: bool = False
    is_tree: bool = False


def by_axis(arrays: Sequence[Any], axes: Axes = ()) -> Layout:
    """For arrays that broadcast together, or that lack `axes`. Each axis is its own label."""
    rank = max(x.ndim for x in arrays)
    kept = [axis for axis in range(rank) if axis not in axes]

    def labels(x: Any) -> Labels:
        pairs = zip(range(rank) if x.ndim == rank else kept, x.shape, strict=False)
        return [None if size == 1 else axis for axis, size in pairs]

    return Layout(list(map(labels, arrays)), axes)


def keeping_slices_whole(arrays: Sequence[Any], *, axes: Axes | None, **_: Any) -> Layout | None:
    """The layout of a kernel that works along `axes`, or with None on all of its operands."""
    return None if axes is None else by_axis(arrays, axes)


def summing_along(arrays: Sequence[Any], *, axes: Axes, **_: Any) -> Layout:
    """The layout of a kernel whose results are sums over `axes`, and have one type."""

    def on_shards(splits: Splits, kernel: OfLeaves, *shards: Array) -> list[Array]:
        return lax.psum(kernel(*shards), names_along(splits, axes))

    # Over several axes, XLA would add up the devices' sums after the first of them.
    return Layout(by_axis(arrays, axes).labels, on_shards=on_shards, saves_traffic=len(axes) > 1)


def names_along(splits: Splits, labels: Collection[Hashable]) -> Names:
    return tuple(name for label, names in splits.items() if label in labels for name in names)


def _choose_splits(
    layout: Layout, mesh: Any, arrays: Sequence[Any], specs: Sequence[Any]
) -> Splits | None:
    """Follows the largest arrays, and moves smaller ones. It gives None if a largest must move."""
    splits: dict[Hashable, Names] = {}
    largest = max(x.size for x in arrays)
    for i in sorted(range(len(arrays)), key=lambda i: -arrays[i].size):
        if specs[i] is None:
            return None
        for label, names, size in zip(layout.labels[i], specs[i], arrays[i].shape, strict=True):
            parts = math.prod(mesh.shape[name] for name in names)
            if parts == 1 or splits.get(label) == names:
                continue
            together = (own for own in layout.labels if label in own or not layout.is_tree)
            taken = names_along(splits, {other for own in together for other in own})
            is_free = label not in splits and {*names}.isdisjoint(taken)
            if is_free and label not in (None, *layout.whole) and size % parts == 0:
                splits[label] = names
            elif arrays[i].size == largest:
                return None
    used = names_along(splits, splits)
    idle = tuple(name for name, size in mesh.shape.items() if size > 1 and name not in used)
    return splits | {REPLICAS: idle}


def _specs(layout: Layout, splits: Splits) -> list[PartitionSpec]:
    return [PartitionSpec(*map(splits.get, labels)) for labels in layout.labels]


def on_explicit_mesh(
    kernel: OfLeaves, layout: Layout, operands: Sequence[Any], results: Sequence[Any]
) -> OfLeaves | None:
    """A `shard_map` that follows the operands' types, or None to leave the call to XLA."""
    arrays = [*operands, *results]
    mesh = max((x.sharding.mesh for x in arrays), key=lambda mesh: mesh.size)
    specs = [[tuple(jax.tree.leaves(part)) for part in x.sharding.spec.partitions] for x in arrays]
    if (splits := _choose_splits(layout, mesh, arrays, specs)) is None:
        return None
    chosen, count = _specs(layout, splits), len(operands)
    places: Any = {"in_specs": tuple(chosen[:count]), "out_specs": chosen[count:]}
    local = functools.partial(layout.on_shards, splits, kernel)
    mapped = jax.shard_map(local, mesh=mesh, check_vma=False, **places)
    place = lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec))

    def form(*xs: Array) -> list[Array]:
        found = mapped(*map(place, xs, chosen))
        return [place(x, like.sharding.spec) for x, like in zip(found, results, strict=True)]

    return form


def on_auto_mesh(
    kernel: OfLeaves,
    in_xla: OfLeaves,
    mesh: AbstractMesh,
    layout: Layout,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> OfLeaves:
    """On an Auto mesh only the partitioner knows what is split, and it cannot decline a call.

    So the program holds both forms, and the partitioner's callback gives the flag that chooses. By
    then that is a constant, and XLA drops the other form. Until then, the plain form carries the
    shardings from the operands to the results as it would without us.
    """
    arrays, count = [*operands, *results], len(operands)

    def declined(*_: Array) -> list[Array]:
        return [*(jnp.zeros(x.shape, x.dtype) for x in results), jnp.array(False)]

    def partition(mesh: Any, given: Any, wanted: Any) -> Any:
        specs = [_spec_of(x.sharding, x.ndim, mesh) for x in (*given, *wanted[:-1])]
        splits, whole = _choose_splits(layout, mesh, arrays, specs), NamedSharding(mesh, jax.P())
        if splits is None:
            return mesh, declined, [whole] * len(wanted), tuple(x.sharding for x in given)
        chosen = [NamedSharding(mesh, spec) for spec in _specs(layout, splits)]

        def taken(*shards: Array) -> list[Array]:
            # The caller's Explicit mesh would put annotations in the sums, on which XLA aborts.
            with jax.sharding.use_abstract_mesh(meshes.NO_MESH):
                return [*layout.on_shards(splits, kernel, *shards), jnp.array(True)]

        return mesh, taken, [*chosen[count:], whole], tuple(chosen[:count])

    # Each axis is a factor of its own, so that this call passes on no sharding.
    factors: Any = [tuple(f"a{i}_{axis}" for axis in range(x.ndim)) for i, x in enumerate(arrays)]
    factors.append(())  # The flag is a scalar.
    rule = SdyShardingRule(tuple(factors[:count]), tuple(factors[count:]))
    call = custom_partitioning(declined)
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)

    def form(*xs: Array) -> list[Array]:
        *found, was_taken = call(*xs)
        plain = [_unsplit_where_broadcast(x, mesh) for x in in_xla(*xs)]
        return [lax.select(was_taken, *pair) for pair in zip(found, plain, strict=True)]

    return form


def _unsplit_where_broadcast(x: Array, mesh: AbstractMesh) -> Array:
    """XLA leaves a slice of size 1 split, and would then work on what follows on one device."""
    if 1 not in x.shape:
        return x
    spec = (None if size == 1 else PartitionSpec.UNCONSTRAINED for size in x.shape)
    all_auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    return lax.with_sharding_constraint(x, NamedSharding(all_auto, PartitionSpec(*spec)))


def _spec_of(sharding: Any, rank: int, mesh: Any) -> list[Names] | None:
    """The mesh axes that split each axis. XLA may also split by part of one, which gives None."""
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    steps = []
    for place, name in enumerate(mesh.axis_names):
        if mesh.shape[name] > 1:
            neighbour = mesh.devices[tuple(np.eye(mesh.devices.ndim, dtype=int)[place])]
            steps += [(x.start, i, name) for i, x in enumerate(slices[neighbour]) if x.start]
    steps.sort(key=lambda step: -step[0])
    spec = [tuple(name for _, at, name in steps if at == axis) for axis in range(rank)]
    if len({name for *_, name in steps}) < len(steps):
        return None
    return spec if NamedSharding(mesh, jax.P(*spec)).is_equivalent_to(sharding, rank) else None


def with_mesh(module: Any, operands: Sequence[Any]) -> Any:
    """A module's context with the mesh and devices that JAX needs to lower a callback.

    JAX gives those to its own primitives alone, and then refuses to export for an abstract mesh.
    The callback only numbers the devices, so any will do. Kernels inside this one inherit them.
    """
    context = module.axis_context
    mesh = max((x.sharding.mesh for x in operands), key=lambda mesh: mesh.size)
    if not (isinstance(context, mlir.ShardingContext) and mesh.size == context.num_devices):
        return module
    devices = tuple(module.backend.devices()[: mesh.size] if module.backend else ())
    if len(devices) < mesh.size:
        return module
    return module.replace(
        axis_context=dataclasses.replace(context, device_assignment=devices, abstract_mesh=mesh)
    )


def can_call_back(context: Any) -> bool:
    """Whether `on_auto_mesh` can serve the program that has this axis context.

    JAX writes a callback's address into the program, so a persistent cache would never find it.
    """
    options = jax.config.values
    is_cached = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    spoils_cache = is_cached and not options["jax_remove_custom_partitioning_ptr_from_cache_key"]
    has_devices = context.abstract_mesh is not None and context.device_assignment is not None
    return has_devices and options.get("jax_use_shardy_partitioner", True) and not spoils_cache
