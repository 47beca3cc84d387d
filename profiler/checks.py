"""Holds each candidate's output against float64 before it is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.profiler.peers import conv, gemm
from cutlass_gen.profiler.peers.attention import attend
from cutlass_gen.profiler.peers.epilogue import Arguments, finished

Check = Callable[[Any, bool], None]  # Of an output, and whether it is a peer's. It raises AssertionError.


def _in_float64(arguments: Arguments) -> Arguments:
    return {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}


def _assert_close(expected: Any, lost: float, found: Any, is_peer: bool) -> None:
    """`lost` is what narrow products or sums may lose."""
    if not found.is_floating_point():
        limits = torch.iinfo(found.dtype)
        torch.testing.assert_close(found.double(), expected.round().clamp(limits.min, limits.max), rtol=0, atol=lost)
        return
    # Peers round between their steps, and may add split sums in 16 bits.
    tolerance = torch.finfo(found.dtype).eps * (8 if is_peer else 0.6)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=max(tolerance, 2e-4, lost))


def _product_check(op: Product, expected: Any) -> Check:
    if op.output_type.is_integer:
        return partial(_assert_close, expected, 0 if op.fused.is_integer else 1)
    share = 2**-9 if op.math == "tf32" else 2**-20 if op.input_type.is_integer else 0
    if op.input_type == FLOAT8:
        share = 2**-10 if op.promotes_accumulators else 2**-6
    return partial(_assert_close, expected, share * float(expected.abs().max()))


def _gemm_check(op: AnyGemm, arguments: Arguments) -> Check:
    exact = _in_float64(arguments)
    return _product_check(op, finished(op, exact, torch.matmul(*gemm.factors(op, exact))))


def _conv_check(op: Conv2d, arguments: Arguments) -> Check:
    return _product_check(op, conv.separate(op, _in_float64(arguments)))


def _attention_check(op: Attention, arguments: Arguments) -> Check:
    """Compares the last key head's group in the last sequence, since all scores at once would not fit in memory."""

    def last(tensor: Any, heads: int) -> Any:
        return (tensor[-1:, -heads:] if op.layout == "bhsd" else tensor[-1:, :, -heads:]).double()

    part = {name: last(arguments[name], op.group if name == "q" else 1) for name in "qkv"}
    bias = {"bias": arguments["bias"][-1:, -op.group :].double()} if op.bias else {}
    expected = attend(op, SDPBackend.MATH, part | bias)

    def check(found: Any, is_peer: bool) -> None:
        tolerance = torch.finfo(found.dtype).eps * (4 if is_peer else 1)
        assert found.isfinite().all()
        torch.testing.assert_close(last(found, op.group), expected, rtol=tolerance, atol=tolerance)

    return check


# Each computes its reference once, for all the outputs that it then checks.
CHECKS: dict[str, Callable[[Any, Arguments], Check]] = {
    "gemm": _gemm_check,
    "attention": _attention_check,
    "conv": _conv_check,
}
