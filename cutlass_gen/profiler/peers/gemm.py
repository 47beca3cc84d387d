"""The ways in which PyTorch and cuBLAS can compute a GEMM with its epilogue."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.expression.syntax import parse
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.profiler.peers.epilogue import (
    WITH_BIAS,
    Arguments,
    Peer,
    finished,
    is_gated,
    scaled_part,
    starts_with_bias,
)

_FUSED_GELU = parse("gelu_tanh(acc + bias)")  # cuBLASLt's is the tanh form, so it cannot stand in for the exact one.


def factors(op: AnyGemm, arguments: Arguments) -> tuple[Any, Any]:
    a, b = arguments["a"], arguments["b"]
    return a.mT if op.transpose_a else a, b.mT if op.transpose_b else b


def _separate(op: AnyGemm, arguments: Arguments, uses_out: bool = True) -> Any:
    if op.input_type.is_integer:
        return finished(op, arguments, torch._int_mm(*factors(op, arguments)))
    multiply = torch.mm if op.kind == "gemm" else torch.matmul if getattr(op, "broadcast", None) else torch.bmm
    out = arguments["out"] if uses_out and op.dtype == op.out_dtype and not is_gated(op) else None
    return finished(op, arguments, multiply(*factors(op, arguments), out=out))


def _with_bias(op: AnyGemm, arguments: Arguments) -> Any:
    product = torch.addmm(arguments["bias"], *factors(op, arguments), out=arguments["out"])
    return finished(op, arguments, product, WITH_BIAS)


def _with_activation(op: AnyGemm, arguments: Arguments) -> Any:
    use_gelu = op.fused.expression == _FUSED_GELU
    return torch._addmm_activation(arguments["bias"], *factors(op, arguments), use_gelu=use_gelu, out=arguments["out"])


def _scaled_mm(op: AnyGemm, uses_out: bool = True) -> Peer:
    (part, names), one = scaled_part(op), torch.ones(1, device="cuda")

    def run(arguments: Arguments) -> Any:
        a, b = [arguments[name] for name in names] or (one, one)
        options = {"out_dtype": arguments["out"].dtype, "use_fast_accum": not op.promotes_accumulators}
        options |= {"out": arguments["out"]} if uses_out and not is_gated(op) else {}
        product = torch._scaled_mm(*factors(op, arguments), a.reshape(-1, 1), b.reshape(1, -1), **options)
        return finished(op, arguments, product, part)

    return run


def to_compile(op: AnyGemm) -> Peer | None:
    """Where a compiler has an epilogue to fuse. It allocates its result, which spares the compiler a copy."""
    if op.input_type == FLOAT8:
        return None if op.fused.expression == scaled_part(op)[0] else _scaled_mm(op, uses_out=False)
    return None if op.fused.expression == "acc" else partial(_separate, op, uses_out=False)


def peers(op: AnyGemm) -> dict[str, Peer]:
    if op.input_type == FLOAT8:
        return {"_scaled_mm": _scaled_mm(op)}
    expression = op.fused.expression
    found: dict[str, Callable[..., Any]] = {"torch.mm" if expression == "acc" else "mm + separate": _separate}
    if op.kind == "gemm" and starts_with_bias(op):
        found["addmm" if expression == WITH_BIAS else "addmm + separate"] = _with_bias
        if expression in (parse("bias_relu"), _FUSED_GELU):
            found["addmm fused"] = _with_activation
    return {name: partial(function, op) for name, function in found.items()}
