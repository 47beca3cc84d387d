"""Calls from Python, on each kind of array."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.runtime.views import read_capsule
from tests.gpu.harness import assert_close, random_arguments
from tests.support import build_each, first_of_each_kernel, run_python

SPLIT = cg.Gemm(m=64, n=64, k=4096, epilogue="alpha * acc + bias", name="split")
STRIDED = cg.Gemm(m=40, n=64, k=72, lda=128, ldd=96, name="strided")
BRAIN = cg.Gemm(m=512, n=512, k=512, dtype="bfloat16", name="brain")


@pytest.fixture(scope="module")
def module():
    forms = {SPLIT: "classic", STRIDED: "tiled", BRAIN: "tiled"}
    built = build_each({op: first_of_each_kernel(op)[form] for op, form in forms.items()}, "arrays")
    assert built["split"].workspace_size > 0
    return built


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def converted(arguments, convert):
    return {name: convert(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def on_torch(torch, arguments):
    return converted(arguments, lambda array: torch.from_numpy(array).cuda())


def test_numpy_arrays_of_any_strides(module):
    for op in (SPLIT, STRIDED, BRAIN):
        arguments = converted(random_arguments(op), np.asfortranarray)
        result = module[op.name](**arguments)
        assert type(result) is np.ndarray
        assert_close(op, result, arguments)
        out = np.zeros(result.shape[::-1], result.dtype).T
        assert module[op.name](**arguments, out=out) is out
        np.testing.assert_array_equal(out, result)


def test_pytorch_with_out_and_workspace(module, torch):
    arguments = random_arguments(SPLIT)
    tensors = on_torch(torch, arguments)
    a, b = tensors.pop("a"), tensors.pop("b")
    result = module["split"](a, b, **tensors)
    assert_close(SPLIT, result.cpu().numpy(), arguments)
    out, workspace = torch.empty_like(result), torch.empty(module.workspace_size, dtype=torch.uint8, device="cuda")
    assert module["split"](a, b, **tensors, out=out, workspace=workspace) is out
    assert torch.equal(out, result)


def test_float8_arrays(torch):
    op = cg.Gemm(m=24, n=40, k=160, dtype="float8_e4m3", epilogue="acc * scale", operands={"scale": ":float32"})
    kernel, arguments = cg.build(op, tune=False), random_arguments(op)
    result = kernel(**arguments)
    assert_close(op, result, arguments)
    a, b = (torch.from_numpy(arguments[name].view(np.uint8)).cuda().view(torch.float8_e4m3fn) for name in "ab")
    scale = torch.tensor(float(arguments["scale"]), device="cuda")
    np.testing.assert_array_equal(kernel(a, b, scale=scale).float().cpu(), result.astype(np.float32))
    assert read_capsule(a.__dlpack__()).dtype == "float8_e4m3fn"
    for other in (torch.float8_e5m2, torch.uint8):
        with pytest.raises(ValueError, match=r"^b: expected float8_e4m3fn"):
            kernel(a, b.view(other), scale=scale)


def test_pytorch_views(module, torch):
    a, b = torch.randn(40, 128, device="cuda").half()[:, :72], torch.randn(64, 72, device="cuda").half()
    result = module["strided"](a, b)
    assert result.stride() == (96, 1)
    torch.testing.assert_close(result.double(), a.double() @ b.double().T, rtol=1e-3, atol=1e-3)


def test_wrong_arguments_are_refused_by_name(module, torch):
    good = on_torch(torch, random_arguments(SPLIT))
    a, spare = good["a"], torch.zeros(2**22, dtype=torch.float16, device="cuda")
    for name, value, cause in [
        ("a", a[None], "shape"),
        ("a", a.bfloat16(), "float16"),
        ("b", a.cpu(), "CUDA device"),
        ("b", a.cpu().numpy(), "GPU memory"),
        ("a", a.T.contiguous().T, "strides"),
        ("a", spare.view(64, -1)[:, :4096], "strides"),
        ("a", spare[1 : 1 + a.numel()].view_as(a), "aligned"),
        ("bias", good["bias"][:1].expand(64), "strides"),
        ("alpha", a, "number"),
        ("out", a.view(-1)[:4096].view(64, 64), "overlaps"),
        ("workspace", spare[:8], "needs"),
        ("workspace", spare[8:], "aligned"),
        ("stream", "default", "handle"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{cause}") as caught:
            module["split"](**good | {name: value})
        assert isinstance(caught.value, cg.Error)
    assert module["split"](**good).isfinite().all()


@pytest.mark.parametrize("given", ["current", "object", "handle"])
def test_pytorch_streams(module, torch, given):
    identity = torch.eye(512, dtype=torch.bfloat16, device="cuda")
    a, stream = torch.zeros_like(identity), torch.cuda.Stream()
    module["brain"](a, identity)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a.fill_(3)
        if given == "current":
            result = module["brain"](a, identity)
    if given != "current":
        result = module["brain"](a, identity, stream=stream if given == "object" else stream.cuda_stream)
    stream.synchronize()
    assert (result == 3).all()


def test_pytorch_graph_capture(module, torch):
    tensors, graph = on_torch(torch, random_arguments(SPLIT)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = module["split"](**tensors)
    arguments = random_arguments(SPLIT, seed=1)
    for name in ("a", "b", "bias"):
        tensors[name].copy_(torch.from_numpy(arguments[name]))
    graph.replay()
    assert_close(SPLIT, result.cpu().numpy(), arguments)


def test_cupy(module):
    cupy = pytest.importorskip("cupy")
    arguments = random_arguments(SPLIT)
    arrays, stream = converted(arguments, cupy.asarray), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        on_current = module["split"](**arrays)
    for result in (on_current, module["split"](**arrays, stream=stream), module["split"](**arrays)):
        cupy.cuda.Device().synchronize()
        assert isinstance(result, cupy.ndarray)
        assert_close(SPLIT, result.get(), arguments)


def test_jax(module):
    jax = pytest.importorskip("jax")
    for op in (SPLIT, BRAIN):
        first, second = random_arguments(op), random_arguments(op, seed=1)
        results = [module[op.name](**converted(each, jax.numpy.asarray)) for each in (first, second)]
        for result, arguments in zip(results, (first, second), strict=True):
            assert isinstance(result, jax.Array)
            assert_close(op, np.asarray(result), arguments)
    with pytest.raises(ValueError, match="out: JAX"):
        module["brain"](**converted(first, jax.numpy.asarray), out=result)


class InterfaceOnly:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


class DLPackOnly:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [InterfaceOnly, DLPackOnly])
def test_arrays_of_unknown_libraries(module, torch, wrap):
    arguments, out = random_arguments(SPLIT), torch.empty(64, 64, dtype=torch.float16, device="cuda")
    arrays = converted(arguments, lambda array: wrap(torch.from_numpy(array).cuda()))
    module["split"](**arrays, out=wrap(out))
    assert_close(SPLIT, out.cpu().numpy(), arguments)
    with pytest.raises(ValueError, match="out: required"):
        module["split"](**arrays)


def test_threads_and_a_loaded_folder(module, tmp_path):
    module.save(tmp_path)
    kernel, inputs = cg.load(tmp_path)["split"], [random_arguments(SPLIT, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for arguments, result in zip(inputs, pool.map(lambda each: kernel(**each), inputs), strict=True):
            assert_close(SPLIT, result, arguments)


def test_jax_gets_int64_results_without_its_64_bit_mode():
    jax, g = pytest.importorskip("jax"), cg.graph.Graph("widen")
    g.output("y", g.input("x", (2,), "int32").astype("int64") * 2**32 + g.input("more", (2,), "int64"))
    model, x = cg.build(g), jax.numpy.asarray([1, -3])
    with pytest.raises(ValueError, match=r"more: expected int64, got int32; JAX .*jax_enable_x64"):
        model(x, x)
    with jax.enable_x64(True):
        more = jax.numpy.asarray([5, 7], "int64")
    assert np.asarray(model(x, more)["y"]).tolist() == [2**32 + 5, -3 * 2**32 + 7]


def test_tunableops_own_file_describes_the_products_that_ran(torch, tmp_path):
    script = """if True:
        import torch
        x, w, bias = (torch.randn(shape, device="cuda").half() for shape in ((24, 48), (32, 48), 32))
        torch.nn.functional.linear(x, w, bias), x.T @ x, torch.bmm(x.view(2, 12, 48), w.view(2, 48, 16))
    """
    env = {"PYTORCH_TUNABLEOP_ENABLED": "1", "PYTORCH_TUNABLEOP_FILENAME": str(tmp_path / "results%d.csv")}
    assert (done := run_python("-c", script, env=env)).returncode == 0, done.stderr
    assert set(cg.read_workload(tmp_path / "results0.csv")) == {
        cg.Gemm(m=24, n=32, k=48, epilogue="acc + bias"),
        cg.Gemm(m=48, n=48, k=24, transpose_a=True, transpose_b=False),
        cg.GemmBatched(batch=2, m=12, n=16, k=48, transpose_b=False),
    }
