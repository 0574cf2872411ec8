"""`clipped_grad` for large models: 16-bit products, `explain`, `materialise` and convolutions."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accelerator_form, assert_close, import_nnx, make_mesh, normal, wide
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from weight_uses import USES, batch_of

import jaxnorms
from jaxnorms import clipped_grad
from jaxnorms._core import floats
from jaxnorms._privacy import few_at_a_time, ghost_norms
from jaxnorms._privacy.term_sums import Box

pytestmark = pytest.mark.usefixtures("default_promotion")


def bilinear(w, a, b):
    """Its gradient is the sum of the outer products of the rows of `a` and `b`."""
    return jnp.sum((a @ w).astype(np.float32) * b)


private = clipped_grad(bilinear, 1.0, batch_argnums=(1, 2))
products = lambda a, b: np.einsum("eti,etj->eij", wide(a), wide(b))


def cancelling(rng, dtype, examples, positions, rows, columns):
    """All of a row's values have one sign, so that truncation errs the same way on each."""
    a = (1 + rng.random((examples, positions, rows))).astype(dtype)
    b = (1 + rng.random((examples, positions, columns))).astype(dtype)
    changed = rng.random(a[:, ::2].shape) < 10 ** rng.uniform(-4, 0, (examples, 1, 1))
    a[:, 1::2], b[:, 1::2] = np.where(changed, a[:, 1::2], a[:, ::2]), -b[:, ::2]
    return a, b


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_an_accelerator_sums_from_parts(dtype, rng):
    a, b = (normal(rng, (5, 4, size), dtype) for size in (600, 40))
    a[1, 2, 3], where = np.nan, np.arange(5) != 2
    sums, examples = accelerator_form(lambda *xs: private(*xs, where=where))(
        jnp.zeros((600, 40), dtype), a, b
    )
    kept = products(a, b)[[0, 3, 4]]
    norms, found = np.linalg.norm(kept, axis=(1, 2)), wide(examples.norms)[[0, 3, 4]]
    assert np.all(found >= norms) and np.all(found < 1.001 * norms)
    assert_close(sums, np.tensordot(1 / found, kept, 1), 3e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_bound_holds_for_parts(dtype, rng):
    a, b = cancelling(rng, dtype, 60, 4, 700, 9)
    if dtype == jnp.bfloat16:
        a = (a * 10 ** rng.uniform(0, 34, (60, 1, 1))).astype(dtype)
    one = lambda a, b: private(jnp.zeros((700, 9), dtype), a[None], b[None])[0]
    sums = accelerator_form(jax.vmap(one))(a, b)
    assert 0.99 < np.linalg.norm(wide(sums), axis=(1, 2)).max() <= 1.002


def truncating_product(x, y):
    """The worst tensor core that the proof allows. It adds four products at a time."""

    def truncated(values, largest):
        unit = 2.0 ** (np.frexp(largest)[1] - 24)
        return np.trunc(values / unit) * unit

    terms = np.einsum("gsrk,gtrk->kgrst", wide(x), wide(y))
    total = np.zeros_like(terms[:1])
    for first in range(0, len(terms), 4):
        block = np.concatenate([total, terms[first : first + 4]])
        total = truncated(block, abs(block).max(0)).sum(0, keepdims=True)
        total = truncated(total, total)
    return np.float32(total[0])


def test_the_margin_covers_sums_that_truncate(rng, monkeypatch, on_cpu):
    def product(spec, x, y):
        like = jax.eval_shape(functools.partial(ghost_norms.wide_product, spec), x, y)
        return jax.pure_callback(truncating_product, like, x, y, vmap_method="sequential")

    # The two rows of `a` differ only in values whose products are truncated away beside the first.
    a, b = np.ones((40, 2, 512), np.float16), np.zeros((40, 2, 511), np.float16)
    a[:, :, 1:] = 2.0**-11.5 * rng.uniform(0.5, 1, (40, 1, 1)) * np.array([[1], [-1]])
    b[:, :, 0] = [1, -1]
    true = np.linalg.norm(products(a, b), axis=(1, 2))
    monkeypatch.setattr(ghost_norms, "_narrow_product", product)

    def shortfall():
        jax.clear_caches()
        return (true / wide(jax.jit(private)(jnp.zeros((512, 511), a.dtype), a, b)[1].norms)).max()

    assert shortfall() <= 1
    monkeypatch.setattr(floats, "TENSOR_CORE_ROUNDINGS", 0)
    unguarded = shortfall()
    jax.clear_caches()
    assert unguarded > 1, "the data must be able to break a bound that has no margin"


def test_an_accelerator_gets_no_float32_product():
    loss = lambda w, x, i: USES["tied"][1](w, x, i).astype(np.float32).sum()
    args = (
        jnp.zeros((200, 16), jnp.bfloat16),
        jnp.zeros((6, 3, 16), jnp.bfloat16),
        jnp.zeros((6, 3), int),
    )
    program = jax.jit(clipped_grad(loss, 1.0, batch_argnums=(1, 2)))
    text = jax.export.export(program, platforms=["cuda"])(*args).mlir_module()
    operands = re.findall(r"dot_general.* : \(tensor<.*?x(\w+)>, ", text)
    assert operands and all(dtype.endswith("bf16") for dtype in operands)


def model(p, x, i):
    h = jnp.tanh((p["table"][i] + x) @ p["w"] + p["bias"])
    return jnp.sin(h @ jnp.tanh(p["squashed"])).sum() + (jnp.tile(h, (9, 1)) @ p["thin"]).sum()


SHAPES = {"bias": (16,), "squashed": (16, 16), "table": (20, 16), "thin": (16, 2), "w": (16, 16)}


def test_explain_on_shapes_alone():
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in SHAPES.items()}
    batch = map(jax.ShapeDtypeStruct, [(10**9, 3, 16), (10**9, 3), (10**9,)], ["f4", "i4", bool])
    x, i, where = batch
    explain = lambda **options: clipped_grad(model, 1.0, batch_argnums=(1, 2), **options).explain(
        params, x, i, where=where
    )
    _, bias, squashed, table, thin, w, total = explain().splitlines()
    assert re.search(r"materialised +64 +its gradient comes from `reduce_sum` at test_at_", bias)
    assert re.search(r"materialised +1,024 +its gradient comes from `\w+` at test_at_", squashed)
    assert re.search(r"materialised +128 +that is cheaper for `dot_general` at test_at_", thin)
    assert table.split()[1:] == ["rows", "204"] and w.split()[1:] == ["factored", "384"]
    assert total == f"total for {10**9} examples at once: {1804 * 10**9:,} bytes"
    text = explain(materialise=lambda path: path[0].key == "w", microbatch_size=2)
    assert "1,024  `materialise` chooses it" in text and text.endswith(": 4,888 bytes")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("branch", "`cond`"),
        ("strided", "`pad`"),
        ("two_layouts", "several layouts"),
        ("carried", "`scan`|`mul`|`dot_general`"),
        ("depthwise", "cheaper for `conv_general_dilated`"),
    ],
)
def test_explain_names_what_cannot_be_factored(name, reason, rng):
    shape, use, _ = USES[name]
    ours = clipped_grad(jax.jit(lambda *xs: use(*xs).sum()), 1.0, batch_argnums=(1, 2))
    assert re.search(reason, ours.explain(normal(rng, shape), *batch_of(rng)))


