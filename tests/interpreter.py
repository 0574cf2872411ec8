"""Runs the Triton kernels on the CPU, in Triton's interpreter.

Every result is poisoned first and must be written whole. Every load must lie in one of the buffers,
and every store in a result. The buffers lie apart, so an overrun cannot land in a neighbour.
"""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from jaxnorms._triton import calls

GUARD = 4096  # the values before and after each buffer, which no kernel may touch
# A NaN with a payload that no arithmetic gives.
POISON = {"float32": np.uint32(0x7FC5A5A5), "float16": np.uint16(0x7EA5)}

# The interpreter has global state, and must not inherit the flushing of subnormals from one of
# XLA's threads. So it has one thread, which is started here.
_thread = ThreadPoolExecutor(1)
_thread.submit(int)


def install(monkeypatch):
    def run(launch, operands, types):
        on_host = lambda *xs: _thread.submit(interpret, launch, types, xs).result()
        return jax.pure_callback(on_host, types, *operands)

    monkeypatch.setattr(calls, "run", run)


def _guarded(shape, dtype):
    # The interpreter truncates to bfloat16 where a card rounds, so NumPy does those casts.
    dtype = np.float32 if dtype == jnp.bfloat16 else dtype
    return np.zeros(np.prod(shape, dtype=int) + 2 * GUARD, dtype)[GUARD:-GUARD].reshape(shape)


def interpret(launch, types, operands):
    inputs = [_guarded(x.shape, x.dtype) for x in operands]
    for buffer, x in zip(inputs, operands, strict=True):
        buffer[...] = np.asarray(x)
    results = [_guarded(x.shape, x.dtype) for x in types]
    poisons = [POISON[x.dtype.name] for x in results]
    for x, poison in zip(results, poisons, strict=True):
        x.view(poison.dtype)[...] = poison
    run_on_buffers(launch, inputs, results)
    for x, poison in zip(results, poisons, strict=True):
        assert not (x.view(poison.dtype) == poison).any(), f"{launch} left a result unwritten"
    with np.errstate(all="ignore"):
        return [x.astype(like.dtype) for x, like in zip(results, types, strict=True)]


def run_on_buffers(launch, inputs, results):
    def pointer(x):
        kind = tl.str_to_ty(f"*{calls.TYPES[x.dtype.name]}", None)
        return tl.tensor(TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)

    pointers = map(pointer, [*inputs, *results])
    arguments = [next(pointers) if dtype else None for dtype in launch.dtypes]
    with _as_on_a_card(inputs, results), np.errstate(all="ignore"):
        launch.function()[launch.grid](*arguments, **dict(launch.constants))


def _check(buffers, pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = addresses.min(), addresses.max()
        inside = (x.ctypes.data <= low and high < x.ctypes.data + x.nbytes for x in buffers)
        assert any(inside), "an access lies outside its buffer"


@contextlib.contextmanager
def _as_on_a_card(inputs, results):
    builder = interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_load(pointers, mask, *rest, **options):
        _check(inputs, pointers, mask)
        return load(pointers, mask, *rest, **options)

    def checked_store(pointers, value, mask, *rest, **options):
        _check(results, pointers, mask)
        return store(pointers, value, mask, *rest, **options)

    def fused(x, y, z):
        """The interpreter's own rounds the product."""
        return TensorHandle(np.float32(np.float64(x.data) * y.data + z.data), z.dtype.scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", checked_load)
        patch.setattr(builder, "create_masked_store", checked_store)
        patch.setattr(builder, "create_fma", fused)
        # It takes a minimum with `np.nanmin`, which warns of a slice of NaNs.
        patch.setattr(np, "nanmin", np.fmin.reduce)
        yield
