"""Kernels beside other libraries' kernels, and on part of a GPU."""

import contextlib
import ctypes
import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.core.target import HOPPER
from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.discovery import find_nvcc
from tests.gpu.harness import Library, assert_close, random_arguments
from tests.support import build_each, on_collective, on_every_kernel, run_python

DECODE = cg.Attention(batch=1, seq_q=1, seq_kv=3000, heads=2, head_dim=64, name="decode")
DEEP = cg.Gemm(m=384, n=256, k=16384, epilogue="bias_gelu", name="deep")
CONFIGS = on_every_kernel([DECODE, DEEP, cg.Gemm(m=64, n=64, k=64, name="small")]) | on_collective([DEEP])
# The same binary, with its blocks sharing tiles as stream-K.
CONFIGS[dataclasses.replace(DEEP, name="streamed")] = dataclasses.replace(*on_collective([DEEP]).values(), splits=1)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(build_each(CONFIGS, "sharing"), tmp_path_factory.mktemp("sharing"))


@pytest.fixture(scope="module")
def neighbours(tmp_path_factory):
    path, nvcc = tmp_path_factory.mktemp("neighbours") / "neighbours.so", find_nvcc()
    flags = (*HOPPER.gencodes, "-shared", "-Xcompiler=-fPIC", *(f"-L{folder}" for folder in nvcc.library_folders))
    subprocess.run([nvcc.path, *flags, Path(__file__).with_name("neighbours.cu"), "-o", path], check=True)
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
        ("enqueue", ctypes.CDLL(path))
    )


def sees_the_producers_write(neighbours, between):
    stream, flag = driver.new_stream(), driver.DeviceBuffer(8)
    for _ in range(2):  # The first launches load their kernels, which synchronises.
        flag.fill(0, stream)
        assert neighbours(0, flag.pointer, stream) == between(stream) == neighbours(1, flag.pointer, stream) == 0
        seen = flag.download(stream).view(np.int32)[1]
    return seen == 1


def test_no_kernel_lets_the_next_start_before_the_previous_has_ended(library, neighbours, tmp_path):
    assert not sees_the_producers_write(neighbours, lambda stream: 0)
    for name in library.module:
        assert sees_the_producers_write(neighbours, library.call(name).launch), name
    g = G.Graph("step")
    g.output("y", G.softmax(g.input("x", (4, 64))))
    step, memory = (
        Library(cg.load(cg.build(g).save(tmp_path)[0].parent), tmp_path).handle.step,
        driver.DeviceBuffer(1024),
    )
    arguments = [*map(ctypes.c_void_p, (memory.pointer, memory.pointer + 512, 0, 0))]
    assert sees_the_producers_write(neighbours, lambda stream: step(*arguments, ctypes.c_void_p(stream)))


@pytest.mark.parametrize(("setting", "early"), [("1", 2), ("0", 0)])
def test_the_switch_turns_programmatic_dependent_launch_off(library, setting, early):
    script = """if True:
        import sys, tempfile, pathlib, cutlass_gen as cg
        from cuda.bindings import driver as cuda
        from cutlass_gen.runtime import driver
        from tests.gpu.harness import Library
        with driver.on_device(0), tempfile.TemporaryDirectory() as folder:
            call, stream = Library(cg.load(sys.argv[1]), pathlib.Path(folder)).call("small_tiled"), driver.new_stream()
            call.assert_right()
            cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            assert [call.launch(stream) for _ in range(3)] == [0] * 3
            get_edges = getattr(cuda, "cuGraphGetEdges_v2", cuda.cuGraphGetEdges)
            print(sum(edge.type != 0 for edge in get_edges(cuda.cuStreamEndCapture(stream)[1], 2)[3]))
    """
    done = run_python("-c", script, library.folder, env={"CUTLASS_GEN_PDL": setting})
    assert done.stdout == f"{early}\n", done.stderr


@contextlib.contextmanager
def green_context(multiprocessors):
    """It, as an ordinary context, and a stream of its own."""
    from cuda.bindings import driver as cuda

    call, device = driver._call, driver.current_device()
    whole = call("cuDeviceGetDevResource", device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    description = call(
        "cuDevResourceGenerateDesc", call("cuDevSmResourceSplitByCount", 1, whole, 0, multiprocessors), 1
    )
    green = call("cuGreenCtxCreate", description, device, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    stream = call("cuGreenCtxStreamCreate", green, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    yield call("cuCtxFromGreenCtx", green), int(stream)
    driver.destroy_stream(stream)
    call("cuGreenCtxDestroy", green)


@pytest.mark.parametrize("multiprocessors", [8, 24])
def test_every_kernel_on_part_of_the_card(library, multiprocessors):
    with green_context(multiprocessors) as (_, stream):
        for name in library.module:
            call = library.call(name)
            assert call.launch(stream) == 0, name
            assert_close(call.op, call.out.read(stream), call.arguments)


def test_kernels_whose_blocks_wait_for_one_another_share_a_card(library):
    calls, streams = [library.call("deep_collective") for _ in range(4)], [driver.new_stream() for _ in range(4)]
    assert all(call.launch(stream) == 0 for _ in range(200) for call, stream in zip(calls, streams, strict=True))
    for call, stream in zip(calls, streams, strict=True):
        assert_close(call.op, call.out.read(stream), call.arguments)


def test_a_call_stays_in_the_callers_context(library, monkeypatch):
    kernel, contexts = library.module["small_tiled"], []
    arguments, function = random_arguments(kernel.op), kernel._function

    def noting(*values):
        contexts.append(int(driver._call("cuCtxGetCurrent")))
        return function(*values)

    monkeypatch.setattr(kernel, "_function", noting)
    with green_context(8) as (context, stream):
        assert_close(kernel.op, kernel(**arguments, stream=stream), arguments)
        driver._call("cuCtxPushCurrent", context)
        try:
            assert_close(kernel.op, kernel(**arguments), arguments)
        finally:
            driver._call("cuCtxPopCurrent")
        assert contexts == [int(context)] * 2
