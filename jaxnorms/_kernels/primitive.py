"""Defines a kernel: a primitive that picks its implementation when it is lowered.

Only then is it known whether the program is for the CPU, is split over devices, or is being
exported. Tracing therefore gives the same jaxpr everywhere.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorms._kernels import cpu
from jaxnorms._kernels.meshes import spec_of, with_spec

Form = Callable[..., Sequence[Array]]
BatchAxes = Sequence[int | None]

NATIVE_DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_NO_MESH = jax.sharding.AbstractMesh((), ())

# Caches a trace, and leaves no call in the jaxpr to hide what produced a kernel's operands.
inline_jit = functools.partial(
    jax.jit, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
)


@dataclasses.dataclass(frozen=True)
class Site:
    """What is known about a kernel's call when it is lowered."""

    operands: Sequence[jax.core.ShapedArray]
    values: Sequence[Any]  # the operands in the program under construction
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


def define_kernel(
    name: str,
    *,
    types: Form,
    choose: Callable[..., Form],
    batch: Callable[..., tuple[Sequence[Array], Sequence[int | None]]],
    jvp: Callable[..., Sequence[Array | None]],
    reads_program: bool = False,
) -> Primitive:
    """Returns a primitive with several results. Each function also gets its parameters.

    Args:
        name: Shown in jaxprs, after `jaxnorms_`.
        types: A cheap function whose results have the kernel's types. It is traced, never run.
        choose: Maps a `Site` to the function to lower.
        batch: Maps operands and their batch axes to results and theirs.
        jvp: Maps operands, results and the operands' tangents to the results' tangents, in plain
            JAX. A result that has no tangent gets None.
        reads_program: Whether `choose` looks at `Site.values`, so that it cannot be cached.
    """
    primitive = Primitive(f"jaxnorms_{name}")
    primitive.multiple_results = True

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Sequence[Array]]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def _(*args: Array, **params: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    @primitive.def_abstract_eval
    def _(*avals: jax.core.ShapedArray, **params: Any) -> list[jax.core.AbstractValue]:
        return jax.make_jaxpr(functools.partial(types, **params))(*avals).out_avals

    def lower(ctx: Any, *values: Any, **params: Any) -> Any:
        # The results' types are settled, so the forms can be written as if there were no mesh.
        operands = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        local = _is_local(ctx.module_context)

        def form(on_cpu: bool) -> Form:
            native = on_cpu and local and cpu.library is not None
            site = Site(operands, values, on_cpu, local, native)
            return functools.partial(choose(site, **params), **params)

        # One rule serves all platforms, because JAX cannot export a rule that is both specific to
        # a platform and not cacheable.
        on_cpu = {platform == "cpu" for platform in ctx.platforms or ctx.module_context.platforms}
        if len(on_cpu) == 1:
            fun = form(*on_cpu)
        else:
            fun = functools.partial(lax.platform_dependent, cpu=form(True), default=form(False))
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return mlir.lower_fun(fun)(ctx.replace(avals_in=operands), *values)

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        out = jvp(primals, results, [ad.instantiate_zeros(t) for t in tangents], **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, out, strict=True)
        ]

    mlir.register_lowering(primitive, lower, cacheable=not reads_program)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = differentiate
    return primitive


def define_shortcut(
    name: str, composed: Form, choose: Callable[..., Form], types: Form | None = None
) -> Primitive:
    """Returns a kernel that means `composed`, a function of other kernels, and may beat it."""

    def batch(args: Sequence[Array], dims: BatchAxes, **params: Any) -> Any:
        results = jax.vmap(functools.partial(composed, **params), tuple(dims))(*args)
        return results, [0] * len(results)

    def jvp(operands: Sequence[Array], _: object, tangents: Sequence[Array], **params: Any) -> Any:
        return jax.jvp(functools.partial(composed, **params), tuple(operands), tuple(tangents))[1]

    return define_kernel(name, types=types or composed, choose=choose, batch=batch, jvp=jvp)
