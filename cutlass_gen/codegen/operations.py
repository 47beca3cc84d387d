"""Renders descriptions and configurations as source files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

import jinja2

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.sizes import Size, Symbolic, expression
from cutlass_gen.core.status import CUDA_ERROR_BASE, MAX_CALL_SIZE, STATUSES, TENSOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from cutlass_gen.core.storage import SIGNATURE, digest, folder_digest
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.config import CompileCost, Config, Plan
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Case, cases

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

# Stands for a source's namespace while its text is compared. Users' names cannot hold two underscores in a row.
_UNNAMED_SCOPE = "unnamed__scope"


@dataclass(frozen=True)
class Entry:
    """One C function of a module."""

    op: Operation
    config: AnyConfig
    arch: Arch
    tuned: bool = False  # Whether the configuration is a measured winner.

    @cached_property
    def cases(self) -> list[Case]:
        return cases(self.op, self.config, self.arch)

    @property
    def workspace_size(self) -> int:
        return max(case.workspace_size for case in self.cases)

    @property
    def alignments(self) -> dict[str, int]:
        return {t.name: max(case.plan.alignments[t.name] for case in self.cases) for t in self.op.tensors}


@dataclass(frozen=True)
class Probe:
    """A source for the profiler. Its exported names end in `scope`, which is unique to its text."""

    code: str
    scope: str


@dataclass(frozen=True)
class SourceFile:
    code: str
    cost: CompileCost


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(labelled=_labelled, expression=expression, symbol=symbol_of)
    environment.tests["symbolic"] = lambda size: isinstance(size, Symbolic)
    environment.globals.update(
        on_cpu=False,
        signature=SIGNATURE,
        tensor_alignment=TENSOR_ALIGNMENT,
        max_call_size=MAX_CALL_SIZE,
        statuses=STATUSES,
        cuda_error_base=CUDA_ERROR_BASE,
        workspace_alignment=WORKSPACE_ALIGNMENT,
    )
    return environment


def _labelled(numbers: Mapping[str, Size], parameters: Collection[str] = (), cast: str = "{}") -> str:
    """C++ initialisers. Those named in `parameters` come from the function's arguments."""

    def initialiser(name: str, number: Size) -> str:
        if name in parameters or isinstance(number, Symbolic):
            return cast.format(name if name in parameters else expression(number))
        return f"{number}f" if isinstance(number, float) else str(number)

    return ", ".join(f"/*{name}*/ {initialiser(name, number)}" for name, number in numbers.items())


def _render(template: str, **variables: object) -> str:
    return _environment().get_template(template).render(variables)


def render_for(arch: Arch, template: str, **variables: object) -> str:
    return _render(template, arch=arch, on_cpu=arch == CPU, **variables)


def source_name(stem: str, arch: Arch) -> str:
    return f"{stem}.{'cpp' if arch == CPU else 'cu'}"


def _render_kernel(op: Operation, config: Config, plan: Plan, arch: Arch, scope: str = _UNNAMED_SCOPE) -> str:
    template = f"{op.family}/{config.form}.cu.j2"
    return _render(template, op=op, config=config, arch=arch, scope=scope, **plan.constants)


@cache
def templates_digest(family: str) -> str:
    """Changes with any template that the family could use."""
    folders = ("common", "hopper", *FAMILIES[family].builds_on, family)
    return digest(*(folder_digest(TEMPLATES / folder) for folder in folders))


@lru_cache(maxsize=4096)  # A search asks when it starts compiling, and again when it times.
def candidate_probe(op: Operation, config: Config, arch: Arch) -> Probe:
    """The kernel as it ships, behind an entry point that takes any sizes."""
    plan = config.plan(op, arch)
    scope = f"candidate_{digest(_render_kernel(op, config, plan, arch))}"
    entry_point = _render("common/probe.cu.j2", op=op, config=config, scope=scope)
    return Probe(_render_kernel(op, config, plan, arch, scope) + entry_point, scope)


def checker_probe(op: Operation) -> Probe:
    template = f"{op.family}/check.cu.j2"
    scope = f"checker_{digest(_render(template, op=op, scope=_UNNAMED_SCOPE))}"
    return Probe(_render(template, op=op, scope=scope), scope)


@dataclass
class _File:
    kernels: dict[str, Case] = field(default_factory=dict)  # By the name of their namespace.
    functions: list[tuple[Entry, list[str]]] = field(default_factory=list)  # Each with the kernel of each case.

    def render(self, module: str, name: str, arch: Arch, exported: bool) -> SourceFile:
        definitions = [_render_kernel(c.op, c.config, c.plan, arch, scope) for scope, c in self.kernels.items()]
        used = {scope: c for entry, scopes in self.functions for scope, c in zip(scopes, entry.cases, strict=True)}
        borrowed = {scope: case for scope, case in used.items() if scope not in self.kernels}
        code = _render(
            "common/file.cu.j2",
            module=module,
            name=name,
            kernels=definitions,
            borrowed=borrowed,
            functions=self.functions,
            exported=exported,
        )
        costs = [case.config.compile_cost for case in self.kernels.values()]
        together = max(1, min(cost.together for cost in costs) // len(costs))
        # Kernels past the number that one run is meant to hold add to its memory.
        memory = max(*(cost.memory for cost in costs), sum(cost.memory // cost.together for cost in costs))
        return SourceFile(code, CompileCost(memory, together))


def function_sources(module: str, entries: Sequence[Entry], exported: bool = True) -> dict[str, SourceFile]:
    """Each distinct kernel is in the file of its first user. Any of the files may be concatenated."""
    files: dict[str, _File] = {}
    homes: dict[str, tuple[str, str]] = {}  # From a kernel's text to its file and its namespace.
    for entry in entries:
        name, own = entry.op.name, _File()
        texts = [_render_kernel(case.op, case.config, case.plan, entry.arch) for case in entry.cases]
        for text, case in zip(texts, entry.cases, strict=True):
            if text not in homes:
                scope = f"{name}_kernel{len(own.kernels) + 1}"
                homes[text], own.kernels[scope] = (name, scope), case
        file = files.setdefault(name, own) if own.kernels else files[homes[texts[0]][0]]
        file.functions.append((entry, [homes[text][1] for text in texts]))
    return {f"{name}.cu": file.render(module, name, entries[0].arch, exported) for name, file in files.items()}


def with_module_functions(
    module: str, arch: Arch, sources: Mapping[str, SourceFile], workspace_size: int
) -> dict[str, SourceFile]:
    name = source_name(module, arch)
    code = render_for(arch, "common/module.cu.j2", module=module, file_name=name, workspace_size=workspace_size)
    main = sources.get(name)
    return {
        **sources,
        name: SourceFile(f"{main.code}\n{code}", main.cost) if main else SourceFile(code, CompileCost(0, 1)),
    }


def check_symbols(module: str, functions: Iterable[str]) -> None:
    owners = dict.fromkeys((f"{module}_module_workspace_size", f"{module}_status_string"), f"the module {module}")
    for name in functions:
        for symbol in (symbol_of(name), f"{symbol_of(name)}_workspace_size"):
            if symbol in owners:
                raise InputError(f"name: {name} and {owners[symbol]} would both define {symbol}")
            owners[symbol] = name


def module_header(module: str, entries: Sequence[Entry]) -> str:
    return _render("common/header.h.j2", module=module, entries=entries, arch=entries[0].arch)


def module_cmake(module: str, sources: Collection[str], arch: Arch, flags: Sequence[str]) -> str:
    return render_for(arch, "common/CMakeLists.txt.j2", module=module, sources=sources, flags=flags)
