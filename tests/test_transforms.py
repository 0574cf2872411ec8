"""Every op under every transform, against JAX's autodiff of its plain formula."""

import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, make_mesh, slow_if, wide
from jax import lax
from jax.extend.core import Var
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from ops_table import OPS, N, scalar

import jaxnorms
from jaxnorms._core.jaxprs import inner_jaxprs, name_of

pytestmark = pytest.mark.usefixtures("beyond_tiny")
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
# No plain formula has the two modes of `clip_gradient`, which test_cases.py checks.
FORWARD_OPS = [op for op in OPS if op.name != "clip_gradient"]
CORE = ("l1_norm", "squared_l2_distance", "reduce_mean", "clip_by_norm", "clip_selected_rows")

# Both sides are float32, and second derivatives subtract terms of like size.
TOL = 2e-5


def slow_beyond_the_core(ops):
    marks = lambda op: slow_if(op.name not in CORE)
    return pytest.mark.parametrize(
        "op", [pytest.param(op, id=op.name, marks=marks(op)) for op in ops]
    )


def grads(fun):
    return lambda *args: jax.grad(scalar(fun), range(len(args)))(*args)


def both(fun):
    return lambda *args: (fun(*args), grads(fun)(*args))


# jaxlib 0.10.2's YNNPACK fusions get some derivatives of the plain formulas wrong.
reference_jit = functools.partial(
    jax.jit, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""}
)


@functools.cache
def reference(op):
    return reference_jit(both(op.plain))


def expected(op):
    return reference(op)(*op.args())


def stacked(results):
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def one_by_one(op, batch):
    """The reference for each of a batch of arguments."""
    return stacked([reference(op)(*args) for args in zip(*map(np.asarray, batch), strict=True)])


@every_op
def test_eager(op):
    result = both(op)(*op.args())
    assert_close(result, expected(op), TOL)
    chex.assert_trees_all_equal_shapes_and_dtypes(result[1], op.args())


# What an op may do to its rule's results. The first two make a sparse result dense for the table.
FINISHING = re.compile(
    "jaxnorms_(scatter|merge)|squeeze|slice|broadcast_in_dim|reshape|select_n|convert_element_type|mul|div|add|sub|min"
)


def ends_in_a_custom_vjp(jaxpr):
    """Whether each result's gradient enters a `custom_vjp` before anything is summed or read."""
    reached = {x for x in jaxpr.outvars if isinstance(x, Var)}
    moving = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        operands = {x for x in eqn.invars if isinstance(x, Var)}
        if name_of(eqn) != "stop_gradient" and operands & moving:
            moving.update(eqn.outvars)
    for eqn in reversed(jaxpr.eqns):
        results = [x for x in eqn.outvars if x in reached & moving and x.aval.dtype.kind == "f"]
        if not results:
            continue
        if name_of(eqn) == "custom_jvp_call":  # It hands on the rule's results, which come first.
            makers = {name_of(other) for other in jaxpr.eqns if eqn.invars[0] in other.outvars}
            if makers != {"custom_vjp_call"}:
                return False
        elif name_of(eqn) == "jaxnorms_linear_call":
            if not all(map(ends_in_a_custom_vjp, inner_jaxprs(eqn))):
                return False
        elif "rule" in eqn.params:  # This kernel holds the rule back until `vmap` has had its turn.
            inner = functools.partial(eqn.primitive.kernel.meaning, **eqn.params)
            if not ends_in_a_custom_vjp(jax.make_jaxpr(inner)(*(x.aval for x in eqn.invars))):
                return False
        elif FINISHING.fullmatch(name_of(eqn)) or eqn.params.get("name") == "_where":
            reached.update(x for x in eqn.invars if isinstance(x, Var))
        else:
            return False
    return reached.isdisjoint(jaxpr.invars)


@every_op
def test_is_a_custom_vjp(op):
    traced = lambda fun: jax.make_jaxpr(fun)(*op.args())
    assert ends_in_a_custom_vjp(traced(op))
    # A formula that only calls another op on its way does not pass.
    if op.name != "clip_gradient":
        formula = lambda x, *rest: op.plain(jaxnorms.l2_normalize(x), *rest)
        assert not ends_in_a_custom_vjp(traced(formula))


