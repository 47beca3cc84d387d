"""Finding the tools, and the cache of binaries."""

import ctypes
import os
import shutil
import sys

import pytest

import cutlass_gen as cg
from cutlass_gen.errors import CompileError, CompilerKilledError
from cutlass_gen.target import HOPPER
from cutlass_gen.toolchain import binaries, discovery
from cutlass_gen.toolchain.compiler import Compiler, Unit
from tests.support import NO_GPU, run_cli, run_python

ANSWER = '#include <cutlass/cutlass.h>\nextern "C" [[gnu::visibility("default")]] int answer() { return ANSWER; }\n'


def fake_toolkit(folder, script):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin/nvcc").chmod(0o755)
    return str(folder)


@pytest.fixture
def headers(tmp_path, monkeypatch, empty_cache):
    """A stand-in for CUTLASS that is quick to compile and may be edited."""
    header = tmp_path / "first/include/cutlass/cutlass.h"
    header.parent.mkdir(parents=True)
    header.write_text("#ifndef ANSWER\n#define ANSWER 1\n#endif\n")
    monkeypatch.setenv("CUTLASS_GEN_CUTLASS", str(tmp_path / "first"))
    return header


def probe(code=ANSWER):
    discovery._identify.cache_clear()  # As a new process would.
    with Compiler(discovery.find_toolchain(), HOPPER) as compiler:
        return compiler.probes([Unit(code)])[0].result()


def test_a_moved_tree_is_a_hit_and_a_changed_header_or_flag_a_rebuild(headers, tmp_path, monkeypatch):
    first = probe()
    written = first.stat().st_mtime_ns
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setenv("CUTLASS_GEN_CUTLASS", str(tmp_path / "moved"))
        assert probe().stat().st_mtime_ns == written
        patch.setenv("NVCC_APPEND_FLAGS", "-DANSWER=2")
        other_flags = probe()
    headers.write_text("#define ANSWER 3\n")
    ctypes.CDLL(discovery.find_nvcc().shared_runtime, ctypes.RTLD_GLOBAL)
    assert [ctypes.CDLL(str(library)).answer() for library in (first, other_flags, probe())] == [1, 2, 3]


def test_a_truncated_binary_is_compiled_again(headers):
    library = probe()
    size = library.stat().st_size
    os.truncate(library, size // 2)
    assert probe().stat().st_size == size


def test_one_bad_source_does_not_fail_those_compiled_with_it(headers):
    with Compiler(discovery.find_toolchain(), HOPPER, jobs=1) as compiler:
        good, bad = compiler.probes([Unit(ANSWER, together=2), Unit("int broken = ;", together=2)])
        assert good.result().is_file()
        with pytest.raises(CompileError, match="expected an expression"):
            bad.result()


@pytest.mark.parametrize(("end", "cause"), [("kill -9 $$", "memory"), ("echo No space left; exit 1", "No space")])
def test_a_starved_compiler_is_reported_as_such_and_not_remembered(headers, tmp_path, monkeypatch, end, cause):
    script = f'case "$1" in --version) echo V13.0.1;; --dryrun) ;; *) {end};; esac'
    monkeypatch.setenv("CUDA_HOME", fake_toolkit(tmp_path / "toolkit", script))
    with pytest.raises(CompilerKilledError, match=cause):
        probe()
    assert binaries.usage() == (0, 0)


def test_a_cached_build_in_a_new_process_compiles_nothing():
    script = """if True:
        import sys, cutlass_gen as cg
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and "-o" in details[1] and print("nvcc"))
        cg.build(cg.Gemm(m=64, n=64, k=64, name="twice"), tune=False)
    """
    first, second = run_python("-c", script), run_python("-c", script)
    assert "nvcc" in first.stdout
    assert (second.returncode, second.stdout) == (0, "")


def test_each_missing_tool_has_its_own_remedy(tmp_path, monkeypatch):
    def fails_with(message):
        with pytest.raises(cg.Error, match=message):
            discovery.find_toolchain()

    monkeypatch.setenv("CUTLASS_GEN_CUTLASS", str(tmp_path))
    fails_with("CUTLASS's headers were not found: CUTLASS_GEN_CUTLASS")
    monkeypatch.setenv("NVCC_CCBIN", "no-such-compiler")
    fails_with("host compiler.*install g")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setenv("CUDA_HOME", fake_toolkit(tmp_path / "old", "echo V11.8.89"))
    fails_with(r"nvcc 11\.8\.89 .* too old; 12\.8 or later")
    monkeypatch.delenv("CUDA_HOME")
    fails_with("nvcc was not found: set CUDA_HOME")


def test_doctor_fails_only_if_nothing_can_be_built(tmp_path):
    done = run_cli("doctor", env=NO_GPU)
    assert done.returncode == 0 and done.stdout.endswith("profiling needs a GPU.\n")
    done = run_cli("doctor", env=NO_GPU | {"CUTLASS_GEN_CUTLASS": str(tmp_path)})
    assert done.returncode == 1 and "headers were not found" in done.stdout
