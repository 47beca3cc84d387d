"""Reads the files of `torch.export.save`."""

import contextlib
import gc
import importlib
import logging
import os
import re
from typing import Any

import torch

from cutlass_gen.core.errors import InputError
from cutlass_gen.torch.exported import PLAIN_CACHES

# Of the table's operators that are not PyTorch's own.
_REGISTERED_BY = {"transformers.grouped_mm_fallback": "transformers.integrations.moe"}


def _loaded(path: str | os.PathLike[str]) -> Any:
    """PyTorch logs the cause of a failure, and raises something else."""
    causes: list[Any] = []

    def keep(record: logging.LogRecord) -> bool:
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    (logger := logging.getLogger("torch.export")).addFilter(keep)
    try:
        return torch.export.load(path)
    except Exception as error:  # The loader has no error type of its own.
        raise InputError(str([*causes, error][0])) from error
    finally:
        logger.removeFilter(keep)


def _explained(failure: str) -> tuple[str, str | None]:
    """In one line, with a module whose import would mend it."""
    line = failure.partition("\n")[0]
    if unknown := re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", line):
        return f"{line} Return tensors, tuples or dicts instead. {PLAIN_CACHES}", unknown[1]
    if unknown := re.search(r"failed to resolve torch\.ops\.(\w+\.\w+)", failure):
        return f"it uses {unknown[1]}, an operator that is not registered here", _REGISTERED_BY.get(unknown[1])
    return line, None


def read_program(path: str | os.PathLike[str]) -> Any:
    """It may run any code, as PyTorch's loader does. So it also imports the modules whose classes the file names."""
    imported: set[str] = set()
    while True:
        if imported:
            gc.collect()  # The traceback of a failed try holds all the weights.
        try:
            return _loaded(path)
        except InputError as error:
            reason, module = _explained(str(error))
            with contextlib.suppress(ImportError):
                if module and module not in imported:
                    imported.add(module)
                    importlib.import_module(module)
                    continue
            raise InputError(f"{path}: cannot be read as a file of torch.export.save: {reason}") from error