@every_op
def test_backend_in_the_lowered_program(op, backend):
    # Nothing is reduced here, or it is done by a matrix product.
    unaided = op.name in ("pairwise_matmul", "clip_gradient")
    native = backend == "native" and not unaided
    assert ("custom_call @jaxnorms_" in jax.jit(op).lower(*op.args()).as_text()) == native


@slow_beyond_the_core(OPS)
def test_higher_order(op):
    args, tangents = op.args(), op.args(seed=1)
    argnums = tuple(range(len(args)))
    first_two = lambda f: (jax.jacrev(f, argnums)(*args), jax.hessian(scalar(f), argnums)(*args))

    def products(f):
        along = lambda *xs: sum(map(jnp.vdot, grads(f)(*xs), tangents))
        return jax.grad(along, argnums)(*args), jax.jvp(grads(f), args, tangents)[1]

    jacobian, hessian = reference_jit(lambda: first_two(op.plain))()
    product = [
        sum(np.tensordot(wide(h), wide(t), t.ndim) for h, t in zip(row, tangents, strict=True))
        for row in hessian
    ]
    right = [product, product]
    if op.name == "clip_gradient":  # a second backward pass clips again
        right = jax.jit(lambda: products(op.plain))()
    result = jax.jit(lambda: (first_two(op), products(op)))()
    assert_close(result, (jacobian, hessian, right), TOL)


@slow_beyond_the_core(FORWARD_OPS)
def test_forward_mode(op):
    def derivatives(fun, jit=jax.jit):
        def run(*args):
            tangents = op.args(seed=1)
            along = lambda *xs: jax.jvp(fun, xs, tangents)
            return (
                jax.jvp(fun, args, tangents),
                jax.jacfwd(fun, range(len(args)))(*args),
                jax.linearize(fun, *args)[1](*tangents),
                jax.jacfwd(jax.jacfwd(scalar(fun)))(*args),
                jax.jvp(along, args, tangents)[1],
                grads(along)(*args),
            )

        return jit(run)(*op.args())

    assert_close(
        derivatives(op),
        derivatives(op.plain, reference_jit),
        TOL,
    )


def pushed(fun):
    """`fun` with its tangent along the cosine of each argument."""
    return lambda *args: jax.jvp(fun, args, tuple(map(jnp.cos, args)))


@slow_beyond_the_core(FORWARD_OPS)
def test_check_grads(op, x64):
    check_grads(jax.jit(op), op.args(), 2, eps=1e-6)


@slow_beyond_the_core(FORWARD_OPS)
def test_forward_mode_around_and_inside_vmap_and_control_flow(op):
    batch = op.args(batch=(4,))
    right = reference_jit(jax.vmap(pushed(op.plain)))(*batch)
    scanned = lambda fun: lambda *xs: lax.scan(lambda c, x: (c, fun(*x)), 0, xs)[1]
    forms = [jax.vmap(pushed(op)), pushed(jax.vmap(op)), pushed(scanned(jax.checkpoint(op)))]
    assert_close(jax.jit(lambda *xs: [form(*xs) for form in forms])(*batch), [right] * 3, TOL)


@slow_beyond_the_core(FORWARD_OPS)
def test_forward_mode_on_a_mesh(op):
    mesh, batch = make_mesh(kind=AxisType.Explicit), op.args(batch=(4,))
    args = [jax.device_put(x, NamedSharding(mesh, spec(x))) for x in op.args()]
    right = reference_jit(pushed(op.plain))(*op.args())
    each = reference_jit(jax.vmap(pushed(op.plain)))(*batch)
    with jax.set_mesh(mesh):
        batch = jax.device_put(batch, P("data"))
        local = jax.shard_map(jax.vmap(op), in_specs=P("data"), out_specs=P("data"))
        found = jax.jit(pushed(op))(*args), jax.jit(pushed(local))(*batch)
    assert_close(found, (right, each), TOL)


