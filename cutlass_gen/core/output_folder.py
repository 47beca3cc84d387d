"""Writes a module's files into the user's folder."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import SoftFileLock, Timeout

from cutlass_gen.core.errors import Error, InputError
from cutlass_gen.core.storage import SIGNATURE, Contents, check_writable, opening_of, publish, writing_to

_OPENINGS = [f"{start}{SIGNATURE}".encode() for start in ("// ", "/* ", "# ", '{\n "origin": "')]
_ELF_MAGIC, _ELF_HEADER = b"\x7fELF", struct.Struct("<40xQ10xHH2x")  # The section table's offset, entry size and count.
_LOCK_FILE, _LOCK_SECONDS = ".cutlass-gen.lock", 60


def library_file(module: str) -> str:
    return f"lib{module}.so"


def weights_file(module: str) -> str:
    return f"{module}.safetensors"


def _is_source_of(module: str, path: Path) -> bool:
    """A source's first line has its file name, which tells it from a copy that the user keeps."""
    first_line = f"// {SIGNATURE} for the module {module}, as {path.name}.\n"
    return path.is_file() and path.read_bytes().startswith(first_line.encode())


def _is_replaceable(contents: bytes) -> bool:
    """Whether it was generated, or is cut too short to show that and to be of any use."""
    written = contents.rstrip(b"\0")  # A crash can leave zeros where data was to go.
    if SIGNATURE.encode() in written or any(opening.startswith(written) for opening in (*_OPENINGS, _ELF_MAGIC)):
        return True
    sections, size, count = _ELF_HEADER.unpack_from(written.ljust(_ELF_HEADER.size, b"\xff"))
    return written.startswith(_ELF_MAGIC) and len(written) <= sections + size * (count - 1)


def _earlier_output(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    old = {}
    for name in (name for name in names if (root / name).exists()):
        read = opening_of if name.endswith(weights_file("")) else Path.read_bytes
        if not ((root / name).is_file() and _is_replaceable(contents := read(root / name))):
            raise InputError(f"output: {root / name} exists and was not generated; move it or choose another folder")
        old[name] = contents
    return old


def check_output(root: Path, names: Iterable[str]) -> None:
    """Fails as `write_module` would for files of these names, so that nothing need be compiled first."""
    if os.path.isfile(root):  # noqa: PTH113 (Path.is_file raises for a name that is too long.)
        raise InputError(f"output: {root} is a file, not a folder")
    check_writable(root)
    _earlier_output(root, names)


def _check_replaceable(root: Path, module: str, files: Mapping[str, Contents]) -> None:
    old = _earlier_output(root, files)
    library = library_file(module)
    if library not in files and (root / library).exists() and old != files:
        raise InputError(f"output: {root / library} would no longer match its header; build again or remove it")
    others = [name for name in old if not name.endswith(".cuh")]  # Headers are shared.
    if others and f"{module}.h" not in old:
        warnings.warn(f"{root} held another module, whose {' and '.join(others)} are replaced", stacklevel=4)


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    """This kind of lock leaves no file behind, and also works over NFS."""
    try:
        with SoftFileLock(root / _LOCK_FILE, timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise Error(f"another process is writing to {root}; if there is none, remove {_LOCK_FILE} there") from None


def write_module(folder: str | os.PathLike[str], module: str, files: Mapping[str, Contents]) -> list[Path]:
    """Replaces a module's earlier output, and never a file that someone else wrote."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder: expected a path, got {folder!r}")
    root = Path(folder)
    check_output(root, ())
    with writing_to(root), _locked(root):
        _check_replaceable(root, module, files)
        publish(root, files)
        # A source left from an earlier build would define the same functions a second time.
        for source in (*root.glob("*.cu"), *root.glob("*.cpp")):
            if source.name not in files and _is_source_of(module, source):
                source.unlink()
    return [root / name for name in files]
