"""Finding the tools, and the cache of binaries."""

import ctypes
import os
import re
import shutil
import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest

import cutlass_gen as cg
from cutlass_gen.core.errors import CompileError, CompilerKilledError
from cutlass_gen.core.target import HOPPER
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


def answer():
    """What the compiled source returns, and the cache's files."""
    discovery._identify.cache_clear()  # As a new process would.
    with Compiler(discovery.find_toolchain(), HOPPER) as compiler:
        path = compiler.probes([Unit(ANSWER)])[0].result().path
        ctypes.CDLL(discovery.find_nvcc().shared_runtime, ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL(str(path))
    return library.answer(), {path.stat().st_ino for path in binaries.folder().iterdir()}


def test_a_moved_tree_is_a_hit_and_a_changed_header_or_flag_a_rebuild(headers, tmp_path, monkeypatch):
    first = answer()
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setenv("CUTLASS_GEN_CUTLASS", str(tmp_path / "moved"))
        assert answer() == first
        patch.setenv("NVCC_APPEND_FLAGS", "-DANSWER=2")
        assert answer()[0] == 2
    headers.write_text("#define ANSWER 3\n")
    assert (first[0], answer()[0]) == (1, 3)


def test_a_truncated_binary_is_compiled_again(headers):
    answer()
    (entry,) = binaries.folder().iterdir()
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    assert (answer()[0], entry.stat().st_size) == (1, size)


def test_clearing_the_cache_takes_nothing_from_a_search(headers):
    answer()
    with Compiler(discovery.find_toolchain(), HOPPER) as compiler:
        library = compiler.probes([Unit(ANSWER)])[0].result()
        binaries.clear()
        assert binaries.usage() == (0, 0) and ctypes.CDLL(str(library.path)).answer() == 1


def test_a_glibc_that_declares_rsqrt(headers, tmp_path, monkeypatch):
    """These lines stand for those of glibc 2.42, which contradict CUDA's before 13.2."""
    (tmp_path / "glibc/bits").mkdir(parents=True)
    (tmp_path / "glibc/bits/libc-header-start.h").write_text(
        "#include_next <bits/libc-header-start.h>\n"
        "#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23\n#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 1\n"
    )
    (tmp_path / "glibc/bits/mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n#if __GLIBC_USE_IEC_60559_FUNCS_EXT_C23\n"
        "extern double rsqrt(double) noexcept(true);\n#endif\n"
    )
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-isystem {tmp_path / 'glibc'}")
    assert answer()[0] == 1


SLOW_KERNELS = """
namespace cutlass_gen::mine { namespace {
__global__ __launch_bounds__(1024, 2) void spills(float* data, int rounds) {
  float kept[64];
  for (int i = 0; i < 64; ++i) kept[i] = data[i * 1024 + threadIdx.x];
  while (rounds--) for (int i = 0; i < 64; ++i) kept[i] *= kept[63 - i];
  for (int i = 0; i < 64; ++i) data[i * 1024 + threadIdx.x] = kept[i];
}
__device__ __noinline__ float changed(float x) { return x + 1; }
__global__ void serialised(float* data, unsigned long long tile) {
  float a = data[0], b = data[1], c = data[2], d = data[3];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i, a = changed(a)) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  data[0] = a + b + c + d;
}
}
void launch() { spills<<<1, 1>>>(nullptr, 1), serialised<<<1, 1>>>(nullptr, 0); }
}
"""


def test_ptxass_warnings_name_their_kernel_also_from_the_cache(headers):
    for _ in range(2):
        with Compiler(discovery.find_toolchain(), HOPPER) as compiler:
            serialised, spills = sorted(compiler.library("libslow.so", [Unit(SLOW_KERNELS)]).warnings)
        assert re.fullmatch(r"mine::spills: Registers are spilled.* bytes spill loads", spills)
        assert re.match(r"mine::serialised: wgmma.mma_async instructions are serialized", serialised)


def test_one_bad_source_does_not_fail_those_compiled_with_it(headers):
    with Compiler(discovery.find_toolchain(), HOPPER, jobs=1) as compiler:
        good, bad = compiler.probes([Unit(ANSWER, together=2), Unit("int broken = ;", together=2)])
        assert good.result().path.is_file()
        with pytest.raises(CompileError, match="expected an expression"):
            bad.result()


def test_a_step_that_leaving_cancels_fails_its_probe_with_one_of_our_errors(headers):
    """A search keeps what it has measured only after such an error."""
    started = threading.Event()

    class CutOff(Compiler):
        def run(self, *arguments):
            started.set()
            while not self._processes.stopped:
                time.sleep(0.01)
            raise CancelledError

    with CutOff(discovery.find_toolchain(), HOPPER, jobs=1) as compiler:
        (probe,) = compiler.probes([Unit(ANSWER)])
        assert started.wait(10)
    assert isinstance(probe.exception(0), CompilerKilledError)


@pytest.mark.parametrize(("end", "cause"), [("kill -9 $$", "memory"), ("echo No space left; exit 1", "No space")])
def test_a_starved_compiler_is_reported_as_such_and_not_remembered(headers, tmp_path, monkeypatch, end, cause):
    script = f'case "$1" in --version) echo V13.0.1;; --dryrun) ;; *) {end};; esac'
    monkeypatch.setenv("CUDA_HOME", fake_toolkit(tmp_path / "toolkit", script))
    with pytest.raises(CompilerKilledError, match=cause):
        answer()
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
    done = run_cli("doctor", env=NO_GPU | {"NVCC_APPEND_FLAGS": "--no-such-flag"})
    assert done.returncode == 1 and re.search("compiling +failed .*no-such-flag", done.stdout)