@slow_beyond_the_core(FORWARD_OPS)
def test_forward_mode_is_exported(op):
    (size,), args = jax.export.symbolic_shape("n"), op.args()
    shapes = [jax.ShapeDtypeStruct([size if n == N else n for n in x.shape], x.dtype) for x in args]
    exported = jax.export.export(jax.jit(pushed(op)), platforms=["cpu", "cuda", "tpu"])(*shapes)
    assert_close(exported.call(*args), reference_jit(pushed(op.plain))(*args), TOL)


@pytest.mark.parametrize("op", FORWARD_OPS, ids=lambda op: op.name)
def test_forward_mode_agrees_at_zero(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    forward = jax.jit(jax.jacfwd(op))(*zeros)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(forward))
    assert_close(forward, jax.jit(jax.jacrev(op))(*zeros))


@slow_beyond_the_core(OPS)
def test_vmap_over_any_axis_of_any_arguments(op):
    batched, single = op.args(seed=2, batch=(2,)), op.args()
    count = len(single)
    subsets = [s for s in itertools.product([True, False], repeat=count) if any(s)]
    choices = [[0 if mapped else None for mapped in subset] for subset in subsets]
    choices += [[min(shift + i, x.ndim) for i, x in enumerate(single)] for shift in (1, 2)]

    @jax.jit
    def run(single, batched):
        def arguments(axes):
            return [
                x if axis is None else jnp.moveaxis(xs, 0, axis)
                for x, xs, axis in zip(single, batched, axes, strict=True)
            ]

        return [jax.vmap(both(op), axes)(*arguments(axes)) for axes in choices]

    for axes, result in zip(choices, run(single, batched), strict=True):
        batch = [
            np.stack([x, x]) if axis is None else xs
            for x, xs, axis in zip(single, batched, axes, strict=True)
        ]
        assert_close(result, one_by_one(op, batch), TOL)


@slow_beyond_the_core(FORWARD_OPS)
def test_grad_of_a_vmap_over_one_argument(op):
    """Some results may then be the same for the whole batch."""
    single, batched = op.args(), op.args(seed=2, batch=(2,))

    def run(fun):
        for i in {0, len(single) - 1}:
            axes = [0 if j == i else None for j in range(len(single))]
            args = [*single[:i], batched[i], *single[i + 1 :]]
            yield both(jax.jit(jax.vmap(jax.jit(fun), axes)))(*args)

    assert_close(jax.jit(lambda: [*run(op)])(), reference_jit(lambda: [*run(op.plain)])(), TOL)


@every_op
def test_nested_vmap_inside_grad(op):
    args = op.args(batch=(2, 3))
    right = stacked([one_by_one(op, [np.asarray(x)[i] for x in args]) for i in range(2)])
    assert_close(jax.jit(both(jax.vmap(jax.vmap(op))))(*args), right, TOL)


@every_op
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_vmap_is_not_a_loop(op, platform):
    def size(fun, *args):
        text = jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()
        return text.count("custom_call @jaxnorms"), text.count("stablehlo.while")

    calls, loops = size(op, *op.args())
    mapped_calls, mapped_loops = size(jax.vmap(op), *op.args(batch=(5,)))
    assert mapped_calls == calls
    assert mapped_loops <= loops


@slow_beyond_the_core(OPS)
def test_control_flow(op):
    @jax.jit
    def flows(batch, args):
        scanned = lambda *xs: lax.scan(lambda c, x: (c, op(*x)), 0, xs)[1]
        zeros = lambda *xs: jax.tree.map(jnp.zeros_like, op(*xs))
        branched = lambda *xs: lax.cond(xs[0].sum() < 1e9, jax.checkpoint(op), zeros, *xs)
        descend = lambda s: (s[0] + 1, s[1] - 0.1 * grads(op)(s[1], *args[1:])[0])
        descended = lax.while_loop(lambda s: s[0] < 2, descend, (0, args[0]))[1]
        return both(scanned)(*batch), both(branched)(*args), descended

    batch, (x, *rest) = op.args(batch=(3,)), op.args()
    for _ in range(2):
        x = x - 0.1 * reference(op)(x, *rest)[1][0]
    assert_close(flows(batch, op.args()), (one_by_one(op, batch), expected(op), x), TOL)


