"""Checks and times the candidates of one operation on the current device."""

import ctypes
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from cutlass_gen.core.errors import DeviceError
from cutlass_gen.core.rounding import ceil_div, round_up
from cutlass_gen.core.status import CUDA_ERROR_BASE, STATUSES
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.drift import steadied
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.driver import DeviceBuffer, Event, Graph

_GUARD_BYTES = 1024
_POISON = 0xFF  # NaN in every float type.
_MAX_SETS = 256
_GRAPH_MICROSECONDS = 300  # Long enough that the gap between two replays does not count.

_POINTER = ctypes.c_void_p
_PROTOTYPES = {
    "run": (_POINTER,) * 5,
    "bound": (_POINTER,) * 5,
    "fill": (ctypes.c_int, _POINTER, ctypes.c_int64, ctypes.c_float, ctypes.c_uint64, _POINTER),
    "compare": (_POINTER, _POINTER, _POINTER, ctypes.c_int64, _POINTER, _POINTER),
}


@dataclass(frozen=True)
class Binary:
    """A compiled probe. The shared CUDA runtime must have been loaded, globally, before it is used."""

    path: str
    scope: str


@dataclass(frozen=True)
class Launch:
    binary: Binary
    schedule: tuple[int, ...]
    workspace_size: int


@cache
def _function(binary: Binary, name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, *_PROTOTYPES[name])((f"{name}_{binary.scope}", ctypes.CDLL(binary.path)))


