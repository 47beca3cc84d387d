"""Kernels within PyTorch: repeated calls, scratch memory, custom operators and the linear layer."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutlass_gen as cg
from tests.support import FIXTURES, run_python

SPLIT = cg.Gemm(m="tokens=1..64", n=64, k=8191, epilogue="alpha * acc + bias", name="split")
PACKED = cg.Attention(batch="1..8", seq_q=32, heads=2, head_dim=64, varlen=True, name="packed")


@pytest.fixture(scope="module")
def module():
    return cg.build([SPLIT, PACKED], tune=False, name="within_torch")


@pytest.fixture
def torch(module):
    return pytest.importorskip("torch")


def operands(torch, tokens):
    a, b, bias = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((tokens, 8191), (64, 8191), 64))
    return a, b / 90, bias


def assert_close(torch, found, a, b, bias, alpha=0.5):
    expected = alpha * a.double() @ b.double().T + bias.double()
    torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=2e-3)


def test_a_repeated_call_follows_its_arguments_and_still_refuses_wrong_ones(module, torch):
    kernel = module["split"]
    for tokens, alpha in ((5, 0.5), (5, 2), (9, 0.25), (5, 1.0)):
        a, b, bias = operands(torch, tokens)
        out = torch.empty(tokens, 64, device="cuda", dtype=torch.float16)
        assert_close(torch, kernel(a, b, bias=bias, alpha=alpha), a, b, bias, alpha)
        assert kernel(a, b, bias=bias, alpha=alpha, out=out) is out
        assert_close(torch, out, a, b, bias, alpha)
    shifted = torch.zeros(65, device="cuda", dtype=torch.float16)[1:]
    for changes, message in (
        ({"bias": shifted}, "bias: .* aligned"),
        ({"bias": bias.cpu()}, "bias: "),
        ({"bias": bias.bfloat16()}, "bias: expected float16"),
        ({"alpha": "1"}, "alpha: "),
        ({"beta": 1.0}, "operand: "),
        ({"out": out[:4]}, "out: expected shape"),
    ):
        with pytest.raises(ValueError, match=f"^{message}"):
            kernel(a, b, **{"bias": bias, "alpha": 1.0, "out": out} | changes)


def test_threads_streams_and_a_graph_each_get_their_own_scratch(module, torch):
    kernel, graph, captured = module["split"], torch.cuda.CUDAGraph(), operands(torch, 64)
    assert kernel.workspace_size > 0
    with torch.cuda.graph(graph):
        replayed = kernel(*captured[:2], bias=captured[2], alpha=0.5)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b, bias = operands(torch, 64)
            results = []
            for _ in range(200):
                results.append(kernel(a, b, bias=bias, alpha=0.5))
                if index == 0:
                    graph.replay()
            assert_close(torch, results[0], a, b, bias)
            return all(torch.equal(result, results[0]) for result in results)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    torch.cuda.synchronize()
    assert_close(torch, replayed, *captured)


def test_operators_pass_pytorchs_own_checks(module, torch):
    a, b, bias = operands(torch, 7)
    operator = cg.torch.register(module["split"])
    assert cg.torch.register(module["split"]) is operator
    assert_close(torch, operator(a.T.contiguous().T, b, bias=bias, alpha=0.5), a, b, bias)
    assert set(torch.library.opcheck(operator, (a, b, bias, 0.5)).values()) == {"SUCCESS"}
    q, offsets = torch.randn(40, 2, 64, device="cuda").half(), torch.tensor([0, 9, 40], device="cuda").int()
    checks = torch.library.opcheck(cg.torch.register(module["packed"]), (q, q, q, offsets, offsets))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_an_operator_under_torch_compile(module, torch, mode):
    operator = cg.torch.register(module["split"])
    torch.compiler.reset()

    @torch.compile(fullgraph=True, mode=mode)
    def model(a, b, bias):
        return -operator(-a, b, bias=-bias, alpha=0.5)

    for tokens in (3, 40, 40, 40, 40, 17):
        arguments = operands(torch, tokens)
        assert_close(torch, model(*arguments), *arguments)


def test_linear_stands_in_for_a_layer_and_its_activation(torch):
    original = torch.nn.Linear(264, 136, dtype=torch.bfloat16)
    layer = cg.torch.Linear.from_linear(original, "gelu(acc + bias) + residual", cg.Dim("tokens", 0, 99), tune=False)
    layer, exact = copy.deepcopy(layer).cuda(), copy.deepcopy(original).double().cuda()
    compiled = torch.compile(layer, fullgraph=True)
    for run, leading in ((layer, ()), (layer, (0, 3)), (layer, (2, 3, 5)), (compiled, (2, 7)), (compiled, (9, 11))):
        x, residual = (torch.randn(*leading, width, device="cuda").bfloat16() for width in (264, 136))
        with torch.no_grad():
            expected = torch.nn.functional.gelu(exact(x.double())) + residual
            torch.testing.assert_close(run(x, residual=residual).double(), expected, rtol=5e-3, atol=1e-3)
    with pytest.raises(ValueError, match=r"^residual: expected shape \(9, 11, 136\)"):
        layer(x, residual=residual.transpose(0, 1))


@pytest.mark.parametrize("compiled", [False, True])
def test_linear_under_autocast_does_as_pytorchs(torch, compiled):
    original = torch.nn.Linear(64, 72, device="cuda")
    layer = cg.torch.Linear.from_linear(original, tokens=8, tune=False)
    run, x = torch.compile(layer, fullgraph=True) if compiled else layer, torch.randn(2, 4, 64, device="cuda")
    for dtype, given in ((torch.bfloat16, x), (torch.bfloat16, x.bfloat16()), (torch.float16, x), (None, x)):
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            torch.testing.assert_close(run(given), original(given), rtol=1e-2, atol=1e-2)
    assert not layer(x).requires_grad


def test_a_saved_layer_runs_in_another_process(torch, tmp_path):
    original = torch.nn.Linear(64, 72, device="cuda", dtype=torch.bfloat16)
    layer, x = cg.torch.Linear.from_linear(original, tokens=8, tune=False), torch.randn(5, 64).cuda().bfloat16()
    torch.save([layer, x, layer(x)], tmp_path / "saved.pt")
    script = "import sys, torch; f, x, y = torch.load(sys.argv[1], weights_only=False); assert torch.equal(f(x), y)"
    assert (done := run_python("-c", script, tmp_path / "saved.pt")).returncode == 0, done.stderr


def test_a_layer_of_format_1(torch):
    layer = torch.load(FIXTURES / "linear_1.pt", weights_only=False).cuda()
    x = torch.randn(3, 8, device="cuda").half()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), (x @ layer.weight.T + layer.bias).relu(), rtol=2e-3, atol=2e-3)


def test_a_tensor_without_memory_is_refused_also_after_a_call_with_its_layout(module, torch):
    from torch.testing._internal.two_tensor import TwoTensor

    a, b, bias = operands(torch, 16)
    freed = a.clone()[8:]
    freed.untyped_storage().resize_(0)
    module["split"](a[8:], b, bias=bias, alpha=0.5)
    for wild in (TwoTensor(a, a)[8:], freed):
        with pytest.raises(ValueError, match=r"^a: .*no memory of its own"):
            module["split"](wild, b, bias=bias, alpha=0.5)
    assert_close(torch, module["split"](a, b, bias=bias, alpha=0.5), a, b, bias)


def test_autograd_notices_every_write(module, torch):
    g = cg.graph.Graph("count")
    state = g.input("state", (5, 64), writable=True)
    g.update(state, state + 1)
    g.output("y", state * 2)
    model, (a, b, bias) = cg.build(g), operands(torch, 5)
    writes = [lambda t: module["split"](a, b, bias=bias, alpha=1.0, out=t)] * 2  # The second takes the short way.
    for write in (*writes, model, lambda t: model(t.clone(), out={"y": t})):
        saved = torch.ones(5, 64, device="cuda").half()
        product = saved * torch.ones_like(saved, requires_grad=True)
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()
        with torch.inference_mode():
            write(saved.clone())
