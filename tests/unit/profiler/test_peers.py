"""What the peers compute, and the benchmark's checks and shapes, on PyTorch's CPU."""

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.expression.syntax import parse
from profiler.drawn import drawn_shapes

torch = pytest.importorskip("torch")


def small(**fields):
    return cg.Gemm(m=24, n=32, k=48, **fields)


def arguments_and_reference(op):
    def drawn(tensor):
        values = torch.randn(tensor.shape, generator=chance) * op.typical_magnitude(tensor)
        return values.to(getattr(torch, tensor.dtype.array_name))

    chance = torch.Generator().manual_seed(0)
    arguments = {tensor.name: drawn(tensor) for tensor in op.tensors}
    return arguments, op.reference(**{name: own.double().numpy() for name, own in arguments.items()})


@pytest.mark.parametrize(
    ("fields", "part", "epilogue_code", "adds_residual"),  # The codes are cublasLtEpilogue_t's.
    [
        ({}, "acc", 0, False),
        ({"epilogue": "bias_relu"}, "bias_relu", 6, False),
        ({"epilogue": "bias_gelu"}, "bias", 4, False),
        ({"epilogue": "2 * gelu_tanh(acc + bias)"}, "gelu_tanh(acc + bias)", 36, False),
        ({"epilogue": "relu(acc + bias + residual)"}, "relu(acc + bias + residual)", 6, True),
        ({"epilogue": "relu(acc) + residual"}, "relu(acc)", 2, False),
        ({"epilogue": "bias", "operands": {"bias": "m"}}, "acc", 0, False),
        ({"epilogue": "(acc + bias) * acc"}, "acc", 0, False),
    ],
)
def test_cublaslt_is_asked_only_for_what_it_computes(fields, part, epilogue_code, adds_residual):
    from cutlass_gen.profiler.peers.algorithms import fused_part

    found = fused_part(small(**fields))
    assert (found.node, found.fusion, found.adds_residual) == (parse(part), epilogue_code, adds_residual)


@pytest.mark.parametrize(
    "fields",
    [
        {"epilogue": "clamp(acc + bias, -0.5, 1)"},
        {"dtype": "float32"},
        {"dtype": "int8"},
        {"gated": True},
    ],
    ids=str,
)
def test_the_check_passes_pytorch_and_the_reference_and_fails_one_wrong_element(fields):
    from cutlass_gen.profiler.peers import gemm
    from profiler.checks import CHECKS

    op = small(**fields)
    arguments, expected = arguments_and_reference(op)
    check, right = CHECKS["gemm"](op, arguments), torch.tensor(np.array(expected)).to(arguments["out"].dtype)
    check(right, False)
    for peer in gemm.peers(op).values():
        check(peer(arguments), True)
    right[3, 5] += 0.02 if right.is_floating_point() else 1
    with pytest.raises(AssertionError):
        check(right, False)


def test_drawn_shapes_follow_their_seed_and_cover_every_scale():
    shapes = drawn_shapes(7)
    assert shapes == drawn_shapes(7) != drawn_shapes(8) and len({op.name for op in shapes}) == 60
    assert {int(np.log2(op.m)) for op in shapes} >= set(range(14))
    assert all(256 <= size <= 16384 and size % 8 == 0 for op in shapes for size in (op.n, op.k))
    assert 10 < sum(op.n % 64 != 0 or op.k % 64 != 0 for op in shapes) < 30
    assert 30 < sum(op.transpose_b and not op.transpose_a for op in shapes) < 60
