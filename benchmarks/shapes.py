"""The shapes of the parameter trees that are clipped."""

Shape = tuple[int, ...]


def gpt2() -> list[Shape]:
    """GPT-2's 148 leaves, which hold 124 million values."""
    norm = [(768,), (768,)]
    attention = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp = [(768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), *(norm + attention + norm + mlp) * 12, *norm]


def mixed(leaves: int, near: int = 192) -> list[Shape]:
    """Half vectors and half matrices, of sizes within 8 of `near`."""
    sizes = [near - 8 + 4 * (i // 2 % 5) for i in range(leaves)]
    return [(size, near) if i % 2 else (size,) for i, size in enumerate(sizes)]
