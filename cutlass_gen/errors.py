"""Every error and warning that the package raises."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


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


def not_one_of(field: str, value: object, choices: Iterable[str]) -> InputError:
    names = list(choices)
    nearest = difflib.get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"{field}: {value!r} is not one of {', '.join(names)}.{hint}")
