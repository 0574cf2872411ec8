"""Defines a kernel: a primitive that picks its implementation when it is lowered.

Only then is it known whether the program is for the CPU, is split over devices, or is being
exported. Tracing therefore gives the same jaxpr everywhere.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorms._common.meshes import spec_of, with_spec
from jaxnorms._kernels import cpu

Form = Callable[..., Sequence[Array]]
BatchAxes = Sequence[int | None]

NATIVE_DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_NO_MESH = jax.sharding.AbstractMesh((), ())
_notes: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()

# Caches a trace, and leaves no call in the jaxpr to hide what produced a kernel's operands.
inline_jit = functools.partial(
    jax.jit, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
)


@dataclasses.dataclass(frozen=True)
class Site:
    """What is known about a kernel's call when it is lowered."""

    operands: Sequence[jax.core.ShapedArray]
    values: Sequence[Any]  # the operands in the program under construction
    notes: set[str]  # what earlier calls in that program have left for later ones
    cpu: bool
    local: bool  # XLA will not partition this call, and its shapes are known
    native: bool  # the native library can be called


def native_dtypes(operands: Sequence[jax.core.ShapedArray]) -> bool:
    return all(operand.dtype in NATIVE_DTYPES for operand in operands)


def _is_local(module: mlir.ModuleContext) -> bool:
    if module.lowering_parameters.for_export:
        return False
    context = module.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices == 1
    return all(
        size == 1 or name in context.manual_axes for name, size in context.mesh.shape.items()
    )


def batch_in_front(args: Sequence[Array], dims: BatchAxes) -> list[Array]:
    """Gives every argument a leading batch axis."""
    first = next(jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None)
    moved = [batching.bdim_at_front(x, d, first.shape[0]) for x, d in zip(args, dims, strict=True)]
    return [with_spec(x, spec_of(first)[:1] + spec_of(x)[1:], first) for x in moved]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A primitive with several results. Each function also gets the parameters of `bind`.

    Attributes:
        name: Shown in jaxprs, after `jaxnorms_`.
        types: A cheap function whose results have the kernel's types. It is traced, never run.
        choose: Maps a `Site` to the function to lower.
        batch: Maps operands and their batch axes to results and theirs.
        jvp: Maps operands, results and the operands' tangents to the results' tangents, in plain
            JAX. A result that has no tangent gets None.
        reads_program: Whether `choose` looks at `Site.values` or `Site.notes`, so that it
            cannot be cached.
    """

    name: str
    types: Form
    choose: Callable[..., Form]
    batch: Callable[..., tuple[Sequence[Array], Sequence[int | None]]]
    jvp: Callable[..., Sequence[Array | None]]
    reads_program: bool = False

    def bind(self, *operands: Array, **params: Any) -> list[Array]:
        return self._primitive.bind(*operands, **params)

    @functools.cached_property
    def _primitive(self) -> Primitive:
        primitive = Primitive(f"jaxnorms_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._result_types)
        mlir.register_lowering(primitive, self._lower, cacheable=not self.reads_program)
        batching.primitive_batchers[primitive] = self.batch
        ad.primitive_jvps[primitive] = self._differentiate
        return primitive

    def _run(self, *operands: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _compiled(self, **params)(*operands)

    def _result_types(self, *operands: jax.core.ShapedArray, **params: Any) -> list[Any]:
        return jax.make_jaxpr(functools.partial(self.types, **params))(*operands).out_avals

    def _lower(self, ctx: Any, *values: Any, **params: Any) -> Any:
        # The results' types are settled, so the forms can be written as if there were no mesh.
        operands = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        local = _is_local(ctx.module_context)
        notes = _notes.setdefault(ctx.module_context.module, set())

        def form(on_cpu: bool) -> Form:
            native = on_cpu and local and cpu.library is not None
            site = Site(operands, values, notes, on_cpu, local, native)
            return functools.partial(self.choose(site, **params), **params)

        # One rule serves all platforms, because JAX cannot export a rule that is both specific to
        # a platform and not cacheable.
        on_cpu = {platform == "cpu" for platform in ctx.platforms or ctx.module_context.platforms}
        if len(on_cpu) == 1:
            fun = form(*on_cpu)
        else:
            fun = functools.partial(lax.platform_dependent, cpu=form(True), default=form(False))
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return mlir.lower_fun(fun)(ctx.replace(avals_in=operands), *values)

    def _differentiate(
        self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
    ) -> Any:
        results = self.bind(*primals, **params)
        out = self.jvp(primals, results, [ad.instantiate_zeros(t) for t in tangents], **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, out, strict=True)
        ]


@functools.cache
def _compiled(kernel: Kernel, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(kernel.bind, **params))


def define_shortcut(
    name: str,
    composed: Form,
    choose: Callable[..., Form],
    types: Form | None = None,
    reads_program: bool = False,
) -> Kernel:
    """Returns a kernel that means `composed`, a function of other kernels, and may beat it."""

    def batch(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
        results = jax.vmap(functools.partial(composed, **params), tuple(dims))(*args)
        return results, [0] * len(results)

    def jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
        return jax.jvp(functools.partial(composed, **params), tuple(operands), tuple(tangents))[1]

    return Kernel(name, types or composed, choose, batch, jvp, reads_program)
