"""Workloads as tables, with commas, semicolons or tabs between their cells."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from cutlass_gen import ops
from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.workload import cutlass_profiler, tunableop
from cutlass_gen.workload.entries import FIELDS, Entry
from cutlass_gen.workload.spelling import Fields, field_name, is_ignored, keyword, unique

_COMMENT = re.compile(r"""\s*"?#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])""")  # Unlike a spreadsheet's #REF! or ####.
_MOST_TITLE_LINES = 1000


def _find_start(lines: Sequence[str]) -> tuple[int, str]:
    """How many lines come before the table, and its delimiter."""
    for (index, line), delimiter in itertools.product(enumerate(lines[:_MOST_TITLE_LINES]), ",;\t"):
        words = [field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
        is_foreign = cutlass_profiler.wrote(words) or (len(words) > 1 and tunableop.wrote(words[0]))
        if not _COMMENT.match(line):
            if is_foreign or len(set(words) & set(FIELDS)) >= (2 if "op" in words else 3):
                return index, delimiter
            if set(words) & ops.DESCRIPTIONS.keys() and sum(word.isdigit() for word in words) >= 3:
                raise InputError(f"line {index + 1}: an operation comes before any header, such as op,m,n,k")
    raise InputError("holds no operations: no line is a header, such as op,m,n,k")


def _rows(lines: Sequence[str], skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are neither blank nor comments, each with its line."""
    start = skipped + 1
    # A line that goes on with a quoted cell is no comment, whatever it starts with.
    numbered = enumerate(lines[skipped:], start)
    text = ("\n" if number == start and _COMMENT.match(line) else line for number, line in numbered)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {start}: {error}") from error


def _misalignment(cells: Sequence[str], header: Sequence[str], delimiter: str, usual_length: int) -> str | None:
    """A delimiter inside a cell moves the cells after it, which may still look valid."""
    if any(cell and not name for cell, name in itertools.zip_longest(cells, header)):
        return f"a cell has no column; put quotes around a cell that holds {delimiter!r}"
    sizes = (cell if name in FIELDS else "" for cell, name in zip(cells, header, strict=False))
    for pair in map(",".join, zip(sizes, cells[1:], strict=False) if delimiter == "," else ()):
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", pair) and (",0" in pair or len(cells) > usual_length):
            return f"{pair} is ambiguous, since it may be one number or two; write only digits"
    return None


def _distinct_problems(rows: Iterable[tuple[int, list[str]]], read: Callable[[list[str]], Fields]) -> Iterator[Entry]:
    """Other programs write a row for each kernel. This gives each problem and mistake once, at its first line."""
    seen = set()
    for line, row in rows:
        try:
            entry = Entry(f"line {line}", read(row), is_foreign=True)
        except (InputError, KeyError) as error:
            problem = f"{error.args[0]}: required" if isinstance(error, KeyError) else str(error)
            entry = Entry(f"line {line}", None, (problem,), is_foreign=True)
        if (key := (str(entry.fields), entry.problems)) not in seen:
            seen.add(key)
            yield entry


def entries(text: str) -> Iterator[Entry]:
    # Files that were joined repeat their byte-order mark and their header.
    lines = list(io.StringIO(text.replace("\ufeff", ""), newline=""))
    skipped, delimiter = _find_start(lines)
    rows = list(_rows(lines, skipped, delimiter))
    where, header = f"line {rows[0][0]}", list(map(field_name, rows[0][1]))
    if tunableop.wrote(header[0]):
        yield from _distinct_problems((row for row in rows if keyword(row[1][0]) != "validator"), tunableop.problem)
        return
    body = [
        (line, cells)
        for line, cells in rows
        if field_name(cells[0]) != header[0] or list(map(field_name, cells)) != header
    ]
    if cutlass_profiler.wrote(header):
        names = list(map(keyword, rows[0][1]))
        yield from _distinct_problems(body, lambda cells: cutlass_profiler.problem(names, cells))
        return

    header[0] = header[0] or "index"  # What pandas and R write first.
    columns = [name for name in header if name and not is_ignored(name)]
    with reading(where):
        unique((name, None) for name in columns)
    if unknown := [name for name in columns if name not in FIELDS]:
        yield Entry(where, None, tuple(f"{not_one_of('column', name, [*FIELDS, 'notes'])}" for name in unknown))
    usual_length = max(len(header), min((len(cells) for _, cells in body), default=0))
    for line, cells in body:
        fields = {name: cell for name, cell in zip(header, cells, strict=False) if name in FIELDS}
        problem = _misalignment(cells, header, delimiter, usual_length)
        yield Entry(f"line {line}", fields, (problem,) if problem else (), decimal_comma=delimiter != ",")
