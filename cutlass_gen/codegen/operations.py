"""Renders operations: for each a file of its kernels and of the C function that chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cutlass_gen.codegen.kernels import KernelText, definitions
from cutlass_gen.codegen.rendering import render
from cutlass_gen.codegen.source import Source, SourceFile
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Case, cases
from cutlass_gen.runtime.manifest import KernelExport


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


def function_source(module: str, entry: EntryPoint, exported: bool) -> SourceFile:
    texts = [KernelText(case.op, case.config, case.plan, entry.arch) for case in entry.cases]
    distinct: dict[str, KernelText] = {}
    for kernel in texts:
        distinct.setdefault(kernel.text, kernel)
    names = {text: f"kernel{number}" for number, text in enumerate(distinct, start=1)}
    kernels, scope = {names[text]: kernel for text, kernel in distinct.items()}, f"{entry.op.name}_kernels"
    code = render(
        "common/function.cu.j2",
        module=module,
        entry=entry,
        scope=scope,
        definitions=definitions(scope, texts[0].op, entry.arch, kernels, "checks"),
        names=[names[kernel.text] for kernel in texts],
        exported=exported,
    )
    return SourceFile(code, scope, kernels)


def function_sources(module: str, entries: Sequence[EntryPoint], exported: bool = True) -> dict[str, SourceFile]:
    return {f"{entry.op.name}.cu": function_source(module, entry, exported) for entry in entries}


def operations_source(module: str, entries: Sequence[EntryPoint]) -> Source:
    arch = entries[0].arch
    header = render("common/header.h.j2", arch, module=module, entries=entries)
    exports = [KernelExport(e.op, e.config, e.tuned, e.workspace_size, e.alignments) for e in entries]
    return Source(module, arch, function_sources(module, entries), header, exports)
