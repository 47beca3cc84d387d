"""A built library and its files, held in memory so that it outlives the cache and the folder it came from."""

import ctypes
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import Error, InputError, not_one_of
from cutlass_gen.core.output_folder import library_file, write_module
from cutlass_gen.core.storage import digest
from cutlass_gen.runtime import manifest
from cutlass_gen.runtime.kernel import Kernel
from cutlass_gen.runtime.manifest import Manifest
from cutlass_gen.runtime.model import Model

_LOADED: dict[str, ctypes.CDLL] = {}


class UnknownKernelError(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Module(Mapping[str, Any]):
    """Kernels, or a graph's model, by name. One workspace of `workspace_size` bytes serves them all."""

    def __init__(self, contents: Manifest, files: Mapping[str, bytes]) -> None:
        self._manifest = contents
        self._files = files
        functions = [
            *(Kernel(self, export) for export in contents.exports),
            *(Model(self, own) for own in contents.graphs),
        ]
        self._kernels = {function.name: function for function in functions}
        self.name = contents.name
        self.arch = contents.arch.name
        self.workspace_size = max((function.workspace_size for function in functions), default=0)

    def __getitem__(self, name: str) -> Any:
        if name not in self._kernels:
            raise UnknownKernelError(str(not_one_of("kernel", name, self._kernels)))
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Module {self.name} for {self.arch}: {', '.join(self)}>"

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the sources, header, library, manifest and CMake file."""
        return write_module(folder, self.name, {**self._files, manifest.FILE_NAME: self._manifest.to_json().encode()})

    @cached_property
    def _library(self) -> ctypes.CDLL:
        # The loader remembers paths, so opening a rebuilt folder's own file would return the old code.
        key = self._manifest.library_digest
        if key not in _LOADED:
            with tempfile.TemporaryDirectory(prefix="cutlass-gen-") as scratch:
                copy = Path(scratch, f"{key}.so")
                copy.write_bytes(self._files[library_file(self.name)])
                try:
                    _LOADED[key] = ctypes.CDLL(str(copy))
                except OSError as error:
                    if missing := re.search(r"undefined symbol: (\w+)", str(error)):
                        remedy = "first load its library with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"
                        raise Error(f"{self.name} calls {missing[1]}, which is not defined: {remedy}") from error
                    raise Error(f"cannot load {library_file(self.name)} through TMPDIR: {error}") from error
        return _LOADED[key]

    def _status_string(self, status: int) -> str:
        describe = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)((f"{self.name}_status_string", self._library))
        return str(describe(status).decode())


def load(folder: str | os.PathLike[str]) -> Module:
    """Opens a built folder. Needs no nvcc."""
    with reading(f"folder {folder}"):
        root = Path(folder)
        if not (root / manifest.FILE_NAME).is_file():
            raise InputError(f"has no {manifest.FILE_NAME}; `build` writes one, `generate` does not")
        contents = Manifest.from_json((root / manifest.FILE_NAME).read_bytes())
        # A deployment may have left the sources out.
        files = {name: (root / name).read_bytes() for name in contents.files if (root / name).is_file()}
        library = library_file(contents.name)
        if digest(files.get(library, b"")) != contents.library_digest:
            raise InputError(f"{library} is missing or is not the one that the manifest describes")
    return Module(contents, files)