def test_a_materialised_leaf_has_an_exact_norm():
    a, b = np.zeros((2, 1, 2, 4), np.float32)
    a[0, :, 0], b[0, :, 0] = [131072, 131080], [1, -1]
    exact = clipped_grad(bilinear, 1.0, batch_argnums=(1, 2), materialise=True)
    assert exact(jnp.zeros((4, 4)), a, b)[1].norms == 8 < private(jnp.zeros((4, 4)), a, b)[1].norms


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("`materialise` chooses no float leaf", {"materialise": False}),
        ("`materialise` chooses no float leaf", {"materialise": lambda path: "z" in str(path)}),
        ("`materialise` is not a prefix", {"materialise": {"v": True}}),
        ("`materialise` gives 'w'", {"materialise": "w"}),
        ("also in `materialise`", {"materialise": True, "sparse": True}),
    ],
)
def test_a_bad_materialise(message, options):
    with pytest.raises((TypeError, ValueError), match=f"^clipped_grad: .*{message}"):
        clipped_grad(lambda p, i: p["w"][i], 1.0, **options)({"w": np.ones(3)}, np.arange(2))


def test_a_diff_state_is_pointed_to_the_recipe():
    state = import_nnx().DiffState(0, ...)
    for transform in (
        clipped_grad(jnp.dot, 1.0, state),
        jaxnorms.sparse_grad(jnp.dot, True, state),
    ):
        with pytest.raises(TypeError, match=r"nnx\.DiffState.*nnx\.split"):
            transform(np.ones(2), np.ones((3, 2)))


