"""Workloads in TOML and JSON."""

import json
import re
import tomllib
from collections.abc import Iterator

from cutlass_gen.core.checks import check_format
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.workload.entries import Entry
from cutlass_gen.workload.spelling import keyword, unique

FORMAT = 1


def _entries(document: object, text: str, marker: str) -> Iterator[Entry]:
    """Neither parser tells lines, so they are those where `marker` is found, if it is once for each operation."""
    document = {"ops": document} if isinstance(document, list) else document
    top = unique((keyword(key), value) for key, value in document.items()) if isinstance(document, dict) else {}
    if not isinstance(top.get("ops"), list):
        raise InputError('ops: expected a list of operations, as {"ops": [...]} in JSON or [[ops]] tables in TOML')
    check_format(top.get("format", FORMAT), FORMAT)
    if unknown := [key for key in top if key not in ("ops", "format")]:
        raise not_one_of("key", unknown[0], ("ops", "format"))
    pattern, lines = re.compile(marker, re.IGNORECASE), enumerate(text.split("\n"), start=1)
    starts = [number for number, line in lines for _ in pattern.finditer(line)]
    for index, fields in enumerate(top["ops"]):
        line = f"line {starts[index]}, " if len(starts) == len(top["ops"]) else ""
        yield Entry(f"{line}operation {index + 1}", fields)


def toml_entries(text: str) -> Iterator[Entry]:
    return _entries(tomllib.loads(text), text, r"^\s*\[\[\s*ops\s*\]\]")


def json_entries(text: str) -> Iterator[Entry]:
    return _entries(json.loads(text, object_pairs_hook=unique), text, r'"op"\s*:')
