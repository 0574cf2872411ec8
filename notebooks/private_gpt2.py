"""Fine-tunes all of DistilGPT2 with differential privacy, on the text of Python's own help topics.

    pip install ".[private]" && python notebooks/private_gpt2.py

It downloads distilbert/distilgpt2 from Hugging Face. An example is one passage of the text, so that
is the unit of privacy. The printed losses are not private. `--check` compares the model's logits
with those of `transformers`, which it then needs, with PyTorch. With `--bfloat16` the model
computes in bfloat16, and Adam updates a float32 copy of its weights.
"""

import argparse
import functools
import time
from pydoc_data.topics import topics

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxnorms

NAME, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
LENGTH, HELD_OUT, DELTA = 32, 128, 1e-5
MAX_NORM, NOISE = 1.0, 0.7
CHUNK = 16  # the examples of one call, whose shape is then fixed


def pretrained():
    weights = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(x)
        for name, x in weights.items()
        if not name.endswith((".attn.bias", "lm_head.weight"))  # a mask, and the tied embedding
    }


def passages():
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = np.int32(tokenizer.encode(text).ids)
    rows = np.unique(
        tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1), axis=0
    )
    return np.split(np.random.default_rng(0).permutation(rows), [HELD_OUT])


def logits(params, tokens):
    def norm(name, x):
        return jaxnorms.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"], eps=1e-5)

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: len(tokens)]
    for layer in (f"h.{i}" for i in range(LAYERS)):
        mixed = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        q, k, v = jnp.unstack(mixed.reshape(len(x), 3, HEADS, -1), axis=1)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params["wte.weight"].T


def loss(params, passage):
    scores = logits(params, passage[:-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(scores, passage[1:]).mean()


@jax.jit
def mean_loss(params, batch):
    return jax.vmap(loss, (None, 0))(params, batch).mean()


private = jaxnorms.clipped_grad(loss, MAX_NORM)


@functools.partial(jax.jit, donate_argnums=0)
def add_clipped(total, params, batch, where):
    sums, _ = private(params, batch, where=where)
    return jax.tree.map(jnp.add, total, sums)


@functools.partial(jax.jit, donate_argnums=0)
def add_ordinary(total, params, batch, _):
    return jax.tree.map(jnp.add, total, jax.grad(mean_loss)(params, batch))


def epsilon(rate, steps):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(NOISE / 1.002))
    return dp_accounting.pld.PLDAccountant().compose(step, steps).get_epsilon(DELTA)


def compare_costs(params, batch):
    args = params, batch, np.ones(len(batch), bool)
    total = optax.tree.zeros_like(params, jnp.float32)
    programs = {"ordinary": add_ordinary, "private": add_clipped}
    compiled = {name: f.lower(total, *args).compile() for name, f in programs.items()}
    times = {name: [] for name in programs}
    for name in [*programs] * 3:
        start = time.perf_counter()
        total = jax.block_until_ready(compiled[name](total, *args))
        times[name].append(time.perf_counter() - start)
    for name, program in compiled.items():
        held = program.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name} gradient of {len(batch)}: {np.median(times[name]):.2f} s, {held:.0f} MB")


def check(params, tokens):
    import torch
    from transformers import GPT2LMHeadModel

    theirs = GPT2LMHeadModel.from_pretrained(NAME)(torch.tensor(tokens[None])).logits[0]
    error = np.abs(jax.jit(logits)(params, tokens) - theirs.detach().numpy()).max()
    print(f"largest difference from the logits of transformers: {error:.1e}")
    assert error < 2e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=48, help="the expected size of a batch")
    parser.add_argument("--rate", type=float, default=4e-4, help="Adam's learning rate")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    narrow = functools.partial(optax.tree.cast, dtype=jnp.bfloat16 if args.bfloat16 else None)
    params, (held_out, train) = pretrained(), passages()
    print(private.explain(jax.eval_shape(narrow, params), train[:CHUNK]))
    if args.check:
        check(params, held_out[0])
    compare_costs(narrow(params), train[:CHUNK])

    optimizer, chance = optax.adam(args.rate), args.batch / len(train)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, total, key):
        noisy = optax.tree.add_scale(total, NOISE * MAX_NORM, optax.tree.random_like(key, total))
        updates, state = optimizer.update(optax.tree.scale(1 / args.batch, noisy), state)
        return optax.apply_updates(params, updates), state

    print(f"{len(train)} passages; held-out loss before: {mean_loss(narrow(params), held_out):.3f}")
    state, rng = optimizer.init(params), np.random.default_rng()  # a known seed would leak
    for step in range(1, args.steps + 1):
        batch, total = train[rng.random(len(train)) < chance], optax.tree.zeros_like(params)
        weights = narrow(params)
        for first in range(0, len(batch), CHUNK):
            some = np.arange(first, first + CHUNK)
            total = add_clipped(total, weights, batch.take(some, 0, mode="clip"), some < len(batch))
        key = jax.random.wrap_key_data(rng.integers(2**32, size=2, dtype=np.uint32))
        params, state = jax.block_until_ready(update(params, state, total, key))
        print(f"step {step}: epsilon {epsilon(chance, step):.2f} at delta {DELTA}", flush=True)
    print(f"held-out loss after: {mean_loss(narrow(params), held_out):.3f}")


if __name__ == "__main__":
    main()
