"""The one timing loop, for candidates and for peers: CUDA graphs replayed in turns, on operands that leave L2.

Launches are *chained*, each straight after the last, or *apart*: a one-element kernel, the spacer, follows each.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.driver import Event

_MOST_SETS = 256
_GRAPH_MICROSECONDS = 300  # Long enough that the gap between two replays does not count.
_REACH = 4  # Samples on either side. A swing of the card's clock lasts tens of milliseconds.
_PASSES = 4
_LEAST_MICROSECONDS = 0.1  # Noise must not take a time below zero once the spacer's is subtracted.
_FEWEST_GRAPHS = 3  # With fewer, a sample's neighbours are mostly its own graph's.


@dataclass(frozen=True)
class Round:
    """How long each of several graphs is timed."""

    samples: int
    sample_microseconds: float


FINAL = Round(12, 8000)  # For any time that is reported. Its samples are long enough to show what power draw costs.
_OF_A_SPACER = Round(5, 1000)
SPACERS_A_GRAPH = 256


def operand_set_count(bytes_moved: int, set_bytes: int) -> int:
    """Sets that add up to three times L2, so that no launch finds its inputs there."""
    wanted = max(2, ceil_div(3 * driver.current_gpu().l2_bytes, max(1, bytes_moved)))
    return max(1, min(wanted, driver.free_memory() // 4 // max(1, set_bytes), _MOST_SETS))


def launch_count(expected_microseconds: float, sets: int) -> int:
    """For one graph, which uses every set equally often."""
    return round_up(math.ceil(_GRAPH_MICROSECONDS / expected_microseconds), sets)


class TimedGraph:
    """`spacer` is the microseconds of whatever follows each launch, which samples leave out."""

    def __init__(self, replay: Callable[[], object], launches: int, stream: int, spacer: float = 0) -> None:
        self.replay, self.launches, self.spacer = replay, launches, spacer
        replay()  # The first also uploads it.
        start = Event(stream)
        replay()
        self.rough_microseconds = Event(stream).microseconds_since(start) / launches


def steadied(order: Sequence[int], samples: Sequence[float]) -> list[list[float]]:
    """Each graph's samples, scaled by how slow the samples next to them were. `order` says whose each one is."""
    turns = [[turn for turn, owner in enumerate(order) if owner == graph] for graph in range(max(order) + 1)]
    logs = [math.log(sample) for sample in samples]
    drift = [0.0] * len(logs)
    for _ in range(_PASSES if len(turns) >= _FEWEST_GRAPHS else 0):
        levels = [statistics.median(logs[turn] - drift[turn] for turn in own) for own in turns]
        excess = [log - levels[owner] for log, owner in zip(logs, order, strict=True)]
        local = [
            statistics.median(excess[max(0, turn - _REACH) : turn] + excess[turn + 1 : turn + 1 + _REACH])
            for turn in range(len(logs))
        ]
        mean = statistics.fmean(local)
        drift = [value - mean for value in local]
    return [[samples[turn] * math.exp(-drift[turn]) for turn in own] for own in turns]


def time_interleaved(graphs: Sequence[TimedGraph], length: Round, stream: int) -> list[list[float]]:
    """For each graph, the microseconds of one launch in each sample."""
    # A card at its power limit favours whatever runs first, so the order changes and the card never rests.
    shuffler = random.Random(0)
    order = [i for _ in range(length.samples) for i in shuffler.sample(range(len(graphs)), len(graphs))]
    graphs[order[-1]].replay()
    start, samples = Event(stream), []
    for graph in map(graphs.__getitem__, order):
        replays = max(1, round(length.sample_microseconds / (graph.rough_microseconds * graph.launches)))
        for _ in range(replays):
            graph.replay()
        samples.append((start, start := Event(stream), graph.launches * replays))
    times = steadied(order, [end.microseconds_since(start) / launches for start, end, launches in samples])
    return [[max(t - graph.spacer, _LEAST_MICROSECONDS) for t in own] for graph, own in zip(graphs, times, strict=True)]


def spacer_microseconds(spacers: TimedGraph, stream: int) -> float:
    """Taken by itself: among the others' samples, it would let the card rest."""
    return statistics.median(time_interleaved([spacers], _OF_A_SPACER, stream)[0])