@every_op
def test_donation_and_eval_shape(op):
    args = op.args()
    types = jax.eval_shape(both(op), *args)
    result = jax.jit(both(op), donate_argnums=0)(*args)
    assert args[0].is_deleted()
    assert_close(result, expected(op), TOL)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, types)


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


@slow_beyond_the_core(OPS)
def test_explicit_mesh_with_no_context_and_under_vmap(op):
    mesh = make_mesh(kind=AxisType.Explicit)
    args = [jax.device_put(x, NamedSharding(mesh, spec(x))) for x in op.args()]
    assert_close(op(*args), expected(op)[0], TOL)

    batch = op.args(batch=(4,))
    right = one_by_one(op, batch)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.vmap(both(op)))(*jax.device_put(batch, P("data"))), right, TOL)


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
        batch = [
            np.stack([x] * 4) if axis is None else x for x, axis in zip(args, axes, strict=True)
        ]
        out, gradients = one_by_one(op, batch)
        gradients = [
            g.sum(0) if axis is None else g for g, axis in zip(gradients, axes, strict=True)
        ]
        assert_close(jax.jit(both(sharded))(*args), (out, gradients), TOL)


@slow_beyond_the_core(OPS)
@pytest.mark.parametrize("sizes", [(N,), (3, 5)], ids=["batch", "features"])
def test_export_with_symbolic_sizes(op, sizes):
    def around(op):
        """The operand is computed, and the program itself uses the sizes as numbers."""
        return both(lambda x, *rest: (op(2 * x, *rest), x.mean()))

    fixed = {5} if op.name == "k_nearest" else set()  # The table's mask has a length of its own.
    symbols = dict(zip(set(sizes) - fixed, jax.export.symbolic_shape("a, b"), strict=False))
    args = op.args()
    shapes = [jax.ShapeDtypeStruct([symbols.get(n, n) for n in x.shape], x.dtype) for x in args]
    exported = jax.export.export(jax.jit(around(op)), platforms=["cpu", "cuda", "tpu"])(*shapes)
    assert "custom_call @jaxnorms" not in exported.mlir_module()
    assert_close(exported.call(*args), reference_jit(around(op.plain))(*args), TOL)


@every_op
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_program_for_an_accelerator_holds_no_float64(op, platform):
    traced = jax.jit(both(op)).trace(*op.args())
    assert "f64" not in traced.lower(lowering_platforms=(platform,)).as_text()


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
    args, right = op.args(), expected(op)
    with jax.enable_x64(True):
        result = jax.jit(both(op))(*args)
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(result))
    assert_close(result, right, TOL)


@slow_beyond_the_core(OPS)
def test_disable_jit_and_debug_nans(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    with jax.debug_nans(True), jax.disable_jit():
        result, at_zero = both(op)(*op.args()), both(op)(*zeros)
    assert_close(result, expected(op), TOL)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(at_zero))


@slow_beyond_the_core(OPS)
def test_second_derivatives_are_finite_at_zero(op):
    zeros = [jnp.zeros_like(x) if x.ndim else x for x in op.args()]
    assert all(np.isfinite(x).all() for x in jax.jit(grads(grads(op)))(*zeros))


@slow_beyond_the_core(OPS)
def test_reduced_arguments_get_unreduced_gradients(op):
    if jax.__version_info__[:2] == (0, 11) and op.name in ("clip_rows", "clipped_sum"):
        pytest.skip("this JAX's compiler and runtime disagree on the result's sharding")
    with jax.set_mesh(make_mesh(kind=AxisType.Explicit)):
        args = [jax.device_put(np.asarray(x), P(reduced={"data"})) for x in op.args()]
        whole = lambda *args: jax.tree.map(lambda x: jax.reshard(x, P()), op(*args))
        gradients = jax.jit(grads(whole))(*args)
        assert all(jax.typeof(g).sharding.spec.unreduced == {"data"} for g in gradients)
        gradients = [np.asarray(jax.reshard(g, P())) for g in gradients]
    assert_close(gradients, expected(op)[1], TOL)
