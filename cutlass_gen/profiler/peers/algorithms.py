"""A GEMM's peers from cuBLASLt: one for each algorithm that it offers, with as much of the epilogue as it can fuse."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cutlass_gen.core.tensor import FLOAT8, FLOAT32, INT32, Tensor
from cutlass_gen.expression.syntax import Node, parse, walk
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.profiler.peers.cublaslt import Algorithm, Attribute, Fusion, Matmul
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer, finished, is_gated, scaled_part

_SUMS = ("acc + bias + residual", "acc + residual + bias", "acc + bias", "acc + residual", "acc")
_ACTIVATIONS = {"relu": Fusion.RELU, "gelu_tanh": Fusion.GELU_TANH, "": Fusion.NONE}


@dataclass(frozen=True)
class FusedPart:
    """The subexpression that cuBLASLt computes, and what it needs for that."""

    node: Node = "acc"
    fusion: Fusion = Fusion.NONE
    adds_residual: bool = False
    scales: tuple[str, ...] = ()


def product_tensor(op: AnyGemm) -> Tensor:
    """What cuBLASLt writes: `out` itself, unless it cannot write that type or the shapes differ."""
    inputs, output = op.input_type, op.output_type
    dtype = INT32 if inputs.is_integer else output if inputs == FLOAT8 or output == FLOAT32 else inputs
    shape = (*op.out.shape[:-1], op.n * (2 if is_gated(op) else 1))
    return op.out if (dtype, shape) == (output, op.out.shape) else Tensor.packed("product", dtype, shape)


def fused_part(op: AnyGemm) -> FusedPart:
    nodes, declared = list(walk(op.fused.expression)), op.fused.declarations
    if op.input_type == FLOAT8:
        node, scales = scaled_part(op)
        return FusedPart(node, scales=scales) if scales and declared[scales[0]] == ":float32" else FusedPart()
    if nodes.count("acc") != 1 or op.dtype != op.out_dtype or op.input_type.is_integer:
        return FusedPart()
    usual = {"bias": f"n:{op.dtype}", "residual": f"{op.axes}:{op.dtype}"}
    sums = (text for text in _SUMS if all(declared.get(name) == usual[name] for name in usual if name in text))
    text = next(text for text in sums if parse(text) in nodes)
    node, fusion = next(
        (own, _ACTIVATIONS[name]) for name in _ACTIVATIONS if (own := parse(f"{name}({text})")) in nodes
    )
    return FusedPart(node, fusion | Fusion.BIAS if "bias" in text else fusion, "residual" in text)


def _offered(op: AnyGemm, sample: Arguments, part: FusedPart, name: str) -> dict[str, Peer]:
    product, (a, b, _) = product_tensor(op), op.matrices
    matmul = Matmul(a, b, product, (op.transpose_a, op.transpose_b), op.math, part.fusion)
    pointed = dict(zip((Attribute.SCALE_OF_A, Attribute.SCALE_OF_B), part.scales, strict=False))
    pointed |= {Attribute.BIAS: "bias"} if Fusion.BIAS in part.fusion else {}

    def point_at(arguments: Arguments) -> None:
        matmul.point_at({attribute: arguments[operand] for attribute, operand in pointed.items()})

    def run(algorithm: Algorithm, arguments: Arguments) -> Any:
        out = arguments["out"]
        if product != op.out:
            out = out.new_empty(product.shape, dtype=getattr(torch, product.dtype.array_name))
        point_at(arguments)
        matmul.run(
            algorithm, arguments["a"], arguments["b"], out, arguments["residual"] if part.adds_residual else None
        )
        return finished(op, arguments, out, part.node)

    point_at(sample)
    return {name.format(f" #{rank}"): partial(run, own) for rank, own in enumerate(matmul.algorithms(), start=1)}


def _failing(reason: str, arguments: Arguments) -> None:
    raise RuntimeError(reason)


def peers(op: AnyGemm, sample: Arguments) -> dict[str, Peer]:
    """Numbered in the heuristic's order. If there is none, one peer stands for them and fails with the reason."""
    part = fused_part(op)
    name = "cuBLASLt{}" + " fused" * (part.node != "acc") + " + separate" * (part.node != op.fused.expression)
    try:
        return _offered(op, sample, part, name)
    except RuntimeError as error:
        return {name.format(""): partial(_failing, str(error))}
