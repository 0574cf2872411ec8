"""The containers and numbers that people pass. Each is read rightly, or gets a clear error."""

import queue

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_values, normal
from ops_table import OPS

import jaxnorms as jn
from jaxnorms import optim, paddle

pytestmark = pytest.mark.usefixtures("default_promotion")


def as_objects(x):
    boxed = np.empty(1, object)
    boxed[0] = x
    return boxed


def as_queue(x):
    (boxed := queue.SimpleQueue()).put(x)
    return boxed


MISREAD = {
    "masked": lambda x: np.ma.masked_greater(x, 1),
    "masked_integers": lambda x: np.ma.masked_greater(np.int32(x), 1),
    "generator": lambda x: (v for v in [x]),
    "map": lambda x: map(jnp.asarray, [x]),
    "objects": as_objects,
    "queue": as_queue,
}
every_container = pytest.mark.parametrize("container", MISREAD)


def refused(container):
    advice = r"\.filled.*`where=" if "masked" in container else ""
    return pytest.raises(TypeError, match=rf"^[\w.]+: .*`.*{advice}")


@every_container
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_refuses(op, container):
    class Boxing:
        """Stands for `jaxnorms`, and puts the arrays of each first argument in the container."""

        def __getattr__(self, name):
            return lambda x, *xs, **options: getattr(jn, name)(boxed(x), *xs, **options)

    def boxed(x):
        if isinstance(x, jn.SelectedRows):
            return jn.SelectedRows(x.rows, boxed(x.values), x.height)
        return jax.tree.map(lambda leaf: MISREAD[container](np.asarray(leaf)), x)

    with refused(container):
        op.call(Boxing(), *op.args())


OPTIMIZERS = {
    "clip": lambda: optim.clip_by_global_norm(0.5),
    "guard": lambda: optim.guard(optax.adamw(0.1), 0.5),
    "lazy": lambda: optim.lazy(optax.sgd(0.1, momentum=0.5)),
    "rowwise_adagrad": lambda: optim.lazy(optim.rowwise_adagrad(0.1)),
    "stochastic_rounding": lambda: optim.stochastic_rounding(0),
}
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


@every_container
@every_optimizer
def test_every_optimizer_refuses(name, container):
    optimizer, params = OPTIMIZERS[name](), {"w": np.float32([0.5, 2]), "b": np.ones(1, np.float32)}
    grads = params | {"w": MISREAD[container](params["w"])}
    with refused(container):
        optimizer.update(grads, optimizer.init(params), params)


@every_optimizer
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("sparse", [False, True])
def test_none_gradients_beside_a_whole_model(name, dtype, sparse):
    if sparse and name == "guard":
        optimizer = optim.guard(optim.lazy(optax.adamw(0.1)), 0.5)
    else:
        optimizer = OPTIMIZERS[name]()
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0), dtype=dtype)
    grads = eqx.filter_grad(lambda model: model(jnp.ones(3, dtype)).sum())(model)
    if sparse:
        rows = jn.SelectedRows(np.array([1]), jnp.ones((1, 3), dtype), 4)
        grads = eqx.tree_at(lambda g: g.layers[0].weight, grads, rows)
    arrays = eqx.filter(model, eqx.is_array)
    found, right = (optimizer.update(grads, optimizer.init(arrays), p) for p in (model, arrays))
    assert eqx.tree_equal(found, right)


def test_the_advice_for_a_masked_array():
    x = np.ma.array([3.0, 4, 1000], mask=[0, 0, 1])
    assert_values(jn.squared_l2_distance(x.filled(0), np.zeros(3)), 25)
    assert_values(jn.reduce_mean(x.filled(np.nan), where=~x.mask), 3.5)


