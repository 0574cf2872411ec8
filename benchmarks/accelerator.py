"""The ops on one large matrix, as a share of the device's copy bandwidth."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from formulas import ROW_OPS, with_vjp
from timing import Row, check_relative, jitted, normal, race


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
