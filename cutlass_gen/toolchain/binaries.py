"""The cache of compiled libraries. Each file holds one, then the compiler's warnings, then a checksum."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cutlass_gen.core.storage import cache_root, caching, digest, writing_to

_CHECKSUM_BYTES = len(digest())
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Compiled:
    data: bytes
    warnings: tuple[str, ...] = ()


def folder() -> Path:
    return cache_root() / "binaries"


def path_of(key: str) -> Path:
    return folder() / f"{key}.so"


def read(key: str) -> Compiled | None:
    """A missing or damaged entry is a miss."""
    try:
        stored = path_of(key).read_bytes()
    except OSError:
        return None
    data, _, warnings = stored[:-_CHECKSUM_BYTES].rpartition(b"\0")
    is_whole = stored[-_CHECKSUM_BYTES:] == digest(data, warnings).encode()
    return Compiled(data, tuple(warnings.decode().splitlines())) if is_whole else None


def store(keys: Sequence[str], compiled: Compiled) -> None:
    """Sources that were compiled together share one file under several keys."""
    first, *others = map(path_of, keys)
    own, warnings = folder() / f".{uuid.uuid4().hex}.draft", "\n".join(compiled.warnings).encode()
    alias = own.with_suffix(".link")
    with caching(), writing_to(folder()):
        try:
            own.write_bytes(compiled.data + b"\0" + warnings + digest(compiled.data, warnings).encode())
            for path in others:
                try:
                    os.link(own, alias)
                except OSError:
                    shutil.copyfile(own, alias)
                alias.replace(path)
            own.replace(first)
        finally:
            own.unlink(missing_ok=True)
            alias.unlink(missing_ok=True)


def _files(pattern: str) -> dict[Path, os.stat_result]:
    """Another process may remove any of them meanwhile."""
    found = {}
    for path in folder().glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def usage() -> tuple[int, int]:
    """Entries, and bytes on disk."""
    files = _files("*.so").values()
    return len(files), sum({file.st_ino: file.st_size for file in files}.values())


def clear() -> None:
    """Spares the drafts that another process may still be writing."""
    for path, file in _files("*").items():
        if not path.name.startswith(".") or file.st_mtime < time.time() - _ABANDONED_SECONDS:
            with writing_to(folder()):
                path.unlink(missing_ok=True)
