"""The source of a module, which `emit` returns and `build` compiles."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cutlass_gen.codegen.kernels import KernelText, launcher_unit
from cutlass_gen.codegen.rendering import header_text, included_by, inlined, render
from cutlass_gen.codegen.variants import compiled_archs
from cutlass_gen.core.errors import InputError, log
from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.output_folder import library_file, weights_file, write_module
from cutlass_gen.core.storage import SIGNATURE, Contents, digest
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.runtime import manifest
from cutlass_gen.runtime.library import BuiltLibrary
from cutlass_gen.runtime.manifest import Export, Manifest
from cutlass_gen.runtime.weights import Weights
from cutlass_gen.toolchain.compiler import Compiler, Unit, host_library
from cutlass_gen.toolchain.discovery import compile_flags, cutlass_include, find_toolchain
from cutlass_gen.weights.layout import WeightsLayout
from cutlass_gen.weights.sources import Checkpoint

_CMAKE_FILE = "CMakeLists.txt"


@dataclass(frozen=True)
class SourceFile:
    code: str
    scope: str = ""
    kernels: Mapping[str, KernelText] = field(default_factory=dict)  # Those that a build takes from cubins.
    has_device_code: bool = False  # Other than those kernels.

    @property
    def unit(self) -> Unit:
        if self.kernels:
            return launcher_unit(self.code, self.scope, self.kernels)
        return Unit(inlined(self.code), memory=2**30, is_cuda=self.has_device_code)


def source_name(stem: str, arch: Arch) -> str:
    return f"{stem}.{'cpp' if arch == CPU else 'cu'}"


def built_files(module: str) -> list[str]:
    """Those that every built folder has, whichever kernels win."""
    return [f"{module}.h", library_file(module), _CMAKE_FILE, manifest.FILE_NAME]


def check_symbols(module: str, functions: Iterable[str], has_weights: bool = False) -> None:
    suffixes = ("module_workspace_size", "status_string", *("weights_size", "check_weights") * has_weights)
    owners = {f"{module}_{suffix}": f"the module {module}" for suffix in suffixes}
    for name in functions:
        for symbol in (symbol_of(name), f"{symbol_of(name)}_workspace_size"):
            if symbol in owners:
                raise InputError(f"name: {name} and {owners[symbol]} would both define {symbol}")
            owners[symbol] = name


class Source:
    """The sources and the C header of a module."""

    def __init__(
        self,
        name: str,
        archs: Sequence[Arch],
        functions: Mapping[str, SourceFile],
        header: str,
        exports: Sequence[Export],
        layout: WeightsLayout | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._archs, self._exports, arch = tuple(archs), tuple(exports), archs[0]
        self._layout, self._checkpoint = layout, checkpoint or {}
        self.name = name
        self.header = header
        self.flags = compile_flags(*compiled_archs(archs))
        self.workspace_size = max(export.workspace_size for export in exports)
        file_name = source_name(name, arch)
        variables = {"module": name, "file_name": file_name, "workspace_size": self.workspace_size, "weights": layout}
        code = render("common/module.cu.j2", arch, **variables)
        main = functions.get(file_name)
        own = dataclasses.replace(main, code=f"{main.code}\n{code}") if main else SourceFile(code)
        self._sources = {**functions, file_name: own}

    @property
    def code(self) -> str:
        """All sources as one translation unit."""
        return inlined(*(file.code for file in self._sources.values()))

    @property
    def files(self) -> dict[str, str]:
        sources = {name: file.code for name, file in self._sources.items()}
        shared = {name: f"// {SIGNATURE}.\n{header_text(name)}" for name in included_by(sources.values())}
        return sources | {f"{self.name}.h": self.header} | shared

    @property
    def include_dirs(self) -> list[str]:
        return [] if CPU in self._archs else [str(cutlass_include())]

    @property
    def arguments(self) -> list[str]:
        """The names of the C parameters, in order."""
        if len(self._exports) > 1:
            raise InputError("arguments: a module has several functions; emit one operation to get its arguments")
        stream = ["stream"] * (CPU not in self._archs)
        return [*self._exports[0].signature.parameters, "workspace", "workspace_bytes", *stream]

    def _weights(self) -> Weights | None:
        return Weights.made_from(self._layout, self._checkpoint) if self._layout else None

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Any weights too."""
        files: dict[str, Contents] = {name: text.encode() for name, text in self.files.items()}
        if weights := self._weights():
            files[weights_file(self.name)] = weights.chunks()
        return write_module(folder, self.name, files)


def build_library(source: Source, jobs: int | None) -> BuiltLibrary:
    name, arch = source.name, source._archs[0]
    if arch == CPU:
        library = host_library(library_file(name), source.code)
    else:
        with Compiler(find_toolchain(), compiled_archs(source._archs), jobs) as compiler:
            library = compiler.library(library_file(name), [file.unit for file in source._sources.values()])
    kernels = [(f"{f.scope}::{own}", kernel) for f in source._sources.values() for own, kernel in f.kernels.items()]
    for symbol, _, text in (warning.partition(": ") for warning in library.warnings):
        owners = (owner for owner, kernel in kernels if symbol in kernel.symbols.values())
        log.warning("ptxas: %s: %s", next(owners, symbol), text)
    cmake = render("common/CMakeLists.txt.j2", arch, module=name, sources=source._sources, flags=source.flags)
    files = {file: text.encode() for file, text in (source.files | {_CMAKE_FILE: cmake}).items()}
    files[library_file(name)] = library.data
    described = Manifest(name, source._archs, source._exports, tuple(files), digest(library.data), source._layout)
    return BuiltLibrary(described, files, source._weights())
