"""The values of small nodes that depend on no input, such as masks and positions."""

from cutlass_gen.core.sizes import Symbolic, bounds, dims_in, evaluate
from cutlass_gen.graph.nodes import (
    Concatenate,
    Folded,
    Matmul,
    Node,
    Reduce,
    Reshape,
    Scan,
    Take,
    Weight,
    in_order,
)
from cutlass_gen.graph.recipes import action_of, step_of
from cutlass_gen.graph.views import keeps_axes
from cutlass_gen.weights.recipes import Array

_MOST_ELEMENTS = 2**22


def _ignores_sizes(node: Node) -> bool:
    """Whether an element, where it exists, is the same for every value of the ranges."""
    match node:
        case Reshape():
            return keeps_axes(node) or not dims_in(node.size)
        case Concatenate():
            return not dims_in(*(part.shape[node.axis] for part in node.inputs[:-1]))
        case Take():
            return not dims_in(node.inputs[0].shape[node.axis])
        case Reduce() if not isinstance(node, Scan):
            return not dims_in(*(node.inputs[0].shape[axis] for axis in node.axes))
    return not isinstance(node, Weight | Folded | Matmul)


class KnownValues:
    """Each is for the largest sizes. Smaller ones give its leading corner, so what holds there holds for all."""

    def __init__(self) -> None:
        self._values: dict[Node, Array | None] = {}

    def of(self, root: Node) -> Array | None:
        for node in in_order([root], lambda own: () if own in self._values else own.inputs):
            if node not in self._values:
                self._values[node] = self._computed(node)
        return self._values[root]

    def _computed(self, node: Node) -> Array | None:
        inputs = [value for each in node.inputs if (value := self._values[each]) is not None]
        if len(inputs) < len(node.inputs) or not (action_of(node) and _ignores_sizes(node)):
            return None
        sizes = {dim.name: dim.largest for dim in dims_in(*node.shape)}
        grows = all(evaluate(own, sizes) == bounds(own)[1] for own in node.shape if isinstance(own, Symbolic))
        return step_of(node, sizes=sizes).run(*inputs) if grows and bounds(node.size)[1] <= _MOST_ELEMENTS else None
