"""Takes the swings of a card's clock out of interleaved timings."""

import math
import statistics
from collections.abc import Sequence

_REACH = 4  # Samples on either side. A swing lasts tens of milliseconds.
_PASSES = 4
_FEWEST_GRAPHS = 3  # With fewer, a sample's neighbours are mostly its own graph's.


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
