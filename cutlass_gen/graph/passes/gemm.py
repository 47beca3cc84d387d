"""Turns each matmul or convolution, and the elementwise work after it, into one operation."""

from cutlass_gen.expression import syntax
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.layouts import copied
from cutlass_gen.graph.nodes import Convolve, DescribedProduct, Matmul, Node
from cutlass_gen.graph.passes import factors, gating
from cutlass_gen.graph.passes.epilogues import GrowingEpilogue, longest_epilogue, work_after


def _start(node: Matmul | DescribedProduct | Convolve, fuse: bool, users: Users, claimed: set[Node]) -> GrowingEpilogue:
    if not isinstance(node, DescribedProduct):
        product = factors.of_matmul(node) if isinstance(node, Matmul) else factors.of_convolution(node)
        return GrowingEpilogue(product, users, claimed, {node: "acc"})
    epilogue = GrowingEpilogue(factors.of_described(node, fuse), users, claimed, {node: "acc"})
    if "bias" in node.others:
        bias = node.inputs[2 + node.others.index("bias")]
        epilogue.terms[node] = syntax.parse("acc + bias")
        epilogue.operands["bias"] = "gn"[-len(bias.shape) :], copied(bias, bias.shape)
    return epilogue


def offloaded(graph: Graph, fuse: bool, gated: bool, is_plain: bool) -> dict[Node, Node]:
    """A replacement for the last node of each product's epilogue."""
    users, claimed, replacements = users_in(graph), set[Node](), {}
    ranks = {node: rank for rank, node in enumerate(users)}
    products = (node for node in users if isinstance(node, Matmul | DescribedProduct | Convolve))
    waiting: dict[Node, GrowingEpilogue] = {node: _start(node, fuse, users, claimed) for node in products}

    def finish(last: Node, epilogue: GrowingEpilogue) -> None:
        epilogue.claim()
        replacements[last] = epilogue.offloaded(last)

    # Gated products go first, or a plain one would take their halves for its operands.
    for matmuls, start in gating.candidates(dict(waiting), ranks) if fuse and gated and not is_plain else ():
        if matmuls <= waiting.keys() and (found := longest_epilogue(start, ranks)):
            finish(*found)
            for node in matmuls:
                del waiting[node]
    spoken_for = set() if is_plain else {own for node in waiting for own in work_after(node, users)}
    for node, plain in waiting.items():
        plain.spoken_for = spoken_for
        finish(*(fuse and longest_epilogue(plain.copy(), ranks)) or (node, plain))
    return replacements
