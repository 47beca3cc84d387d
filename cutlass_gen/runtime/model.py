"""Calls the function of a graph on arrays."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.core.signature import Signature
from cutlass_gen.core.sizes import evaluate
from cutlass_gen.core.status import TENSOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from cutlass_gen.core.target import CPU
from cutlass_gen.core.tensor import Tensor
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
from cutlass_gen.runtime.size_inference import solve_sizes
from cutlass_gen.runtime.views import View, check_type_and_shape, check_view

if TYPE_CHECKING:
    from cutlass_gen.runtime.module import Module

_MOST_PARAMETERS = 1020  # ctypes passes 1024 arguments at most.

Arrays = dict[str, Any]
_Fit = tuple[list[Tensor], list[int]]  # The tensors of one call, and its size arguments.


def _host_view(array: NDArray[Any]) -> View:
    return View(array.ctypes.data, array.shape, array.strides, array.dtype.name, array.itemsize, None)


class Model(Function):
    """A built graph. Call it with its inputs by name, optionally with `out={...}`, `workspace=` and `stream=`."""

    def __init__(self, module: "Module", signature: Signature) -> None:
        types = [*[ctypes.c_void_p] * len(signature.tensors), *[ctypes.c_int64] * len(signature.dims)]
        super().__init__(module, signature.name, signature.workspace_size, types)
        self._signature = signature
        self._fit = lru_cache(maxsize=1024)(self._solve)
        self.steps = list(signature.steps)

    def __repr__(self) -> str:
        return f"<Model {self.name} for {self._module.arch}: {len(self.steps)} step(s)>"

    def __call__(
        self, /, *inputs: Any, out: Any = None, workspace: Any = None, stream: Any = None, **named: Any
    ) -> Arrays:
        """The outputs by name."""
        if len(self._types) > _MOST_PARAMETERS:
            raise InputError(
                f"{self.name}: Python can pass it at most {_MOST_PARAMETERS} tensors and sizes; call it from C"
            )
        by_name = (dim for dim in self._signature.dims if dim.name in named)
        given_sizes = tuple(
            (dim.name, whole_number(dim.name, named.pop(dim.name), dim.low, dim.largest)) for dim in by_name
        )
        arrays = self._bind(inputs, named, {} if out is None else out)
        handle, first = None if stream is None else stream_handle(stream), next(iter(arrays.values()), None)
        if self._module.arch == CPU.name or first is None or isinstance(first, np.ndarray | np.generic):
            self._call_on_numpy(arrays, given_sizes, workspace, handle)
        else:
            self._call_in_place(arrays, given_sizes, workspace, handle)
        return {tensor.name: arrays[tensor.name] for tensor in self._signature.outputs}

    def _bind(self, inputs: Sequence[Any], named: Arrays, out: object) -> Arrays:
        """The inputs in order, then the outputs that were given."""
        expected, outputs = (
            [tensor.name for tensor in own] for own in (self._signature.inputs, self._signature.outputs)
        )
        if len(inputs) > len(expected):
            raise InputError(f"{self.name} takes {len(expected)} input(s), not {len(inputs)}")
        arrays = self._by_name("input", expected, inputs, named)
        if not isinstance(out, Mapping):
            raise InputError(f"out: expected a dict of arrays by the names of outputs, got {type(out).__name__}")
        if unknown := [name for name in out if name not in outputs]:
            raise not_one_of("out", unknown[0], outputs)
        return arrays | dict(out)

    def _solve(self, shapes: tuple[tuple[str, tuple[int, ...]], ...], given: tuple[tuple[str, Any], ...]) -> _Fit:
        tensors = {tensor.name: tensor for tensor in self._signature.tensors}
        sizes = solve_sizes(self._signature.dims, {tensors[name]: shape for name, shape in shapes}, dict(given))
        fixed = [Tensor.packed(t.name, t.dtype, tuple(evaluate(n, sizes) for n in t.shape)) for t in tensors.values()]
        return fixed, [sizes[dim.name] for dim in self._signature.dims]

    def _call_in_place(self, arrays: Arrays, given_sizes: Any, workspace: Any, stream: int | None) -> None:
        first, written = next(iter(arrays.values())), self._signature.written
        framework = framework_of(first)
        stream = framework.current_stream(first) if stream is None else stream
        view = partial(view_for, framework, stream)
        views = {name: view(name, array) for name, array in arrays.items()}
        for name in written & views.keys():
            check_accepts_writes(name, arrays[name])
            if not views[name].writable:
                raise InputError(f"{name}: is read-only")
        tensors, sizes = self._fit(tuple((name, found.shape) for name, found in views.items()), given_sizes)
        device = next((found.device for found in views.values() if found.device is not None), 0)
        for tensor in tensors:
            if tensor.name not in arrays:
                arrays[tensor.name] = framework.empty(tensor, first, stream)
                views[tensor.name] = view(tensor.name, arrays[tensor.name])
            check_view(tensor, views[tensor.name], TENSOR_ALIGNMENT)
            check_device(tensor.name, views[tensor.name], device)
        given = None if workspace is None else view("workspace", workspace)
        with driver.on_device(device, stream):
            self._launch([*(views[t.name].pointer for t in tensors), *sizes], given, device, framework, first, stream)
        mark_written(workspace, *(arrays[name] for name in written))

    def _call_on_numpy(self, arrays: Arrays, given_sizes: Any, workspace: Any, stream: int | None) -> None:
        for name, array in arrays.items():
            check_is_numpy(name, array)
            if name in self._signature.written and not array.flags.writeable:
                raise InputError(f"{name}: is read-only")
        tensors, sizes = self._fit(tuple((name, array.shape) for name, array in arrays.items()), given_sizes)
        for tensor in tensors:
            if tensor.name not in arrays:
                arrays[tensor.name] = np.empty(tensor.shape, tensor.dtype.numpy)
            check_type_and_shape(tensor, arrays[tensor.name].dtype.name, arrays[tensor.name].shape)
        run = self._run_on_cpu if self._module.arch == CPU.name else self._run_with_copies
        for name, result in run({tensor: arrays[tensor.name] for tensor in tensors}, sizes, workspace, stream).items():
            if result is not arrays[name]:
                arrays[name][...] = result

    def _run_on_cpu(self, arrays: Mapping[Tensor, Any], sizes: list[int], workspace: Any, stream: int | None) -> Arrays:
        if stream is not None:
            raise InputError("stream: a model for the CPU has none")
        if workspace is None:
            spare = np.empty(self.workspace_size + WORKSPACE_ALIGNMENT, np.uint8)
            workspace = spare[-spare.ctypes.data % WORKSPACE_ALIGNMENT :]
        check_is_numpy("workspace", workspace)
        if not workspace.flags.writeable:
            raise InputError("workspace: is read-only")
        self._check_workspace(_host_view(workspace))
        packed = {tensor.name: np.require(array, tensor.dtype.numpy, ["C", "A"]) for tensor, array in arrays.items()}
        pointers = [array.ctypes.data for array in packed.values()]
        self._check_status(self._function(*pointers, *sizes, workspace.ctypes.data, self.workspace_size))
        return {name: packed[name] for name in self._signature.written}

    def _run_with_copies(
        self, arrays: Mapping[Tensor, Any], sizes: list[int], workspace: Any, stream: int | None
    ) -> Arrays:
        device, stream, inputs = driver.current_device(), stream or 0, len(self._signature.inputs)
        with driver.on_device(device, stream):
            buffers = {
                tensor: staging.upload(tensor, np.asarray(array), stream)
                if index < inputs
                else driver.DeviceBuffer(tensor.span_bytes)
                for index, (tensor, array) in enumerate(arrays.items())
            }
            arguments = [*(buffer.pointer for buffer in buffers.values()), *sizes]
            self._launch(arguments, workspace_beside_numpy(workspace, stream), device, GENERIC, None, stream)
            return {
                t.name: staging.download(t, buffers[t], stream) for t in buffers if t.name in self._signature.written
            }