class Bench:
    """Random inputs, and the range in which each output must lie."""

    def __init__(self, op: Operation, checker: Binary, stream: int, l2_bytes: int = 0, seed: int = 0) -> None:
        self._op, self._checker, self._stream = op, checker, stream
        floats = [*(0.75 + 0.5 * i for i in range(len(op.scalars))), *op.coefficients.values()]
        self._scalars = (ctypes.c_float * len(floats))(*floats)
        self._graphs: dict[Launch, tuple[Graph, int, float]] = {}
        self._workspaces: dict[int, DeviceBuffer] = {}
        self._report = DeviceBuffer(24)

        # Sets of operands that add up to well over L2, so that no launch finds its inputs there.
        slots = [round_up(tensor.span_bytes, 256) for tensor in op.tensors]
        affordable = driver.free_memory() // 4 // max(1, sum(slots))
        wanted = max(2, ceil_div(5 * l2_bytes // 2, max(1, op.bytes_moved))) if l2_bytes else 1
        count = max(1, min(wanted, affordable, _MAX_SETS))
        self._buffers = [DeviceBuffer(count * slot) for slot in slots]
        self._sets = [
            [b.pointer + i * slot for b, slot in zip(self._buffers, slots, strict=True)] for i in range(count)
        ]
        indices = op.sample_indices(np.random.default_rng(seed))
        for index, (tensor, buffer) in enumerate(zip(op.tensors[:-1], self._buffers, strict=False)):
            if tensor.name in indices:
                buffer.upload(np.tile(np.resize(indices[tensor.name].view(np.uint8), slots[index]), count), stream)
                continue
            elements, magnitude = buffer.size // tensor.dtype.bytes, op.typical_magnitude(tensor)
            self._use_checker("fill", index, buffer.pointer, elements, magnitude, seed * 1000 + index)

        self._out, self._low, self._high = (DeviceBuffer(slots[-1] + 2 * _GUARD_BYTES) for _ in range(3))
        self._low.fill(_POISON, stream)
        self._high.fill(_POISON, stream)
        self._use_checker("bound", *self._arguments(self._writing_to(self._low), ()), self._high.pointer + _GUARD_BYTES)
        driver.synchronise(stream)

    def _use_checker(self, name: str, *arguments: object) -> None:
        if error := _function(self._checker, name)(*arguments, self._stream):
            raise DeviceError(f"the checker's {name} failed with CUDA error {error}")

    def _writing_to(self, guarded: DeviceBuffer) -> list[int]:
        return [*self._sets[0][:-1], guarded.pointer + _GUARD_BYTES]

    def _arguments(self, pointers: Sequence[int], schedule: tuple[int, ...]) -> tuple[object, object, object]:
        numbers = (*self._op.sizes.values(), *self._op.strides.values(), *schedule)
        return (_POINTER * len(pointers))(*pointers), self._scalars, (ctypes.c_int64 * len(numbers))(*numbers)

    def _workspace(self, launch: Launch) -> DeviceBuffer:
        if launch.workspace_size not in self._workspaces:
            self._workspaces[launch.workspace_size] = DeviceBuffer(launch.workspace_size + 2 * _GUARD_BYTES)
        return self._workspaces[launch.workspace_size]

    def _run(self, launch: Launch, pointers: Sequence[int]) -> None:
        workspace = self._workspace(launch).pointer + _GUARD_BYTES
        if status := _function(launch.binary, "run")(
            *self._arguments(pointers, launch.schedule), workspace, self._stream
        ):
            known = (known.message for known in STATUSES if known.code == status)
            raise DeviceError(f"launch refused: {next(known, f'CUDA error {status - CUDA_ERROR_BASE}')}")

    def check(self, launch: Launch, runs: int = 2) -> str | None:
        """What is wrong with the candidate's results, if anything."""
        workspace = self._workspace(launch)
        workspace.fill(_POISON, self._stream)
        checksums = set()
        for _ in range(runs):
            self._out.fill(_POISON, self._stream)
            self._report.fill(0, self._stream)
            self._run(launch, self._writing_to(self._out))
            count = self._out.size // self._op.out.dtype.bytes
            self._use_checker(
                "compare", self._out.pointer, self._low.pointer, self._high.pointer, count, self._report.pointer
            )
            wrong, trespasses, checksum = self._report.download(self._stream).view(np.uint64).tolist()
            if wrong:
                return f"{wrong} of {self._op.out.size} outputs are wrong"
            if trespasses:
                return "wrote outside its output"
            checksums.add(checksum)
        for start in (0, workspace.size - _GUARD_BYTES):
            if (workspace.download(self._stream, start, _GUARD_BYTES) != _POISON).any():
                return "wrote outside its workspace"
        return "gave different results for the same inputs" if len(checksums) > 1 else None

    def _graph(self, launch: Launch, expected_microseconds: float) -> tuple[Graph, int, float]:
        """A graph of many launches, how many, and roughly how long a replay takes."""
        if launch not in self._graphs:
            count = round_up(math.ceil(_GRAPH_MICROSECONDS / expected_microseconds), len(self._sets))
            self._workspace(launch)  # Capture forbids allocation.

            def enqueue() -> None:
                for index in range(count):
                    self._run(launch, self._sets[index % len(self._sets)])

            graph = Graph(self._stream, enqueue)
            start = Event(self._stream)
            graph.replay()
            self._graphs[launch] = graph, count, Event(self._stream).microseconds_since(start)
        return self._graphs[launch]

    def time(
        self, launches: Sequence[Launch], expected_microseconds: float, rounds: int, sample: float
    ) -> list[list[float]]:
        """Microseconds for each launch in each round, from samples that last about `sample` microseconds."""
        graphs = [self._graph(launch, expected_microseconds) for launch in launches]
        # A card at its power limit favours whatever runs first, so the order changes and the card never rests.
        shuffler = random.Random(0)
        order = [i for _ in range(rounds) for i in shuffler.sample(range(len(graphs)), len(graphs))]
        samples = []
        graphs[order[-1]][0].replay()
        start = Event(self._stream)
        for index in order:
            graph, count, duration = graphs[index]
            replays = max(1, round(sample / duration))
            for _ in range(replays):
                graph.replay()
            end = Event(self._stream)
            samples.append((start, end, count * replays))
            start = end
        return steadied(order, [end.microseconds_since(start) / count for start, end, count in samples])
