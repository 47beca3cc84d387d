"""The search over a range, with stand-ins for nvcc and the GPU."""

import contextlib
import dataclasses
import json
import random
import signal
import threading
import types
import zlib
from collections import Counter
from concurrent.futures import Future

import pytest

import cutlass_gen as cg
from cutlass_gen import api
from cutlass_gen.cli.tables import print_results
from cutlass_gen.core.target import HOPPER, Gpu
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.profiler import records, search
from cutlass_gen.profiler.channel import CandidateError
from cutlass_gen.profiler.plan import plan_search
from cutlass_gen.profiler.pruning import pruned
from cutlass_gen.profiler.results import Trial
from cutlass_gen.toolchain.compiler import Library

GPU = Gpu(0, "Test card", 90, 0, 132, (13, 0))
OP = cg.Gemm(m="tokens=1..700", n=1024, k="depth=1..64", name="layer")


class Machine(contextlib.nullcontext):
    """An executor that is its own compiler and worker. Each binary has its own speed at each size."""

    gpu = GPU

    def __init__(self, patience=None):
        super().__init__(self)
        self.patience, self.prepared, self.killed = patience, [], threading.Event()

    def compiler(self, arch, jobs):
        return self

    def workers(self):
        return [lambda: self]

    def probes(self, units):
        future = Future()
        future.set_result(Library("library"))
        return [future] * len(units)

    def ask(self, request, seconds):
        if "prepare" in request:
            if len(self.prepared) == self.patience:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                self.killed.wait()
                raise CandidateError("killed")
            self.prepared.append((request["prepare"]["m"], request["prepare"]["k"]))
        speeds = (
            zlib.crc32(f"{each['binary']['scope']}{self.prepared[-1][0]}".encode()) for each in request.get("time", ())
        )
        return [[10 + speed % 50 / 10] * request["round"]["samples"] for speed in speeds] or None

    def kill(self):
        self.killed.set()

    close = kill


@pytest.fixture(autouse=True)
def no_nvcc(monkeypatch, empty_cache):
    monkeypatch.setattr(records, "find_nvcc", lambda: types.SimpleNamespace(version="13.0.0"))


def profile(op, machine=None, **options):
    return search.Search(**options).run([op], machine or Machine())[op.name]


def test_an_interrupted_range_goes_on_from_the_interval_that_it_was_in():
    op, first, second = dataclasses.replace(OP, k=64), Machine(patience=5), Machine()
    with pytest.raises(KeyboardInterrupt):
        profile(op, first)
    (kept,) = records.all_records()
    assert kept.result.interrupted and kept.legal and len(kept.result.shipped) == 5
    result = profile(op, second)
    assert result.complete and set(result.trials) > set(kept.result.trials)
    assert [(m,) for m, _ in first.prepared + second.prepared] == list(result.shipped)


def test_a_wider_search_goes_on_too_and_leaves_the_earlier_winner_meanwhile():
    op, first, second = dataclasses.replace(OP, m="1..32", k=64), Machine(patience=2), Machine()
    narrower = profile(op)
    with pytest.raises(KeyboardInterrupt):
        profile(op, first, effort="max")
    assert profile(op).trials == narrower.trials
    assert profile(op, second, effort="max").complete
    assert first.prepared + second.prepared == [(8, 64), (16, 64), (32, 64)]
    assert not list(records.folder().rglob("*.interrupted"))


def test_each_interval_ships_one_of_its_fastest_and_the_winners_travel(tmp_path, capsys):
    result = profile(OP)
    measured = {trial.sizes for trial in result.trials}
    assert result.complete and len(measured) > 20
    for sizes in measured:
        own = [trial for trial in result.trials if trial.sizes == sizes]
        shipped = next(config for upper, config in result.config if all(map(int.__le__, sizes, upper)))
        assert own[0].config == shipped
        assert own[0].microseconds <= 1.03 * min(trial.microseconds for trial in own)
    assert result.config[-1][1].packs  # For the odd depths.
    print_results([result])
    assert "layer: tokens, depth up to" in capsys.readouterr().out

    renamed = profile(dataclasses.replace(OP, m="rows=1..700"))
    assert renamed.cached and (renamed.config, renamed.trials) == (result.config, result.trials)
    (tmp_path / "export.json").write_text(records.export_text(records.all_records()))
    assert records.read_export(tmp_path / "export.json")[0].result.config == json.loads(json.dumps(result.config))
    assert cg.emit(OP, 90, gpu=GPU.model, require_tuned=True).code == cg.emit(OP, 90, config=result.config).code


