"""Which kernels a graph becomes, and where its values lie."""

import itertools
import math

import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.codegen import graphs
from cutlass_gen.core.target import CPU, HOPPER
from cutlass_gen.graph import lowering, plan
from cutlass_gen.graph.nodes import Fused
from examples import bert
from tests.graph_cases import ROWS, graph_of
from tests.graphs import RandomGraph

SQUARE = ((64, 64), "float16")
BERT_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 30522}
BERT_BASE |= {"type_vocab_size": 2, "max_position_embeddings": 512, "layer_norm_eps": 1e-12}


def signature_of(graph):
    lowered = lowering.lowered(graph, fuse=True)
    return graphs.graph_source("module", [lowered], [CPU], [])._exports[0]


def steps_of(function, **inputs):
    return signature_of(graph_of(function, **inputs or {"x": SQUARE, "w": SQUARE})).steps


def kinds_of(function, **inputs):
    return [step.kind for step in steps_of(function, **inputs)]


@pytest.mark.parametrize(
    ("spelling", "is_gelu"),
    [
        (lambda x: x * 0.5 * (1 + G.erf(x / math.sqrt(2))), True),
        (lambda x: (G.erf(0.70710678 * x) + 1) * x / 2, True),
        (lambda x: x * (0.5 + G.erf(x * 2**-0.5) * 0.5), True),
        (lambda x: x * 0.5 * (1 + G.erf(x * 0.7)), False),
        (lambda x: x * 0.4 * (1 + G.erf(x / math.sqrt(2))), False),
        (lambda x: x * 0.5 * (2 + G.erf(x / math.sqrt(2))), False),
    ],
)
def test_gelu_is_recognised_however_it_is_spelled(spelling, is_gelu):
    (step,) = steps_of(lambda x, w: spelling((x @ w) * 3))
    assert step.summary.endswith("out = gelu(acc * 3.0)") == is_gelu


@pytest.mark.filterwarnings("ignore:.*attention is not fused")
def test_a_value_that_something_else_uses_is_not_fused_away():
    def function(x, w):
        biased = x @ w + w[0]
        return {"y": G.relu(biased), "z": biased.sum(0)}

    first, *rest = steps_of(function)
    assert first.summary.endswith("out = acc + bias") and {step.kind for step in rest} == {"fused"}

    def attention(x, w):
        weights = G.softmax(x @ w.T)
        return {"y": weights @ w, "weights": weights}

    assert kinds_of(attention) == ["gemm", "fused", "gemm"]
    assert kinds_of(lambda x, w: attention(x, w)["y"]) == ["attention"]


def test_a_gated_pair_of_products_needs_no_third_launch():
    assert kinds_of(lambda x, w: G.silu(x @ w) * (x @ w.T)) == ["gemm", "gemm"]


@pytest.mark.filterwarnings("ignore:.*attention is not fused")
def test_what_attention_cannot_take_stays_as_it_was():
    wide = ((64, 1024), "float16")
    assert kinds_of(lambda x: G.softmax(x @ x.T) @ x, x=wide) == ["gemm", "fused", "gemm"]
    assert kinds_of(lambda x, w: G.softmax(x @ w.T, 0) @ w) == ["gemm", "fused", "gemm"]


def test_offloaded_operations_share_the_winners_of_plain_ones():
    graph = graph_of(lambda x, w, b: G.gelu(x @ w.T + b), x=((ROWS, 64), "float16"), w=SQUARE, b=((64,), "float16"))
    (op,) = lowering.operations(lowering.lowered(graph, fuse=True)).values()
    assert op.key == cg.Gemm(m=ROWS, n=64, k=64, epilogue="bias_gelu").key


def test_equal_groups_become_one_kernel():
    def function(x, w):
        for _ in range(4):
            x = G.rms_norm(x) @ w
        return x

    steps = steps_of(function)
    assert len(steps) == 8 and len({step.kernel for step in steps}) == 2
    assert cg.emit(graph_of(function, x=SQUARE, w=SQUARE), 90).files["model.cu"].count("void operator()") == 1


def test_passes_leave_their_graph_alone_and_print():
    graph = graph_of(lambda x, w: G.exp(x[1:] @ w + 1).sum(1), x=((cg.Dim("n", 1, 9), 64), "float16"), w=SQUARE)
    before, after = str(graph), G.partition(G.offload(G.simplify(graph)))
    assert str(graph) == before and "%2: float16[n - 1, 64] = matmul(%1, w)" in before
    assert "= gemm(x, w, offsets=(64, 0), m=0..8, n=64, k=64, float16, out = exp(acc + 1.0))" in str(after)
    assert "%2 = fused(%1):\n        %3: float16[n - 1, 1] = sum(%1, axes=(1))" in str(after)
    assert cg.emit(after, 90).code == cg.emit(graph, 90).code


