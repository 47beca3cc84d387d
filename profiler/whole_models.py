"""What the benchmarks of whole models share."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_gen.profiler.peers.comparison import OURS

# The graph that a stopwatch captures takes the place of the one that "max-autotune" would.
MODE = "max-autotune-no-cudagraphs"


def relative_error(found: Any, expected: Any) -> float:
    return float((found - expected).norm() / expected.norm())


def speedup(samples: Mapping[str, Sequence[float]], *peers: str) -> str:
    """Over the fastest of them, as a table's cell."""
    fastest = min(statistics.median(samples[peer]) for peer in peers)
    return f"**{fastest / statistics.median(samples[OURS]):.2f}**"
