"""Times kernels beside their peers, in this process."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers import attention, conv, gemm
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.timing import FINAL, Round, TimedGraph, launch_count, operand_set_count, time_interleaved
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.module import Kernel

OURS = "cutlass-gen"
HOPELESS = 1.5  # A peer that is this much slower than another is not timed again.
_PEERS: dict[str, Callable[[Any], dict[str, Peer]]] = {
    "gemm": gemm.peers,
    "attention": attention.peers,
    "conv": conv.peers,
}


@contextlib.contextmanager
def peers_of(op: Operation, sample: Arguments) -> Iterator[dict[str, Peer]]:
    """Those that take the case. Each returns its result. cuDNN times its own candidates, and tf32 is as described."""
    use_tf32, matmul = getattr(op, "math", None) == "tf32", torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, use_tf32
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=use_tf32):
            found = {}
            for name, peer in (_PEERS[op.family](op) if op.family in _PEERS else {}).items():
                with contextlib.suppress(RuntimeError, ValueError), warnings.catch_warnings(action="ignore"):
                    peer(sample)
                    found[name] = peer
            yield found
    finally:
        matmul.allow_tf32 = before


def with_workspace(kernel: Kernel) -> Peer:
    workspace = torch.empty(kernel.workspace_size, dtype=torch.uint8, device="cuda")
    return lambda arguments: kernel(**arguments, workspace=workspace)


def operand_sets(op: Operation) -> list[Arguments]:
    """Of normal random numbers."""

    def fill(tensor: Any, magnitude: float) -> Any:
        values = torch.randn(tensor.span, device="cuda").mul_(magnitude).to(getattr(torch, tensor.dtype.array_name))
        return values.as_strided(tensor.shape, tensor.strides)

    with driver.on_device(torch.cuda.current_device()):  # PyTorch may not have made its context yet.
        count = operand_set_count(op.bytes_moved, sum(tensor.span_bytes for tensor in op.tensors))
    scalars = dict.fromkeys(op.scalars, 0.75)
    return [{t.name: fill(t, op.typical_magnitude(t)) for t in op.tensors} | scalars for _ in range(count)]


def _timed_graph(call: Peer, sets: Sequence[Arguments], stream: int) -> TimedGraph:
    """PyTorch captures it, since its allocator must know."""

    def captured(launches: int) -> TimedGraph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for index in range(launches):
                call(sets[index % len(sets)])
        return TimedGraph(graph.replay, launches, stream)

    once = captured(len(sets))
    launches = launch_count(once.rough_microseconds, len(sets))
    return once if launches == once.launches else captured(launches)


def measure(
    calls: Mapping[str, Peer], sets: Sequence[Arguments], length: Round = FINAL, keep_all: bool = False
) -> dict[str, list[float]]:
    stream = torch.cuda.current_stream().cuda_stream
    graphs = {name: _timed_graph(call, sets, stream) for name, call in calls.items()}
    limit = HOPELESS * min(graph.rough_microseconds for name, graph in graphs.items() if name != OURS)
    kept = {name: own for name, own in graphs.items() if keep_all or name == OURS or own.rough_microseconds < limit}
    return dict(zip(kept, time_interleaved(list(kept.values()), length, stream), strict=True))


def beside_fastest_peer(kernel: Kernel, op: Operation, device: int) -> tuple[float, str, float] | None:
    """The kernel's microseconds at the sizes of `op`, and that peer's name and microseconds, if there is one."""
    with torch.cuda.device(device), peers_of(op, (sets := operand_sets(op))[0]) as peers:
        if not peers:
            return None
        times = {
            name: statistics.median(own) for name, own in measure({OURS: with_workspace(kernel)} | peers, sets).items()
        }
    ours, fastest = times.pop(OURS), min(times, key=times.__getitem__)
    return ours, fastest, times[fastest]
