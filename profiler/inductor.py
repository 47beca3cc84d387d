"""Removes two handicaps of Inductor's tuning, which would flatter us."""

import functools
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import InductorBenchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

_CYCLES_A_LAUNCH, _MOST_CYCLES = 120_000, 3_000_000


@functools.cache  # A second call would queue a second delay.
def time_candidates_behind_a_delay() -> None:
    """Its events also count the host's launch wherever the GPU has caught up, which hides small kernels' differences.

    With a delay queued first the host is ahead, and Inductor keeps the shortest sample.
    """
    event_pairs = InductorBenchmarker.get_event_pairs

    def delayed(benchmarker: Any, launches: int, *others: Any, **named: Any) -> Any:
        pairs = event_pairs(benchmarker, launches, *others, **named)
        torch.cuda._sleep(min(launches * _CYCLES_A_LAUNCH, _MOST_CYCLES))
        return pairs

    InductorBenchmarker.get_event_pairs = delayed


def compile_candidates_once() -> None:
    """Its workers use PyTorch's ptxas and this process Triton's, whose cache is keyed by that version.

    So each candidate that a worker has compiled is compiled again here, one after another. Call it before any compile.
    """
    _set_triton_ptxas_path()
