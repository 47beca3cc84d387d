"""Checks kernels and their peers, then times them side by side."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers.comparison import Peers, Stopwatch, operand_sets, peers_of, with_workspace
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.timing import Round, TimedGraph, time_interleaved
from cutlass_gen.runtime.module import Kernel
from profiler.checks import CHECKS
from profiler.companions import companions
from profiler.inductor import time_candidates_behind_a_delay
from profiler.yardsticks import yardsticks

COMPILED = "torch.compile"
PUBLISHED = Round(11, 20_000)
WAYS = ("chained", "apart")
PEER = "fastest peer"


@dataclass(frozen=True)
class Race:
    samples: Mapping[str, Mapping[str, Sequence[float]]]  # By way, then by name.
    peers: Mapping[str, str]  # The fastest, by way.
    failed: Mapping[str, str]  # Peers, with their reasons.

    def median(self, way: str, name: str) -> float:
        return statistics.median(self.samples[way][name])


def _on_own_operands(kernel: Kernel, op: Operation, sets: Sequence[Arguments]) -> Peer:
    """Each of `sets` stands for one of its own."""
    call, own_sets = with_workspace(kernel), operand_sets(op)
    own = dict(zip(map(id, sets), itertools.cycle(own_sets)))
    CHECKS[op.family](op, own_sets[0])(call(own_sets[0]), False)
    return lambda arguments: call(own[id(arguments)])


def _check(op: Operation, sample: Arguments, ours: Mapping[str, Peer], peers: Peers) -> None:
    """A wrong kernel is an error, and a wrong peer is dropped."""
    check = CHECKS[op.family](op, sample)
    for name, call in {**ours, **peers}.items():
        for out in (sample[tensor.name] for tensor in op.outputs):
            out.fill_(math.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
        try:
            check(call(sample), name in peers)
        except AssertionError:
            if name in ours:
                raise
            peers.drop(name, "too far from float64")


def race(
    op: Operation,
    kernels: Mapping[str, Kernel],
    length: Round = PUBLISHED,
    ways: Collection[str] = WAYS,
    beside: Mapping[str, Kernel] | None = None,
    narrow: Callable[[Peers], None] = lambda peers: None,
) -> Race:
    """`beside` has the kernels of its companions, and `narrow` may change who the peers are."""
    time_candidates_behind_a_delay()
    sets, ours = operand_sets(op), {name: with_workspace(kernel) for name, kernel in kernels.items()}
    with peers_of(op, sets[0], compiling=True) as peers:
        narrow(peers)
        _check(op, sets[0], ours, peers)
        if not peers:
            raise RuntimeError(f"no peer takes it: {peers.failed}")
        others = {kind: Peers(offered, sets[0]) for kind, offered in yardsticks(op, sets[0]).items()}
        fastest, graphs = {}, dict[tuple[str, str], TimedGraph]()
        ours |= {name: _on_own_operands(own, companions(op)[name], sets) for name, own in (beside or {}).items()}
        stopwatches = {way: Stopwatch(sets, apart=way == "apart") for way in ways}  # Their graphs use their memory.
        for way, stopwatch in stopwatches.items():
            fastest[way] = stopwatch.fastest(peers)
            calls = ours | {PEER: peers[fastest[way]]}
            calls |= {kind: own[stopwatch.fastest(own)] for kind, own in others.items() if own}
            graphs |= {(way, name): stopwatch.graph(call) for name, call in calls.items()}
        # In one round, since the correction for the clock's drift needs more than two graphs.
        timed = time_interleaved(list(graphs.values()), length, torch.cuda.current_stream().cuda_stream)
    samples: dict[str, dict[str, list[float]]] = {way: {} for way in ways}
    for (way, name), own in zip(graphs, timed, strict=True):
        samples[way][name] = own
    failed = {f"{kind} {name}": reason for kind, own in others.items() for name, reason in own.failed.items()}
    return Race(samples, fastest, peers.failed | failed)
