"""Calls one generated function on arrays."""

import ctypes
import numbers
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.runtime import driver, staging
from cutlass_gen.runtime.frameworks import GENERIC, framework_of, stream_handle
from cutlass_gen.runtime.function import (
    Function,
    check_accepts_writes,
    check_device,
    check_is_numpy,
    mark_written,
    view_for,
    workspace_beside_numpy,
)
from cutlass_gen.runtime.manifest import Export
from cutlass_gen.runtime.shortcuts import Shortcuts
from cutlass_gen.runtime.size_inference import fit
from cutlass_gen.runtime.views import check_type_and_shape, check_view

if TYPE_CHECKING:
    from cutlass_gen.runtime.module import Module


class _Call(NamedTuple):
    arrays: list[Any]
    scalars: list[float]
    sizes: dict[str, Any]  # Those given by name.


class Kernel(Function):
    """A built operation. Call it as `kernel(a, b, bias=bias)`, optionally with `out=`, `workspace=` and `stream=`."""

    def __init__(self, module: "Module", export: Export) -> None:
        op = export.op
        counts = {ctypes.c_void_p: op.tensors, ctypes.c_int64: op.size_parameters, ctypes.c_float: op.scalars}
        types = [type_ for type_, parameters in counts.items() for _ in parameters]
        super().__init__(module, str(op.name), export.workspace_size, types)
        self._alignments = export.alignments
        self.op = op
        self.config = export.config
        self.tuned = export.tuned
        self._shortcuts = Shortcuts(op, export.workspace_size)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}: {self.op.summary}; {self.config.label}>"

    def __call__(
        self, /, *inputs: Any, out: Any = None, workspace: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        if stream is None and (result := self._shortcuts.call(inputs, named, out, workspace)) is not None:
            return result
        call = self._bind(inputs, dict(named))
        handle = None if stream is None else stream_handle(stream)
        if isinstance(call.arrays[0], np.ndarray):
            return self._call_with_copies(call, out, workspace, handle or 0)
        result, sizes = self._call_in_place(call, out, workspace, handle)
        self._shortcuts.remember(inputs, named, out, workspace, sizes, result, self._function)
        return result

    def _bind(self, inputs: Sequence[Any], named: dict[str, Any]) -> _Call:
        positional = self.op.main_inputs
        if len(inputs) > len(positional):
            raise InputError(f"{self.name} takes {', '.join(positional)} by position, and other operands by name")
        tensors = [tensor.name for tensor in self.op.tensors[:-1]]
        sizes = {dim.name: named.pop(dim.name) for dim in self.op.dims if dim.name in named}
        named = self._by_name("operand", [*tensors, *self.op.scalars], inputs, named)
        for name in self.op.scalars:
            if not isinstance(named[name], numbers.Real):
                raise InputError(f"{name}: expected a number, got {type(named[name]).__name__}")
        return _Call([named[name] for name in tensors], [float(named[name]) for name in self.op.scalars], sizes)

    def _call_in_place(self, call: _Call, out: Any, workspace: Any, stream: int | None) -> tuple[Any, list[int]]:
        """The result, and the size arguments that it took."""
        arrays = call.arrays
        first = arrays[0]
        framework = framework_of(first)
        if out is not None:
            check_accepts_writes("out", out)
        if stream is None:
            stream = framework.current_stream(first)

        view = partial(view_for, framework, stream)
        views = [view(tensor.name, array) for tensor, array in zip(self.op.tensors, arrays, strict=False)]
        tensors, sizes = fit(self.op, [found.shape for found in views], call.sizes)
        result = framework.empty(tensors[-1], first, stream) if out is None else out
        views.append(view("out", result))
        if out is not None and not views[-1].writable:
            raise InputError("out: is read-only")
        device = next((found.device for found in views if found.device is not None), 0)
        for tensor, found in zip(tensors, views, strict=True):
            check_view(tensor, found, self._alignments[tensor.name])
            check_device(tensor.name, found, device)
        given = None if workspace is None else view("workspace", workspace)
        with driver.on_device(device, stream):
            pointers = (found.pointer for found in views)
            self._launch([*pointers, *sizes, *call.scalars], given, device, framework, first, stream)
        mark_written(out, workspace)
        return result, sizes

    def _call_with_copies(self, call: _Call, out: Any, workspace: Any, stream: int) -> Any:
        arrays = call.arrays
        everything = arrays if out is None else [*arrays, out]
        for tensor, array in zip(self.op.tensors, everything, strict=False):
            check_is_numpy(tensor.name, array)
        tensors, sizes = fit(self.op, [array.shape for array in arrays], call.sizes)
        for tensor, array in zip(tensors, everything, strict=False):
            check_type_and_shape(tensor, array.dtype.name, array.shape)
        if out is not None and not out.flags.writeable:
            raise InputError("out: is read-only")
        device = driver.current_device()
        with driver.on_device(device, stream):
            given = workspace_beside_numpy(workspace, stream)
            buffers = [
                staging.upload(tensor, np.asarray(array), stream)
                for tensor, array in zip(tensors, arrays, strict=False)
            ]
            if self.op.out.counted_by:  # Packed tokens that belong to no sequence stay as they are.
                initial = np.zeros(tensors[-1].shape, tensors[-1].dtype.numpy) if out is None else out
                buffers.append(staging.upload(tensors[-1], initial, stream))
            else:
                buffers.append(driver.DeviceBuffer(tensors[-1].span_bytes))
            pointers = (buffer.pointer for buffer in buffers)
            self._launch([*pointers, *sizes, *call.scalars], given, device, GENERIC, None, stream)
            result = staging.download(tensors[-1], buffers[-1], stream)
        if out is None:
            return np.ascontiguousarray(result)
        out[...] = result
        return out
