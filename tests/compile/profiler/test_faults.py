"""Searches and builds that are interrupted, killed or starved. Only the GPU is pretended."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest

import cutlass_gen as cg
from tests.pretend.session import Session, can_unshare, descendants, running, wait_for
from tests.support import NO_GPU, run_cli

GEMM = ("gemm", "m=256", "n=256", "k=256")


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path)


def interrupt(process, number=signal.SIGINT):
    children, start = descendants(process.pid), time.monotonic()
    process.send_signal(number)
    wait_for(lambda: not running(children), seconds=2)
    _, errors = process.communicate(timeout=30)
    assert children and time.monotonic() - start < 10
    assert process.returncode == 1 and "Traceback" not in errors


def screened(session, name):
    return {launch for event in session.requests(kind="time", name=name, samples=2) for launch in event["launches"]}


@pytest.mark.parametrize(
    ("command", "number"), [("profile", signal.SIGINT), ("build", signal.SIGTERM), ("profile", signal.SIGHUP)]
)
def test_an_interrupted_search_keeps_its_times_and_the_next_goes_on(session, tmp_path, command, number):
    words = [command, session.workload("early", "stuck", "late"), *["-o", tmp_path / "out"] * (command == "build")]
    (tmp_path / "hold").touch()
    process = session.start(*words)
    wait_for(lambda: session.requests(kind="stuck"))
    interrupt(process, number)
    before = screened(session, "stuck")
    assert len(before) == 3 and not (tmp_path / "out").exists()
    assert session.run("cache", "list").stdout.count("cut short") == 1

    (tmp_path / "hold").unlink()
    session.forget_requests()
    assert session.run(*words).returncode == 0
    assert [event["name"] for event in session.requests(kind="prepare")] == ["stuck", "late"]
    assert screened(session, "stuck") and not screened(session, "stuck") & before
    assert all(result["complete"] and result["cached"] for result in session.profile(words[1]).values())


@pytest.mark.parametrize("names", [["one"], ["one", "two", "three"]])
def test_a_gpu_that_cannot_be_used_is_left_out(session, tmp_path, names):
    (tmp_path / "full0").touch()
    done = session.run("profile", session.workload(*names), "--devices=0,1", "--json")
    assert done.stderr.count("Leaving out a GPU") == 1 and list(json.loads(done.stdout)) == names
    (tmp_path / "full1").touch()
    done = session.run("profile", *GEMM[:-1], "k=264", "--devices=0,1")
    assert done.returncode == 1 and "Error: gemm: the inputs and the reference could not be set up" in done.stderr


def test_ctrl_c_stops_the_compilers_and_leaves_no_scratch_files(tmp_path):
    session = Session(tmp_path, cold=True)
    process = session.start("profile", *GEMM)
    wait_for(lambda: descendants(process.pid, "cicc"))
    interrupt(process)
    assert list((tmp_path / "scratch").iterdir()) == []


BUILD_FOR_CPU = """if True:
    import cutlass_gen as cg
    g = cg.graph.Graph()
    x = g.input("x", (64, 64))
    for index in range(200):
        g.output(f"y{index}", cg.graph.softmax(x * index))
    cg.build(g, "cpu")
