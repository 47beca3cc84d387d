"""Decides which writes to some slots of a tensor need no copy of the rest."""

from collections import defaultdict

from cutlass_gen.graph.graph import Graph, nodes_of
from cutlass_gen.graph.nodes import Fused, LaunchOutput, Node, Stored, in_order


def _updates_in_place(graph: Graph) -> set[tuple[Node, int]]:
    """Kernels and the places of their inputs, where nothing but such writes leads from a tensor to its update."""
    found: set[tuple[Node, int]] = set()
    for name in graph._given.keys() & graph._results.keys():
        node, chain = graph._results[name].without_reshapes(), set[tuple[Node, int]]()
        while isinstance(node, LaunchOutput) and isinstance(kernel := node.inputs[0], Fused):
            if (place := kernel.overwritten.get(node.position)) is None:
                break
            chain.add((kernel, place))
            node = kernel.inputs[place].without_reshapes()
        if node is graph._given[name]:
            found |= chain
    return found


class Overwriting:
    def __init__(self, graph: Graph) -> None:
        nodes = nodes_of(graph)
        self._results = set(map(Node.without_reshapes, graph._results.values()))
        self._updates = _updates_in_place(graph)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for each in node.inputs if isinstance(node, Stored) and not isinstance(node, LaunchOutput) else ():
                self._readers[each.without_reshapes()].append(node)
        # Whatever reads the old contents runs first, unless it needs the new ones too.
        self.order: dict[Node, int] = {}
        for node in nodes:
            targets = (node.inputs[place] for place in node.overwritten.values()) if isinstance(node, Fused) else ()
            for reader in (own for target in targets for own in self._readers[target.without_reshapes()]):
                needed = in_order([reader], lambda own: () if own in self.order else own.inputs)
                for each in () if node in needed else needed:
                    self.order.setdefault(each, len(self.order))
            self.order.setdefault(node, len(self.order))

    def is_safe(self, kernel: Fused, place: int, is_intermediate: bool) -> bool:
        """Whether the kernel may write into that input."""
        old = kernel.inputs[place].without_reshapes()
        if old in self._results or not (is_intermediate or (kernel, place) in self._updates):
            return False
        uses = sum(node.inputs.count(kernel.parameters[place]) for node in kernel.body)
        is_last = all(self.order[reader] <= self.order[kernel] for reader in self._readers[old])
        return is_last and uses == self._readers[old].count(kernel) == 1
