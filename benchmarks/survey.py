"""Times every family of ops on a GPU, beside plain JAX, our own XLA forms and eager PyTorch.

    python benchmarks/survey.py FILE [WORD ...]

It adds a line of JSON for each cell to the file, with the time of every kernel, and leaves out the
cells that are there already. With words, it takes the cells that have one of them. On a CPU it
shrinks every array, which only shows that the programs run.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import private
from formulas import ROW_OPS, broadcast_distances, log_uniform, wide, with_vjp
from kernel_times import Arg, Cell, measure
from search import top_k
from timing import Row, cell, geometric_mean, table
from whole_steps import UPDATES, update

import jaxnorms
import jaxnorms.optim

REHEARSAL = jax.default_backend() == "cpu"


def sized(*shape: int) -> tuple[int, ...]:
    return tuple(min(size, 64) for size in shape) if REHEARSAL else shape


def alone_and_with_vjp(
    family: str, name: str, args: tuple[Arg, ...], ours: Any, plain: Any, peer: Any = None
) -> Iterator[Cell]:
    """`peer` maps `torch` and the arguments to the result."""

    def torch_vjp(torch: Any, dout: Any, *xs: Any) -> Any:
        xs = tuple(x.detach().requires_grad_() for x in xs)
        return lambda: torch.autograd.grad(peer(torch, *xs), xs, dout)

    forms = {"ours": ours, "plain": plain}
    yield Cell(family, name, args, forms, peer and (lambda *xs: lambda: peer(*xs)))
    out = jax.eval_shape(ours, *(arg.type() for arg in args))
    forms = {key: functools.partial(with_vjp, form) for key, form in forms.items()}
    args = Arg(out.shape, out.dtype), *args
    yield Cell(f"{family} with the VJP", name, args, forms, peer and torch_vjp)


def _flax_form(x: Any, scale: Any, bias: Any, axes: Any = -1) -> Any:
    """The variance is a difference of two means, which takes one read."""
    mean, squares = (v.mean(axes, keepdims=True) for v in (wide(x), jnp.square(wide(x))))
    gain = jax.lax.rsqrt(jnp.maximum(squares - mean * mean, 0) + 1e-6) * scale
    return ((wide(x) - mean) * gain + bias).astype(x.dtype)


_functional = lambda torch: torch.nn.functional
_norm = lambda torch, *args, **options: torch.linalg.vector_norm(*args, **options)
# For some of `ROW_OPS`, the family and PyTorch's form.
OF_ROWS = {
    "l1_norm": ("reductions", lambda t, x: _norm(t, x, 1)),
    "squared_l2_distance": ("reductions", lambda t, x, y: (x - y).square().sum(1)),
    "reduce_mean": ("reductions", lambda t, x: x.mean()),
    "l2_norm of rows": ("reductions", lambda t, x: _norm(t, x, dim=1)),
    "clip": ("the clip of an array", lambda t, x: x * t.clamp(2 / _norm(t, x), max=1)),
    "clip of rows": ("clips and unit vectors of rows", lambda t, x: x.renorm(2, 0, 2.0)),
    "l2_normalize": ("clips and unit vectors of rows", lambda t, x: _functional(t).normalize(x)),
    "rms_norm": ("layers of rows", lambda t, x, w: _functional(t).rms_norm(x, w.shape, w, 1e-6)),
    "layer_norm": (
        "layers of rows",
        lambda t, x, w, b: _functional(t).layer_norm(x, w.shape, w, b, 1e-6),
    ),
}


def matrices(rng: np.random.Generator) -> Iterator[Cell]:
    """The kernels were tuned on the first three shapes."""
    shapes = [(32768, 4096, "bfloat16"), (65536, 768, "float32"), (1_000_000, 128, "bfloat16")]
    shapes += [(2048, 65536, "bfloat16"), (8_000_000, 3, "float32"), (256, 512, "float32")]
    for dtype in ("bfloat16", "float16", "float32"):
        columns = log_uniform(rng, 8, 16384)
        shapes.append((log_uniform(rng, 1e7, 1e8) // columns, columns, dtype))
    for *shape, dtype in shapes:
        for name, (family, peer) in OF_ROWS.items():
            ours, plain, ranks = ROW_OPS[name]
            others = (Arg(sized(*shape[-rank:]), dtype, shift=1) for rank in ranks)
            args = Arg(sized(*shape), dtype, shift=0.25), *others
            plain = _flax_form if name == "layer_norm" else plain
            yield from alone_and_with_vjp(
                family, f"{name} {shape} {dtype}", args, ours, plain, peer
            )


def images(rng: np.random.Generator) -> Iterator[Cell]:
    def plain_groups(x: Any, *weights: Any) -> Any:
        grouped = (v.reshape(*v.shape[:-1], 32, -1) for v in (x, *weights))
        return _flax_form(*grouped, (1, 2, 4)).reshape(x.shape)

    def torch_batch(torch: Any, x: Any, *weights: Any) -> Any:
        return (
            _functional(torch).batch_norm(x.movedim(3, 1), None, None, *weights, True).movedim(1, 3)
        )

    def torch_groups(torch: Any, x: Any, *weights: Any) -> Any:
        narrow = (w.to(x.dtype) for w in weights)
        return _functional(torch).group_norm(x.movedim(3, 1), 32, *narrow).movedim(1, 3)

    layers = {
        "batch_norm": (
            lambda *xs: jaxnorms.batch_norm(*xs)[0],
            functools.partial(_flax_form, axes=(0, 1, 2)),
            torch_batch,
        ),
        "group_norm": (lambda x, *w: jaxnorms.group_norm(x, 32, *w), plain_groups, torch_groups),
    }
    side, channels = log_uniform(rng, 7, 56), 32 * log_uniform(rng, 2, 32)
    shapes = [(256, 56, 56, 64, "bfloat16"), (32, 64, 64, 320, "bfloat16")]
    shapes += [(128, 14, 14, 1024, "float32"), (64, side, side, channels, "bfloat16")]
    for *shape, dtype in shapes:
        x = Arg((2, 4, 4, 64) if REHEARSAL else tuple(shape), dtype, shift=0.3)
        args = x, Arg(x.shape[-1:], shift=1), Arg(x.shape[-1:])
        for name, forms in layers.items():
            yield from alone_and_with_vjp("images", f"{name} {shape} {dtype}", args, *forms)


def distances(rng: np.random.Generator) -> Iterator[Cell]:
    plain, peer = lambda x, y: jnp.sqrt(broadcast_distances(x, y)), lambda t, x, y: t.cdist(x, y)
    drawn = [log_uniform(rng, *limits) for limits in [(500, 4000), (500, 4000), (9, 300)]]
    for n, m, features in [(8192, 8192, 3), (2048, 2048, 768), drawn]:
        args = Arg(sized(n, features)), Arg(sized(m, features))
        name = f"{n} x {m} x {features}"
        yield from alone_and_with_vjp(
            "distances", name, args, jaxnorms.pairwise_distance, plain, peer
        )

    chamfer = lambda least: jax.vmap(lambda a, b: least(a, b).mean() + least(b, a).mean())
    forms = (
        chamfer(lambda *xs: jaxnorms.nearest(*xs)[1]),
        chamfer(lambda *xs: broadcast_distances(*xs).min(1)),
    )
    clouds = (Arg(sized(32, 4096, 3)),) * 2
    yield Cell(
        "the Chamfer distance",
        "32 x 4096 x 3",
        clouds,
        dict(zip(("ours", "plain"), forms, strict=True)),
    )

    searches = [(10, 1024, 1_000_000, 128), (100, 512, 200_000, 768), (10, 1, 1_000_000, 128)]
    for k, n, m, features in [*searches, (1, 65_536, 8192, 64), (16, 32768, 32768, 3)]:
        (k,), args = sized(k), (Arg(sized(n, features)), Arg(sized(m, features)))
        exact = jax.default_matmul_precision("highest")(functools.partial(top_k, k))
        forms = {
            "ours": lambda *xs, k=k: jaxnorms.k_nearest(*xs, k)[1],
            "plain": lambda *xs, f=exact: f(*xs)[1],
        }
        peer = lambda t, x, y, k=k: lambda: t.topk(t.addmm(-(y * y).sum(1), x, y.T, alpha=2), k)
        yield Cell("searches", f"{k} of {n} x {m} x {features}", args, forms, peer)


def _step(
    family: str, name: str, args: Any, optimizers: Any, gradients: Any, peer: Any = None
) -> Cell:
    """Our optimizer and gradient come first, and then the plain ones."""
    forms, states = {}, {}
    for key, optimizer, gradient in zip(("ours", "plain"), optimizers, gradients, strict=True):
        forms[key] = lambda state, *xs, o=optimizer, g=gradient: update(o, state, g(state[0], *xs))
        states[key] = lambda params, o=optimizer: (params, o.init(params))
    return Cell(family, name, args, forms, peer, states, checked=False)


def tables(_: np.random.Generator) -> Iterator[Cell]:
    height, width = sized(4_000_000, 128)

    def clip_by_hand(ids: Any, values: Any) -> Any:
        _, places = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=height)
        return ROW_OPS["clip"][1](jax.ops.segment_sum(values, places, ids.size))

    def torch_clip(torch: Any, ids: Any, values: Any) -> Any:
        merged = lambda: torch.sparse_coo_tensor(
            ids[None].long(), values, (height, width)
        ).coalesce()
        return lambda: OF_ROWS["clip"][1](torch, merged().values())

    def torch_adam(torch: Any, table: Any, ids: Any) -> Any:
        table = torch.nn.Parameter(table.clone())
        optimizer = torch.optim.SparseAdam([table])
        bags = lambda: _functional(torch).embedding_bag(ids, table, mode="sum", sparse=True)
        return lambda: (optimizer.zero_grad(), bags().sin().sum().backward(), optimizer.step())

    clip = lambda *xs: jaxnorms.clip_by_norm(jaxnorms.SelectedRows(*xs, height), 2.0).values
    bags = {"ours": jaxnorms.embedding_bag, "plain": lambda table, ids: wide(table)[ids].sum(1)}
    losses = {key: lambda *xs, bag=bag: jnp.sin(bag(*xs)).sum() for key, bag in bags.items()}
    torch_bag = lambda t, table, ids: lambda: _functional(t).embedding_bag(ids, table, mode="sum")
    for name in ("uniform", "Zipf"):
        ids = functools.partial(Arg, below=height, zipf=name == "Zipf")
        args = ids(sized(262_144)), Arg(sized(262_144, width))
        yield Cell(
            "the clip of SelectedRows",
            name,
            args,
            {"ours": clip, "plain": clip_by_hand},
            torch_clip,
        )
        args = Arg((height, width)), ids(sized(16384, 32))
        yield Cell("a bag", name, args, bags, torch_bag)
        adams = jaxnorms.optim.lazy(optax.adam(1e-3)), optax.adam(1e-3)
        gradients = jaxnorms.sparse_grad(losses["ours"], True), jax.grad(losses["plain"])
        yield _step("a sparse Adam step", name, args, adams, gradients, torch_adam)
        for dtype in ("float32", "bfloat16"):
            dense = {key: jax.grad(loss) for key, loss in losses.items()}
            operands = Arg((height, width), dtype, scale=0.01), args[1]
            yield Cell("a table's dense gradient", f"{name} {dtype}", operands, dense)


def whole_models(_: np.random.Generator) -> Iterator[Cell]:
    tree = [
        Arg(sized(*shape), scale=0.02) for shape in models.gpt2_shapes()[: 8 if REHEARSAL else None]
    ]
    yield Cell(
        "GPT-2's tree", "norm", (tree,), {"ours": jaxnorms.global_norm, "plain": optax.tree.norm}
    )
    for name, optimizers in UPDATES.items():
        yield _step("GPT-2's tree", name, (tree, tree), optimizers, [lambda _, grads: grads] * 2)

    sizes = models.Sizes(*((128, 2, 256) if REHEARSAL else (1024, 8, 32768)), jnp.bfloat16)
    length, batch = (8, 4) if REHEARSAL else (256, 32)
    zeros = lambda *shape, seed: jnp.zeros(shape)
    make = functools.partial(
        models.transformer, length, batch, scan=True, sizes=sizes, weights=zeros
    )
    (params, _, ours), (*_, plain) = make(norm=jaxnorms.layer_norm), make(norm=_flax_form)
    params = jax.tree.map(lambda x: Arg(x.shape, x.dtype, scale=0.02), params)
    args = params, Arg((batch, length + 1), below=sizes.words)
    forms = {
        "ours": functools.partial(private.ordinary, ours),
        "plain": functools.partial(private.ordinary, plain),
    }
    yield Cell("a transformer's gradient", "with layer_norm", args, forms, checked=False)
    forms = {
        "ours": functools.partial(private.ours, plain),
        "plain": functools.partial(private.all_at_once, plain),
    }
    yield Cell("a transformer's gradient", "clipped_grad", args, forms, checked=False)


def summarised(rows: list[Row]) -> Iterator[Row]:
    """Each family's geometric mean over each peer, with its worst cell."""
    for family in dict.fromkeys(row["family"] for row in rows):
        own = [row for row in rows if row["family"] == family]
        peers = dict.fromkeys(key for row in own for key in row if key.startswith("over "))
        ratios = {key: [row[key] for row in own if key in row] for key in peers}
        yield {"work": family} | {
            k: f"{cell(geometric_mean(v))} ({cell(min(v))})" for k, v in ratios.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seed", type=int, default=0, help="that of the drawn shapes")
    args = parser.parse_args()
    args.file.touch()
    stored = lambda: list(map(json.loads, args.file.read_text().splitlines()))
    done, rng = {(row["family"], row["cell"]) for row in stored()}, np.random.default_rng(args.seed)
    cells = [x for make in (tables, distances, images, matrices, whole_models) for x in make(rng)]
    chosen = lambda x: any(word in f"{x.family} {x.name}" for word in args.words or [""])
    for row in measure([x for x in cells if chosen(x) and (x.family, x.name) not in done]):
        with args.file.open("a") as file:
            print(json.dumps(row), file=file)
    print(table(list(summarised(stored()))))
    sys.exit("\n".join(str(row) for row in stored() if "failed" in row) or None)


if __name__ == "__main__":
    main()
