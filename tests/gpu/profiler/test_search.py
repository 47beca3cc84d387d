"""The search, with real compiles and a real worker."""

import dataclasses
import json
import re
import signal
import threading
import time

import psutil
import pytest

import cutlass_gen as cg
from cutlass_gen.codegen import probes
from cutlass_gen.profiler import channel, records, shortlist, supervisor
from cutlass_gen.profiler.executor import local_executor
from cutlass_gen.profiler.search import Search
from cutlass_gen.runtime import driver
from tests.gpu.harness import assert_close, random_arguments
from tests.support import NO_GPU, run_cli

OP = cg.Gemm(m=300, n=264, k=520, epilogue="bias_relu", name="layer")
LAUNCH = "  return Kernel::launch(arguments, shape, schedule, workspace, stream);"
ON_THE_DEVICE = {"fault": "*(volatile int*)0 = 1;", "spin": "for (int i = 0; i < 30000; ++i) __nanosleep(1000000);"}
SABOTAGE = {
    "outputs are wrong": "auto top = shape; top.m /= 2;" + LAUNCH.replace("shape", "top"),
    "outside its output": "cudaMemsetAsync(arguments.out - 1, 0, 2, stream);" + LAUNCH,
    "crashed": "__builtin_trap();",
    "ILLEGAL_ADDRESS": "fault",
    "hung": "spin",
    "nvcc failed": "this does not compile;",
}


@pytest.fixture(autouse=True)
def small_search(monkeypatch, tmp_path):
    monkeypatch.setattr(shortlist, "_MOST_BINARIES", 8)
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "winners")


def sabotage(monkeypatch, replacements):
    """The first binaries of the search get these bodies in place of their launch."""
    honest, assigned, waiting = probes.candidate_probe, {}, list(replacements)

    def probe(*arguments):
        original = honest(*arguments)
        if original.scope not in assigned:
            assigned[original.scope] = waiting.pop(0) if waiting else None
        if (body := assigned[original.scope]) is None:
            return original
        (cubin,) = original.unit.cubins
        code = original.unit.code.replace(LAUNCH, f"/* {body} */{LAUNCH}" if body in ON_THE_DEVICE else body)
        assert code != original.unit.code
        if body in ON_THE_DEVICE:
            cubin = dataclasses.replace(
                cubin, code=re.sub(r"\w+<kernel>::run\(problem\);", ON_THE_DEVICE[body], cubin.code)
            )
        return dataclasses.replace(original, unit=dataclasses.replace(original.unit, code=code, cubins=(cubin,)))

    monkeypatch.setattr(probes, "candidate_probe", probe)
    return assigned


def test_bad_candidates_are_dropped_and_the_rest_timed(monkeypatch):
    sabotage(monkeypatch, SABOTAGE.values())
    monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 4.0)
    before = set(psutil.Process().children(recursive=True))
    result = cg.profile(OP)
    dropped = [trial for trial in result.trials if trial.error]
    for reason in SABOTAGE:
        assert any(reason in trial.error for trial in dropped), (reason, dropped)
    assert result.config.compiled_fields not in {trial.config.compiled_fields for trial in dropped}
    assert cg.profile(OP).config == result.config
    assert set(psutil.Process().children(recursive=True)) <= before


def test_nothing_is_cached_when_every_candidate_fails(monkeypatch):
    monkeypatch.setattr(shortlist, "_MOST_BINARIES", 2)
    sabotage(monkeypatch, ["return 0;"] * 2)
    with pytest.raises(cg.Error, match=r"(?s)every candidate failed.*outputs are wrong"):
        cg.profile(OP)
    assert records.all_records() == []


def test_efforts_widen_and_the_winner_ships():
    first = cg.profile(OP, effort="first")
    assert [trial.config for trial in first.trials] == cg.candidates(OP)[:1]
    hurried = cg.profile(OP, budget=0)
    assert not hurried.complete
    default = cg.profile(OP)
    assert default.complete and default.apart and not default.cached and len(default.trials) > 8
    assert 1 < default.microseconds < 1e5
    renamed = cg.profile(dataclasses.replace(OP, name="other"), effort="first")
    assert renamed.cached and renamed.config == default.config

    kernel, arguments = cg.build(OP, require_tuned=True), random_arguments(OP)
    assert kernel.config == default.config
    assert_close(OP, kernel(**arguments), arguments)


