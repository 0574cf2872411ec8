"""Compiles a kernel to PTX, and has XLA launch it."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnorms._triton import support

_FLOATS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
TYPES = _FLOATS | {"int32": "i32", "int64": "i64", "bool": "u8"}

# A launch that asks for more shared memory needs an opt-in, which no card has been tried with.
SHARED_BYTES = 48 << 10
# The multiprocessors of an H100, on which the tiles were tuned.
PROCESSORS = 132
# CUDA allows this many programs along the second axis of a grid.
LONGEST_SECOND_AXIS = 65_535

# Every driver for CUDA 12 loads this version.
_PTX_VERSION = 80


class Launch(NamedTuple):
    """One launch of a kernel. XLA passes only buffers, so each size is one of the `constants`.

    Attributes:
        kernel: Its file in `src` and its name, as in "rows.layer".
        grid: How many programs there are along each axis.
        dtypes: Those of its operands and then of its results, with None for one that is left out.
        warps: The threads of a program, in groups of 32.
        constants: The names and values of its other parameters.
    """

    kernel: str
    grid: tuple[int, ...]
    dtypes: tuple[str | None, ...]
    warps: int
    constants: tuple[tuple[str, Any], ...]

    def function(self) -> Any:
        file, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"jaxnorms._triton.src.{file}"), name)


def takes(*arrays: Any) -> bool:
    """Whether the kernels can compute on these arrays: real floats of up to 32 bits, not empty."""
    return all(x.dtype.name in _FLOATS and x.size > 0 for x in jax.tree.leaves(arrays))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(size: int) -> int:
    """The least power of two that is at least `size`. Each side of a tile must be one."""
    return 1 << (size - 1).bit_length()


def float32s(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def call(
    kernel: str,
    grid: Sequence[int],
    operands: Sequence[Array | None],
    results: Sequence[Any],
    warps: int = 4,
    **constants: Any,
) -> list[Any]:
    """Gives arrays with the shapes and dtypes of `results`, which the kernel must write whole.

    An operand or a result may be None, and is then None in the kernel too.
    """
    dtypes = tuple(None if x is None else x.dtype.name for x in (*operands, *results))
    launch = Launch(kernel, tuple(grid), dtypes, warps, tuple(constants.items()))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results if x is not None]
    found = iter(run(launch, [x for x in operands if x is not None], types))
    return [None if x is None else next(found) for x in results]


def run(launch: Launch, operands: list[Array], types: list[Any]) -> Sequence[Array]:
    """Uses XLA's own call for PTX, which needs no binary of ours and joins its command buffers."""
    ptx, shared_bytes = compiled(launch)
    assert shared_bytes <= SHARED_BYTES, f"{launch} asks for {shared_bytes} bytes of shared memory"
    # Triton adds pointers to scratch memory, which these kernels do not use.
    parameters = ptx.partition(".entry")[2].partition(")")[0].count(".param")
    scratch = [jax.ShapeDtypeStruct((1,), np.uint8)] * (parameters - len(operands) - len(types))
    sizes = dict(zip(("grid_x", "grid_y", "grid_z"), (*launch.grid, 1, 1), strict=False))
    sizes |= {"block_x": 32 * launch.warps, "block_y": 1, "block_z": 1}
    found = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", types + scratch)(
        *operands,
        name=launch.function().__name__,
        kernel_type="ptx",
        kernel_data=ptx,
        shared_mem_bytes=shared_bytes,
        **sizes,
    )
    return found[: len(types)]


@functools.lru_cache(1024)
def compiled(launch: Launch) -> tuple[str, int]:
    """The PTX, and the bytes of shared memory that it needs."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = launch.function()
    pointers = dict(zip(function.arg_names, launch.dtypes, strict=False))
    fixed = dict(launch.constants) | {name: None for name, dtype in pointers.items() if not dtype}
    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= {name: f"*{TYPES[dtype]}" for name, dtype in pointers.items() if dtype}
    # XLA aligns every buffer to at least 16 bytes, which lets Triton load whole vectors.
    aligned = {(i,): [["tt.divisibility", 16]] for i, dtype in enumerate(launch.dtypes) if dtype}
    major, minor = support.CAPABILITY
    made = triton.compile(
        triton.compiler.ASTSource(function, signature, fixed, aligned),
        GPUTarget("cuda", 10 * major + minor, 32),
        {"num_warps": launch.warps, "ptx_version": _PTX_VERSION, "enable_fp_fusion": True},
    )
    return made.asm["ptx"], made.metadata.shared
