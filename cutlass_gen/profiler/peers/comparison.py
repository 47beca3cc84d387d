"""Times kernels beside their peers, in this process."""

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers import algorithms, attention, conv, gemm, grouped, quantised
from cutlass_gen.profiler.peers.attention_operands import realistic, with_unpaged
from cutlass_gen.profiler.peers.compiled import compiled
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.timing import (
    FINAL,
    SPACERS_A_GRAPH,
    Round,
    TimedGraph,
    launch_count,
    operand_set_count,
    spacer_microseconds,
    time_interleaved,
)
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.module import Kernel

OURS = "cutlass-gen"
# Each round's length, and how many peers it leaves. The second is long enough to show what power draw costs.
_SCREENING = ((Round(3, 1000), 3), (Round(5, 6000), 1))
_CLEARLY_SLOWER = 1.12


class Peers(dict[str, Peer]):
    """Those that take a case, by name. Each returns its result."""

    def __init__(self, offered: Mapping[str, Peer], sample: Arguments) -> None:
        super().__init__(offered)
        self.failed: dict[str, str] = {}  # The others, with their reasons.
        for name, peer in offered.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    peer(sample)
            except (RuntimeError, ValueError, ImportError) as error:  # An older PyTorch has no FlexAttention.
                self.drop(name, str(error))

    def drop(self, name: str, reason: str) -> None:
        del self[name]
        self.failed[name] = reason.strip().partition("\n")[0]


def _offered(op: Operation, sample: Arguments, compiling: bool) -> dict[str, Peer]:
    match op:
        case GemmGrouped():
            return grouped.peers(op)
        case AnyGemm() if op.side_inputs:
            return quantised.peers(op, sample)
        case AnyGemm():
            calls = gemm.to_compile(op) if compiling else None
            return gemm.peers(op) | algorithms.peers(op, sample) | ({"torch.compile": compiled(calls)} if calls else {})
        case Attention():
            return attention.peers(op) | (attention.to_compile(op) if compiling else {})
        case Conv2d():
            return conv.peers(op)
    return {}


@contextlib.contextmanager
def peers_of(op: Operation, sample: Arguments, compiling: bool = False) -> Iterator[Peers]:
    """cuDNN times its own candidates, and tf32 is as described. `compiling` adds torch.compile, which takes seconds."""
    use_tf32, matmul = getattr(op, "math", None) == "tf32", torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, use_tf32
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=use_tf32):
            yield Peers(_offered(op, sample, compiling), sample)
    finally:
        matmul.allow_tf32 = before


def with_workspace(kernel: Kernel) -> Peer:
    workspace = torch.empty(kernel.workspace_size, dtype=torch.uint8, device="cuda")
    names = (*(tensor.name for tensor in kernel.op.tensors), *kernel.op.scalars)  # Others are for peers.
    return lambda arguments: kernel(**{name: arguments[name] for name in names}, workspace=workspace)


def normal_sets(op: Operation) -> list[Arguments]:
    """Of normal random numbers."""

    def fill(tensor: Any, magnitude: float) -> Any:
        values = torch.randn(tensor.span, device="cuda").mul_(magnitude).to(getattr(torch, tensor.dtype.array_name))
        return values.as_strided(tensor.shape, tensor.strides)

    with driver.on_device(torch.cuda.current_device()):  # PyTorch may not have made its context yet.
        count = operand_set_count(op.bytes_moved, sum(tensor.span_bytes for tensor in op.tensors))
    scalars = dict.fromkeys(op.scalars, 0.75)
    return [{t.name: fill(t, op.typical_magnitude(t)) for t in op.tensors} | scalars for _ in range(count)]


def operand_sets(op: Operation) -> list[Arguments]:
    """For a kernel and its peers."""
    sets = normal_sets(op)
    if isinstance(op, GemmGrouped):
        sets = [grouped.with_groups(op, own) for own in sets]
    if isinstance(op, AnyGemm):
        return [quantised.with_other_forms(op, own) for own in sets]
    return [with_unpaged(op, realistic(op, own)) for own in sets] if isinstance(op, Attention) else sets


class Stopwatch:
    """Times calls on the same operands, chained or apart. PyTorch captures them, since its allocator must know."""

    def __init__(self, sets: Sequence[Arguments], apart: bool = False) -> None:
        self._sets, self._apart, self._stream = sets, apart, torch.cuda.current_stream().cuda_stream
        self._graphs: dict[Peer, TimedGraph] = {}
        self._element, self._spacer = torch.zeros(1, device="cuda").add_(1), 0.0
        if apart:
            self._spacer = spacer_microseconds(self._captured(lambda _: None, SPACERS_A_GRAPH), self._stream)

    def _captured(self, call: Peer, launches: int) -> TimedGraph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for index in range(launches):
                call(self._sets[index % len(self._sets)])
                if self._apart:
                    self._element.add_(1)
        return TimedGraph(graph.replay, launches, self._stream, self._spacer)

    def graph(self, call: Peer) -> TimedGraph:
        if call not in self._graphs:
            once = self._captured(call, len(self._sets))
            launches = launch_count(once.rough_microseconds, len(self._sets))
            self._graphs[call] = once if launches == once.launches else self._captured(call, launches)
        return self._graphs[call]

    def measure(self, calls: Mapping[str, Peer], length: Round = FINAL) -> dict[str, list[float]]:
        graphs = list(map(self.graph, calls.values()))
        return dict(zip(calls, time_interleaved(graphs, length, self._stream), strict=True))

    def medians(self, calls: Mapping[str, Peer], length: Round = FINAL) -> dict[str, float]:
        return {name: statistics.median(own) for name, own in self.measure(calls, length).items()}

    def fastest(self, peers: Mapping[str, Peer]) -> str:
        """From short rounds. Its time is then taken afresh, so luck in these does not flatter it."""
        for length, count in _SCREENING:
            if len(peers) > 1:
                times = self.medians(peers, length)
                close = (name for name in times if times[name] <= _CLEARLY_SLOWER * min(times.values()))
                peers = {name: peers[name] for name in sorted(close, key=times.__getitem__)[:count]}
        return next(iter(peers))


def beside_fastest_peer(kernel: Kernel, op: Operation, device: int, apart: bool) -> tuple[float, str, float] | None:
    """The kernel's microseconds at the sizes of `op`, and that peer's name and microseconds, if there is one."""
    with torch.cuda.device(device), peers_of(op, (sets := operand_sets(op))[0]) as peers:
        if not peers:
            return None
        stopwatch = Stopwatch(sets, apart)
        fastest = stopwatch.fastest(peers)
        times = stopwatch.medians({OURS: with_workspace(kernel), fastest: peers[fastest]})
    return times[OURS], fastest, times[fastest]
