"""Holds each candidate's output against float64 before it is timed."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.profiler.peers import conv, flex, gemm, grouped, quantised
from cutlass_gen.profiler.peers.attention_operands import by_head, cached, tensor_of
from cutlass_gen.profiler.peers.epilogue import Arguments, finished
from cutlass_gen.profiler.peers.scores import is_seen, rescored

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
    tolerance, lost = torch.finfo(found.dtype).eps * (8 if is_peer else 0.6), lost * (4 if is_peer else 1)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=max(tolerance, 2e-4, lost))


def _product_check(op: Product, expected: Any) -> Check:
    if op.output_type.is_integer:
        return partial(_assert_close, expected, 0 if op.fused.is_integer else 1)
    share = 2**-9 if op.math == "tf32" else 2**-20 if op.input_type.is_integer else 0
    if op.input_type == FLOAT8:
        share = 2**-10 if op.promotes_accumulators else 2**-6
    if op.is_int4:  # Each weight is rounded.
        share = 2**-10 if op.dtype == "float16" else 2**-7
    return partial(_assert_close, expected, share * float(expected.abs().max()))


def _gemm_check(op: AnyGemm, arguments: Arguments) -> Check:
    exact = {**arguments, **_in_float64({name: arguments[name] for name in ("out", *op.fused.declarations)})}
    a, b = gemm.factors(op, {name: quantised.dequantised(op, arguments, name, torch.float64) for name in "ab"})
    if not isinstance(op, GemmGrouped):
        return _product_check(op, finished(op, exact, a @ b))
    rows, bounds = a[arguments["a_index"]] if op.gather else a, itertools.pairwise(arguments["offsets"].tolist())
    product = torch.cat([rows[start:end] @ own for (start, end), own in zip(bounds, b, strict=True)])
    return _product_check(op, grouped.finished_by_row(op, exact, product))


def _conv_check(op: Conv2d, arguments: Arguments) -> Check:
    return _product_check(op, conv.separate(op, _in_float64(arguments)))


def _last_group(op: Attention, arguments: Arguments, tensor: Any, index: int) -> Any:
    """One sequence's rows of q or out, as [heads, tokens, width]."""
    if op.varlen:
        return tensor[slice(*arguments["offsets_q"][index : index + 2].tolist()), -op.group :].transpose(0, 1).double()
    return by_head(op, tensor)[index, -op.group :].double()


def _attended(op: Attention, arguments: Arguments, index: int) -> tuple[Any, Any]:
    """The output and lse of the last key head's group in one sequence."""
    q = _last_group(op, arguments, tensor_of(op, arguments, "q"), index)
    k, v = (cached(op, arguments, role, index)[:, -1].double() for role in "kv")
    scores = op.softmax_scale * q @ k.T
    rows, columns = (torch.arange(count, device=q.device).double() for count in scores.shape[1:])
    rows = rows[:, None] + (len(columns) - len(rows)) * (op.causal == "bottom_right")
    if op.formula:
        values = {"score": scores, "q_index": rows, "k_index": columns} | {n: float(arguments[n]) for n in op.scalars}
        for operand in op.formula.operands:
            own = arguments[operand.name][index] if "b" in operand.axes else arguments[operand.name]
            values[operand.name] = own.double().reshape(-1, 1, 1)[-op.group :]
        scores = rescored(op.formula.expression, values).double().expand_as(scores)
    if op.bias:
        scores = scores + arguments["bias"][index if "b" in op.bias else 0, -op.group :, : len(rows), : len(columns)]
    if op.causal:
        scores = scores.masked_fill(~is_seen(op, rows, columns), -torch.inf)
    lse = scores.logsumexp(-1)
    if op.sinks:
        lse = lse.logaddexp(arguments["sinks"][-op.group :, None].double())
    return (scores - lse[..., None].nan_to_num(neginf=0)).exp_() @ v, lse


def _attention_check(op: Attention, arguments: Arguments) -> Check:
    """Compares one group in the last sequence and in the longest, since all scores at once would not fit in memory."""
    longest = op.batch - 1 - (int(arguments["lengths_kv"].flip(0).argmax()) if op.has_lengths else 0)
    expected = {index: _attended(op, arguments, index) for index in {op.batch - 1, longest}}

    def check(found: Any, is_peer: bool) -> None:
        out, lse = found if op.lse and not is_peer else (found, None)
        tolerance = max(torch.finfo(out.dtype).eps, 1e-5) * (4 if is_peer or flex.is_approximate(op) else 1)
        assert (out[: int(arguments["offsets_q"][-1])] if op.varlen else out).isfinite().all()
        for index, (right, right_lse) in expected.items():
            size = min(1, 2 * float(right.abs().max())) if right.numel() else 1  # Means of many values are small.
            own = _last_group(op, arguments, out, index)
            torch.testing.assert_close(own, right, rtol=tolerance, atol=tolerance * size)
            if lse is not None:
                laid_out = lse.T[..., None] if op.varlen else by_head(op, lse[..., None])
                own = _last_group(op, arguments, laid_out, index)[..., 0]
                torch.testing.assert_close(own, right_lse, rtol=1e-5, atol=tolerance)

    return check


# Each computes its reference once, for all the outputs that it then checks.
CHECKS: dict[str, Callable[[Any, Arguments], Check]] = {
    "gemm": _gemm_check,
    "attention": _attention_check,
    "conv": _conv_check,
}
