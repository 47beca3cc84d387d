"""Turns the fields of one operation, as a file has them, into its description."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from cutlass_gen import ops
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.ops.operation import Operation
from cutlass_gen.workload import spelling

FIELDS = ["op", *dict.fromkeys(field.name for own in ops.DESCRIPTIONS.values() for field in dataclasses.fields(own))]


@cache
def _field_types(description: type[Operation]) -> dict[str, tuple[object, ...]]:
    return {field.name: (field.type, *typing.get_args(field.type)) for field in dataclasses.fields(description)}


def _implied_kind(given: Mapping[str, object]) -> dict[str, str]:
    """The one whose required fields are all there, and that has the most of them."""
    complete = [own for own in ops.DESCRIPTIONS.values() if not own.missing_fields(given)]
    return {"op": max(complete, key=lambda own: len(own.missing_fields(()))).kind} if complete else {}


@dataclass(frozen=True)
class Entry:
    where: str
    fields: object
    problems: tuple[str, ...] = ()  # What its file's reader has already found wrong.
    decimal_comma: bool = False  # Whether the file may come from a place where 1,5 is a number.
    is_foreign: bool = False  # From another program, so that the user cannot be asked to mend it.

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
        named = ((spelling.field_name(name), value) for name, value in self.fields.items())
        given = spelling.unique((name, value) for name, value in named if not spelling.is_ignored(name))
        given = {name: value for name, value in given.items() if not spelling.is_missing(value)}
        kind = {"op": spelling.keyword(given.pop("op"))} if "op" in given else _implied_kind(given)
        description = ops.description_of(kind)
        types, values, problems = _field_types(description), dict[str, Any](), []
        # An expression comes last, since `gated` and the declared operands decide how its names are read.
        for name in sorted(given, key=lambda name: name in spelling.EXPRESSIONS):
            try:
                if name not in types:
                    raise not_one_of("field", name, types)
                values[name] = spelling.value(name, given[name], types[name], values, self.decimal_comma)
            except InputError as error:
                problems.append(str(error))
        if missing := description.missing_fields(given):
            problems.append(f"{', '.join(missing)}: required by {description.kind}")
        return description, values, problems
