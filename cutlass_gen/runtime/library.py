"""A built library and its files, held in memory so that it outlives the cache and the folder it came from."""

import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import Error, InputError
from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.output_folder import library_file, weights_file, write_module
from cutlass_gen.core.signature import Signature
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import CPU
from cutlass_gen.runtime.manifest import FILE_NAME, Manifest
from cutlass_gen.runtime.weights import Weights

_LOADED: dict[str, ctypes.CDLL] = {}
MOST_PARAMETERS = 1020  # ctypes passes 1024 arguments at most.


@dataclass(frozen=True)
class BuiltLibrary:
    manifest: Manifest
    files: Mapping[str, bytes]
    weights: Weights | None = None

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "BuiltLibrary":
        with reading(f"folder {folder}"):
            root = Path(folder)
            if not (root / FILE_NAME).is_file():
                raise InputError(f"has no {FILE_NAME}; `build` writes one, `generate` does not")
            manifest = Manifest.from_json((root / FILE_NAME).read_bytes())
            # A deployment may have left the sources out.
            files = {name: (root / name).read_bytes() for name in manifest.files if (root / name).is_file()}
            library = library_file(manifest.name)
            if digest(files.get(library, b"")) != manifest.library_digest:
                raise InputError(f"{library} is missing or is not the one that the manifest describes")
            path = root / weights_file(manifest.name)
            return cls(manifest, files, Weights.read(manifest.weights, path) if manifest.weights else None)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        weights = {weights_file(self.manifest.name): self.weights.chunks()} if self.weights else {}
        return write_module(
            folder, self.manifest.name, {**self.files, **weights, FILE_NAME: self.manifest.to_json().encode()}
        )

    @cached_property
    def _handle(self) -> ctypes.CDLL:
        # The loader remembers paths, so opening a rebuilt folder's own file would return the old code.
        name, key = self.manifest.name, self.manifest.library_digest
        if key not in _LOADED:
            with tempfile.TemporaryDirectory(prefix="cutlass-gen-") as scratch:
                copy = Path(scratch, f"{key}.so")
                copy.write_bytes(self.files[library_file(name)])
                try:
                    _LOADED[key] = ctypes.CDLL(str(copy))
                except OSError as error:
                    if missing := re.search(r"undefined symbol: (\w+)", str(error)):
                        remedy = "first load its library with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"
                        raise Error(f"{name} calls {missing[1]}, which is not defined: {remedy}") from error
                    raise Error(f"cannot load {library_file(name)} through TMPDIR: {error}") from error
        return _LOADED[key]

    def function(self, signature: Signature) -> Callable[..., int]:
        name, symbol = signature.name, symbol_of(signature.name)
        if len(signature.parameters) > MOST_PARAMETERS:
            raise InputError(f"{name}: Python can pass it at most {MOST_PARAMETERS} tensors and sizes; call it from C")
        parts = {ctypes.c_void_p: signature.tensors, ctypes.c_int64: signature.dims, ctypes.c_float: signature.scalars}
        types = [type_ for type_, parameters in parts.items() for _ in parameters]
        types[:0] = [ctypes.c_void_p] * signature.takes_weights
        stream = [] if CPU in self.manifest.archs else [ctypes.c_void_p]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *types, ctypes.c_void_p, ctypes.c_size_t, *stream)
        # A library that was built on another glibc may export a name that now gains a suffix.
        return prototype((symbol if hasattr(self._handle, f"{symbol}_workspace_size") else name, self._handle))

    def status_string(self, status: int) -> str:
        prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)
        return str(prototype((f"{self.manifest.name}_status_string", self._handle))(status).decode())
