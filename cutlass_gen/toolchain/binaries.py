"""The cache of compiled libraries. Each file ends in its own checksum, which the loader ignores."""

import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from cutlass_gen.storage import cache_root, digest, publish, writing_to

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


def store(keys: Sequence[str], binary: bytes) -> None:
    """Sources that were compiled together share one file under several keys."""
    first, *others = map(path_of, keys)
    own = folder() / f".{uuid.uuid4().hex}.draft"
    publish(folder(), {own.name: binary + digest(binary).encode()})
    with writing_to(folder()):
        for path in others:
            alias = own.with_suffix(".link")
            try:
                os.link(own, alias)
            except OSError:
                shutil.copyfile(own, alias)
            alias.replace(path)
        own.replace(first)


def usage() -> tuple[int, int]:
    """Entries, and bytes on disk."""
    files = [path.stat() for path in folder().glob("*.so")]
    return len(files), sum({file.st_ino: file.st_size for file in files}.values())
