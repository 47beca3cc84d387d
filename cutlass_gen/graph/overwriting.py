"""Decides when writes to some slots of a tensor run, and which need no copy of the rest."""

from collections import defaultdict
from collections.abc import Iterable

from cutlass_gen.graph.graph import Graph, nodes_of
from cutlass_gen.graph.nodes import ExternalCall, Fused, LaunchOutput, Node, Offloaded, Stored, in_order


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
        self.order = self._with_early_updates(self._with_readers_first(nodes))

    def _readers_of_old(self, node: Node) -> list[Node]:
        targets = (node.inputs[place] for place in node.overwritten.values()) if isinstance(node, Fused) else ()
        return [own for target in targets for own in self._readers[target.without_reshapes()]]

    def _with_readers_first(self, nodes: Iterable[Node]) -> dict[Node, int]:
        """Whatever reads the old contents runs first, unless it needs the new ones too."""
        order: dict[Node, int] = {}
        for node in nodes:
            for reader in self._readers_of_old(node):
                needed = in_order([reader], lambda own: () if own in order else own.inputs)
                for each in () if node in needed else needed:
                    order.setdefault(each, len(order))
            order.setdefault(node, len(order))
        return order

    def _with_early_updates(self, order: dict[Node, int]) -> dict[Node, int]:
        """An update that nothing reads would come last, and keep its source until then.

        It moves up to the last operation that it waits for. Within a run of fused steps, the order stays.
        """

        def awaited(node: Node) -> list[Node]:
            return [*node.inputs, *(own for own in self._readers_of_old(node) if order[own] < order[node])]

        updates, operations = {kernel for kernel, _ in self._updates}, list[Node]()
        last_awaited: dict[Node, int] = {}  # Counted from 1, among the operations.
        moved: dict[Node, list[Node]] = defaultdict(list)
        for node in order:
            if isinstance(node, Offloaded | ExternalCall):
                operations.append(node)
                last_awaited[node] = len(operations)
                continue
            last_awaited[node] = last = max(map(last_awaited.__getitem__, awaited(node)), default=0)
            if node in updates and 0 < last < len(operations):
                moved[operations[last - 1]].append(node)
        roots = [own for node in order for own in (node, *moved[node])]
        return {node: place for place, node in enumerate(in_order(roots, awaited))}

    def is_safe(self, kernel: Fused, place: int, is_intermediate: bool) -> bool:
        """Whether the kernel may write into that input."""
        old = kernel.inputs[place].without_reshapes()
        if old in self._results or not (is_intermediate or (kernel, place) in self._updates):
            return False
        uses = sum(node.inputs.count(kernel.parameters[place]) for node in kernel.body)
        is_last = all(self.order[reader] <= self.order[kernel] for reader in self._readers[old])
        return is_last and uses == self._readers[old].count(kernel) == 1
