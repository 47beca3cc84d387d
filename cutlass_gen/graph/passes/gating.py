"""Finds the products that can run as gated ones: those whose two halves may meet in one elementwise expression."""

import dataclasses
from collections.abc import Iterator, Mapping

from cutlass_gen.core.sizes import Size, exact_quotient
from cutlass_gen.expression import syntax
from cutlass_gen.expression.epilogue import GATED
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Users
from cutlass_gen.graph.layouts import Ranges, is_aligned
from cutlass_gen.graph.nodes import Cast, Convolve, Matmul, Node, Reshape, Shape, Slice
from cutlass_gen.graph.passes.epilogues import GrowingEpilogue, longest_epilogue, rounds
from cutlass_gen.graph.passes.factors import PlainProduct

# The matmuls that a gated product would replace, and its epilogue as far as the two halves.
Candidate = tuple[set[Node], GrowingEpilogue]


def _gated(product: PlainProduct, n: Size, b: Strided) -> PlainProduct | None:
    """`b` has the 2 * n columns of both halves."""
    ranges, fields = Ranges(product.description, **product.ranges.sizes | {"n": n}), product.fields | {"gated": True}
    if product.op().side_inputs and n % 8:  # Their fast kernels could not interleave the halves.
        return None
    shape = (*product.shape[:-1], n)
    gated = dataclasses.replace(product, ranges=ranges, shape=shape, fields=fields, views=dict(product.views))
    return gated if gated.take("b", b) else None


def _pairs(plain: Mapping[Node, GrowingEpilogue]) -> Iterator[Candidate]:
    """Two products of one `a`, where the columns of the second `b` go on from those of the first."""

    def key(node: Node, b: Strided) -> object:
        a = plain[node].product.origins["a"]
        # Views without strides look alike, whatever their order of elements.
        return node.inputs[0] if None in a.strides else a, b, node.key

    known = {key(node, own.product.origins["b"]): node for node, own in plain.items()}
    for gate, own in plain.items():
        b = own.product.origins["b"]
        n, stride = b.shape[-1], b.strides[-1]
        if n == 0 or not stride:
            continue
        up = known.get(key(gate, dataclasses.replace(b, offset=b.offset + n * stride)))
        if up and (product := _gated(own.product, n, dataclasses.replace(b, shape=(*b.shape[:-1], 2 * n)))):
            yield {gate, up}, dataclasses.replace(own, product=product, terms={gate: "gate", up: "up"}, operands={})


def _halves(whole: Node, users: Users, shape: Shape) -> list[Node] | None:
    """The slices that are its left and right columns, each of `shape`, if nothing else reads it."""
    while len(users[whole]) == 1:
        (user,) = users[whole]
        if not isinstance(user, Reshape | Cast) or rounds(user):
            return None
        whole = user
    slices = [user for user in users[whole] if isinstance(user, Slice) and 2 * user.size == whole.size]
    if not len(slices) == len(users[whole]) == 2:
        return None
    found: dict[Strided, Node] = {strided(own, shape): own for own in slices}
    left = dataclasses.replace(strided(whole, (*shape[:-1], 2 * shape[-1])), shape=shape)
    right = dataclasses.replace(left, offset=shape[-1])
    return [found[left], found[right]] if found.keys() == {left, right} and None not in left.strides else None


def _renamed(term: syntax.Node, names: Mapping[str, str]) -> syntax.Node:
    if isinstance(term, syntax.Call):
        return syntax.Call(term.function, tuple(_renamed(each, names) for each in term.arguments))
    return names.get(term, term) if isinstance(term, str) else term


def _split(last: Node, wide: GrowingEpilogue) -> GrowingEpilogue | None:
    """For a product that is cut in two after `last`. Each half repeats the work so far, such as adding a bias."""
    n = exact_quotient(wide.product.shape[-1], 2)
    if not n or rounds(last) or not (halves := _halves(last, wide.users, (*wide.product.shape[:-1], n))):
        return None
    if not (product := _gated(wide.product, n, wide.product.views["b"])):
        return None
    epilogue = GrowingEpilogue(product, wide.users, wide.claimed, {})
    for node, half, start in zip(halves, GATED, (0, n), strict=True):
        names = {name: f"{half}_{name}" for name, (axes, _) in wide.operands.items() if axes == "n"}
        for name, (axes, view) in wide.operands.items():
            own = dataclasses.replace(view, offset=view.offset + start) if name in names else view
            if ("n" in axes and name not in names) or not is_aligned(own):  # Half of a matrix is not packed.
                return None
            epilogue.operands[names.get(name, name)] = axes, own
        epilogue.terms[node] = _renamed(wide.terms[last], names | {"acc": half})
    return epilogue if epilogue.has_few_operands else None


def candidates(plain: Mapping[Node, GrowingEpilogue], ranks: Mapping[Node, int]) -> Iterator[Candidate]:
    """`plain` has an empty epilogue for each product. Each candidate respects what has been claimed before it."""
    matmuls: dict[Node, GrowingEpilogue] = {node: own for node, own in plain.items() if isinstance(node, Matmul)}
    yield from _pairs(matmuls)
    for node, own in plain.items():
        if (
            not isinstance(node, Convolve)
            and (found := longest_epilogue(own.copy(), ranks))
            and (epilogue := _split(*found))
        ):
            yield {node}, epilogue
