"""Workloads as tables, with commas, semicolons or tabs between their cells."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from cutlass_gen import ops
from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.values import reading
from cutlass_gen.workload import cutlass_profiler
from cutlass_gen.workload.entries import Entry
from cutlass_gen.workload.spelling import keyword, unique

_DELIMITERS = ",;\t"
_COLUMNS = ["op", *dict.fromkeys(field.name for own in ops.DESCRIPTIONS.values() for field in dataclasses.fields(own))]
_COMMENT = re.compile(r"""\s*"?#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])""")  # Unlike a spreadsheet's #REF! or ####.
_MOST_TITLE_LINES = 1000

Row = tuple[int, list[str]]  # Its line, and its cells.


def _rows(lines: Sequence[str], delimiter: str, skipped: int = 0) -> Iterator[Row]:
    """Those that are not blank."""
    reader, start = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True), skipped + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {start}: {error}") from error


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """How many lines come before it, and its delimiter."""
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            words = [keyword(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if len(set(words) & set(_COLUMNS)) >= (2 if "op" in words else 3) or cutlass_profiler.wrote(words):
                return index, delimiter
            if set(words) & ops.DESCRIPTIONS.keys() and sum(word.isdigit() for word in words) >= 3:
                raise InputError(f"line {index + 1}: an operation comes before any header, such as op,m,n,k")
    raise InputError("holds no operations: no line is a header, such as op,m,n,k")


def _misalignment(cells: Sequence[str], header: Sequence[str], delimiter: str, usual_length: int) -> str | None:
    """A delimiter inside a cell moves the cells after it, which may still look valid."""
    if any(cell for index, cell in enumerate(cells) if index >= len(header) or not header[index]):
        return f"a cell has no column; put quotes around a cell that holds {delimiter!r}"
    for first, second in itertools.pairwise(cells if delimiter == "," else ()):
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", pair := f"{first},{second}") and (
            second.startswith("0") or len(cells) > usual_length
        ):
            return f"{pair} is ambiguous, since it may be one number or two; write only digits"
    return None


def entries(text: str) -> Iterator[Entry]:
    # Files that were joined repeat their byte-order mark and their header.
    lines = ["\n" if _COMMENT.match(line) else line for line in io.StringIO(text.replace("\ufeff", ""), newline="")]
    skipped, delimiter = _find_header(lines)
    rows = list(_rows(lines, delimiter, skipped))
    header_line, header = rows[0][0], [keyword(cell) for cell in rows[0][1]]
    body = [
        (line, cells)
        for line, cells in rows[1:]
        if keyword(cells[0]) != header[0] or list(map(keyword, cells)) != header
    ]
    if cutlass_profiler.wrote(header):
        yield from cutlass_profiler.entries((line, dict(zip(header, cells, strict=False))) for line, cells in body)
        return

    with reading(f"line {header_line}"):
        unique((name, None) for name in header if name)
    unknown = [name for name in header if name and name not in _COLUMNS]
    if problems := [
        *(str(not_one_of("column", name, _COLUMNS)) for name in unknown),
        *["op: required"] * ("op" not in header),
    ]:
        yield Entry(f"line {header_line}", None, tuple(problems))
    usual_length = max(len(header), min((len(cells) for _, cells in body), default=0))
    for line, cells in body if "op" in header else ():
        fields = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}
        problem = _misalignment(cells, header, delimiter, usual_length)
        yield Entry(f"line {line}", fields, (problem,) if problem else (), decimal_comma=delimiter != ",")
