"""The texts under templates/: Jinja's, with what all of them can use, and the plain headers that they include."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import jinja2

from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.signature import CUDA_ERROR_BASE, STATUSES, TENSOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import Size, Symbolic, expression
from cutlass_gen.core.storage import SIGNATURE
from cutlass_gen.core.target import CPU, Arch, Feature
from cutlass_gen.graph.access import SEGMENT

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"
_INCLUDE = re.compile(r'^#include "(cutlass_gen_\w+\.cuh)"\n', re.MULTILINE)


def _labelled(numbers: Mapping[str, Size], cast: str = "{}") -> str:
    """C++ initialisers."""

    def initialiser(number: Size) -> str:
        if isinstance(number, Symbolic):
            return cast.format(expression(number))
        return f"{number}f" if isinstance(number, float) else str(number)

    return ", ".join(f"/*{name}*/ {initialiser(number)}" for name, number in numbers.items())


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(labelled=_labelled, expression=expression, symbol=symbol_of)
_ENVIRONMENT.globals.update(
    Feature=Feature,
    segment=SEGMENT,
    signature=SIGNATURE,
    tensor_alignment=TENSOR_ALIGNMENT,
    statuses=STATUSES,
    cuda_error_base=CUDA_ERROR_BASE,
    workspace_alignment=WORKSPACE_ALIGNMENT,
)


def render(template: str, arch: Arch | None = None, **variables: object) -> str:
    return _ENVIRONMENT.get_template(template).render(variables, arch=arch, on_cpu=arch == CPU)


@cache
def header_text(name: str) -> str:
    return (TEMPLATES / "include" / name).read_text()


@cache
def _with_dependencies(name: str) -> list[str]:
    return [*included_by([header_text(name)]), name]


def included_by(sources: Iterable[str]) -> list[str]:
    """Directly or not, each after those that it needs."""
    direct = (name for code in sources for name in _INCLUDE.findall(code))
    return list(dict.fromkeys(needed for name in direct for needed in _with_dependencies(name)))


@cache
def _guarded(name: str) -> str:
    guard, text = name.upper().replace(".", "_"), re.sub(r"\n{3,}", "\n\n", _INCLUDE.sub("", header_text(name)))
    return text.replace("#pragma once\n", f"#ifndef {guard}\n#define {guard}\n") + "#endif\n"


def inlined(*sources: str) -> str:
    """One translation unit, with each header once. Such units can be concatenated."""
    return "\n".join([*map(_guarded, included_by(sources)), *(_INCLUDE.sub("", code) for code in sources)])
