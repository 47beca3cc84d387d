"""The cost models, against the measurements that their constants come from."""

import statistics

import numpy as np
import pytest

from cutlass_gen.ops.costs import COSTS
from profiler import cost_models


@pytest.fixture(scope="module")
def times():
    return cost_models.read_measurements("sm_90a")


@pytest.mark.parametrize("arch", cost_models.MEASUREMENTS)
@pytest.mark.parametrize("family", ["gemm", "attention"])
def test_the_first_choice_is_near_the_fastest_and_the_shortlist_holds_it(family, arch):
    card, times = cost_models.measured_card(arch), cost_models.read_measurements(arch)
    own = {op: measured for op, measured in times.items() if cost_models.family_of(op) == family}
    assert statistics.fmean(cost_models.share_of_best_speed(own, card, 1)) > 0.95
    assert statistics.fmean(cost_models.share_of_best_speed(own, card, 24)) > 0.995


@pytest.mark.parametrize("arch", cost_models.MEASUREMENTS)
def test_estimates_are_near_the_real_times(arch):
    card, times = cost_models.measured_card(arch), cost_models.read_measurements(arch)
    ratios = [config.estimate(op, card) / time for op, own in times.items() for config, time in own.items()]
    low, high = np.quantile(ratios, [0.05, 0.95])
    assert 0.75 < low < high < 1.3


def test_the_fit_finds_a_constant_that_was_changed(times, monkeypatch):
    pytest.importorskip("scipy")
    card, true = cost_models.measured_card("sm_90a"), COSTS["tiled_finish_clocks"]
    gemms = [op for op in times if op.family == "gemm"]
    exact = {op: {config: config.estimate(op, card) for config in times[op]} for op in gemms}
    monkeypatch.setitem(COSTS, "tiled_finish_clocks", 2 * true)
    cost_models.fit(exact, card, ["tiled_finish_clocks"])
    assert COSTS["tiled_finish_clocks"] == pytest.approx(true, rel=0.1)


def test_long_products_are_not_biased_against_ping_pong(times):
    """A range times few kernels at each size, so a bias of 2% would keep a whole style out."""
    card, biases = cost_models.measured_card("sm_90a"), []
    for op, own in times.items():
        near = [config for config in own if config.form == "tiled" and 25 < own[config] < 1.12 * min(own.values())]
        errors = {
            style: [c.estimate(op, card) / own[c] for c in near if c.get("pingpong") is style]
            for style in (True, False)
        }
        if all(errors.values()):
            biases.append(statistics.fmean(errors[True]) / statistics.fmean(errors[False]))
    assert len(biases) > 20
    assert statistics.median(biases) == pytest.approx(1, abs=0.012)
