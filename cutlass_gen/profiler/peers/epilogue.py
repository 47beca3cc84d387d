"""An epilogue as separate PyTorch calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_gen.expression.syntax import Call, Node, parse, walk
from cutlass_gen.ops.gemm.product import Product

Arguments = Mapping[str, Any]
Peer = Callable[[Arguments], object]

WITH_BIAS = parse("acc + bias")
_TORCH_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "div", "negate": "neg", "gelu_tanh": "gelu"}
_TORCH_NAMES |= {"min": "clamp_max", "max": "clamp_min", "power": "pow", "equal": "eq"}


def starts_with_bias(op: Product) -> bool:
    """Whether a library's own bias can do the epilogue's first step."""
    nodes = list(walk(op.fused.expression))
    is_usual = op.fused.declarations.get("bias") == f"n:{op.dtype}" and op.dtype == op.out_dtype
    return is_usual and nodes.count(WITH_BIAS) == nodes.count("acc") == 1


def finished(op: Product, arguments: Arguments, product: Any, done: Node = "acc") -> Any:
    """`product` holds the value of the subexpression `done`, and is updated in place where nothing else needs it."""
    is_free = product.is_floating_point() and list(walk(op.fused.expression)).count("acc") == 1
    shapes = {operand.name: op.broadcast_shape(operand) for operand in op.fused.operands}

    def as_tensor(value: Any) -> Any:
        return value if torch.is_tensor(value) else torch.full((), value, device=product.device)

    def evaluate(node: Node) -> Any:
        if node == done:
            return product
        if isinstance(node, str):
            return arguments[node].reshape(shapes[node]) if node in shapes else arguments[node]
        if not isinstance(node, Call):
            return node
        first, *others = map(evaluate, node.arguments)
        name = _TORCH_NAMES.get(node.function.name, node.function.name)
        if node.function.kind == "choice":
            return torch.where(as_tensor(first) != 0, *others)
        if node.function.is_predicate:
            return getattr(torch, name)(*map(as_tensor, (first, *others))).to(product.dtype)
        name += "_" * (is_free and first is product)
        options = {"approximate": "tanh"} if node.function.name == "gelu_tanh" else {}
        return getattr(torch.ops.aten, name)(as_tensor(first), *others, **options)

    return as_tensor(evaluate(op.fused.expression)).to(arguments["out"].dtype)
