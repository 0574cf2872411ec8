"""The package's folders import one way."""

import ast

import pytest
from helpers import ROOT

# A folder may import only those before it.
FOLDERS = [
    "_native",
    "_triton",
    "_core",
    "_rows",
    "_reductions",
    "_clipping",
    "_layers",
    "_sparse",
    "_privacy",
    "_search",
]
PACKAGE = ROOT / "jaxnorms"


def imported_folders(path):
    """The name after `jaxnorms.` in each import, which is empty for the package itself."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            modules = [node.module]
        else:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (f"{m}.".split(".")[1] for m in modules if m.split(".")[0] == "jaxnorms")


def test_every_folder_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    allowed = set(FOLDERS[: FOLDERS.index(folder) + 1])
    for path in (PACKAGE / folder).rglob("*.py"):
        assert set(imported_folders(path)) <= allowed, path
