"""Each architecture's kernels against its limits, and libraries for several."""

import ctypes
import json
import re
import subprocess

import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.toolchain.discovery import find_nvcc
from tests.graph_cases import graph_of
from tests.support import FIXTURES, SHARED_KILOBYTES, TYPICAL, WITHOUT_WGMMA, exported_symbols, nvcc_command

LARGE = cg.Gemm(m=4096, n=4096, k=4096, name="large")
WRONG_ARCHITECTURE = 5


def nvcc(source, folder, *options):
    """Returns what it printed."""
    (folder / "all.cu").write_text(source.code)
    done = subprocess.run([*nvcc_command(source), *options, "all.cu"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("arch", WITHOUT_WGMMA)
def test_kernels_fit_their_own_target(arch, tmp_path):
    source = cg.emit(TYPICAL, arch, "direct")
    report = nvcc(source, tmp_path, "-fatbin", "-Xptxas=-v")
    kernels = re.findall(r"entry function '\w+' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg", report, re.S)
    assert len(kernels) >= len(TYPICAL) and {target for target, *_ in kernels} == {arch}
    assert all(int(spilled) <= 16 and int(registers) <= 255 for _, spilled, registers in kernels), kernels
    assert "bytes smem" not in report and "out of range" not in report  # As blocks that do not fit together would be.
    shared = [int(size) for size in re.findall(r"kSharedBytes = (\d+)", source.code)]
    assert len(shared) >= 5 and max(shared) <= 1024 * SHARED_KILOBYTES[arch]


def test_one_source_compiles_for_several_and_each_pass_takes_its_own_kernels(tmp_path):
    nvcc(cg.emit(TYPICAL[1:3], "sm_80,sm_90a"), tmp_path, "-c", "--keep")
    ampere, hopper = (next(tmp_path.glob(f"*compute_{name}.ptx")).read_text() for name in ("80", "90a"))
    assert "mma.sync" in ampere and "wgmma" not in ampere
    assert "wgmma" in hopper


def test_a_graph_builds_for_several(tmp_path):
    graph = graph_of(lambda x, w: G.softmax(G.relu(x @ w.T)), x=((64, 64), "float16"), w=((64, 64), "float16"))
    cg.build(graph, [86, 90], tune=False, name="both").save(tmp_path)
    assert cg.load(tmp_path).arch == "sm_86,sm_90a"
    assert graph.name in exported_symbols(tmp_path / "libboth.so")


def test_a_stored_manifest_for_several_opens_whole(tmp_path):
    stored = json.loads((FIXTURES / "built_several_1/manifest.json").read_text())
    cg.build(LARGE, "sm_86,sm_120", tune=False).save(tmp_path)
    digest = json.loads((tmp_path / "manifest.json").read_text())["library_digest"]
    (tmp_path / "manifest.json").write_text(json.dumps(stored | {"library_digest": digest}))
    module = cg.load(tmp_path)
    assert (module.arch, module["large"].op, module["large"].config) == (
        "sm_86,sm_120",
        LARGE,
        stored["kernels"][0]["config"],
    )


# The generated function runs as it is, but the runtime describes any card, and each launch returns its line's number.
PRETENDING = """
static int ordinal, capability, shared_bytes;
extern "C" {
void pretend(int own, int kilobytes) { ++ordinal, capability = own, shared_bytes = 1024 * kilobytes; }
cudaError_t cudaGetDevice(int* device) { return *device = ordinal, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return ""; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = shared_bytes;
  else *value = which == cudaDevAttrComputeCapabilityMajor ? capability / 10 : capability % 10;
  return cudaSuccess;
}
}
"""
CARDS = {int(name.strip("sm_a")): kilobytes for name, kilobytes in SHARED_KILOBYTES.items()} | {130: 99}


@pytest.mark.parametrize(
    ("archs", "expected"),
    [
        ("sm_80", {80: "sm_80", 86: "sm_80", 87: "sm_80", 120: "sm_80", 130: "sm_80", 75: None}),
        ("sm_80,sm_89,sm_90a", {86: "sm_80", 89: "sm_89", 90: "sm_90a", 100: "sm_89", 130: "sm_89", 75: None}),
        ("sm_90a,sm_100a", {90: "sm_90a", 100: "sm_100a", 103: "sm_89", 130: "sm_89", 80: None}),
    ],
)
def test_each_card_gets_the_latest_kernel_that_it_can_run(archs, expected, tmp_path):
    widest = max(cg.candidates(LARGE, 80, "direct"), key=lambda c: c.stages * c.step_bytes * (c.tile_m + c.tile_n))
    source = cg.emit(LARGE, archs, "direct", widest if archs == "sm_80" else None)
    code = re.sub(r"return _cg::\w+<_own::kernel\d+>::launch\(.*", "return -__LINE__;", source.code)
    (tmp_path / "all.cpp").write_text(code + PRETENDING)
    flags = ["-std=c++17", "-shared", "-fPIC", "-DCUTLASS_GEN_CUBINS", f"-I{find_nvcc().root}/include"]
    subprocess.run(["g++", *flags, "all.cpp", "-o", "all.so"], cwd=tmp_path, check=True)
    library, lines = ctypes.CDLL(str(tmp_path / "all.so")), source.code.split("\n")
    for capability, arch in expected.items():
        library.pretend(capability, CARDS[capability])
        status = library.large(*(ctypes.c_size_t(2**30 * own) for own in (1, 2, 3, 4, 1, 0)))
        if arch is None:
            assert status == WRONG_ARCHITECTURE
            continue
        assert lines[-status - 2].endswith(f"// {arch}")
        kernel = re.search(r"_own::(\w+)>", lines[-status - 1])[1]
        needed = re.search(rf"struct {kernel}\b.*?kSharedBytes = (\d+)", source.code, re.S)[1]
        assert int(needed) <= 1024 * CARDS[capability]
