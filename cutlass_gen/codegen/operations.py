"""Renders operations: each kernel once, and the C functions that choose among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cutlass_gen.codegen.rendering import render
from cutlass_gen.codegen.source import Source, SourceFile
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import CompileCost, Config, KernelPlan
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Case, cases
from cutlass_gen.runtime.manifest import KernelExport

# Stands for a source's namespace while its text is compared. Users' names cannot hold two underscores in a row.
UNNAMED_SCOPE = "unnamed__scope"


@dataclass(frozen=True)
class EntryPoint:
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


def render_kernel(op: Operation, config: Config, plan: KernelPlan, arch: Arch, scope: str = UNNAMED_SCOPE) -> str:
    template = f"{op.family}/{config.form}.cu.j2"
    return render(template, op=op, config=config, arch=arch, scope=scope, **plan.constants)


@dataclass
class _File:
    kernels: dict[str, Case] = field(default_factory=dict)  # By the name of their namespace.
    functions: list[tuple[EntryPoint, list[str]]] = field(default_factory=list)  # Each with the kernel of each case.

    def render(self, module: str, name: str, arch: Arch, exported: bool) -> SourceFile:
        definitions = [render_kernel(c.op, c.config, c.plan, arch, scope) for scope, c in self.kernels.items()]
        used = {scope: c for entry, scopes in self.functions for scope, c in zip(scopes, entry.cases, strict=True)}
        borrowed = {scope: case for scope, case in used.items() if scope not in self.kernels}
        code = render(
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


def function_sources(module: str, entries: Sequence[EntryPoint], exported: bool = True) -> dict[str, SourceFile]:
    """Each distinct kernel is in the file of its first user. Any of the files may be concatenated."""
    files: dict[str, _File] = {}
    homes: dict[str, tuple[str, str]] = {}  # From a kernel's text to its file and its namespace.
    for entry in entries:
        name, own = entry.op.name, _File()
        texts = [render_kernel(case.op, case.config, case.plan, entry.arch) for case in entry.cases]
        for text, case in zip(texts, entry.cases, strict=True):
            if text not in homes:
                scope = f"{name}_kernel{len(own.kernels) + 1}"
                homes[text], own.kernels[scope] = (name, scope), case
        file = files.setdefault(name, own) if own.kernels else files[homes[texts[0]][0]]
        file.functions.append((entry, [homes[text][1] for text in texts]))
    return {f"{name}.cu": file.render(module, name, entries[0].arch, exported) for name, file in files.items()}


def operations_source(module: str, entries: Sequence[EntryPoint]) -> Source:
    arch = entries[0].arch
    header = render("common/header.h.j2", arch, module=module, entries=entries)
    exports = [KernelExport(e.op, e.config, e.tuned, e.workspace_size, e.alignments) for e in entries]
    return Source(module, arch, function_sources(module, entries), header, exports)
