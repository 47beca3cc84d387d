"""Every back end that takes a case must get it right."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.runtime import driver
from tests.gpu.harness import GUARD, Guarded, Libraries, assert_close, random_arguments
from tests.support import kernels_of, on_hopper_and_mma

SMALL = {"batch": 4, "seq_q": 16, "seq_kv": 8, "heads": 32, "head_dim": 8, "head_dim_v": 16}
ONE_HEAD = {"batch": 1, "heads": 1, "head_dim": 8, "head_dim_v": 16}
SIZE_OUT_OF_RANGE = 7


def random_cases():
    for dtype in ("float16", "float32"):
        for batch, heads, width in ((32, 16, 8), (32, 16, 4), (2, 8, 256)):
            yield cg.Attention(batch=batch, seq_q=8, heads=heads, head_dim=width, dtype=dtype, name=f"{dtype}_{width}")
        yield cg.Attention(**SMALL, dtype=dtype, name=f"{dtype}_other_width")
        yield cg.Attention(batch=2, seq_q=150, seq_kv=300, heads=2, head_dim=512, dtype=dtype, name=f"{dtype}_512")
    for axes in ("bhqk", "bqk", "bhk", "bk", "hqk", "qk", "hk", "k", "hq"):
        yield cg.Attention(**SMALL, bias=axes, name=f"along_{axes}")
    for (index, scale), bias in itertools.product(enumerate((0.01, 1e-8, -0.5, 1.23, 0, 1e300)), (None, "bhqk")):
        yield cg.Attention(**SMALL, scale=scale, bias=bias, name=f"scale{index}_{bias}")
    for width in (32, 64):
        sizes = {"batch": 4, "seq_q": 8, "heads": 32, "head_dim": 64, "head_dim_v": width}
        yield cg.Attention(**sizes, layout="stacked", bias="bhqk", scale=0.5, name=f"stacked{width}")
    for keys in (43, 77):
        yield cg.Attention(**SMALL | {"seq_kv": keys}, bias="bhqk", name=f"bias_of_{keys}")
    for kv_heads, length in itertools.product((1, 8), (32, 33, 65, 129)):
        yield cg.Attention(
            **SMALL | {"seq_q": length, "seq_kv": length}, kv_heads=kv_heads, name=f"g{kv_heads}_{length}"
        )
    yield cg.Attention(**SMALL, ldq=512, ldk=264, ldv=1024, name="token_strides")
    yield cg.Attention(**SMALL | {"seq_kv": 0}, name="no_keys")
    yield cg.Attention(**SMALL | {"seq_q": 0}, name="no_queries")
    yield cg.Attention(**ONE_HEAD | {"batch": 65536}, seq_q=2, name="batch65536")
    yield cg.Attention(**ONE_HEAD | {"heads": 65536}, seq_q=2, name="heads65536")


CORNERS = {
    cg.Attention(**ONE_HEAD, seq_q=2, seq_kv=5, causal="top_left", name="corner0"): [1, 1.5],
    cg.Attention(**ONE_HEAD, seq_q=2, seq_kv=5, causal="bottom_right", name="corner1"): [2.5, 3],
    cg.Attention(**ONE_HEAD, seq_q=5, seq_kv=2, causal="bottom_right", name="corner2"): [0, 0, 0, 1, 1.5],
}
CACHE = {"batch": 4, "seq_q": 1, "seq_kv": 8192, "heads": 8, "kv_heads": 2, "head_dim": 128}
RANDOM = on_hopper_and_mma(random_cases())
SPECIAL = on_hopper_and_mma(
    [
        *CORNERS,
        *(
            cg.Attention(**ONE_HEAD, seq_q=8, seq_kv=keys, bias="qk", dtype=dtype, name=f"hidden_{keys}_{dtype}")
            for keys, dtype in itertools.product((441, 448), ("float16", "bfloat16"))
        ),
        cg.Attention(**SMALL | {"seq_q": 8}, varlen=True, causal="top_left", window=4, name="packed"),
        cg.Attention(**CACHE, kv_lengths=True, causal="bottom_right", name="cache"),
        cg.Attention(**ONE_HEAD, seq_q=65600, bias="qk", name="huge"),
    ]
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(RANDOM | SPECIAL, "attention_values", tmp_path_factory.mktemp("values"))


@pytest.mark.parametrize("name", [op.name for op in RANDOM])
def test_matches_float64(library, name):
    library.call(name).assert_right()


@pytest.mark.parametrize("op", CORNERS, ids=lambda op: op.name)
def test_causal_corners(library, op):
    arguments = random_arguments(op)
    arguments["q"][...] = 0
    arguments["v"][...] = np.arange(1, op.seq_kv + 1).reshape(-1, 1, 1)
    for name in kernels_of(op.name, SPECIAL):
        assert library.call(name, arguments).result()[0, :, 0].T.tolist() == [CORNERS[op]] * 16


@pytest.mark.parametrize("name", kernels_of("hidden", SPECIAL))
def test_keys_hidden_by_the_bias(library, name):
    arguments = random_arguments(library.module[name].op)
    bias, lowest = arguments["bias"][0, 0], ml_dtypes.finfo(arguments["bias"].dtype).min
    bias[0], bias[1, :128], bias[2, :128], bias[3, 128:], bias[4, 128:] = -np.inf, -np.inf, lowest, -np.inf, lowest
    bias[5] = lowest
    call = library.call(name, arguments)
    found = call.result()
    assert not found[0, 0].any()
    assert_close(call.op, found, arguments)


def packed_arguments(op, lengths_q, lengths_kv):
    arguments = random_arguments(op)
    offsets = {"offsets_q": np.int32([0, *lengths_q]), "offsets_kv": np.int32([0, *lengths_kv])}
    tokens = {name: np.nan_to_num(arguments[name], nan=0.5) for name in "qkv"}
    sliced = {"q": tokens["q"][: sum(lengths_q)]} | {name: tokens[name][: sum(lengths_kv)] for name in "kv"}
    return sliced | {name: values.cumsum(dtype=np.int32) for name, values in offsets.items()}


@pytest.mark.parametrize("name", kernels_of("packed", SPECIAL))
@pytest.mark.parametrize("lengths_kv", [(5, 3, 0, 8), (0, 8, 2, 1), (0, 0, 0, 0)])
def test_packed_sequences_from_c_and_python(library, name, lengths_kv):
    kernel = library.module[name]
    arguments = packed_arguments(kernel.op, (5, 3, 0, 8), lengths_kv)
    call = library.call(name, arguments)
    assert call.launch(total_q=-1) == call.launch(total_kv=2**31) == SIZE_OUT_OF_RANGE
    call.assert_right()
    assert kernel(**arguments).tobytes() == call.out.read().tobytes()


@pytest.mark.parametrize("name", kernels_of("packed", SPECIAL))
def test_bad_offsets_never_reach_outside_a_tensor(library, name):
    arguments = packed_arguments(library.module[name].op, (5, 3, 0, 8), (5, 3, 0, 8))
    nonsense = np.int32([-7, 2**31 - 1, 12, 400, 3])
    found = library.call(name, arguments | {"offsets_q": nonsense, "offsets_kv": nonsense}).result()
    assert np.isfinite(found[:8]).all()


@pytest.mark.parametrize("name", kernels_of("cache", SPECIAL))
def test_a_captured_graph_follows_a_growing_cache(library, name):
    call, stream = library.call(name), driver.new_stream()
    graph = driver.CudaGraph(stream, lambda: call.launch(stream))
    full = {role: np.nan_to_num(call.arguments[role], nan=0.5) for role in "kv"}
    for lengths in (np.int32([1, 0, 700, 8192]), np.int32([2, 1, 769, 8192])):
        filled = (np.arange(8192) < lengths[:, None])[:, :, None, None]
        cache = {role: np.where(filled, array, np.nan) for role, array in full.items()}
        call.set_arguments(call.arguments | cache | {"lengths_kv": lengths})
        graph.replay()
        assert_close(call.op, call.out.read(stream), call.arguments)


@pytest.mark.parametrize("name", kernels_of("huge", SPECIAL))
def test_last_rows_of_a_bias_of_over_four_billion_elements(library, name):
    op, rows = library.module[name].op, 128  # They span element 2^32.
    last = dataclasses.replace(op, seq_q=rows)
    arguments = random_arguments(last)
    arguments["bias"] *= 4  # Few keys then count, so a wrong row shows.
    q, k, v, bias, out = (Guarded(tensor.span_bytes, tensor) for tensor in op.tensors)
    q.write(np.resize(np.roll(arguments["q"], op.seq_q % rows, axis=1), q.tensor.shape))
    k.write(arguments["k"])
    v.write(arguments["v"])
    bias.buffer.fill(0, 0)
    bias.buffer.upload(arguments["bias"].reshape(-1).view(np.uint8), 0, GUARD + bias.size - arguments["bias"].nbytes)
    workspace = Guarded(library.module[name].workspace_size)
    assert library.function(name)(*(each.pointer for each in (q, k, v, bias, out, workspace)), workspace.size, 0) == 0
    found = out.read()
    assert np.isfinite(found).all()
    assert_close(last, found[:, -rows:], arguments)


@pytest.mark.parametrize("name", kernels_of("cache", SPECIAL))
def test_a_thousand_calls_allocate_nothing(library, name):
    """An allocation would end a capture, or show in it as a node that is no kernel."""
    from cuda.bindings import driver as cuda

    call, stream = library.call(name), driver.new_stream()
    cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    statuses = {call.launch(stream) for _ in range(1000)}
    error, graph = cuda.cuStreamEndCapture(stream)
    assert (statuses, error) == ({0}, 0)
    _, nodes, count = cuda.cuGraphGetNodes(graph, cuda.cuGraphGetNodes(graph)[2])
    assert count >= 1000
    assert {cuda.cuGraphNodeGetType(node)[1] for node in nodes} == {cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL}
