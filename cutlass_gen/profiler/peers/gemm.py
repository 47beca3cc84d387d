"""The ways in which PyTorch and cuBLAS can compute a GEMM with its epilogue."""

from functools import partial
from typing import Any

import torch

from cutlass_gen.core.tensor import FLOAT8, FLOAT32
from cutlass_gen.expression.syntax import Node, parse, walk
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.profiler.peers.epilogue import WITH_BIAS, Arguments, Peer, finished, starts_with_bias

_FUSED_GELU = parse("gelu_tanh(acc + bias)")  # cuBLASLt's is the tanh form, so it cannot stand in for the exact one.


def factors(op: AnyGemm, arguments: Arguments) -> tuple[Any, Any]:
    a, b = arguments["a"], arguments["b"]
    return a.mT if op.transpose_a else a, b.mT if op.transpose_b else b


def _separate(op: AnyGemm, arguments: Arguments) -> Any:
    if op.input_type.is_integer:
        return finished(op, arguments, torch._int_mm(*factors(op, arguments)))
    multiply = torch.mm if op.kind == "gemm" else torch.matmul if getattr(op, "broadcast", None) else torch.bmm
    out = arguments["out"] if op.dtype == op.out_dtype else None
    return finished(op, arguments, multiply(*factors(op, arguments), out=out))


def _with_bias(op: AnyGemm, arguments: Arguments) -> Any:
    product = torch.addmm(arguments["bias"], *factors(op, arguments), out=arguments["out"])
    return finished(op, arguments, product, WITH_BIAS)


def _with_activation(op: AnyGemm, arguments: Arguments) -> Any:
    use_gelu = op.fused.expression == _FUSED_GELU
    return torch._addmm_activation(arguments["bias"], *factors(op, arguments), use_gelu=use_gelu, out=arguments["out"])


def _scaled_part(op: AnyGemm) -> tuple[Node, tuple[str, ...]]:
    """The part of the epilogue that `_scaled_mm` does itself, and the scales of its two inputs."""
    nodes, operands = list(walk(op.fused.expression)), [own for own in op.fused.operands if own.dtype == FLOAT32]
    pairs = ((a.name, b.name) for a in operands for b in operands if (a.axes, b.axes) in (("m", "n"), ("", "")))
    for a, b in pairs if nodes.count("acc") == 1 else ():
        for text in (f"acc * {a} * {b}", f"acc * {b} * {a}", f"{a} * {b} * acc", f"acc * ({a} * {b})"):
            if (part := parse(text)) in nodes:
                return part, (a, b)
    return "acc", ()


def _scaled_mm(op: AnyGemm) -> Peer:
    (part, names), one = _scaled_part(op), torch.ones(1, device="cuda")

    def run(arguments: Arguments) -> Any:
        a, b = [arguments[name] for name in names] or (one, one)
        options = {
            "out_dtype": arguments["out"].dtype,
            "use_fast_accum": not op.promotes_accumulators,
            "out": arguments["out"],
        }
        product = torch._scaled_mm(*factors(op, arguments), a.reshape(-1, 1), b.reshape(1, -1), **options)
        return finished(op, arguments, product, part)

    return run


def peers(op: AnyGemm) -> dict[str, Peer]:
    if op.input_type == FLOAT8:
        return {"_scaled_mm": _scaled_mm(op)}
    expression = op.fused.expression
    found = {"cuBLAS" if expression == "acc" else "mm + separate": _separate}
    if op.kind == "gemm" and starts_with_bias(op):
        found["cuBLASLt fused" if expression == WITH_BIAS else "addmm + separate"] = _with_bias
        if expression in (parse("bias_relu"), _FUSED_GELU):
            found["cuBLASLt fused"] = _with_activation
    return {name: partial(function, op) for name, function in found.items()}
