"""Holds each candidate's output against float64 before it is timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.profiler.peers import conv, gemm
from cutlass_gen.profiler.peers.attention import attend
from cutlass_gen.profiler.peers.epilogue import Arguments, finished


def _in_float64(arguments: Arguments) -> Arguments:
    return {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}


def _assert_close(found: Any, expected: Any, is_peer: bool, lost: float = 0) -> None:
    """`lost` is what narrow sums may lose."""
    # Peers round between their steps, and may add split sums in 16 bits.
    tolerance = torch.finfo(found.dtype).eps * (8 if is_peer else 0.6)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=max(tolerance, 2e-4, lost))


def _check_gemm(op: AnyGemm, arguments: Arguments, found: Any, is_peer: bool) -> None:
    exact = _in_float64(arguments)
    expected = finished(op, exact, torch.matmul(*gemm.factors(op, exact)))
    share = 0 if op.input_type != FLOAT8 else 2**-10 if op.promotes_accumulators else 2**-6
    _assert_close(found, expected, is_peer, share * float(expected.abs().max()))


def _check_conv(op: Conv2d, arguments: Arguments, found: Any, is_peer: bool) -> None:
    _assert_close(found, conv.separate(op, _in_float64(arguments)), is_peer)


def _check_attention(op: Attention, arguments: Arguments, found: Any, is_peer: bool) -> None:
    """Compares the last key head's group in the last sequence, since all scores at once would not fit in memory."""

    def last(tensor: Any, heads: int) -> Any:
        return (tensor[-1:, -heads:] if op.layout == "bhsd" else tensor[-1:, :, -heads:]).double()

    part = {name: last(arguments[name], op.group if name == "q" else 1) for name in "qkv"}
    bias = {"bias": arguments["bias"][-1:, -op.group :].double()} if op.bias else {}
    tolerance = torch.finfo(found.dtype).eps * (4 if is_peer else 1)
    assert found.isfinite().all()
    expected = attend(op, SDPBackend.MATH, part | bias)
    torch.testing.assert_close(last(found, op.group), expected, rtol=tolerance, atol=tolerance)


CHECKS: dict[str, Callable[..., None]] = {"gemm": _check_gemm, "attention": _check_attention, "conv": _check_conv}