def test_a_spent_budget_leaves_the_rest_of_the_range_to_the_cost_model():
    result = profile(OP, budget=0)
    assert not result.complete and len({trial.sizes for trial in result.trials}) == 1
    assert result.config[-1][0] == [700, 64]


def test_any_size_is_never_measured():
    op = dataclasses.replace(OP, m="?")
    assert (profile(op).config, profile(op).trials) == (cg.candidates(op, 90)[0], ())
    with pytest.raises(cg.Error, match="until each size has a range"):
        cg.emit(op, 90, require_tuned=True)


def test_a_range_keeps_a_dozen_kernels_unless_dropping_one_costs_over_two_percent():
    configs = list({config.compiled_fields: config for config in cg.candidates(OP.typical, 90)}.values())[:30]

    def shipped(second_best):
        """Interval i has its own fastest kernel, and one that it shares with nine others."""
        trials = {(i,): [Trial(configs[i], 100.0), Trial(configs[i - i % 10], second_best)] for i in range(30)}
        return [own[0].config for own in pruned(trials, []).values()]

    assert shipped(101.9) == [configs[i - i % 10] for i in range(30)]
    assert shipped(102.1) == configs


def test_a_card_that_slows_down_under_load_shows_no_loser_ahead_of_the_winner():
    class Throttling(Machine):
        def ask(self, request, seconds):
            times = super().ask(request, seconds)
            return times and [[t * (1 + request["round"]["sample_microseconds"] / 2e4) for t in own] for own in times]

    result = profile(dataclasses.replace(OP, m=700, k=64), Throttling())
    times = [trial.microseconds for trial in result.trials]
    assert len(times) > 24 and result.microseconds == times[0] == pytest.approx(min(times))


def test_no_kernel_stays_that_the_others_can_replace():
    configs, chance = (
        list({c.compiled_fields: c for c in cg.candidates(OP.typical, 90)}.values())[:40],
        random.Random(0),
    )
    for _ in range(50):
        options = {(i,): chance.sample(configs, chance.randint(1, 4)) for i in range(40)}
        trials = {upper: [Trial(c, 100 + rank / 2) for rank, c in enumerate(own)] for upper, own in options.items()}
        kept = {own[0].config for own in pruned(trials, []).values()}
        assert all(any(kept.intersection(own) == {config} for own in options.values()) for config in kept)


def test_intervals_share_their_candidates():
    op = cg.Gemm(m="1..3000", n=2560, k=1536)
    plans = plan_search(op, HOPPER, None, "default", None).values()
    uses = Counter(candidate.best_guess.compiled_fields for plan in plans for candidate in plan.candidates)
    assert uses.total() > 3 * len(uses)
    for plan in plans:
        assert all(c.rejection(plan.op, HOPPER) is None for own in plan.candidates for g in own.groups for c in g)
        assert plan.expected_microseconds <= 1.03 * min(ranked(plan.op, HOPPER).values())


@pytest.mark.parametrize(("rows", "backend"), [("1000..1024", None), ("1..16", "classic")])
def test_a_narrow_range_compares_as_many_kernels_as_a_wide_one(rows, backend):
    plans = plan_search(cg.Gemm(m=rows, n=2560, k=1536), HOPPER, backend, "default", None)
    assert {len(plan.candidates) for plan in plans.values()} == {7}


@pytest.mark.parametrize(("slowdown", "longest_sample"), [(1, 2000), (10, 6000)])
def test_long_kernels_get_samples_long_enough_to_show_their_power_draw(slowdown, longest_sample):
    lengths = []

    class Slow(Machine):
        def ask(self, request, seconds):
            lengths.append(request.get("round", {}).get("sample_microseconds", 0))
            times = super().ask(request, seconds)
            return times and [[slowdown * t for t in own] for own in times]

    profile(dataclasses.replace(OP, m="1..16", k=64), Slow())
    assert max(lengths) == longest_sample


def test_lone_operations_are_timed_apart_and_those_of_a_graph_chained(monkeypatch):
    ways = []

    class Noting(Machine):
        def ask(self, request, seconds):
            ways.extend([request["apart"]] if "time" in request else [])
            return super().ask(request, seconds)

    monkeypatch.setattr(api, "executor_for", lambda *where: Noting())
    g = cg.graph.Graph()
    g.output("y", g.input("x", (24, 64), "float16") @ g.input("w", (64, 256), "float16"))
    (chained,) = cg.profile(g).values()
    assert not chained.apart and set(ways) == {False}
    assert cg.profile(chained.op).cached and set(ways) == {False}
    ways.clear()
    assert cg.profile(dataclasses.replace(OP, m="1..16", k=64)).apart
    assert ways[0] and ways[-1] and ways.count(False) <= 2  # One tie break for each interval.
