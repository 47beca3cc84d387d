"""Reads operations from CSV, TOML and JSON files, and from words on a command line."""

import csv
import dataclasses
import io
import json
import os
import re
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from cutlass_gen import ops
from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.ops.operation import Operation
from cutlass_gen.sizes import Size
from cutlass_gen.values import check_format, reading

FORMAT = 1
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

Value = TypeVar("Value")
# Where an operation stands in its file, and its fields.
Located = tuple[str, Any]


def read_workload(path: str | os.PathLike[str]) -> list[Operation]:
    """The operations in a file. The error for a bad file lists every bad operation."""
    with reading(str(path)):
        file = Path(path)
        if (reader := _READERS.get(file.suffix.lower())) is None:
            raise InputError(f"a workload file ends in {', '.join(_READERS)}")
        entries = list(reader(file.read_text(encoding="utf-8-sig")))
        if not entries:
            raise InputError("holds no operations")
    operations, problems = [], []
    for where, fields in entries:
        try:
            operations.append(_operation(fields))
        except InputError as error:
            problems.append(f"{path}, {where}: {error}")
    if problems:
        raise InputError("\n".join(problems))
    return operations


def parse_inline(words: Sequence[str]) -> Operation:
    """Reads `gemm m=1820 n=768 k=768`."""
    return _operation(_unique([("op", words[0]), *(_assignment("field", word) for word in words[1:])]))


def _assignment(field: str, word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not equals:
        raise InputError(f"{field}: expected name=value, got {word!r}")
    return name.strip(), value.strip()


def _unique(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    fields: dict[str, Value] = {}
    for name, value in pairs:
        if name in fields:
            raise InputError(f"{name}: given twice")
        fields[name] = value
    return fields


@cache
def _field_types(description: type[Operation]) -> dict[str, tuple[object, ...]]:
    return {field.name: (field.type, *typing.get_args(field.type)) for field in dataclasses.fields(description)}


def _operation(fields: object) -> Operation:
    if not isinstance(fields, Mapping):
        raise InputError(f"expected an operation's fields, got {fields!r}")
    types = _field_types(ops.description_of(fields))
    return ops.from_dict({name: _typed(name, value, types.get(name, ())) for name, value in fields.items()})


def _typed(field: str, value: object, types: tuple[object, ...]) -> object:
    """Text that does not fit its field is left as it is, for the description to refuse."""
    if not isinstance(value, str):
        return value
    if (int in types or Size in types) and re.fullmatch(r"[+-]?[0-9]{1,30}", value):
        return int(value)
    if float in types and re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", value):
        return float(value)
    if bool in types:
        return _FLAGS.get(value.lower(), value)
    if field == "operands":
        words = re.findall(r"[^\s,;]+", re.sub(r"\s*=\s*", "=", value))
        return _unique(_assignment(field, word) for word in words)
    return value


def _csv_entries(text: str) -> Iterator[Located]:
    rows = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    header: list[str] = []
    try:
        for cells in ([cell.strip() for cell in row] for row in rows):
            if not any(cells):
                continue
            if not header:
                header = cells
                _unique((name, None) for name in header if name)
                continue
            if any(cell for index, cell in enumerate(cells) if index >= len(header) or not header[index]):
                raise InputError(f"line {rows.line_num}: a cell has no column; put quotes around text with commas")
            yield f"line {rows.line_num}", {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    except csv.Error as error:
        raise InputError(f"line {rows.line_num}: {error}") from error


def _document_entries(document: object) -> Iterator[Located]:
    if not isinstance(document, dict) or not isinstance(document.get("ops"), list):
        raise InputError('ops: expected a list of operations, as {"ops": [...]} in JSON or [[ops]] tables in TOML')
    check_format(document.get("format", FORMAT), FORMAT)
    if unknown := [key for key in document if key not in ("ops", "format")]:
        raise not_one_of("key", unknown[0], ("ops", "format"))
    return ((f"operation {number}", fields) for number, fields in enumerate(document["ops"], start=1))


def _toml_entries(text: str) -> Iterator[Located]:
    return _document_entries(tomllib.loads(text))


def _json_entries(text: str) -> Iterator[Located]:
    return _document_entries(json.loads(text, object_pairs_hook=_unique))


_READERS = {".csv": _csv_entries, ".toml": _toml_entries, ".json": _json_entries}
