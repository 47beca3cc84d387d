"""Checks and times the candidates of one operation on the current device."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np

from cutlass_gen.core.errors import DeviceError
from cutlass_gen.core.signature import CUDA_ERROR_BASE, STATUSES
from cutlass_gen.core.sizes import round_up
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.timing import (
    SPACERS_A_GRAPH,
    Round,
    TimedGraph,
    launch_count,
    operand_set_count,
    spacer_microseconds,
    time_interleaved,
)
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.driver import CudaGraph, DeviceBuffer

_GUARD_BYTES = 1024
_POISON = 0xFF  # NaN in every float type.

_POINTER = ctypes.c_void_p
_PROTOTYPES = {
    "run": (_POINTER,) * 5,
    "bound": (_POINTER,) * 5,
    "fill": (ctypes.c_int, _POINTER, ctypes.c_int64, ctypes.c_float, ctypes.c_uint64, _POINTER),
    "compare": (ctypes.c_int, _POINTER, _POINTER, _POINTER, ctypes.c_int64, _POINTER, _POINTER),
    "space": (_POINTER,) * 2,
}


@dataclass(frozen=True)
class Binary:
    """A compiled probe. The shared CUDA runtime must have been loaded, globally, before it is used."""

    path: str
    scope: str


@dataclass(frozen=True)
class KernelLaunch:
    binary: Binary
    schedule: tuple[int, ...]
    workspace_size: int


def _pointers(addresses: Sequence[int]) -> Any:
    return (_POINTER * len(addresses))(*addresses)


@cache
def _function(binary: Binary, name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, *_PROTOTYPES[name])((f"{name}_{binary.scope}", ctypes.CDLL(binary.path)))


class Bench:
    """Random inputs, and the range in which each output must lie."""

    def __init__(self, op: Operation, checker: Binary, stream: int, is_timed: bool = False, seed: int = 0) -> None:
        self._op, self._checker, self._stream = op, checker, stream
        floats = [*(0.75 + 0.5 * i for i in range(len(op.scalars))), *op.coefficients.values()]
        self._scalars = (ctypes.c_float * len(floats))(*floats)
        self._graphs: dict[tuple[KernelLaunch, bool], TimedGraph] = {}
        self._workspaces: dict[int, DeviceBuffer] = {}
        self._report = DeviceBuffer(24)

        slots = [round_up(tensor.span_bytes, 256) for tensor in op.tensors]
        count = operand_set_count(op.bytes_moved, sum(slots)) if is_timed else 1
        random = np.random.default_rng(seed)
        indices = op.sample_indices(random)
        batches = [indices, evened] if is_timed and (evened := op.evened_indices(indices, random)) else [indices]
        sets = round_up(count, len(batches))
        copies = [sets if tensor.name in indices else count for tensor in op.tensors]
        self._buffers = [DeviceBuffer(own * slot) for own, slot in zip(copies, slots, strict=True)]
        places = list(zip(self._buffers, copies, slots, strict=True))
        self._sets = [_pointers([buffer.pointer + i % own * slot for buffer, own, slot in places]) for i in range(sets)]
        for index, (tensor, buffer) in enumerate(zip(op.inputs, self._buffers, strict=False)):
            if tensor.name in indices:
                padded = [np.resize(batch[tensor.name].view(np.uint8), slots[index]) for batch in batches]
                buffer.upload(np.tile(np.concatenate(padded), sets // len(batches)), stream)
                continue
            elements, magnitude = tensor.dtype.elements_in(buffer.size), op.typical_magnitude(tensor)
            self._use_checker("fill", index, buffer.pointer, elements, magnitude, seed * 1000 + index)

        self._outputs, self._lows, self._highs = (
            [DeviceBuffer(slot + 2 * _GUARD_BYTES) for slot in slots[len(op.inputs) :]] for _ in range(3)
        )
        for bound in (*self._lows, *self._highs):
            bound.fill(_POISON, stream)
        lows, highs = map(self._writing_to, (self._lows, self._highs))
        self._use_checker("bound", lows, self._scalars, self._numbers(()), highs)
        driver.synchronise(stream)

    def _use_checker(self, name: str, *arguments: object) -> None:
        if error := _function(self._checker, name)(*arguments, self._stream):
            raise DeviceError(f"the checker's {name} failed with CUDA error {error}")

    def _writing_to(self, guarded: Sequence[DeviceBuffer]) -> Any:
        return _pointers([*self._sets[0][: len(self._op.inputs)], *(own.pointer + _GUARD_BYTES for own in guarded)])

    def _numbers(self, schedule: tuple[int, ...]) -> Any:
        numbers = (*self._op.sizes.values(), *self._op.strides.values(), *schedule)
        return (ctypes.c_int64 * len(numbers))(*numbers)

    def _workspace(self, launch: KernelLaunch) -> DeviceBuffer:
        if launch.workspace_size not in self._workspaces:
            self._workspaces[launch.workspace_size] = DeviceBuffer(launch.workspace_size + 2 * _GUARD_BYTES)
        return self._workspaces[launch.workspace_size]

    def _run(self, launch: KernelLaunch, sets: Iterable[Any], apart: bool = False) -> None:
        run, numbers = _function(launch.binary, "run"), self._numbers(launch.schedule)
        workspace = self._workspace(launch).pointer + _GUARD_BYTES
        for pointers in sets:
            if status := run(pointers, self._scalars, numbers, workspace, self._stream):
                known = (known.message for known in STATUSES if known.code == status)
                raise DeviceError(f"launch refused: {next(known, f'CUDA error {status - CUDA_ERROR_BASE}')}")
            if apart:
                self._space()

    def _space(self, count: int = 1) -> None:
        for _ in range(count):
            self._use_checker("space", self._report.pointer)  # A check clears the report before it uses it.

    def check(self, launch: KernelLaunch, runs: int = 2) -> str | None:
        """What is wrong with the candidate's results, if anything."""
        workspace = self._workspace(launch)
        workspace.fill(_POISON, self._stream)
        checksums = set()
        for _ in range(runs):
            for buffer in self._outputs:
                buffer.fill(_POISON, self._stream)
            self._report.fill(0, self._stream)
            self._run(launch, [self._writing_to(self._outputs)])
            for index, tensor in enumerate(self._op.outputs):
                pointers = (own[index].pointer for own in (self._outputs, self._lows, self._highs))
                count = tensor.dtype.elements_in(self._outputs[index].size)
                self._use_checker("compare", index, *pointers, count, self._report.pointer)
            wrong, trespasses, checksum = self._report.download(self._stream).view(np.uint64).tolist()
            if wrong:
                return f"{wrong} of {self._op.output_size} outputs are wrong"
            if trespasses:
                return "wrote outside its output"
            checksums.add(checksum)
        for start in (0, workspace.size - _GUARD_BYTES):
            if (workspace.download(self._stream, start, _GUARD_BYTES) != _POISON).any():
                return "wrote outside its workspace"
        return "gave different results for the same inputs" if len(checksums) > 1 else None

    @cached_property
    def _spacer_microseconds(self) -> float:
        self._space()  # Loads the kernel before any capture.
        graph = CudaGraph(self._stream, lambda: self._space(SPACERS_A_GRAPH))
        return spacer_microseconds(TimedGraph(graph.replay, SPACERS_A_GRAPH, self._stream), self._stream)

    def _graph(self, launch: KernelLaunch, expected_microseconds: float, apart: bool) -> TimedGraph:
        if (launch, apart) not in self._graphs:
            count = launch_count(expected_microseconds, len(self._sets))
            spacer = self._spacer_microseconds if apart else 0
            self._workspace(launch)  # Capture forbids allocation.
            graph = CudaGraph(self._stream, lambda: self._run(launch, islice(cycle(self._sets), count), apart))
            self._graphs[launch, apart] = TimedGraph(graph.replay, count, self._stream, spacer)
        return self._graphs[launch, apart]

    def time(
        self, launches: Sequence[KernelLaunch], expected_microseconds: float, length: Round, *, apart: bool = False
    ) -> list[list[float]]:
        graphs = [self._graph(launch, expected_microseconds, apart) for launch in launches]
        return time_interleaved(graphs, length, self._stream)
