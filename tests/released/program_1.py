"""A program written against the first release. It uses only public names, and checks values against NumPy."""

import json
import math

import numpy as np

import cutlass_gen as cg
from cutlass_gen import graph as G

TOKENS = cg.Dim("tokens", 1, 64)
OPERATIONS = [
    cg.Gemm(
        name="dense",
        m=TOKENS,
        n=64,
        k=64,
        dtype="float16",
        out_dtype="float32",
        math="exact",
        transpose_a=False,
        transpose_b=True,
        lda=64,
        ldb=64,
        ldd=64,
        epilogue="alpha * acc * scale + bias + beta * residual",
        operands={"scale": "m:float32"},
    ),
    cg.GemmBatched(name="batched", batch="?", m=16, n=32, k=64, broadcast="b", batch_stride_a=1024, batch_stride_d=512),
    cg.Conv2d(
        name="convolve",
        batch="images=1..4",
        height=9,
        width=8,
        in_channels=8,
        out_channels=16,
        kernel=(3, 1),
        stride=1,
        padding=(1, 0),
        dilation=1,
        epilogue="bias_relu",
    ),
    cg.Attention(name="cached", batch=2, seq_q=1, seq_kv=64, heads=4, kv_heads=2, head_dim=64, kv_lengths=True),
    cg.Attention(
        name="packed",
        batch=2,
        seq_q="longest=1..32",
        heads=2,
        head_dim=64,
        head_dim_v=64,
        scale=0.25,
        causal="top_left",
        window=8,
        bias="h",
        layout="stacked",
        varlen=True,
    ),
]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(math.prod(shape)).normal(size=shape).astype(dtype)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def shared_with_numpy(F, x, w):
    """`F` is the graph module or NumPy."""
    first, second = F.split(x, 2, axis=1)
    return {
        "arithmetic": F.divide(F.multiply(F.add(x, 1), F.subtract(x, 2)), 3) + F.power(F.abs(x), 1.5) + F.negative(x),
        "real": F.exp(x) + F.log(F.sqrt(x * x + 1)) + F.sin(x) * F.cos(x) - F.tanh(x) / np.sqrt(2),
        "bounded": F.clip(F.maximum(x, -1) + F.minimum(x, 1), -0.5, 0.5),
        "chosen": F.where((x > 0) & ~(x >= 1) | (x < -1) | (x <= -2) | (x == 7) & (x != 8), x**2, -abs(x)),
        "moved": F.squeeze(F.expand_dims(F.swapaxes(F.transpose(F.reshape(x, (-1, 2, 4)), (1, 0, 2)), 0, 2), 0), 0),
        "joined": F.stack([F.concatenate([second, first], axis=1), x[:, ::-1]], axis=0),
        "taken": F.take(x, F.arange(3) * 2, axis=1) + F.broadcast_to(F.full((3,), 2.0), (x.shape[0], 3)),
        "reduced": F.sum(x, 1) + F.mean(x, 1) + F.max(x, 1) + F.min(x, 1, keepdims=True)[:, 0] + x.T.mT.sum(1),
        "best": F.astype(F.argmax(x, 1), "int32"),
        "product": F.matmul(x, w) + x @ w.T,
    }


def run_graph(arch, folder):
    g = G.Graph(name="everything")
    x, w = g.input("x", (TOKENS, 8), "float32"), g.input("w", (8, 8), dtype="float32")
    count = g.input("count", (1,), "int64", writable=True)
    assert isinstance(x, G.Value) and (x.shape, x.dtype, x.ndim) == ((TOKENS, 8), "float32", 2)
    heads = x.reshape(1, -1, 1, 8)
    others = {
        "activations": G.relu(x) + G.silu(x) + G.sigmoid(x) + G.erf(x) + G.gelu(x) + G.rsqrt(x * x + 1),
        "normalised": G.layer_norm(x, (8,), eps=0) + G.rms_norm(x, weight=G.constant(np.ones(8, np.float32)), eps=0),
        "attended": G.attention(heads, heads, heads, scale=0.5).reshape(-1, 8) + G.softmax(x, dim=-1),
        "convolved": G.conv2d(x.reshape(-1, 1, 1, 8), w.reshape(8, 1, 1, 8), stride=1).reshape(-1, 8),
    }
    for name, value in (shared_with_numpy(G, x, w) | others).items():
        g.output(name, value)
    g.update(count, count + 1)
    assert "gemm" in str(G.partition(G.offload(G.simplify(g), fuse=True), fuse=True))

    cg.build(g, arch, tune=False, fuse=True, name="whole").save(folder)
    model, x, w, count = cg.load(folder)["everything"], normal(5, 8), normal(8, 8), np.array([41])
    erf, sigmoid, centred = np.vectorize(math.erf), 1 / (1 + np.exp(-x)), x - x.mean(1, keepdims=True)
    expected = shared_with_numpy(np, x, w) | {
        "activations": x.clip(0) + x * sigmoid + sigmoid + erf(x) + x * (1 + erf(x / 2**0.5)) / 2 + (x * x + 1) ** -0.5,
        "normalised": centred / x.std(1, keepdims=True) + x / np.sqrt((x * x).mean(1, keepdims=True)),
        "attended": softmax(0.5 * x @ x.T) @ x + softmax(x),
        "convolved": x @ w.T,
    }
    found = model(x, w=w, count=count, out={"best": np.empty(5, np.int32)}, workspace=None, stream=None)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
    assert count == 42 and model.name == "everything" and model.workspace_size > 0
    assert all(step.kind and step.kernel and step.summary for step in model.steps)


