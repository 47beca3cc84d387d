"""Writes a module's files into the user's folder."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from cutlass_gen.errors import InputError
from cutlass_gen.storage import SIGNATURE, publish, writing_to


def library_file(module: str) -> str:
    return f"lib{module}.so"


def _is_source_of(module: str, path: Path) -> bool:
    """A source's first line has its file name, which tells it from a copy that the user keeps."""
    first_line = f"// {SIGNATURE} for the module {module}, as {path.name}.\n"
    return path.is_file() and path.read_bytes().startswith(first_line.encode())


def _check_replaceable(root: Path, module: str, files: Mapping[str, bytes]) -> None:
    old = {
        name: b"" if (root / name).is_dir() else (root / name).read_bytes() for name in files if (root / name).exists()
    }
    for name, contents in old.items():
        if SIGNATURE.encode() not in contents:
            raise InputError(f"output: {root / name} exists and was not generated; move it or choose another folder")
    library = library_file(module)
    if library not in files and (root / library).exists() and old != files:
        raise InputError(f"output: {root / library} would no longer match its header; build again or remove it")
    if old and f"{module}.h" not in old:
        warnings.warn(f"{root} held another module, whose {' and '.join(old)} are replaced", stacklevel=4)


def write_module(folder: str | os.PathLike[str], module: str, files: Mapping[str, bytes]) -> list[Path]:
    """Replaces a module's earlier output, and never a file that someone else wrote."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder: expected a path, got {folder!r}")
    root = Path(folder)
    if os.path.isfile(root):  # noqa: PTH113 (Path.is_file raises for a name that is too long.)
        raise InputError(f"output: {root} is a file, not a folder")
    with writing_to(root):
        _check_replaceable(root, module, files)
        publish(root, files)
        # A source left from an earlier build would define the same functions a second time.
        for source in (*root.glob("*.cu"), *root.glob("*.cpp")):
            if source.name not in files and _is_source_of(module, source):
                source.unlink()
    return [root / name for name in files]
