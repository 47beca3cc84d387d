"""Moves the work that depends only on weights and constants to the time of the build."""

from collections.abc import Iterable

from cutlass_gen.core.sizes import dims_in
from cutlass_gen.graph.graph import Graph, nodes_of, sizes_in
from cutlass_gen.graph.nodes import Cast, Folded, Node, Stored, View, Weight, in_order
from cutlass_gen.graph.recipes import action_of

_ALWAYS_STORED_BYTES = 2**25  # A larger result is stored only if its sources are as large.


def static_nodes(graph: Graph) -> set[Node]:
    """Those that can be computed beforehand. Without weights there is no file to keep them in."""
    found: set[Node] = set()
    for node in nodes_of(graph) if graph._weights else ():
        is_variable = isinstance(node, Weight) and (node.writable or node.source.is_optional)
        if found.issuperset(node.inputs) and not is_variable and not dims_in(*node.shape) and action_of(node):
            found.add(node)
    return found


def is_static(node: Node, static: set[Node]) -> bool:
    """Also for views that the graph does not have yet."""
    while isinstance(node, View) and not dims_in(*sizes_in(node)):
        (node,) = node.inputs
    return node in static


def folded(node: Node) -> Folded:
    return Folded((), node.shape, node.dtype, node)


def _is_small_enough(node: Node) -> bool:
    sources = (own for own in in_order([node]) if isinstance(own, Stored) and not own.inputs)
    return bool(
        node.dtype.bytes_for(node.size)
        <= max(_ALWAYS_STORED_BYTES, sum(own.dtype.bytes_for(own.size) for own in sources))
    )


def _costs_nothing(node: Node) -> bool:
    return isinstance(node, View) or (isinstance(node, Cast) and node.dtype.bits > node.inputs[0].dtype.bits)


def _needed(graph: Graph, static: set[Node]) -> Iterable[Node]:
    users = (node for node in nodes_of(graph) if node not in static)
    return static & {*graph._results.values(), *(each for node in users for each in node.inputs)}


def folded_work(graph: Graph) -> dict[Node, Node]:
    """Views are left, since operations read most of them where they lie."""

    def is_folded(node: Node) -> bool:
        return bool(node.inputs) and not _costs_nothing(node) and _is_small_enough(node)

    reached = in_order(list(_needed(graph, static_nodes(graph))), lambda node: () if is_folded(node) else node.inputs)
    return {node: folded(node) for node in reached if is_folded(node)}


def folded_copies(graph: Graph) -> dict[Node, Node]:
    """Those that the operations of an offloaded graph would have made at each call."""
    static = static_nodes(graph)
    operations = (node for node in nodes_of(graph) if isinstance(node, Stored) and node not in static)
    copies = static & {each.without_reshapes() for node in operations for each in node.inputs}
    return {node: folded(node) for node in copies if not isinstance(node, Stored) and _is_small_enough(node)}
