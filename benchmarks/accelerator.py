"""Timings on a GPU: the ops beside its bandwidth, searches, tables and private gradients."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
from formulas import ROW_OPS, plain_bag, with_vjp
from private import beside_ordinary
from search import top_k
from timing import Row, against, check, check_relative, jitted, normal, race

import jaxnorms


def _chamfer(nearest: Any, a: Any, b: Any) -> Any:
    """The distances both ways between each pair of clouds."""
    return None, jax.vmap(lambda a, b: nearest(a, b)[1] + nearest(b, a)[1])(a, b)


def _plain_nearest(a: Any, b: Any) -> Any:
    return None, jnp.square(a[:, None] - b).sum(-1).min(-1)


_best = lambda k: functools.partial(jaxnorms.k_nearest, k=k)
# A search, and the shapes of its queries and points.
SEARCHES = {
    "retrieval": (_best(10), (1024, 128), (1_000_000, 128)),
    "retrieval of wide vectors": (_best(10), (1024, 768), (100_000, 768)),
    "retrieval for one query": (_best(10), (1, 128), (1_000_000, 128)),
    "vector quantisation": (_best(1), (65_536, 64), (8192, 64)),
    "Chamfer": (functools.partial(_chamfer, jaxnorms.nearest), (32, 2048, 3), (32, 2048, 3)),
}


def device_search() -> Iterator[Row]:
    """Against `top_k` of a matrix product in float32 and in TF32, neither of which is exact.

    The Chamfer distance is against the plain formula. This runs only on an accelerator.
    """
    for name, (ours, *shapes) in SEARCHES.items() if jax.default_backend() != "cpu" else ():
        sets = [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]
        plain = functools.partial(_chamfer, _plain_nearest)
        if name != "Chamfer":
            plain = functools.partial(top_k, ours.keywords["k"])
        contenders = {"ours": jitted(ours, *sets)}
        for precision in ("float32", "tensorfloat32"):
            contenders[precision] = jitted(jax.default_matmul_precision(precision)(plain), *sets)
        check(contenders["ours"]()[1], contenders["float32"]()[1], jnp.float32)
        yield {"search": name} | against(race(contenders))


# The shapes of a table and of its ids.
TABLE, IDS = (3_000_000, 96), (30_000, 50)


def table_gradient(read: Any, table: Any, ids: Any, dout: Any) -> Any:
    return jax.vjp(lambda table: read(table, ids), table)[1](dout)[0]


def device_tables() -> Iterator[Row]:
    """The dense gradient of bags, against that of the plain formula summed in float32.

    This runs only on an accelerator.
    """
    rng = np.random.default_rng(0)
    draws = {"uniform": rng.integers(TABLE[0], size=IDS), "Zipf": rng.zipf(1.2, IDS) % TABLE[0]}
    plain = lambda table, ids: plain_bag(table.astype(np.float32), ids).astype(table.dtype)
    for dtype in (jnp.float32, jnp.bfloat16) if jax.default_backend() != "cpu" else ():
        for name, ids in draws.items():
            args = jnp.zeros(TABLE, dtype), jnp.int32(ids), normal((IDS[0], TABLE[1]), dtype)
            ours, theirs = (
                jitted(functools.partial(table_gradient, read), *args)
                for read in (jaxnorms.embedding_bag, plain)
            )
            check_relative(ours()[:9999], theirs()[:9999], jnp.bfloat16)
            times = race({"ours": ours, "plain": theirs})
            yield {"ids": name, "dtype": np.dtype(dtype).name} | against(times)


def device_private() -> Iterator[Row]:
    """`clipped_grad` of large transformers in bfloat16. This runs only on an accelerator."""
    for name, model in models.LARGE.items() if jax.default_backend() != "cpu" else ():
        yield {"model": name} | beside_ordinary(model())


def copy_share() -> Iterator[Row]:
    """In bfloat16. The bytes that must move are the arguments' and the results', once each."""
    shape = (1024, 2048) if jax.default_backend() == "cpu" else (32768, 8192)
    x, y = (normal(shape, jnp.bfloat16, seed) + 0.25 for seed in (0, 1))
    for name, (*forms, others) in ROW_OPS.items():
        args = [x, *(y if rank == 2 else y[0] for rank in others)]
        for suffix in ("", " and VJP"):
            if suffix:
                args = [jnp.cos(jax.jit(forms[0])(*args)), *args]
                forms = [functools.partial(with_vjp, form) for form in forms]
            ours, plain = (jitted(form, *args) for form in forms)
            check_relative(ours(), plain(), jnp.bfloat16)
            times = race({"ours": ours, "plain": plain, "copy": jitted(jnp.negative, x)})
            moved = sum(v.nbytes for v in jax.tree.leaves((args, ours())))
            share = moved / times["ours"] / (2 * x.nbytes / times["copy"])
            yield {
                "program": name + suffix,
                "ratio": times["plain"] / times["ours"],
                "share of copy %": 100 * share,
            }