def test_a_graph_is_tuned_chained_and_its_winner_serves_the_lone_operation():
    g = cg.graph.Graph()
    g.output("y", g.input("x", (300, 520), "float16") @ g.input("w", (520, 264), "float16"))
    (chained,) = cg.profile(g, effort="first").values()
    alone = cg.profile(chained.op, effort="first")
    assert not chained.apart and alone.cached and alone.config == chained.config


def test_two_workers_share_a_search(gpu):
    """On one card, where they spoil each other's times but nothing else."""
    result = Search().run([OP], local_executor([gpu, gpu]))[OP.name]
    assert result.complete and len(result.trials) > 8 and not result.dropped


def test_ctrl_c_stops_a_kernel_that_hangs(monkeypatch):
    monkeypatch.setattr(shortlist, "_MOST_BINARIES", 2)
    scopes = sabotage(monkeypatch, [None, SABOTAGE["hung"]])
    before, checks, honest = set(psutil.Process().children(recursive=True)), [], supervisor.Supervisor.check

    def check(worker, launch):
        if launch.binary.scope == list(scopes)[1]:
            threading.Timer(1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        checks.append(time.monotonic())
        return honest(worker, launch)

    monkeypatch.setattr(supervisor.Supervisor, "check", check)
    with pytest.raises(KeyboardInterrupt):
        cg.profile(OP, jobs=1)
    assert time.monotonic() < checks[-1] + 1 + 2
    assert set(psutil.Process().children(recursive=True)) <= before
    assert [record.result.interrupted for record in records.all_records()] == [True]


def test_results_that_are_not_numbers_fail_no_candidate():
    result = cg.profile(dataclasses.replace(OP, epilogue="max(log(acc), -20) + clamp(sqrt(acc), 0, 6)"), effort="first")
    assert [trial.error for trial in result.trials] == [None]


def test_max_effort_times_every_candidate():
    op = cg.Gemm(m=33, n=70, k=90, dtype="int8", transpose_b=False)
    result = cg.profile(op, effort="max")
    assert {trial.config for trial in result.trials if trial.microseconds} == set(cg.candidates(op))


def test_commands_carry_a_winner_to_a_machine_without_a_gpu(tmp_path, empty_cache):
    words = ("gemm", "m=64", "n=64", "k=64")
    done = run_cli("profile", *words, "--effort", "first", "--json")
    assert json.loads(done.stdout)["gemm"]["microseconds"] > 0, done.stderr
    assert "TFLOP/s" in run_cli("profile", *words, "--effort", "first").stdout
    assert "TFLOP/s" in run_cli("build", *words, "-o", tmp_path / "here").stdout
    assert run_cli("cache", "export", tmp_path / "winners.json").returncode == 0

    elsewhere = NO_GPU | {"CUTLASS_GEN_CACHE": str(tmp_path / "elsewhere")}
    assert "no GPU is visible" in run_cli("profile", *words, env=elsewhere).stderr
    assert run_cli("cache", "import", tmp_path / "winners.json", env=elsewhere).returncode == 0
    assert run_cli("generate", *words, "--require-tuned", "-o", tmp_path / "there", env=elsewhere).returncode == 0
    assert (tmp_path / "there/gemm.cu").read_text() == (tmp_path / "here/gemm.cu").read_text()


def test_a_gpu_that_this_process_holds_exclusively_is_tuned_from_within(monkeypatch, caplog):
    """The compute mode is pretended, since setting it takes root and affects every user."""
    assert not driver.is_held_exclusively(0)
    monkeypatch.setattr(driver, "is_held_exclusively", lambda ordinal: True)
    monkeypatch.setattr(channel, "WORKER_MODULE", "no_such_module")
    sabotage(monkeypatch, [SABOTAGE["outputs are wrong"]])
    result = cg.profile(OP)
    assert "exclusive-process" in caplog.text and len(result.dropped) == 1 and 1 < result.microseconds < 50


def test_doctor_runs_a_kernel():
    done = run_cli("doctor")
    assert done.returncode == 0 and "its results are right" in done.stdout, done.stdout
