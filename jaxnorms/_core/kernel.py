"""Defines a kernel: a primitive that picks its implementation when it is lowered.

Only then is it known whether the program is for the CPU, is split over devices, or is being
exported. Tracing therefore gives the same jaxpr everywhere.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxnorms._core import meshes, partitioning
from jaxnorms._core.axes import is_static
from jaxnorms._core.derivatives import jvp_at_finite, jvp_of_moving, transposed
from jaxnorms._core.origins import Origin, is_borrowed, order_of, origin_of
from jaxnorms._core.routes import Backend, Call, Form, Route
from jaxnorms._core.vmaps import BatchAxes
from jaxnorms._native import library
from jaxnorms._triton import support

P = ParamSpec("P")
Result = TypeVar("Result")

_OUR_CODE = Backend.NATIVE, Backend.TRITON


def _is_local(module: mlir.ModuleContext) -> bool:
    if module.lowering_parameters.for_export:
        return False
    context = module.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices == 1
    return all(
        size == 1 or name in context.manual_axes for name, size in context.mesh.shape.items()
    )


def _devices(module: mlir.ModuleContext) -> int:
    context = module.axis_context
    return context.num_devices if isinstance(context, mlir.ShardingContext) else context.mesh.size


def _may_be_replicated(ctx: Any) -> bool:
    if not _is_local(ctx.module_context):
        return True
    context = ctx.module_context.axis_context
    sizes = {} if isinstance(context, mlir.ShardingContext) else context.mesh.shape
    varying = {name for x in ctx.avals_in for name in x.manual_axis_type.varying}
    return any(size > 1 and name not in varying for name, size in sizes.items())


def needs_x64(ctx: Any) -> bool:
    """Whether an equation has 64-bit arrays. Its caller may have had those on for it alone."""
    arrays = (*ctx.avals_in, *ctx.avals_out)
    return any(x.dtype.itemsize >= (16 if x.dtype.kind == "c" else 8) for x in arrays)


def _has_auto_axes(ctx: Any) -> bool:
    """Whether the types leave any of the operands' shardings to XLA."""
    return not any(x.sharding.mesh.are_all_axes_explicit for x in (*ctx.avals_in, *ctx.avals_out))


def _unplaced(types: Sequence[Any]) -> list[jax.core.ShapedArray]:
    """The results' types are settled, so the routes can be written as if there were no mesh."""
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in types]


def _on_leaves(fun: Form, /, *first: Any, tree: Any, **params: Any) -> Form:
    return lambda *leaves: fun(*first, *tree.unflatten(leaves), **params)


def backends_of(platform: str, module: mlir.ModuleContext, local: bool) -> frozenset[Backend]:
    """XLA cannot partition or export a call of our own code, so that needs a `local` call."""
    usable = {
        Backend.XLA: True,
        Backend.CPU: platform == "cpu",
        Backend.NATIVE: platform == "cpu" and local and library.loaded is not None,
        Backend.TRITON: platform == "cuda" and local and not support.obstacle(module.backend),
    }
    return frozenset(itertools.compress(usable, usable.values()))


def route_of(kernel: "Kernel", call: Call) -> Route:
    """The first route that can take the call and should, or else the reference."""
    chosen = (x for x in kernel.routes if x.can_take(call) and call.meets(x.should))
    return next(chosen, Route("reference", kernel.reference))


