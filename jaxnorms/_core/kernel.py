"""Defines a kernel: a primitive that picks its implementation when it is lowered.

Only then is it known whether the program is for the CPU, is split over devices, or is being
exported. Tracing therefore gives the same jaxpr everywhere.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorms._core.axes import BatchAxes, batch_in_place, is_static
from jaxnorms._core.meshes import spec_of, with_spec
from jaxnorms._core.origins import Origin, Program, is_borrowed
from jaxnorms._native import library

Form = Callable[..., Sequence[Array]]

_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu"}
_NO_MESH = jax.sharding.AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class Call:
    """All that the choice of a kernel's route may depend on.

    Attributes:
        operands: Their shapes and dtypes.
        origins: One for each operand.
        borrowed: For each operand, whether it is an argument of the program and is not donated.
        params: The parameters of `bind`.
        platform: "cpu", "gpu" or "other".
        local: Whether XLA will leave the call on one device, with shapes that are known.
        native: Whether the native library can be called.
        replicated: Whether several devices may compute the same result, and so need the same bits.
        devices: How many devices XLA may split the call over.
    """

    operands: Sequence[jax.core.ShapedArray]
    origins: Sequence[Origin]
    borrowed: Sequence[bool]
    params: Mapping[str, Any]
    platform: str
    local: bool
    native: bool
    replicated: bool
    devices: int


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


def needs_x64(x: Any) -> bool:
    return x.dtype.itemsize >= (16 if x.dtype.kind == "c" else 8)


def jvp_of_moving(fun: Form, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` along the tangents that are not symbolic zeros. XLA would multiply zeros out."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    at = lambda chosen: fun(*(chosen.get(i, x) for i, x in enumerate(primals)))
    return jax.jvp(at, [{i: primals[i] for i in moving}], [moving])


def route_of(kernel: "Kernel", call: Call) -> str:
    choose = kernel.cpu if call.platform == "cpu" else kernel.accelerator
    return choose(call, *call.operands, **call.params) if choose else "reference"


def batch_in_front(args: Sequence[Array], dims: BatchAxes) -> list[Array]:
    """Gives every argument a leading batch axis."""
    first = next(jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None)
    moved = [batching.bdim_at_front(x, d, first.shape[0]) for x, d in zip(args, dims, strict=True)]
    return [with_spec(x, spec_of(first)[:1] + spec_of(x)[1:], first) for x in moved]


class KernelPrimitive(Primitive):
    """Lets a reader of jaxprs get from an equation to its kernel."""

    kernel: "Kernel"


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A primitive with several results. Each function also gets the parameters of `bind`.

    Attributes:
        name: Shown in jaxprs, after `jaxnorms_`.
        reference: The kernel's meaning, in JAX. It is the route that any call can take.
        types: A cheaper function whose results have the same types. It is traced, never run.
        batch: Maps operands and their batch axes to results and theirs. By default, or if it gives
            None, that is `jax.vmap` of `reference`, which suits one that is made of other kernels.
        reduces: Whether its operands broadcast together, and every result reduces the parameter
            `axes`. A batch is then one more axis that is kept, and needs no `batch`.
        jvp: Maps operands, results and the operands' tangents to the results' tangents, or None
            for a result that has none. By default that is `jax.jvp` of `reference`.
        linear: Whether it can be transposed, being linear in the operands that JAX would ask for.
        transpose: In place of that, maps the results' cotangents and the operands to theirs.
        on_mesh: Maps the operands' types, in a program that XLA would partition, to a form that
            sees their shardings, or to None.
        mixes: Maps the operands' shapes to the sizes of the axes along which it combines elements.
            By default, `optim.lazy` finds those out by reading `reference`.
        cpu: Maps a `Call` on the CPU and its operands' types to the name of a route, as a pure
            function. By default that is "reference".
        accelerator: The same for a GPU or TPU.
        routes: Other ways to compute `reference`, by name.
        counting_devices: The routes that also take the `devices` of their `Call`.
    """

    name: str
    reference: Form
    types: Form | None = None
    batch: Callable[..., tuple[Sequence[Array], Sequence[int | None]] | None] | None = None
    jvp: Callable[..., Sequence[Array | None]] | None = None
    reduces: bool = False
    linear: bool = False
    transpose: Callable[..., Sequence[Array | None]] | None = None
    on_mesh: Callable[..., Form | None] | None = None
    mixes: Callable[..., Iterable[int]] | None = None
    cpu: Callable[..., str] | None = None
    accelerator: Callable[..., str] | None = None
    routes: dict[str, Form] = dataclasses.field(default_factory=dict)
    counting_devices: Sequence[str] = ()

    def route(self, name: str) -> Callable[[Form], Form]:
        """A decorator that adds a route."""
        return functools.partial(self.routes.setdefault, name)

    def made(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is a call of this kernel."""
        return eqn.primitive is self._primitive

    def bind(self, *operands: Array, **params: Any) -> list[Array]:
        return self._primitive.bind(*operands, **params)

    @functools.cached_property
    def _primitive(self) -> Primitive:
        primitive = KernelPrimitive(f"jaxnorms_{self.name}")
        primitive.kernel = self
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._result_types)
        # JAX's cache would give every call with these types the route of the first.
        mlir.register_lowering(primitive, self._lower, cacheable=False)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate
        if self.linear or self.transpose:
            ad.primitive_transposes[primitive] = self._transpose
        return primitive

    def _run(self, *operands: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _compiled(self, **params)(*operands)

    def _result_types(self, *operands: jax.core.ShapedArray, **params: Any) -> list[Any]:
        types = functools.partial(self.types or self.reference, **params)
        return jax.make_jaxpr(types)(*operands).out_avals

    def _lower(self, ctx: Any, *values: Any, **params: Any) -> Any:
        local = _is_local(ctx.module_context)
        partitioned = not (local or ctx.module_context.lowering_parameters.for_export)
        if partitioned and self.on_mesh and (placed := self.on_mesh(*ctx.avals_in, **params)):
            return mlir.lower_fun(placed)(ctx, *values)
        # The results' types are settled, so the forms can be written as if there were no mesh.
        operands = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        has_64_bits = any(map(needs_x64, (*ctx.avals_in, *ctx.avals_out)))

        spread = _may_be_replicated(ctx), 1 if local else _devices(ctx.module_context)

        def form(name: str) -> Form:
            platform = _PLATFORMS.get(name, "other")
            native = platform == "cpu" and local and library.loaded is not None
            origins = [Origin.UNKNOWN] * len(values)
            if platform == "cpu":
                origins = list(map(Program(ctx.module_context).origin, values))
            borrowed = [native and is_borrowed(value) for value in values]
            call = Call(operands, origins, borrowed, params, platform, local, native, *spread)
            route = route_of(self, call)
            chosen = self.reference if route == "reference" else self.routes[route]
            # A CPU route may sum in float64, whatever the program's own setting. On other platforms
            # that would make a float64 constant of every Python number in the route. And JAX cannot
            # lower a symbolic size to both int32 and int64 in one program.
            if has_64_bits or (platform == "cpu" and is_static(*operands)):
                chosen = jax.enable_x64(True)(chosen)
            extra = {"devices": call.devices} if route in self.counting_devices else {}
            return lambda *arrays: list(chosen(*arrays, **params, **extra))

        # One rule serves all platforms, because JAX cannot export a rule that is both specific to
        # a platform and not cacheable.
        *others, last = ctx.platforms or ctx.module_context.platforms
        fun = form(last)
        if others:
            forms = {name: form(name) for name in others}
            fun = functools.partial(lax.platform_dependent, **forms, default=fun)
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return mlir.lower_fun(fun)(ctx.replace(avals_in=operands), *values)

    def _batch(self, _: object, args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = self.bind(*args, **params)
            return results, [None] * len(results)
        if self.reduces:
            args, params["axes"], dim = batch_in_place(args, dims, params["axes"])
            results = self.bind(*args, **params)
            return results, [dim] * len(results)
        if self.batch and (folded := self.batch(args, dims, **params)):
            return folded
        results = jax.vmap(lambda *xs: list(self.reference(*xs, **params)), tuple(dims))(*args)
        return results, [0] * len(results)

    def _differentiate(
        self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
    ) -> Any:
        if self.jvp:
            results = self.bind(*primals, **params)
            out = self.jvp(primals, results, list(map(ad.instantiate_zeros, tangents)), **params)
        else:
            reference = functools.partial(self.reference, **params)
            results, out = jvp_of_moving(reference, primals, tangents)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval())
            if tangent is None or tangent.dtype == jax.dtypes.float0
            else tangent
            for result, tangent in zip(results, out, strict=True)
        ]

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        cotangents = [ad.instantiate_zeros(c) for c in cotangents]
        if self.transpose:
            return list(self.transpose(cotangents, *operands, **params))
        # A linear function's transpose is its pullback, at any point.
        zeros = {
            i: ad.zeros_like_aval(x.aval)
            for i, x in enumerate(operands)
            if ad.is_undefined_primal(x)
        }

        def apply(chosen: dict[int, Array]) -> list[Array]:
            return self.bind(*(chosen.get(i, x) for i, x in enumerate(operands)), **params)

        (found,) = jax.vjp(apply, zeros)[1](cotangents)
        return [found.get(i) for i in range(len(operands))]


@functools.cache
def _compiled(kernel: Kernel, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(kernel.bind, **params))
