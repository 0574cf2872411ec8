"""Solvers that use forward mode on their own, each beside the same program in plain JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, normal

import jaxnorms as jn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion", "x64")]


def test_an_implicit_solve_and_its_gradient_through_a_converted_model(rng):
    diffrax = pytest.importorskip("diffrax")
    keys = jax.random.split(jax.random.key(0))
    layers = [eqx.nn.Linear(3, 8, key=keys[0]), eqx.nn.LayerNorm(8), eqx.nn.Lambda(jnp.tanh)]
    model = eqx.nn.Sequential([*layers, eqx.nn.RMSNorm(8), eqx.nn.Linear(8, 3, key=keys[1])])

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(model, start):
        stiff = diffrax.ODETerm(lambda t, y, model: model(y) - jnp.array([1, 30, 900]) * y)
        control = diffrax.PIDController(rtol=1e-7, atol=1e-9)
        solution = diffrax.diffeqsolve(
            stiff, diffrax.Kvaerno3(), 0, 1, 0.01, start, model, stepsize_controller=control
        )
        return jnp.sum(solution.ys**2)

    start = jnp.asarray(normal(rng, (3,), np.float64))
    ours, plain = (jax.tree.leaves(loss(m, start)) for m in (jn.equinox.convert(model), model))
    assert_close(ours, plain, 1e-6)


def our_residuals(w, x):
    moved = jn.clip_by_norm(x * w, 2.0, axis=1)
    return jn.l1_norm(moved, 1), jn.squared_l2_distance(moved, x), jn.reduce_mean(moved, 0)


def plain_residuals(w, x):
    moved = x * w * jnp.minimum(1, 2 / jnp.linalg.norm(x * w, axis=1, keepdims=True))
    return abs(moved).sum(1), jnp.sum((moved - x) ** 2, 1), moved.mean(0)


def test_a_least_squares_fit(rng):
    optimistix = pytest.importorskip("optimistix")
    x, true = normal(rng, (40, 3), np.float64), np.array([0.5, 1.5, 2.0])
    targets = [y + 0.01 * rng.standard_normal(y.shape) for y in plain_residuals(true, x)]

    def fit(fun):
        errors = lambda w, _: [a - b for a, b in zip(fun(w, x), targets, strict=True)]
        solver = optimistix.LevenbergMarquardt(rtol=1e-10, atol=1e-10)
        return optimistix.least_squares(errors, solver, jnp.full(3, 1.1)).value

    found = fit(our_residuals)
    assert_close(found, fit(plain_residuals), 1e-8)
    assert_close(found, true, 0.01)


def test_a_private_gradient_of_a_loss_with_a_derivative_in_it(rng):
    model = linen.Sequential([linen.Dense(8), linen.LayerNorm(), jnp.tanh, linen.Dense(1)])
    x = normal(rng, (6, 2), np.float64)
    variables = model.init(jax.random.key(0), x)
    laplacian = lambda apply: lambda v, x: jax.jacfwd(jax.jacfwd(apply, 1), 1)(v, x)[0].trace() ** 2
    private = jn.clipped_grad(laplacian(jn.linen.convert(model.apply)), np.inf)
    plain = jax.grad(lambda v: jax.vmap(laplacian(model.apply), (None, 0))(v, x).sum())
    assert "one at a time" not in private.explain(variables, x)
    assert_close(jax.jit(private)(variables, x)[0], jax.jit(plain)(variables), 1e-5)