class KernelPrimitive(Primitive):
    """Lets a reader of jaxprs get from an equation to its kernel."""

    kernel: "Kernel"


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Generic[P, Result]):
    """A primitive that is called as its `reference` is: with trees of arrays, then static keywords.

    Each function below also gets those keywords. `batch`, `transpose`, `layout`, `on_mesh` and
    `mixes` see only the trees' leaves.

    Attributes:
        name: Shown in jaxprs, after `jaxnorms_`.
        reference: The kernel's meaning, in JAX. It runs where no route is chosen.
        types: A cheaper function whose results have the same types. It is traced, never run.
        batch: Maps a `Bind`, the operands and their batch axes to the results and theirs, or to one
            axis for all. It also gets JAX's record of the `vmap`. By default, or if it gives None,
            that is `jax.vmap` of `reference`, which suits one that is made of other kernels. With
            no batched operand, it runs only for a `vmap` that a keyword `names` lists.
        jvp: Maps operands, results and the operands' tangents to a list of the results' tangents,
            with None for a result that has none. By default that is `jax.jvp` of `reference`.
        is_saved: Whether its results are numbers for each slice that a forward rule saves. Only a
            second derivative goes through those. It is taken where the operands are finite, since
            the others may be masked.
        linear: Whether it can be transposed, being linear in the operands that JAX would ask for.
        transpose: In place of that, maps the results' cotangents and the operands to theirs.
        layout: Maps the types of the operands and results to a `Layout`, by which our own code runs
            on each device of a mesh, or to None.
        on_mesh: For a kernel that moves data its own way. It maps the operands' types, in a
            program that XLA would partition, to a form that sees their shardings, or to None.
        mixes: Maps the operands' shapes to the sizes of the axes along which it combines elements.
            By default, `optim.lazy` finds those out by reading `reference`.
        routes: Faster ways to compute what `reference` means, in their order of preference.
        one_result_for_each: The name of a keyword that is a tuple with an item for each result.
            The items of results that a program does not use are dropped.
    """

    name: str
    reference: Callable[P, Result]
    types: Form | None = None
    batch: Form | None = None
    jvp: Form | None = None
    is_saved: bool = False
    linear: bool = False
    transpose: Form | None = None
    layout: Callable[..., partitioning.Layout | None] | None = None
    on_mesh: Callable[..., Form | None] | None = None
    mixes: Callable[..., Iterable[int]] | None = None
    routes: Sequence[Route] = ()
    one_result_for_each: str = ""

    def __call__(self, *operands: P.args, **params: P.kwargs) -> Result:
        leaves, tree = jax.tree.flatten(operands)
        results = self._primitive.bind(*leaves, tree=tree, **params) if leaves else []
        return _trace(self, map(jax.typeof, leaves), tree=tree, **params).out_tree.unflatten(
            results
        )

    def made(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is a call of this kernel."""
        return eqn.primitive is self._primitive

    def meaning(self, *leaves: Array, **params: Any) -> list[Array]:
        """`reference`, from an equation's operands and parameters to its results."""
        return jax.tree.leaves(_on_leaves(self.reference, **params)(*leaves))

    @functools.cached_property
    def _primitive(self) -> Primitive:
        primitive = KernelPrimitive(f"jaxnorms_{self.name}")
        primitive.kernel = self
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(
            lambda *xs, **params: _trace(self, xs, **params).jaxpr.out_avals
        )
        # JAX's cache would give every call with these types the route of the first.
        mlir.register_lowering(primitive, self._lower, cacheable=False)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate
        if self.linear or self.transpose:
            ad.primitive_transposes[primitive] = self._transpose
        if self.one_result_for_each:
            partial_eval.dce_rules[primitive] = self._drop_unused
        return primitive

    def _drop_unused(self, used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn, keyword = others[-1], self.one_result_for_each  # What comes between varies with JAX.
        results, items = (itertools.compress(v, used) for v in (eqn.outvars, eqn.params[keyword]))
        smaller = eqn.replace(outvars=list(results), params=eqn.params | {keyword: tuple(items)})
        return [any(used)] * len(eqn.invars), smaller if any(used) else None

    def _run(self, *leaves: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return jitted(self._primitive.bind, **params)(*leaves)

    def _result_types(self, *leaves: Array, **params: Any) -> Any:
        return _on_leaves(self.types or self.reference, **params)(*leaves)

    def _lower(self, ctx: Any, *values: Any, **params: Any) -> Any:
        module = ctx.module_context
        local = _is_local(module)
        partitioned = not (local or module.lowering_parameters.for_export)
        if partitioned:
            module = partitioning.with_mesh(module, ctx.avals_in)
            ctx = ctx.replace(module_context=module)
        if partitioned and self.on_mesh and (placed := self.on_mesh(*ctx.avals_in, **params)):
            return mlir.lower_fun(lambda *xs: jax.tree.leaves(placed(*xs)))(ctx, *values)
        # One rule serves all platforms, because JAX cannot export a rule that is both specific to
        # a platform and not cacheable.
        *others, last = ctx.platforms or module.platforms
        form = lambda name: self._form(ctx, self._call(ctx, values, params, name, local))
        fun = form(last)
        if others:
            forms = {name: form(name) for name in others}
            fun = functools.partial(lax.platform_dependent, **forms, default=fun)
        elif partitioned and (layout := self._layout(ctx, values, params, last)):
            kernel = functools.partial(self._primitive.bind, **params)
            arguments = layout, ctx.avals_in, ctx.avals_out
            if not _has_auto_axes(ctx):
                if mapped := partitioning.on_explicit_mesh(kernel, *arguments):
                    return mlir.lower_fun(mapped)(ctx, *values)
            elif partitioning.can_call_back(module.axis_context):
                mesh = module.axis_context.abstract_mesh
                fun = partitioning.on_auto_mesh(kernel, fun, mesh, *arguments)
        with jax.sharding.use_abstract_mesh(meshes.NO_MESH):
            return mlir.lower_fun(fun)(ctx.replace(avals_in=_unplaced(ctx.avals_in)), *values)

    def _call(self, ctx: Any, values: Any, params: Any, platform: str, local: bool) -> Call:
        module = ctx.module_context
        backends, origins = backends_of(platform, module, local), [Origin.UNKNOWN] * len(values)
        if self.routes and backends != {Backend.XLA}:
            origins = [origin_of(value, module.symbol_table) for value in values]
        native = Backend.NATIVE in backends
        return Call(
            operands=_unplaced(ctx.avals_in),
            origins=origins,
            orders=[order_of(value, module.symbol_table) if native else None for value in values],
            borrowed=[native and is_borrowed(value) for value in values],
            params=params,
            platform=platform,
            backends=backends,
            local=local,
            replicated=_may_be_replicated(ctx),
            devices=1 if local else _devices(module),
        )

    def _form(self, ctx: Any, call: Call) -> Form:
        """The route that `call` takes, as a function from leaves to leaves."""
        route = route_of(self, call)
        chosen = route.form
        # A CPU route may sum in float64, whatever the program's own setting. On other platforms
        # that would make a float64 constant of every Python number in the route. And JAX cannot
        # lower a symbolic size to both int32 and int64 in one program.
        if needs_x64(ctx) or (call.on_cpu and is_static(*call.operands)):
            chosen = jax.enable_x64(True)(chosen)
        extra = {name: getattr(call, name) for name in route.takes}
        return lambda *xs: jax.tree.leaves(_on_leaves(chosen, **call.params, **extra)(*xs))

    def _layout(self, ctx: Any, values: Any, params: Any, platform: str) -> Any:
        """The kernel's layout, if the call is worth taking from XLA's partitioner."""
        is_whole_mesh = isinstance(ctx.module_context.axis_context, mlir.ShardingContext)
        if not (self.layout and is_whole_mesh and all(x.size for x in ctx.avals_in)):
            return None
        layout = self.layout([*ctx.avals_in, *ctx.avals_out], **params)
        route = route_of(self, self._call(ctx, values, params, platform, local=True))
        if not (layout and (layout.saves_traffic or route.backend in _OUR_CODE)):
            return None
        return layout._replace(on_shards=jax.enable_x64(needs_x64(ctx))(layout.on_shards))

    def _batch(self, vmap: Any, args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
        bind = functools.partial(self._primitive.bind, **params)
        folded: Any = None
        if all(dim is None for dim in dims) and vmap.name not in params.get("names", ()):
            folded = bind(*args), None
        elif self.batch:
            folded = self.batch(bind, args, dims, vmap=vmap, **params)
        if folded is None:
            meaning = functools.partial(self.meaning, **params)
            folded = jax.vmap(meaning, tuple(dims), axis_name=vmap.name)(*args), 0
        results, at = folded
        return results, at if isinstance(at, Sequence) else [at] * len(results)

    def _differentiate(self, primals: Any, tangents: Any, *, tree: Any, **params: Any) -> Any:
        meaning = functools.partial(self.meaning, tree=tree, **params)
        if self.jvp:
            operands, moved = (
                tree.unflatten(x) for x in (primals, map(ad.instantiate_zeros, tangents))
            )
            found = self(*operands, **params)
            results, out = jax.tree.leaves(found), self.jvp(operands, found, moved, **params)
        elif self.is_saved:
            # A route may pick another pivot or unit, so the tangents fit only their own results.
            own, out = jvp_at_finite(meaning, primals, tangents)
            true = self._primitive.bind(*lax.stop_gradient(primals), tree=tree, **params)
            finite = functools.reduce(operator.and_, map(lax.is_finite, map(abs, true)))
            results = [jnp.where(finite, *pair) for pair in zip(own, true, strict=True)]
        else:
            results, out = jvp_of_moving(meaning, primals, tangents)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval())
            if tangent is None or tangent.dtype == jax.dtypes.float0
            else tangent
            for result, tangent in zip(results, out, strict=True)
        ]

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        if self.transpose:
            return self.transpose([*map(ad.instantiate_zeros, cotangents)], *operands, **params)
        return transposed(functools.partial(self._primitive.bind, **params), cotangents, operands)


@functools.lru_cache(4096)
def jitted(fun: Form, /, **params: Any) -> Any:
    """Equal keywords give the same function, and so share its traces."""
    return jax.jit(functools.partial(fun, **params))


def _trace(kernel: Kernel, types: Iterable[Any], **params: Any) -> Any:
    """Has the results' types and structure. `jit` caches it, so each call is traced only once."""
    return jitted(kernel._result_types, **params).trace(*types)
