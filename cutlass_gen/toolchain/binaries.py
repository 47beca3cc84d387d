"""The cache of compiled libraries. Each file holds one, then the compiler's warnings, then a checksum."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.storage import cache_root, caching, digest, writing_to

_CHECKSUM_BYTES = len(digest())
_ABANDONED_SECONDS = 3600
_LIMIT_VARIABLE, _DEFAULT_MEGABYTES = "CUTLASS_GEN_CACHE_MB", 4096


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
    with contextlib.suppress(OSError):  # A read-only cache still answers.
        os.utime(path_of(key))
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


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_DEFAULT_MEGABYTES)
    if not (text.isascii() and text.isdigit() and len(text) < 12):
        raise InputError(f"{_LIMIT_VARIABLE}: expected a whole number of megabytes, got {text!r}")
    return int(text) * 2**20


def evict(limit: int) -> None:
    """Removes those that were used longest ago, until the rest fit."""
    files, kept = _files("*.so"), dict[int, bool]()
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        if (file := files[path]).st_ino not in kept:
            limit -= file.st_size
        if not kept.setdefault(file.st_ino, limit >= 0):
            with contextlib.suppress(OSError):
                path.unlink()


def clear() -> None:
    """Spares the drafts that another process may still be writing."""
    for path, file in _files("*").items():
        if not path.name.startswith(".") or file.st_mtime < time.time() - _ABANDONED_SECONDS:
            with writing_to(folder()):
                path.unlink(missing_ok=True)
