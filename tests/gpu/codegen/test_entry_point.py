"""The C contract, on a real device."""

import dataclasses
import shutil
import subprocess

import pytest

import cutlass_gen as cg
from cutlass_gen.runtime import driver
from tests.gpu.harness import Guarded, Library, assert_close, compiling_for_hopper, random_arguments
from tests.support import (
    C_EXAMPLE_OPERATION,
    MMA_ARCH,
    ROOT,
    all_examples,
    build_each,
    compile_c_example,
    on_collective,
    on_every_kernel,
    on_mma,
    run_cli,
    run_python,
)

NULL_POINTER, MISALIGNED, OVERLAP, WORKSPACE_TOO_SMALL, WRONG_ARCHITECTURE = range(1, 6)
SQUARE = cg.Gemm(m=256, n=256, k=256, epilogue="bias_gelu", name="square")
DEEP = cg.Gemm(m=128, n=128, k=16384, epilogue="bias_gelu", name="deep")
CONFIGS = on_every_kernel(
    [
        SQUARE,
        DEEP,
        cg.Gemm(m=128, n=128, k=128, lda=256, ldd=256, name="halves"),
        cg.Attention(batch=2, seq_q=3, seq_kv=3000, heads=4, head_dim=256, kv_lengths=True, name="decode"),
    ]
)
CONFIGS |= on_collective([SQUARE, DEEP])
SQUARES = [op.name for op in CONFIGS if op.name.startswith("square")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(build_each(CONFIGS, "contract"), tmp_path_factory.mktemp("contract"))


@pytest.mark.parametrize("name", SQUARES)
def test_bad_pointers_are_refused_and_the_next_call_works(library, name):
    call = library.call(name)
    for role, memory in call.memory.items():
        assert call.launch(**{role: memory.pointer + 2}) == MISALIGNED
        assert call.launch(**{role: None}) == NULL_POINTER
    for role in "ab":
        assert call.launch(out=call.memory[role].pointer + 256) == OVERLAP
    assert (call.out.buffer.download(0) == 0xFF).all()
    call.assert_right()


def test_out_may_be_other_columns_of_the_same_buffer_as_a(library):
    call = library.call("halves_tiled")
    both = Guarded(128 * 256 * 2, cg.Gemm(m=128, n=256, k=1).out)
    both.write(call.arguments["a"].repeat(2, axis=0).reshape(128, 256))
    assert call.launch(a=both.pointer, out=both.pointer + 256) == 0
    assert_close(call.op, both.read()[:, 128:], call.arguments)


def test_workspace_of_exactly_the_stated_size_and_no_less(library):
    call = library.call("deep_classic")
    assert call.workspace.size == library.handle.deep_classic_workspace_size() > 0
    assert call.launch(workspace_bytes=call.workspace.size - 1) == WORKSPACE_TOO_SMALL
    assert call.launch(workspace=None) == WORKSPACE_TOO_SMALL
    call.assert_right()
    assert library.call("deep_swapped").launch(workspace=None, workspace_bytes=0) == 0


def test_one_dirty_workspace_serves_every_function_in_turn(library):
    shared = Guarded(library.handle.contract_module_workspace_size())
    calls = [library.call(name) for name in library.module]
    for call in calls:
        call.assert_right()
    expected = [call.out.read().tobytes() for call in calls]
    for _ in range(100):
        shared.poison()
        for call in calls:
            call.out.buffer.fill(0xFF, 0)
            assert call.launch(workspace=shared.pointer, workspace_bytes=shared.size) == 0
        assert [call.out.read().tobytes() for call in calls] == expected
    shared.assert_guards_intact()


@pytest.mark.parametrize("name", SQUARES)
def test_waits_for_a_slow_producer_on_a_non_blocking_stream(library, name):
    slow, producer, consumer = library.call("deep_tiled"), library.call(name), library.call(name)
    stream = driver.new_stream()
    for _ in range(50):
        assert slow.launch(stream) == 0
    assert producer.launch(stream) == 0
    assert consumer.launch(stream, a=producer.out.pointer) == 0
    assert_close(consumer.op, consumer.out.read(stream), consumer.arguments | {"a": producer.out.read(stream)})


@pytest.mark.parametrize("name", [*SQUARES, "deep_classic", "deep_collective"])
def test_the_very_first_call_can_be_captured(library, name, tmp_path):
    call, stream = Library(library.module, tmp_path).call(name), driver.new_stream()
    statuses = []
    graph = driver.CudaGraph(stream, lambda: statuses.append(call.launch(stream)))
    assert statuses == [0]
    for seed in (1, 2):
        call.set_arguments(random_arguments(call.op, seed))
        graph.replay()
        assert_close(call.op, call.out.read(stream), call.arguments)


def test_two_libraries_with_the_same_kernels_beside_pytorch(library, tmp_path):
    torch = pytest.importorskip("torch")
    assert torch.ones(4, device="cuda").sum() == 4
    other = Library(build_each(on_every_kernel([SQUARE]) | on_collective([SQUARE]), "other"), tmp_path)
    for name in SQUARES:
        for each in (library, other, library):
            each.call(name).assert_right()


def test_nothing_is_remembered_from_another_context(library):
    """A fresh context has its own kernel attributes, as a second GPU would."""
    from cuda.bindings import driver as cuda

    for name in SQUARES:
        library.call(name).assert_right()
    parameters = (None,) if cuda.CUDA_VERSION >= 13000 else ()
    status, context = cuda.cuCtxCreate(*parameters, 0, driver.current_device())
    assert status == 0
    try:
        calls = [library.call(name) for name in SQUARES]
        for call in calls:
            call.assert_right()
        del calls, call
    finally:
        cuda.cuCtxDestroy(context)


def test_a_library_for_another_architecture_is_refused(tmp_path):
    module = cg.build([SQUARE], arch="sm_120")
    assert Library(module, tmp_path).call("square").launch() == WRONG_ARCHITECTURE
    with pytest.raises(cg.Error, match="another GPU architecture"):
        module["square"](**random_arguments(SQUARE))


@pytest.mark.parametrize("arch", ["sm_90a", MMA_ARCH])
def test_every_form_is_clean_under_memcheck(arch, tmp_path):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer on PATH")
    gemm = cg.Gemm(m=2001, n=1336, k=136, epilogue="acc + bias + residual")
    attention = cg.Attention(batch=3, seq_q=601, seq_kv=520, heads=16, head_dim=72, causal="top_left", varlen=True)
    traits = ("form", "pingpong", "cluster_m", "cluster_n", "transposed", "counter", "store_buffers")
    traits += ("warps_k", "warps", "holds_queries")
    forms = {}
    for op in (gemm, attention):
        for config in (config for config in cg.candidates(op, arch) if config.backend != "collective"):
            key = (*map(config.get, traits), config.get("splits", 1) > 1, getattr(config, "warpgroups", 0))
            forms.setdefault((op, key), config)
    configs = {dataclasses.replace(op, name=f"form{i}"): config for i, ((op, _), config) in enumerate(forms.items())}
    configs |= on_mma(all_examples()) if arch == MMA_ARCH else on_collective([gemm]) | on_every_kernel(all_examples())
    with compiling_for_hopper():
        build_each(configs, "sanitised", arch).save(tmp_path)
    # Calls on NumPy arrays allocate each tensor separately and exactly, so any stray access is seen.
    script = """if True:
        import sys, cutlass_gen
        from tests.gpu.harness import assert_close, random_arguments
        for kernel in cutlass_gen.load(sys.argv[1]).values():
            arguments = random_arguments(kernel.op)
            assert_close(kernel.op, kernel(**arguments), arguments)
    """
    launcher = (sanitizer, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9")
    done = run_python("-c", script, tmp_path, launcher=launcher)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_c_example(tmp_path):
    assert run_cli("build", *C_EXAMPLE_OPERATION, "--no-tune", "-o", tmp_path).returncode == 0
    done = subprocess.run([compile_c_example(tmp_path)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "32768 of 32768 outputs are right\n")


def test_python_example():
    done = run_python(ROOT / "examples/linear.py")
    assert done.stdout.endswith("The result matches NumPy.\n"), done.stderr
