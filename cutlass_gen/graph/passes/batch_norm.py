"""Folds a scale for each channel, such as a batch norm's, into the weights of the convolution before it."""

from cutlass_gen.core.tensor import FLOAT32
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Apply, Convolve, Node
from cutlass_gen.graph.passes.epilogues import rounds, work_after
from cutlass_gen.graph.passes.folding import is_static, static_nodes
from cutlass_gen.graph.passes.rules import operands
from cutlass_gen.graph.views import unspread


def _vector(side: Node, channels: int, static: set[Node]) -> Node | None:
    own = unspread(side)
    is_by_channel = (
        own.size == channels and channels in own.shape and set(side.shape[own.shape.index(channels) + 1 :]) <= {1}
    )
    return (
        arithmetic.cast(shapes.reshape(own, (channels,)), FLOAT32) if is_by_channel and is_static(own, static) else None
    )


def _scaled(convolution: Convolve, static: set[Node], users: Users) -> dict[Node, Node]:
    (x, w), channels = convolution.inputs, convolution.shape[-1]
    scale, shift, is_scaled = arithmetic.filled(1, (), FLOAT32), arithmetic.filled(0, (), FLOAT32), False
    last: Node = convolution
    previous = last
    for node in work_after(convolution, users):
        if isinstance(node, Apply):
            sides = (side for name in ("add", "multiply") for own, side in operands(node, name) if own is previous)
            if not (side := next(sides, None)) or not (vector := _vector(side, channels, static)):
                break
            last, shift = node, arithmetic.apply(node.function.name, shift, vector)
            if operands(node, "multiply"):
                scale, is_scaled = arithmetic.apply("multiply", scale, vector), True
        if rounds(previous := node):
            break
    if not is_scaled:
        return {}
    weights = arithmetic.cast(arithmetic.apply("multiply", w, shapes.reshape(scale, (channels, 1, 1, 1))), w.dtype)
    total = arithmetic.apply("add", convolution.with_inputs((x, weights)), shift)
    return {last: shapes.reshape(arithmetic.narrow(total, last.dtype), last.shape)}


def scaled_convolutions(graph: Graph) -> dict[Node, Node]:
    static, users = static_nodes(graph), users_in(graph)
    convolutions = (node for node in users if isinstance(node, Convolve) and node.inputs[1] in static)
    return {last: new for node in convolutions for last, new in _scaled(node, static, users).items()}
