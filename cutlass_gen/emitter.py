"""Renders descriptions and configurations as source files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import jinja2

from cutlass_gen.errors import InputError
from cutlass_gen.ops.config import Config, Plan
from cutlass_gen.ops.operation import Operation
from cutlass_gen.status import CUDA_ERROR_BASE, MAX_CALL_SIZE, STATUSES, WORKSPACE_ALIGNMENT
from cutlass_gen.storage import SIGNATURE, digest, folder_digest
from cutlass_gen.target import Arch

_PACKAGE = Path(__file__).parent
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

# Stands for a source's namespace while its text is hashed. Users' names cannot hold two underscores in a row.
_UNNAMED_SCOPE = "unnamed__scope"


@dataclass(frozen=True)
class Entry:
    """One C function of a module."""

    op: Operation
    config: Config
    arch: Arch
    tuned: bool = False  # Whether the configuration is a measured winner.

    @cached_property
    def plan(self) -> Plan:
        return self.config.plan(self.op, self.arch)


@dataclass(frozen=True)
class Probe:
    """A source for the profiler. Its exported names end in `scope`, which is unique to its text."""

    code: str
    scope: str


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["labelled"] = _labelled
    environment.globals.update(
        signature=SIGNATURE,
        max_call_size=MAX_CALL_SIZE,
        statuses=STATUSES,
        cuda_error_base=CUDA_ERROR_BASE,
        workspace_alignment=WORKSPACE_ALIGNMENT,
    )
    return environment


def _labelled(numbers: Mapping[str, float], parameters: Collection[str] = ()) -> str:
    """C++ initialisers. Those named in `parameters` come from the function's arguments."""
    return ", ".join(
        f"int({name})" if name in parameters else f"/*{name}*/ {number}{'f' if isinstance(number, float) else ''}"
        for name, number in numbers.items()
    )


def _render(template: str, **variables: object) -> str:
    return _environment().get_template(template).render(variables)


def _render_kernel(entry: Entry, **variables: object) -> str:
    template = f"{entry.op.family}/{entry.config.form}.cu.j2"
    return _render(template, op=entry.op, config=entry.config, arch=entry.arch, **entry.plan.constants, **variables)


@cache
def templates_digest(family: str) -> str:
    """Changes with any template that the family could use."""
    return digest(*(folder_digest(TEMPLATES / folder) for folder in ("common", "hopper", family)))


def candidate_probe(entry: Entry) -> Probe:
    """The kernel as it ships, behind an entry point that takes any sizes."""
    scope = f"candidate_{digest(_render_kernel(entry, scope=_UNNAMED_SCOPE, entries=()))}"
    return Probe(_render_kernel(entry, scope=scope, entries=()), scope)


def checker_probe(op: Operation) -> Probe:
    template = f"{op.family}/check.cu.j2"
    scope = f"checker_{digest(_render(template, op=op, scope=_UNNAMED_SCOPE))}"
    return Probe(_render(template, op=op, scope=scope), scope)


def module_workspace_size(entries: Sequence[Entry]) -> int:
    return max(entry.plan.workspace_size for entry in entries)


def module_sources(module: str, entries: Sequence[Entry]) -> dict[str, str]:
    """A file for each distinct kernel, named after its first user. Any of the files may be concatenated."""
    users: dict[str, list[Entry]] = {}
    for entry in entries:
        users.setdefault(_render_kernel(entry, scope=_UNNAMED_SCOPE, entries=()), []).append(entry)
    sources = {
        f"{first.op.name}.cu": _render_kernel(
            first, scope=f"{first.op.name}_kernel", entries=[first, *rest], module=module
        )
        for first, *rest in users.values()
    }
    shared = _render("common/module.cu.j2", module=module, workspace_size=module_workspace_size(entries))
    own = f"{module}.cu"
    return sources | {own: f"{sources[own]}\n{shared}" if own in sources else shared}


def check_symbols(module: str, ops: Sequence[Operation]) -> None:
    owners = dict.fromkeys((f"{module}_module_workspace_size", f"{module}_status_string"), f"the module {module}")
    for name in (op.name for op in ops):
        for symbol in (name, f"{name}_workspace_size", f"{name}_kernel"):
            if symbol in owners:
                raise InputError(f"name: {name} and {owners[symbol]} would both define {symbol}")
            owners[symbol] = name


def module_header(module: str, entries: Sequence[Entry]) -> str:
    return _render("common/header.h.j2", module=module, entries=entries, arch=entries[0].arch)


def module_cmake(module: str) -> str:
    return _render("common/CMakeLists.txt.j2", module=module)
