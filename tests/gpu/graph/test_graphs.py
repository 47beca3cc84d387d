import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graph_attention_cases, graph_cases, graph_update_cases, scalar_cases
from tests.graph_cases import ROWS, assert_close, graph_of, normal
from tests.graphs import RandomGraph, layer_norm


class TestFusion(graph_cases.Fusion):
    arch = "sm_90a"


class TestOffload(graph_cases.Offload):
    arch = "sm_90a"


class TestAttention(graph_attention_cases.Attention):
    arch = "sm_90a"


class TestUpdates(graph_update_cases.Updates):
    arch = "sm_90a"


class TestDecoding(graph_update_cases.Decoding):
    arch = "sm_90a"


class TestScalars(scalar_cases.Scalars):
    arch = "sm_90a"

    def test_every_function_of_an_epilogue(self):
        x, y = np.meshgrid(*[np.resize(scalar_cases.SPECIAL, 32)] * 2)
        ops = [
            cg.Gemm(m=32, n=32, k=8, out_dtype="float32", epilogue=text, operands=dict.fromkeys(names, "mn"))
            for text, names in ((text, "xy" if "y" in text else "x") for text in scalar_cases.FUNCTIONS)
        ]
        zeros = np.zeros((32, 8), np.float16)
        for kernel in cg.build(ops, tune=False).values():
            found, text = (
                kernel(zeros, zeros, **dict(zip(kernel.op.operands, (x, y), strict=False))),
                kernel.op.epilogue,
            )
            scalar_cases.assert_agrees(text, found, scalar_cases.FUNCTIONS[text][1], x, y)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("seed", range(100, 118))
def test_random_graphs_agree_with_numpy(seed, fuse):
    """Products are slow to compile, so only some graphs have them."""
    dtype = ("float16", "float32", "float32", "bfloat16")[seed % 4]
    random = RandomGraph(seed, dtype, *((16, True) if seed < 105 else (40, False)))
    random.check_at_several_sizes(cg.build(random.graph, tune=False, fuse=fuse))


def block():
    def function(x, w):
        for _ in range(3):
            x = G.layer_norm(G.softmax(x @ w.T, 0) * 8 + x)
        return {"y": x, "best": x.argmax(1), "positive": x > 0}

    return graph_of(function, "block", x=((ROWS, 128), "float16"), w=((128, 128), "float16"))


def expected_of(x, w):
    x, w = (array.double() for array in (x, w))
    for _ in range(3):
        x = x.new_tensor(layer_norm(((x @ w.T).softmax(0) * 8 + x).cpu().numpy(), 1e-5))
    return x.cpu().numpy()


def test_a_first_call_is_captured_and_replays_on_a_dirty_workspace():
    torch = pytest.importorskip("torch")
    model = cg.build(block(), tune=False)
    x, w = torch.empty(77, 128, dtype=torch.half, device="cuda"), torch.from_numpy(normal(128, 128) / 16).half().cuda()
    guarded = torch.empty(model.workspace_size + 512, dtype=torch.uint8, device="cuda")
    out, captured = torch.empty_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        found = model(x, w, out={"y": out}, workspace=guarded[256:-256])
    assert found["y"] is out
    for seed in range(5):
        x.copy_(torch.from_numpy(normal(77, 128, seed=seed)))
        runs = []
        for _ in range(3):
            guarded.fill_(0xFF)
            captured.replay()
            runs.append(out.clone())
        assert all(torch.equal(run, out) for run in runs) and (guarded[:256] & guarded[-256:] == 0xFF).all()
        assert_close(out.cpu().numpy(), expected_of(x, w), 2e-2)
        assert (out.gather(1, found["best"][:, None])[:, 0] == out.amax(1)).all()
        assert torch.equal(found["positive"], out > 0)


def test_arrays_of_other_libraries_and_their_errors():
    torch, cupy, jax = map(pytest.importorskip, ("torch", "cupy", "jax"))
    g = G.Graph("scale")
    x, keep = g.input("x", (ROWS, 8), "float32", writable=True), g.input("keep", (8,), "bool")
    g.output("y", G.where(keep, x, 0.0) * np.arange(8, dtype=np.float32))
    reading = cg.build(g)
    g.update(x, x + 1)
    writing, x, keep = cg.build(g), normal(5, 8), np.arange(8) % 3 > 0
    assert_close(
        np.asarray(reading(x=jax.numpy.asarray(x), keep=jax.numpy.asarray(keep))["y"]), x * keep * np.arange(8)
    )
    on_cupy = cupy.asarray(x)
    assert_close(writing(x=on_cupy, keep=cupy.asarray(keep))["y"].get(), x * keep * np.arange(8))
    assert_close(on_cupy.get(), x + 1)

    on_torch, keep = torch.ones(6, 8, device="cuda"), torch.from_numpy(keep).cuda()
    for arguments, message in (
        ({"x": jax.numpy.asarray(x)}, "x: JAX arrays cannot be written to"),
        ({"x": on_torch[::2]}, "x: expected strides"),
        ({"x": on_torch.view(-1)[1:9].view(1, 8)}, "aligned to 16"),
        ({"x": on_torch, "out": {"y": on_torch}}, "overlaps"),
    ):
        with pytest.raises(ValueError, match=message):
            writing(keep=keep, **arguments)
    assert (on_torch == 1).all()


def test_more_than_2_to_the_32_elements():
    torch = pytest.importorskip("torch")
    shape = (2**16 + 3, 2**16)
    model = cg.build(graph_of(lambda x: {"y": x[::-1] + 1, "sum": x.sum(1)}, x=(shape, "int8")))
    x = torch.randint(-9, 9, shape, dtype=torch.int8, device="cuda")
    found = model(x)
    assert torch.equal(found["y"][:4], x[-4:].flip(0) + 1) and torch.equal(found["y"][-4:], x[:4].flip(0) + 1)
    assert torch.equal(found["sum"][-4:], x[-4:].sum(1))


def test_a_graphs_products_are_tuned_into_the_shared_cache(empty_cache):
    graph = graph_of(lambda x, w: G.relu(x @ w.T).sum(1), x=((256, 64), "float16"), w=((128, 64), "float16"))
    ((name, result),) = cg.profile(graph, effort="first").items()
    alone = cg.profile(cg.Gemm(m=256, n=128, k=64, epilogue="relu(acc)"), effort="first")
    assert (name, alone.cached, alone.config) == ("model_gemm1", True, result.config)
    assert result.config.label in cg.emit(graph, require_tuned=True).code
