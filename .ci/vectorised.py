"""Shows from an Arm library's disassembly that its hot loops are vectorised.

    python .ci/vectorised.py libjaxnorms.so

Emulation cannot time the loops, so this reads them. Every function marked JAXNORMS_HOT must have an
innermost loop on whole vectors, and no such loop may also load, convert or move values one lane at
a time. Loops with no vector in them take the few elements that are left over. A compiler may unroll
the loops over a short row whole, and most of the arithmetic must then be on vectors.
"""

import collections
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCES = Path(__file__).parent.parent / "jaxnorms/_native/src"

ON_VECTORS = re.compile(r"\bv\d+\.(4s|2d)\b|^(ldr|ldp|ldur|str|stp|stur)\s+q")
LANE_BY_LANE = re.compile(
    r"^(ins|mov|umov|smov)\s+v\d+\.[bhsd]\[[1-9]"  # A lane is filled.
    r"|^(ld1|st1)\s+\{v\d+\.[bhsd]\}\["  # A lane is loaded or stored.
    r"|^(ldu?rs?|stu?r)[bh]\s|^(ldu?r|stu?r)\s+[bh]\d"  # So is one value of 8 or 16 bits.
    r"|^(scvtf|ucvtf|fcmpe?)\s+[sd]\d"  # One value is converted or compared.
)
ARITHMETIC = re.compile(r"^f(add|sub|mul|div|mla|mls|n?madd|n?msub|sqrt)\s")
BRANCH = re.compile(r"^(?:b|b\.\w+|cbn?z|tbn?z)\s.*?\b([0-9a-f]+) <")


def functions(library: str) -> Iterator[tuple[str, dict[int, str]]]:
    """Each function's name, and its instructions by address."""
    command = ["aarch64-linux-gnu-objdump", "-d", "--demangle", "--no-show-raw-insn", library]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?: .*\n)+)", listing, re.MULTILINE):
        lines = re.findall(r"^ +([0-9a-f]+):\t(.*)", body, re.MULTILINE)
        name = re.sub(r"jaxnorms::|\(anonymous namespace\)::", "", name)
        yield name, {int(address, 16): text for address, text in lines}


def innermost_loops(code: dict[int, str]) -> Iterator[list[str]]:
    """The runs of instructions that branch back to their own start, and nowhere else."""
    for end, text in code.items():
        branch = BRANCH.match(text)
        if branch and (start := int(branch[1], 16)) in code and start < end:
            body = [code[address] for address in range(start, end + 4, 4)]
            if not any(BRANCH.match(line) or line.startswith("ret") for line in body[:-1]):
                yield body


def is_unrolled_on_vectors(code: dict[int, str]) -> bool:
    arithmetic = list(filter(ARITHMETIC.match, code.values()))
    return sum(bool(ON_VECTORS.search(line)) for line in arithmetic) > 0.8 * len(arithmetic)


def main(library: str) -> None:
    sources = "".join(path.read_text() for path in sorted(SOURCES.iterdir()))
    hot = re.findall(r"JAXNORMS_HOT \w+ (\w+)\(", sources)
    lengths, faults = collections.defaultdict(list), []
    for name, code in functions(library):
        short = re.match(r"(?:\w+ )*(?:Row<.*?>::)?(\w+)", name)
        if not short or short[1] not in hot:
            continue
        loops = [loop for loop in innermost_loops(code) if any(map(ON_VECTORS.search, loop))]
        lengths[short[1]].append(list(map(len, loops)))
        if not loops and not (short[1].endswith("ShortRows") and is_unrolled_on_vectors(code)):
            faults.append(f"{name} has no loop on vectors.")
        for loop in loops:
            if lanes := list(filter(LANE_BY_LANE.match, loop)):
                faults.append(
                    f"{name} has a loop of {len(loop)} that takes lanes apart: {lanes[0]}"
                )
    print(f"{'function':18} instances  vector loops  instructions in the longest")
    for name in hot:
        loops = [length for instance in lengths[name] for length in instance]
        print(f"{name:18} {len(lengths[name]):9} {len(loops):13} {max(loops, default=0):28}")
        if not lengths[name]:
            faults.append(f"{name} is not among the library's symbols. Was it stripped?")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
