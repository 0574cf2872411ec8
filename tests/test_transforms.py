"""Every op under every transform, against JAX's autodiff of its plain formula."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, make_mesh
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ops_table import OPS, N, scalar

import jaxnorms

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
forward_ops = pytest.mark.parametrize(
    "op", [op for op in OPS if op.forward], ids=lambda op: op.name
)

# Both sides are float32, and second derivatives subtract terms of like size.
TOL = 2e-5


def grads(fun):
    return lambda *args: jax.grad(scalar(fun), range(len(args)))(*args)


def both(fun):
    return lambda *args: (fun(*args), grads(fun)(*args))


def compare(transform, op, *args):
    assert_close(jax.jit(transform(op))(*args), jax.jit(transform(op.plain))(*args), TOL)


@functools.cache
def expected(op):
    return jax.jit(both(op.plain))(*op.args())


@every_op
def test_eager(op):
    assert_close(both(op)(*op.args()), expected(op), TOL)


@every_op
def test_is_a_custom_vjp(op):
    assert "custom_vjp" in str(jax.make_jaxpr(op)(*op.args()))


@every_op
def test_backend_in_the_lowered_program(op, backend):
    # Nothing is reduced here, or it is done by a matrix product.
    unaided = op.name in ("pairwise_matmul", "clip_gradient")
    native = backend == "native" and jax.default_backend() == "cpu" and not unaided
    assert ("custom_call @jaxnorms_" in jax.jit(op).lower(*op.args()).as_text()) == native


@every_op
def test_higher_order(op):
    def derivatives(fun):
        def run(*args):
            argnums = tuple(range(len(args)))
            return (
                jax.jacrev(fun, argnums)(*args),
                jax.hessian(scalar(fun), argnums)(*args),
                grads(grads(fun))(*args),
                jax.jvp(grads(fun), args, op.args(seed=1))[1],
            )

        return run

    compare(derivatives, op, *op.args())


@forward_ops
def test_forward_mode(op):
    def derivatives(fun):
        def run(*args):
            tangents = op.args(seed=1)
            return (
                jax.jvp(fun, args, tangents),
                jax.jacfwd(fun, range(len(args)))(*args),
                jax.linearize(fun, *args)[1](*tangents),
                jax.jacfwd(jax.jacfwd(scalar(fun)))(*args),
                grads(fun)(*args),
            )

        return jax.jit(run)(*op.args())

    assert_close(
        derivatives(functools.partial(op.call, jaxnorms.forward)), derivatives(op.plain), TOL
    )


@forward_ops
def test_forward_mode_agrees_at_zero(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    forward = jax.jit(jax.jacfwd(functools.partial(op.call, jaxnorms.forward)))(*zeros)
    assert np.isfinite(forward).all()
    assert_close(forward, jax.jit(jax.jacrev(op))(*zeros))


@every_op
def test_vmap_over_any_axis_of_any_arguments(op):
    batched, single = op.args(seed=2, batch=(2,)), op.args()
    count = len(single)
    subsets = [s for s in itertools.product([True, False], repeat=count) if any(s)]
    choices = [[0 if mapped else None for mapped in subset] for subset in subsets]
    choices += [[min(shift + i, x.ndim) for i, x in enumerate(single)] for shift in (1, 2)]

    def mapped(fun):
        def run():
            for axes in choices:
                args = [
                    x if axis is None else jnp.moveaxis(xs, 0, axis)
                    for x, xs, axis in zip(single, batched, axes, strict=True)
                ]
                yield jax.vmap(both(fun), axes)(*args)

        return lambda: list(run())

    compare(mapped, op)


@every_op
def test_nested_vmap_inside_grad(op):
    compare(lambda fun: both(jax.vmap(jax.vmap(fun))), op, *op.args(batch=(2, 3)))


@every_op
def test_vmap_is_not_a_loop(op):
    def size(fun, *args):
        text = jax.jit(fun).lower(*args).as_text()
        return text.count("custom_call @jaxnorms"), text.count("stablehlo.while")

    calls, loops = size(op, *op.args())
    mapped_calls, mapped_loops = size(jax.vmap(op), *op.args(batch=(5,)))
    assert mapped_calls == calls
    assert mapped_loops <= loops


@every_op
def test_control_flow(op):
    def flows(fun):
        def run(*args):
            first = [x[0] for x in args]
            scanned = lambda *xs: lax.scan(lambda c, x: (c, fun(*x)), 0, xs)[1]
            halved = lambda *xs: fun(*(x / 2 for x in xs))
            branched = lambda *xs: lax.cond(xs[0].sum() > 0, fun, halved, *xs)
            descend = lambda s: (s[0] + 1, s[1] - 0.1 * grads(fun)(s[1], *first[1:])[0])
            return (
                both(scanned)(*args),
                both(branched)(*first),
                both(jax.checkpoint(fun))(*first),
                lax.while_loop(lambda s: s[0] < 2, descend, (0, first[0]))[1],
            )

        return run

    compare(flows, op, *op.args(batch=(3,)))


@every_op
def test_donation_and_eval_shape(op):
    args = op.args()
    types = jax.eval_shape(both(op), *args)
    result = jax.jit(both(op), donate_argnums=0)(*args)
    assert args[0].is_deleted()
    assert_close(result, expected(op), TOL)
    for found, promised in zip(jax.tree.leaves(result), jax.tree.leaves(types), strict=True):
        assert (found.shape, found.dtype) == (promised.shape, promised.dtype)


def spec(x):
    return P(*("data" if size == N else None for size in x.shape))


@every_op
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_mesh(op, kind):
    mesh = make_mesh(kind=kind)
    args = [jax.device_put(x, NamedSharding(mesh, spec(x))) for x in op.args()]
    with jax.set_mesh(mesh):
        compiled = jax.jit(both(op)).lower(*args).compile()
        result = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert_close(result, expected(op), TOL)
    # On an Auto mesh XLA picks the layout of a mean's gradient, which is a broadcast.
    for x in jax.tree.leaves(
        result[0] if (kind, op.name) == (AxisType.Auto, "reduce_mean") else result
    ):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec(x)), x.ndim)


@every_op
def test_explicit_mesh_with_no_context_and_under_vmap(op):
    mesh = make_mesh(kind=AxisType.Explicit)
    args = [jax.device_put(x, NamedSharding(mesh, spec(x))) for x in op.args()]
    assert_close(op(*args), expected(op)[0], TOL)

    batch = op.args(batch=(4,))
    reference = jax.jit(jax.vmap(both(op.plain)))(*batch)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.vmap(both(op)))(*jax.device_put(batch, P("data"))), reference, TOL)


@every_op
def test_shard_map_with_replicated_and_varying_arguments(op):
    mesh, single, batched = make_mesh(), op.args(), op.args(seed=2, batch=(4,))
    count = len(single)
    for varying in {(0,), (count - 1,)}:
        axes = [0 if i in varying else None for i in range(count)]
        args = [
            x if axis is None else xs for x, xs, axis in zip(single, batched, axes, strict=True)
        ]

        def local(*args, axes=axes):
            args = [x if axis is None else x[0] for x, axis in zip(args, axes, strict=True)]
            return jax.tree.map(lambda x: x[None], op(*args))

        specs = tuple(P() if axis is None else P("data") for axis in axes)
        sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("data"))
        args = jax.tree.map(np.asarray, args)
        reference = jax.jit(both(jax.vmap(op.plain, axes)))(*args)
        assert_close(jax.jit(both(sharded))(*args), reference, TOL)


@every_op
def test_export_with_a_symbolic_batch(op):
    (batch,) = jax.export.symbolic_shape("batch")
    args = op.args()
    shapes = [
        jax.ShapeDtypeStruct([batch if size == N else size for size in x.shape], x.dtype)
        for x in args
    ]
    exported = jax.export.export(jax.jit(both(op)), platforms=["cpu", "cuda", "tpu"])(*shapes)
    assert "custom_call @jaxnorms" not in exported.mlir_module()
    assert_close(exported.call(*args), expected(op), TOL)


@every_op
def test_accelerator_form(op):
    assert_close(accelerator_form(both(op))(*op.args()), expected(op), TOL)


@every_op
def test_x64(op, x64):
    args = op.args()
    result = jax.jit(both(op))(*args)
    assert all(x.dtype == np.float64 for x in jax.tree.leaves(result))
    assert_close(result, jax.jit(both(op.plain))(*args), 1e-13)


@every_op
def test_float32_stays_float32_under_x64(op):
    args, reference = op.args(), expected(op)
    with jax.enable_x64(True):
        result = jax.jit(both(op))(*args)
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(result))
    assert_close(result, reference, TOL)


@every_op
def test_disable_jit_and_debug_nans(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    with jax.debug_nans(True), jax.disable_jit():
        result, at_zero = both(op)(*op.args()), both(op)(*zeros)
    assert_close(result, expected(op), TOL)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(at_zero))


@every_op
def test_second_derivatives_are_finite_at_zero(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    assert all(np.isfinite(x).all() for x in jax.jit(grads(grads(op)))(*zeros))
