"""What a CPU route reads of a program, and the names of JAX's that the package relies on."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force
from helpers import assert_close, assert_values
from jax import lax

import jaxnorms as jn
from jaxnorms._core import floats, jaxprs, origins, retry
from jaxnorms._core import kernel as primitive
from jaxnorms._core.origins import Origin

STORED, COMPUTED, UNKNOWN = Origin.STORED, Origin.COMPUTED, Origin.UNKNOWN


def named(name, fun):
    helper = lambda *args: fun(*args)
    helper.__name__ = name
    return jax.jit(helper)


def _chain(x):
    for _ in range(2 * origins.LONGEST_FUSION):
        x = jnp.sin(x)
    return x


def _scans(op, x):
    """The second body's function gets a number after its name."""
    return [lax.scan(lambda c, _, k=k: (c * op(c) * k, None), x, length=2)[0] for k in (1, 2)]


PROGRAMS = {
    "argument": (STORED, lambda op, x: op(x.ravel())),
    "branch": (STORED, lambda op, x: lax.cond(x[0, 0] > 0, op, lambda x: op(x) + 1, x)),
    "scan": (STORED, _scans),
    "while": (STORED, lambda op, x: lax.while_loop(lambda v: op(v) < 9, lambda v: v * op(v), x)),
    "sorted": (STORED, lambda op, x: op(jnp.sort(x))),
    "unlisted": (STORED, lambda op, x: op(lax.top_k(x, 2)[0])),
    "arithmetic": (COMPUTED, lambda op, x: op(jnp.tanh(x) - 1)),
    "slice": (Origin.SLICED, lambda op, x: op(x[:, 1:])),
    "computed_slice": (COMPUTED, lambda op, x: op((2 * x)[:, 1:])),
    "transpose": (COMPUTED, lambda op, x: op(x.T)),
    "two_transposes": (STORED, lambda op, x: op(x.T.T)),
    "short_function": (COMPUTED, lambda op, x: op(jax.nn.softplus(x))),
    "long_function": (UNKNOWN, lambda op, x: op(jax.jit(_chain)(x))),
    "take": (UNKNOWN, lambda op, x: op(jnp.take(x, np.arange(2), 0))),
    "checkpoint": (UNKNOWN, lambda op, x: jax.checkpoint(op)(x)),
    **{
        name: (UNKNOWN, lambda op, x, name=name: named(name, op)(x))
        for name in ("loss", "main", "main_loss", "condition", "closed_caller")
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_origin(name, on_cpu, monkeypatch):
    """A failure after an upgrade of JAX means that it has renamed one of its functions."""
    (right, program), planned, seen = PROGRAMS[name], primitive.route_of, set()
    spy = lambda kernel, call: seen.update(call.origins) or planned(kernel, call)
    monkeypatch.setattr(primitive, "route_of", spy)
    traced = jax.jit(lambda x: program(jn.l1_norm, x)).trace(jnp.ones((2, 3)))
    traced.lower(lowering_platforms=("cpu",))
    assert seen == {right}


@pytest.mark.parametrize(
    ("borrowed", "program", "donated"),
    [
        (True, lambda x: x * jn.l1_norm(x.ravel()), ()),
        (False, lambda x: x * jn.l1_norm(x), 0),
        (False, lambda x: jn.l1_norm(x @ x.T), ()),
        (False, lambda x: named("main", jn.l1_norm)(x), ()),
    ],
    ids=["argument", "donated", "product", "helper"],
)
def test_borrowed(borrowed, program, donated, monkeypatch, native_only):
    planned, seen = primitive.route_of, set()
    spy = lambda kernel, call: seen.update(call.borrowed) or planned(kernel, call)
    monkeypatch.setattr(primitive, "route_of", spy)
    jax.jit(program, donate_argnums=donated).lower(jnp.ones((2, 3)))
    assert seen == {borrowed}


@pytest.mark.parametrize("name", ["loss", "main_loss", "checkpoint", "take"])
def test_a_mean_that_cannot_see_its_operand_stays_in_range(name):
    mean = jax.jit(lambda x: PROGRAMS[name][1](jn.reduce_mean, x))
    assert_values(mean(jnp.full((2, 100_000), 1e35)), 1e35)


@pytest.mark.parametrize("planned_as", ["tiny", "long"], indirect=True)
def test_a_change_in_the_mlir_bindings_costs_only_speed(planned_as, monkeypatch):
    def changed(*_):
        raise AttributeError("'Value' object has no attribute 'owner'")

    for module in (origins, retry):
        monkeypatch.setattr(module, "maker", changed)
    force(monkeypatch, "norm", "checked")
    program = jax.jit(lambda x: [jn.l2_norm(2 * x), jn.reduce_mean(x), jn.clip_by_norm(x, 5.0)])
    assert_close(program(np.float32([3e30, 4e30])), [1e31, 3.5e30, np.array([3, 4])])


def test_the_name_of_a_helper_costs_no_memory(on_cpu, fused):
    program = jax.jit(lambda a, b: named("main_loss", jn.l2_norm)(a - b))
    x = jax.ShapeDtypeStruct((3000, 2100), np.float32)
    assert program.lower(x, x).compile().memory_analysis().temp_size_in_bytes < 1e6


def test_a_long_function_is_not_read_again_for_each_of_its_results(on_cpu, monkeypatch):
    read, fuses = [], origins.fuses
    monkeypatch.setattr(origins, "fuses", lambda *args: read.append(1) or fuses(*args))
    doubled = jax.jit(lambda xs: [2 * x for x in xs])
    jax.jit(lambda xs: [*map(jn.l1_norm, doubled(xs))]).lower([jnp.ones(3)] * 150)
    assert 150 <= len(read) <= 4 * 150


def _with_rules(decorator):
    fun = decorator(lambda x: x)
    if decorator is jax.custom_jvp:
        fun.defjvp(lambda xs, dxs: (*xs, *dxs))
    else:
        fun.defvjp(lambda x: (x, None), lambda _, dout: (dout,))
    return fun


UPGRADES = {
    "checkpoint": ("jax_remat3", lambda: jax.checkpoint(jnp.sin)),
    "name": ("jax_remat3", lambda: lambda x: jax.ad_checkpoint.checkpoint_name(x, "x")),
    "scan": ("jax_scan3", lambda: lambda x: lax.scan(lambda c, v: (c, v), None, x)),
    "custom_jvp_call": ("jax_custom_jvp3", lambda: _with_rules(jax.custom_jvp)),
    "custom_vjp_call": ("jax_custom_vjp3", lambda: _with_rules(jax.custom_vjp)),
}


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize("name", UPGRADES)
def test_the_names_of_jaxs_primitives(name, upgraded):
    flag, make = UPGRADES[name]
    if flag not in jax.config.values:
        pytest.skip("a flag of a newer JAX")
    before = jax.config.values[flag]
    jax.config.update(flag, upgraded)
    try:
        eqns = jax.make_jaxpr(make())(jnp.ones(2)).eqns
    finally:
        jax.config.update(flag, before)
    assert name in map(jaxprs.name_of, eqns)


def test_a_pin_does_not_look_like_a_step_that_does_nothing():
    """XLA's GPU pipeline removes a `reduce_precision` to exactly the operand's own format."""
    (eqn,) = jax.make_jaxpr(floats.pin)(np.float32(1)).eqns
    assert eqn.params["exponent_bits"] > 8 and eqn.params["mantissa_bits"] == 23