def test_parameters_come_in_the_order_declared():
    g = G.Graph()
    z, a = g.input("z", (cg.Dim("width", 1, 9), ROWS)), g.input("a", (ROWS,))
    g.output("second", z + a)
    g.output("first", a)
    names = ["z", "a", "second", "first", "width", "rows", "workspace", "workspace_bytes"]
    assert (cg.emit(g, "cpu").arguments, cg.emit(g, 80).arguments) == (names, [*names, "stream"])


def test_berts_workspace_is_what_is_live_at_once_however_many_layers():
    sizes = set()
    for layers in (2, 12):
        signature = signature_of(bert.encoder(BERT_BASE | {"num_hidden_layers": layers}))
        assert len(signature.steps) == 2 + 7 * layers
        sizes.add(signature.workspace_size)
    # The second product of the feed-forward block has its input, its residual and its output; the mask lives on.
    live = 32 * 512 * (3072 + 768 + 768 + 1) * 2
    assert len(sizes) == 1 and live <= sizes.pop() <= 1.05 * live


@pytest.mark.parametrize("seed", range(10))
def test_every_step_reads_what_an_earlier_one_wrote_and_nothing_replaced(seed):
    planned = plan.GraphPlan(lowering.lowered(RandomGraph(seed).graph, fuse=bool(seed % 2)), HOPPER)
    buffers = planned.lifetimes()
    for index, launch in enumerate(planned.launches):
        reads = [buffers[memory] for step in launch.steps for memory in step.reads if memory in buffers]
        assert all(buffer.first < index <= buffer.last for buffer in reads)


def schedule_of(function, **inputs):
    planned = plan.GraphPlan(lowering.lowered(graph_of(function, **inputs), fuse=True), HOPPER)
    (step,) = planned.steps
    assert isinstance(step.node, Fused)
    return planned.schedules[step.node]


def test_common_cases_get_vectors_and_groups_and_the_rest_the_fallback():
    tall = ((8192, 768), "float16")
    rows, columns = schedule_of(G.layer_norm, x=tall), schedule_of(lambda x: G.softmax(x.reshape(768, -1), 0), x=tall)
    assert (rows.vector, rows.group, columns.vector, columns.group) == (8, 32, 1, 1)
    chain = schedule_of(lambda x, b: G.gelu(x + b), x=tall, b=((768,), "float16"))
    assert all(load.is_vector for load in chain.programs[0].loads) and not chain.is_64_bit
    assert schedule_of(G.exp, x=((2**31 + 1,), "float16")).is_64_bit


def test_shared_memory_of_several_types_is_placed_by_lifetime():
    def function(x, y):
        return G.softmax(G.rms_norm(x).max(-1, keepdims=True) * y)

    shape = (100, 8 * cg.Dim("n", 1, 2000))
    memory = schedule_of(function, x=(shape, "float16"), y=(shape, "float32")).shared_memory
    # A chunk of x takes 16 bytes and one of y 32; four reductions take turns in two buffers.
    assert (memory.per_item.size, len(memory.per_item.offsets)) == (32, 2)
    assert (len(memory.fixed.offsets), len(set(memory.fixed.offsets.values()))) == (4, 2)


def chain(x, w):
    for index in range(2500):
        x = G.tanh(x) + index
    return x


def shuffles(x, w):
    for _ in range(1250):
        x = x.T.reshape(32, 128)[::-1].reshape(64, 64) + x
    return x


def layers(x, w):
    for _ in range(250):
        x = x + G.layer_norm(G.relu(x @ w))
    return x


def outputs(x, w):
    return {
        f"y{index}": value
        for index, value in enumerate(itertools.accumulate(range(5000), lambda v, _: v * w, initial=x))
    }


@pytest.mark.parametrize(("function", "most_steps"), [(chain, 10), (shuffles, 700), (layers, 500), (outputs, 400)])
def test_thousands_of_nodes_need_no_recursion(function, most_steps):
    graph = graph_of(function, x=SQUARE, w=SQUARE)
    assert str(graph).count("\n") > 3500
    assert len(signature_of(graph).steps) <= most_steps


def test_layers_that_share_an_input_do_not_hold_their_values_at_once():
    def workspace(layers):
        def function(x, scale, **weights):
            for weight in weights.values():
                x = x @ (weight.astype("float16") * scale)
            return x

        weights = {f"w{index}": ((64, 64), "int8") for index in range(layers)}
        return signature_of(graph_of(function, x=SQUARE, scale=((), "float16"), **weights)).workspace_size

    assert workspace(6) == workspace(24)


def test_attention_is_found_around_float32_scores_and_repeated_heads():
    def function(q, kv, bias):
        k = G.broadcast_to(kv[:, :, None], (2, 2, 3, 16, 8)).reshape(2, 6, 16, 8)
        return G.softmax((q @ k.mT).astype("float32") * 0.3 + bias).astype("float16") @ k

    (step,) = steps_of(function, q=((2, 6, 16, 8), "float16"), kv=((2, 2, 16, 8), "float16"), bias=((16,), "float16"))
    assert "heads=6, kv_heads=2" in step.summary
