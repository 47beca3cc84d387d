"""Checks for single values, and immutable containers to keep them in."""

import numbers
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from cutlass_gen.errors import InputError, not_one_of

Value = TypeVar("Value")


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"{type(self).__name__} cannot be changed")


class FrozenDict(dict[str, Value]):
    """Hashable, yet a real dict, so that `json.dumps` takes it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change


class FrozenList(list[Value]):
    """Hashable, yet equal to what comes back from JSON."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change


def whole_number(field: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{field}: expected a whole number, got {value!r}")
    if not lowest <= int(value) <= highest:
        raise InputError(f"{field}: must be from {lowest} to {highest}, got {value}")
    return int(value)


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{field}: expected true or false, got {value!r}")
    return value


def one_of(field: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise not_one_of(field, value, choices)
    return value


def check_format(found: object, newest: int) -> None:
    if whole_number("format", found, 1, 2**31) > newest:
        raise InputError(f"format: {found} is from a later version of cutlass-gen; this one reads up to {newest}")


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turns whatever malformed outside data raises into an InputError that says where it was."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{where}: {error.strerror}") from error
    except KeyError as error:
        raise InputError(f"{where}: lacks the field {error}") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from error


def read_limited(path: Path, most_bytes: int) -> bytes:
    """Reads no further than the limit, since the path may be a pipe or a device."""
    with path.open("rb") as file:
        data = None if os.fstat(file.fileno()).st_size > most_bytes else file.read(most_bytes + 1)
    if data is None or len(data) > most_bytes:
        raise InputError(f"is larger than {most_bytes // 2**20} MB")
    return data


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
