"""Imports go one way, and each heavy dependency has one importer."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "cutlass_gen"
# From the bottom up. A part may import itself and the layers before its own.
LAYERS = (
    {"errors", "status"},
    {"values", "names", "storage"},
    {"sizes"},
    {"tensor", "target", "arena", "output"},
    {"epilogue"},
    {"ops"},
    {"emitter", "toolchain", "runtime", "workload"},
    {"profiler", "source", "baseline"},
    {"selection", "graph"},
    {"building"},
    {"api"},
    {"__init__", "torch", "report"},
    {"cli"},
    {"__main__"},
)
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imports():
    """Pairs of a part of the package and a dotted name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, f"{prefix}{alias.name}".split(".")) for alias in node.names)


def test_imports_point_down():
    edges = {(part, [*name, "__init__"][1]) for part, name in imports() if name[0] == "cutlass_gen"}
    assert {(part, used) for part, used in edges if used != part and HEIGHTS[used] >= HEIGHTS[part]} == set()


@pytest.mark.parametrize(
    ("library", "importer"), [("jinja2", "emitter"), ("cuda", "runtime"), ("click", "cli"), ("ray", "profiler")]
)
def test_one_importer(library, importer):
    assert {part for part, name in imports() if name[0] == library} == {importer}
