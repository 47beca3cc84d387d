"""Reads operations from CSV, TOML and JSON files, and from words on a command line."""

import itertools
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from cutlass_gen.core.checks import read_limited, reading
from cutlass_gen.core.errors import InputError, SkippedRowsWarning
from cutlass_gen.ops.operation import DefaultName, Operation
from cutlass_gen.workload import documents, tables
from cutlass_gen.workload.entries import Entry
from cutlass_gen.workload.spelling import assignment, unique

MAX_BYTES = 64 * 2**20
MAX_OPERATIONS = 100_000

_READERS = {
    ".csv": tables.entries,
    ".tsv": tables.entries,
    ".txt": tables.entries,  # What a spreadsheet calls its UTF-16 export.
    ".toml": documents.toml_entries,
    ".json": documents.json_entries,
}


def _entries(file: Path) -> list[Entry]:
    if (reader := _READERS.get(file.suffix.lower())) is None:
        raise InputError(f"a workload file ends in {', '.join(_READERS)}")
    data = read_limited(file, MAX_BYTES)
    # Every valid value is ASCII, so bytes of another encoding can only spoil a title, or a field that is then refused.
    text = data.decode(json.detect_encoding(data), errors="replace")
    entries = list(itertools.islice(reader(text), MAX_OPERATIONS + 1))
    if not 0 < len(entries) <= MAX_OPERATIONS:
        raise InputError(f"holds more than {MAX_OPERATIONS} operations" if entries else "holds no operations")
    return entries


def read_workload(path: str | os.PathLike[str], *, skip_unsupported: bool = False) -> list[Operation]:
    """The operations in a file. The error for a bad file lists every mistake, one a line."""
    with reading(str(path)):
        entries = _entries(Path(path))
    operations, problems, places = [], list[str](), dict[str, str]()
    for entry in entries:
        op, own = entry.read()
        if op and not isinstance(op.name, DefaultName):
            own += [f"name: {op.name!r} is given twice, first in {places[op.name]}"] if op.name in places else []
            places.setdefault(op.name, entry.where)
        operations += [op] if op else []
        problems += (f"{path}, {entry.where}: {problem}" for problem in own)
    can_skip = bool(operations) and entries[0].is_foreign
    if problems and not (can_skip and skip_unsupported):
        offer = f"To read its other {len(operations)} problem(s), use --skip-unsupported or skip_unsupported=True."
        raise InputError("\n".join(problems + [offer] * can_skip))
    for problem in problems:
        warnings.warn(f"skipped {problem}", SkippedRowsWarning, stacklevel=2)
    return operations


def parse_inline(words: Sequence[str]) -> Operation:
    """Reads `gemm m=1820 n=768 k=768`."""
    op, problems = Entry("", unique([("op", words[0]), *(assignment("field", word) for word in words[1:])])).read()
    if op is None:
        raise InputError("\n".join(problems))
    return op
