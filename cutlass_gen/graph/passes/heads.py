"""Takes heads out of the batch axis, where attention is spelled with three axes: no stride describes both as one."""

import dataclasses
from collections.abc import Collection

from cutlass_gen.core.sizes import exact_quotient
from cutlass_gen.graph import shapes
from cutlass_gen.graph.graph import Graph, nodes_of, rewritten
from cutlass_gen.graph.nodes import Apply, Cast, Matmul, Node, Reshape, Shape, Softmax, Transpose
from cutlass_gen.graph.passes.rules import merge_views
from cutlass_gen.graph.views import reshaped, unspread


def _merged_axes(node: Node) -> Shape | None:
    before = node.inputs[0].shape if isinstance(node, Reshape) else ()
    return before[:2] if len(before) == 4 and before[2:] == node.shape[1:] else None


def _transposed_apart(node: Transpose, shape: Shape, merged_axis: int) -> Node:
    """`shape` is that of its input, with the merged axis as two."""
    parts = ([axis + (axis > merged_axis)] if axis != merged_axis else [axis, axis + 1] for axis in node.axes)
    apart = shapes.transpose(shapes.reshape(node.inputs[0], shape), [axis for own in parts for axis in own])
    return shapes.reshape(apart, node.shape)


def _behind_tokens(node: Node, turned: Collection[Shape]) -> Shape | None:
    """If it is [tokens, batch * heads, width], made from [tokens, batch, heads * width]: its four axes."""
    if not isinstance(node, Reshape) or node.size == 0 or (rows := node.inputs[0].shape[-3:-1]) not in turned:
        return None
    heads, width = exact_quotient(node.shape[1], rows[1]), node.shape[2]
    is_split = node.shape[0] == rows[0] and heads not in (None, 1) and heads * width == node.inputs[0].shape[-1]
    return (*rows, heads, width) if is_split else None


def _moved_reshape(given: Node, turned: Collection[Shape]) -> Node:
    """Moves the reshape that merges them from a node's input to its result."""
    node = merge_views(given) if isinstance(given, Reshape) and isinstance(given.inputs[0], Reshape) else given
    if isinstance(node, Transpose) and len(node.shape) == 3 and node.axes[0] == 1:
        (source,) = node.inputs
        if (merged := _merged_axes(source)) and 1 not in merged:
            return _transposed_apart(node, source.inputs[0].shape, 0)
        if shape := _behind_tokens(source, turned):
            return _transposed_apart(node, shape, 1)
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


def with_heads_apart(graph: Graph) -> Graph:
    """Where the tokens come first in memory, and not just by a transpose, one stride does describe both."""
    turned = {node.shape[:2] for node in nodes_of(graph) if isinstance(node, Transpose) and node.axes == (1, 0, 2)}
    return rewritten(graph, lambda node: _moved_reshape(node, turned))
