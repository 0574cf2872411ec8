"""One meaning: an op gives the float64 result, however its operands arrive and wherever it runs.

The data is near overflow and underflow. Each op meets every way to arrive and every place, and
those meet each other over the ops. It also meets stacks of wrappers that are drawn from a seed.
`JAXNORMS_TEST_ALL=1` runs all the combinations, and more stacks.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEST_ALL, accelerator_form, make_mesh, seeded, slow_if, wide
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from references import REFERENCES

import jaxnorms

SHAPE = (4, 3)
TINY, LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
ROUNDING = np.float32(1.05)
EXPONENTS = [-126, -120, -100, -70, -63, -40, -34, -20, 0, 3, 20, 48, 63, 74, 100, 106, 120, 124]


def draw(rng, shape, exponents):
    """Rows of sizes from 1e-38 to 3e38, and some of zeros. They are exact in bfloat16."""
    exponent = rng.choice(exponents, (*shape[:1], 1) if shape else ())
    size = 2.0**exponent * (1 + rng.integers(8, size=exponent.shape) / 8 * (exponent > -126))
    if not shape:
        return np.float32(size * rng.integers(1, 9))
    whole = rng.integers(1, 9, shape) * rng.choice([-1, 1], shape)
    return np.float32(whole * size * (rng.random(size.shape) > 0.15))


def inputs(rng, op, arrival):
    """Arguments, and the operands that `ARRIVALS` makes of them."""
    shift = {"large_factor": 50, "small_factor": -50}.get(arrival, 0)
    exponents = [e for e in EXPONENTS if -126 <= e - shift <= 124]
    if rng.random() < 0.5:  # sizes that are alike, so that the smaller ones matter
        first = rng.integers(len(exponents) - 1)
        exponents = exponents[first : first + 2]
    y_is_matrix = op.y == "points" or (op.y == "array" and arrival != "python_scalar")
    x, y = draw(rng, SHAPE, exponents), draw(rng, SHAPE if y_is_matrix else (), exponents)
    if arrival == "rounded_product":  # One of the points equals a product only once it is rounded.
        product = ROUNDING * x
        y = np.concatenate([product[:1], y[1:]]) if op.y == "points" else y
        return (x, y), (product, y)
    if arrival == "broadcast":
        x = np.repeat(x[:, :1], SHAPE[1], 1)
    convert = {
        "cast": lambda v: v.astype(jnp.bfloat16),
        "broadcast": lambda v: v[:, :1] if v is x else v,
    }.get(arrival, lambda v: np.float32(v * 2.0**-shift))
    return (convert(x), convert(y)), (x, y)


# Each maps the program's arguments, and the operands as constants, to the operands.
ARRIVALS = {
    "argument": lambda args, _: args,
    "constant": lambda _, constants: tuple(map(jnp.asarray, constants)),
    "python_scalar": lambda args, constants: (
        args[0],
        float(constants[1]) if not constants[1].ndim else args[1],
    ),
    "large_factor": lambda args, _: tuple(v * 2.0**50 for v in args),
    "small_factor": lambda args, _: tuple(v * 2.0**-50 for v in args),
    "cast": lambda args, _: tuple(v.astype(np.float32) for v in args),
    "broadcast": lambda args, _: (jnp.broadcast_to(args[0], SHAPE), args[1]),
}


def _partitioned(fun):
    split = lambda v: NamedSharding(make_mesh(), P("data") if np.shape(v)[:1] == SHAPE[:1] else P())
    compiled = jax.jit(fun)
    return lambda *args: compiled(*jax.device_put(args, jax.tree.map(split, args)))


def _exported(fun):
    return lambda *args: jax.export.export(jax.jit(fun))(*args).call(*args)


def _scanned(fun):
    once = lambda *args: jax.lax.map(
        lambda a: fun(*a), jax.tree.map(lambda v: jnp.stack([v, v]), args)
    )
    return jax.jit(lambda *args: jax.tree.map(lambda v: v[1], once(*args)))


def _same(fun):
    return fun


# What goes around the op, inside its derivatives, and what goes around the whole program.
PLACES = {
    "eager": (_same, _same),
    "jit": (_same, jax.jit),
    "grad_of_jit": (jax.jit, _same),
    "scan": (_same, _scanned),
    "checkpoint": (jax.checkpoint, jax.jit),
    "exported": (_same, lambda fun: jax.jit(_exported(fun))),
    "accelerator": (_same, lambda fun: jax.jit(accelerator_form(fun))),
    "partitioned": (_same, _partitioned),
}


def combinations():
    arrivals, places = list(ARRIVALS), list(PLACES)
    for k, op in enumerate(REFERENCES):
        pairs = [(arrivals[(i + k) % len(arrivals)], place) for i, place in enumerate(places)]
        if TEST_ALL:
            pairs = itertools.product(arrivals, places)
        for i, (arrival, place) in enumerate(pairs):
            size = ["tiny", "cached", "large"][(i + k) % 3]
            name, marks = (
                f"{op.name}-{arrival}-{place}-{size}",
                slow_if((i + k) % 2 and not TEST_ALL),
            )
            yield pytest.param(op, arrival, place, size, id=name, marks=marks)


def assert_rows_close(found, right, scale, what):
    """Each row at its own scale, wherever that fits float32."""
    scale = scale.max(1, keepdims=True) if scale.ndim == 2 else scale
    close = abs(wide(found) - right) <= 4e-6 * scale + 16 * TINY
    assert np.all(close | (scale > LARGEST * 0.999)), f"{what}\n{found}\nis not\n{right}"


def check(op, operands, dout, tangents, results):
    x, y = map(wide, operands)
    if op.flushes(x, y):
        return
    value = op.value(x, y)
    note = f"for\n{x}\nand\n{y}\n"
    rows = [op.pullback(x, y, g.reshape(value.shape)) for g in np.eye(value.size)]
    jacobians = [np.reshape(part, (value.size, -1)) for part in zip(*rows, strict=True)]

    out, gradients, twin_out, tangent = results
    for found in (out, twin_out):
        assert_rows_close(found, value, abs(value), note + "the value")
    # What overflows on the way to a gradient leaves the sums that it enters without meaning.
    if max(abs(j).max() for j in jacobians) > LARGEST / 16:
        return
    for found, jacobian in zip(gradients, jacobians, strict=True):
        right, scale = (f(dout.ravel()) @ f(jacobian) for f in (wide, lambda v: abs(wide(v))))
        assert_rows_close(
            found, *(v.reshape(np.shape(found)) for v in (right, scale)), note + "the gradient"
        )
    right, scale = (
        sum(f(j) @ f(t.ravel()) for j, t in zip(jacobians, tangents, strict=True)).reshape(
            value.shape
        )
        for f in (wide, lambda v: abs(wide(v)))
    )
    assert_rows_close(tangent, right, scale, note + "the tangent")


@pytest.mark.parametrize(
    ("op", "arrival", "place", "planned_as"), list(combinations()), indirect=["planned_as"]
)
def test_values_and_derivatives(op, arrival, place, planned_as):
    compare(op, arrival, *PLACES[place], seeded(op.name, arrival, place))


def compare(op, arrival, around_op, around_program, rng):
    arrive = (ARRIVALS | COMPUTED)[arrival]
    ours = around_op(lambda x, y: op.call(jaxnorms, x, y))

    def program(constants):
        def run(args, dout, tangents):
            operands = arrive(args, constants)
            out, pullback = jax.vjp(ours, *operands)
            return out, pullback(dout), *jax.jvp(ours, operands, tangents)

        return around_program(run)

    # A constant is part of the program, so each one costs a compilation.
    baked = arrival in ("constant", "python_scalar")
    compiled = program(None)
    for _ in range(2 if baked else 30):
        args, operands = inputs(rng, op, arrival)
        shapes = op.value(*map(wide, operands)).shape, *map(np.shape, operands)
        dout, *tangents = (
            np.float32(rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)) for shape in shapes
        )
        results = (program(operands) if baked else compiled)(args, dout, tuple(tangents))
        check(op, operands, dout, tangents, results)
    if baked or op.name == "clipped_sum":  # That one leaves out an example that holds NaN.
        return
    for row in range(SHAPE[0]):
        x = args[0].copy()
        x[row, 0] = np.nan
        spoiled = np.isnan(op.value(wide(np.broadcast_to(x, SHAPE)), wide(operands[1])))
        out, _, twin_out, _ = compiled((x, args[1]), dout, tuple(tangents))
        assert np.isnan(out)[spoiled].all() and np.isnan(twin_out)[spoiled].all()


def _jit_named(name):
    def wrap(fun):
        named = lambda *args: fun(*args)
        named.__name__ = name
        return jax.jit(named)

    return wrap


def _in_a_branch(fun):
    zeros = lambda *args: jnp.zeros_like(fun(*args))
    return lambda x, y: jax.lax.cond(jnp.all(y == y), fun, zeros, x, y)


def _mapped(over):
    return lambda fun: lambda x, y: over(lambda x: fun(x, y), jnp.stack([x, x]))[1]


# Each puts something between an op and its operands. Some of the names are those of JAX's own
# functions, or start as they do.
WRAPPERS = {
    **{name: _jit_named(name) for name in ("loss", "main_loss", "main", "cond", "closed_call")},
    "checkpoint": jax.checkpoint,
    "branch": _in_a_branch,
    "scan": _mapped(jax.lax.map),
    "vmap": _mapped(lambda fun, xs: jax.vmap(fun)(xs)),
    "take": lambda fun: lambda x, y: fun(jnp.take(x, np.arange(SHAPE[0]), 0), y),
}
COMPUTED = {"rounded_product": lambda args, _: (ROUNDING * args[0], args[1])}


def stacks():
    for op, number in itertools.product(REFERENCES, range(8 if TEST_ALL else 2)):
        rng = seeded(op.name, number)
        wrappers = list(rng.choice(list(WRAPPERS), rng.integers(1, 4)))
        place = "partitioned" if number % 2 else "jit"
        arrival = rng.choice(["argument", "large_factor", "small_factor"])
        size = rng.choice(["tiny", "cached", "large", "long"])
        if number == 1:  # Every op meets a reduction across devices, which `take` would spare it.
            wrappers, size = [name for name in wrappers if name != "take"], "cached"
        if number == 0:  # Every op meets a large operand that it cannot see, at full range.
            wrappers[0], size = rng.choice(["loss", "checkpoint", "take"]), "long"
            arrival = "rounded_product" if op.y == "points" else "argument"
        name = "-".join([op.name, arrival, *wrappers, place, size])
        yield pytest.param(op, arrival, wrappers, place, size, id=name)


@pytest.mark.parametrize(
    ("op", "arrival", "wrappers", "place", "planned_as"), list(stacks()), indirect=["planned_as"]
)
def test_wrappers(op, arrival, wrappers, place, planned_as):
    around_op = lambda fun: functools.reduce(lambda f, name: WRAPPERS[name](f), wrappers, fun)
    compare(op, arrival, around_op, PLACES[place][1], seeded(op.name, *wrappers))


@pytest.mark.parametrize("planned_as", ["tiny", "large"], indirect=True)
@pytest.mark.parametrize("method", ["exact", "matmul"])
@pytest.mark.parametrize("place", ["jit", "accelerator", "partitioned"])
def test_nearest(place, method, planned_as, rng):
    search = PLACES[place][1](lambda x, codes: jaxnorms.nearest(x, codes, method=method)[0])
    for _ in range(60):
        first = rng.integers(len(EXPONENTS) - 1)
        x, codes = (
            draw(rng, (n, 3), EXPONENTS[first : first + rng.choice([1, 9])]) for n in (12, 9)
        )
        distances = np.sum((wide(x)[:, None] - wide(codes)) ** 2, -1)
        chosen = distances[np.arange(12), search(x, codes)]
        slack = 1e-6 * (method == "matmul") * np.sum(wide(x) ** 2, 1)
        assert np.all(chosen <= distances.min(1) * (1 + 1e-5) + 4 * slack), (x, codes)
