"""Timings from a simulated card whose clock swings."""

import math
import random
import statistics

import pytest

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
