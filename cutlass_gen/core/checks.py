"""Checks of single values and files that come from outside."""

import numbers
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from cutlass_gen.core.errors import InputError, not_one_of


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
