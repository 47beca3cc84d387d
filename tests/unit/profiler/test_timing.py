"""Timings from a simulated card whose clock swings."""

import math
import random
import statistics

import pytest

from cutlass_gen.profiler import timing
from cutlass_gen.profiler.timing import steadied


def race(times, rounds, swing, seed):
    chance = random.Random(seed)
    order = [runner for _ in range(rounds) for runner in chance.sample(range(len(times)), len(times))]
    phase = chance.uniform(0, 2 * math.pi)
    return order, [times[runner] * (1 + swing * math.sin(phase + turn / 12)) for turn, runner in enumerate(order)]


def spread_of_errors(samples, times):
    return statistics.pstdev(statistics.median(own) / time for own, time in zip(samples, times, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_swings_distort_the_comparison_less(seed):
    times = [100 + runner for runner in range(16)]
    order, samples = race(times, rounds=5, swing=0.08, seed=seed)
    raw = [[sample for owner, sample in zip(order, samples, strict=True) if owner == runner] for runner in range(16)]
    assert spread_of_errors(steadied(order, samples), times) < spread_of_errors(raw, times) / 2


@pytest.mark.parametrize("times", [[7], [7, 9], [7, 9, 30, 8]])
def test_a_steady_card_changes_nothing(times):
    assert steadied(*race(times, rounds=3, swing=0, seed=0)) == [pytest.approx([time] * 3) for time in times]


def test_a_spacer_counts_only_for_the_length_of_a_sample(monkeypatch):
    clock = [0.0]

    class Event:
        def __init__(self, stream):
            self.time = clock[0]

        def microseconds_since(self, earlier):
            return self.time - earlier.time

    def graph(each, spacer):
        return timing.TimedGraph(lambda: clock.__setitem__(0, clock[0] + 10 * each), 10, 0, spacer)

    monkeypatch.setattr(timing, "Event", Event)
    spacer = timing.spacer_microseconds(graph(1.5, 0), 0)
    samples = timing.time_interleaved([graph(7, 0), graph(7, spacer), graph(1, spacer)], timing.Round(2, 500), 0)
    assert samples[:2] == [pytest.approx([7, 7]), pytest.approx([5.5, 5.5])] and min(samples[2]) > 0
