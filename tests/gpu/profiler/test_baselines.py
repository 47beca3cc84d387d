import json
import re

import pytest

import cutlass_gen as cg
from cutlass_gen.profiler.timing import Round
from tests.gpu.harness import random_arguments
from tests.support import all_examples, run_cli

torch = pytest.importorskip("torch")
USUAL = [
    cg.Gemm(m=64, n=64, k=64, epilogue="bias_relu"),
    cg.Gemm(m=64, n=64, k=64, epilogue="2 - 1 / (2 + abs(acc + bias)) + max(0.5, residual)"),
    cg.Gemm(
        m=64, n=64, k=64, dtype="float8_e4m3", epilogue="relu(acc * s * t)", operands=dict.fromkeys("st", ":float32")
    ),
    cg.Gemm(m=64, n=64, k=64, dtype="float8_e4m3", epilogue="acc * alpha"),
    cg.Gemm(m=64, n=64, k=64, epilogue="gelu_tanh(acc + bias + residual)"),
    cg.GemmBatched(batch=3, m=64, n=72, k=80, broadcast="b", epilogue="bias"),
    cg.Gemm(m=64, n=64, k=64, dtype="int8", out_dtype="float16", epilogue="acc / 1000"),
    cg.Conv2d(batch=2, height=9, width=8, in_channels=8, out_channels=16, kernel=3, epilogue="bias_relu"),
]
CACHE = {"batch": 2, "seq_kv": 300, "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": "bottom_right"}
# Each with peers that must take it.
ATTENTION = {
    cg.Attention(batch=2, seq_q=64, heads=4, head_dim=64, layout="stacked", causal=True): {"cuDNN", "flash"},
    cg.Attention(**CACHE, seq_q=1, page_size=1, kv_dtype="float8_e4m3"): {"cuDNN", "flash", "efficient, folded"},
    cg.Attention(**CACHE, seq_q=5, page_size=16, lse=True): {"flash", "cuDNN, folded", "FlexAttention"},
    cg.Attention(**CACHE, seq_q=200, page_size=16, score="5 * tanh(score / 5)"): {
        "FlexAttention",
        "FlexAttention, approximate tanh",
    },
    cg.Attention(
        **CACHE, seq_q=200, window=99, sinks=True, score="score + s * (k_index - q_index)", operands={"s": "h:float32"}
    ): {"FlexAttention"},
}


def examples_of(*families):
    return [op for op in all_examples() if op.family in families]


def on_gpu(tensor, array):
    memory = torch.zeros(tensor.span, dtype=getattr(torch, tensor.dtype.array_name), device="cuda")
    return memory.as_strided(tensor.shape, tensor.strides).copy_(
        torch.tensor(array.astype("float64")).reshape(tensor.shape)
    )


def reference_of(op, sample):
    inputs = {tensor.name: sample[tensor.name].cpu() for tensor in op.inputs}
    return op.reference(**{n: (own.double() if own.is_floating_point() else own).numpy() for n, own in inputs.items()})


def sample_and_reference(op):
    from cutlass_gen.profiler.peers.comparison import operand_sets

    if op.side_inputs:  # Peers read other forms of those.
        return (sample := operand_sets(op)[0]), reference_of(op, sample)
    arguments = random_arguments(op)
    expected = op.reference(**arguments)
    arrays = arguments | {"out": expected * 0}
    return arguments | {tensor.name: on_gpu(tensor, arrays[tensor.name]) for tensor in op.tensors}, expected


@pytest.mark.parametrize("op", [*USUAL, *examples_of("gemm", "conv")], ids=lambda op: op.summary)
def test_every_peer_computes_the_same(op):
    from cutlass_gen.profiler.peers.comparison import peers_of

    sample, expected = sample_and_reference(op)
    with peers_of(op, sample, compiling=op == USUAL[1]) as peers:
        if not peers and op not in USUAL:
            pytest.skip("PyTorch has no form of it")
        assert peers
        if op in USUAL and op.family == "gemm":
            assert not peers.failed and any(name.startswith("cuBLASLt #1") for name in peers)
            assert ("torch.compile" in peers) == (op == USUAL[1])
        for peer in peers.values():
            difference = abs(peer(sample).double().cpu().numpy() - expected)
            assert difference.max() <= 0.03 * abs(expected).max()


@pytest.mark.parametrize("op", [*ATTENTION, *examples_of("attention")], ids=lambda op: op.summary)
def test_every_peer_of_attention_computes_the_same(op):
    from cutlass_gen.profiler.peers.comparison import Stopwatch, operand_sets, peers_of

    sets = operand_sets(op)[:2]
    expected = reference_of(op, sets[1])
    expected = expected[0] if op.lse else expected
    with peers_of(op, sets[0], compiling=op in ATTENTION) as peers:
        if not peers and op not in ATTENTION:
            pytest.skip("PyTorch has no form of it")
        assert ATTENTION.get(op, set()) <= peers.keys(), peers.failed
        for name, peer in peers.items():
            assert abs(peer(sets[1]).double().cpu().numpy() - expected).max() <= 0.03 * abs(expected).max(), name
        assert min(Stopwatch(sets).medians(peers, Round(2, 300)).values()) > 0  # Each can be captured.


def test_the_command_times_a_baseline_beside_each_winner(tmp_path):
    rows = [
        "name,op,m,n,k,batch,seq_q,heads,head_dim,varlen,page_size",
        "layer,gemm,1..8,512,512",
        "packed,attention,,,,2,64,2,64,true",
        "paged,attention,,,,2,64,2,64,,16",
    ]
    (tmp_path / "layers.csv").write_text("\n".join(rows))
    words = ("profile", tmp_path / "layers.csv", "--effort=first", "--baseline", "--devices=0")
    done = run_cli(*words, "--json", "--report", tmp_path / "report.html")
    assert done.returncode == 0, done.stderr
    layer, packed, paged = (result["baseline"] for result in json.loads(done.stdout).values())
    assert paged["peer"] in ("cuDNN", "flash", "efficient")
    assert packed is None and layer["peer"].startswith(("torch.mm", "cuBLASLt #"))
    assert min(layer["microseconds"], layer["winner_microseconds"]) > 0
    assert f">{layer['microseconds'] / layer['winner_microseconds']:.2f}x<" in (tmp_path / "report.html").read_text()
    assert re.search("(torch.mm|cuBLASLt #).* timed apart", run_cli(*words).stdout)


def test_a_peer_that_fails_is_named():
    from cutlass_gen.profiler.peers.comparison import operand_sets, peers_of

    op = cg.Gemm(m=8, n=64, k=64, dtype="int8")  # PyTorch wants more than 16 rows.
    with peers_of(op, operand_sets(op)[0]) as peers:
        assert "cuBLASLt #1" in peers and list(peers.failed) == ["torch.mm"]


def test_the_spacer_is_subtracted():
    """PyTorch's kernels never overlap, so one takes as long apart as chained. The spacer takes about 1 us."""
    from cutlass_gen.profiler.peers.comparison import Stopwatch

    calls = {"add": lambda arguments: arguments["x"].add_(1)}
    # As many as so small a kernel gets. With one, a busy host can leave a graph so short that its launch is the limit.
    sets = [{"x": torch.zeros(1, device="cuda")}] * 256
    chained, apart = (Stopwatch(sets, apart).medians(calls, Round(25, 300))["add"] for apart in (False, True))
    assert apart == pytest.approx(chained, rel=0.5)
