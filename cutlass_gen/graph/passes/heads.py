"""Takes heads out of the batch axis, where attention is spelled with three axes: no stride describes both as one."""

import dataclasses

from cutlass_gen.graph import shapes
from cutlass_gen.graph.nodes import Apply, Cast, Matmul, Node, Reshape, Shape, Softmax, Transpose
from cutlass_gen.graph.passes.rules import merge_views
from cutlass_gen.graph.views import reshaped, unspread


def _merged_axes(node: Node) -> Shape | None:
    before = node.inputs[0].shape if isinstance(node, Reshape) else ()
    return before[:2] if len(before) == 4 and before[2:] == node.shape[1:] else None


def with_heads_apart(given: Node) -> Node:
    """Moves the reshape that merges them from a node's input to its result."""
    node = merge_views(given) if isinstance(given, Reshape) and isinstance(given.inputs[0], Reshape) else given
    if len(node.shape) != 3 or not (leading := next(filter(None, map(_merged_axes, node.inputs)), None)):
        return node
    match node:
        case Softmax(axis=2):
            apart: Node = dataclasses.replace(node, axis=3)
        case Transpose(axes=(0, 2, 1)):
            apart = dataclasses.replace(node, axes=(0, 1, 3, 2))
        case Matmul() if all(unspread(each).shape[0] == node.shape[0] for each in node.inputs):
            apart = node
        case Apply() | Cast():
            apart = node
        case _:
            return node
    inputs = tuple(reshaped(each, (*leading, *each.shape[1:])) for each in node.inputs)
    return shapes.reshape(dataclasses.replace(apart, inputs=inputs, shape=(*leading, *node.shape[1:])), node.shape)
