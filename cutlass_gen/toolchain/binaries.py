"""The cache of compiled libraries. Each file ends in its own checksum, which the loader ignores."""

import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from cutlass_gen.storage import cache_root, caching, digest, writing_to

_CHECKSUM_BYTES = len(digest())


def folder() -> Path:
    return cache_root() / "binaries"


def path_of(key: str) -> Path:
    return folder() / f"{key}.so"


def read(key: str) -> bytes | None:
    """A missing or damaged entry is a miss."""
    try:
        stored = path_of(key).read_bytes()
    except OSError:
        return None
    binary, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return binary if checksum == digest(binary).encode() else None


def store(keys: Sequence[str], binary: bytes) -> bool:
    """Whether the cache could take it. Sources that were compiled together share one file under several keys."""
    first, *others = map(path_of, keys)
    own = folder() / f".{uuid.uuid4().hex}.draft"
    alias = own.with_suffix(".link")
    with caching(), writing_to(folder()):
        try:
            own.write_bytes(binary + digest(binary).encode())
            for path in others:
                try:
                    os.link(own, alias)
                except OSError:
                    shutil.copyfile(own, alias)
                alias.replace(path)
            own.replace(first)
            return True
        finally:
            own.unlink(missing_ok=True)
            alias.unlink(missing_ok=True)
    return False


def usage() -> tuple[int, int]:
    """Entries, and bytes on disk."""
    files = [path.stat() for path in folder().glob("*.so")]
    return len(files), sum({file.st_ino: file.st_size for file in files}.values())
