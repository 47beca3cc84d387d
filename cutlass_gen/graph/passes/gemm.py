"""Turns each matmul or convolution, and the elementwise work after it, into one operation."""

from cutlass_gen.graph.graph import Graph, users_in
from cutlass_gen.graph.nodes import Convolve, Matmul, Node
from cutlass_gen.graph.passes import factors, gating
from cutlass_gen.graph.passes.epilogues import GrowingEpilogue, longest_epilogue


def offloaded(graph: Graph, fuse: bool, gated: bool) -> dict[Node, Node]:
    """A replacement for the last node of each product's epilogue."""
    users, claimed, replacements = users_in(graph), set[Node](), {}
    ranks = {node: rank for rank, node in enumerate(users)}
    products = {
        node: factors.of_matmul(node) if isinstance(node, Matmul) else factors.of_convolution(node)
        for node in users
        if isinstance(node, Matmul | Convolve)
    }
    waiting: dict[Node, GrowingEpilogue] = {
        node: GrowingEpilogue(product, users, claimed, {node: "acc"}) for node, product in products.items()
    }

    def finish(last: Node, epilogue: GrowingEpilogue) -> None:
        epilogue.claim()
        replacements[last] = epilogue.offloaded(last)

    # Gated products go first, or a plain one would take their halves for its operands.
    for matmuls, start in gating.candidates(dict(waiting), ranks) if fuse and gated else ():
        if matmuls <= waiting.keys() and (found := longest_epilogue(start, ranks)):
            finish(*found)
            for node in matmuls:
                del waiting[node]
    for node, plain in waiting.items():
        finish(*(fuse and longest_epilogue(plain.copy(), ranks)) or (node, plain))
    return replacements
