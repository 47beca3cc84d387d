"""Puts the batch first again where a model puts the tokens first, as `nn.MultiheadAttention` does."""

import dataclasses
from collections.abc import Callable

from cutlass_gen.graph import products, shapes
from cutlass_gen.graph.graph import Graph, nodes_of, rewritten
from cutlass_gen.graph.nodes import Apply, Attend, Cast, Matmul, Node, Shape, Transpose
from cutlass_gen.graph.passes.rules import merge_views
from cutlass_gen.graph.passes.transposes import carrying
from cutlass_gen.graph.views import reshaped, spread, unspread

_ORDERS = ((1, 0, 2), (1, 0, 2, 3))


def _swaps_rows(node: Node) -> bool:
    return isinstance(node, Transpose) and node.axes in _ORDERS


def _with_rows_split(matrix: Node, leading: Shape) -> Node:
    shape, distinct = (*leading, matrix.shape[1]), unspread(matrix)
    return spread(distinct, shape) if distinct.shape[0] == 1 else reshaped(matrix, shape)


def _carrying_past_flattened_rows() -> Callable[[Node], Node]:
    """Work on a matrix of all rows gets their two axes back, so that it has a transpose to carry."""
    carry = carrying(_ORDERS, meets_others=False)

    def rule(node: Node) -> Node:
        if len(node.shape) != 2 or not isinstance(node, Matmul | Apply | Cast):
            return carry(merge_views(node))
        matrices = node.inputs[:1] if isinstance(node, Matmul) else node.inputs
        swapped = (own.shape[:2] for own in map(Node.without_reshapes, matrices) if _swaps_rows(own))
        if not (leading := next((own for own in swapped if own[0] * own[1] == node.shape[0]), None)):
            return node
        inputs = tuple(carry(_with_rows_split(own, leading)) for own in matrices)
        if isinstance(node, Matmul):
            apart = products.matmul(inputs[0], node.inputs[1], math=node.math)
        else:
            apart = dataclasses.replace(node, inputs=inputs, shape=inputs[0].shape)
        return shapes.reshape(carry(apart), node.shape)

    return rule


def with_batch_first(graph: Graph) -> Graph:
    """Only if attention's result is turned so. Otherwise the copy would just move, perhaps to a wider tensor."""
    merged = rewritten(graph, merge_views)
    if not any(_swaps_rows(node) and isinstance(node.inputs[0], Attend) for node in nodes_of(merged)):
        return graph
    return rewritten(merged, _carrying_past_flattened_rows())
