"""Turns the fields of one operation, as a file has them, into its description."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from cutlass_gen import ops
from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.ops.operation import Operation
from cutlass_gen.workload import spelling


@cache
def _field_types(description: type[Operation]) -> dict[str, tuple[object, ...]]:
    return {field.name: (field.type, *typing.get_args(field.type)) for field in dataclasses.fields(description)}


@dataclass(frozen=True)
class Entry:
    where: str
    fields: object
    problems: tuple[str, ...] = ()  # What its file's reader has already found wrong.
    decimal_comma: bool = False  # Whether the file may come from a place where 1,5 is a number.

    def read(self) -> tuple[Operation | None, list[str]]:
        """The operation, or everything that is wrong with it."""
        if self.problems:
            return None, list(self.problems)
        try:
            description, values, problems = self._values()
            return (None if problems else description(**values)), problems
        except InputError as error:
            return None, [str(error)]

    def _values(self) -> tuple[type[Operation], dict[str, Any], list[str]]:
        if not isinstance(self.fields, Mapping):
            raise InputError(f"expected an operation's fields, got {self.fields!r}")
        given = spelling.unique((spelling.keyword(name), value) for name, value in self.fields.items())
        given = {name: value for name, value in given.items() if value not in (None, "")}
        description = ops.description_of({"op": spelling.keyword(given.pop("op"))} if "op" in given else {})
        types, values, problems = _field_types(description), dict[str, Any](), []
        # The epilogue comes last, since the declared operands decide how its names are read.
        for name in sorted(given, key=lambda name: name == "epilogue"):
            try:
                if name not in types:
                    raise not_one_of("field", name, types)
                values[name] = spelling.value(name, given[name], types[name], values, self.decimal_comma)
            except InputError as error:
                problems.append(str(error))
        if missing := description.missing_fields(given):
            problems.append(f"{', '.join(missing)}: required by {description.kind}")
        return description, values, problems
