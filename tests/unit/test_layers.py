"""Imports go one way, and each heavy dependency has one importer."""

import ast
import graphlib
from collections import Counter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "cutlass_gen"
# From the bottom up. A part may import itself and the layers before its own.
LAYERS = (
    {"core"},
    {"expression", "toolchain"},
    {"ops", "weights"},
    {"graph", "runtime", "workload"},
    {"codegen"},
    {"profiler"},
    {"api"},
    {"__init__", "torch", "report"},
    {"cli"},
    {"__main__"},
)
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Wherever they stand, so those for type checkers count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{own.name}") in TREES else node.module for own in node.names)


def part_of(module):
    return [*module.split("."), "__init__"][1]


def test_imports_point_down():
    edges = {(part_of(module), part_of(used)) for module in TREES for used in imports(module) if used in TREES}
    assert {(part, used) for part, used in edges if used != part and HEIGHTS[used] >= HEIGHTS[part]} == set()


def test_no_modules_import_one_another_in_a_circle():
    graph = {module: TREES.keys() & imports(module) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_public_functions_lie_loose():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "api.py"}


def test_a_class_name_means_one_thing():
    classes = (node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1] == []


@pytest.mark.parametrize(
    ("library", "importer"), [("jinja2", "codegen"), ("cuda", "runtime"), ("click", "cli"), ("ray", "profiler")]
)
def test_one_importer(library, importer):
    users = {module for module in TREES for used in imports(module) if used.split(".")[0] == library}
    assert set(map(part_of, users)) == {importer}
