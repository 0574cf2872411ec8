"""Independence: in one program, no slice's result changes by a bit when another slice does.

An op that keeps no axis gets one from `vmap`. `JAXNORMS_TEST_ALL=1` draws more programs.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEST_ALL, accelerator_form, isas, make_mesh, normal, seeded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ops_table import OPS

import jaxnorms

pytestmark = pytest.mark.usefixtures("default_promotion")

# Each makes the operand, of which `b` sets the size. XLA rounds them differently as it fuses them.
PRODUCERS = {
    "stored": lambda a, b: b,
    "product": lambda a, b: jnp.tanh(a) * b,
    "offset": lambda a, b: (a * b + 3000) - 3000,
    "helper": jax.jit(lambda a, b: jax.nn.gelu(a) * b - b),
}
CHANGES = [0, 1e-30, 1e30, 3e38, np.inf, np.nan]


def _on_a_mesh(fun):
    compiled = jax.jit(fun)
    return lambda *args: compiled(*jax.device_put(args, NamedSharding(make_mesh((2,)), P())))


PLACES = {
    "jit": jax.jit,
    "mesh": _on_a_mesh,
    "accelerator": lambda fun: jax.jit(accelerator_form(fun)),
}


def programs():
    for op, number in itertools.product(OPS, range(10 if TEST_ALL else 2)):
        rng = seeded(op.name, number)
        drawn = [
            rng.choice(list(PRODUCERS)),
            rng.choice(["float32", "bfloat16"]),
            rng.choice([*PLACES, "jit"]),
            rng.choice(["tiny", "cached", "large", "long"]),
        ]
        # The first program of each op takes the route that makes an operand again.
        drawn = drawn if number else ["product", "float32", "jit", "long"]
        yield pytest.param(op, *drawn, id="-".join([op.name, *drawn]))


def bits_without(index, x, axis=0):
    return np.delete(np.asarray(x), index, axis).tobytes()


@pytest.mark.parametrize(
    ("op", "producer", "dtype", "place", "planned_as"), list(programs()), indirect=["planned_as"]
)
def test_other_slices_keep_their_bits(op, producer, dtype, place, planned_as):
    rng, op = seeded(op.name, producer, dtype), op.resized(12, 13 if planned_as == "large" else 37)
    (at, axis), batch = op.kept or (0, 0), () if op.kept else (3,)
    args = [np.asarray(x).astype(dtype) for x in op.args()]
    a, b = normal(rng, (2, *batch, *args[at].shape), dtype)

    def fun(a, b):
        call = lambda x: op(*args[:at], x, *args[at + 1 :])
        return (call if op.kept else jax.vmap(call))(PRODUCERS[producer](a, b))

    def run(a, b):
        out, pullback = jax.vjp(fun, a, b)
        douts = jax.tree.map(lambda x: normal(seeded(x.shape), x.shape, x.dtype), out)
        return jax.tree.leaves(out), pullback(douts)

    # A program that takes no gradient fuses more, and so takes other routes.
    alone, with_gradient = PLACES[place](fun), PLACES[place](run)

    def others(b, index):
        results, gradients = with_gradient(a, b)
        results += jax.tree.leaves(alone(a, b))
        return [bits_without(index, x) for x in results] + [
            bits_without(index, x, axis) for x in gradients
        ]

    for value in CHANGES:
        index, changed = rng.integers(b.shape[axis]), b.copy()
        np.moveaxis(changed, axis, 0)[index] = value
        assert others(changed, index) == others(b, index), f"a slice of {value} changed another"


def test_a_row_of_zeros_among_large_rows(rng):
    a, b = normal(rng, (2, 1024, 1024), jnp.bfloat16)
    norms = jax.jit(lambda a, b: jaxnorms.l2_norm(jnp.tanh(a) * b, 1, dtype=np.float32))
    before = np.asarray(norms(a, b))
    b[0] = 0
    np.testing.assert_array_equal(norms(a, b), [0, *before[1:]])


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
def test_a_pair_does_not_depend_on_other_points(planned_as, rng):
    x, y = normal(rng, (2, 20, 9))
    distances = jax.jit(lambda x, y: jaxnorms.pairwise_distance(x, y))
    before = bits_without(0, distances(x, y), 1)
    for y[0] in CHANGES:
        assert bits_without(0, distances(x, y), 1) == before


@pytest.mark.usefixtures("beyond_tiny")
@pytest.mark.parametrize("length", [3, 6, 7, 13, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_slice_that_is_summed_again_changes_no_other(length, axis, rng):
    x, y = (np.moveaxis(v, 1, axis) for v in normal(rng, (2, 200, length)))
    ops = jaxnorms.l2_norm, jaxnorms.reduce_mean, lambda x, axis: jaxnorms.lp_norm(x, 3, axis)
    run = jax.jit(lambda x: [jaxnorms.l2_distance(x, y * x, axis), *(op(x, axis) for op in ops)])
    for _ in isas():
        before, changed = [bits_without(0, v) for v in run(x)], x.copy()
        for np.moveaxis(changed, axis, 1)[0] in CHANGES:
            assert [bits_without(0, v) for v in run(changed)] == before