@pytest.mark.parametrize("first", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("second", [np.int8, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("wide", [False, True])
def test_integers_are_subtracted_exactly(first, second, wide):
    ends = lambda dtype: [np.iinfo(dtype).min, np.iinfo(dtype).max]
    top = min(ends(first)[1], ends(second)[1])
    x, y = (
        [top - 4, top, 65536 % top, *ends(first)],
        [top - 1, top - 9, 65535 % top, *ends(second)[::-1]],
    )
    right = [abs(a - b) for a, b in zip(x, y, strict=True)]
    x, y = np.array(x, first)[:, None], np.array(y, second)[:, None]
    with jax.enable_x64(wide):
        fits = wide or max(x.itemsize, y.itemsize) < 8
        found = (jax.jit(jn.l2_distance) if fits else jn.l2_distance)(x, y)
        np.testing.assert_allclose(found, np.float64(right), rtol=2e-7)
        assert jn.squared_l2_distance(x[0], y[0]) == 9 == paddle.squared_l2_distance(x, y)[1][0]


def test_an_integer_and_a_python_number():
    assert jn.squared_l2_distance(np.int32([1700000001]), 1700000004) == 9


@pytest.mark.parametrize("count", [7, 49, 200_003])
def test_the_mean_of_ones_is_one(count):
    assert jax.jit(lambda errors: jn.reduce_mean(errors == 0))(np.zeros(count)) == 1


def test_a_masked_mean_of_integers():
    x, where = np.int32([5, 7]), np.array([False, False])
    with pytest.raises(ValueError, match=r"^reduce_mean: `where`.*float `dtype`, or `empty`"):
        jn.reduce_mean(x, where=where)
    assert np.isnan(jn.reduce_mean(x, where=where, dtype=np.float32))
    assert jn.reduce_mean(x, where=where, empty=-1) == -1


@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 3, 4)])
@pytest.mark.parametrize("axis", [0, (0, 1), (1, 0), (0, -1), (2, 1), (2, 0, 1)])
def test_weights_lie_along_the_reduced_axes(shape, axis, rng):
    x, weights = normal(rng, shape), abs(normal(rng, tuple(np.take(shape, np.ravel(axis)))))
    assert_close(jn.reduce_mean(x, axis, weights=weights), np.average(x, axis, weights), 1e-5)


def test_paddle_takes_a_name():
    both = lambda x: paddle.reduce_mean(paddle.clip_by_norm(x, 5.0, "clip"), None, False, "mean")
    text = (
        jax.jit(both)(np.float32([6, 8])),
        jax.jit(both).lower(np.ones(2)).as_text(debug_info=True),
    )
    assert_values(text[0], [3.5])
    assert "/clip/" in text[1] and "/mean/" in text[1]


@pytest.mark.parametrize(
    "within",
    [
        lambda g: jnp.tile(g[:, :2], (1, 2)),
        lambda g: jnp.tile(g[:, :2], 2),
        lambda g: g - jnp.median(g, 1, keepdims=True),
        lambda g: g[:, np.array([3, 1, 1, 0])],
    ],
)
def test_lazy_takes_work_within_a_row(within, rng):
    grads = jn.SelectedRows(np.array([4, 1]), normal(rng, (2, 4)), 6)
    step = lambda fun: optim.lazy(optax.stateless(lambda g, _: fun(g))).update(
        grads, optax.EmptyState()
    )[0]
    assert_close(step(within).to_dense(), within(grads.to_dense()))
    for across in (
        lambda g: g - jnp.median(g, 0),
        lambda g: jnp.tile(g[:1], (len(g), 1)),
        lambda g: g[g.argmax(1)],
    ):
        with pytest.raises(ValueError, match="mixes rows"):
            step(across)


def test_a_layer_that_picks_nothing_of_large_elements():
    assert not jn.layer_norm(np.float32([1e15, 1e15]), eps=0, where=np.zeros(2, bool)).any()


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
def test_inner_products_whose_terms_overflow(planned_as):
    points = np.float32([[-2e19, 3e19], [1, 0]])
    index, product = jn.k_nearest(np.float32([2e19, 2e19]), points, 1, metric="inner_product")
    assert index.tolist() == [0]
    assert_values(product, [2e38], 1e-5)
