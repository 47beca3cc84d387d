"""What `emit` returns."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from cutlass_gen.codegen import operations as emitter
from cutlass_gen.codegen.operations import Entry, SourceFile
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.output_folder import write_module
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.toolchain.discovery import compile_flags, cutlass_include


class Source:
    """The sources and the C header of a module."""

    def __init__(
        self,
        name: str,
        arch: Arch,
        functions: Mapping[str, SourceFile],
        header: str,
        workspace_size: int,
        arguments: Sequence[str] | None,
    ) -> None:
        self._arch, self._arguments = arch, arguments
        self._sources = emitter.with_module_functions(name, arch, functions, workspace_size)
        self.name = name
        self.header = header
        self.flags = compile_flags(arch)
        self.workspace_size = workspace_size

    @property
    def code(self) -> str:
        """All sources as one translation unit."""
        return "\n".join(file.code for file in self._sources.values())

    @property
    def files(self) -> dict[str, str]:
        return {name: file.code for name, file in self._sources.items()} | {f"{self.name}.h": self.header}

    @property
    def include_dirs(self) -> list[str]:
        return [] if self._arch == CPU else [str(cutlass_include())]

    @property
    def arguments(self) -> list[str]:
        """The names of the C parameters, in order."""
        if self._arguments is None:
            raise InputError("arguments: a module has several functions; emit one operation to get its arguments")
        return list(self._arguments)

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        return write_module(folder, self.name, {name: text.encode() for name, text in self.files.items()})


def source_of(module: str, entries: Sequence[Entry]) -> Source:
    op, tensors = entries[0].op, (tensor.name for tensor in entries[0].op.tensors)
    arguments = [*tensors, *op.size_parameters, *op.scalars, "workspace", "workspace_bytes", "stream"]
    return Source(
        module,
        entries[0].arch,
        emitter.function_sources(module, entries),
        emitter.module_header(module, entries),
        max(entry.workspace_size for entry in entries),
        arguments if len(entries) == 1 else None,
    )