"""


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize(
    ("script", "compiler"),
    [("import cutlass_gen as cg; cg.build(cg.Gemm(m=64, n=64, k=64), tune=False)", "cicc"), (BUILD_FOR_CPU, "cc1plus")],
    ids=["nvcc", "g++"],
)
def test_no_compiler_or_file_outlives_a_program_that_dies(tmp_path, script, compiler, number):
    process = subprocess.Popen([sys.executable, "-c", script], env=Session(tmp_path, cold=True).env)
    wait_for(lambda: descendants(process.pid, compiler))
    children = descendants(process.pid)
    process.send_signal(number)
    assert process.wait() == -number
    wait_for(lambda: not running(children), seconds=3)
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_driver_that_is_too_old_for_nvcc_is_named_before_any_compile(tmp_path):
    session = Session(tmp_path, cold=True)
    session.env["PRETEND_DRIVER"] = "11"
    done = session.run("profile", *GEMM)
    assert done.returncode == 1 and re.search(r"only CUDA 11\.0, and nvcc is for .* to 5\d\d or later", done.stderr)
    assert not (session.cache / "binaries").exists()


def test_after_a_kill_in_a_compile_the_next_run_goes_on(tmp_path):
    session = Session(tmp_path, cold=True)
    process = session.start("profile", *GEMM, "--effort=first")
    compilers = wait_for(lambda: descendants(process.pid, "cicc"))
    workers = descendants(process.pid, "python")
    process.kill()
    process.communicate()
    wait_for(lambda: not running(workers), seconds=2)
    assert workers and session.profile(*GEMM, "--effort=first")["gemm"]["complete"]
    wait_for(lambda: not running(compilers))


@pytest.mark.parametrize("folder", ["binaries", "winners"])
def test_a_kill_during_a_write_leaves_nothing_that_is_loaded(tmp_path, folder):
    session = Session(tmp_path, cold=folder == "binaries")
    die_while_writing = f"""if True:
        import os, pathlib
        def half(draft, target, whole=pathlib.Path.replace):
            if {folder!r} in draft.parts:
                os.truncate(draft, draft.stat().st_size // 2)
                os.kill(os.getpid(), 9)
            return whole(draft, target)
        pathlib.Path.replace = half
    """
    usual = session.env
    session.env = session.env_with_module("sitecustomize", die_while_writing)
    assert session.run("profile", *GEMM, "--effort=first").returncode == -signal.SIGKILL
    assert list((session.cache / folder).rglob(".*.draft"))
    session.env = usual
    assert not session.profile(*GEMM, "--effort=first")["gemm"]["cached"]


def mounted(folder, options):
    """A command prefix under which the folder is a file system of its own."""
    if not can_unshare("--map-root-user", "--mount"):
        pytest.skip("needs unshare, and leave to mount")
    script = 'mount -t tmpfs -o "$1" none "$2" && shift 2 && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", options, str(folder)]


@pytest.mark.parametrize(("options", "cause"), [("ro", "Read-only"), ("size=4k", "No space")])
def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, options, cause):
    session = Session(tmp_path, cold=True)
    session.launcher = mounted(session.cache, options)
    done = session.run("profile", *GEMM, "--effort=first", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["gemm"]["complete"]
    assert cause in done.stderr and "without caching" in done.stderr


def test_one_operation_that_fails_loses_no_other(session):
    done = session.run("profile", session.workload("early", "broken", "late"))
    assert done.returncode == 1 and "Error: broken: every candidate failed" in done.stderr
    assert "early" in done.stdout and "late" in done.stdout
    assert "2 winner(s)" in session.run("cache", "list").stdout


def test_each_named_gpu_gets_one_worker_and_a_share(session):
    alone = session.profile(workload := session.workload("one", "two", "three"))
    assert {event["device"] for event in session.requests()} == {0}
    for words, sharing in ((workload,), False), (("gemm", "name=four", "m=280", *GEMM[2:]), True):
        session.forget_requests()
        for record in session.cache.glob("winners/*/*/*.json"):
            record.unlink()
        results = session.profile(*words, "--devices", "0,1")
        timed = session.requests(kind="time")
        assert len({(event["device"], event["pid"]) for event in timed}) == len({e["device"] for e in timed}) == 2
        for name, result in results.items():
            assert len({event["device"] for event in timed if event["name"] == name}) == 1 + sharing
            assert len({event["device"] for event in timed if event["name"] == name and event["samples"] > 2}) == 1
            assert sharing or result["config"] == alone[name]["config"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--devices", "0,0"), "devices: a GPU is named twice"),
        (("--devices", "2"), "devices: there is no GPU 2"),
        (("--devices", "all"), "devices: expected GPU numbers"),
        (("--devices", "0", "--ray", "auto"), "devices: .* cannot be used with ray"),
        (("--ray", "local"), "ray: expected a cluster's address"),
    ],
)
def test_bad_places_to_tune_are_refused(session, words, message):
    done = session.run("profile", *GEMM, *words)
    assert done.returncode == 2 and re.match(f"Error: {message}", done.stderr)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failed_build_leaves_the_previous_output_whole(tmp_path):
    out, words = tmp_path / "out", ("build", "gemm", "name=layer", "n=64", "k=64", "--no-tune", "-o", tmp_path / "out")
    assert run_cli(*words, "m=64", env=NO_GPU).returncode == 0
    (out / "notes.cu").write_text("// Mine.\n")
    before = contents(out)
    refusing = run_cli(*words, "m=72", env=NO_GPU | {"NVCC_APPEND_FLAGS": "--no-such-flag"})
    assert (refusing.returncode, contents(out)) == (1, before)
    # The sources fit under this limit, and the cached library does not.
    assert run_cli(*words[:-1], tmp_path / "other", "m=72", env=NO_GPU).returncode == 0
    full = run_cli(*words, "m=72", env=NO_GPU, launcher=("prlimit", "--fsize=200000"))
    assert (full.returncode, contents(out)) == (1, before) and "File too large" in full.stderr
    assert cg.load(out)["layer"].op.m == 64

    (out / "layer.h").write_text("/* Mine too. */\n")
    before = contents(out)
    assert (run_cli(*words, "m=72", env=NO_GPU).returncode, contents(out)) == (2, before)


def test_eight_processes_share_one_empty_cache(tmp_path):
    """nvcc is a script here, since eight real searches would take minutes."""
    session, toolkit = Session(tmp_path, cold=True), tmp_path / "toolkit/bin"
    toolkit.mkdir(parents=True)
    (toolkit / "nvcc").write_text(
        '#!/bin/sh\ncase "$1" in --version) echo V13.0.1;; --dryrun) ;; *) cat ./*.* >output;; esac\n'
    )
    (toolkit / "nvcc").chmod(0o755)
    session.env["CUDA_HOME"] = str(toolkit.parent)
    processes = [session.start("profile", "gemm", f"m={256 + 8 * (index // 2)}", *GEMM[2:]) for index in range(8)]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0] * 8
    assert "4 winner(s)" in session.run("cache", "list").stdout


def test_a_missing_driver_and_a_missing_gpu_have_their_own_remedies(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("Not a library.")
    no_driver = run_cli("profile", *GEMM, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert no_driver.returncode == 1 and re.search("no NVIDIA driver.*install it", no_driver.stderr)
    # A driver that starts, and finds no device.
    (tmp_path / "driver.c").write_text("""
        #include <string.h>
        int cuInit(unsigned flags) { return 100; }
        int cuGetProcAddress_v2(const char* name, void** function) {
          *function = strcmp(name, "cuInit") ? 0 : cuInit;
          return 0;
        }
    """)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname=libcuda.so.1", "driver.c", "-o", "libcuda.so.1"],
        cwd=tmp_path,
        check=True,
    )
    no_gpu = run_cli("profile", *GEMM, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert no_gpu.returncode == 1 and re.search("no GPU is visible.*nvidia-smi", no_gpu.stderr)
