"""The least and the greatest value that a node of whole numbers can hold, whatever the inputs."""

import math

from cutlass_gen.core.sizes import bounds
from cutlass_gen.core.tensor import BOOL
from cutlass_gen.graph.nodes import Apply, Cast, Node, Number, Reduce, Take, Top, View
from cutlass_gen.graph.passes.rules import operands

_MOST_DEPTH = 8


def limits(node: Node, depth: int = _MOST_DEPTH) -> tuple[float, float]:
    """Infinite where they are not known."""
    match node:
        case _ if node.dtype.is_float or not depth:
            pass
        case _ if node.dtype == BOOL:
            return 0, 1
        case Number() if max(map(abs, bounds(node.value))) < 2 ** (node.dtype.bits - 1):
            return bounds(node.value)
        case Top(of_indices=True) | Reduce(name="argmax"):
            return 0, bounds(math.prod(node.inputs[0].shape[axis] for axis in node.axes))[1] - 1
        case View() | Cast() | Take():
            low, high = limits(node.inputs[0], depth - 1)
            if 0 <= low <= high < 2 ** (node.dtype.bits - 1):  # Otherwise a conversion may wrap round.
                return 0 if isinstance(node, Take) else low, high
        case Apply() if operands(node, "min") or operands(node, "max"):
            choose = min if node.function.name == "min" else max
            lows, highs = zip(*(limits(each, depth - 1) for each in node.inputs), strict=True)
            return choose(lows), choose(highs)
        case Apply() if operands(node, "remainder") and (divisor := limits(node.inputs[1], depth - 1))[0] > 0:
            return 0, divisor[1] - 1
    return -math.inf, math.inf
