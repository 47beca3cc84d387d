"""Attention's masks and score expressions as PyTorch calls, on one score or on broadcast tensors of them."""

from collections.abc import Callable, Mapping
from typing import Any

from cutlass_gen.expression.functions import FUNCTIONS
from cutlass_gen.expression.score import QUICK_TANH
from cutlass_gen.expression.syntax import Call, Node
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.profiler.peers.epilogue import applied


def is_seen(op: Attention, q_index: Any, k_index: Any) -> Any:
    """For a causal operation."""
    return (k_index <= q_index) & (k_index > q_index - op.window) if op.window else k_index <= q_index


def rescored(expression: Node, values: Mapping[str, Any], tanh: Callable[[Any], Any] | None = None) -> Any:
    """`tanh` stands in for PyTorch's."""
    score = values["score"]

    def evaluate(node: Node) -> Any:
        if not isinstance(node, Call):
            return values[node] if isinstance(node, str) else float(node)
        arguments = [evaluate(argument) for argument in node.arguments]
        if node.function == QUICK_TANH:
            (x,) = arguments
            return tanh(x) if tanh and not isinstance(x, float) else applied(FUNCTIONS["tanh"], arguments, score)
        return applied(node.function, arguments, score)

    result = evaluate(expression)
    return score.new_full((), result) if isinstance(result, float) else result
