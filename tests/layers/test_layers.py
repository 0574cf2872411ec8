"""RMS and layer normalisation, against NumPy in float64 and against Flax and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, accelerator_form, assert_close, isas, make_mesh, normal, tolerance, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorms

pytestmark = pytest.mark.usefixtures("beyond_tiny")
both_layers = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])


def reference(x, weights, dout, axes=(-1,), eps=1e-6):
    """The value, and the gradients of `x` and of `weights`, which have the rank of `x`."""
    x, dout, (scale, *bias) = wide(x), wide(dout), map(wide, weights)
    centre = lambda v: v - v.mean(axes, keepdims=True) if bias else v
    size = np.sqrt(np.mean(centre(x) ** 2, axes, keepdims=True) + eps)
    out, g = centre(x) / size, dout * scale
    dx = (centre(g) - out * np.mean(out * g, axes, keepdims=True)) / size
    shared = tuple(i for i, n in enumerate(scale.shape) if n == 1)
    dweights = [v.sum(shared, keepdims=True) for v in (dout * out, dout)]
    return out * scale + sum(bias), dx, *dweights[: len(weights)]


def program(name, **options):
    def run(x, weights, dout):
        op = lambda x, *weights: getattr(jaxnorms, name)(x, *weights, **options)
        out, pullback = jax.vjp(op, x, *weights)
        return op(x, *weights), out, *pullback(dout)

    return run


def weights_for(name, rng, shape, dtype=np.float32):
    return [normal(rng, shape, dtype) for _ in range(1 + (name == "layer_norm"))]


def check(name, x, weights, dout, axes=(-1,), eps=1e-6, run=jax.jit):
    """Rows are compared at their own scale."""
    right = reference(x, weights, dout, axes, eps)
    compiled = run(program(name, axis=axes, eps=eps))
    for _ in isas():
        alone, out, dx, *dweights = compiled(x, weights, dout)
        assert [v.dtype for v in (out, dx, *dweights)] == [v.dtype for v in (x, x, *weights)]
        for found, expected in [(alone, right[0]), (out, right[0]), (dx, right[1])]:
            error = tolerance(x.dtype) * abs(expected).max(axes, keepdims=True)
            assert np.all(
                abs(wide(found) - expected) <= error + jnp.finfo(x.dtype).smallest_subnormal.item()
            )
        assert_close(dweights, right[2:])


@both_layers
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1100, 7), (9, 48), (70, 199), (3, 4099)], ids=str)
def test_values_and_gradients(name, dtype, shape, rng, x64):
    weights = weights_for(name, rng, (1, shape[1]), dtype if dtype == np.float64 else "f4")
    check(name, normal(rng, shape, dtype), weights, normal(rng, shape, dtype))


@both_layers
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("shape", [(2, 70_001), (35, 66_000)], ids=str)
def test_rows_that_the_threads_share(name, dtype, shape, rng):
    x = normal(rng, shape) + np.linspace(0, 20, shape[1], dtype=np.float32)
    x[1] *= 1e30
    weights = weights_for(name, rng, (1, shape[1]), dtype)
    check(name, x.astype(dtype), weights, normal(rng, shape, dtype))


@both_layers
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ((1, 2), (1, 5, 9)),
        ((2,), (4, 1, 9)),
        ((2,), (1, 5, 9)),
        ((2,), (4, 5, 1)),
        ((0, 2), (4, 1, 9)),
        ((1,), (1, 1, 9)),
    ],
    ids=str,
)
def test_axes_and_weights_that_broadcast(name, axes, shape, rng):
    x, dout = normal(rng, (2, 4, 5, 9))
    check(name, x, weights_for(name, rng, shape), dout, axes)


@both_layers
@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize(
    "run", [jax.jit, lambda f: jax.jit(accelerator_form(f))], ids=["cpu", "accelerator"]
)
def test_hard_rows(name, eps, run, rng):
    x = rng.standard_normal((8, 300)) * np.array([1, 1, 1e-30, 1e-15, 1e15, 1e30, 1, 1e24])[:, None]
    x[0] += 30_000
    x[1, 0] = 1e4
    x[7] += 1e30
    check(
        name,
        np.float32(x),
        weights_for(name, rng, (1, 300)),
        normal(rng, x.shape),
        eps=eps,
        run=run,
    )


@both_layers
def test_float16_near_its_limit(name, rng):
    x = np.float16(rng.uniform(-1, 1, (4, 64)) * 65_000)
    check(
        name,
        x,
        weights_for(name, rng, (1, 64), np.float16),
        np.float16(1000 * normal(rng, x.shape)),
    )


@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("run", [jax.jit, accelerator_form], ids=["cpu", "accelerator"])
def test_constant_rows(eps, run, rng):
    weights, dout = weights_for("layer_norm", rng, (1, 37)), normal(rng, (4, 37))
    x = np.float32([[0], [0.1], [-3e38], [1e-30]]) * np.ones(37, np.float32)
    for name, x, bias in [("layer_norm", x, weights[1]), ("rms_norm", 0 * x, 0)]:  # noqa: B020
        own = weights[: 1 + (name == "layer_norm")]
        alone, out, dx, dscale, *_ = run(program(name, eps=eps))(x, own, dout)
        assert np.all(alone == bias) and np.all(out == bias) and not dscale.any()
        assert_close(dx, reference(0 * x, own, dout, eps=eps)[1] if eps else 0 * x)


def test_the_result_is_rounded_once(rng):
    x, scale = normal(rng, (50, 64), jnp.bfloat16), normal(rng, 64)
    exact = jaxnorms.rms_norm(x, scale, dtype=np.float32)
    assert_close(exact, reference(x, [scale[None]], x)[0])
    assert (
        np.mean(np.asarray(jaxnorms.rms_norm(x, scale)) != np.asarray(exact).astype(x.dtype)) < 1e-3
    )


def test_scalars_integers_and_empty_arrays():
    assert_close(jaxnorms.layer_norm(np.array([1, 3]), 2, 0.5, eps=0), np.array([-1.5, 2.5]))
    # A GPU's reciprocal root is not correctly rounded, except that of a power of four.
    assert jaxnorms.rms_norm(-4.0, axis=None, eps=0) == -1
    np.testing.assert_array_max_ulp(jaxnorms.rms_norm(-3.0, axis=None, eps=0), np.float32(-1), 2)
    for shape in [(0, 3), (3, 0)]:
        loss = lambda x, s: jaxnorms.layer_norm(x, s).sum()
        dx, dscale = jax.grad(loss, (0, 1))(jnp.zeros(shape), jnp.ones(shape[1]))
        assert dx.shape == shape and not dscale.any()
    assert np.isnan(jax.jit(jaxnorms.rms_norm)(jnp.ones(2), eps=-0.5)).all()


def test_vmap_over_eps():
    each = jax.vmap(lambda eps: jaxnorms.rms_norm(jnp.ones(2), eps=eps))
    assert_close(each(jnp.array([0.0, 3.0])), np.array([[1, 1], [0.5, 0.5]]))


def test_flax_and_equinox_agree(rng, default_promotion):
    x, (scale, bias) = normal(rng, (6, 40)), normal(rng, (2, 40))
    theirs = [
        nn.RMSNorm().apply({"params": {"scale": scale}}, x),
        nn.LayerNorm().apply({"params": {"scale": scale, "bias": bias}}, x),
        jax.vmap(eqx.nn.RMSNorm(40))(x),
        jax.vmap(eqx.nn.LayerNorm(40))(x),
    ]
    ours = [
        jaxnorms.rms_norm(x, scale),
        jaxnorms.layer_norm(x, scale, bias),
        jaxnorms.rms_norm(x, eps=1e-5),
        jaxnorms.layer_norm(x, eps=1e-5),
    ]
    assert_close(ours, theirs)


@both_layers
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_features_split_over_a_mesh(name, kind, rng):
    (x, dout), weights = normal(rng, (2, 6, 8)), weights_for(name, rng, (1, 8))
    with jax.set_mesh(make_mesh((2, 2), ("data", "model"), kind)):
        rows = jax.device_put([x, dout], P("data", "model"))
        args = rows[0], jax.device_put(weights, P(None, "model")), rows[1]
        compiled = jax.jit(program(name)).lower(*args).compile()
        assert_close(compiled(*args)[1:], reference(x, weights, dout))
    assert "f32[3,8]" not in compiled.as_text()  # no device gathers its rows


@both_layers
def test_residuals_and_temporaries(name):
    x, op = jnp.ones((2048, 64), jnp.bfloat16), getattr(jaxnorms, name)
    saved = jax.tree.leaves(jax.vjp(op, x, jnp.ones(64))[1])
    assert sum(v.nbytes for v in saved) <= x.nbytes + 20 * len(x)
    loss = lambda scale, x: jax.vmap(op, (0, None))(x, scale)[0, 0].astype(float)
    assert "f32[2048,1,64]" not in str(jax.make_jaxpr(jax.grad(loss))(jnp.ones(64), x))


@both_layers
def test_each_example_gets_its_own_gradient(name, rng):
    weights, (x, dout) = weights_for(name, rng, (1, 40)), normal(rng, (2, 5, 7, 40))
    loss = lambda w, x, dout: jnp.sum(getattr(jaxnorms, name)(x, *w) * dout)
    grads = np.array([reference(a, weights, b)[2:] for a, b in zip(x, dout, strict=True)])
    norms = np.linalg.norm(grads.reshape(5, -1), axis=1)
    sums, examples = jax.jit(jaxnorms.clipped_grad(loss, 1.0, batch_argnums=(1, 2)))(
        weights, x, dout
    )
    assert_close(
        (np.stack(sums).astype("f4"), examples.norms), (np.tensordot(1 / norms, grads, 1), norms)
    )


@pytest.mark.parametrize("planned_as", ["tiny", "cached"], indirect=True)
@pytest.mark.parametrize(
    ("run", "length"),
    [(jax.jit, 500), (jax.jit, 4096), (jax.jit, 40_000), (accelerator_form, 4096)],
)
def test_an_outlier_costs_the_others_no_digits(run, length, planned_as, rng):
    weights = [np.ones((1, length), np.float32), np.zeros((1, length), np.float32)]
    compiled = run(program("layer_norm"))
    for place, outlier, mean in [(0, 1e4, 0), (7, 1e4, 0), (0, -1e4, 0), (0, 0, 30_000)]:
        x = normal(rng, (1, length)) + np.float32(mean)
        x[0, place] = outlier
        right = reference(x, weights, x)[0][0]
        for found in (wide(v[0]) for v in compiled(x, weights, x)[:2]):
            if run is accelerator_form:
                # A GPU adds up the squares in a tree. The CPU that stands in for it adds them one
                # by one, which costs the row's common factor some digits.
                found *= right[place] / found[place]
            assert_close(np.delete(found, place), np.delete(right, place), 1e-6)