def calling_graph():
    g = G.Graph("caller")
    x, state = g.input("x", (TOKENS, 8)), g.input("state", (8,), "float32", writable=True)
    (y,) = G.call("own_kernel", [x], [((TOKENS, 8), "float16")], sizes=[TOKENS], workspace=TOKENS * 4)
    g.output("y", y)
    g.update(state, state + 1)
    return g


def emit_sources(folder):
    dense = OPERATIONS[0]
    config = json.loads(json.dumps(cg.candidates(dense, arch="sm_80", backend="classic")[0]))
    source = cg.emit(dense, "sm_80", "classic", config, name="alone", gpu=None, require_tuned=False)
    tensors = ["a", "b", "bias", "residual", "scale", "out"]
    assert source.arguments == [*tensors, "tokens", "alpha", "beta", "workspace", "workspace_bytes", "stream"]
    assert source.files["alone.h"] == source.header and "int dense(" in source.code
    assert source.flags and source.include_dirs and source.workspace_size >= 0
    cg.emit(OPERATIONS, "sm_90a", name="operations").write(folder)
    cg.emit(calling_graph(), "sm_90a", name="on_gpu").write(folder)


def build_module(folder):
    cg.build(OPERATIONS, arch=90, backend=None, config=None, tune=False, name="operations", jobs=2).save(folder)
    module = cg.load(folder)
    assert (module.name, module.arch, list(module)) == ("operations", "sm_90a", [op.name for op in OPERATIONS])
    assert [(kernel.op, kernel.name) for kernel in module.values()] == [(op, op.name) for op in OPERATIONS]
    assert all(k.config and k.tuned in (True, False) for k in module.values())
    assert module.workspace_size == max(kernel.workspace_size for kernel in module.values())
    return module


def call_kernels(module):
    """Needs a GPU."""
    a, b = normal(5, 64, dtype=np.float16), normal(64, 64, dtype=np.float16)
    scale, bias, residual, out = normal(5), normal(64), normal(5, 64), np.empty((5, 64), np.float32)
    module["dense"](a, b, scale=scale, bias=bias, residual=residual, alpha=0.5, beta=2, out=out)
    np.testing.assert_allclose(out, a.astype(float) @ b.T * scale[:, None] / 2 + bias + 2 * residual, atol=1e-3)
    a = normal(3, 16, 64, dtype=np.float16)
    np.testing.assert_allclose(module["batched"](a, b[:32]), a.astype(float) @ b[:32].T, atol=0.03)
    q, k = normal(2, 1, 4, 64, dtype=np.float16), normal(2, 64, 2, 64, dtype=np.float16)
    attended = module["cached"](q, k, k, lengths_kv=np.array([1, 1], np.int32))
    np.testing.assert_array_equal(attended, k[:, :1].repeat(2, axis=2))


def tune():
    """Needs a GPU."""
    op = cg.Gemm(m=64, n=64, k=64)
    result = cg.profile(op, effort="first", backend="direct", jobs=2, budget=60, devices=[0], ray=None, gpu=None)
    assert (result.op, result.effort, result.complete, result.interrupted) == (op, "first", True, False)
    assert result.gpu and result.microseconds > 0 and result.tflops > 0 and result.cached in (True, False)
    assert result.config in [trial.config for trial in result.trials if trial.microseconds and not trial.error]
    assert cg.build(op, backend="direct", require_tuned=True).config == result.config
