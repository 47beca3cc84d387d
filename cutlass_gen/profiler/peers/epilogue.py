"""An epilogue as separate PyTorch calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cutlass_gen.core.tensor import FLOAT32
from cutlass_gen.expression.functions import ScalarFunction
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


def scaled_part(op: Product) -> tuple[Node, tuple[str, ...]]:
    """The part of the epilogue that `_scaled_mm` does itself, and the scales of its two inputs."""
    nodes, operands = list(walk(op.fused.expression)), [own for own in op.fused.operands if own.dtype == FLOAT32]
    pairs = ((a.name, b.name) for a in operands for b in operands if (a.axes, b.axes) in (("m", "n"), ("", "")))
    for a, b in pairs if nodes.count("acc") == 1 else ():
        for text in (f"acc * {a} * {b}", f"acc * {b} * {a}", f"{a} * {b} * acc", f"acc * ({a} * {b})"):
            if (part := parse(text)) in nodes:
                return part, (a, b)
    return "acc", ()


def _as_tensor(value: Any, like: Any) -> Any:
    return value if torch.is_tensor(value) else torch.full((), value, device=like.device)


def applied(function: ScalarFunction, values: Sequence[Any], like: Any, in_place: bool = False) -> Any:
    """On tensors and numbers. `like` gives the device, and the type of a predicate's result."""
    first, *others = values
    if function.name == "negate" and not torch.is_tensor(first):
        return -first  # As a tensor it would cost a launch.
    name, first = _TORCH_NAMES.get(function.name, function.name), _as_tensor(first, like)
    if function.kind == "choice":
        return torch.where(first != 0, *others)
    if function.is_predicate:
        return getattr(torch, name)(first, *(_as_tensor(other, like) for other in others)).to(like.dtype)
    if function.name == "clamp" and any(map(torch.is_tensor, others)):
        others = [_as_tensor(other, like) for other in others]
    options = {"approximate": "tanh"} if function.name == "gelu_tanh" else {}
    return getattr(torch.ops.aten, name + "_" * in_place)(first, *others, **options)


def finished(op: Product, arguments: Arguments, product: Any, done: Node = "acc") -> Any:
    """`product` holds the value of the subexpression `done`, and is updated in place where nothing else needs it."""
    is_free = product.is_floating_point() and list(walk(op.fused.expression)).count("acc") == 1
    shapes = {operand.name: op.broadcast_shape(operand) for operand in op.fused.operands}
    known: dict[Node, Any] = (
        dict(zip(("gate", "up"), product.chunk(2, -1), strict=True)) if op.gated else {done: product}
    )

    def evaluate(node: Node) -> Any:
        if node in known:
            return known[node]
        if isinstance(node, str):
            return arguments[node].reshape(shapes[node]) if node in shapes else arguments[node]
        if not isinstance(node, Call):
            return node
        values = list(map(evaluate, node.arguments))
        return applied(node.function, values, product, in_place=is_free and values[0] is product)

    return _as_tensor(evaluate(op.fused.expression), product).to(arguments["out"].dtype)
