"""Reads the manual's tables and recipes, so that the tests run the very code that users copy."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
RECORDED = Path(__file__).parent / "data/pytorch.npz"


class Row(NamedTuple):
    """A row of the migration guide: its first cell, and the code before and after."""

    label: str
    theirs: str
    ours: str


def migration_rows(heading):
    section = (DOCS / "migrating.md").read_text().split(f"## {heading}\n")[1]
    head, _, *lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    cells = lambda line: [cell.strip() for cell in line.strip("|").split(" | ")]
    code = lambda cell: re.search("`(.*?)`|$", cell)[1]
    column = cells(head).index("now write")
    return [Row(row[0], code(row[0]), code(row[column])) for row in map(cells, lines)]


def layer_rows(*owners):
    rows = migration_rows("Normalisation layers")
    return [row for row in rows if any(owner in row.label for owner in owners)]


def nnx_recipe(page):
    """The page's one block that needs Flax NNX, which is marked so that `test_pages` skips it."""
    (code,) = re.findall(r"```\{\.python\}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return code


def inputs():
    """What the names in the rows stand for."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    return {
        "x": normal(8, 4),
        "y": normal(8, 4),
        # The default `eps` of a layer shows only beside a variance this small.
        "small": np.round(64 * normal(8, 4)) / 2**17,
        "weight": np.round(64 * normal(4)) / 64,
        "bias": np.round(64 * normal(4)) / 64,
        "table": normal(6, 4),
        "ids": np.array([[0, 2, 2], [5, 1, 5], [2, 2, 2], [3, 0, 1]]),
        "id_weights": normal(4, 3),
        "shape": (4,),
        "axis": 1,
        "c": 1.5,
        "p": 3,
        "k": 3,
        "i": 2,
        "rate": 0.1,
    }
