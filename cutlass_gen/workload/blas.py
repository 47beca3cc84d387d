"""What other programs' files share: they describe products as BLAS does."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from cutlass_gen.core.errors import InputError
from cutlass_gen.workload.entries import Entry
from cutlass_gen.workload.spelling import type_name

Row = TypeVar("Row")
Fields = dict[str, object]


def types(first: str, second: str, output: str) -> Fields:
    if first != second:
        raise InputError(f"dtype: the inputs have different types, {first} and {second}")
    names = {"dtype": first, "out_dtype": output}
    fields: Fields = {field: type_name(field, name.replace("tf32", "f32")) for field, name in names.items()}
    return fields | ({"math": "tf32"} if first == "tf32" else {})


def distinct_problems(rows: Iterable[tuple[int, Row]], read: Callable[[Row], Fields]) -> Iterator[Entry]:
    """Such a file has a row for each kernel. This gives each problem and each mistake once, at its first line."""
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
