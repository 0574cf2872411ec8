"""A transformer's whole training step on a mesh whose axes are called "data" and "model"."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from cards import collective_bytes, collectives, for_devices
from flax import linen
from jax.sharding import PartitionSpec as P

import jaxnorms.linen
import jaxnorms.optim


class Side(NamedTuple):
    layers: Any
    clipped: Callable[[Any], Any]


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    tokens: int
    batch: int
    length: int


class Plan(NamedTuple):
    """The mesh axes that split the batch, each weight along the model's width, and the heads."""

    batch: Any
    width: Any
    heads: Any


OURS = Side(jaxnorms.linen, lambda inner: jaxnorms.optim.guard(inner, 1.0))
PLAIN = Side(linen, lambda inner: optax.chain(optax.clip_by_global_norm(1.0), inner))
SMALL, LARGE = Sizes(2, 64, 4, 32, 8, 32), Sizes(4, 1024, 16, 32_000, 16, 1024)
PLANS = {
    "data-parallel": Plan(("data", "model"), None, None),
    "FSDP and tensor-parallel": Plan("data", "data", "model"),
}


@dataclasses.dataclass(frozen=True)
class Step:
    side: Side
    sizes: Sizes
    plan: str

    @property
    def optimizer(self) -> Any:
        return self.side.clipped(optax.adamw(1e-3, eps=1e-3))

    def _parameters(self) -> Any:
        """The shape and spec of each."""
        (layers, width, heads, tokens, *_), (_, fsdp, tensor) = self.sizes, PLANS[self.plan]
        vector = (width,), P(fsdp)
        block = {
            "rms": {"scale": vector},
            "qkv": ((3, width, heads, width // heads), P(None, fsdp, tensor, None)),
            "mix": ((heads, width // heads, width), P(tensor, None, fsdp)),
            "norm": {"scale": vector, "bias": vector},
            "up": ((width, 4 * width), P(fsdp, tensor)),
            "down": ((4 * width, width), P(tensor, fsdp)),
        }
        return {"table": ((tokens, width), P(tensor, fsdp)), "blocks": [block] * layers}

    def types(self, mesh: Any = None) -> Any:
        """Those of the parameters, the optimizer's state and the tokens."""

        def typed(shape: Any, spec: Any, dtype: Any = "float32") -> Any:
            return jax.ShapeDtypeStruct(
                shape, dtype, sharding=mesh and jax.NamedSharding(mesh, spec)
            )

        params = jax.tree.map(
            lambda x: typed(*x), self._parameters(), is_leaf=lambda x: type(x) is tuple
        )
        state = optax.tree.map_params(
            self.optimizer,
            lambda _, param: param,
            jax.eval_shape(self.optimizer.init, params),
            params,
            transform_non_params=lambda x: typed(x.shape, P(), x.dtype),
        )
        return params, state, typed(self.sizes[-2:], P(PLANS[self.plan].batch), "int32")

    def _loss(self, params: Any, ids: Any) -> Any:
        (batch, _, tensor), mesh = PLANS[self.plan], jax.sharding.get_abstract_mesh()

        def product(formula: str, *operands: Any, last: Any = (None,)) -> Any:
            """Its result is split along the batch, and after the positions as `last` says."""
            spec = P(batch, None, *last)
            if mesh.explicit_axes:
                return jnp.einsum(formula, *operands, out_sharding=spec)
            out = jnp.einsum(formula, *operands)
            return out if mesh.empty else jax.lax.with_sharding_constraint(out, spec)

        def normalized(layer: Any, weights: Any, h: Any) -> Any:
            if mesh.explicit_axes:  # JAX refuses one mesh axis for both the batch and the weights.
                weights = jax.reshard(weights, P())
            return layer().apply({"params": weights}, h)

        picks = jax.nn.one_hot(ids, self.sizes.tokens)
        h = product("btv,vd->btd", picks, params["table"])
        for block in params["blocks"]:
            x = normalized(self.side.layers.RMSNorm, block["rms"], h)
            q, k, v = (product("btd,dhe->bthe", x, w, last=(tensor, None)) for w in block["qkv"])
            attention = jax.nn.softmax(jnp.einsum("bthe,bshe->bths", q, k) / q.shape[-1] ** 0.5)
            h += product("bthe,hed->btd", jnp.einsum("bths,bshe->bthe", attention, v), block["mix"])
            x = normalized(self.side.layers.LayerNorm, block["norm"], h)
            x = jax.nn.gelu(product("btd,df->btf", x, block["up"], last=(tensor,)))
            h += product("btf,fd->btd", x, block["down"])
        logits = product("btd,vd->btv", h, params["table"], last=(tensor,))
        return -(jax.nn.log_softmax(logits) * picks).sum(-1).mean()

    def __call__(self, params: Any, state: Any, ids: Any) -> Any:
        updates, state = self.optimizer.update(jax.grad(self._loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    def compiled(self, mesh: Any) -> Any:
        """No sharding is asked of the results, so that the program shows where it leaves them."""
        types = self.types(mesh)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return for_devices(self, *types)


def shortfalls(ours: Any, plain: Any) -> list[str]:
    """Where one compiled step is worse than another. A changed sharding compiles a second time."""
    texts, found = [ours.as_text(), plain.as_text()], []
    counts, moved = [collectives(x).total() for x in texts], [collective_bytes(x) for x in texts]
    if counts[0] > counts[1]:
        found.append(f"{counts[0]} collectives against {counts[1]}")
    if moved[0] > moved[1]:
        found.append(f"{moved[0]} bytes against {moved[1]}")
    # An argument that the program does not read has None.
    before = jax.tree.leaves(ours.input_shardings[0][:2], is_leaf=lambda x: x is None)
    after = jax.tree.leaves(ours.output_shardings)
    triples = zip(before, after, jax.tree.leaves(ours.out_info), strict=True)
    if changed := sum(not a.is_equivalent_to(b, x.ndim) for a, b, x in triples if a is not None):
        found.append(f"{changed} shardings change")
    return found
