"""Lays out the weights of products: those that meet one input become one matrix, and each has k contiguous."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cutlass_gen.expression import syntax
from cutlass_gen.graph import arithmetic, products, shapes
from cutlass_gen.graph.access import strided
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Cast, DescribedProduct, IndexCopy, Matmul, Node, Reshape, in_order
from cutlass_gen.graph.passes import factors
from cutlass_gen.graph.passes.epilogues import GrowingEpilogue, longest_epilogue
from cutlass_gen.graph.passes.folding import folded, is_static, static_nodes
from cutlass_gen.graph.passes.rules import operands
from cutlass_gen.graph.views import unspread

ALIGNED_COLUMNS = 8
_Member = TypeVar("_Member")


class _Layer(NamedTuple):
    """A product with weights, and any bias."""

    product: Matmul
    rows: Node  # The weights, as [n, k].
    bias: Node | None
    last: Node

    def times(self, rows: Node) -> Node:
        a = self.product.inputs[0]
        flat = shapes.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return products.matmul(flat, shapes.swap_axes(rows, 0, 1), math=self.product.math)


def _layer(product: Matmul, static: set[Node], users: Users) -> _Layer | None:
    b, (k, n) = unspread(product.inputs[1]), product.inputs[1].shape[-2:]
    if not is_static(b, static) or b.size != k * n or b.shape[-2:] != (k, n) or b.size == 0:
        return None
    rows = shapes.swap_axes(shapes.reshape(b, (k, n)), 0, 1)
    last: Node = product
    while len(users[last]) == 1 and (user := next(iter(users[last]))):
        for own, side in operands(user, "add"):
            bias = unspread(side)
            if own is last and is_static(bias, static) and bias.size == bias.shape[-1] == n:
                return _Layer(product, rows, shapes.reshape(bias, (n,)), user)
        if not isinstance(user, Reshape):
            break
        last = user
    return _Layer(product, rows, None, product)


class Epilogues:
    """Tells what products would take into their epilogues."""

    def __init__(self, users: Users) -> None:
        self._users, self._ranks = users, {node: rank for rank, node in enumerate(users)}

    def end(self, first: Matmul | DescribedProduct, *others: Node) -> Node | None:
        """Of the one epilogue that all of them share."""
        plain = factors.of_matmul(first) if isinstance(first, Matmul) else factors.of_described(first, fuse=True)
        terms: dict[Node, syntax.Node] = dict.fromkeys((first, *others), "acc")
        found = longest_epilogue(GrowingEpilogue(plain, self._users, set(), terms), self._ranks)
        return found[0] if found else None

    def is_bare(self, product: Matmul | DescribedProduct, last: Node) -> bool:
        """Whether being a slice of a wider product, up to `last`, would cost it neither an epilogue nor a copy."""
        views = [last, *(user for user in self._users[last] if isinstance(user, Reshape))]
        is_result = any(None in self._users[own] for own in views)
        if product.shape[-1] % ALIGNED_COLUMNS or is_result:
            return False
        return (end := self.end(product)) in (product, last) or self._only_fills_slots(end)

    def _only_fills_slots(self, node: Node | None) -> bool:
        """Their kernel can then do its work, such as scaling values for a float8 cache."""
        users = self._users[node] if node else {None}
        return all(
            isinstance(own, IndexCopy) or (isinstance(own, Cast | Reshape) and self._only_fills_slots(own))
            for own in users
        )


def to_join(
    alike: Sequence[_Member], are_gated: Callable[[_Member, _Member], object], is_bare: Callable[[_Member], bool]
) -> tuple[list[tuple[_Member, _Member]], list[_Member]]:
    """The pairs that can be gated products, and those of the rest that can be one wide product."""
    pairs, rest = [], list(alike)
    for pair in itertools.combinations(alike, 2):
        if all(own in rest for own in pair) and are_gated(*pair):
            pairs.append(pair)
            rest = [own for own in rest if own not in pair]
    bare = list(filter(is_bare, rest)) if len(rest) > 1 else []
    return pairs, bare if len(bare) > 1 else []


def _as_neighbours(pair: tuple[_Layer, _Layer]) -> Iterator[tuple[Node, Node]]:
    """They are later found to be one gated product."""
    halves = shapes.split(shapes.concatenate([own.rows for own in pair], 0), 2, 0)
    for layer, half in zip(pair, halves, strict=True):
        yield layer.product, shapes.reshape(layer.times(half), layer.product.shape)


def _transposed(layer: _Layer, users: Users) -> Iterator[tuple[Node, Node]]:
    """Unless the weights would then be stored twice."""
    view = strided(layer.rows, layer.rows.shape)
    if view.strides[1] not in (0, 1) and len(users[view.root]) == 1:
        yield layer.product, shapes.reshape(layer.times(folded(layer.rows)), layer.product.shape)


def _side_by_side(layers: Sequence[_Layer]) -> Iterator[tuple[Node, Node]]:
    wide, widths = (
        layers[0].times(shapes.concatenate([own.rows for own in layers], 0)),
        [own.rows.shape[0] for own in layers],
    )
    if any(own.bias for own in layers):
        biases = [own.bias or arithmetic.filled(0, (n,), wide.dtype) for own, n in zip(layers, widths, strict=True)]
        wide = arithmetic.apply("add", wide, shapes.concatenate(biases, 0))
    parts = shapes.split(wide, list(itertools.accumulate(widths[:-1])), 1)
    return ((layer.last, shapes.reshape(part, layer.last.shape)) for layer, part in zip(layers, parts, strict=True))


def merged_products(graph: Graph, gated: bool) -> Mapping[Node, Node]:
    static, users = static_nodes(graph), users_in(graph)
    by_input: dict[object, list[_Layer]] = defaultdict(list)
    for node in users if static else ():
        if isinstance(node, Matmul) and node not in static and (layer := _layer(node, static, users)):
            by_input[node.inputs[0].without_reshapes(), layer.rows.shape[1], node.math].append(layer)
    epilogues, replacements = Epilogues(users), dict[Node, Node]()
    declared: dict[Node, int] = {weight: place for place, weight in enumerate(graph._weights.values())}

    def are_gated(gate: _Layer, up: _Layer) -> object:
        return gated and gate.rows.shape == up.rows.shape and epilogues.end(gate.product, up.product)

    for layers in by_input.values():
        layers.sort(key=lambda layer: min(declared.get(own, len(declared)) for own in in_order([layer.rows])))
        pairs, bare = to_join(layers, are_gated, lambda own: epilogues.is_bare(own.product, own.last))
        replacements.update(itertools.chain(*map(_as_neighbours, pairs), _side_by_side(bare) if bare else ()))
        for layer in layers:
            if layer.product not in replacements and layer not in bare:
                replacements.update(_transposed(layer, users))
    return replacements
