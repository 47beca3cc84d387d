"""The shared headers, which take no parameter."""

import re
from collections.abc import Iterable
from functools import cache

from cutlass_gen.codegen.rendering import TEMPLATES

_INCLUDE = re.compile(r'^#include "(cutlass_gen_\w+\.cuh)"\n', re.MULTILINE)


@cache
def text_of(name: str) -> str:
    return (TEMPLATES / "include" / name).read_text()


@cache
def _with_dependencies(name: str) -> list[str]:
    return [*included_by([text_of(name)]), name]


def included_by(sources: Iterable[str]) -> list[str]:
    """Directly or not, each after those that it needs."""
    direct = (name for code in sources for name in _INCLUDE.findall(code))
    return list(dict.fromkeys(needed for name in direct for needed in _with_dependencies(name)))


@cache
def _guarded(name: str) -> str:
    guard, text = name.upper().replace(".", "_"), re.sub(r"\n{3,}", "\n\n", _INCLUDE.sub("", text_of(name)))
    return text.replace("#pragma once\n", f"#ifndef {guard}\n#define {guard}\n") + "#endif\n"


def inlined(*sources: str) -> str:
    """One translation unit, with each header once. Such units can be concatenated."""
    return "\n".join([*map(_guarded, included_by(sources)), *(_INCLUDE.sub("", code) for code in sources)])
