"""Renders operations: for each a file of its kernels and of the C function that chooses among them."""

from collections.abc import Sequence

from cutlass_gen.codegen.kernels import KernelText, definitions
from cutlass_gen.codegen.rendering import render
from cutlass_gen.codegen.source import Source, SourceFile
from cutlass_gen.codegen.variants import EntryPoint
from cutlass_gen.core.target import Arch
from cutlass_gen.runtime.manifest import KernelExport


def function_source(module: str, entry: EntryPoint, exported: bool) -> SourceFile:
    distinct: dict[tuple[str, str], tuple[str, KernelText]] = {}

    def name_of(kernel: KernelText) -> str:
        return distinct.setdefault((kernel.arch.name, kernel.text), (f"kernel{len(distinct) + 1}", kernel))[0]

    names = {
        variant: [name_of(KernelText(case.op, case.config, case.plan, variant.arch)) for case in variant.cases]
        for variant in entry.variants
    }
    kernels, scope, first = dict(distinct.values()), f"{entry.op.name}_kernels", entry.variants[0]
    headers = ["checks", *["variants"] * (len(entry.variants) > 1)]
    code = render(
        "common/function.cu.j2",
        module=module,
        entry=entry,
        scope=scope,
        definitions=definitions(scope, first.cases[0].op, first.arch, kernels, *headers),
        kernels=kernels,
        names=names,
        has_several_archs=len({variant.arch.name for variant in entry.variants}) > 1,
        exported=exported,
    )
    return SourceFile(code, scope, kernels)


def function_sources(module: str, entries: Sequence[EntryPoint], exported: bool = True) -> dict[str, SourceFile]:
    return {f"{entry.op.name}.cu": function_source(module, entry, exported) for entry in entries}


def _export(entry: EntryPoint) -> KernelExport:
    first = entry.variants[0]
    return KernelExport(entry.op, first.config, first.tuned, entry.workspace_size, entry.alignments)


def operations_source(module: str, archs: Sequence[Arch], entries: Sequence[EntryPoint]) -> Source:
    header = render("common/header.h.j2", archs[0], module=module, archs=archs, entries=entries)
    return Source(module, archs, function_sources(module, entries), header, list(map(_export, entries)))
