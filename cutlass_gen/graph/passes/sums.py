"""Turns the sum of two sums over rows of different lengths into one sum, which is one launch and not three."""

from cutlass_gen.core.tensor import FLOAT32, FLOATS
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.access import rows_and_columns
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Apply, Cast, Node, Reduce, Reshape, Stored, in_order
from cutlass_gen.graph.passes.rules import operands, scaled

_MOST_DEPTH = _MOST_SUMS = 8


def _follows_a_reduction(node: Node) -> bool:
    """Then it would have to be stored before it could be joined."""
    computed = in_order([node], lambda own: () if isinstance(own, Stored | Reduce) else own.inputs)
    return any(isinstance(own, Reduce) for own in computed)


def _addends(node: Node, users: Users, found: dict[Node, list[Node]], depth: int = _MOST_DEPTH) -> list[Node] | None:
    """Matrices whose rows add up to its elements, if nothing else needs those sums."""
    if len(users[node]) > 1 or node.dtype not in FLOATS or not depth:
        return None
    if node in found:
        return found[node] if len(found[node]) < _MOST_SUMS else None
    if isinstance(node, Reshape | Cast):
        return _addends(node.inputs[0], users, found, depth - 1)
    if (times := scaled(node)) and (parts := _addends(times[0], users, found, depth - 1)):
        return [arithmetic.apply("multiply", part, times[1]) for part in parts]
    if isinstance(node, Reduce) and node.name == "sum" and not _follows_a_reduction(node.inputs[0]):
        others = [axis for axis in range(len(node.shape)) if axis not in node.axes]
        rows = shapes.transpose(arithmetic.cast(node.inputs[0], FLOAT32), [*others, *node.axes])
        return [shapes.reshape(rows, rows_and_columns(node))]
    return None


def joined_sums(graph: Graph) -> dict[Node, Node]:
    users, found, replacements = users_in(graph), dict[Node, list[Node]](), dict[Node, Node]()
    for node in users:
        if isinstance(node, Apply) and operands(node, "add") and node.inputs[0] is not node.inputs[1]:
            left = _addends(node.inputs[0], users, found)
            if left and (right := _addends(node.inputs[1], users, found)):
                found[node] = left + right
                if len({part.shape[1] for part in found[node]}) > 1:  # Equal rows share a kernel as they are.
                    total = arithmetic.reduce("sum", shapes.concatenate(found[node], 1), (1,))
                    replacements[node] = shapes.reshape(arithmetic.narrow(total, node.dtype), node.shape)
    return replacements
