"""Which products of a graph become gated ones."""

import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.core.target import HOPPER, parse_arch
from cutlass_gen.graph import lowering
from tests.graph_cases import ROWS, graph_of
from tests.unit.graph.test_passes import steps_of

INPUTS = {"x": ((ROWS, 64), "float16"), "w": ((256, 64), "float16"), "bias": ((256,), "float16")}


def of_weights(x, w, bias):
    return G.silu(x @ w[:128].T) * (x @ w[128:].T)


def of_columns(x, w, bias):
    gate, up = G.split(x @ w.T, 2, -1)
    return G.silu(gate) * up


def glu(both):
    gate, up = G.split(both, 2, -1)
    return G.sigmoid(gate) * up


@pytest.mark.parametrize("function", [of_weights, of_columns])
def test_both_spellings_share_the_winners_of_the_description(function):
    (op,) = lowering.operations(lowering.lowered(graph_of(function, **INPUTS), fuse=True)).values()
    assert op.key == cg.Gemm(m=ROWS, n=128, k=64, gated=True).key


@pytest.mark.parametrize(
    ("function", "epilogue"),
    [
        (lambda x, w, bias: G.silu(x @ w[128:].T) * (x @ w[:128].T), "silu(up) * gate"),
        (lambda x, w, bias: glu(x @ w.T + bias), "sigmoid(gate + gate_bias) * (up + up_bias)"),
        (lambda x, w, bias: glu((x @ w.T).astype("float32")).astype("float16"), "sigmoid(gate) * up"),
        (lambda x, w, bias: x @ w[64:192].T + of_weights(x, w, bias), "residual + (silu(gate) * up)"),
    ],
)
def test_the_work_around_the_halves_joins_the_epilogue(function, epilogue):
    *others, last = steps_of(function, **INPUTS)
    assert last.summary.endswith(f"gated, float16, out = {epilogue}") and all(own.kind == "gemm" for own in others)


def shuffled(x, axes):
    return x.reshape(-1, 2, 4, 8).transpose(axes).reshape(-1, 64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, bias: G.silu(x @ w[:64].T) * (x @ w[128:192].T),
        lambda x, w, bias: G.silu(x @ w[:128].T) * (G.relu(x) @ w[128:].T),
        lambda x, w, bias: G.silu(x @ w[::2].T) * (x @ w[1::2].T),
        lambda x, w, bias: {"y": of_weights(x, w, bias), "up": x @ w[128:].T},
        lambda x, w, bias: {"y": of_columns(x, w, bias), "both": x @ w.T},
        lambda x, w, bias: G.softmax(x @ w[:128].T) * (x @ w[128:].T),
        lambda x, w, bias: (x @ w.T)[:, ::2] * (x @ w.T)[:, 1::2],
        lambda x, w, bias: (w @ w.T)[:128] * (w @ w.T)[128:],
        lambda x, w, bias: glu((x @ w.T).astype("bfloat16")),
        lambda x, w, bias: glu(w @ w.T + G.broadcast_to(bias, (256, 256)) * G.softmax(w @ w.T * bias)),
        lambda x, w, bias: glu(x @ w[:6].T + bias[:6]),
        lambda x, w, bias: (shuffled(x, (0, 2, 1, 3)) @ w[:128].T) * (shuffled(x, (0, 3, 2, 1)) @ w[128:].T),
    ],
)
def test_other_products_stay_plain(function):
    assert not any("gated" in step.summary for step in steps_of(function, **INPUTS))


def test_separate_weights_are_not_copied():
    inputs = {"x": INPUTS["x"], "w1": INPUTS["w"], "w3": INPUTS["w"]}
    steps = steps_of(lambda x, w1, w3: G.silu(x @ w1.T) * (x @ w3.T), **inputs)
    assert [step.kind for step in steps] == ["gemm", "gemm"]


@pytest.mark.parametrize(
    ("arch", "backend", "fuse", "is_gated"),
    [
        (HOPPER, None, True, True),
        (HOPPER, None, False, False),
        (HOPPER, "collective", True, False),
        (parse_arch("sm_100a"), None, True, False),
        (parse_arch("sm_100a"), "classic", True, True),
    ],
)
def test_it_never_costs_a_graph_its_back_end(arch, backend, fuse, is_gated):
    source = cg.emit(graph_of(of_columns, **INPUTS), arch.name, backend, fuse=fuse)
    assert ("gated, float16" in source.code) == is_gated
