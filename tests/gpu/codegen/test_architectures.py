"""Libraries for earlier architectures, and for several, as they ship."""

import ctypes
import subprocess

import pytest

import cutlass_gen as cg
from cutlass_gen.profiler import shortlist
from cutlass_gen.toolchain.discovery import find_nvcc
from tests import graph_cases
from tests.gpu.harness import Library, assert_close, random_arguments
from tests.support import TYPICAL, run_cli

RANGED = cg.Gemm(m="rows=0..3000", n=264, k="depth=1..2100", epilogue="bias_relu", name="ranged")


@pytest.mark.parametrize("arch", ["sm_80", "sm_86,sm_120", "sm_100a,sm_103a"])
def test_a_later_gpu_runs_it_through_ptx(arch, tmp_path):
    library = Library(cg.build(TYPICAL, arch, "direct", tune=False), tmp_path)
    for name in library.module:
        library.call(name).assert_right()


@pytest.mark.parametrize("arch", ["sm_89", "sm_80,sm_90a"])
def test_ranges(arch):
    kernel = cg.build(RANGED, arch, tune=False)
    for sizes in ((0, 8), (1, 2100), (7, 1), (16, 2048), (130, 1001), (777, 264), (3000, 2096)):
        arguments = random_arguments(op := RANGED.at(sizes))
        assert_close(op, kernel(**arguments), arguments)


@pytest.mark.parametrize("from_source", [False, True])
def test_hopper_gets_its_own_kernel_out_of_several(from_source, tmp_path):
    torch = pytest.importorskip("torch")
    op, archs = TYPICAL[0], "sm_80,sm_90a,sm_120"
    library = Library(cg.build([op], archs, tune=False), tmp_path)
    if from_source:
        source, nvcc = cg.emit(op, archs), find_nvcc()
        folders = [*(f"-I{own}" for own in source.include_dirs), *(f"-L{own}" for own in nvcc.library_folders)]
        command = [nvcc.path, *source.flags, *folders, "-shared", "-Xcompiler=-fPIC", f"{op.name}.cu", "-o", "own.so"]
        subprocess.run(command, cwd=tmp_path, check=True)
        library.handle = ctypes.CDLL(str(tmp_path / "own.so"))
    call = library.call(op.name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call.assert_right()
    names = " ".join(event.name for event in profile.events())
    assert "TiledGemm" in names and "MmaGemm" not in names


class TestGraphs(graph_cases.Offload):
    arch = "sm_80"


def test_an_earlier_architecture_is_tuned_here_for_this_model(gpu, empty_cache, monkeypatch):
    monkeypatch.setattr(shortlist, "_MOST_BINARIES", 4)
    op = TYPICAL[1]
    result = cg.profile(op, arch="sm_80")
    assert result.gpu == gpu.model and not result.dropped
    assert {trial.config.form for trial in result.trials} == {"mma", "classic"}
    kernel, arguments = cg.build(op, "sm_80", require_tuned=True), random_arguments(op)
    assert kernel.config == result.config
    assert_close(op, kernel(**arguments), arguments)
    assert not cg.build(op, tune=False).tuned


def test_selftest():
    done = run_cli("selftest", "--arch", "sm_86", "--backend", "direct", "--effort", "first")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "kernels for sm_86" in done.stdout and "attention_decoding" in done.stdout
    assert done.stdout.endswith("candidates agree with float64.\n")
