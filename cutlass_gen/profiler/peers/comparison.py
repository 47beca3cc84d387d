"""Times kernels beside their peers: interleaved, in CUDA graphs, on operands that do not stay in L2."""

import contextlib
import itertools
import math
import random
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers import attention, conv, gemm
from cutlass_gen.profiler.peers.epilogue import Arguments, Contender
from cutlass_gen.runtime.kernel import Kernel

OURS = "cutlass-gen"
ROUNDS = 25
SAMPLE_MICROSECONDS = 20_000
LAUNCHES_IN_A_GRAPH = 32
HOPELESS = 1.5  # A peer that is this much slower than another is not timed again.
_MOST_SETS = 256
_PEERS: dict[str, Callable[[Any], dict[str, Contender]]] = {
    "gemm": gemm.peers,
    "attention": attention.peers,
    "conv": conv.peers,
}


@contextlib.contextmanager
def peers_of(op: Operation, sample: Arguments) -> Iterator[dict[str, Contender]]:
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


def with_workspace(kernel: Kernel) -> Contender:
    workspace = torch.empty(kernel.workspace_size, dtype=torch.uint8, device="cuda")
    return lambda arguments: kernel(**arguments, workspace=workspace)


def operand_sets(op: Operation) -> list[Arguments]:
    """Normal random operands that add up to three times L2."""

    def fill(tensor: Any, magnitude: float) -> Any:
        values = torch.randn(tensor.span, device="cuda").mul_(magnitude).to(getattr(torch, tensor.dtype.array_name))
        return values.as_strided(tensor.shape, tensor.strides)

    count = max(2, math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / op.bytes_moved))
    count = min(count, _MOST_SETS)
    scalars = dict.fromkeys(op.scalars, 0.75)
    return [{t.name: fill(t, op.typical_magnitude(t)) for t in op.tensors} | scalars for _ in range(count)]


def measure(
    contenders: Mapping[str, Contender],
    sets: Sequence[Arguments],
    calls: int = LAUNCHES_IN_A_GRAPH,
    keep_all: bool = False,
) -> dict[str, list[float]]:
    launches = len(sets) * math.ceil(calls / len(sets))
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            for index in range(launches):
                contenders[name](sets[index % len(sets)])

    def take(order: Sequence[str], replays: int) -> dict[str, list[float]]:
        """All samples are queued at once, so that the card never rests between them."""
        moments = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        graphs[order[-1]].replay()
        moments[0].record()
        for name, end in zip(order, moments[1:], strict=True):
            for _ in range(replays):
                graphs[name].replay()
            end.record()
        moments[-1].synchronize()
        samples: dict[str, list[float]] = {name: [] for name in graphs if name in order}
        for name, (start, end) in zip(order, itertools.pairwise(moments), strict=True):
            samples[name].append(1000 * float(start.elapsed_time(end)) / (replays * launches))
        return samples

    # A graph's first replay also uploads it.
    first = {name: times[-1] for name, times in take(2 * list(graphs), 1).items()}
    replays = math.ceil(SAMPLE_MICROSECONDS / (min(first.values()) * launches))
    fastest_peer = min(time for name, time in first.items() if name != OURS)
    names = [name for name in graphs if keep_all or name == OURS or first[name] < HOPELESS * fastest_peer]
    shuffler = random.Random(0)
    return take([name for _ in range(ROUNDS) for name in shuffler.sample(names, len(names))], replays)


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
