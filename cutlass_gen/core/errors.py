"""How the package reports: its errors, its warnings and its logger."""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

log = logging.getLogger("cutlass_gen")
_MOST_LISTED_CHARACTERS = 400


class Error(Exception):
    """The base of every error."""


class InputError(Error, ValueError):
    """A bad description, argument or file. The message starts with the field."""


class ToolchainError(Error):
    """nvcc, the host compiler or CUTLASS is missing or unusable."""


class CompileError(Error):
    """nvcc rejected a source."""


class CompilerKilledError(CompileError):
    """nvcc was killed or ran out of something, which says nothing about the source."""


class DeviceError(Error):
    """The driver or the GPU is missing, or a CUDA call failed."""


class ProfileError(Error):
    """Some operations got no winner. It holds the reason for each by name, and the results of the others."""

    def __init__(self, failures: Mapping[str, str], results: Mapping[str, Any] | None = None) -> None:
        super().__init__(failures, results)
        self.failures, self.results = dict(failures), dict(results or {})

    def __str__(self) -> str:
        return "\n".join(f"{name}: {reason}" for name, reason in self.failures.items())


class StaleWinnerWarning(UserWarning):
    """A cached winner was measured with other templates or another compiler."""


class SlowAttentionWarning(UserWarning):
    """A graph's attention stores all its scores, or copies a paged cache."""


class SkippedRowsWarning(UserWarning):
    """Some problems in another program's file have no description here."""


def listing(names: Sequence[str], most_characters: int = 80) -> str:
    """As many as fit, and a count of the rest."""
    shown = ", ".join(names)[: most_characters + 2].count(", ") or 1
    is_short = len(", ".join(names)) <= most_characters or shown == len(names)
    return ", ".join(names) if is_short else f"{', '.join(names[:shown])} and {len(names) - shown} more"


def not_one_of(field: str, value: object, choices: Iterable[str], suggest: bool = True) -> InputError:
    names, numbers = list(choices), re.findall(r"\d+", str(value))
    # Another number is another thing, not another spelling: int4 is no slip for int64, nor sm_87 for sm_89.
    alike = [name for name in names if suggest and numbers in ([], re.findall(r"\d+", name))]
    nearest = difflib.get_close_matches(str(value), alike, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"{field}: {value!r} is not one of {listing(names, _MOST_LISTED_CHARACTERS)}.{hint}")
