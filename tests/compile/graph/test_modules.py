"""A built graph as a folder, a C function and a Python callable."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.runtime.manifest import Manifest
from tests.graph_cases import ROWS, assert_close, graph_of, normal
from tests.graphs import RandomGraph, softmax
from tests.support import FIXTURES, exported_symbols

PROGRAM = """
#include <stdlib.h>
#include "doubled.h"

int add_rows(const void* x, void* y, int64_t rows, void* workspace, size_t workspace_bytes) {
  for (int i = 0; i < rows; ++i) ((float*)y)[i] = ((const float*)x)[i] + rows;
  return workspace_bytes < 1000;
}

int main(void) {
  const float x[3] = {1, 2, 3};
  float y[3];
  void* workspace = aligned_alloc(256, doubled_workspace_size());
  return doubled(x, y, 3, workspace, doubled_workspace_size()) || y[0] != 8 || y[2] != 12;
}
"""


def block():
    return graph_of(lambda x, w: G.softmax(x @ w, -1), "block", x=((ROWS, 16), "float16"), w=((16, 24), "float16"))


@pytest.fixture(scope="module")
def model():
    return cg.build(block(), "cpu")


@pytest.fixture
def arrays():
    return {"x": normal(5, 16, dtype="float16") / 4, "w": normal(16, 24, dtype="float16")}


def test_a_saved_model_opens_and_takes_out_and_workspace(model, arrays, tmp_path):
    model.save(tmp_path)
    loaded, out = cg.load(tmp_path)["block"], np.empty((24, 5), np.float16).T
    assert (loaded.steps, loaded.workspace_size) == (model.steps, model.workspace_size)
    memory = np.full(loaded.workspace_size + 256, 0xFF, np.uint8)
    assert loaded(**arrays, out={"out": out}, workspace=memory[-memory.ctypes.data % 256 :])["out"] is out
    assert_close(out, softmax(arrays["x"].astype(float) @ arrays["w"], -1))


def test_the_first_format_of_a_built_graph_opens():
    (export,) = Manifest.from_json((FIXTURES / "built_graph_1/manifest.json").read_bytes()).exports
    graph = export.signature
    n = cg.Dim("n", 1, 99)
    assert [(t.name, t.dtype.name, t.shape) for t in graph.tensors] == [
        ("x", "float32", (n, 8)),
        ("y", "bool", (8 * n - 8,)),
    ]
    assert (graph.updated, graph.dims, export.steps[0].kind) == (("x",), (n,), "fused")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": None}, "w: required"),
        ({"xx": 1}, "Did you mean 'x'"),
        ({"x": normal(5, 16)}, "x: expected float16"),
        ({"x": normal(5, 17, dtype="float16")}, "x: expected shape"),
        ({"x": normal(16, dtype="float16")}, "x: expected 2 axes"),
        ({"x": normal(301, 16, dtype="float16")}, "x: rows: must be from 0 to 300"),
        ({"w": [1.0]}, "w: expected a NumPy array"),
        ({"rows": 4}, "x: expected shape"),
        ({"rows": [5]}, "rows: expected a whole number"),
        ({"out": normal(5, 24)}, "out: expected a dict"),
        ({"out": {"z": normal(5, 24)}}, "out: 'z' is not one of out"),
        ({"workspace": np.empty(8, np.uint8)}, "workspace: has 8 bytes"),
        ({"stream": 0}, "stream: a model for the CPU has none"),
    ],
)
def test_bad_calls_name_their_cause(model, arrays, change, message):
    with pytest.raises(ValueError, match=message):
        model(**arrays | change)


def test_the_c_function_refuses_before_it_writes(model, arrays, tmp_path):
    model.save(tmp_path)
    function = ctypes.CDLL(str(tmp_path / "libblock.so")).block
    function.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t]
    y, memory = np.zeros((5, 24), np.float16), np.empty(model.workspace_size + 256, np.uint8)
    good = {name: array.ctypes.data for name, array in (arrays | {"y": y}).items()}
    good |= {"rows": 5, "workspace": memory.ctypes.data + -memory.ctypes.data % 256, "bytes": model.workspace_size}
    changes = ({"x": None}, {"w": good["w"] + 1}, {"y": good["x"]}, {"bytes": good["bytes"] - 1}, {"rows": 301})
    assert [function(*(good | change).values()) for change in changes] == [1, 2, 3, 4, 7]
    assert not y.any() and function(*good.values()) == 0 and y.any()


@pytest.mark.parametrize("from_source", ["OFF", "ON"])
def test_a_c_program_defines_a_function_that_the_graph_calls(tmp_path, from_source):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")

    def function(x):
        return G.call("add_rows", [x], [((ROWS,), "float32")], sizes=[ROWS], workspace=1000)[0] * 2

    cg.build(graph_of(function, "doubled", x=((ROWS,), "float32")), "cpu").save(tmp_path / "module")
    (tmp_path / "main.c").write_text(PROGRAM)
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(main C)", "add_subdirectory(module)"]
    lines += ["add_executable(main main.c)", "target_link_libraries(main PRIVATE doubled)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    for command in (["cmake", "-B", "build", f"-Ddoubled_FROM_SOURCE={from_source}"], ["cmake", "--build", "build"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "build/main"]).returncode == 0


def test_a_gpu_library_exports_only_the_graph(tmp_path):
    cg.build(block(), "sm_90a", tune=False).save(tmp_path)
    names = {"block", "block_workspace_size", "block_module_workspace_size", "block_status_string"}
    assert exported_symbols(tmp_path / "libblock.so") == names
    assert [step.kind for step in cg.load(tmp_path)["block"].steps] == ["gemm", "fused"]


@pytest.mark.parametrize(("seed", "arch"), [(0, "sm_75"), (1, "sm_90a"), (2, "sm_100a")])
def test_random_graphs_compile_for_gpus(seed, arch):
    model = cg.build(RandomGraph(seed, "bfloat16", steps=40, products=False).graph, arch)
    assert {step.kind for step in model.steps} == {"fused"}


def test_errors_about_many_inputs_stay_short():
    g = G.Graph("many")
    inputs = [g.input(f"layer{index}_weight", (2,)) for index in range(300)]
    g.output("y", inputs[0] + 1)
    model = cg.build(g, "cpu")
    for arguments, message in (
        ({}, "layer0_weight, .* and 295 more: required"),
        ({"layer7_wieght": 1}, "'layer7_weight'"),
    ):
        with pytest.raises(ValueError, match=message) as raised:
            model(**arguments)
        assert len(str(raised.value)) < 500