def test_a_stretch_of_a_sparse_table(rng):
    loss = lambda w, x, i: jnp.sin(w[4:][i] * x).sum() + jnp.sin(x @ w[10:18].T).sum()
    w, batch = normal(rng, (30, 16)), batch_of(rng)
    grads = jax.vmap(jax.grad(loss), (None, 0, 0))(w, *batch)
    sums, _ = clipped_grad(loss, np.inf, batch_argnums=(1, 2), sparse=True)(w, *batch)
    assert_close(sums.to_dense(), wide(grads).sum(0), 1e-5)


@pytest.mark.parametrize("name", ["fused_layers", "chunked", "small_groups"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_pieces_on_a_mesh(kind, name, rng):
    shape, use, _ = USES[name]
    if name == "chunked":  # On an Explicit mesh, indexing needs to be told its sharding.
        use = lambda w, x, i: jnp.stack(
            [(jaxnorms.embedding_lookup(w, 9 * i) * x) @ v.T for v in jnp.split(w, 2)]
        )
    ours = jax.jit(clipped_grad(lambda *xs: jnp.sin(use(*xs)).sum(), 1.0, batch_argnums=(1, 2)))
    w, batch = normal(rng, shape) / 4, batch_of(rng, 8)
    right = jax.device_get(ours(w, *batch))
    with jax.set_mesh(make_mesh(kind=kind)):
        assert_close(ours(jax.device_put(w, P()), *jax.device_put(batch, P("data"))), right, 1e-5)


@pytest.mark.parametrize("groups", [1, 4])
def test_convolutions_a_few_examples_at_a_time(groups, rng, monkeypatch):
    def loss(w, x):
        out = lax.conv_general_dilated(x[None], w, (1, 1), "SAME", feature_group_count=groups)
        return jnp.sin(out).sum()

    monkeypatch.setattr(few_at_a_time, "CACHED_VALUES", 15_000)  # three examples, of eleven
    w, x = normal(rng, (4, 4 // groups, 3, 3)), normal(rng, (11, 4, 8, 8))
    grads = wide(jax.jit(lambda x: lax.map(functools.partial(jax.grad(loss), w), x))(x[1:]))
    x[0, 1, 2, 3] = np.nan
    right = np.tensordot(1 / np.linalg.norm(grads.reshape(10, -1), axis=1), grads, 1)
    assert_close(jax.jit(clipped_grad(loss, 1.0))(w, x)[0], right, 1e-5)


@pytest.mark.parametrize(
    "layout", [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC"), ("WCNH", "IWOH", "CHWN")]
)
def test_convolutions_in_microbatches_have_their_channels_last(layout, rng, on_cpu):
    """Inside a loop, XLA's CPU backend takes a naive kernel for any other layout."""
    sized = lambda names, **sizes: tuple(sizes[name] for name in names)
    shapes = [sized(layout[1], H=3, W=2, I=2, O=4)] * 2
    ws, x = (
        [normal(rng, s) for s in shapes],
        normal(rng, (5, *sized(layout[0], N=1, C=4, H=7, W=6))),
    )

    @jax.jit
    def layer(x, w):
        numbers = (*layout[:2], layout[0])
        return jnp.sin(lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, numbers, 2))

    def loss(ws, x):
        out = lax.conv_general_dilated(
            layer(x, ws[0]), ws[1], (1, 1), "SAME", None, None, layout, 2
        )
        return jnp.sin(out).sum()

    program = jax.jit(clipped_grad(loss, np.inf, microbatch_size=2))
    right = jax.jit(jax.grad(lambda ws: sum(loss(ws, one) for one in x)))(ws)
    assert_close(program(ws, x)[0], right, 1e-5)
    layouts = set(re.findall(r"dim_numbers = (.*?\]->\[.*?\])", program.lower(ws, x).as_text()))
    assert layouts == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


def test_a_reshaped_box_has_the_same_elements():
    shapes = [(24,), (4, 6), (6, 4), (2, 1, 12), (2, 3, 4), (1, 24, 1)]
    for old, new in itertools.product(shapes, repeat=2):
        stretches = [itertools.combinations(range(size + 1), 2) for size in old]
        for corners in itertools.product(*stretches):
            box = Box.between(*zip(*corners, strict=True), old)
            if found := box.reshaped(new):
                elements = (np.arange(24).reshape(b.within)[b.slices].ravel() for b in (box, found))
                np.testing.assert_array_equal(*elements)
            else:
                assert old != new and box.shape != old


def summed(loss, w, *batch):
    places = tuple(range(1, len(batch) + 1))
    return jax.jit(clipped_grad(loss, np.inf, batch_argnums=places))(w, *batch)[0]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_an_index_does_not_wrap_in_its_own_dtype(dtype):
    for read in (lax.dynamic_index_in_dim, lambda w, i: w[i]):
        loss = lambda w, i, read=read: read(w, i).sum()
        found = summed(loss, np.ones((300, 2), np.float32), np.array([5, 100, 200], dtype))
        assert np.flatnonzero(found[:, 0]).tolist() == [5, 100, 200]


def with_backward_step(step, shape):
    """A loss whose gradient is `step` of the outer product of two vectors."""

    @jax.custom_vjp
    def loss(w, a, b):
        return w.sum()

    backward = lambda saved, g: (step((g * saved[0]).T @ saved[1]).reshape(shape), None, None)
    loss.defvjp(lambda w, a, b: (w.sum(), (a, b)), backward)
    return loss


def test_a_broadcast_that_transposes():
    loss = with_backward_step(lambda g: lax.broadcast_in_dim(g, (4, 2), (1, 0)), (8,))
    found = summed(loss, np.ones(8, np.float32), np.ones((1, 1, 2), "f4"), np.float32([[range(4)]]))
    assert_close(found, np.array([0, 0, 1, 1, 2, 2, 3, 3]))


def drawn_step(rng, shape):
    """A linear step in one of its forms, for an array of this shape."""
    order, axis = rng.permutation(len(shape)).tolist(), int(rng.integers(len(shape)))
    cut = int(rng.integers(shape[axis]))
    edges = [(1, -cut, 0) if i == axis else (0, 0, 0) for i in range(len(shape))]
    factor = normal(rng, [n if i == axis else 1 for i, n in enumerate(shape)])
    spread = [shape[order.index(i)] for i in range(len(shape))]
    return rng.choice([
        lambda x: x.transpose(order),
        lambda x: lax.broadcast_in_dim(x, (*spread, 1), order),
        lambda x: lax.reshape(x, (x.size // shape[axis], shape[axis]), order),
        lambda x: x.reshape(2, -1) if x.size % 2 == 0 else x[None],
        lambda x: lax.slice_in_dim(x, cut, None, axis=axis),
        lambda x: lax.dynamic_slice_in_dim(x, np.uint8(200), cut + 1, axis),
        lambda x: lax.pad(x, np.float32(0), edges),
        lambda x: jnp.concatenate([x, -x], axis),
        lambda x: jnp.stack([x, x / 2], axis),
        lambda x: x * factor,
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(24))
def test_drawn_linear_steps(seed):
    rng, steps, like = np.random.default_rng(seed), [], jax.ShapeDtypeStruct((6, 8), np.float32)
    for _ in range(4):
        steps.append(drawn_step(rng, like.shape))
        like = jax.eval_shape(steps[-1], like)
    chain = lambda g: functools.reduce(lambda x, step: step(x), steps, g)
    a, b = normal(rng, (3, 1, 6)), normal(rng, (3, 1, 8))
    found = summed(with_backward_step(chain, like.shape), np.ones(like.shape, np.float32), a, b)
    assert_close(found, chain(np.float32(products(a, b).sum(0))), 1e-5)


def test_a_bfloat16_matrix_beside_a_float64_scalar(x64, rng):
    loss = lambda p, a, b: bilinear(p[0], a, b) + 3 * p[1]
    a, b = normal(rng, (2, 5, 2, 16), jnp.bfloat16)
    found = summed(loss, [jnp.zeros((16, 16), jnp.bfloat16), np.float64(1)], a, b)
    assert_close(found, [products(a, b).sum(0), 15], 1e-4)


LONG_PROGRAMS = {
    "taps": (lambda w, x: lax.conv(x[None], w, (1,), "VALID"), (8, 2, 1024), (2, 1030)),
    "widths": (
        lambda w, x: jnp.concatenate([x[:, :k] @ w[:k, :k] for k in range(8, 104, 8)], 1),
        (96, 96),
        (2, 96),
    ),
}


@pytest.mark.parametrize("name", LONG_PROGRAMS)
def test_the_program_stays_near_that_of_materialising(name, rng):
    use, *shapes = LONG_PROGRAMS[name]
    loss = lambda w, x: jnp.sin(use(w, x)).sum()
    w, x = normal(rng, shapes[0]) / 32, normal(rng, (4, *shapes[1]))
    plain = lambda w, x: jaxnorms.clipped_sum(jax.vmap(jax.grad(loss), (None, 0))(w, x), np.inf)[0]
    lines = lambda fun: jax.jit(fun).lower(w, x).as_text().count("\n")
    assert lines(clipped_grad(loss, 1.0)) < 3 * lines(plain)
    assert_close(summed(loss, w, x), jax.jit(plain)(w, x), 1e-5)


@pytest.mark.parametrize("groups", [1, 32])
def test_an_accelerator_holds_no_patches_of_a_small_kernel(groups, rng):
    def loss(w, x):
        return jnp.sin(
            lax.conv_general_dilated(x[None], w, (1, 1), "SAME", None, None, None, groups)
        ).sum()

    w, x = (
        normal(rng, (32 if groups > 1 else 2, 32 // groups, 7, 7)) / 9,
        normal(rng, (3, 32, 6, 6)),
    )
    ours = jax.jit(clipped_grad(loss, np.inf))
    text = jax.export.export(ours, platforms=["cuda"])(w, x).mlir_module()
    sizes = [np.prod([*map(int, s.split("x"))]) for s in re.findall(r"tensor<([\dx]+)xf32>", text)]
    assert max(sizes) <= 3 * max(w.size, x[0].size)
    right = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, x).sum())(w)
    assert_close(accelerator_form(ours)(w, x)[0], right, 1e-5)


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 1.005), (jnp.bfloat16, 1.02)])
@pytest.mark.parametrize("width", [768, 2048])
def test_the_margin_of_512_independent_positions(width, dtype, most, rng):
    a, b = normal(rng, (2, 1, 512, width), dtype)
    (norm,) = jax.jit(private)(jnp.zeros((width, width), dtype), a, b)[1].norms
    assert 1 <= norm / np.linalg.norm(wide(a[0]).T @ wide(b[0])) <= most
