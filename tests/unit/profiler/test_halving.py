"""The rounds of a search and its supervisor, over real worker processes that follow a script."""

from concurrent.futures import Future
from functools import partial

import psutil
import pytest

import cutlass_gen as cg
from cutlass_gen.core.errors import CompileError, CompilerKilledError
from cutlass_gen.core.target import HOPPER
from cutlass_gen.profiler import supervisor
from cutlass_gen.profiler.bench import Binary
from cutlass_gen.profiler.channel import WorkerProcess
from cutlass_gen.profiler.halving import Compiling, SuccessiveHalving
from cutlass_gen.profiler.shortlist import Candidate
from cutlass_gen.toolchain.compiler import Library

OP = cg.Gemm(m=256, n=256, k=256)
CONFIGS = list({config.compiled_fields: config for config in cg.candidates(OP, HOPPER.name)}.values())


@pytest.fixture(autouse=True)
def scripted_worker(monkeypatch):
    monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 2.0)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def hold(*scripts, effort="default", deadline=None, apart=True, variants=False):
    compiles = []
    for config, script in zip(CONFIGS, scripts, strict=False):
        library = Future()
        library.set_exception(script) if isinstance(script, Exception) else library.set_result(Library(script))
        candidate = Candidate.of(OP, HOPPER, [config]) if variants else Candidate(((config,),))
        compiles.append(Compiling(candidate, "scope", library))
    with supervisor.Supervisor(partial(WorkerProcess, "tests.unit.profiler.scripted_worker", 0, "")) as worker:
        worker.turn_to(OP, Binary("", ""), 1.0)
        halving = SuccessiveHalving(OP, HOPPER, effort, [worker], deadline, apart=apart)
        halving.screen(compiles, lambda activity, steps: None)
        return halving.decide("Test card")


def test_the_fastest_correct_candidate_wins_and_failures_keep_their_reasons():
    result = hold("wrong", "crash", 9, "hang", CompileError("nvcc failed"), 4, "late crash", 7)
    assert (result.config, result.microseconds, result.complete) == (CONFIGS[5], 4, True)
    assert [trial.microseconds for trial in result.trials] == [4, 7, 9, 50, None, None, None, None]
    reasons = [trial.error.partition(":")[0] for trial in result.trials[4:]]
    assert reasons == ["outputs are wrong", "crashed", "hung", "nvcc failed"]


def test_all_failing_is_an_error_with_the_reasons():
    with pytest.raises(cg.Error, match=r"every candidate failed:\s+2 x outputs are wrong\s+1 x crashed"):
        hold("wrong", "crash", "wrong")


def test_first_effort_stops_at_the_first_that_passes():
    assert hold("wrong", 9, 4, effort="first").config == CONFIGS[1]


def test_a_spent_budget_still_gives_a_checked_kernel():
    result = hold("wrong", 9, 4, deadline=0)
    assert (result.config, result.complete) == (CONFIGS[1], False)


def test_a_compile_killed_for_memory_leaves_the_search_open():
    assert not hold(CompilerKilledError("killed"), 9).complete


@pytest.mark.parametrize(
    ("scripts", "winner"),
    [
        (("10/9", "10.1/7", "10.5/5"), 1),  # The last is not close.
        (("10/9", "10.15/8.95"), 0),  # It gains less chained than it loses apart.
        (("10/9", *["10.01/9"] * 4, "10.1/7"), 5),  # It was no finalist.
        (("500/500", "501/450"), 0),  # Too long for a short round to judge.
        (("10/late crash", "10.1/9"), 1),
    ],
)
def test_the_chained_time_settles_near_ties_apart(scripts, winner):
    result = hold(*scripts)
    assert result.apart and result.config == CONFIGS[winner]
    assert result.microseconds == float(scripts[winner].partition("/")[0])


def test_a_kernel_that_is_fast_only_without_pdl_is_found():
    late = next(index for index, config in enumerate(CONFIGS) if index > 5 and config.label.endswith("prefetch 4"))
    result = hold(*[9] * late, "12 or 8", variants=True)
    assert result.config.compiled_fields == CONFIGS[late].compiled_fields
    assert (result.config.overlap, result.microseconds) == (False, 8)


def test_a_chained_search_ignores_the_times_apart():
    result = hold("10/9", "20/7", apart=False)
    assert (result.config, result.microseconds, result.apart) == (CONFIGS[1], 7, False)
