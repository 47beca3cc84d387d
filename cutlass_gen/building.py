"""Takes operations or a graph to the sources of a module, and those to a library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass_gen.codegen import graphs
from cutlass_gen.codegen import operations as emitter
from cutlass_gen.codegen.operations import Entry
from cutlass_gen.codegen.source import Source, source_of
from cutlass_gen.core.checks import flag
from cutlass_gen.core.log import log
from cutlass_gen.core.names import module_name, module_name_from
from cutlass_gen.core.output_folder import library_file
from cutlass_gen.core.signature import Signature
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.graph import Graph, plan
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.selection import named_operations, target_arch
from cutlass_gen.runtime import manifest
from cutlass_gen.runtime.manifest import Export, Manifest
from cutlass_gen.runtime.module import Module
from cutlass_gen.toolchain.binaries import Compiled
from cutlass_gen.toolchain.compiler import Compiler, Unit
from cutlass_gen.toolchain.discovery import find_toolchain
from cutlass_gen.toolchain.host import host_library

Choose = Callable[[Sequence[Operation], Arch], list[Entry]]


@dataclass(frozen=True)
class Draft:
    source: Source
    exports: tuple[Export, ...] = ()
    graphs: tuple[Signature, ...] = ()

    def _library(self, jobs: int | None) -> Compiled:
        source, files = self.source, self.source._sources.values()
        if source._arch == CPU:
            return host_library(library_file(source.name), source.code)
        units = [Unit(file.code, file.cost.together, file.cost.memory) for file in files]
        with Compiler(find_toolchain(), source._arch, jobs) as compiler:
            return compiler.library(library_file(source.name), units)

    def compile(self, jobs: int | None) -> Module:
        source, name, compiled = self.source, self.source.name, self._library(jobs)
        library = compiled.data
        for warning in compiled.warnings:
            log.warning("ptxas: %s", warning)
        texts = source.files | {
            "CMakeLists.txt": emitter.module_cmake(name, source._sources, source._arch, source.flags)
        }
        files = {file: text.encode() for file, text in texts.items()} | {library_file(name): library}
        return Module(Manifest(name, source._arch, self.exports, tuple(files), digest(library), self.graphs), files)


def operations_in(what: object, fuse: bool) -> list[Operation]:
    """Those that a profiler can tune, each with a name of its own."""
    return (
        list(plan.operations(plan.lowered(what, flag("fuse", fuse))).values())
        if isinstance(what, Graph)
        else named_operations(what)
    )


def default_module_name(ops: Sequence[Operation]) -> str:
    return module_name_from(ops[0].name) if len(ops) == 1 else "kernels"


def built_files(module: str) -> list[str]:
    """Those that every built folder has, whichever kernels win."""
    return [f"{module}.h", library_file(module), "CMakeLists.txt", manifest.FILE_NAME]


def _graph_draft(graph: Graph, arch: Arch, module: str, choose: Choose) -> Draft:
    named = plan.operations(graph)
    entries = choose([] if arch == CPU else list(named.values()), arch)
    source, signature = graphs.render(module, graph, arch, named, entries)
    return Draft(source, graphs=(signature,))


def draft(what: object, arch: object, name: str | None, fuse: bool, choose: Choose) -> Draft:
    if isinstance(what, Graph):
        target, module = (
            CPU if arch == CPU.name else target_arch(arch),
            module_name_from(what.name) if name is None else module_name(name),
        )
        return _graph_draft(plan.lowered(what, flag("fuse", fuse)), target, module, choose)
    ops = named_operations(what)
    name = default_module_name(ops) if name is None else name
    emitter.check_symbols(module_name(name), (op.name for op in ops))
    entries = choose(ops, target_arch(arch))
    exports = tuple(Export(e.op, e.config, e.tuned, e.workspace_size, e.alignments) for e in entries)
    return Draft(source_of(name, entries), exports)
