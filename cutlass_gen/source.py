"""What `emit` returns."""

import os
from collections.abc import Sequence
from pathlib import Path

from cutlass_gen import emitter
from cutlass_gen.emitter import Entry
from cutlass_gen.errors import InputError
from cutlass_gen.output import write_module
from cutlass_gen.toolchain.discovery import compile_flags, cutlass_include


class Source:
    """The CUDA sources and the C header of a module."""

    def __init__(self, name: str, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._sources = emitter.module_sources(name, entries)
        self.name = name
        self.header = emitter.module_header(name, entries)
        self.flags = compile_flags(entries[0].arch)
        self.workspace_size = emitter.module_workspace_size(entries)

    @property
    def code(self) -> str:
        """All sources as one translation unit."""
        return "\n".join(file.code for file in self._sources.values())

    @property
    def files(self) -> dict[str, str]:
        return {name: file.code for name, file in self._sources.items()} | {f"{self.name}.h": self.header}

    @property
    def include_dirs(self) -> list[str]:
        return [str(cutlass_include())]

    @property
    def arguments(self) -> list[str]:
        """The names of the C parameters, in order."""
        if len(self._entries) > 1:
            raise InputError("arguments: a module has several functions; emit one operation to get its arguments")
        op = self._entries[0].op
        tensors = (tensor.name for tensor in op.tensors)
        return [*tensors, *op.size_parameters, *op.scalars, "workspace", "workspace_bytes", "stream"]

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        return write_module(folder, self.name, {name: text.encode() for name, text in self.files.items()})
