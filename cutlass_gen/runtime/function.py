"""Calls one C function of a library on arrays. Operations and graphs both come through here."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cutlass_gen.core.errors import DeviceError, InputError, listing, not_one_of
from cutlass_gen.core.signature import STATUSES, WORKSPACE_ALIGNMENT
from cutlass_gen.core.target import CPU
from cutlass_gen.core.tensor import INT8, Tensor
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.frameworks import NUMPY, Allocate, Framework, framework_of, stream_handle
from cutlass_gen.runtime.library import BuiltLibrary
from cutlass_gen.runtime.manifest import Export
from cutlass_gen.runtime.views import ArrayView, check_type_and_shape, check_view, contiguous_bytes, protocol_view

_MOST_REMEMBERED = 2**14


class _Binding(NamedTuple):
    """The names to fetch from the keywords of a call that is spelled in one way."""

    inputs: list[str]
    sizes: list[str]
    scalars: tuple[str, ...]


class _CallPlan(NamedTuple):
    """All that checking a call finds out. It holds for any arrays of the same layouts."""

    device: int
    sizes: list[int]
    allocations: list[tuple[int, Allocate]]  # By their places among the arrays.
    overwritten: Sequence[tuple[int, Callable[[Any], None]]]  # Each with the way to tell its library.


class Function:
    """The `arrays` of a call are those of its tensors and then the workspace, with None for each one to allocate."""

    _input_word = "input"

    def __init__(self, library: BuiltLibrary, export: Export) -> None:
        self._library, self._signature, self._alignments = library, export.signature, export.alignments
        self._output_names = [tensor.name for tensor in export.signature.outputs]
        self._is_for_cpu = CPU in library.manifest.archs
        self._weights = library.weights if export.signature.takes_weights else None
        self._bindings: dict[object, _Binding] = {}
        self._plans: dict[object, _CallPlan] = {}
        self.name = export.signature.name
        self.workspace_size = export.workspace_size

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the module that holds it."""
        return self._library.save(folder)

    @cached_property
    def _function(self) -> Callable[..., int]:
        return self._library.function(self._signature)

    def _call(
        self, inputs: Sequence[Any], named: Mapping[str, Any], outputs: Sequence[Any], workspace: Any, stream: Any
    ) -> list[Any]:
        binding = self._bindings.get((len(inputs), *named)) or self._bind(len(inputs), named)
        arrays = [*inputs, *map(named.__getitem__, binding.inputs), *outputs, workspace]
        sizes = {name: named[name] for name in binding.sizes} if binding.sizes else {}
        scalars = [self._number(name, named[name]) for name in binding.scalars] if binding.scalars else []
        first = arrays[0] if self._signature.inputs else next((own for own in outputs if own is not None), None)
        framework, handle = framework_of(first), None if stream is None else stream_handle(stream)
        if framework is NUMPY or self._is_for_cpu:
            self._call_on_numpy(arrays, sizes, scalars, handle)
        else:
            self._call_in_place(framework, first, arrays, sizes, scalars, handle)
        return arrays[-1 - len(outputs) : -1]

    def _bind(self, by_position: int, named: Mapping[str, Any]) -> _Binding:
        signature = self._signature
        inputs, sizes = [tensor.name for tensor in signature.inputs], [dim.name for dim in signature.dims]
        if by_position > signature.by_position:
            first = listing(inputs[: signature.by_position]) or "nothing"
            raise InputError(f"{self.name} takes {signature.by_position} input(s) by position: {first}")
        if twice := [name for name in inputs[:by_position] if name in named]:
            raise InputError(f"{twice[0]}: given twice")
        if unknown := sorted(named.keys() - {*inputs, *sizes, *signature.scalars}):
            raise not_one_of(self._input_word, unknown[0], [*inputs, *signature.scalars])
        self._require(name for name in (*inputs[by_position:], *signature.scalars) if name not in named)
        binding = _Binding(inputs[by_position:], [name for name in sizes if name in named], signature.scalars)
        _remember(self._bindings, (by_position, *named), binding)
        return binding

    def _require(self, names: Iterable[str]) -> None:
        if missing := list(names):
            raise InputError(f"{listing(missing)}: required by {self.name}")

    @staticmethod
    def _number(name: str, value: Any) -> float:
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise InputError(f"{name}: expected a number, got {type(value).__name__}")
        return float(value)

    def _given(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Without the workspace."""
        given = {t.name: array for t, array in zip(self._signature.tensors, arrays, strict=False) if array is not None}
        self._require(tensor.name for tensor in self._signature.inputs if tensor.name not in given)
        return given

    def _check_status(self, status: int) -> None:
        if status:
            blames_arguments = any(known.code == status and known.blames_arguments for known in STATUSES)
            error = InputError if blames_arguments else DeviceError
            raise error(f"{self.name}: {self._library.status_string(status)} (status {status})")

    def _check_workspace(self, workspace: ArrayView, device: int | None) -> None:
        _check_device("workspace", workspace, device)
        if (size := contiguous_bytes("workspace", workspace)) < self.workspace_size:
            raise InputError(f"workspace: has {size} bytes, and {self.name} needs {self.workspace_size}")
        if self.workspace_size and workspace.pointer % WORKSPACE_ALIGNMENT:
            raise InputError(f"workspace: must be aligned to {WORKSPACE_ALIGNMENT} bytes")

    def _call_in_place(
        self, framework: Framework, first: Any, arrays: list[Any], sizes: Any, scalars: list[float], stream: int | None
    ) -> None:
        is_current_stream = stream is None
        stream = framework.current_stream(first) if stream is None else stream
        # The C function checks addresses, and nothing else differs between calls with one key.
        layouts, pointers = framework.describe(arrays)
        key = (layouts, *map(repr, sizes.items())) if sizes else layouts
        if (plan := self._plans.get(key)) is None:
            plan, views = self._plan(framework, first, arrays, sizes, stream)  # Views keep foreign arrays alive.
            pointers = [view.pointer if view else 0 for view in views]
            if layouts is not None:
                _remember(self._plans, key, plan)
        if plan.allocations:
            for_scratch = arrays[-1] is None and self.workspace_size > 0
            with framework.allocating(plan.device, stream, is_current_stream, for_scratch):
                for place, allocate in plan.allocations:
                    arrays[place], pointers[place] = allocate()
        scratch = pointers.pop()
        with driver.on_device(plan.device, stream):
            if self._weights:
                pointers.insert(0, self._weights.on_device(plan.device, stream))
            status = self._function(*pointers, *plan.sizes, *scalars, scratch, self.workspace_size, stream)
            if framework.synchronous and not status:
                driver.synchronise(stream)
        if status:
            if layouts is not None:
                self._plan(framework, first, arrays, sizes, stream)  # It names an array that is misaligned.
            self._check_status(status)
        for place, mark_written in plan.overwritten:
            mark_written(arrays[place])

    def _plan(
        self, framework: Framework, first: Any, arrays: Sequence[Any], sizes: Mapping[str, Any], stream: int
    ) -> tuple[_CallPlan, list[ArrayView | None]]:
        given, written, workspace = self._given(arrays), self._signature.written, arrays[-1]
        views = {name: framework.view_beside(name, array, stream) for name, array in given.items()}
        for name in written & views.keys():
            if not framework_of(given[name]).accepts_writes:
                raise InputError(f"{name}: JAX arrays cannot be written to; use the result")
            if not views[name].writable:
                raise InputError(f"{name}: is read-only")
        tensors, size_arguments = self._signature.at({name: view.shape for name, view in views.items()}, sizes)
        device = next((view.device for view in views.values() if view.device is not None), 0)
        allocations, overwritten = [], []
        for place, tensor in enumerate(tensors):
            if view := views.get(tensor.name):
                check_view(tensor, view, self._alignments[tensor.name])
                _check_device(tensor.name, view, device)
                overwritten += [place] * (tensor.name in written)
            else:
                allocations.append((place, framework.allocator(tensor, first, stream)))
        scratch = None if workspace is None else framework.view_beside("workspace", workspace, stream)
        if scratch:
            self._check_workspace(scratch, device)
            overwritten.append(len(tensors))
        elif self.workspace_size:
            space = Tensor.packed("workspace", INT8, (self.workspace_size,))
            allocations.append((len(tensors), framework.scratch_allocator(space, first, stream)))
        marks = [(place, framework_of(arrays[place]).mark_written) for place in overwritten]
        plan = _CallPlan(device, size_arguments, allocations, marks)
        return plan, [*(views.get(tensor.name) for tensor in tensors), scratch]

    def _call_on_numpy(self, arrays: list[Any], sizes: Any, scalars: list[float], stream: int | None) -> None:
        given, written = self._given(arrays), self._signature.written
        for name, array in given.items():
            _check_is_numpy(name, array, name in written)
        tensors, size_arguments = self._signature.at({name: array.shape for name, array in given.items()}, sizes)
        for place, tensor in enumerate(tensors):
            if arrays[place] is None:
                arrays[place] = np.zeros(tensor.shape, tensor.dtype.numpy)
            check_type_and_shape(tensor, arrays[place].dtype.name, arrays[place].shape)
        run = self._run_on_cpu if self._is_for_cpu else self._run_with_copies
        results = run(dict(zip(tensors, arrays, strict=False)), [*size_arguments, *scalars], arrays[-1], stream)
        for tensor, array in zip(tensors, arrays, strict=False):
            if tensor.name in written and results[tensor] is not array:
                array[...] = results[tensor]

    def _run_on_cpu(
        self, arrays: Mapping[Tensor, Any], numbers: Sequence[float], workspace: Any, stream: int | None
    ) -> dict[Tensor, Any]:
        if stream is not None:
            raise InputError("stream: a model for the CPU has none")
        if workspace is None:
            spare = np.empty(self.workspace_size + WORKSPACE_ALIGNMENT, np.uint8)
            workspace = spare[-spare.ctypes.data % WORKSPACE_ALIGNMENT :]
        _check_is_numpy("workspace", workspace, is_written=True)
        self._check_workspace(NUMPY.view("workspace", workspace, 0), None)
        packed = {tensor: np.require(array, tensor.dtype.numpy, ["C", "A"]) for tensor, array in arrays.items()}
        weights = [self._weights.on_host()] if self._weights else []
        pointers = [array.ctypes.data for array in (*weights, *packed.values())]
        self._check_status(self._function(*pointers, *numbers, workspace.ctypes.data, self.workspace_size))
        return packed

    def _run_with_copies(
        self, arrays: Mapping[Tensor, Any], numbers: Sequence[float], workspace: Any, stream: int | None
    ) -> dict[Tensor, Any]:
        if isinstance(workspace, np.ndarray):
            raise InputError("workspace: must be in GPU memory; leave it out with NumPy arrays")
        device, stream = driver.current_device(), stream or 0
        with driver.on_device(device, stream):
            scratch: ArrayView | driver.DeviceBuffer
            if workspace is None:
                scratch = driver.DeviceBuffer(self.workspace_size)
            else:
                self._check_workspace(scratch := protocol_view("workspace", workspace, stream), device)
            # Packed tokens that belong to no sequence stay as they are, so such an output is copied in as well.
            buffers = {
                tensor: driver.DeviceBuffer(tensor.span_bytes)
                if tensor.name in self._output_names and not tensor.counted_by
                else upload(tensor, np.asarray(array), stream)
                for tensor, array in arrays.items()
            }
            pointers = [self._weights.on_device(device, stream)] if self._weights else []
            pointers += (buffer.pointer for buffer in buffers.values())
            self._check_status(self._function(*pointers, *numbers, scratch.pointer, self.workspace_size, stream))
            driver.synchronise(stream)
            written = (tensor for tensor in buffers if tensor.name in self._signature.written)
            return {tensor: tensor.laid_out(buffers[tensor].download(stream)) for tensor in written}


def upload(tensor: Tensor, array: Any, stream: int) -> driver.DeviceBuffer:
    """Copies a NumPy array, whatever its strides, into the layout that a kernel was built for."""
    memory = np.zeros(tensor.span_bytes, np.uint8)
    elements = tensor.laid_out(memory)
    elements[...] = array.reshape(tensor.shape)
    # Only a batch can overlap itself.
    if len(tensor.shape) > 2 and not tensor.is_packed and elements.tobytes() != array.tobytes():
        raise InputError(f"{tensor.name}: with strides {tensor.strides} its matrices overlap, but their values differ")
    buffer = driver.DeviceBuffer(memory.size)
    buffer.upload(memory, stream)
    return buffer


def _remember(known: dict[object, Any], key: object, value: object) -> None:
    if len(known) >= _MOST_REMEMBERED:  # A server may meet every size of a wide range.
        known.clear()
    known[key] = value


def _check_is_numpy(name: str, array: Any, is_written: bool) -> None:
    if not NUMPY.owns(array):
        raise InputError(f"{name}: expected a NumPy array like the first input, got {type(array).__name__}")
    if is_written and not array.flags.writeable:
        raise InputError(f"{name}: is read-only")


def _check_device(name: str, view: ArrayView, device: int | None) -> None:
    if view.device not in (None, device):
        raise InputError(f"{name}: is on device {view.device}, and the first input on device {device}")
