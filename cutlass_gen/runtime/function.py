"""What calling an operation and calling a graph share."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cutlass_gen.core.errors import DeviceError, InputError, listing, not_one_of
from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.status import STATUSES, WORKSPACE_ALIGNMENT
from cutlass_gen.core.target import CPU
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.frameworks import Framework, framework_of
from cutlass_gen.runtime.views import View, contiguous_bytes, protocol_view

if TYPE_CHECKING:
    from cutlass_gen.runtime.module import Module


def view_for(framework: Framework, stream: int, name: str, array: Any) -> View:
    """For a call that runs on the framework's stream."""
    owner = framework if framework.owns(array) else framework_of(array)
    view = owner.view(name, array, stream)
    # Another library's array may still be in the making on that library's stream.
    return view if owner is framework or owner.synchronous else protocol_view(name, array, stream)


def check_accepts_writes(name: str, array: Any) -> None:
    if not framework_of(array).accepts_out:
        raise InputError(f"{name}: JAX arrays cannot be written to; use the result")


def mark_written(*arrays: Any) -> None:
    for array in arrays:
        framework_of(array).mark_written(array)


def check_is_numpy(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray | np.generic):
        raise InputError(f"{name}: expected a NumPy array like the first input, got {type(array).__name__}")


def check_device(name: str, view: View, device: int) -> None:
    if view.device not in (None, device):
        raise InputError(f"{name}: is on device {view.device}, and the first input on device {device}")


def workspace_beside_numpy(workspace: Any, stream: int) -> View | None:
    if isinstance(workspace, np.ndarray):
        raise InputError("workspace: must be in GPU memory; leave it out with NumPy arrays")
    return None if workspace is None else protocol_view("workspace", workspace, stream)


class Function:
    """One C function of a module. `types` are those of its parameters before the workspace."""

    def __init__(self, module: "Module", name: str, workspace_size: int, types: Sequence[Any]) -> None:
        self._module, self._types = module, types
        self.name = name
        self.workspace_size = workspace_size

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the module that holds it."""
        return self._module.save(folder)

    def _by_name(
        self, kind: str, expected: Sequence[str], inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Every `expected` argument, in order. `inputs` are the first of them."""
        if twice := [name for name in expected[: len(inputs)] if name in named]:
            raise InputError(f"{twice[0]}: given twice")
        found = dict.fromkeys(expected) | dict(zip(expected, inputs, strict=False))
        if unknown := [name for name in named if name not in found]:
            raise not_one_of(kind, unknown[0], expected)
        found |= named
        if missing := [name for name, value in found.items() if value is None]:
            raise InputError(f"{listing(missing)}: required by {self.name}")
        return found

    def _launch(
        self,
        arguments: Sequence[float],
        workspace: View | None,
        device: int,
        framework: Framework,
        like: Any,
        stream: int,
    ) -> None:
        if workspace is not None:
            check_device("workspace", workspace, device)
            self._check_workspace(workspace)
            scratch = workspace.pointer
        else:
            scratch, _owner = framework.scratch(self.workspace_size, like, stream) if self.workspace_size else (0, None)
        self._check_status(self._function(*arguments, scratch, self.workspace_size, stream))
        if framework.synchronous:
            driver.synchronise(stream)

    def _check_status(self, status: int) -> None:
        if status:
            blames_arguments = any(known.code == status and known.blames_arguments for known in STATUSES)
            error = InputError if blames_arguments else DeviceError
            raise error(f"{self.name}: {self._module._status_string(status)} (status {status})")

    def _check_workspace(self, workspace: View) -> None:
        if (size := contiguous_bytes("workspace", workspace)) < self.workspace_size:
            raise InputError(f"workspace: has {size} bytes, and {self.name} needs {self.workspace_size}")
        if self.workspace_size and workspace.pointer % WORKSPACE_ALIGNMENT:
            raise InputError(f"workspace: must be aligned to {WORKSPACE_ALIGNMENT} bytes")

    @cached_property
    def _function(self) -> Callable[..., int]:
        stream = [] if self._module.arch == CPU.name else [ctypes.c_void_p]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *self._types, ctypes.c_void_p, ctypes.c_size_t, *stream)
        library, symbol = self._module._library, symbol_of(self.name)
        # A library that was built on another glibc may export a name that now gains a suffix.
        return prototype((symbol if hasattr(library, f"{symbol}_workspace_size") else self.name, library))
